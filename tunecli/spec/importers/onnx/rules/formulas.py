"""Rules for operators that compute element by element."""

from typing import Any

from tunecli.graph.builder import Item
from tunecli.spec.importers.onnx import spelt_out
from tunecli.spec.importers.onnx.rules.base import of_rank, rule
from tunecli.spec.importers.onnx.step import NodeView

# Of the inputs x and y, and of attributes, which are given with their defaults.
_FORMULAS: dict[str, tuple[str, dict[str, float]]] = {
    "Add": ("x + y", {}),
    "Sub": ("x - y", {}),
    "Mul": ("x * y", {}),
    "Div": ("x / y", {}),
    "Pow": ("pow(x, y)", {}),
    "Neg": ("-x", {}),
    "Reciprocal": ("1 / x", {}),
    "Softsign": ("x / (1 + abs(x))", {}),
    "PRelu": ("leaky_relu(x, y)", {}),
    "LeakyRelu": ("leaky_relu(x, alpha)", {"alpha": 0.01}),
    "HardSigmoid": ("clip(alpha * x + beta, 0, 1)", {"alpha": 0.2, "beta": 0.5}),
    "Elu": ("elu(x, alpha)", {"alpha": 1}),
    "Celu": ("alpha * elu(x / alpha, 1)", {"alpha": 1}),
    "Selu": ("gamma * elu(x, alpha)", {"alpha": 1.6732632, "gamma": 1.050701}),
    "Swish": ("x * sigmoid(alpha * x)", {"alpha": 1}),
    **{
        kind: (f"{kind.lower()}(x)", {})
        for kind in """Abs Ceil Cos Erf Exp Floor HardSwish Log Mish Relu Round Sigmoid Sin
            Softplus Sqrt Tanh""".split()
    },
}


def _computed(s: NodeView, formula: str, **operands: Any) -> Item:
    """A constant that became a number may have added axes."""
    return of_rank(s, s.builder.elementwise(formula, **operands), s.rank)


@rule(*_FORMULAS)
def _formula(s: NodeView) -> Item:
    formula, defaults = _FORMULAS[s.node.op_type]
    operands = {name: s.given.get(name, default) for name, default in defaults.items()}
    operands |= dict(zip("xy", map(s.operand, range(len(s.node.input))), strict=False))
    # Before opset 7, the second operand lines up with an axis of the first.
    axis = s.given.get("axis", 1 if s.node.op_type == "PRelu" else None)
    if s.opset < 7 and axis is not None and isinstance(y := operands["y"], Item):
        trailing = s.rank - axis - len(y.shape)
        operands["y"] = s.builder.reshape(y, y.shape + (1,) * trailing)
    return spelt_out.layer_norm(s) or _computed(s, formula, **operands)


@rule("Sum", "Mean", "Max", "Min")
def _of_several(s: NodeView) -> Item:
    kind, operands = s.node.op_type, {f"x{at}": s.operand(at) for at in range(len(s.node.input))}
    formula, *others = operands
    for name in others:
        adds = kind in ("Sum", "Mean")
        formula = f"{formula} + {name}" if adds else f"{kind.lower()}({formula}, {name})"
    return _computed(s, f"({formula}) / {len(operands)}" if kind == "Mean" else formula, **operands)


@rule("Clip")
def _clip(s: NodeView) -> Item:
    formula, operands = "x", {"x": s.operand(0)}
    for index, name, limiter in (1, "min", "max"), (2, "max", "min"):
        if (bound := s.given.get(name, s.operand(index))) is not None:
            formula, operands[f"x{index}"] = f"{limiter}({formula}, x{index})", bound
    return _computed(s, formula, **operands)


@rule("Gelu")
def _gelu(s: NodeView) -> Item:
    formula = {"none": "gelu(x)", "tanh": "gelu_tanh(x)"}[s.given.get("approximate", "none")]
    return _computed(s, formula, x=s.x)
