"""Arithmetic on TVM expressions, written once for a TE definition's scalars and for vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tunecli.core.sizes import Symbolic
from tunecli.core.tensors import is_integer

Expr = Any

_FEW_VALUES = 6


def _data_type(value: Expr) -> Any:
    return (value.asobject() if hasattr(value, "asobject") else value).ty.dtype  # TE defers reads


def type_of(value: Expr) -> str:
    """Of one lane."""
    return str(_data_type(value)).partition("x")[0]


def known(value: Expr) -> float | None:
    """The number in every lane, if the value is a constant."""
    if type(value).__name__ == "Broadcast":
        value = value.value
    return value.value if type(value).__name__ in ("FloatImm", "IntImm") else None


class Maths:
    """Python's operators do the rest, but read a float as float32: pass others through `number`."""

    def __init__(self) -> None:
        from tvm import tirx

        self.tirx = tirx

    def let(self, value: Expr) -> Expr:
        """Marks a value that is used twice. Templates that emit statements compute it once."""
        return value

    def scoped(self, compute: Callable[["Maths"], Expr]) -> Expr:
        """`compute(m)`, for an `m` whose `let` takes effect even inside a TE definition.

        Written out, a long formula could grow exponentially. A short one is left as a plain
        expression, which TVM can vectorise, and whose repeated parts the compilers merge.
        """
        inner = _BindingMaths()
        result = compute(inner)
        if len(inner.bound) <= _FEW_VALUES:
            return compute(self)
        for variable, value in reversed(inner.bound):
            result = self.tirx.Let(variable, self._widened_by_bits(value), result)
        return result

    def _widened_by_bits(self, value: Expr) -> Expr:
        """Inside the value of a `Let`, TVM would convert a bfloat16 as if it were an integer."""
        import tvm_ffi

        def widened(cast: Expr) -> Expr:
            if type_of(cast.value) != "bfloat16":
                return cast
            bits = self.tirx.reinterpret("uint16", cast.value).astype("uint32")
            return self.tirx.reinterpret("float32", bits << self.tirx.const(16, "uint32"))

        return tvm_ffi.structural_map(value, (self.tirx.Cast, widened))

    # Elementary functions, of float32 or float64. On x86, vectors have their own.

    def library(self, name: str, *args: Expr) -> Expr:
        """A function of C's maths library, which CUDA has too."""
        dtype = type_of(args[0])
        return self.tirx.call_pure_extern(dtype, name if dtype == "float64" else f"{name}f", *args)

    def exp(self, x: Expr) -> Expr:
        return self.library("exp", x)

    def exp2(self, x: Expr) -> Expr:
        return self.library("exp2", x)

    def expm1(self, x: Expr) -> Expr:
        """eˣ − 1, for x up to 0."""
        return self.library("expm1", x)

    def log(self, x: Expr) -> Expr:
        return self.library("log", x)

    def log1p(self, x: Expr) -> Expr:
        """log(1 + x), for x from 0 to 1."""
        return self.library("log1p", x)

    def power(self, x: Expr, y: Expr) -> Expr:
        return self.library("pow", x, y)

    def sin(self, x: Expr) -> Expr:
        return self.library("sin", x)

    def cos(self, x: Expr) -> Expr:
        return self.library("cos", x)

    def tanh(self, x: Expr) -> Expr:
        return self.library("tanh", x)

    def erf(self, x: Expr) -> Expr:
        return self.library("erf", x)

    def normal_cdf(self, x: Expr) -> Expr:
        return self.library("erfc", x * self.number(-math.sqrt(0.5), x)) * self.number(0.5, x)

    def sqrt(self, x: Expr) -> Expr:
        return self.tirx.sqrt(x)

    def abs(self, x: Expr) -> Expr:
        return self.select(x < 0, -x, x) if is_integer(type_of(x)) else self.tirx.abs(x)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return a * b + c

    def maximum(self, a: Expr, b: Expr) -> Expr:
        """A NaN wins. Beside a constant, that is one instruction on x86."""
        a, b = (b, a) if known(a) is not None else (a, b)
        return self.select(self._or_nan(a < b, b), b, a)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        a, b = (b, a) if known(a) is not None else (a, b)
        return self.select(self._or_nan(a > b, b), b, a)

    def _or_nan(self, condition: Expr, x: Expr) -> Expr:
        number = known(x)
        if is_integer(type_of(x)) or (number is not None and not math.isnan(number)):
            return condition
        return self.tirx.any(condition, self.tirx.isnan(x))

    # Numbers, types and choices

    def alternating(self, x: Expr, n: Expr) -> Expr:
        """x·(−1)ⁿ, for a whole n of the same floating-point type."""
        return self.select(self.equal(self.rounded(n * 0.5, "round") * 2, n), x, x * -1)

    def number(self, value: float, like: Expr | str) -> Expr:
        """A constant of a type, or of an expression's."""
        dtype = like if isinstance(like, str) else type_of(like)
        if is_integer(dtype):
            return self.tirx.IntImm(dtype, int(value))
        if dtype == "float32":
            with np.errstate(over="ignore"):  # TVM refuses what would round to 0 or infinity
                value = float(np.float32(value))
        return self.tirx.FloatImm(dtype, float(value))

    def spread(self, *values: Expr, lanes: int = 1) -> list[Expr]:
        """With scalars repeated into as many lanes as the widest has."""
        lanes = max(lanes, *(_data_type(value).lanes for value in values))
        return [
            v if _data_type(v).lanes == lanes else self.tirx.Broadcast(v, lanes) for v in values
        ]

    def cast(self, value: Expr, dtype: str) -> Expr:
        if isinstance(value, int | float):
            return self.number(value, dtype)
        if isinstance(value, Symbolic):
            value = Symbolic.lowered(value)
        if type_of(value) == dtype:
            return value
        if "bfloat16" in (dtype, type_of(value)):  # TVM converts it to and from float32 alone
            value = value.astype("float32")
        lanes = _data_type(value).lanes
        return value.astype(f"{dtype}x{lanes}" if lanes > 1 else dtype)

    def select(self, condition: Expr, yes: Expr, no: Expr) -> Expr:
        """Both values are computed. One may be a number, or a scalar beside a vector."""
        if isinstance(condition, bool):
            return yes if condition else no
        like = no if isinstance(yes, int | float) else yes
        values = [self.number(v, like) if isinstance(v, int | float) else v for v in (yes, no)]
        return self.tirx.Select(condition, *self.spread(*values, lanes=_data_type(condition).lanes))

    def all(self, *conditions: Expr) -> Expr:
        unknown = [condition for condition in conditions if condition is not True]
        return self.tirx.all(*unknown) if unknown else True

    def equal(self, a: Expr, b: Expr) -> Expr:
        return a.equal(b)

    def within(self, index: Expr, size: int) -> Expr:
        return self.all(index >= 0, index < size)

    def clamp(self, x: Expr, low: Expr, high: Expr) -> Expr:
        """A NaN becomes `low`, so the result is safe to turn into an index."""
        low, high = (self.cast(bound, type_of(x)) for bound in (low, high))
        # With the operands in this order, the maximum drops a NaN on x86 and on CUDA alike.
        return self.let(self.tirx.min(self.tirx.max(x, low), high))

    def rounded(self, x: Expr, rounding: str) -> Expr:
        """By one of ONNX's `nearest_mode`s, or by "round", which takes ties to even."""
        if rounding == "round":
            return self.tirx.nearbyint(x)
        if rounding.startswith("round_prefer"):
            up = rounding.endswith("ceil")
            return self.tirx.floor(x + 0.5) if up else self.tirx.ceil(x - 0.5)
        return getattr(self.tirx, rounding)(x)

    def stepped(self, x: Expr, dtype: str) -> Expr:
        """A float64 result as arithmetic in `dtype` rounds it, for where a jump depends on that."""
        return self.let(self.cast(self.cast(x, dtype), "float64"))

    def polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        """The constant term comes first."""
        x, total = self.let(x), self.number(coefficients[-1], x)
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, self.number(coefficient, x))
        return total

    def choose(self, index: Expr, options: Sequence[Expr]) -> Expr:
        """`options[index]`."""
        if len(options) == 1:
            return options[0]
        half = len(options) // 2
        below, above = self.choose(index, options[:half]), self.choose(index - half, options[half:])
        return self.guarded(index < half, below, above)

    def guarded(self, condition: Expr, value: Expr, otherwise: Expr) -> Expr:
        """`value` is computed only where the condition holds, so it may read memory.

        `select` will not do: TVM simplifies an index by the condition, yet reads it regardless.
        """
        if condition is True:
            return value
        return self.tirx.if_then_else(condition, value, self.cast(otherwise, type_of(value)))

    def largest(self, value: Expr, axes: Sequence[Any], keep_nan: bool) -> Expr:
        """The maximum over reduction axes. TVM's own treats a NaN differently on each target."""
        dtype = type_of(value)

        def larger(best: Expr, other: Expr) -> Expr:
            return self.select(self.beats(other, best, keep_nan), other, best)

        reducer = self.tirx.comm_reducer(larger, lambda _: self.lowest(dtype), "largest")
        return reducer(value, axis=list(axes))

    def beats(self, value: Expr, best: Expr, keep_nan: bool) -> Expr:
        if keep_nan and not is_integer(type_of(value)):
            return self.tirx.any(value > best, self.tirx.isnan(value))
        return value > best

    def lowest(self, dtype: str) -> Expr:
        return self.tirx.min_value(dtype) if is_integer(dtype) else self.number(-math.inf, dtype)


