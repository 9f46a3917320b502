"""Formulas as PyTorch calls."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tunecli.ops.formula import Formula

aten = torch.ops.aten


def _clip(x: Any, low: Any, high: Any) -> Any:
    if torch.is_tensor(low) == torch.is_tensor(high):
        return torch.clamp(x, low, high)
    return torch.clamp_max(torch.clamp_min(x, low), high)


def _leaky_relu(x: Any, slope: Any) -> Any:
    return torch.where(x < 0, x * slope, x) if torch.is_tensor(slope) else F.leaky_relu(x, slope)


def _elu(x: Any, alpha: Any) -> Any:
    return torch.where(x < 0, alpha * x.expm1(), x) if torch.is_tensor(alpha) else F.elu(x, alpha)


# Any other function has its own name in `aten`.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "negative": torch.neg,
    "min": torch.clamp_max,
    "max": torch.clamp_min,
    "clip": _clip,
    "leaky_relu": _leaky_relu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "elu": _elu,
}
_IN_PLACE: dict[str, Callable[..., Any]] = {
    "+": torch.Tensor.add_,
    "-": torch.Tensor.sub_,
    "*": torch.Tensor.mul_,
    "/": torch.Tensor.div_,
    "relu": torch.relu_,
    "relu6": lambda x: x.clamp_(0, 6),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "gelu_tanh": partial(aten.gelu_, approximate="tanh"),
    **{name: getattr(aten, f"{name}_") for name in ("silu", "gelu", "hardswish", "hardsigmoid")},
}


def calls(formula: Formula, like: Any, scratch: bool = False) -> Callable[[Mapping[str, Any]], Any]:
    """A function of the named tensors, whose type and device are those of `like`.

    With `scratch`, they all have the result's shape, and `x` may be overwritten.
    """
    readers = [arg for part in formula.parts for arg in part.args]
    owned = {Formula.name("x")} if scratch else set()
    numbers: dict[str, Any] = {}
    steps: list[tuple[str, Callable[..., Any], list[str]]] = []
    for part in formula.parts:
        if part.value is not None:
            numbers[part.text] = part.value if like.is_floating_point() else int(part.value)
        if not part.args:
            continue
        first, names = part.args[0], [arg.text for arg in part.args]
        function = _FUNCTIONS.get(part.kind) or getattr(aten, part.kind)
        if first.value is not None:
            names[0] += " as a tensor"
            numbers[names[0]] = like.new_tensor(numbers[first.text])
        elif first in owned and readers.count(first) == 1:
            function = _IN_PLACE.get(part.kind, function)
            if part.kind == "leaky_relu" and part.args[1].value is not None:
                function = F.leaky_relu_
        if scratch and part.names:
            owned.add(part)
        steps.append((part.text, function, names))

    def call(tensors: Mapping[str, Any]) -> Any:
        found = {**numbers, **tensors}
        for result, function, names in steps:
            found[result] = function(*[found[name] for name in names])
        return found[formula.text]

    return call
