"""Folding a constant scale and shift of each channel into a layer's or a norm's weights."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tunecli.core.sizes import symbols_in
from tunecli.graph.graph import Constant, Node, Operand, operator
from tunecli.ops.formula import Formula

_X = Formula.name("x")


def _channels(node: Any) -> tuple[int, int] | None:
    """How many channels the operator's weights tell apart, and their stride in its output."""
    op, shape = node.op, node.result.shape
    if getattr(op, "layout", None):
        axis = op.layout.index("C")
    elif op.op == "matmul" or (op.op.endswith("_norm") and op.axis % len(shape) == len(shape) - 1):
        axis = len(shape) - 1
    else:
        return None
    if symbols_in([shape[axis]]):
        return None
    return shape[axis], math.prod(shape[axis + 1 :])


def channel_vector(
    node: Node, operand: Operand, own: tuple[int, ...], whole: tuple[int, ...]
) -> Any:
    """A constant of the shape `own`, as one value for each channel of the operator's output,
    which it meets in the shape `whole`. None if it varies otherwise."""
    if not isinstance(operand, Constant) or not (channels := _channels(node)):
        return None
    varying = [(n, math.prod(whole[axis + 1 :])) for axis, n in enumerate(own) if n != 1]
    if varying not in ([], [channels]):
        return None
    return operand.derived(lambda array: np.resize(array, channels[0]), channels[:1])


def _is_affine(formula: Formula) -> bool:
    """Whether x is used once, and only scaled and shifted."""
    if formula == _X:
        return True
    holding = [at for at, arg in enumerate(formula.args) if "x" in arg.names]
    allowed = {"+": [[0], [1]], "-": [[0], [1]], "*": [[0], [1]], "/": [[0]], "negative": [[0]]}
    return holding in allowed.get(formula.kind, []) and _is_affine(formula.args[holding[0]])


def _slope(formula: Formula) -> Formula:
    """Of an affine formula."""
    if formula == _X:
        return Formula.number(1)
    inner = next(arg for arg in formula.args if "x" in arg.names)
    if formula.kind == "+" or (formula.kind == "-" and inner is formula.args[0]):
        return _slope(inner)
    if formula.kind in ("-", "negative"):
        return -_slope(inner)
    return Formula.call(formula.kind, *(_slope(a) if a is inner else a for a in formula.args))


def folded(node: Any, formula: Formula, vectors: Mapping[str, Constant]) -> Node | None:
    """The node that also computes a formula of its output `x` and of these vectors."""
    op, inputs = node.op, dict(node.inputs)
    if getattr(op, "tail", None) != _X or not _is_affine(formula) or not (found := _channels(node)):
        return None
    if "float" not in op.dtype or not getattr(op, "constant_weights", True):
        return None
    channels, dtype = found[0], op.outputs()[0].dtype
    zeros = Constant.full([channels], 0, dtype)

    def evaluated(of: Formula, x: Constant) -> Constant:
        def evaluate(*arrays: np.ndarray) -> np.ndarray:
            named = zip(["x", *vectors], arrays, strict=True)
            values = of.evaluate({name: array.astype(float).ravel() for name, array in named})
            return np.broadcast_to(values, channels)

        return x.derived(evaluate, [channels], *vectors.values())

    keys, shifts = op.spelled_out(), any(part.kind in ("+", "-") for part in formula.parts)
    if op.op.endswith("_norm"):
        keys["affine"] = True
        inputs.setdefault("weight", Constant.full([channels], 1, dtype))
        shifts |= op.op != "rms_norm"
    elif shifts:
        keys["bias"] = True
    if shifts or "bias" in inputs:
        inputs["bias"] = evaluated(formula, inputs.get("bias", zeros))
    if (slope := _slope(formula)).value != 1:
        inputs["weight"] = _scaled(op, inputs["weight"], evaluated(slope, zeros))
    joined = operator(keys)
    if inputs.keys() != {tensor.name for tensor in joined.inputs()}:
        return None
    return replace(node, op=joined, inputs=inputs)


def _scaled(op: Any, weight: Constant, scale: Constant) -> Constant:
    """Each output channel's weights times its scale."""
    # The weights as [outer, group, middle, channel within the group, inner].
    groups, channels = 1, scale.size
    if op.op == "matmul":
        split = [-1, 1, 1, channels, op.k] if op.transpose_b else [-1, 1, 1, channels, 1]
    elif getattr(op, "transposed", False):
        groups = op.groups
        split = [1, groups, -1, channels // groups, math.prod(op.kernel)]
    else:
        split = [1, 1, 1, channels, -1]

    def multiply(weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
        wide = np.float64 if weight.dtype == "float64" else np.float32
        return weights.reshape(split) * factors.astype(wide).reshape(groups, 1, -1, 1)

    return weight.derived(multiply, weight.shape, scale)
