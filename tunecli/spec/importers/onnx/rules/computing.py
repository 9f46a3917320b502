"""Rules for operators that compute each output from several places of their input."""

import math
from collections.abc import Sequence
from typing import Any

from tunecli.core.sizes import Extent
from tunecli.graph.builder import Item
from tunecli.graph.graph import Constant, operator
from tunecli.graph.values import inverse
from tunecli.spec.importers.onnx.nodes import keys_of
from tunecli.spec.importers.onnx.rules.base import fixed, of_rank, require, rule, without
from tunecli.spec.importers.onnx.step import NodeView

# What is applied to each element, how they are combined, and what is applied to that.
_REDUCTIONS = {
    "ReduceMean": ("", "mean", ""),
    "ReduceSum": ("", "sum", ""),
    "ReduceMax": ("", "max", ""),
    "ReduceMin": ("", "min", ""),
    "ReduceL1": ("abs(x)", "sum", ""),
    "ReduceL2": ("x * x", "sum", "sqrt(x)"),
    "ReduceSumSquare": ("x * x", "sum", ""),
}
_EPSILON = 1e-5  # of every norm, unless it says otherwise


# Images


@rule("Resize", "Upsample")
def _resize(s: NodeView) -> Item:
    b, sizes = s.builder, s.sizes(3, "sizes") or ()
    keys = s.keys() if fixed(*sizes) else _in_proportion(s, sizes)
    order = [keys["layout"].index(letter) for letter in "NCDHW" if letter in keys["layout"]]
    signal = len(s.x.shape) == 3  # which is a row of an image
    x = b.reshape(s.x, [*s.x.shape[:2], 1, s.x.shape[2]]) if signal else b.permute(s.x, order)
    require(fixed(*x.shape[:2]) or not sizes or not fixed(*sizes), "it may resize the batch")
    y = b.resize(without(keys, "op", "layout", "input"), x)
    return b.reshape(y, [*y.shape[:2], y.shape[3]]) if signal else b.permute(y, inverse(order))


