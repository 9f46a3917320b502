"""From a layer's sums to its outputs: bias, residual, activation and the store."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from tunecli.ops.conv.activations import activate_scalar
from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import Expr, lane_count, round_up, scalar_type
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.vector import Lanes, VectorEmitter


def reserve_bias(frame: Frame, layer: Layer) -> None:
    if layer.bias:
        size = round_up(layer.groups * layer.out_channels, 16)
        frame.reserve(f"{layer.bias.name}_packed", layer.sum_dtype, size, "packed")


def pack_bias(f: Function, layer: Layer) -> None:
    if bias := layer.bias:
        given, packed = f.memory(bias.name), f.memory(f"{bias.name}_packed")
        with f.each([layer.groups, layer.out_channels]) as (g, k):
            f.store(packed, g * layer.out_channels + k, f.load(given, bias.at(k, g), 1))


class Epilogue:
    """Stores vectors along the output's last axis. The residual lies as the output does."""

    def __init__(self, f: Function, layer: Layer) -> None:
        self.f, self.layer, self.y = f, layer, f.memory(layer.y.name)
        self._bias = f.memory(f"{layer.bias.name}_packed") if layer.bias else None
        self._residual = f.memory(layer.residual.name) if layer.residual else None

    def bias(self, group: Expr, channel: Expr, width: int) -> Expr:
        """The bias of `width` channels from this one on; zero if the layer has none."""
        if not self._bias:
            return self.f.splat(0, width, self.layer.sum_dtype)
        return self.f.let(self.f.load(self._bias, group * self.layer.out_channels + channel, width))

    def offset(self, n: Expr, group: Expr, channel: Expr, at: Sequence[Expr]) -> Expr:
        return self.layer.y.at(n, group, channel, at)

    def store(self, biased: Expr, offset: Expr, lanes: Lanes) -> None:
        f = self.f
        if self._residual:
            biased = biased + f.load(self._residual, offset, lanes)
        value = activate(f, self.layer.activation, self.layer.slope, biased)
        f.store(self.y, offset, value, lanes)


def activate(f: VectorEmitter, name: str, slope: float, x: Expr) -> Expr:
    """Comparing, with the operands in this order, compiles to a max that keeps a NaN."""
    if name == "none":
        return x
    x, dtype = f.let(x), scalar_type(x)
    zero, one = f.like(0, x), f.like(1, x)
    if name == "leaky_relu":
        return f.select(x < zero, x * f.like(slope, x), x)
    if name in ("relu", "relu6"):
        x = f.let(f.select(x < zero, zero, x))
        return f.select(x > f.like(6, x), f.like(6, x), x) if name == "relu6" else x
    if dtype == "float64":  # the polynomials below are for float32, so call the C library
        width = lane_count(x)
        values = f.array(dtype, width)
        f.store(values, 0, x)
        with f.loop(width) as lane:
            f.write(values, lane, activate_scalar(name, slope, f.read(values, lane), dtype))
        return f.load(values, 0, width)
    if name == "gelu":
        z = f.let(f.intrinsic("llvm.fabs", x) * f.like(math.sqrt(0.5), x))
        t = f.let(one / f.fma(z, f.like(0.5, x), one))
        tail = f.let(t * _polynomial(f, _erfc_factor(), t) * exp(f, x * x * f.like(-0.5, x)))
        return x * f.select(x < zero, tail, one - tail)
    return (x if name == "silu" else one) / (one + exp(f, x * f.like(-1, x)))


def _polynomial(f: VectorEmitter, coefficients: Sequence[float], x: Expr) -> Expr:
    total = f.like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = f.fma(total, x, f.like(coefficient, x))
    return total


def exp(f: VectorEmitter, x: Expr) -> Expr:
    """eˣ = 2ⁿ·eʳ, with r small. It saturates at 0 and at infinity."""
    x = f.let(x)
    x = f.let(f.select(x < f.like(-88, x), f.like(-88, x), x))
    x = f.let(f.select(x > f.like(89, x), f.like(89, x), x))
    shifter = f.like(1.5 * 2**23 + 127, x)  # adding it leaves n + 127 in the lowest bits
    shifted = f.let(f.fma(x, f.like(1 / math.log(2), x), shifter))
    n, high = f.let(shifted - shifter), round(math.log(2) * 4096) / 4096
    r = f.let(f.fma(n, f.like(high - math.log(2), x), f.fma(n, f.like(-high, x), x)))
    bits = f.bits_as(shifted, "int32")
    power = f.bits_as(bits << f.like(23, bits), "float32")
    return _polynomial(f, [1 / math.factorial(i) for i in range(8)], r) * power


@cache
def _erfc_factor() -> list[float]:
    """p such that erfc(z) / 2 = t·p(t)·exp(−z²), where t = 1 / (1 + z/2) and z is 0 to 10."""
    z = 5 + 5 * np.cos(np.linspace(0, np.pi, 400))
    t = 1 / (1 + z / 2)
    exact = np.array([math.erfc(v) * math.exp(v * v) for v in z]) / 2 / t
    return [float(c) for c in np.polynomial.polynomial.polyfit(t, exact, 8, w=1 / exact)]