class _BindingMaths(Maths):
    """Collects the variables of `Maths.scoped`."""

    def __init__(self) -> None:
        super().__init__()
        self.bound: list[tuple[Expr, Expr]] = []

    def let(self, value: Expr) -> Expr:
        if isinstance(value, self.tirx.Var) or known(value) is not None:
            return value
        self.bound.append((self.tirx.Var("v", str(_data_type(value))), value))
        return self.bound[-1][0]


class StatementMaths(Maths):
    """For templates that emit statements. `f` is their emitter."""

    def __init__(self, f: Any) -> None:
        super().__init__()
        self.f = f

    def let(self, value: Expr) -> Expr:
        return value if known(value) is not None else self.f.let(value)

    def scoped(self, compute: Callable[[Maths], Expr]) -> Expr:
        return compute(self)


def economised(series: Polynomial, terms: int, low: float, high: float) -> list[float]:
    """So many coefficients that follow a longer series from `low` to `high`. The first is kept."""
    rest = Polynomial(series.coef[1:]).convert(kind=Chebyshev, domain=[low, high])
    return [series.coef[0], *rest.truncate(terms - 1).convert(kind=Polynomial).coef]


def unravel(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(flat // math.prod(shape[d + 1 :]) % extent for d, extent in enumerate(shape))
