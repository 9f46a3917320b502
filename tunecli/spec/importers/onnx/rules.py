"""What each of ONNX's operators is in a graph. A rule gives the result, or a list of them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunecli.core.sizes import Extent, symbols_in
from tunecli.graph.builder import Item
from tunecli.graph.graph import Constant, Unsupported, operator
from tunecli.graph.values import broadcast_shape, inverse
from tunecli.spec.importers.onnx import spelt_out
from tunecli.spec.importers.onnx.nodes import keys_of
from tunecli.spec.importers.onnx.step import NodeView

Rule = Callable[[NodeView], Any]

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


def _fixed(*sizes: Extent) -> bool:
    return not symbols_in(sizes)


def _of_rank(s: NodeView, x: Item, rank: int) -> Item:
    return s.builder.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)


@_rule("Identity", "Dropout")
def _same(s: NodeView) -> Item:
    return s.x


@_rule("Reshape")
def _reshape(s: NodeView) -> Item:
    shape = list(s.sizes(1, "shape"))
    if not s.given.get("allowzero"):
        shape = [s.x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if -1 in shape:
        shape[shape.index(-1)] = _quotient(s.x.shape, [size for size in shape if size != -1])
    _require(s.x.size == math.prod(shape), "its shape does not fit its input at every size")
    return spelt_out.group_norm(s, shape) or s.builder.reshape(s.x, shape)


def _quotient(sizes: Sequence[Extent], divisors: Sequence[Extent]) -> Extent:
    """Of their products."""
    left, divisor = list(sizes), 1
    for size in divisors:
        if size in left:
            left.remove(size)
        else:
            divisor *= size
    _require(_fixed(divisor), "it divides by a size that varies")
    return math.prod(left) // divisor


@_rule("Flatten")
def _flatten(s: NodeView) -> Item:
    axis = s.given.get("axis", 1)
    return s.builder.reshape(s.x, [math.prod(s.x.shape[:axis]), math.prod(s.x.shape[axis:])])


@_rule("Squeeze")
def _squeeze(s: NodeView) -> Item:
    shape, axes = s.x.shape, s.argument(1, "axes")
    _require(axes or _fixed(*shape), "it drops an axis if that happens to have one element")
    dropped = [axis % len(shape) for axis in axes or ()]
    kept = [n for axis, n in enumerate(shape) if (axis not in dropped if axes else n != 1)]
    return s.builder.reshape(s.x, kept)


@_rule("Unsqueeze")
def _unsqueeze(s: NodeView) -> Item:
    shape = list(s.x.shape)
    for axis in sorted(axis % s.rank for axis in s.argument(1, "axes")):
        shape.insert(axis, 1)
    return s.builder.reshape(s.x, shape)


@_rule("Cast", "CastLike")
def _cast(s: NodeView) -> Item:
    before, after = (s.graph.dtype(name) for name in (s.node.input[0], s.node.output[0]))
    _require(before == after, f"it turns {before} into {after}")
    return s.x


@_rule("Transpose")
def _transpose(s: NodeView) -> Item:
    return s.builder.permute(s.x, s.given.get("perm", range(s.rank)[::-1]))


# Moving elements


@_rule("Expand")
def _expand(s: NodeView) -> Item:
    shape, x = broadcast_shape([s.x.shape, s.sizes(1, "shape")]), _of_rank(s, s.x, s.rank)
    if shape == x.shape:
        return x
    repeats = [size if own == 1 else 1 for size, own in zip(shape or (), x.shape, strict=True)]
    _require(_fixed(*repeats), "it repeats along an axis whose size varies")
    return s.builder.elementwise("x * ones", x=x, ones=Constant.full(repeats, 1, x.dtype))


def _sliced(s: NodeView, x: Item, parts: dict[int, slice]) -> Item:
    chosen = {axis % len(x.shape): part for axis, part in parts.items()}
    return s.builder.slice(x, [chosen.get(axis, slice(None)) for axis in range(len(x.shape))])


@_rule("Slice")
def _slice(s: NodeView) -> Item:
    starts, ends = s.argument(1, "starts"), s.sizes(2, "ends")
    axes, steps = s.argument(3, "axes"), s.argument(4, "steps")
    parts = map(slice, starts, ends, steps or [1] * len(starts))
    return _sliced(s, s.x, dict(zip(axes or range(len(starts)), parts, strict=True)))


@_rule("Split")
def _split(s: NodeView) -> list[Item]:
    axis = s.given.get("axis", 0)
    _require(_fixed(s.x.shape[axis]), "it cuts an axis whose size varies")
    s.argument(1, "split")  # its parts' sizes must be fixed too
    ends = itertools.accumulate(s.graph.shape(name)[axis] for name in s.node.output)
    return [_sliced(s, s.x, {axis: slice(*pair)}) for pair in itertools.pairwise([0, *ends])]


@_rule("Gather")
def _gather(s: NodeView) -> Item:
    axis = s.given.get("axis", 0) % len(s.x.shape)
    _require(s.node.input[1] in s.graph.constants, "its indices are not constant")
    indices, size = s.argument(1, "indices"), s.x.shape[axis]
    if not _fixed(size):
        raise Unsupported("it cuts an axis whose size varies")
    _require(indices and all(-size <= at < size for at in indices), "an index is out of range")
    first, *rest = indices = [at % size for at in indices]
    step = rest[0] - first if rest else 1
    _require(step > 0 and indices == [*range(first, indices[-1] + 1, step)], "it is no slice")
    picked = _sliced(s, s.x, {axis: slice(first, indices[-1] + 1, step)})
    before, after = s.x.shape[:axis], s.x.shape[axis + 1 :]
    return s.builder.reshape(picked, [*before, *s.graph.shape(s.node.input[1]), *after])


@_rule("Concat")
def _concat(s: NodeView) -> Item:
    empty = [x for x in s.node.input if x in s.graph.constants and s.graph.known(x) == []]
    empty = [name for name in empty if not s.elements(name)]  # at every size
    items = [s.item(name) for name in s.node.input if name not in empty]
    _require(items, "it has an empty tensor")
    return s.builder.concat(items, s.given["axis"]) if items[1:] else items[0]


@_rule("Pad")
def _pad(s: NodeView) -> Item:
    keys = s.keys()
    padding = np.array(keys["padding"])
    _require(keys["mode"] == "constant" or padding.min() >= 0, "it crops")
    crops = np.maximum(-padding, 0).tolist()
    x = s.builder.slice(s.x, [slice(before, -after or None) for before, after in crops])
    if padding.max() <= 0:
        return x
    return s.builder.pad(x, np.maximum(padding, 0).tolist(), keys["mode"], keys["value"])


@_rule("DepthToSpace")
def _depth_to_space(s: NodeView) -> Item:
    b, block, (batch, channels, *size) = s.builder, s.given["blocksize"], s.x.shape
    channels, size = channels // block**2, [n * block for n in size]
    depth, order = {
        "DCR": ([block, block, channels], [0, 4, 1, 5, 2, 3]),
        "CRD": ([channels, block, block], [0, 4, 2, 5, 3, 1]),
    }[s.given.get("mode", "DCR")]
    parts = b.permute(b.reshape(s.x, [batch, *depth, *s.x.shape[2:]]), order)
    return b.permute(b.reshape(parts, [batch, *size, channels]), [0, 3, 1, 2])


@_rule("SpaceToDepth")
def _space_to_depth(s: NodeView) -> Item:
    b, block, (batch, channels, height, width) = s.builder, s.given["blocksize"], s.x.shape
    channels, height, width = channels * block**2, height // block, width // block
    parts = b.reshape(s.x, [*s.x.shape[:2], height, block, width, block])
    pixels = b.reshape(b.permute(parts, [0, 2, 4, 3, 5, 1]), [batch, height, width, channels])
    return b.permute(pixels, [0, 3, 1, 2])


# Images


@_rule("Resize", "Upsample")
def _resize(s: NodeView) -> Item:
    b, sizes = s.builder, s.sizes(3, "sizes") or ()
    keys = s.keys() if _fixed(*sizes) else _in_proportion(s, sizes)
    order = [keys["layout"].index(letter) for letter in "NCDHW" if letter in keys["layout"]]
    signal = len(s.x.shape) == 3  # which is a row of an image
    x = b.reshape(s.x, [*s.x.shape[:2], 1, s.x.shape[2]]) if signal else b.permute(s.x, order)
    _require(_fixed(*x.shape[:2]) or not sizes or not _fixed(*sizes), "it may resize the batch")
    y = b.resize(_without(keys, "op", "layout", "input"), x)
    return b.reshape(y, [*y.shape[:2], y.shape[3]]) if signal else b.permute(y, inverse(order))


def _in_proportion(s: NodeView, sizes: Sequence[Extent]) -> dict[str, Any]:
    """The keys of a Resize whose sizes are computed from its input's."""
    keys, shape = keys_of(s.graph, s.node), s.x.shape
    plain = keys["layout"].startswith("NC") and "axes" not in s.given and "size" in keys
    _require(plain and tuple(sizes[:2]) == shape[:2], "it computes with a size that varies")
    if _fixed(*sizes[2:]):
        return keys
    scales = [out // n for out, n in zip(keys["size"], keys["input"][2:], strict=True)]
    scaled = [n * scale for n, scale in zip(shape[:1:-1], scales[::-1], strict=False)][::-1]
    _require(scaled == list(sizes[2:]), "its size is no whole multiple of its input's")
    return _without(keys, "size") | {"scale": scales}


@_rule("GridSample")
def _grid_sample(s: NodeView) -> Item:
    _require(_fixed(*s.x.shape, *s.input(1).shape), "it takes only fixed sizes")
    return s.builder.image(s.keys(), s.x, grid=s.input(1))


@_rule("MaxPool", "AveragePool")
def _pool(s: NodeView) -> Item:
    keys = s.keys()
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
def _conv(s: NodeView) -> Item:
    x, own = s.x, keys_of(s.graph, s.node)
    layer, transposed = operator(own).spelled_out(), s.node.op_type == "ConvTranspose"
    # The padding that was worked out for the example must hold for every size.
    steady = not str(own["padding"]).startswith("SAME") or set(layer["stride"]) == {1}
    steady = steady and "output_shape" not in s.given
    _require(steady or _fixed(*x.shape[2:]), "its padding depends on a size that varies")
    names = ["groups", "stride", "dilation", "padding"] + (["output_padding"] if transposed else [])
    keys = {name: layer[name] for name in names}
    return s.builder.conv(keys, x, s.input(1), s.input(2), transposed)


@_rule("MatMul")
def _matmul(s: NodeView) -> Item:
    b, left, right = s.builder, s.x, s.input(1)
    x = _of_rank(s, left, 2) if len(left.shape) < 2 else left
    weight = right if right.shape[1:] else b.reshape(right, [right.size, 1])
    _require(weight.shape[-2] == x.shape[-1], "the matrices' sizes do not fit")
    rank = max(len(x.shape), len(weight.shape))
    one_weight = weight.size == math.prod(weight.shape[-2:])
    weight = b.reshape(weight, weight.shape[-2:]) if one_weight else _of_rank(s, weight, rank)
    y = b.matmul(_of_rank(s, x, rank), weight)
    # The axis that a vector was given goes again.
    rows = y.shape[-2:-1] if left.shape[1:] else ()
    return b.reshape(y, y.shape[:-2] + rows + (y.shape[-1:] if right.shape[1:] else ()))


@_rule("Gemm")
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


@_rule("BatchNormalization")
def _batch_norm(s: NodeView) -> Item:
    _require(not any(s.node.output[1:]), "it is in training mode")
    x, weight, bias, mean, variance = map(s.input, range(5))
    return s.builder.batch_norm(x, mean, variance, weight, bias, s.given.get("epsilon", _EPSILON))


@_rule("InstanceNormalization")
def _instance_norm(s: NodeView) -> Item:
    return s.builder.norm(_norm_keys(s, "instance_norm"), s.x, s.input(1), s.input(2))


@_rule("GroupNormalization")
def _group_norm(s: NodeView) -> Item:
    keys = _norm_keys(s, "group_norm") | {"groups": s.given["num_groups"]}
    weights, channels = [s.input(1), s.input(2)], s.x.shape[1]
    if s.opset < 21:  # they have a value for each group
        _require(all(isinstance(each, Constant) for each in weights), "its weights vary")
        repeats = channels // keys["groups"]
        weights = [each.derived(lambda a: a.repeat(repeats), [channels]) for each in weights]
    return s.builder.norm(keys, s.x, *weights)


@_rule("LayerNormalization", "RMSNormalization")
def _layer_norm(s: NodeView) -> Item:
    op = "rms_norm" if s.node.op_type == "RMSNormalization" else "layer_norm"
    keys = _norm_keys(s, op) | {"axis": s.given.get("axis", -1)}
    return s.builder.norm(keys, s.x, s.input(1), s.input(2))


@_rule("Softmax", "LogSoftmax")
def _softmax(s: NodeView) -> Item:
    b, x = s.builder, s.x
    axis = s.given.get("axis", -1 if s.opset >= 13 else 1) % s.rank
    if s.opset < 13:  # over all the axes from that one on
        x = b.reshape(x, [*x.shape[:axis], math.prod(x.shape[axis:])])
    y = b.along_axes("softmax", x, {}, axis=axis, log=s.node.op_type == "LogSoftmax")
    return b.reshape(y, s.x.shape)


@_rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(s: NodeView) -> Item:
    method = "max" if s.node.op_type == "GlobalMaxPool" else "mean"
    return s.builder.along_axes("reduce", s.x, {}, axes=range(2, s.rank), method=method)


@_rule(*_REDUCTIONS)
def _reduce(s: NodeView) -> Item:
    b, axes, (before, method, after) = s.builder, s.argument(1, "axes"), _REDUCTIONS[s.node.op_type]
    _require(axes or not s.given.get("noop_with_empty_axes"), "it has no axes")
    x = b.elementwise(before, x=s.x) if before else s.x
    axes = [axis % len(x.shape) for axis in axes or range(len(x.shape))]
    y = b.along_axes("reduce", x, {}, axes=axes, method=method)
    y = b.elementwise(after, x=y) if after else y
    kept = [size for axis, size in enumerate(y.shape) if axis not in axes]
    return y if s.given.get("keepdims", 1) else b.reshape(y, kept)


# Formulas


def _computed(s: NodeView, formula: str, **operands: Any) -> Item:
    """A constant that became a number may have added axes."""
    return _of_rank(s, s.builder.elementwise(formula, **operands), s.rank)


@_rule(*_FORMULAS)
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


@_rule("Sum", "Mean", "Max", "Min")
def _of_several(s: NodeView) -> Item:
    kind, operands = s.node.op_type, {f"x{at}": s.operand(at) for at in range(len(s.node.input))}
    formula, *others = operands
    for name in others:
        adds = kind in ("Sum", "Mean")
        formula = f"{formula} + {name}" if adds else f"{kind.lower()}({formula}, {name})"
    return _computed(s, f"({formula}) / {len(operands)}" if kind == "Mean" else formula, **operands)


@_rule("Clip")
def _clip(s: NodeView) -> Item:
    formula, operands = "x", {"x": s.operand(0)}
    for index, name, limiter in (1, "min", "max"), (2, "max", "min"):
        if (bound := s.given.get(name, s.operand(index))) is not None:
            formula, operands[f"x{index}"] = f"{limiter}({formula}, x{index})", bound
    return _computed(s, formula, **operands)


@_rule("Gelu")
def _gelu(s: NodeView) -> Item:
    formula = {"none": "gelu(x)", "tanh": "gelu_tanh(x)"}[s.given.get("approximate", "none")]
    return _computed(s, formula, x=s.x)
