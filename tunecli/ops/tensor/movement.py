"""Operators that only move elements: each axis of the output is a map into a source."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tunecli.core.tensors import Tensor, is_integer, numpy_dtype
from tunecli.ops.base import Arrays, KeyProblem
from tunecli.ops.conv.shape import Padding
from tunecli.ops.fields import Sizes, Whole, choice, listed, sides
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.shaped import Shaped
from tunecli.ops.variable import FreeTensor

_Mode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]
Bounds = Annotated[tuple[Whole | None, ...], BeforeValidator(listed)]


def settled_slices(shape: Sequence[int], given: dict[str, Any]) -> dict[str, Any]:
    """The keys for a slice's starts, ends and steps, in this order, in their one spelling."""
    rank, (start_key, end_key, step_key) = len(shape), given
    for key, values in given.items():
        if len(values) > rank:
            raise KeyProblem(key, f"give at most one value for each of the {rank} axes")
    if 0 in given[step_key]:
        raise KeyProblem(step_key, "must not be 0")
    slices = map(slice, *(values + (None,) * (rank - len(values)) for values in given.values()))
    picked = [range(size)[part] for size, part in zip(shape, slices, strict=True)]
    for axis, indices in enumerate(picked):
        if not indices:
            raise KeyProblem(end_key, f"the slice of axis {axis} is empty; widen it")
    steps = tuple(indices.step if len(indices) > 1 else 1 for indices in picked)
    ends = (r[-1] + (1 if step > 0 else -1) for r, step in zip(picked, steps, strict=True))
    return {
        start_key: tuple(indices[0] for indices in picked),
        end_key: tuple(end if end >= 0 else None for end in ends),
        step_key: steps,
    }


@dataclass(frozen=True)
class SourceRun:
    """Along one axis, the output `outs[i]` is the source's `first + i * direction`."""

    outs: range
    first: int = 0
    direction: int = 1


class Movement(Shaped):
    """An output that lies in a run on every axis comes from `source`; the rest is background."""

    @abstractmethod
    def runs(self) -> list[list[SourceRun]]:
        """For each axis."""

    @property
    def source(self) -> Tensor:
        return self.inputs()[-1]

    @property
    def background(self) -> float | None:
        """A constant, or None for the same element of `input`."""
        return 0

    def default_tolerance(self) -> float:
        return 0.0

    def source_index(self, m: Maths, axis: int, out: Expr) -> tuple[Expr, Expr]:
        """The index in the source, always a valid one, and whether the output is in a run."""
        runs, size = self.runs()[axis], self.source.shape[axis]
        if runs == [SourceRun(range(self.out_shape[axis]))]:
            return out, True
        index = None
        for run in runs:
            own = (out - run.outs.start) // run.outs.step * run.direction + run.first
            index = own if index is None else m.select(out < run.outs.start, index, own)
        first, last, step = runs[0].outs.start, runs[-1].outs[-1], runs[0].outs.step
        inside = [out >= first] if first > 0 else []
        if last < self.out_shape[axis] - 1:
            inside.append(out <= last)
        if step > 1:
            inside.append(m.equal((out - first) % step, 0))
        return m.clamp(index, 0, size - 1), m.all(*inside)

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m = Maths()

        def value(*at: Expr) -> Expr:
            index, inside = zip(
                *(self.source_index(m, *pair) for pair in enumerate(at)), strict=True
            )
            other = tensors["input"][at] if self.background is None else self.background
            return m.guarded(m.all(*inside), tensors[self.source.name][index], other)

        return [te.compute(self.out_shape, value, "output")]


