"""Operators whose every output is a copy of one input element: slice, transpose and concat."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tunecli.core.sizes import Extent, larger, smaller
from tunecli.ops.base import Arrays, KeyProblem
from tunecli.ops.fields import Whole, listed
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.shaped import Shaped
from tunecli.ops.tensor.movement import Bounds, settled_slices
from tunecli.ops.tensor.several import Several, Shapes
from tunecli.ops.variable import FreeTensor, axis_name

MAX_PARTS = 64


class SourceWalk(NamedTuple):
    """The indices that one axis of the output takes from an axis of the input."""

    axis: int
    start: Extent
    step: int
    length: Extent

    @property
    def indices(self) -> range:
        return range(self.start, self.start + self.length * self.step, self.step)


def _sliced(axis: int, size: Extent, start: int | None, stop: int | None, step: int) -> SourceWalk:
    """By Python's rules, for a symbolic size too."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def placed(bound: int | None, default: Extent) -> Extent:
        if bound is None:
            return default
        return larger(size + bound, low) if bound < 0 else smaller(bound, high)

    first, last = (low, high) if step > 0 else (high, low)
    first, last = placed(start, first), placed(stop, last)
    span = last - first if step > 0 else first - last
    return SourceWalk(axis, first, step, (span + abs(step) - 1) // abs(step))


class Strided(FreeTensor, Shaped):
    """Each axis of the output walks along one axis of the input, in equal steps."""

    @abstractmethod
    def walks(self) -> list[SourceWalk]:
        """For each axis of the output."""

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(walk.length for walk in self.walks())

    def default_tolerance(self) -> float:
        return 0.0

    def moved_bytes(self) -> int:
        return 2 * self.outputs()[0].nbytes

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        def value(*at: Expr) -> Expr:
            pairs = zip(self.walks(), at, strict=True)
            index = {walk.axis: i * walk.step + walk.start for walk, i in pairs}
            return tensors["input"][tuple(index[axis] for axis in range(len(index)))]

        return [te.compute(self.out_shape, value, "output")]


class Slice(Strided):
    """A copy of `input[start:stop:step]`, by Python's rules. Tensors: `input`, `output`."""

    names = ("slice",)

    start: Bounds = Field((), description="per axis; null or missing: from the first")
    stop: Bounds = Field((), description="per axis, excluded; null or missing: to the last")
    step: Bounds = Field((), description="per axis, and may be negative; null or missing: 1")

    @model_validator(mode="after")
    def _settle_slices(self) -> Self:
        given = {"start": self.start, "stop": self.stop, "step": self.step}
        settled = {key: list(values) for key, values in settled_slices(self.input, given).items()}
        for axis in map(int, self.variable or ()):  # as given, since -1 depends on the size
            start, stop, step = ((*values[axis:], None)[0] for values in given.values())
            backwards = (step or 1) < 0
            # Counted from opposite ends, a start that follows the size overtakes a stop that stays.
            if start is not None and stop is not None and (start < 0) != backwards == (stop < 0):
                raise KeyProblem("variable", f"the slice of axis {axis} is empty at large sizes")
            start = None if start == -backwards else start
            for values, value in zip(settled.values(), (start, stop, step or 1), strict=True):
                values[axis] = value
        self._settle(**{key: tuple(values) for key, values in settled.items()})
        return self

    def _slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop, self.step))

    def walks(self) -> list[SourceWalk]:
        axes = zip(self.input, self._slices(), strict=True)
        return [_sliced(d, n, s.start, s.stop, s.step) for d, (n, s) in enumerate(axes)]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [arrays["input"][self._slices()]]


class Transpose(Strided):
    """A copy with its axes in another order, as NumPy's transpose. Tensors: `input`, `output`."""

    names = ("transpose",)

    order: Annotated[tuple[Whole, ...], BeforeValidator(listed)] = Field(
        description="for each axis of the output, the input's: [0, 2, 3, 1] turns NCHW into NHWC"
    )

    @model_validator(mode="after")
    def _settle_order(self) -> Self:
        rank = len(self.input)
        order = tuple(axis + rank if axis < 0 else axis for axis in self.order)
        if sorted(order) != list(range(rank)):
            raise KeyProblem("order", f"give each of the axes 0 to {rank - 1} once")
        self._settle(order=order)
        return self

    def walks(self) -> list[SourceWalk]:
        return [SourceWalk(axis, 0, 1, self.input[axis]) for axis in self.order]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [arrays["input"].transpose(self.order)]


class Concat(Several):
    """The inputs side by side along one axis. Tensors: `x0`, `x1` and so on, `output`.

    If `axis` itself is `variable`, each input has a size of its own along it.
    """

    names = ("concat",)

    shapes: Shapes = Field(
        alias="inputs",
        min_length=1,
        max_length=MAX_PARTS,
        description="1 to 64 shapes, which differ only along axis",
    )
    axis: Whole = Field(description="a negative one counts from the last")

    @model_validator(mode="after")
    def _settle_axis(self) -> Self:
        first, rank = self.shapes[0], len(self.shapes[0])
        if not -rank <= self.axis < rank:
            raise KeyProblem("axis", f"the inputs have {rank} axes; give one from 0 to {rank - 1}")
        self._settle(axis=self.axis % rank)
        for index, shape in enumerate(self.shapes):
            if len(shape) != rank or self._along(shape, 0) != self._along(first, 0):
                raise KeyProblem(
                    "inputs",
                    f"x0 is {list(first)} and x{index} is {list(shape)}; "
                    f"they may differ only along axis {self.axis}",
                )
        return self

    def _along(self, items: Sequence[Any], item: Any) -> tuple[Any, ...]:
        """With `item` in the place of the axis."""
        return (*items[: self.axis], item, *items[self.axis + 1 :])

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self._along(self.shapes[0], sum(shape[self.axis] for shape in self.shapes))

    def _symbol(self, index: int, axis: int) -> str:
        return axis_name(axis) + (f"_of_x{index}" if axis == self.axis else "")

    def tuned_sizes(self) -> dict[str, int]:
        pairs = itertools.product(enumerate(self.shapes), map(int, self.variable or ()))
        return {self._symbol(index, axis): shape[axis] for (index, shape), axis in pairs}

    def keys_at(self, sizes: Mapping[str, Extent]) -> dict[str, Any]:
        shapes = (
            tuple(sizes.get(self._symbol(index, axis), n) for axis, n in enumerate(shape))
            for index, shape in enumerate(self.shapes)
        )
        return {"shapes": tuple(shapes)}

    @property
    def rows(self) -> int:
        """How often the inputs take turns in the output's memory."""
        return math.prod(self.shapes[0][: self.axis])

    def default_tolerance(self) -> float:
        return 0.0

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [np.concatenate([arrays[t.name] for t in self.inputs()], self.axis)]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()
        starts = [0, *itertools.accumulate(shape[self.axis] for shape in self.shapes)]

        def among(first: int, last: int, at: Sequence[Expr]) -> Expr:
            place, middle = at[self.axis], (first + last) // 2
            if last - first == 1:
                return tensors[f"x{first}"][self._along(at, place - starts[first])].asobject()
            halves = among(first, middle, at), among(middle, last, at)
            return m.guarded(place < starts[middle], *halves)

        return [te.compute(self.out_shape, lambda *at: among(0, len(self.shapes), at), "output")]
