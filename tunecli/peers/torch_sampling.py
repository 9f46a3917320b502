"""Sampling, pooling and elementwise operators as PyTorch calls."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tunecli.ops.sampling.grid_sample import GridSample
from tunecli.ops.sampling.interpolation import CUBIC_A
from tunecli.ops.sampling.resize import Resampling
from tunecli.ops.tensor.elementwise import Prelu, Quantize, ReluBackward, Round, Sinc, SincBackward
from tunecli.ops.tensor.movement import Dilate, Pad, StridedSet
from tunecli.ops.tensor.pooling import AveragePool, BoxBlur, MaxPool, MaxPoolBackward, Pooling
from tunecli.peers.base import NotOffered
from tunecli.peers.forms import by_size, pads
from tunecli.peers.torch_graph import Call, Tensors, eager, image, in_layout, in_order

aten = torch.ops.aten


@eager.register
def _resize(op: Resampling, t: Tensors) -> Call:
    (coordinates, rule), scales = op.rules(), op.scales()
    corners, centred = coordinates == "align_corners", "half_pixel" in coordinates
    options: dict[str, Any]
    if op.method == "nearest":
        mode = "nearest-exact" if centred else "nearest"
        no_ties = centred and "round" in rule.rounding and all(s.denominator == 1 for s in scales)
        same = no_ties or rule.rounding == ("round_prefer_ceil" if centred else "floor")
        fits, options = same and not corners, {"mode": mode}
    else:
        mode = "bicubic" if op.method == "cubic" else ("bilinear", "trilinear")[op.rank - 2]
        fits = (corners or centred) and rule.cubic_a == CUBIC_A and not rule.zeros
        options = {"mode": mode, "align_corners": corners}
    if not fits:
        raise NotOffered("interpolate has no such coordinates, rounding or filter")
    size = {"size": op.out_size} if by_size(op) else {"scale_factor": list(map(float, scales))}
    x = image(t["input"], op.layout)
    return in_layout(partial(F.interpolate, x, **size, **options), op.layout)


@eager.register
def _grid_sample(op: GridSample, t: Tensors) -> Call:
    method = ("linear", "nearest", "cubic").index(op.method)
    padding = ("zeros", "border", "reflection").index(op.padding_mode)
    arguments = image(t["input"], op.layout), t["grid"], method, padding, op.align_corners
    return in_layout(partial(torch.grid_sampler, *arguments), op.layout)


def _window(op: Pooling) -> tuple[Any, ...]:
    if any(before != after for before, after in pads(op)):
        raise NotOffered("PyTorch pads both sides of a pool alike")
    return op.kernel, op.stride, [before for before, _ in pads(op)], op.dilation, op.ceil_mode


@eager.register
def _max_pool(op: MaxPool, t: Tensors) -> Call:
    pool = getattr(aten, f"{op.op}_with_indices") if op.return_indices else getattr(torch, op.op)
    return in_layout(partial(pool, image(t["input"], op.layout), *_window(op)), op.layout)


@eager.register
def _average_pool(op: AveragePool, t: Tensors) -> Call:
    *window, dilation, ceil_mode = _window(op)
    if max(dilation) > 1:
        raise NotOffered("PyTorch's average pools have no dilation")
    x, pool = image(t["input"], op.layout), getattr(F, op.op)
    return in_layout(partial(pool, x, *window, ceil_mode, op.count_include_pad), op.layout)


@eager.register
def _max_pool_backward(op: MaxPoolBackward, t: Tensors) -> Call:
    grad, indices = image(t["grad_output"], op.layout), image(t["indices"], op.layout)
    x = image(grad.new_empty(op.input), op.layout)
    backward = aten.max_pool2d_with_indices_backward.default
    return in_layout(partial(backward, grad, x, *_window(op), indices), op.layout)


@eager.register
def _box_blur(op: BoxBlur, t: Tensors) -> Call:
    x, padding = image(t["input"], op.layout), [k // 2 for k in op.kernel]
    rows, columns = (1 - k % 2 for k in op.kernel)  # an even window gives one output too many
    return in_layout(
        lambda: F.avg_pool2d(x, op.kernel, 1, padding)[..., rows:, columns:], op.layout
    )


@eager.register
def _pad(op: Pad, t: Tensors) -> Call:
    sides, x = pads(op), t["input"]
    if op.mode == "constant":
        return partial(F.pad, x, [n for pair in sides[::-1] for n in pair], value=op.value)
    if op.mode == "symmetric":
        raise NotOffered("PyTorch has no symmetric padding")
    # Its other modes pad the last axes, after a batch and a channel.
    order = sorted(range(x.ndim), key=lambda axis: any(sides[axis]))
    widths = [n for axis in order[:1:-1] for n in sides[axis]]
    if any(any(sides[axis]) for axis in order[:2]):
        raise NotOffered("PyTorch leaves two axes unpadded")
    mode = {"edge": "replicate", "wrap": "circular"}.get(op.mode, op.mode)
    return in_order(partial(F.pad, x.permute(order), widths, mode), np.argsort(order).tolist())


@eager.register
def _scatter(op: Dilate | StridedSet, t: Tensors) -> Call:
    runs = [run for (run,) in op.runs()]
    out, source = t["input"].new_empty(op.out_shape), t[op.source.name]
    view = out[tuple(slice(r.outs.start, r.outs.stop, r.outs.step) for r in runs)]
    flipped = [axis for axis, run in enumerate(runs) if run.direction < 0]
    fill = out.zero_ if isinstance(op, Dilate) else partial(out.copy_, t["input"])

    def call() -> Any:
        fill()
        view.copy_(source.flip(flipped) if flipped else source)
        return out

    return call


@eager.register
def _prelu(op: Prelu, t: Tensors) -> Call:
    slope = t["slope"].reshape(-1, *[1] * (len(op.input) - 1 - (op.axis or 0)))
    return partial(aten._prelu_kernel.default, t["input"], slope)


@eager.register
def _quantize(op: Quantize, t: Tensors) -> Call:
    dtype = torch.quint8 if op.out_dtype == "uint8" else torch.qint8
    x, scale, zero = t["input"], t["scale"], t["zero_point"]
    if op.axis is None:
        return partial(torch.quantize_per_tensor, x, scale.item(), zero.item(), dtype)
    return partial(torch.quantize_per_channel, x, scale.double(), zero.long(), op.axis, dtype)


@eager.register
def _unary(op: Round | Sinc, t: Tensors) -> Call:
    x, function = t["input"], getattr(torch, op.op)
    if not x.is_floating_point():
        return lambda: function(x.double())
    return partial(function, x, out=torch.empty_like(x))


@eager.register
def _relu_backward(op: ReluBackward, t: Tensors) -> Call:
    backward, out = aten.threshold_backward.grad_input, torch.empty_like(t["input"])
    return partial(backward, t["grad_output"], t["input"], 0, grad_input=out)


@eager.register
def _sinc_backward(op: SincBackward, t: Tensors) -> Call:
    with torch.enable_grad():
        y = torch.sinc(t["input"].requires_grad_())
    backward = partial(y.grad_fn, t["grad_output"])  # the node alone, without autograd's engine
    return (lambda: backward().add_(t["existing"])) if op.accumulate else backward