class Pad(FreeTensor, Movement):
    """NumPy's pad and ONNX's Pad, of any rank. Tensors: `input`, `output`.

    Unsupported from ONNX: `negative` padding, which crops.
    """

    names = ("pad",)

    padding: Padding = Field(
        description="a number; for each axis of the input a number or [before, after]; "
        "or all befores, then all afters"
    )
    mode: Annotated[_Mode, choice(_Mode, replicate="edge", circular="wrap")] = Field(
        "constant", description="symmetric mirrors with the edge element, reflect without it"
    )
    value: float = Field(0.0, description="of constant")

    @model_validator(mode="after")
    def _settle_padding(self) -> Self:
        if isinstance(self.padding, str):
            raise KeyProblem("padding", "give numbers: pad has no kernel to derive them from")
        self._settle(padding=sides(self.padding, len(self.input)))
        for axis, (size, pair) in enumerate(zip(self.input, self._sides, strict=True)):
            most = size - (self.mode == "reflect")
            if self.mode not in ("constant", "edge") and max(pair) > most:
                raise KeyProblem("padding", f"{self.mode} can add at most {most} on axis {axis}")
        if self.value and self.mode != "constant":
            raise KeyProblem("value", "has no effect; set mode: constant")
        with np.errstate(all="ignore"):
            stored = float(np.array(self.value).astype(numpy_dtype(self.dtype)))
        if not np.isfinite(stored) or (is_integer(self.dtype) and stored != self.value):
            raise KeyProblem("value", f"does not fit {self.dtype}; give one that does")
        return self

    @property
    def _sides(self) -> Any:
        return self.padding

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(size + sum(pair) for size, pair in zip(self.input, self._sides, strict=True))

    @property
    def background(self) -> float:
        return float(np.array(self.value).astype(numpy_dtype(self.dtype)))

    def runs(self) -> list[list[SourceRun]]:
        found = []
        for size, (before, after) in zip(self.input, self._sides, strict=True):
            end = before + size
            runs = [SourceRun(range(before, end))]
            if self.mode != "constant":
                left, right, direction = {
                    "reflect": (before, size - 2, -1),
                    "symmetric": (before - 1, size - 1, -1),
                    "edge": (0, size - 1, 0),
                    "wrap": (size - before, 0, 1),
                }[self.mode]
                runs.insert(0, SourceRun(range(before), left, direction))
                runs.append(SourceRun(range(end, end + after), right, direction))
            found.append([run for run in runs if run.outs])
        return found

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        if self.mode == "constant":
            return [np.pad(arrays["input"], self._sides, constant_values=self.background)]
        return [np.pad(arrays["input"], self._sides, self.mode)]


class Dilate(Movement):
    """Zeros between elements: n become (n − 1) × stride + 1. Tensors: `input`, `output`."""

    names = ("dilate",)

    stride: Sizes = Field(description="one for each axis of the input; 1 leaves an axis alone")

    @model_validator(mode="after")
    def _settle_stride(self) -> Self:
        self._settle(stride=self.for_each_axis("stride", self.stride))
        return self

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple((n - 1) * step + 1 for n, step in zip(self.input, self.stride, strict=True))

    def runs(self) -> list[list[SourceRun]]:
        return [
            [SourceRun(range(0, *pair))] for pair in zip(self.out_shape, self.stride, strict=True)
        ]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        out = np.zeros(self.out_shape, arrays["input"].dtype)
        out[tuple(slice(None, None, step) for step in self.stride)] = arrays["input"]
        return [out]


class StridedSet(Movement):
    """A copy of `input` with `input[begin:end:step] = values`, by Python's rules for slices.

    Tensors: `input`, `values` (of the slice's shape), `output`.
    """

    names = ("strided_set",)

    begin: Bounds = Field((), description="per axis; null or missing: from the start")
    end: Bounds = Field((), description="per axis, excluded; null or missing: to the end")
    step: Bounds = Field((), description="per axis, and may be negative; null or missing: 1")

    @model_validator(mode="after")
    def _settle_slices(self) -> Self:
        given = {"begin": self.begin, "end": self.end, "step": self.step}
        self._settle(**settled_slices(self.input, given))
        return self

    def _slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.begin, self.end, self.step))

    def _picked(self) -> list[range]:
        return [range(size)[part] for size, part in zip(self.input, self._slices(), strict=True)]

    @property
    def background(self) -> None:
        return None

    def inputs(self) -> Sequence[Tensor]:
        return [*super().inputs(), Tensor("values", tuple(map(len, self._picked())), self.dtype)]

    def runs(self) -> list[list[SourceRun]]:
        return [
            [SourceRun(r) if r.step > 0 else SourceRun(r[::-1], len(r) - 1, -1)]
            for r in self._picked()
        ]

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        out = arrays["input"].copy()
        out[self._slices()] = arrays["values"]
        return [out]
