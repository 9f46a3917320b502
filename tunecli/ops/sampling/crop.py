"""Cutting boxes out of images, at one size."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops.base import Arrays
from tunecli.ops.conv.reference import channels_last, in_layout
from tunecli.ops.fields import Size, Sizes, choice, per_axis
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.sampling.interpolation import FAR, METHOD_ALIASES, TAPS, Interpolator
from tunecli.ops.sampling.interpolation_reference import bounded, clip_pixels, sample
from tunecli.ops.sampling.points import Operand, Points, Sample, define_points
from tunecli.ops.shaped import Floating, Image

_Method = Literal["linear", "nearest"]


class Boxes(Image):
    """An operator that makes one output image of each box."""

    dtype: Floating = Field("float32", description="of the input, the boxes and the output")
    boxes: Size = Field(description="how many; the output's batch")
    size: Sizes = Field(description="the output's height and width")

    @model_validator(mode="after")
    def _settle_size(self) -> Self:
        self._settle(size=per_axis("size", self.size, 2))
        return self

    @property
    def out_batch(self) -> int:
        return self.boxes

    @property
    def out_size(self) -> tuple[int, ...]:
        return self.size

    def random_boxes(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Corners between 0 and 1, and their images. Later boxes stick out or are malformed."""
        centres = rng.random((self.boxes, 2))
        halves = np.exp(rng.uniform(-3.5, -1, (self.boxes, 1))) * rng.uniform(
            0.7, 1.4, centres.shape
        )
        corners = np.hstack([centres - halves, centres + halves]).clip(0, 1)
        corners[1::16] += rng.uniform(-0.4, 0.4, corners[1::16].shape)
        corners[2::64] = 0, 0, 1, 1
        corners[3::32] = corners[3::32, [2, 3, 0, 1]]
        corners[4::64] += 1.5
        images = rng.integers(self.input[0], size=self.boxes)
        images[5::128], images[6::128] = self.input[0], -1
        return corners, images


class CropAndResize(Points, Boxes):
    """TensorFlow's crop_and_resize. Tensors: `input`, `boxes`, `box_indices` (int32), `output`.

    A box is (y1, x1, y2, x2), with the corner pixels' centres at 0 and 1; reversed corners flip
    the crop. A sample outside the image, or of an index outside the batch, is extrapolated.
    """

    names = ("crop_and_resize",)

    method: Annotated[_Method, choice(_Method, **METHOD_ALIASES)] = Field(
        "linear", description="nearest takes ties upward"
    )
    extrapolation_value: float = Field(0.0, ge=-3e38, le=3e38, description="of samples outside")

    @property
    def taps(self) -> int:
        return TAPS[self.method]

    @property
    def fill(self) -> float:
        return self.extrapolation_value

    def inputs(self) -> Sequence[Tensor]:
        boxes = Tensor("boxes", (self.boxes, 4), self.dtype)
        return [*super().inputs(), boxes, Tensor("box_indices", (self.boxes,), "int32")]

    def flops(self) -> int:
        return 2 * self.taps**2 * math.prod(self.out_shape)

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        corners, images = self.random_boxes(rng)
        return super().test_inputs(rng, signed) | {
            "boxes": corners.astype(np.float32).astype(numpy_dtype(self.dtype)),
            "box_indices": images.astype(np.int32),
        }

    def operands(self, outer: Expr, point: Expr) -> Sequence[Operand]:
        corners = [Operand("boxes", outer * 4 + corner, 0) for corner in range(4)]
        return [*corners, Operand("box_indices", outer, 0)]

    def locate(
        self, m: Maths, values: Sequence[Expr], outer: Expr, point: Expr, at: Sequence[Expr]
    ) -> Sample:
        image = m.let(m.cast(values[4], "int32"))
        axes, inside = [], [m.within(image, self.input[0])]
        for d, (size, out) in enumerate(zip(self.in_size, self.size, strict=True)):
            step, steps = (m.cast(at[d], "float64"), out - 1) if out > 1 else (1, 2)
            # The division comes last, so a box that ends on the image's edge samples exactly it.
            between = values[d] * (steps - step) + values[d + 2] * step
            x = m.clamp(between * (size - 1) / steps, -FAR, FAR)
            axes.append(
                Interpolator(self.method, self.wide, "round_prefer_ceil").taps(m, x, size)[0]
            )
            inside += [x >= 0, x <= size - 1]
        return Sample(m.clamp(image, 0, self.input[0] - 1), axes, m.all(*inside))

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        return define_points(self, tensors)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        batch = arrays["box_indices"][:, None, None]
        inside, coordinates = (batch >= 0) & (batch < self.input[0]), []
        for d, (size, out) in enumerate(zip(self.in_size, self.size, strict=True)):
            first, last = arrays["boxes"][:, [d]], arrays["boxes"][:, [d + 2]]
            shares = np.arange(out) if out > 1 else np.ones(1)
            x = (first * shares[::-1] + last * shares) * (size - 1) / (shares[0] + shares[-1])
            x = np.expand_dims(bounded(x), 2 - d)
            inside = inside & (x >= 0) & (x <= size - 1)
            coordinates.append(np.floor(x + 0.5) if self.method == "nearest" else x)
        images, batch = channels_last(arrays["input"], self.layout), batch % self.input[0]
        values = sample(images, batch, coordinates, self.method, clip_pixels)
        return [in_layout(np.where(inside[..., None], values, self.fill), self.layout)]
