"""Elementary functions on float32 vectors, each good to a few roundings of its result.

A result below the smallest normal number may become zero. float64 goes to the C library.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tunecli.ops.maths import Maths, StatementMaths
from tunecli.templates.tir import Expr, lane_count, scalar_type
from tunecli.templates.x86.emit.vector import VectorEmitter

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 4096) / 4096  # so few bits that its product with an exponent is exact
_SQRT_HALF_BITS = 0x3F3504F3
_SCALE = "llvm.x86.avx512.mask.scalef.ps.512"
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5  # 2²²⁴ / π
_HUGE_ANGLE = 2.0**20


@functools.cache
def _fitted(function: Callable[[float], float], low: float, high: float, terms: int) -> list[float]:
    """A polynomial that follows the function with a small relative error, constant term first."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos((np.arange(200) + 0.5) * np.pi / 200)
    y = np.array([function(v) for v in x])
    fit = Chebyshev.fit(x, y, terms - 1, w=1 / np.abs(y))
    return [float(c) for c in fit.convert(kind=Polynomial).coef]


def _exp_factor(r: float) -> float:
    return math.expm1(r) / r


def _expm1_rest(r: float) -> float:
    return (math.expm1(r) - r) / r**2


def _exp2_factor(r: float) -> float:
    return math.expm1(r * _LN2) / r


def _log_factor(r: float) -> float:
    return (math.log1p(r) - r) / r**2


