"""What each of PyTorch's operators is in a graph.

A rule gets the builder, the arguments by their names in the operator's schema, and the shape of the
result. Of an operator with several results, it gives only the first.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tunecli.core.sizes import symbols_in, usual
from tunecli.graph.builder import Builder
from tunecli.graph.graph import Unsupported
from tunecli.graph.values import Value
from tunecli.ops.formula import parse

Shape = tuple[int, ...]
Rule = Callable[[Builder, Any, Shape], Any]

RULES: dict[str, Rule] = {}  # by the operator's name, without its overload
HEAVY = ("convolution", "addmm", "mm")  # those for which a native call is worth making
_TAKING_SIZES = "view _unsafe_view reshape expand slice native_group_norm".split()
_TAKING_SIZES += "interpolate", "wide_interpolate"
_FORMULAS = {
    "add": "self + alpha * other",
    "sub": "self - alpha * other",
    "rsub": "other - alpha * self",
    "mul": "self * other",
    "neg": "-self",
    "reciprocal": "1 / self",
    "rsqrt": "1 / sqrt(self)",
    "maximum": "max(self, other)",
    "minimum": "min(self, other)",
    "clamp_min": "max(self, min)",
    "clamp_max": "min(self, max)",
    "hardtanh": "clip(self, min_val, max_val)",
    "leaky_relu": "leaky_relu(self, negative_slope)",
    "_prelu_kernel": "leaky_relu(self, weight)",
    "addcmul": "self + value * tensor1 * tensor2",
    **{name: f"{name}(self)" for name in "abs exp log sqrt sin cos tanh erf floor ceil".split()},
    **{name: f"{name}(self)" for name in "relu sigmoid silu hardsigmoid hardswish mish".split()},
}


def apply(builder: Builder, target: Any, args: Any, kwargs: Any, shape: Shape) -> Any:
    if not (rule := RULES.get(name_of(target))):
        raise Unsupported("there is no such operator here")
    if name_of(target) not in _TAKING_SIZES and symbols_in(tree_leaves((args, kwargs))):
        raise Unsupported("it computes with a size that varies")
    named = {}
    for place, argument in enumerate(target._schema.arguments):
        default = argument.default_value if argument.has_default_value() else None
        named[argument.name] = (
            args[place] if place < len(args) else kwargs.get(argument.name, default)
        )
    return rule(builder, SimpleNamespace(**named), shape)


def name_of(target: Any) -> str:
    """`add` for aten.add.Tensor. Other libraries' operators keep their namespace."""
    if not isinstance(target, torch._ops.OpOverload):
        return getattr(target, "__name__", str(target)) + "()"
    return target._schema.name.removeprefix("aten::").removeprefix("tunecli::")


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank // len(values))


# Views


@_rule("view _unsafe_view reshape squeeze unsqueeze")
def _reshape(b: Builder, a: Any, shape: Shape) -> Any:
    _require(not hasattr(a, "dtype"), "it reads the bits as another type")
    return b.reshape(a.self, shape)


@_rule("alias detach clone expand _to_copy")
def _same(b: Builder, a: Any, shape: Shape) -> Any:
    _require(a.self.size == math.prod(shape), "it repeats elements")
    return b.reshape(a.self, shape)


@_rule("permute")
def _permute(b: Builder, a: Any, shape: Shape) -> Any:
    return b.permute(a.self, [axis % len(shape) for axis in a.dims])


@_rule("transpose t")
def _transpose(b: Builder, a: Any, shape: Shape) -> Any:
    order, first, second = list(range(len(shape))), getattr(a, "dim0", 0), getattr(a, "dim1", -1)
    if order:
        order[first], order[second] = order[second], order[first]
    return b.permute(a.self, order)


def _sliced(b: Builder, x: Any, ranges: dict[int, slice]) -> Any:
    chosen = {axis % len(x.shape): part for axis, part in ranges.items()}
    return b.slice(x, [chosen.get(axis, slice(None)) for axis in range(len(x.shape))])


