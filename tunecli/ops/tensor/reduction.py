"""Operators that combine all the elements along some axes: reductions and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tunecli.ops.base import Arrays, KeyProblem, random_array
from tunecli.ops.fields import Layout, Sizes, Whole, choice, listed
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.shaped import AnyImage, Floating, Shaped
from tunecli.ops.variable import FreeImage, FreeTensor

_Method = Literal["mean", "sum", "max", "min"]
_LONGEST_STAGE = 1024  # terms; a longer axis is combined in two stages, which more threads share


def checked_axis(key: str, axis: int, rank: int) -> int:
    """Counted from the start."""
    if not -rank <= axis < rank:
        raise KeyProblem(key, f"the input has {rank} axes; give one from {-rank} to {rank - 1}")
    return axis % rank


def combined(
    name: str, term: Callable[..., Expr], shape: Sequence[int], axes: Sequence[int], how: str
) -> Callable[..., Expr]:
    """In TE, the "sum" or the "max" of `term(*index)` along these axes, one axis a stage.

    The result is read like the term, at any index along those axes. A maximum keeps a NaN.
    """
    from tvm import te

    m, shape = Maths(), list(shape)

    def stage(term: Callable[..., Expr], axis: int, parts: int) -> Callable[..., Expr]:
        extent = shape[axis]

        def total(*at: Expr) -> Expr:
            turn = te.reduce_axis((0, -(-extent // parts)))
            index = turn * parts + at[axis] if parts > 1 else turn
            value = term(*at[:axis], index, *at[axis + 1 :])
            if extent % parts:
                value = m.guarded(index < extent, value, 0 if how == "sum" else -math.inf)
            return te.sum(value, turn) if how == "sum" else m.largest(value, [turn], keep_nan=True)

        shape[axis] = parts
        totals = te.compute(shape, total, f"{name}_{axis}_{parts}")
        return lambda *at: totals[(*at[:axis], at[axis] if parts > 1 else 0, *at[axis + 1 :])]

    for axis in axes:
        if shape[axis] > _LONGEST_STAGE:
            term = stage(term, axis, math.isqrt(shape[axis]))
        if shape[axis] > 1:
            term = stage(term, axis, 1)
    return term


class Reduction(Shaped):
    dtype: Floating = Field("float32", description="of the input and the output")

    @property
    def reduced(self) -> tuple[int, ...]:
        """The axes."""
        raise NotImplementedError

    @property
    def how(self) -> str:
        raise NotImplementedError

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(1 if d in self.reduced else n for d, n in enumerate(self.input))

    @property
    def terms(self) -> int:
        """Of each output."""
        return math.prod(self.input[axis] for axis in self.reduced)

    def flops(self) -> int:
        return math.prod(self.input)

    def default_tolerance(self) -> float:
        return 0.0 if self.how in ("max", "min") else super().default_tolerance()

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [getattr(np, self.how)(arrays["input"], self.reduced, keepdims=True)]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m, adds = Maths(), self.how in ("mean", "sum")
        dtype = "float64" if adds else self.wide
        # A minimum is the negated maximum of the negated terms.
        before, after = {"min": (-1, -1), "mean": (1, 1 / self.terms)}.get(self.how, (1, 1))

        def term(*at: Expr) -> Expr:
            return m.cast(tensors["input"][at], dtype) * m.number(before, dtype)

        total = combined("totals", term, self.input, self.reduced, "sum" if adds else "max")

        def output(*at: Expr) -> Expr:
            return m.cast(total(*at) * m.number(after, dtype), self.dtype)

        return [te.compute(self.out_shape, output, "output")]


class Reduce(FreeTensor, Reduction):
    """The mean, sum, maximum or minimum along some axes. Tensors: `input`, `output`.

    The output keeps those axes, with size 1. Sums are taken in float64. A NaN gives a NaN.
    """

    names = ("reduce",)

    axes: Annotated[tuple[Whole, ...], BeforeValidator(listed)] = Field(
        min_length=1, description="one axis or several; a negative one counts from the end"
    )
    method: Annotated[_Method, choice(_Method)] = Field(description="how they are combined")

    @model_validator(mode="after")
    def _settle_axes(self) -> Self:
        axes = sorted(checked_axis("axes", axis, len(self.input)) for axis in self.axes)
        if len(set(axes)) < len(axes):
            raise KeyProblem("axes", "names an axis twice")
        self._settle(axes=tuple(axes))
        self.refuse_variable_from(axes[-1] + 1, "it comes after the reduced axes")
        return self

    @property
    def reduced(self) -> tuple[int, ...]:
        return self.axes

    @property
    def how(self) -> str:
        return self.method


class GlobalPool(FreeImage, Reduction, AnyImage):
    """`reduce` along all the spatial axes, by the mean or the maximum."""

    names = ("global_avg_pool", "global_max_pool")

    layout: Layout = Field(description="of the input and the output")
    input: Sizes = Field(description="the input's shape, in the order of layout")

    @property
    def reduced(self) -> tuple[int, ...]:
        return self.parts(range(len(self.input)))[2]

    @property
    def how(self) -> str:
        return "mean" if self.op == "global_avg_pool" else "max"


class Softmax(FreeTensor, Shaped):
    """eˣ over its sum along an axis, or the logarithm of that. Tensors: `input`, `output`.

    As in PyTorch, an input of -inf gives 0 (with `log`, -inf). A line that holds a NaN or +inf,
    or nothing but -inf, is all NaN.
    """

    names = ("softmax",)

    dtype: Floating = Field("float32", description="of the input and the output")
    axis: Whole = Field(-1, description="a negative one counts from the end")
    log: bool = Field(False, description="gives log_softmax")

    @model_validator(mode="after")
    def _settle_axis(self) -> Self:
        self._settle(axis=checked_axis("axis", self.axis, rank := len(self.input)) - rank)
        self.refuse_variable_from(rank + self.axis, "only those before axis can be")
        return self

    def flops(self) -> int:
        return 20 * math.prod(self.input)

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """The second case overflows unless each line's maximum is subtracted."""
        x = random_array(rng, self.inputs()[0], signed, 3)
        return {"input": x if signed else x + x.dtype.type(100)}

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        with np.errstate(invalid="ignore"):
            x = arrays["input"] - arrays["input"].max(self.axis, keepdims=True)
        total = np.exp(x).sum(self.axis, keepdims=True)
        return [x - np.log(total) if self.log else np.exp(x) / total]

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m, axes = Maths(), [self.axis % len(self.input)]

        def value(*at: Expr) -> Expr:
            return m.cast(tensors["input"][at], self.wide)

        largest = combined("largest", value, self.input, axes, "max")

        def power(*at: Expr) -> Expr:
            return m.cast(m.exp(value(*at) - largest(*at)), "float64")

        total = combined("total", power, self.input, axes, "sum")

        def output(*at: Expr) -> Expr:
            x, divisor = value(*at) - largest(*at), m.cast(total(*at), self.wide)
            return m.cast(x - m.log(divisor) if self.log else m.exp(x) / divisor, self.dtype)

        return [te.compute(self.input, output, "output")]
