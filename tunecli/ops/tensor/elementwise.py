"""Operators whose every output depends on the same element of each input."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.polynomial import Polynomial
from pydantic import Field, model_validator

from tunecli.core.tensors import Tensor, is_integer, numpy_dtype
from tunecli.ops.base import Arrays, KeyProblem, random_array
from tunecli.ops.conv.layer import sum_dtype
from tunecli.ops.fields import Layout, Whole, choice
from tunecli.ops.maths import Expr, Maths, economised
from tunecli.ops.shaped import Floating, Shaped

_Quantized = Literal["uint8", "int8"]
_SINC = Polynomial([(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(16)])  # in x²


class Elementwise(Shaped):
    """Constants hold one value, or one for each index of `channel_axis`."""

    @property
    def channel_axis(self) -> int | None:
        return None

    @abstractmethod
    def element(self, m: Maths, *values: Expr) -> Expr:
        """One output, from the inputs in order, each in the type of its arithmetic."""

    def define(self, tensors: dict[str, Any]) -> Sequence[Any]:
        from tvm import te

        m, (output,) = Maths(), self.outputs()

        def value(*at: Expr) -> Expr:
            channel = 0 if self.channel_axis is None else at[self.channel_axis]
            values = (
                m.cast(tensors[t.name][channel if t.constant else at], sum_dtype(t.dtype))
                for t in self.inputs()
            )
            return m.cast(self.element(m, *values), output.dtype)

        return [te.compute(output.shape, value, output.name)]

    def _planted(self, array: np.ndarray, *values: float) -> None:
        """Put edge cases among random test inputs."""
        for place, value in enumerate(values):
            array.flat[1 + 2 * place :: 61] = value


class PerChannel(Elementwise):
    dtype: Floating = Field("float32", description="of the input")
    per_channel: bool = Field(False, description="constants have one value per channel, not one")
    layout: Layout | None = Field(None, description="says which axis holds the channels")
    axis: Whole | None = Field(None, description="the channels' axis; implies per_channel")

    @model_validator(mode="after")
    def _settle_axis(self) -> Self:
        axis, rank = self.axis, len(self.input)
        if axis is not None and not self.per_channel and "per_channel" in self.model_fields_set:
            raise KeyProblem("axis", "has no effect with per_channel: false; remove one")
        if axis is None and self.per_channel:
            if self.layout is None or len(self.layout) != rank:
                raise KeyProblem("layout", f"per_channel needs a layout of {rank} letters, or axis")
            axis = self.layout.index("C")
        if axis is not None and not -rank <= axis < rank:
            raise KeyProblem("axis", f"the input has {rank} axes; give one from 0 to {rank - 1}")
        self._settle(axis=axis and axis % rank, per_channel=axis is not None, layout=None)
        return self

    @property
    def channel_axis(self) -> int | None:
        return self.axis

    def _constant(self, name: str, dtype: str) -> Tensor:
        return Tensor(name, (1 if self.axis is None else self.input[self.axis],), dtype, True)

    def _spread(self, constant: np.ndarray) -> np.ndarray:
        return constant.reshape(-1, *[1] * (len(self.input) - 1 - (self.axis or 0)))


class Prelu(PerChannel):
    """x where x ≥ 0, and slope × x below. Tensors: `input`, `slope` (constant), `output`.

    Unsupported from ONNX: a `slope` that varies along more than one axis.
    """

    names = ("prelu",)

    def inputs(self) -> Sequence[Tensor]:
        return [*super().inputs(), self._constant("slope", self.dtype)]

    def element(self, m: Maths, *values: Expr) -> Expr:
        x, slope = values
        return m.select(x < 0, x * slope, x)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        x = arrays["input"]
        return [np.maximum(x, 0) + self._spread(arrays["slope"]) * np.minimum(x, 0)]


class Quantize(PerChannel):
    """ONNX's QuantizeLinear: round(x / scale) + zero point, ties to even, saturated.

    Tensors: `input`, `scale` and `zero_point` (constants), `output`. The division is in float32,
    or float64 for such input, and so is `scale`. A NaN gives the lowest value. Unsupported from
    ONNX: `block_size`, and any `out_dtype` but 8-bit integers.
    """

    names = ("quantize",)

    out_dtype: Annotated[_Quantized, choice(_Quantized)] = Field(
        "uint8", description="of the output and the zero point"
    )

    def inputs(self) -> Sequence[Tensor]:
        constants = self._constant("scale", self.wide), self._constant("zero_point", self.out_dtype)
        return [*super().inputs(), *constants]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self.input, self.out_dtype)]

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        """Scales that saturate some values, and many values on or next to a tie."""
        x, scale, zero_point = self.inputs()
        scales = rng.uniform(0.01, 0.03, scale.shape).astype(scale.dtype)
        values = random_array(rng, Tensor("", x.shape, self.wide), signed, 100)
        values.flat[::2] = np.floor(values.flat[::2]) + 0.5
        return {
            "input": (values * self._spread(scales)).astype(numpy_dtype(x.dtype)),
            "scale": scales,
            "zero_point": random_array(rng, zero_point) // 2,
        }

    def element(self, m: Maths, *values: Expr) -> Expr:
        x, scale, zero_point = values
        limits = np.iinfo(self.out_dtype)
        level = m.rounded(x / scale, "round") + m.cast(zero_point, self.wide)
        return m.cast(m.clamp(level, limits.min, limits.max), "int32")

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        x, scale = (arrays[name].astype(self.wide) for name in ("input", "scale"))
        levels = np.rint(x / self._spread(scale)) + self._spread(arrays["zero_point"])
        limits = np.iinfo(self.out_dtype)
        return [np.fmin(np.fmax(levels, limits.min), limits.max)]


class Round(Elementwise):
    """To the nearest whole number, ties to even. Tensors: `input`, `output`."""

    names = ("round",)

    dtype: Floating = Field("float32", description="of the input and the output")

    def default_tolerance(self) -> float:
        return 0.0

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        x = random_array(rng, self.inputs()[0], signed, 10)
        self._planted(x, 0.5, 1.5, 2.5, -0.5, -3.5, 0.49999997)
        return {"input": x}

    def element(self, m: Maths, *values: Expr) -> Expr:
        return m.rounded(values[0], "round")

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [np.rint(arrays["input"])]


class ReluBackward(Elementwise):
    """The gradient where the input is above 0, else 0.

    Tensors: `input`, `grad_output`, `grad_input`.
    """

    names = ("relu_backward",)

    def inputs(self) -> Sequence[Tensor]:
        return [*super().inputs(), Tensor("grad_output", self.input, self.dtype)]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("grad_input", self.input, self.dtype)]

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        arrays = super().test_inputs(rng, signed)
        self._planted(arrays["input"], 0)
        return arrays

    def element(self, m: Maths, *values: Expr) -> Expr:
        x, gradient = values
        return m.select(x > 0, gradient, 0)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [np.where(arrays["input"] > 0, arrays["grad_output"], 0)]


class _Periodic(Elementwise):
    """sin πx as a series in r = x − round(x), which is exact however large x is."""

    def test_inputs(self, rng: np.random.Generator, signed: bool) -> Arrays:
        arrays = super().test_inputs(rng, signed)
        x = arrays["input"]
        x[...] = x % 7 if is_integer(self.dtype) else x * 3
        self._planted(x, 0, 1e-4, 0.5, 1, 100.25)
        x.flat[0] = 0 if is_integer(self.dtype) else 0.3
        return arrays

    def flops(self) -> int:
        return 20 * math.prod(self.input)

    def _reduced(self, m: Maths, x: Expr) -> tuple[Expr, Expr]:
        """round(x), and r."""
        whole = m.let(m.rounded(x, "round"))
        return whole, m.let(x - whole)

    def _evaluated(self, m: Maths, square: Expr, series: Polynomial) -> Expr:
        """A series in r², to about the precision of its type."""
        terms = 9 if self.dtype == "float64" else 5
        return m.let(m.polynomial(square, economised(series, terms, 0, 0.25)))


class Sinc(_Periodic):
    """sin(πx)/(πx), and 1 at 0. Tensors: `input`, `output`."""

    names = ("sinc",)

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("output", self.input, "float64" if is_integer(self.dtype) else self.dtype)]

    def element(self, m: Maths, *values: Expr) -> Expr:
        (x,) = values
        if is_integer(self.dtype):
            return m.select(m.equal(x, 0), m.number(1, "float64"), 0)
        whole, r = self._reduced(m, x)
        value = self._evaluated(m, r * r, _SINC)
        return m.select(m.equal(whole, 0), value, value * (m.alternating(r, whole) / x))

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        return [np.sinc(arrays["input"].astype(np.float64))]


class SincBackward(_Periodic):
    """The gradient of sinc's input: (cos πx − sinc x) / x, and 0 at 0, times `grad_output`.

    Tensors: `input`, `grad_output`, `existing` (with `accumulate`), `grad_input`.
    """

    names = ("sinc_backward",)

    dtype: Floating = Field("float32", description="of every tensor")
    accumulate: bool = Field(False, description="adds the result to an existing gradient")

    def inputs(self) -> Sequence[Tensor]:
        names = ["input", "grad_output"] + (["existing"] if self.accumulate else [])
        return [Tensor(name, self.input, self.dtype) for name in names]

    def outputs(self) -> Sequence[Tensor]:
        return [Tensor("grad_input", self.input, self.dtype)]

    def element(self, m: Maths, *values: Expr) -> Expr:
        x, gradient, *existing = values
        whole, r = self._reduced(m, x)
        square = m.let(r * r)
        # Near 0 the closed form cancels, so the series is differentiated instead.
        near, value = (self._evaluated(m, square, s) for s in (2 * _SINC.deriv(), _SINC))
        inverse = m.let(1 / x)
        far = m.alternating(inverse, whole) * (near * square + value * (whole * inverse))
        return sum(existing, m.select(m.equal(whole, 0), near * r, far) * gradient)

    def reference(self, arrays: Arrays) -> Sequence[np.ndarray]:
        x = arrays["input"]
        t, small = np.pi * x, np.abs(x) < 0.005
        closed = (np.cos(t) - np.sinc(x)) / np.where(small, 1, x)
        slope = np.where(small, -np.pi * t * (1 / 3 - t**2 / 30 + t**4 / 840), closed)
        return [slope * arrays["grad_output"] + arrays.get("existing", 0)]
