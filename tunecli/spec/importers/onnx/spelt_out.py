"""Norms that an exporter has written as several nodes.

Each is recognised at its last node, by looking back. The nodes before it have been translated as
they are, and are dropped if nothing else reads them.
"""

from collections.abc import Sequence
from typing import Any

from tunecli.core.sizes import Extent, symbols_in
from tunecli.graph.builder import Item
from tunecli.graph.values import inverse
from tunecli.spec.importers.onnx import understood
from tunecli.spec.importers.onnx.protos import as_typed, attributes
from tunecli.spec.importers.onnx.step import NodeView


def _made_by(s: NodeView, name: str, kind: str) -> Any:
    """The node of this kind that makes the tensor, if one does."""
    node = s.graph.producers.get(name)
    return node if node and node.op_type == kind and understood.passes(s.graph, node) else None


def group_norm(s: NodeView, shape: Sequence[Extent]) -> Item | None:
    """Reshape to [batch, groups, rest], InstanceNormalization, and Reshape back."""
    norm = _made_by(s, s.node.input[0], "InstanceNormalization")
    split = norm and _made_by(s, norm.input[0], "Reshape")
    x, grouped = split and s.at_hand.get(split.input[0]), s.x
    if not x or norm.input[0] not in s.at_hand or x.shape != tuple(shape) or len(shape) < 2:
        return None
    batch, groups, *_ = grouped.shape
    if batch != shape[0] or symbols_in([groups, shape[1]]) or shape[1] % groups:
        return None
    weights = [s.graph.known(name) for name in norm.input[1:]]
    if weights != [[1] * groups, [0] * groups]:
        return None
    epsilon = as_typed(attributes(norm).get("epsilon", 1e-5))
    return s.builder.norm({"op": "group_norm", "groups": groups, "epsilon": epsilon}, x, None, None)


def layer_norm(s: NodeView) -> Item | None:
    """d / sqrt(mean(d²) + epsilon), where d is x − mean(x), or for an RMS norm x itself."""
    first, second = s.node.input[0], s.node.input[-1]
    if s.node.op_type == "Div":
        return _normalised(s, first, second)
    if s.node.op_type != "Mul":
        return None
    found = _normalised(s, first, _inverted(s, second))
    return found or _normalised(s, second, _inverted(s, first))


def _inverted(s: NodeView, name: str) -> str:
    """The tensor of which this one is the reciprocal, or nothing."""
    if (node := _made_by(s, name, "Div")) and s.number(node.input[0]) == 1:
        return node.input[1]
    return node.input[0] if (node := _made_by(s, name, "Reciprocal")) else ""


def _mean(s: NodeView, name: str) -> tuple[str, list[int]]:
    """The tensor of which this one is the mean, and the axes of that; or nothing."""
    node = _made_by(s, name, "ReduceMean")
    if not node or name not in s.at_hand or not attributes(node).get("keepdims", 1):
        return "", []
    axes, rank = s.graph.argument(node, 1, "axes") or [], len(s.graph.shape(name))
    return node.input[0], sorted(axis % rank for axis in axes)


def _is_square(s: NodeView, name: str, of: str) -> bool:
    if power := _made_by(s, name, "Pow"):
        return power.input[0] == of and s.number(power.input[1]) == 2
    return bool(product := _made_by(s, name, "Mul")) and list(product.input) == [of, of]


def _normalised(s: NodeView, deviation: str, divisor: str) -> Item | None:
    root = _made_by(s, divisor, "Sqrt")
    if not (total := root and _made_by(s, root.input[0], "Add")):
        return None
    variance, added = sorted(total.input, key=s.graph.constants.__contains__)
    epsilon, (square, axes) = s.number(added), _mean(s, variance)
    if epsilon is None or not epsilon >= 0 or not axes or not _is_square(s, square, deviation):
        return None
    op, x = "rms_norm", deviation
    difference = _made_by(s, deviation, "Sub")
    if difference and _mean(s, difference.input[1]) == (difference.input[0], axes):
        op, x = "layer_norm", difference.input[0]
    if x not in s.at_hand or square not in s.at_hand or len(s.at_hand[x].shape) != s.rank:
        return None
    if s.at_hand[x].shape != s.at_hand[square].shape:
        return None
    b, order = s.builder, [axis for axis in range(s.rank) if axis not in axes] + axes
    keys = {"op": op, "axis": -len(axes), "epsilon": epsilon}
    return b.permute(b.norm(keys, b.permute(s.at_hand[x], order), None, None), inverse(order))
