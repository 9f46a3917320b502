"""Operators that must reach the translation in one piece.

On the way to ATen, PyTorch would spell these out in indexing and reshapes that hide what they are.
Each is swapped for an operator of our own, which PyTorch computes by the original function.
"""

import inspect
from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

_library = torch.library.Library("tunecli", "DEF")


def _define(schema: str, function: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    return getattr(torch.ops.tunecli, name).default


_INTERPOLATE = _define(
    "interpolate(Tensor input, SymInt[]? size, float[]? scale, str mode, bool? align) -> Tensor",
    F.interpolate,
)
_INSTANCE_NORM = _define(
    "instance_norm(Tensor input, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
)
_RMS_NORM = _define(
    "rms_norm(Tensor input, int[] shape, Tensor? weight, float? eps) -> Tensor", F.rms_norm
)
_NORMALIZE = _define(
    "normalize(Tensor input, int dim, float eps) -> Tensor",
    lambda x, dim, eps: F.normalize(x, dim=dim, eps=eps),
)
_PAD = _define("pad(Tensor input, SymInt[] pad, str mode) -> Tensor", F.pad)


def _define_wide(op: Any) -> Any:
    """The same on a 16-bit input, as `op(x.float(), ...).to(x.dtype)`."""
    schema = str(op._schema).replace("tunecli::", "wide_")
    return _define(schema, lambda x, *others: op(x.float(), *others).to(x.dtype))


_WIDE = {op: _define_wide(op) for op in (_INTERPOLATE, _NORMALIZE)}
_CASTS = "to", "type", "type_as", "float", "half", "bfloat16"

Call = tuple[Any, ...]  # an operator, then its arguments


def _numbers(values: Any, kinds: Any = int) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(v, kinds) for v in values)


def _sizes(values: Any) -> bool:
    """Whole numbers, which Dynamo may have left symbolic."""
    if not isinstance(values, list | tuple):
        return False
    examples = [v.meta.get("example_value") if isinstance(v, fx.Node) else v for v in values]
    return _numbers(examples, int | torch.SymInt)


def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Call | None:
    given, rank = size or scale_factor, input.meta["example_value"].ndim - 2
    if isinstance(given, fx.Node) and isinstance(given.meta.get("example_value"), tuple):
        with given.graph.inserting_after(given):  # such as another tensor's shape[2:]
            items = [given.graph.call_function(getitem, (given, at)) for at in range(rank)]
        for item, example in zip(items, given.meta["example_value"], strict=True):
            item.meta["example_value"] = example
        given = items
    given = list(given) if isinstance(given, list | tuple) else [given] * rank
    plain = _sizes(given) if size else _numbers(given, int | float)
    if recompute_scale_factor or antialias or mode == "area" or not plain:
        return None
    sizes, scales = (given, None) if size else (None, list(map(float, given)))
    return _INTERPOLATE, input, sizes, scales, mode, align_corners


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = None,
    eps: Any = 1e-5,
) -> Call | None:
    plain = use_input_stats and running_mean is None and running_var is None
    return (_INSTANCE_NORM, input, weight, bias, eps) if plain and _numbers([eps], float) else None


def _rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Call | None:
    plain = _numbers(normalized_shape) and _numbers([eps or 0.0], float)
    return (_RMS_NORM, input, list(normalized_shape), weight, eps) if plain else None


def _normalize(input: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Call | None:
    plain = _numbers([p, eps], int | float) and p == 2 and _numbers([dim])
    return (_NORMALIZE, input, dim, float(eps)) if plain else None


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Call | None:
    return (_PAD, input, list(pad), mode) if mode != "constant" and _sizes(pad) else None


_SWAPS: dict[Any, Callable[..., Call | None]] = {
    F.interpolate: _interpolate,
    F.instance_norm: _instance_norm,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.normalize: _normalize,
    F.pad: _pad,
    getattr(torch._C._nn, "pad", F.pad): _pad,  # what F.pad calls
}


def _is_cast(node: Any) -> bool:
    if not (isinstance(node, fx.Node) and node.op == "call_method" and node.target in _CASTS):
        return False
    before, after = (each.meta.get("example_value") for each in (node.args[0], node))
    return torch.is_tensor(before) and torch.is_tensor(after) and before.device == after.device


def _take_in_casts(node: fx.Node) -> None:
    """Models widen a 16-bit tensor for one operator, and narrow its result. Our kernels compute in
    float32 anyway, and the two casts would send the tensor through PyTorch."""
    widened, users = node.args[0], list(node.users)
    if node.target not in _WIDE or not _is_cast(widened) or len(users) != 1:
        return
    # Nothing else may see the wide tensors, or write to the input in between.
    alone = (
        widened.next is node and len(widened.users) == 1 and "memory_format" not in widened.kwargs
    )
    if not (alone and _is_cast(users[0]) and users[0].args[0] is node):
        return
    x = widened.args[0]
    given, wide, result = (each.meta["example_value"].dtype for each in (x, widened, users[0]))
    if given == result and given in (torch.float16, torch.bfloat16) and wide == torch.float32:
        node.target, node.args = _WIDE[node.target], (x, *node.args[1:])
        node.graph.erase_node(widened)  # the other cast now changes nothing


def keep_whole(traced: fx.GraphModule) -> None:
    """Rewrite Dynamo's graph, wherever no gradient passes."""
    for node in traced.graph.nodes:
        swap = _SWAPS.get(node.target) if node.op == "call_function" else None
        result = node.meta.get("example_value")
        if not swap or result is None or result.requires_grad:
            continue
        try:
            inspect.signature(swap).bind(*node.args, **node.kwargs)
        except TypeError:  # it has an argument that a later PyTorch added
            continue
        if call := swap(*node.args, **node.kwargs):
            node.target, node.args, node.kwargs = call[0], call[1:], {}
            _take_in_casts(node)
    traced.recompile()
