"""The results of a formula that rounding alone decides, so that no check may judge them.

floor(x) jumps, and 1 / x has a pole. Where x is a rounded sum that lies close to such a place,
two right kernels give quite different answers.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tunecli.ops.formula import Formula
from tunecli.ops.formula_functions import FUNCTIONS, OPERATIONS

# For each operation with a jump or a pole, the operand that has it.
FRAGILE = {"floor": 0, "ceil": 0, "round": 0, "log": 0, "sqrt": 0, "pow": 0, "/": 1}
# These may leave nothing of most values, and only a little of the others.
CUTTING = {"relu", "relu6", "leaky_relu", "min", "max", "clip", "hardsigmoid", "hardswish"}
CUTTING |= {"gelu", "gelu_tanh", "silu", "mish"}
_NUDGE = 5e-5  # of an operand's usual size: more than any kernel's rounding moves it
_STEEPEST = 6  # a result that magnifies the nudge by more than this is left open
_SAMPLE = 4096
_FLUSHED, _OVERFLOWING = 1e-35, 1e38  # in float32


def with_doubts(
    formula: Formula, arrays: Mapping[str, np.ndarray], exact: Collection[str]
) -> np.ndarray:
    """`formula.evaluate`, masked where rounding decides. The `exact` names carry no rounding."""
    result = formula.evaluate(arrays)
    operands = {part.args[FRAGILE[part.kind]] for part in formula.parts if part.kind in FRAGILE}
    rounded = {part for part in operands if part.names and part.text not in exact}
    if not rounded:
        return result
    doubted = np.zeros(result.shape, bool)
    with np.errstate(all="ignore"):
        bound = _STEEPEST * _NUDGE * _usual_size(result)
        for operand in rounded:
            for nudge in -_NUDGE, _NUDGE:
                moved = _nudged(formula, arrays, operand, nudge)
                doubted |= (np.abs(moved - result) > bound) | (np.isnan(moved) != np.isnan(result))
    # A formula that is steep everywhere has no pole to avoid: it needs a wider tolerance.
    return np.ma.array(result, mask=doubted) if doubted.mean() < 0.9 else result


def with_errors(
    formula: Formula, arrays: Mapping[str, Any], errors: Mapping[str, Any], rounding: float
) -> tuple[np.ndarray, np.ndarray]:
    """The results, and how far each may be off if the names are off by `errors`.

    Each operation adds `rounding`, relative to its result. At a pole the error is infinite.
    """

    def leaf(part: Formula) -> tuple[Any, Any]:
        value = arrays[part.text] if part.value is None else part.value
        return value, errors.get(part.text, 0.0)

    def apply(kind: str, *operands: tuple[Any, Any]) -> tuple[Any, Any]:
        function, values = OPERATIONS[kind].reference, [value for value, _ in operands]
        result = function(*values)
        error, unbounded = rounding * np.abs(result) + _FLUSHED, np.abs(result) > _OVERFLOWING
        for at, (value, own) in enumerate(operands):
            if not np.any(own):
                continue
            low, high = (function(*values[:at], value + e, *values[at + 1 :]) for e in (-own, own))
            moved = np.maximum(np.abs(low - result), np.abs(high - result))
            # Between the two ends a function may turn, as sin does.
            error = error + (np.maximum(moved, own) if kind in FUNCTIONS else moved)
            unbounded = unbounded | np.isinf(own)
            if FRAGILE.get(kind) == at and kind not in ("floor", "ceil", "round"):
                unbounded = unbounded | (np.abs(value) <= own)
        return result, np.where(unbounded, np.inf, error)

    with np.errstate(all="ignore"):
        return formula.fold(leaf, apply)


def _nudged(formula: Formula, arrays: Mapping[str, Any], operand: Formula, nudge: float) -> Any:
    found: dict[Formula, Any] = {}
    for part in formula.parts:
        if part.args:
            found[part] = OPERATIONS[part.kind].reference(*(found[arg] for arg in part.args))
        else:
            found[part] = arrays[part.text] if part.value is None else part.value
        if part == operand:
            found[part] = found[part] + nudge * _usual_size(found[part])
    return found[formula]


def _usual_size(values: np.ndarray) -> float:
    """Unlike the mean, a quantile is not carried off by the values next to a pole."""
    sizes = np.abs(values.flat[:: max(1, values.size // _SAMPLE) | 1])
    sizes = sizes[np.isfinite(sizes)]
    return float(np.quantile(sizes, 0.8)) if sizes.size else 0.0