def _sin_factor(square: float) -> float:
    return (math.sin(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _erf_factor(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(beyond_one: float) -> float:
    return math.log(math.erfc(1 + beyond_one))


def _tail_factor(t: float) -> float:
    """The normal distribution's tail beyond x, over t·exp(−x²/2), where t = 1 / (1 + 3x/8)."""
    x = (1 / t - 1) / 0.375
    return math.erfc(x * math.sqrt(0.5)) / 2 * math.exp(x * x / 2) / t


def _inverse_pi_pieces() -> list[float]:
    """1/π as a sum of 29-bit numbers. The product of one with a float32 is exact in float64."""
    return [(_INVERSE_PI >> 224 - end) % 2**29 / 2**end for end in range(29, 224, 29)]


def _for_float32(method: Callable[..., Expr]) -> Callable[..., Expr]:
    """Other types take the method of `Maths`. The arguments may be used many times."""

    @functools.wraps(method)
    def either(self: "VectorMaths", *args: Expr) -> Expr:
        chosen = method if scalar_type(args[0]) == "float32" else getattr(Maths, method.__name__)
        return chosen(self, *map(self.let, args))

    return either


class VectorMaths(StatementMaths):
    """An operator's own expressions, emitted for whole vectors."""

    f: VectorEmitter

    def library(self, name: str, *args: Expr) -> Expr:
        f, dtype, width = self.f, scalar_type(args[0]), lane_count(args[0])
        arrays = [f.array(dtype, width) for _ in args]
        for array, value in zip(arrays, args, strict=True):
            f.store_raw(array, 0, value)
        with f.loop(width) as lane:
            f.write(arrays[0], lane, super().library(name, *(f.read(a, lane) for a in arrays)))
        return f.load_raw(arrays[0], 0, width)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        operands = (self.number(v, a) if isinstance(v, int | float) else v for v in (a, b, c))
        return self.f.fma(*self.spread(*operands))

    def sqrt(self, x: Expr) -> Expr:
        return self.f.intrinsic("llvm.sqrt", x)

    @_for_float32
    def alternating(self, x: Expr, n: Expr) -> Expr:
        f = self.f
        whole = f.cast(self.tirx.min(f.abs(n), 2.0**30), "int32")
        return f.bits_as(f.bits_as(x, "int32") ^ (whole << 31), "float32")

    def _with_sign(self, magnitude: Expr, sign: Expr) -> Expr:
        return self.f.intrinsic("llvm.copysign", magnitude, sign)

    def _fit(self, function: Any, x: Expr, span: Sequence[float], terms: int) -> Expr:
        return self.polynomial(x, _fitted(function, *span, terms))

    # Exponentials

    def _scaled(self, value: Expr, n: Expr) -> Expr:
        """value·2ⁿ, for a whole n from −127, which gives 0, to 128, which gives infinity."""
        f = self.f
        exponent = f.bits_as(n + (2**23 + 127), "int32")  # the sum leaves n + 127 in its last bits
        return value * f.bits_as(exponent << 23, "float32")

    def _between(self, x: Expr, low: float, high: float) -> Expr:
        x = self.let(self.maximum(self.let(x), self.number(low, x)))
        return self.let(self.minimum(x, self.number(high, x)))

    def _exp(self, x: Expr, correction: Expr = None) -> Expr:
        """2ⁿ·eʳ, with r from 0 to ln 2. `correction` is what rounding took from x."""
        x = self._between(x, -88, 89)
        n = self.let(self.rounded(x * (1 / _LN2), "floor"))
        r = self.fma(n, _LN2_HIGH - _LN2, self.fma(n, -_LN2_HIGH, x))
        r = self.let(r if correction is None else r + correction)
        return self._scaled(self.fma(self._fit(_exp_factor, r, (0, _LN2), 6), r, 1), n)

    @_for_float32
    def exp(self, x: Expr) -> Expr:
        return self._exp(x)

    @_for_float32
    def exp2(self, x: Expr) -> Expr:
        f, width = self.f, lane_count(x)
        scales = f.cpu.vector_bytes == 64 and width % 16 == 0  # by an instruction that saturates
        x = x if scales else self._between(x, -127, 128)
        n = self.let(self.rounded(x, "floor"))
        r = self.let(x - n)
        value = self.let(self.fma(self._fit(_exp2_factor, r, (0, 1), 5), r, 1))
        if not scales:
            return self._scaled(value, n)
        unmasked = f.const(-1, "int16"), f.const(4, "int32")  # and in the current rounding mode
        parts = [
            [f.shuffle([v], range(at, at + 16)) for v in (value, n)] for at in range(0, width, 16)
        ]
        return f.shuffle([f.intrinsic(_SCALE, a, b, a, *unmasked) for a, b in parts], range(width))

    @_for_float32
    def expm1(self, x: Expr) -> Expr:
        near = self.fma(self._fit(_expm1_rest, x, (-1, 0), 7), x * x, x)
        return self.select(x > -1, near, self._exp(x) - 1)

    @_for_float32
    def tanh(self, x: Expr) -> Expr:
        t = self.let(self.expm1(self.abs(x) * -2))
        return self._with_sign(t / (t + 2), x)

    @_for_float32
    def erf(self, x: Expr) -> Expr:
        size = self.let(self.minimum(self.let(self.abs(x)), self.number(4, x)))
        near = size * self._fit(_erf_factor, size * size, (0, 1), 7)
        far = 1 - self._exp(self._fit(_log_erfc, size - 1, (0, 3), 8))
        return self._with_sign(self.select(size < 1, near, far), x)

    @_for_float32
    def normal_cdf(self, x: Expr) -> Expr:
        size = self.let(self.minimum(self.let(self.abs(x)), self.number(14, x)))
        t, half = self.let(1 / self.fma(size, 0.375, 1)), self.let(size * -0.5)
        exponent = self.let(half * size)
        density = self._exp(exponent, self.fma(half, size, -exponent))
        tail = self.let(t * self._fit(_tail_factor, t, (0.16, 1), 10) * density)
        return self.select(x < 0, tail, 1 - tail)

    # Logarithms

    def _split(self, x: Expr) -> tuple[Expr, Expr]:
        """n and r with x = 2ⁿ·(1 + r), where 1 + r is from √½ to √2. For positive, finite x."""
        f, tiny = self.f, x < 2.0**-126
        bits = self.let(f.bits_as(self.select(tiny, x * 2.0**23, x), "int32"))
        n = self.let((bits - _SQRT_HALF_BITS) >> 23)
        r = f.bits_as(bits - (n << 23), "float32") - 1
        return self.let(f.cast(n, "float32") - self.select(tiny, f.like(23, x), 0)), self.let(r)

    def _log_at_ends(self, x: Expr, value: Expr) -> Expr:
        """`value` for a positive, finite x, and otherwise the logarithm: −∞, ∞ or NaN."""
        low = self.select(self.equal(x, 0), self.f.like(-math.inf, x), math.nan)
        return self.select(x > 0, self.select(x < math.inf, value, x), low)

    @_for_float32
    def log(self, x: Expr) -> Expr:
        n, r = self._split(x)
        rest = self._fit(_log_factor, r, (math.sqrt(0.5) - 1, math.sqrt(2) - 1), 9)
        small = self.fma(rest, r * r, n * (_LN2 - _LN2_HIGH)) + r
        return self._log_at_ends(x, self.fma(n, _LN2_HIGH, small))

    @_for_float32
    def log1p(self, x: Expr) -> Expr:
        return self.fma(self._fit(_log_factor, x, (0, 1), 10), x * x, x)

    @_for_float32
    def power(self, x: Expr, y: Expr) -> Expr:
        """exp(y·log |x|). The exponent is worked out in float64, as its error grows by its size."""
        f, size = self.f, self.let(self.abs(x))
        n, r = (self.let(f.cast(part, "float64")) for part in self._split(size))
        s = self.let(r / (r + 2))  # log(1 + r) = 2·atanh s
        log = self.fma(n, _LN2, s * self.polynomial(s * s, [2 / k for k in range(1, 14, 2)]))
        wide = self.let(log * f.cast(y, "float64"))
        exponent = self.let(f.cast(wide, "float32"))
        correction = f.cast(wide - f.cast(exponent, "float64"), "float32")
        ordinary = self.all(size > 0, size < math.inf, self.abs(exponent) < 100)
        rough = self._log_at_ends(size, f.cast(log, "float32")) * y
        parts = self.select(ordinary, exponent, rough), self.select(ordinary, correction, 0)
        one = self.tirx.any(*(self.equal(*pair) for pair in ((y, 0), (size, 1))))
        result = self.let(self.select(one, 1, self._exp(*parts)))
        whole = self.equal(self.rounded(y, "floor"), y)
        even = self.equal(self.rounded(y * 0.5, "floor") * 2, y)
        signed = self.select(even, result, self._with_sign(result, x))
        undefined = self.all(x < 0, x > -math.inf)
        return self.select(whole, signed, self.select(undefined, math.nan, result))

    # Waves

    @_for_float32
    def sin(self, x: Expr) -> Expr:
        return self._wave(x, 0)

    @_for_float32
    def cos(self, x: Expr) -> Expr:
        return self._wave(x, 0.5)

    def _wave(self, x: Expr, shift: float) -> Expr:
        """sin(x + shift·π) = (−1)ⁿ·sin r. Whole turns are taken from x/π exactly, in float64."""
        f, wide = self.f, self.let(self.f.cast(x, "float64"))
        first, *later = pieces = _inverse_pi_pieces()
        turns = f.variable(wide * self.number(first, wide))
        rest = f.variable(wide * self.number(math.fsum(later), wide))
        huge = self.abs(x) > _HUGE_ANGLE
        with f.when(huge if lane_count(x) == 1 else f.any_lane(f.cast(huge, "int32"))):
            total = f.like(0, wide)
            for piece in pieces:
                total = self._modulo_two(total + self._modulo_two(wide * self.number(piece, wide)))
            turns.value = self.select(huge, total, turns.value)
            rest.value = self.select(huge, 0, rest.value)
        n = self.let(self.rounded(turns.value + shift, "round"))
        fraction = turns.value - (n - shift) + rest.value
        r = self.let(f.cast(fraction * self.number(math.pi, wide), "float32"))
        square = self.let(r * r)
        value = self.fma(self._fit(_sin_factor, square, (0, 2.5), 5), square * r, r)
        parity = f.bits_as(f.cast(n, "float32") + 1.5 * 2**23, "int32") << 31
        return f.bits_as(f.bits_as(value, "int32") ^ parity, "float32")

    def _modulo_two(self, x: Expr) -> Expr:
        x = self.let(x)
        return self.let(x - self.rounded(x * 0.5, "round") * 2)
