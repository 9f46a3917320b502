"""Operators whose every output is a copy of one input element: slice, transpose and concat."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tunecli.ops.base import Arrays, KeyProblem
from tunecli.ops.fields import Whole, listed
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.shaped import Shaped
from tunecli.ops.tensor.movement import Bounds, settled_slices
from tunecli.ops.tensor.several import Several, Shapes

MAX_PARTS = 64


class Strided(Shaped):
    """Each axis of the output walks along one axis of the input, in equal steps."""

    @abstractmethod
    def walks(self) -> list[tuple[int, range]]:
        """For each axis of the output: the input's axis, and the indices taken from it."""

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(len(indices) for _, indices in self.walks())

    def default_tolerance(self) -> float:
        return 0.0

    def moved_bytes(self) -> int:
        return 2 * self.outputs()[0].nbytes

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        def value(*at: Expr) -> Expr:
            pairs = zip(self.walks(), at, strict=True)
            index = {axis: i * taken.step + taken.start for (axis, taken), i in pairs}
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
        self._settle(**settled_slices(self.input, given))
        return self

    def _slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop, self.step))

    def walks(self) -> list[tuple[int, range]]:
        return [(d, range(self.input[d])[part]) for d, part in enumerate(self._slices())]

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

    def walks(self) -> list[tuple[int, range]]:
        return [(axis, range(self.input[axis])) for axis in self.order]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [arrays["input"].transpose(self.order)]


class Concat(Several):
    """The inputs side by side along one axis. Tensors: `x0`, `x1` and so on, `output`."""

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
