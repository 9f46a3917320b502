"""Recognising activations that an exporter has spelt out, such as x * sigmoid(x).

Each rule looks at one node whose operands are simplified already.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numpy.polynomial import Polynomial

from tunecli.ops.formula_functions import GELU_TANH

if TYPE_CHECKING:
    from tunecli.ops.formula import Formula

_CLOSE = 1e-6  # a product of a few constants, each rounded to float32
_ARITHMETIC = ("+", "-", "*", "/", "negative", "pow")


def recognised(node: Formula) -> Formula:
    """The same function, in its shortest spelling."""
    match node.kind, *(arg.value for arg in node.args):
        case ("+" | "-", _, 0) | ("*" | "/" | "pow", _, 1):
            return node.args[0]
        case ("+", 0, _) | ("*", 1, _):
            return node.args[1]
        case ("negative", _) if node.args[0].kind == "negative":
            return node.args[0].args[0]
        case ("min" | "max", float(), None):
            return recognised(node.call(node.kind, *reversed(node.args)))
        case ("min", _, float(high)):
            return _limited(node.args[0], -math.inf, high)
        case ("max", _, float(low)):
            return _limited(node.args[0], low, math.inf)
        case ("clip", _, float(low), float(high)):
            return _limited(node.args[0], low, high)
        case ("relu" | "relu6", _):
            return _limited(*_limits(node))
        case ("/", _, None):
            return _logistic(node)
        case ("*" | "/", _, _):
            return _gated(node)
    return node


def _limits(node: Formula) -> tuple[Formula, float, float]:
    """The node as clip(x, low, high)."""
    match node.kind, *(arg.value for arg in node.args[1:]):
        case ("relu" | "relu6",):
            return node.args[0], 0, 6 if node.kind == "relu6" else math.inf
        case ("min", float(high)):
            return node.args[0], -math.inf, high
        case ("max", float(low)):
            return node.args[0], low, math.inf
        case ("clip", float(low), float(high)):
            return node.args[0], low, high
    return node, -math.inf, math.inf


def _limited(x: Formula, low: float, high: float) -> Formula:
    inner, inner_low, inner_high = _limits(x)
    if max(low, inner_low) <= min(high, inner_high):
        x, low, high = inner, max(low, inner_low), min(high, inner_high)
    if (low, high) == (0, 1) and (u := _solved(x, [0.5, 1 / 6])):
        return x.call("hardsigmoid", u)
    if low == 0 and high in (6, math.inf):
        return x.call("relu6" if high == 6 else "relu", x)
    if low == -math.inf:
        return x if high == math.inf else x.call("min", x, high)
    return x.call("max", x, low) if high == math.inf else x.call("clip", x, low, high)


def _logistic(node: Formula) -> Formula:
    """top / (1 + exp(-u))."""
    top, bottom = node.args
    power = _solved(bottom, [1, 1])
    if power and power.kind == "exp" and (u := _solved(power.args[0], [0, -1])):
        if top.value == 1:
            return u.call("sigmoid", u)
        if top == u:
            return u.call("silu", u)
    return node


def _gated(node: Formula) -> Formula:
    """A product that holds u and a gate of u, in any order and among other factors."""
    scale, factors = _factors(node)
    if not math.isfinite(scale) or not factors:
        return node
    for gate in factors:
        for name, u, gate_scale in _gates(gate):
            own_scale, own = _factors(u)
            rest = _without(factors, [gate, *own])
            if rest is not None and own_scale == 1:
                return _product(scale * gate_scale, [*rest, u.call(name, u)])
            if rest is not None and _close(own_scale, scale * gate_scale):
                return _product(1, [*rest, u.call(name, u)])
            if name == "hardswish" and gate_scale == 6 and _close(scale, 1 / 6):
                return _product(1, [*(_without(factors, [gate]) or []), u.call("hardsigmoid", u)])
    # The constants may cancel, as those of GELU do when its 0.5 comes last.
    cancels = _close(scale, 1) and any(_factors(arg)[0] not in (1, scale) for arg in node.args)
    return _product(1, factors) if cancels else node


def _gates(gate: Formula) -> Iterator[tuple[str, Formula, float]]:
    """Each activation, u and scale for which u · gate is scale · activation(u)."""
    if gate.kind in ("sigmoid", "hardsigmoid"):
        yield "silu" if gate.kind == "sigmoid" else "hardswish", gate.args[0], 1
    if gate.kind == "relu6" and (u := _solved(gate.args[0], [3, 1])):
        yield "hardswish", u, 6
    if gate.kind == "tanh" and gate.args[0].kind == "softplus":
        yield "mish", gate.args[0].args[0], 1
    for scale in 1, 0.5:
        if curve := _solved(gate, [scale, scale]):
            if curve.kind == "erf" and (u := _solved(curve.args[0], [0, math.sqrt(0.5)])):
                yield "gelu", u, 2 * scale
            if curve.kind == "tanh" and (u := _solved(curve.args[0], GELU_TANH)):
                yield "gelu_tanh", u, 2 * scale


def _factors(node: Formula) -> tuple[float, list[Formula]]:
    """The node as a number times factors that are neither numbers nor products."""
    if node.value is not None:
        return node.value, []
    if node.kind == "*":
        (a, first), (b, second) = map(_factors, node.args)
        return a * b, first + second
    if node.kind == "/" and (divisor := node.args[1].value):
        scale, factors = _factors(node.args[0])
        return scale / divisor, factors
    return 1, [node]


def _without(factors: Sequence[Formula], taken: Sequence[Formula]) -> list[Formula] | None:
    rest = list(factors)
    for factor in taken:
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest


def _product(scale: float, factors: Sequence[Formula]) -> Formula:
    product = factors[0]
    for factor in factors[1:]:
        product *= factor
    return product if _close(scale, 1) else product * scale


def _solved(node: Formula, coefficients: Sequence[float]) -> Formula | None:
    """The part u of which the node is this polynomial, constant term first."""
    for u in reversed(node.parts):
        if u.value is not None or (found := _polynomial(node, u)) is None:
            continue
        if len(found) == len(coefficients) and all(map(_close, found.coef, coefficients)):
            return u
    return None


def _polynomial(node: Formula, u: Formula) -> Polynomial | None:
    """The node as a polynomial in u, if it is one of degree 3 or less."""
    if node == u:
        return Polynomial([0, 1])
    if node.value is not None:
        return Polynomial([node.value]) if abs(node.value) < 1e30 else None
    if node.kind not in _ARITHMETIC or (a := _polynomial(node.args[0], u)) is None:
        return None
    if node.kind == "negative":
        return -a
    if (b := _polynomial(node.args[1], u)) is None:
        return None
    match node.kind, node.args[1].value:
        case "+", _:
            result = a + b
        case "-", _:
            result = a - b
        case "*", _:
            result = a * b
        case "/", float(divisor) if divisor:
            result = a / divisor
        case "pow", 2 | 3 as exponent:
            result = a ** int(exponent)
        case _:
            return None
    return result if result.degree() <= 3 else None


def _close(a: Any, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_CLOSE)
