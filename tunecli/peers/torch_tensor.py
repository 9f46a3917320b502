"""Formulas, slices, transpositions and concatenations as PyTorch calls."""

from functools import partial

import torch

from tunecli.ops.tensor.expression import Expression
from tunecli.ops.tensor.rearranging import Concat, Slice, Transpose
from tunecli.peers.torch_formula import calls
from tunecli.peers.torch_graph import Call, Tensors, eager


@eager.register
def _expression(op: Expression, t: Tensors) -> Call:
    call = partial(calls(op.expression, t["x0"]), t)
    result = call()
    if op.expression.args and result.shape == op.out_shape:
        return call
    out = t["x0"].new_empty(op.out_shape)
    return lambda: out.copy_(call()) if op.expression.names else out.fill_(result)


@eager.register
def _concat(op: Concat, t: Tensors) -> Call:
    parts = [t[tensor.name] for tensor in op.inputs()]
    return partial(torch.cat, parts, op.axis, out=parts[0].new_empty(op.out_shape))


@eager.register
def _slice(op: Slice, t: Tensors) -> Call:
    """PyTorch's steps are positive, so a negative one is a slice and then a flip."""
    rising = [walk.indices[:: 1 if walk.step > 0 else -1] for walk in op.walks()]
    view = t["input"][tuple(slice(r.start, r.stop, r.step) for r in rising)]
    if flipped := [walk.axis for walk in op.walks() if walk.step < 0]:
        return lambda: view.flip(flipped).contiguous()
    return partial(view.new_empty(op.out_shape).copy_, view)


@eager.register
def _transpose(op: Transpose, t: Tensors) -> Call:
    return partial(t["input"].new_empty(op.out_shape).copy_, t["input"].permute(op.order))
