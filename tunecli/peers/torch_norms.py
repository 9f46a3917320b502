"""Normalisations, reductions and softmax as PyTorch calls."""

from functools import partial

import torch
import torch.nn.functional as F

from tunecli.ops.tensor.norms import BatchNorm, ChannelNorm, LayerNorm, Norm
from tunecli.ops.tensor.reduction import Reduction, Softmax
from tunecli.peers.torch_formula import calls
from tunecli.peers.torch_graph import Call, Tensors, eager, image, in_layout


def _with_tail(op: Norm, call: Call, t: Tensors) -> Call:
    finish = calls(op.tail, t["input"], scratch="slope" not in op.tail.names)
    return (lambda: finish(t | {"x": call()})) if op.epilogue else call


@eager.register
def _channel_norm(op: ChannelNorm, t: Tensors) -> Call:
    x, weight, bias = image(t["input"], op.layout), t.get("weight"), t.get("bias")
    if isinstance(op, BatchNorm):
        call = partial(F.batch_norm, x, t["mean"], t["variance"], weight, bias, eps=op.epsilon)
    else:  # for an instance norm too: that function copies a channels-last tensor
        call = partial(torch.group_norm, x, op.channels // op.group_size, weight, bias, op.epsilon)
    spread = {"slope": t["slope"].reshape(-1, *[1] * op.rank)} if "slope" in t else {}
    if "residual" in t:
        spread["residual"] = image(t["residual"], op.layout)
    return in_layout(_with_tail(op, call, t | spread), op.layout)


@eager.register
def _layer_norm(op: LayerNorm, t: Tensors) -> Call:
    constants = [t.get("weight"), t.get("bias")] if op.centred else [t.get("weight")]
    call = partial(getattr(F, op.op), t["input"], op.parameter_shape, *constants, op.epsilon)
    return _with_tail(op, call, t)


@eager.register
def _reduce(op: Reduction, t: Tensors) -> Call:
    function = getattr(torch, {"max": "amax", "min": "amin"}.get(op.how, op.how))
    return partial(function, t["input"], op.reduced, True, out=t["input"].new_empty(op.out_shape))


@eager.register
def _softmax(op: Softmax, t: Tensors) -> Call:
    function = torch.log_softmax if op.log else torch.softmax
    return partial(function, t["input"], op.axis, out=torch.empty_like(t["input"]))
