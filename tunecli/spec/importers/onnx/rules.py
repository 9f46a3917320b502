"""What each of ONNX's operators is in a graph. A rule gives the result, or a list of them."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tunecli.graph.builder import Item
from tunecli.graph.graph import Constant, Unsupported, operator
from tunecli.graph.values import inverse
from tunecli.spec.importers.onnx import spelt_out
from tunecli.spec.importers.onnx.nodes import keys_of
from tunecli.spec.importers.onnx.step import Step

Rule = Callable[[Step], Any]

RULES: dict[str, Rule] = {}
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


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)


def _without(keys: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if name not in names}


# Views


@_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
def _reshape(s: Step) -> Item:
    _require(s.x.size == math.prod(s.shape), "its shape does not fit its input")
    return spelt_out.group_norm(s) or s.builder.reshape(s.x, s.shape)


@_rule("Cast", "CastLike")
def _cast(s: Step) -> Item:
    before, after = (s.graph.dtype(name) for name in (s.node.input[0], s.node.output[0]))
    _require(before == after, f"it turns {before} into {after}")
    return s.x


@_rule("Transpose")
def _transpose(s: Step) -> Item:
    return s.builder.permute(s.x, s.given.get("perm", range(len(s.shape))[::-1]))


# Moving elements


@_rule("Expand")
def _expand(s: Step) -> Item:
    if s.x.size == math.prod(s.shape):
        return s.builder.reshape(s.x, s.shape)
    own = (1,) * (len(s.shape) - len(s.x.shape)) + s.x.shape
    ones = Constant.full([n // m for n, m in zip(s.shape, own, strict=True)], 1, s.x.dtype)
    return s.builder.elementwise("x * ones", x=s.x, ones=ones)


def _sliced(s: Step, x: Item, parts: dict[int, slice]) -> Item:
    chosen = {axis % len(x.shape): part for axis, part in parts.items()}
    return s.builder.slice(x, [chosen.get(axis, slice(None)) for axis in range(len(x.shape))])


@_rule("Slice")
def _slice(s: Step) -> Item:
    starts, ends = s.argument(1, "starts"), s.argument(2, "ends")
    axes, steps = s.argument(3, "axes"), s.argument(4, "steps")
    parts = map(slice, starts, ends, steps or [1] * len(starts))
    return _sliced(s, s.x, dict(zip(axes or range(len(starts)), parts, strict=True)))


@_rule("Split")
def _split(s: Step) -> list[Item]:
    axis = s.given.get("axis", 0)
    ends = itertools.accumulate(s.graph.shape(name)[axis] for name in s.node.output)
    return [_sliced(s, s.x, {axis: slice(*pair)}) for pair in itertools.pairwise([0, *ends])]


@_rule("Gather")
def _gather(s: Step) -> Item:
    axis = s.given.get("axis", 0)
    _require(s.node.input[1] in s.graph.constants, "its indices are not constant")
    indices, size = s.graph.array(s.node.input[1]).ravel().tolist(), s.x.shape[axis]
    _require(indices and all(-size <= at < size for at in indices), "an index is out of range")
    first, *rest = indices = [at % size for at in indices]
    step = rest[0] - first if rest else 1
    _require(step > 0 and indices == [*range(first, indices[-1] + 1, step)], "it is no slice")
    picked = _sliced(s, s.x, {axis: slice(first, indices[-1] + 1, step)})
    return s.builder.reshape(picked, s.shape)


@_rule("Concat")
def _concat(s: Step) -> Item:
    items = [s.item(name) for name in s.node.input if 0 not in s.graph.shape(name)]
    _require(items, "it has an empty tensor")
    return s.builder.concat(items, s.given["axis"]) if items[1:] else items[0]


@_rule("Pad")
def _pad(s: Step) -> Item:
    keys = keys_of(s.graph, s.node)
    padding = np.array(keys["padding"])
    _require(keys["mode"] == "constant" or padding.min() >= 0, "it crops")
    crops = np.maximum(-padding, 0).tolist()
    x = s.builder.slice(s.x, [slice(before, -after or None) for before, after in crops])
    if padding.max() <= 0:
        return x
    return s.builder.pad(x, np.maximum(padding, 0).tolist(), keys["mode"], keys["value"])


@_rule("DepthToSpace")
def _depth_to_space(s: Step) -> Item:
    b, block, (batch, channels, *size) = s.builder, s.given["blocksize"], s.shape
    depth, order = {
        "DCR": ([block, block, channels], [0, 4, 1, 5, 2, 3]),
        "CRD": ([channels, block, block], [0, 4, 2, 5, 3, 1]),
    }[s.given.get("mode", "DCR")]
    parts = b.permute(b.reshape(s.x, [batch, *depth, *s.x.shape[2:]]), order)
    return b.permute(b.reshape(parts, [batch, *size, channels]), [0, 3, 1, 2])


@_rule("SpaceToDepth")
def _space_to_depth(s: Step) -> Item:
    b, block, (batch, channels, height, width) = s.builder, s.given["blocksize"], s.shape
    parts = b.reshape(s.x, [*s.x.shape[:2], height, block, width, block])
    pixels = b.reshape(b.permute(parts, [0, 2, 4, 3, 5, 1]), [batch, height, width, channels])
    return b.permute(pixels, [0, 3, 1, 2])


# Images


@_rule("Resize", "Upsample")
def _resize(s: Step) -> Item:
    b, keys = s.builder, keys_of(s.graph, s.node)
    order = [keys["layout"].index(letter) for letter in "NCDHW" if letter in keys["layout"]]
    x = b.permute(b.reshape(s.x, keys["input"]), order)
    y = b.resize(_without(keys, "op", "layout", "input"), x)
    return b.reshape(b.permute(y, inverse(order)), s.shape)


@_rule("GridSample")
def _grid_sample(s: Step) -> Item:
    return s.builder.image(keys_of(s.graph, s.node), s.x, grid=s.input(1))


@_rule("MaxPool", "AveragePool")
def _pool(s: Step) -> Item:
    keys = keys_of(s.graph, s.node)
    _require(not keys.get("return_indices"), "its indices are needed")
    # Where runtimes differ, the host says what is meant.
    if str(keys["padding"]).startswith("SAME"):
        reach = zip(keys["kernel"], keys["stride"], keys["dilation"], strict=True)
        plain = all(kernel >= stride and dilation == 1 for kernel, stride, dilation in reach)
        _require(plain, "it has auto_pad, and gaps in or between its windows")
    y = s.builder.image(keys, s.x)
    if keys.get("count_include_pad") and keys["ceil_mode"]:
        inside = operator(keys | {"ceil_mode": False}).outputs()[0].shape == y.shape
        _require(inside, "it counts its padding, and a window reaches beyond that")
    return y


# Weights


@_rule("Conv", "ConvTranspose")
def _conv(s: Step) -> Item:
    x, layer = s.x, operator(keys_of(s.graph, s.node)).spelled_out()
    transposed = s.node.op_type == "ConvTranspose"
    names = ["groups", "stride", "dilation", "padding"] + ["output_padding"] * transposed
    keys = {name: layer[name] for name in names}
    return s.builder.conv(keys, x, s.input(1), s.input(2), transposed)


@_rule("MatMul")
def _matmul(s: Step) -> Item:
    b, x, weight = s.builder, s.x, s.input(1)
    x = x if x.shape[1:] else b.reshape(x, [1, x.size])
    matrix = weight.shape[-2:] if weight.shape[1:] else (weight.size, 1)
    _require(matrix[0] == x.shape[-1], "the matrices' sizes do not fit")
    if weight.size == math.prod(matrix):
        weight = b.reshape(weight, matrix)
    else:
        rank = len(s.shape)
        x, weight = (b.reshape(t, (1,) * (rank - len(t.shape)) + t.shape) for t in (x, weight))
    return b.reshape(b.matmul(x, weight), s.shape)


@_rule("Gemm")
def _gemm(s: Step) -> Item:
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


def _norm_keys(s: Step, op: str) -> dict[str, Any]:
    return {"op": op, "epsilon": s.given.get("epsilon", _EPSILON)}


@_rule("BatchNormalization")
def _batch_norm(s: Step) -> Item:
    _require(not any(s.node.output[1:]), "it is in training mode")
    x, weight, bias, mean, variance = map(s.input, range(5))
    return s.builder.batch_norm(x, mean, variance, weight, bias, s.given.get("epsilon", _EPSILON))


@_rule("InstanceNormalization")
def _instance_norm(s: Step) -> Item:
    return s.builder.norm(_norm_keys(s, "instance_norm"), s.x, s.input(1), s.input(2))


@_rule("GroupNormalization")
def _group_norm(s: Step) -> Item:
    keys = _norm_keys(s, "group_norm") | {"groups": s.given["num_groups"]}
    weights, channels = [s.input(1), s.input(2)], s.shape[1]
    if s.opset < 21:  # they have a value for each group
        _require(all(isinstance(each, Constant) for each in weights), "its weights vary")
        repeats = channels // keys["groups"]
        weights = [each.derived(lambda a: a.repeat(repeats), [channels]) for each in weights]
    return s.builder.norm(keys, s.x, *weights)


@_rule("LayerNormalization", "RMSNormalization")
def _layer_norm(s: Step) -> Item:
    op = "rms_norm" if s.node.op_type == "RMSNormalization" else "layer_norm"
    keys = _norm_keys(s, op) | {"axis": s.given.get("axis", -1)}
    return s.builder.norm(keys, s.x, s.input(1), s.input(2))


@_rule("Softmax", "LogSoftmax")
def _softmax(s: Step) -> Item:
    b, x = s.builder, s.x
    axis = s.given.get("axis", -1 if s.opset >= 13 else 1) % len(s.shape)
    if s.opset < 13:  # over all the axes from that one on
        x = b.reshape(x, [*s.shape[:axis], math.prod(s.shape[axis:])])
    y = b.along_axes("softmax", x, {}, axis=axis, log=s.node.op_type == "LogSoftmax")
    return b.reshape(y, s.shape)


@_rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(s: Step) -> Item:
    method = "max" if s.node.op_type == "GlobalMaxPool" else "mean"
    return s.builder.along_axes("reduce", s.x, {}, axes=range(2, len(s.shape)), method=method)


@_rule(*_REDUCTIONS)
def _reduce(s: Step) -> Item:
    b, axes, (before, method, after) = s.builder, s.argument(1, "axes"), _REDUCTIONS[s.node.op_type]
    _require(axes or not s.given.get("noop_with_empty_axes"), "it has no axes")
    x = b.elementwise(before, x=s.x) if before else s.x
    y = b.along_axes("reduce", x, {}, axes=axes or range(len(x.shape)), method=method)
    return b.reshape(b.elementwise(after, x=y) if after else y, s.shape)


# Formulas


def _computed(s: Step, formula: str, **operands: Any) -> Item:
    """A constant that became a number may have added axes."""
    y = s.builder.elementwise(formula, **operands)
    _require(y.size == math.prod(s.shape), "its operands' shapes do not fit")
    return s.builder.reshape(y, s.shape)


@_rule(*_FORMULAS)
def _formula(s: Step) -> Item:
    formula, defaults = _FORMULAS[s.node.op_type]
    operands = {name: s.given.get(name, default) for name, default in defaults.items()}
    operands |= dict(zip("xy", map(s.operand, range(len(s.node.input))), strict=False))
    # Before opset 7, the second operand lines up with an axis of the first.
    axis = s.given.get("axis", 1 if s.node.op_type == "PRelu" else None)
    if s.opset < 7 and axis is not None and isinstance(y := operands["y"], Item):
        trailing = len(s.shape) - axis - len(y.shape)
        operands["y"] = s.builder.reshape(y, y.shape + (1,) * trailing)
    return spelt_out.layer_norm(s) or _computed(s, formula, **operands)


@_rule("Sum", "Mean", "Max", "Min")
def _of_several(s: Step) -> Item:
    kind, operands = s.node.op_type, {f"x{at}": s.operand(at) for at in range(len(s.node.input))}
    formula, *others = operands
    for name in others:
        adds = kind in ("Sum", "Mean")
        formula = f"{formula} + {name}" if adds else f"{kind.lower()}({formula}, {name})"
    return _computed(s, f"({formula}) / {len(operands)}" if kind == "Mean" else formula, **operands)


@_rule("Clip")
def _clip(s: Step) -> Item:
    formula, operands = "x", {"x": s.operand(0)}
    for index, name, limiter in (1, "min", "max"), (2, "max", "min"):
        if (bound := s.given.get(name, s.operand(index))) is not None:
            formula, operands[f"x{index}"] = f"{limiter}({formula}, x{index})", bound
    return _computed(s, formula, **operands)


@_rule("Gelu")
def _gelu(s: Step) -> Item:
    formula = {"none": "gelu(x)", "tanh": "gelu_tanh(x)"}[s.given.get("approximate", "none")]
    return _computed(s, formula, x=s.x)