def _in_proportion(s: NodeView, sizes: Sequence[Extent]) -> dict[str, Any]:
    """The keys of a Resize whose sizes are computed from its input's."""
    keys, shape = keys_of(s.graph, s.node), s.x.shape
    plain = keys["layout"].startswith("NC") and "axes" not in s.given and "size" in keys
    require(plain and tuple(sizes[:2]) == shape[:2], "it computes with a size that varies")
    if fixed(*sizes[2:]):
        return keys
    scales = [out // n for out, n in zip(keys["size"], keys["input"][2:], strict=True)]
    scaled = [n * scale for n, scale in zip(shape[:1:-1], scales[::-1], strict=False)][::-1]
    require(scaled == list(sizes[2:]), "its size is no whole multiple of its input's")
    return without(keys, "size") | {"scale": scales}


@rule("GridSample")
def _grid_sample(s: NodeView) -> Item:
    require(fixed(*s.x.shape, *s.input(1).shape), "it takes only fixed sizes")
    return s.builder.image(s.keys(), s.x, grid=s.input(1))


@rule("MaxPool", "AveragePool")
def _pool(s: NodeView) -> Item:
    keys = s.keys()
    require(not keys.get("return_indices"), "its indices are needed")
    # Where runtimes differ, the host says what is meant.
    if str(keys["padding"]).startswith("SAME"):
        reach = zip(keys["kernel"], keys["stride"], keys["dilation"], strict=True)
        plain = all(kernel >= stride and dilation == 1 for kernel, stride, dilation in reach)
        require(plain, "it has auto_pad, and gaps in or between its windows")
    y = s.builder.image(keys, s.x)
    if keys.get("count_include_pad") and keys["ceil_mode"]:
        inside = operator(keys | {"ceil_mode": False}).outputs()[0].shape == y.shape
        require(inside, "it counts its padding, and a window reaches beyond that")
    return y


# Weights


@rule("Conv", "ConvTranspose")
def _conv(s: NodeView) -> Item:
    x, own = s.x, keys_of(s.graph, s.node)
    layer, transposed = operator(own).spelled_out(), s.node.op_type == "ConvTranspose"
    # The padding that was worked out for the example must hold for every size.
    steady = not str(own["padding"]).startswith("SAME") or set(layer["stride"]) == {1}
    steady = steady and "output_shape" not in s.given
    require(steady or fixed(*x.shape[2:]), "its padding depends on a size that varies")
    names = ["groups", "stride", "dilation", "padding"] + (["output_padding"] if transposed else [])
    keys = {name: layer[name] for name in names}
    return s.builder.conv(keys, x, s.input(1), s.input(2), transposed)


@rule("MatMul")
def _matmul(s: NodeView) -> Item:
    b, left, right = s.builder, s.x, s.input(1)
    x = of_rank(s, left, 2) if len(left.shape) < 2 else left
    weight = right if right.shape[1:] else b.reshape(right, [right.size, 1])
    require(weight.shape[-2] == x.shape[-1], "the matrices' sizes do not fit")
    rank = max(len(x.shape), len(weight.shape))
    one_weight = weight.size == math.prod(weight.shape[-2:])
    weight = b.reshape(weight, weight.shape[-2:]) if one_weight else of_rank(s, weight, rank)
    y = b.matmul(of_rank(s, x, rank), weight)
    # The axis that a vector was given goes again.
    rows = y.shape[-2:-1] if left.shape[1:] else ()
    return b.reshape(y, y.shape[:-2] + rows + (y.shape[-1:] if right.shape[1:] else ()))


@rule("Gemm")
def _gemm(s: NodeView) -> Item:
    b = s.builder
    x = b.permute(s.x, [1, 0]) if s.given.get("transA") else s.x
    weight = b.permute(s.input(1), [1, 0]) if s.given.get("transB") else s.input(1)
    y, alpha, beta = b.matmul(x, weight), s.given.get("alpha", 1), s.given.get("beta", 1)
    if alpha != 1:
        y = b.elementwise("y * alpha", y=y, alpha=alpha)
    if beta and (added := s.input(2)):
        y = b.elementwise("y + beta * added", y=y, beta=beta, added=added)
    return y


# Norms and reductions


def _norm_keys(s: NodeView, op: str) -> dict[str, Any]:
    return {"op": op, "epsilon": s.given.get("epsilon", _EPSILON)}


@rule("BatchNormalization")
def _batch_norm(s: NodeView) -> Item:
    require(not any(s.node.output[1:]), "it is in training mode")
    x, weight, bias, mean, variance = map(s.input, range(5))
    return s.builder.batch_norm(x, mean, variance, weight, bias, s.given.get("epsilon", _EPSILON))


@rule("InstanceNormalization")
def _instance_norm(s: NodeView) -> Item:
    return s.builder.norm(_norm_keys(s, "instance_norm"), s.x, s.input(1), s.input(2))


@rule("GroupNormalization")
def _group_norm(s: NodeView) -> Item:
    keys = _norm_keys(s, "group_norm") | {"groups": s.given["num_groups"]}
    weights, channels = [s.input(1), s.input(2)], s.x.shape[1]
    if s.opset < 21:  # they have a value for each group
        require(all(isinstance(each, Constant) for each in weights), "its weights vary")
        repeats = channels // keys["groups"]
        weights = [each.derived(lambda a: a.repeat(repeats), [channels]) for each in weights]
    return s.builder.norm(keys, s.x, *weights)


@rule("LayerNormalization", "RMSNormalization")
def _layer_norm(s: NodeView) -> Item:
    op = "rms_norm" if s.node.op_type == "RMSNormalization" else "layer_norm"
    keys = _norm_keys(s, op) | {"axis": s.given.get("axis", -1)}
    return s.builder.norm(keys, s.x, s.input(1), s.input(2))


@rule("Softmax", "LogSoftmax")
def _softmax(s: NodeView) -> Item:
    b, x = s.builder, s.x
    axis = s.given.get("axis", -1 if s.opset >= 13 else 1) % s.rank
    if s.opset < 13:  # over all the axes from that one on
        x = b.reshape(x, [*x.shape[:axis], math.prod(x.shape[axis:])])
    y = b.along_axes("softmax", x, {}, axis=axis, log=s.node.op_type == "LogSoftmax")
    return b.reshape(y, s.x.shape)


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(s: NodeView) -> Item:
    method = "max" if s.node.op_type == "GlobalMaxPool" else "mean"
    return s.builder.along_axes("reduce", s.x, {}, axes=range(2, s.rank), method=method)


@rule(*_REDUCTIONS)
def _reduce(s: NodeView) -> Item:
    b, axes, (before, method, after) = s.builder, s.argument(1, "axes"), _REDUCTIONS[s.node.op_type]
    require(axes or not s.given.get("noop_with_empty_axes"), "it has no axes")
    x = b.elementwise(before, x=s.x) if before else s.x
    axes = [axis % len(x.shape) for axis in axes or range(len(x.shape))]
    y = b.along_axes("reduce", x, {}, axes=axes, method=method)
    y = b.elementwise(after, x=y) if after else y
    kept = [size for axis, size in enumerate(y.shape) if axis not in axes]
    return y if s.given.get("keepdims", 1) else b.reshape(y, kept)
