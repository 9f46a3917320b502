"""PyTorch on a GPU: forms in which cuDNN may beat the plain call, and torchvision's kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tunecli.ops.base import Op
from tunecli.ops.conv.activations import after_sum
from tunecli.ops.conv.chain import Chain
from tunecli.ops.conv.deformable import DeformableConv
from tunecli.ops.conv.forward import AnyConv
from tunecli.ops.conv.layer import Layer
from tunecli.ops.formula import parse
from tunecli.ops.sampling.roi import RoiAlign, RoiPooling
from tunecli.peers import torch_graph as graph
from tunecli.peers.base import NotOffered
from tunecli.peers.torch_graph import Call, Step, Tensors


@dataclass(frozen=True)
class Form:
    """cuDNN has other kernels for each order of memory, which may repay converting to it."""

    channels_last: bool
    fused: bool  # the bias, the residual and a ReLU, in cuDNN's own epilogue

    def __call__(self, op: Op, tensors: Tensors) -> Call:
        if not isinstance(op, AnyConv | Chain) or not tensors["input"].is_cuda:
            raise NotOffered
        if not self.fused and self.channels_last == op.layout.endswith("C") and len(op.input) > 3:
            raise NotOffered  # that is the plain call
        if self.fused and not any(map(self._fuses, op.lowered())):
            raise NotOffered
        return graph.convolutions(self._step, op, tensors)

    def _fuses(self, layer: Layer) -> bool:
        relu = after_sum(layer.epilogue) == parse("relu(x)")
        return self.fused and relu and not layer.windows[0].transposed

    def _ordered(self, tensor: Any) -> Any:
        """With two spatial axes or more: PyTorch keeps channels last for no fewer."""
        tensor = tensor.unsqueeze(2) if tensor.ndim == 3 else tensor
        order = graph.CHANNELS_LAST[tensor.ndim] if self.channels_last else torch.contiguous_format
        return tensor.contiguous(memory_format=order)

    def _step(self, conv: AnyConv, layer: Layer, t: Tensors, residual: Any) -> Step:
        even, rest = graph.padding(conv)
        if any(rest) or not conv.constant_weights or not t["input"].is_floating_point():
            raise NotOffered
        weight = self._ordered(graph.weight_of(conv, t[layer.w.name]))
        bias, flat = t[layer.bias.name] if layer.bias else None, conv.rank == 1
        shape = (
            ([1] if flat else []) + [*conv.stride],
            ([0] if flat else []) + even,
            ([1] if flat else []) + [*conv.dilation],
        )
        extra = ([0] if flat else []) + [*conv.extra_outputs()]
        finish = graph.finisher(layer.epilogue, residual, weight)

        def convolve(x: Any) -> Any:
            if not self._fuses(layer):
                return torch.convolution(
                    x, weight, bias, *shape, conv.transposed, extra, layer.groups
                )
            if residual is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *shape, layer.groups)
            added = partial(
                torch.cudnn_convolution_add_relu, x, weight, self._ordered(residual), 1.0
            )
            return added(bias, *shape, layer.groups)

        def step(x: Any) -> Any:
            y = convolve(self._ordered(x))
            y = y.squeeze(2) if flat else y
            return y if self._fuses(layer) else finish(y)

        return step


def _torchvision(op: Op, t: Tensors) -> Call:
    """Its kernels are channels first, and convert any other tensor."""
    if not isinstance(op, RoiPooling | DeformableConv) or not t["input"].is_cuda:
        raise NotOffered
    from torchvision import ops

    x = graph.image(t["input"], op.layout)
    if isinstance(op, RoiPooling):
        extra = (op.sampling_ratio, op.aligned) if isinstance(op, RoiAlign) else ()
        pool = partial(getattr(ops, op.op), x, t["rois"], op.size, op.spatial_scale, *extra)
        return graph.in_layout(pool, op.layout)
    even, rest = graph.padding(op)
    if any(rest):
        raise NotOffered("torchvision pads both sides alike")
    offset, mask = (graph.image(t[n], op.layout) if n in t else None for n in ("offset", "mask"))
    weights = graph.weight_of(op, t["weight"]).contiguous(), t.get("bias")
    convolve = partial(ops.deform_conv2d, x, offset, *weights, op.stride, even, op.dilation, mask)
    return graph.in_layout(convolve, op.layout)


FORMS: dict[str, Callable[[Op, Tensors], Call]] = {
    "torchvision": _torchvision,
    "channels first": Form(False, False),
    "channels last": Form(True, False),
    "channels first, fused": Form(False, True),
    "channels last, fused": Form(True, True),
}
