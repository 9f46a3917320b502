"""SSD's anchor boxes, and the boxes that a network's offsets make of them."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops.base import Arrays, KeyProblem, Op
from tunecli.ops.conv.layer import sum_dtype
from tunecli.ops.fields import Sizes, listed, per_axis
from tunecli.ops.maths import Expr, Maths, unravel
from tunecli.ops.shaped import Floating, Positives, Shaped

Numbers = Annotated[tuple[Annotated[float, Field(ge=-1e6, le=1e6)], ...], BeforeValidator(listed)]
Pair = Sequence[Expr]


def clipped(m: Maths, corner: Expr, clip: bool) -> Expr:
    """To [0, 1], if asked. A NaN stays one."""
    if not clip:
        return corner
    corner = m.let(corner)
    corner = m.let(m.select(corner < 0, 0, corner))
    return m.select(corner > 1, 1, corner)


class MultiboxPrior(Op):
    """SSD anchors as (x1, y1, x2, y2), as in MXNet. It takes no tensor, and gives `output`.

    That is [1, height × width × boxes, 4]. Each cell has sizes + ratios − 1 boxes: every size at
    the first ratio, then the other ratios at the first size. A box is size / √ratio high and
    size × √ratio × height / width wide.
    """

    names = ("multibox_prior",)

    grid: Sizes = Field(description="the feature map's height and width")
    sizes: Positives = Field(
        (1.0,), min_length=1, max_length=32, description="as shares of the image's height"
    )
    ratios: Positives = Field((1.0,), min_length=1, max_length=32, description="width over height")
    steps: Numbers = Field((-1.0,), description="between cells, as (y, x); -1: one over the grid")
    offsets: Numbers = Field((0.5,), description="of the centre within its cell, as (y, x)")
    clip: bool = Field(False, description="clips the corners to [0, 1]")
    dtype: Floating = Field("float32", description="of the output")

    @model_validator(mode="after")
    def _settle_pairs(self) -> Self:
        for key in "grid", "steps", "offsets":
            self._settle(**{key: per_axis(key, getattr(self, key), 2)})
        pairs = zip(self.steps, self.grid, strict=True)
        self._settle(steps=tuple(step if step > 0 else 1 / cells for step, cells in pairs))
        return self

    @property
    def wide(self) -> str:
        return sum_dtype(self.dtype)

    @property
    def per_cell(self) -> int:
        return len(self.sizes) + len(self.ratios) - 1

    def inputs(self) -> Sequence[Tensor]:
        return []

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", (1, math.prod(self.grid) * self.per_cell, 4), self.dtype)]

    def reaches(self) -> list[float]:
        """From a cell's centre to each corner coordinate of each of its boxes."""
        found: list[float] = []
        for box in range(self.per_cell):
            size = self.sizes[box if box < len(self.sizes) else 0]
            root = math.sqrt(self.ratios[max(0, box - len(self.sizes) + 1)])
            x, y = size * root * self.grid[0] / self.grid[1] / 2, size / root / 2
            found += [-x, -y, x, y]
        return found

    def centre(self, m: Maths, axis: int, cell: Expr) -> Expr:
        offset, step = (m.number(pair[axis], self.wide) for pair in (self.offsets, self.steps))
        return (m.cast(cell, self.wide) + offset) * step

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()
        numbers = [m.number(reach, self.wide) for reach in self.reaches()]
        reaches = te.compute((len(numbers),), lambda at: m.choose(at, numbers), "reaches")

        def corner(_: Expr, anchor: Expr, part: Expr) -> Expr:
            y, x, box = unravel(anchor, (*self.grid, self.per_cell))
            centre = m.choose(part % 2, [self.centre(m, 1, x), self.centre(m, 0, y)])
            return m.cast(clipped(m, centre + reaches[box * 4 + part], self.clip), self.dtype)

        return [te.compute(self.outputs()[0].shape, corner, "output")]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        shapes = [(size, self.ratios[0]) for size in self.sizes]
        sizes, ratios = np.array(shapes + [(self.sizes[0], r) for r in self.ratios[1:]]).T
        halves = np.stack([ratios**0.5 * self.grid[0] / self.grid[1], ratios**-0.5], -1)
        halves *= sizes[:, None] / 2
        centres = (np.moveaxis(np.indices(self.grid), 0, -1) + self.offsets) * self.steps
        centres = centres[:, :, None, ::-1]
        boxes = np.concatenate([centres - halves, centres + halves], -1).reshape(1, -1, 4)
        return [boxes.clip(0, 1) if self.clip else boxes]


class MultiboxDecode(Shaped):
    """SSD offsets applied to anchors. Tensors: `input`, `anchors` ([1, anchors, 4]), `output`.

    An offset (x, y, w, h), times the variances, moves its anchor's centre by (x, y) anchor sizes
    and scales it by exp(w, h). Anchors and outputs are corners: (x1, y1, x2, y2).
    """

    names = ("multibox_decode",)

    input: Sizes = Field(description="the offsets' shape: [batch, anchors, 4]")
    dtype: Floating = Field("float32", description="of every tensor")
    variances: Positives = Field(
        (0.1, 0.1, 0.2, 0.2), min_length=4, max_length=4, description="for x, y, w and h"
    )
    clip: bool = Field(False, description="clips the corners to [0, 1]")

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if len(self.input) != 3 or self.input[2] != 4:
            raise KeyProblem("input", "give [batch, anchors, 4]")
        return self

    def inputs(self) -> Sequence[Tensor]:
        return [*super().inputs(), Tensor("anchors", (1, *self.input[1:]), self.dtype)]

    def flops(self) -> int:
        return 12 * math.prod(self.input)

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        centres, halves = rng.random((2, 1, self.input[1], 2))
        anchors = np.concatenate([centres - halves / 4, centres + halves / 4], -1)
        return super().test_inputs(rng, signed) | {
            "anchors": anchors.astype(numpy_dtype(self.dtype))
        }

    @property
    def factors(self) -> list[float]:
        """Of the four offsets. Those of the sizes give powers of 2, which cost less than e's."""
        return [*self.variances[:2], *(variance / math.log(2) for variance in self.variances[2:])]

    def corners(self, m: Maths, box: Pair, offsets: Pair, factors: Pair) -> list[Expr]:
        """The two along one axis, from the anchor's. As much as can be depends on that alone."""
        size = m.let(box[1] - box[0])
        half, growth = m.let(size * 0.5), m.let(m.exp2(offsets[1] * factors[1]))
        centre = m.let(offsets[0] * (size * factors[0]) + (box[0] + half))
        return [clipped(m, growth * side + centre, self.clip) for side in (half * -1, half)]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()
        factors = [m.number(factor, self.wide) for factor in self.factors]

        def value(n: Expr, anchor: Expr, part: Expr) -> Expr:
            pair = part % 2, part % 2 + 2
            box = [m.cast(tensors["anchors"][0, anchor, p], self.wide) for p in pair]
            offsets = [m.cast(tensors["input"][n, anchor, p], self.wide) for p in pair]
            corners = self.corners(m, box, offsets, [m.choose(p, factors) for p in pair])
            return m.cast(m.choose(part // 2, corners), self.dtype)

        return [te.compute(self.input, value, "output")]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        moves, growths = np.split(arrays["input"] * self.variances, 2, -1)
        low, high = np.split(arrays["anchors"], 2, -1)
        centres, halves = (
            (low + high) / 2 + moves * (high - low),
            np.exp(growths) * (high - low) / 2,
        )
        boxes = np.concatenate([centres - halves, centres + halves], -1)
        return [boxes.clip(0, 1) if self.clip else boxes]