@_rule("slice")
def _slice(b: Builder, a: Any, shape: Shape) -> Any:
    return _sliced(b, a.self, {a.dim: slice(a.start, a.end, a.step)})


@_rule("select")
def _select(b: Builder, a: Any, shape: Shape) -> Any:
    return b.reshape(_sliced(b, a.self, {a.dim: slice(a.index, a.index + 1 or None)}), shape)


@_rule("split split_with_sizes")
def _split(b: Builder, a: Any, shape: Shape) -> Any:
    size = a.self.shape[a.dim]
    _require(not symbols_in([size]), "it cuts an axis whose size varies")
    sizes = getattr(a, "split_sizes", None) or [a.split_size] * -(-size // a.split_size)
    starts = [sum(sizes[:part]) for part in range(len(sizes))]
    return [
        _sliced(b, a.self, {a.dim: slice(start, start + count)})
        for start, count in zip(starts, sizes, strict=True)
    ]


# Moving elements


@_rule("flip")
def _flip(b: Builder, a: Any, shape: Shape) -> Any:
    return _sliced(b, a.self, dict.fromkeys(a.dims, slice(None, None, -1)))


@_rule("cat")
def _cat(b: Builder, a: Any, shape: Shape) -> Any:
    return b.concat(a.tensors, a.dim)


@_rule("pixel_shuffle")
def _pixel_shuffle(b: Builder, a: Any, shape: Shape) -> Any:
    _require(len(shape) == 4, "it is not on a batch of images")
    factor = a.upscale_factor
    parts = b.reshape(a.self, [*shape[:2], factor, factor, *a.self.shape[2:]])
    return b.reshape(b.permute(parts, [0, 1, 4, 2, 5, 3]), shape)


@_rule("constant_pad_nd pad")
def _pad(b: Builder, a: Any, shape: Shape) -> Any:
    pairs = [a.pad[at : at + 2] for at in range(0, len(a.pad), 2)]  # the last axis first
    padding = [[0, 0]] * (len(shape) - len(pairs)) + pairs[::-1]
    if hasattr(a, "mode"):
        return b.pad(a.input, padding, a.mode)
    return b.pad(a.self, padding, "constant", a.value)


@_rule("interpolate wide_interpolate")
def _interpolate(b: Builder, a: Any, shape: Shape) -> Any:
    if a.size and symbols_in([*a.size, *a.input.shape[2:]]):
        pairs = list(zip(a.input.shape[2:], a.size, strict=True))
        a.size, a.scale = None, [usual(out) // usual(size) for size, out in pairs]
        whole = all(size * n == out for (size, out), n in zip(pairs, a.scale, strict=True))
        _require(whole, "its scale varies with the input's size")
    keys: dict[str, Any] = {"size": a.size} if a.size else {"scale": a.scale}
    if a.mode.startswith("nearest"):
        _require(_picks_exactly(a, shape), "PyTorch's rounding picks other pixels at this scale")
        exact = a.mode == "nearest-exact"
        keys["coordinates"] = "half_pixel" if exact else "asymmetric"
        return b.resize(keys | {"rounding": "round_prefer_ceil" if exact else "floor"}, a.input)
    keys["coordinates"] = "align_corners" if a.align else "half_pixel"
    return b.resize(keys | {"method": "cubic" if a.mode == "bicubic" else "linear"}, a.input)


def _picks_exactly(a: Any, shape: Shape) -> bool:
    """PyTorch finds the nearest pixel in float32, and our kernels in exact fractions."""
    if symbols_in(shape[2:]):
        return bool(a.scale) and all(math.log2(scale).is_integer() for scale in a.scale)
    for axis, (size, out) in enumerate(zip(a.input.shape[2:], shape[2:], strict=True)):
        scale = a.scale[axis] if a.scale else None
        step = 1 / Fraction(scale) if scale else Fraction(size, out)
        counted = torch.arange(size, dtype=torch.float32, device="cpu").view(1, 1, -1)
        wanted = (None, float(scale)) if scale else (out, None)
        picked = torch.nn.functional.interpolate(counted, *wanted, a.mode)
        centre = Fraction(a.mode == "nearest-exact", 2)
        if picked.flatten().tolist() != [int((o + centre) * step) for o in range(out)]:
            return False
    return True


# Weights


@_rule("convolution")
def _convolution(b: Builder, a: Any, shape: Shape) -> Any:
    rank = len(shape) - 2
    keys = {key: _per_axis(getattr(a, key), rank) for key in ("stride", "dilation")}
    own = {"groups": a.groups, "padding": [[n, n] for n in _per_axis(a.padding, rank)]}
    if a.transposed:
        keys["output_padding"] = _per_axis(a.output_padding, rank)
    return b.conv(keys | own, a.input, a.weight, a.bias, a.transposed)


@_rule("mm")
def _mm(b: Builder, a: Any, shape: Shape) -> Any:
    _require(not isinstance(a.mat2, Value), "neither matrix is a weight")
    return b.matmul(a.self, a.mat2)


@_rule("addmm")
def _addmm(b: Builder, a: Any, shape: Shape) -> Any:
    _require(not isinstance(a.mat2, Value), "neither matrix is a weight")
    _require(a.beta, "its beta is 0")
    operands = {"y": b.matmul(a.mat1, a.mat2), "added": a.self, "alpha": a.alpha, "beta": a.beta}
    return b.elementwise("alpha * y + beta * added", **operands)


# Norms and reductions


@_rule("_native_batch_norm_legit_no_training")
def _batch_norm(b: Builder, a: Any, shape: Shape) -> Any:
    return b.batch_norm(a.input, a.running_mean, a.running_var, a.weight, a.bias, a.eps)


@_rule("instance_norm")
def _instance_norm(b: Builder, a: Any, shape: Shape) -> Any:
    return b.norm({"op": "instance_norm", "epsilon": a.eps}, a.input, a.weight, a.bias)


@_rule("native_group_norm")
def _group_norm(b: Builder, a: Any, shape: Shape) -> Any:
    keys = {"op": "group_norm", "groups": a.group, "epsilon": a.eps}
    return b.norm(keys, a.input, a.weight, a.bias)


@_rule("native_layer_norm")
def _layer_norm(b: Builder, a: Any, shape: Shape) -> Any:
    keys = {"op": "layer_norm", "axis": -len(a.normalized_shape), "epsilon": a.eps}
    return b.norm(keys, a.input, a.weight, a.bias)


@_rule("rms_norm")
def _rms_norm(b: Builder, a: Any, shape: Shape) -> Any:
    _require(a.eps is not None or a.input.dtype == "float32", "its epsilon depends on its type")
    epsilon = torch.finfo(torch.float32).eps if a.eps is None else a.eps
    keys = {"op": "rms_norm", "axis": -len(a.shape), "epsilon": epsilon}
    return b.norm(keys, a.input, a.weight, None)


@_rule("normalize")
def _normalize_in_own_type(b: Builder, a: Any, shape: Shape) -> Any:
    _require(a.input.dtype != "float16", "its eps is too small")
    return _normalize(b, a, shape)


@_rule("wide_normalize")
def _normalize(b: Builder, a: Any, shape: Shape) -> Any:
    """x / max(‖x‖, eps) is whichever is smaller in size: x / ‖x‖, or x / eps."""
    _require(a.eps >= 1e-15, "its eps is too small")
    axis = a.dim % len(shape)
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    x = b.permute(a.input, order)
    y = b.norm({"op": "rms_norm", "axis": -1, "epsilon": 1e-37}, x, None, None)
    formula = "clip(y * share, abs(x) * -most, abs(x) * most)"
    y = b.elementwise(formula, y=y, x=x, share=shape[axis] ** -0.5, most=1 / a.eps)
    return b.permute(y, [order.index(each) for each in range(len(shape))])


@_rule("_softmax")
def _softmax(b: Builder, a: Any, shape: Shape) -> Any:
    return b.along_axes("softmax", a.self, {}, axis=a.dim)


@_rule("_log_softmax")
def _log_softmax(b: Builder, a: Any, shape: Shape) -> Any:
    return b.along_axes("softmax", a.self, {}, axis=a.dim, log=True)


def _reduction(method: str) -> Rule:
    def reduce(b: Builder, a: Any, shape: Shape) -> Any:
        axes = getattr(a, "dim", None) or range(len(a.self.shape))
        return b.reshape(b.along_axes("reduce", a.self, {}, axes=axes, method=method), shape)

    return reduce


RULES |= {name: _reduction(name.removeprefix("a")) for name in ("mean", "sum", "amax", "amin")}


def _pool(kind: str, rank: int) -> Rule:
    def pool(b: Builder, a: Any, shape: Shape) -> Any:
        _require(len(shape) == rank + 2, "its input has no batch axis")
        _require(getattr(a, "divisor_override", None) is None, "it has a divisor_override")
        keys: dict[str, Any] = {"op": f"{kind}_pool{rank}d"}
        if hasattr(a, "output_size"):
            _require(not symbols_in(a.self.shape[2:]), "its windows vary with the input's size")
            pairs = list(zip(a.self.shape[2:], shape[2:], strict=True))
            _require(all(size % out == 0 for size, out in pairs), "its windows differ in size")
            return b.image(keys | {"kernel": [size // out for size, out in pairs]}, a.self)
        keys |= {"kernel": a.kernel_size, "stride": a.stride or None, "ceil_mode": a.ceil_mode}
        keys["padding"] = [[n, n] for n in _per_axis(a.padding, rank)]
        if kind == "max":
            return b.image(keys | {"dilation": a.dilation, "return_indices": False}, a.self)
        return b.image(keys | {"count_include_pad": a.count_include_pad}, a.self)

    return pool


for _rank in 2, 3:
    RULES[f"max_pool{_rank}d_with_indices"] = _pool("max", _rank)
    RULES[f"avg_pool{_rank}d"] = RULES[f"_adaptive_avg_pool{_rank}d"] = _pool("avg", _rank)


# Formulas


def _formula(text: str) -> Rule:
    def elementwise(b: Builder, a: Any, shape: Shape) -> Any:
        formula = parse(text)
        return b.elementwise(formula, **{name: getattr(a, name) for name in formula.names})

    return elementwise


RULES |= {name: _formula(text) for name, text in _FORMULAS.items()}


@_rule("div")
def _div(b: Builder, a: Any, shape: Shape) -> Any:
    _require(getattr(a, "rounding_mode", None) is None, "it rounds")
    return _formula("self / other")(b, a, shape)


@_rule("pow")
def _pow(b: Builder, a: Any, shape: Shape) -> Any:
    return _formula("pow(self, exponent)")(b, a, shape)


@_rule("clamp")
def _clamp(b: Builder, a: Any, shape: Shape) -> Any:
    text = "self" if a.min is None else "max(self, min)"
    return _formula(text if a.max is None else f"min({text}, max)")(b, a, shape)


@_rule("gelu")
def _gelu(b: Builder, a: Any, shape: Shape) -> Any:
    return _formula("gelu(self)" if a.approximate == "none" else "gelu_tanh(self)")(b, a, shape)


@_rule("elu")
def _elu(b: Builder, a: Any, shape: Shape) -> Any:
    _require(a.input_scale == 1, "it scales its input")
    return _formula("scale * elu(self, alpha)")(b, a, shape)


@_rule("softplus")
def _softplus(b: Builder, a: Any, shape: Shape) -> Any:
    _require(a.threshold >= 20, "it turns linear early")
    return _formula("softplus(beta * self) / beta")(b, a, shape)
