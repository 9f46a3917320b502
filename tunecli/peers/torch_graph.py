"""Operators as PyTorch calls. All that can be done ahead is done before the call is returned."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import torch
import torch.nn.functional as F

from tunecli.core.tensors import is_integer
from tunecli.ops.base import Op
from tunecli.ops.conv.activations import after_sum
from tunecli.ops.conv.chain import Chain
from tunecli.ops.conv.forward import AnyConv
from tunecli.ops.conv.gradient import BackwardData, BackwardWeight
from tunecli.ops.conv.layer import Layer
from tunecli.ops.conv.matmul import Matmul
from tunecli.ops.conv.shape import ConvShape
from tunecli.ops.formula import Formula, X
from tunecli.peers.base import NotOffered, from_channels_first, to_channels_first
from tunecli.peers.forms import pads, steps, weight_form
from tunecli.peers.torch_formula import calls

Tensors = dict[str, Any]
Call = Callable[[], Any]  # gives the output, or a tuple of them
Step = Callable[[Any], Any]

_NO_POST_OP: Any = "none", [], ""
_POST_OPS: dict[str, Any] = {
    **{
        n: (n, [], "")
        for n in ("relu", "leaky_relu", "sigmoid", "tanh", "hardswish", "hardsigmoid")
    },
    "relu6": ("hardtanh", [0.0, 6.0], ""),
    "clip": ("hardtanh", [], ""),
    "silu": ("swish", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def image(tensor: Any, layout: str) -> Any:
    """A view in PyTorch's order of axes. A channels-last tensor stays so in memory."""
    return tensor.permute(to_channels_first(layout))


def in_order(call: Call, order: list[int]) -> Call:
    """The call, with its results' memory in that order of axes. Nothing is copied needlessly."""
    results = call()
    if not isinstance(results, tuple):
        dense = results.permute(order).is_contiguous()
        return call if dense else lambda: call().permute(order).contiguous()
    dense = all(result.permute(order).is_contiguous() for result in results)
    return call if dense else lambda: tuple(y.permute(order).contiguous() for y in call())


def in_layout(call: Call, layout: str) -> Call:
    return in_order(call, from_channels_first(layout))


@singledispatch
def eager(op: Op, t: Tensors) -> Call:
    """The operator in ordinary calls. A result may be a permuted view of the output's memory."""
    raise NotOffered(f"PyTorch has no {op.op}")


@singledispatch
def packed(op: Op, t: Tensors) -> Call:
    """Through the fused oneDNN operators that `torch.compile` emits, on weights packed ahead."""
    raise NotOffered


def finisher(epilogue: Formula, residual: Any, like: Any) -> Step:
    """In place where it can be. Its numbers take the type and device of `like`."""
    if epilogue == X:
        return lambda y: y
    call = calls(epilogue, like if like.is_floating_point() else like.int(), scratch=True)
    return lambda y: call({"x": y, "residual": residual})


def _post_op(epilogue: Formula) -> tuple[tuple[str, list[float], str], Formula]:
    """What oneDNN can fuse of the epilogue, and the rest of it."""
    for part in epilogue.parts:
        numbers: list[Any] = [arg.value for arg in part.args[1:]]
        rest = epilogue.replaced(part, Formula.name("fused"))
        if part.kind in _POST_OPS and part.args[0] == X and None not in numbers:
            name, fixed, algorithm = _POST_OPS[part.kind]
            if "x" not in rest.names:
                return (name, [*fixed, *numbers], algorithm), rest.substitute({"fused": X})
    return _NO_POST_OP, epilogue


def padding(conv: ConvShape) -> tuple[list[int], list[int]]:
    """The padding that PyTorch can apply to both sides, and the rest as `F.pad` takes it."""
    even = [min(pair) for pair in pads(conv)]
    rest = [side - min(pair) for pair in reversed(pads(conv)) for side in pair]
    return even, [-side for side in rest] if conv.transposed else rest


def weight_of(conv: ConvShape, tensor: Any) -> Any:
    order, shape = weight_form(conv)
    return tensor.permute(order).reshape(shape)


def _eager_step(conv: AnyConv, layer: Layer, t: Tensors, residual: Any) -> Step:
    if is_integer(conv.dtype):
        raise NotOffered("PyTorch convolves 8-bit integers only as quantised layers")
    weight, bias = weight_of(conv, t[layer.w.name]), t[layer.bias.name] if layer.bias else None
    if conv.constant_weights:
        last = conv.layout.endswith("C") and CHANNELS_LAST.get(weight.ndim)
        weight = weight.contiguous(memory_format=last or torch.contiguous_format)
    (even, rest), finish = padding(conv), finisher(layer.epilogue, residual, weight)
    shape = conv.stride, even, conv.dilation, conv.transposed, conv.extra_outputs(), layer.groups
    if not any(rest):
        return lambda x: finish(torch.convolution(x, weight, bias, *shape))
    if conv.transposed:
        return lambda x: finish(F.pad(torch.convolution(x, weight, bias, *shape), rest))
    return lambda x: finish(torch.convolution(F.pad(x, rest), weight, bias, *shape))


