"""The operations of a formula: what each means in NumPy, and how it is computed in a kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.ops.maths import Expr, Maths, known

GELU_TANH = (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi))  # tanh's argument


@dataclass(frozen=True)
class Operation:
    parameters: str  # as the docs and the errors show them
    cost: int  # in vector instructions, roughly
    reference: Callable[..., Any]  # of NumPy arrays
    emit: Callable[..., Expr]  # of a `Maths`, and of TVM expressions with equally many lanes
    on_integers: bool = False

    @property
    def arity(self) -> int:
        return self.parameters.count(",") + 1


def _special() -> Any:
    from scipy import special  # slow to import

    return special


def _gelu_tanh_gate(x: Any) -> Any:
    return _special().expit(2 * x * (GELU_TANH[1] + GELU_TANH[3] * x * x))


def _divide(m: Maths, x: Expr, y: Expr) -> Expr:
    if (divisor := known(y)) == 0:  # TVM refuses to divide by a constant zero
        return x * m.number(math.copysign(math.inf, divisor), x)
    return x / y


def _power(m: Maths, x: Expr, y: Expr) -> Expr:
    exponent = known(y)
    if exponent in (0.5, -0.5):
        result = m.sqrt(x)
    elif exponent is not None and abs(exponent) in (1, 2, 3, 4):
        result = math.prod([x] * (int(abs(exponent)) - 1), start=x)
    else:
        return m.power(x, y)
    return result if exponent > 0 else m.number(1, x) / result


def _reference_power(x: Any, y: Any) -> Any:
    if np.ndim(y) == 0 and abs(y) == 0.5:  # as PyTorch; C differs at -inf
        return np.sqrt(x) if y > 0 else 1 / np.sqrt(x)
    return np.power(x, y)


def _clip(m: Maths, x: Expr, low: Expr, high: Expr) -> Expr:
    return m.minimum(m.let(m.maximum(x, low)), high)


def _relu6(m: Maths, x: Expr) -> Expr:
    return _clip(m, x, m.number(0, x), m.number(6, x))


def _hardsigmoid(m: Maths, x: Expr) -> Expr:
    return _relu6(m, m.let(x + 3)) * m.number(1 / 6, x)


def _gelu_tanh(m: Maths, x: Expr) -> Expr:
    factor = m.polynomial(x * x, [-2 * GELU_TANH[1], -2 * GELU_TANH[3]])
    return x / (m.exp(x * factor) + 1)


def _softplus(m: Maths, x: Expr) -> Expr:
    return m.maximum(x, m.number(0, x)) + m.log1p(m.exp(-m.abs(x)))


def _mish(m: Maths, x: Expr) -> Expr:
    """tanh(log(1 + eˣ)) is n / (n + 2), with n = eˣ·(eˣ + 2). From x = 20 on, that rounds to 1."""
    power = m.let(m.exp(m.minimum(x, m.number(20, x))))
    n = m.let(power * (power + 2))
    return x * (n / (n + 2))


OPERATORS = {
    "+": Operation("x, y", 1, np.add, lambda m, x, y: x + y, True),
    "-": Operation("x, y", 1, np.subtract, lambda m, x, y: x - y, True),
    "*": Operation("x, y", 1, np.multiply, lambda m, x, y: m.tirx.Mul(x, y), True),
    "/": Operation("x, y", 6, np.divide, _divide),
    "negative": Operation("x", 1, np.negative, lambda m, x: -x, True),
}
FUNCTIONS = {
    "abs": Operation("x", 1, np.abs, lambda m, x: m.abs(x), True),
    "exp": Operation("x", 14, np.exp, lambda m, x: m.exp(x)),
    "log": Operation("x", 26, np.log, lambda m, x: m.log(x)),
    "sqrt": Operation("x", 8, np.sqrt, lambda m, x: m.sqrt(x)),
    "pow": Operation("x, y", 80, _reference_power, _power),
    "sin": Operation("x", 32, np.sin, lambda m, x: m.sin(x)),
    "cos": Operation("x", 32, np.cos, lambda m, x: m.cos(x)),
    "tanh": Operation("x", 34, np.tanh, lambda m, x: m.tanh(x)),
    "erf": Operation("x", 36, lambda x: _special().erf(x), lambda m, x: m.erf(x)),
    "floor": Operation("x", 1, np.floor, lambda m, x: m.rounded(x, "floor")),
    "ceil": Operation("x", 1, np.ceil, lambda m, x: m.rounded(x, "ceil")),
    "round": Operation("x", 1, np.rint, lambda m, x: m.rounded(x, "round")),
    "min": Operation("x, y", 2, np.minimum, lambda m, x, y: m.minimum(x, y), True),
    "max": Operation("x, y", 2, np.maximum, lambda m, x, y: m.maximum(x, y), True),
    "clip": Operation(
        "x, low, high", 2, lambda x, low, high: np.minimum(np.maximum(x, low), high), _clip, True
    ),
    "relu": Operation(
        "x", 1, lambda x: np.maximum(x, 0), lambda m, x: m.maximum(x, m.number(0, x)), True
    ),
    "relu6": Operation("x", 2, lambda x: np.clip(x, 0, 6), _relu6, True),
    "leaky_relu": Operation(
        "x, slope",
        3,
        lambda x, slope: np.where(x < 0, x * slope, x),
        lambda m, x, slope: m.select(x < 0, x * slope, x),
    ),
    "sigmoid": Operation(
        "x", 20, lambda x: _special().expit(x), lambda m, x: m.number(1, x) / (m.exp(-x) + 1)
    ),
    "silu": Operation("x", 20, lambda x: x * _special().expit(x), lambda m, x: x / (m.exp(-x) + 1)),
    "gelu": Operation("x", 38, lambda x: x * _special().ndtr(x), lambda m, x: x * m.normal_cdf(x)),
    "gelu_tanh": Operation("x", 23, lambda x: x * _gelu_tanh_gate(x), _gelu_tanh),
    "hardsigmoid": Operation("x", 4, lambda x: np.clip(x + 3, 0, 6) / 6, _hardsigmoid),
    "hardswish": Operation(
        "x", 5, lambda x: x * (np.clip(x + 3, 0, 6) / 6), lambda m, x: x * _hardsigmoid(m, x)
    ),
    "elu": Operation(
        "x, alpha",
        28,
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        lambda m, x, alpha: m.select(x < 0, alpha * m.expm1(x), x),
    ),
    "softplus": Operation("x", 28, lambda x: np.logaddexp(x, 0), _softplus),
    "mish": Operation("x", 24, lambda x: x * np.tanh(np.logaddexp(x, 0)), _mish),
}
OPERATIONS = OPERATORS | FUNCTIONS
