"""Normalisations, reductions and softmax as ONNX nodes, in the forms that exporters write."""

from collections.abc import Sequence

import numpy as np

from tunecli.ops.tensor.norms import BatchNorm, ChannelNorm, LayerNorm, Norm
from tunecli.ops.tensor.reduction import GlobalPool, Reduction, Softmax
from tunecli.peers.onnx_graph import PeerGraph, Value, build, formula_nodes


def _affine(op: Norm, g: PeerGraph) -> list[Value]:
    """The weight and the bias, which ONNX cannot do without."""
    neutral = {"weight": np.ones(op.parameter_shape), "bias": np.zeros(op.parameter_shape)}
    return [g.values.get(name, g.number(value, op.dtype)) for name, value in neutral.items()]


@build.register
def _channel_norm(op: ChannelNorm, g: PeerGraph) -> Sequence[Value]:
    x, affine, spread = g.image("input", op.layout), _affine(op, g), [-1] + [1] * op.rank
    if isinstance(op, BatchNorm):
        given = g.values["mean"], g.values["variance"]
        y = g.node("BatchNormalization", x, *affine, *given, epsilon=op.epsilon)
    elif op.group_size == 1:
        y = g.node("InstanceNormalization", x, *affine, epsilon=op.epsilon)
    else:
        groups = op.channels // op.group_size
        y = g.node("GroupNormalization", x, *affine, epsilon=op.epsilon, num_groups=groups)
    values = {"x": y}
    if "slope" in g.values:
        values["slope"] = g.reshape(g.values["slope"], spread)
    if "residual" in g.values:
        values["residual"] = g.image("residual", op.layout)
    return [g.in_layout(formula_nodes(g, op.tail, values, op.dtype), op.layout)]


@build.register
def _layer_norm(op: LayerNorm, g: PeerGraph) -> Sequence[Value]:
    x = g.values["input"]
    if op.centred:
        y = g.node("LayerNormalization", x, *_affine(op, g), axis=op.axis, epsilon=op.epsilon)
    else:  # both runtimes fuse this
        squares = g.node("Pow", x, g.number(2, op.dtype))
        mean = g.node("ReduceMean", squares, np.array(op.parameter_axes))
        y = g.node("Div", x, g.node("Sqrt", g.node("Add", mean, g.number(op.epsilon, op.dtype))))
        y = g.node("Mul", y, g.values["weight"]) if op.affine else y
    return [formula_nodes(g, op.tail, g.values | {"x": y}, op.dtype)]


@build.register
def _reduce(op: Reduction, g: PeerGraph) -> Sequence[Value]:
    if isinstance(op, GlobalPool) and not g.as_given(op.channels_last):
        kind = "GlobalAveragePool" if op.how == "mean" else "GlobalMaxPool"
        return [g.in_layout(g.node(kind, g.image("input", op.layout)), op.layout)]
    return [g.node(f"Reduce{op.how.capitalize()}", g.values["input"], np.array(op.reduced))]


@build.register
def _softmax(op: Softmax, g: PeerGraph) -> Sequence[Value]:
    return [g.node("LogSoftmax" if op.log else "Softmax", g.values["input"], axis=op.axis)]