def _packed_step(conv: AnyConv, layer: Layer, t: Tensors, residual: Any) -> Step:
    if conv.rank == 1 or not conv.constant_weights:
        raise NotOffered
    weight, bias = weight_of(conv, t[layer.w.name]), t[layer.bias.name] if layer.bias else None
    weight, ops = weight.contiguous(memory_format=CHANNELS_LAST[weight.ndim]), torch.ops.mkldnn
    (even, rest), finish = padding(conv), finisher(layer.epilogue, residual, weight)
    size = [conv.input[axis] for axis in to_channels_first(conv.layout)]
    shape: list[Any] = [even, conv.stride, conv.dilation, layer.groups]
    post_op, unfused = _post_op(layer.epilogue)
    finish_fused = finisher(unfused, residual, weight)
    pad: Step = partial(F.pad, pad=rest) if any(rest) else lambda x: x
    if is_integer(conv.dtype):
        step = _quantised(conv, layer, weight, bias, even, size)
        return lambda x: finish(step(pad(x)))
    if conv.transposed:
        shape.insert(1, conv.extra_outputs())
        weight = ops._reorder_convolution_transpose_weight(weight, *shape, size)
        convolve = ops._convolution_transpose_pointwise.default
        return lambda x: finish_fused(pad(convolve(x, weight, bias, *shape, *post_op)))
    size[2:] = [n + sum(pair) - 2 * min(pair) for n, pair in zip(size[2:], pads(conv), strict=True)]
    weight = ops._reorder_convolution_weight(weight, *shape, size)
    convolve, add = ops._convolution_pointwise.default, ops._convolution_pointwise.binary
    later = after_sum(layer.epilogue)
    if residual is None or later is None:
        return lambda x: finish_fused(convolve(pad(x), weight, bias, *shape, *post_op))
    relu = later == Formula.call("relu", X)  # all that it fuses after a sum
    fused: Any = "add", 1.0, "relu" if relu else None, [], None
    finish = finisher(X if relu else later, None, residual)
    return lambda x: finish(add(pad(x), residual, weight, bias, *shape, *fused))


def _quantised(
    conv: AnyConv, layer: Layer, weight: Any, bias: Any, padding: list[int], size: list[int]
) -> Step:
    """With scales of 1. It gives the sums as float32, the same bytes as our int32."""
    if conv.transposed or conv.weight_dtype != "int8":
        raise NotOffered
    channels, ops = weight.shape[0], torch.ops.onednn
    scales, zeros = torch.ones(channels), torch.zeros(channels, dtype=torch.int64)
    shape = conv.stride, padding, conv.dilation, layer.groups
    weight = ops.qconv_prepack(weight, scales, 1.0, 0, *shape, size)
    tail = (None if bias is None else bias.float()), *shape, 1.0, 0, torch.float32, *_NO_POST_OP
    return lambda x: ops.qconv_pointwise.default(x, 1.0, 0, weight, scales, zeros, *tail)


def convolutions(make_step: Callable[..., Step], op: AnyConv | Chain, t: Tensors) -> Call:
    x, layers = image(t["input"], op.layout), []
    for conv, layer in steps(op):
        residual = image(t[layer.residual.name], op.layout) if layer.residual else None
        layers.append(make_step(conv, layer, t, residual))

    def call() -> Any:
        y = x
        for step in layers:
            y = step(y)
        return y

    return in_layout(call, op.layout)


eager.register(AnyConv | Chain, partial(convolutions, _eager_step))
packed.register(AnyConv | Chain, partial(convolutions, _packed_step))


@eager.register
def _gradient(op: BackwardData | BackwardWeight, t: Tensors) -> Call:
    even, rest = padding(op)
    grad, of_data = image(t["grad_output"], op.layout), isinstance(op, BackwardData)
    x = image(grad.new_empty(op.input) if of_data else t["input"], op.layout)
    weight = weight_of(op, t["weight"] if of_data else grad.new_empty(op.weight_shape))
    shape = None, op.stride, even, op.dilation, False, [0] * op.rank, op.groups
    backward = torch.ops.aten.convolution_backward.default
    if of_data:
        x, crop = F.pad(x, rest), [-side for side in rest]

        def of_input() -> Any:
            padded = backward(grad, x, weight, *shape, [True, False, False])[0]
            return F.pad(padded, crop) if any(crop) else padded

        return in_layout(of_input, op.layout)
    order = sorted(range(weight.ndim), key=weight_form(op)[0].__getitem__)

    def of_weight() -> Any:
        padded = F.pad(x, rest) if any(rest) else x
        sums = backward(grad, padded, weight, *shape, [False, True, False])[1]
        return sums.permute(order).contiguous()

    return of_weight


def _matrices(op: Matmul, t: Tensors) -> tuple[Any, Any]:
    a, b = t["input"], t["weight"]
    return a.mT if op.transpose_a else a, b.mT if op.transpose_b else b


@eager.register
def _matmul(op: Matmul, t: Tensors) -> Call:
    (a, b), finish = _matrices(op, t), finisher(op.tail, t.get("residual"), t["weight"])
    out = a.new_empty(op.outputs()[0].shape, dtype=torch.int32 if is_integer(op.dtype) else None)
    if op.bias and not is_integer(op.dtype):
        with_bias = torch.baddbmm if op.batch else torch.addmm
        return lambda: finish(with_bias(t["bias"], a, b, out=out))
    multiply = torch._int_mm if is_integer(op.dtype) else torch.matmul
    if op.bias:
        return lambda: finish(multiply(a, b, out=out).add_(t["bias"]))
    return lambda: finish(multiply(a, b, out=out))


@packed.register
def _linear(op: Matmul, t: Tensors) -> Call:
    if op.batch or not op.constant_weights or is_integer(op.dtype):
        raise NotOffered
    (a, b), ops = _matrices(op, t), torch.ops.mkldnn
    weight, bias = ops._reorder_linear_weight(b.mT.contiguous(), op.m), t.get("bias")
    later = after_sum(op.tail)
    if not op.takes_residual or later is None:
        post_op, unfused = _post_op(op.tail)
        linear = partial(ops._linear_pointwise.default, a, weight, bias, *post_op)
        finish = finisher(unfused, t.get("residual"), a)
        return linear if unfused == X else lambda: finish(linear())
    finish = finisher(later, None, a)
    return lambda: finish(ops._linear_pointwise.binary(a, t["residual"], weight, bias, "add"))
