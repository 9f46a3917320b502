"""A convolution, with what was fused into it, as one call of a kernel."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tunecli.ops.workload import Workload
from tunecli.runtime.kernel import Kernel
from tunecli.runtime.memory import allocate
from tunecli.spec.workloads import MAX_NAME, workload_from
from tunecli.spec.writing import one_line
from tunecli.torch.watching import Values, holders

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_KEPT_BUFFERS = 8  # of each size


def obstacle(conv: Any, x: Any) -> str | None:
    """Why no kernel can stand in for this call of a convolution."""
    if conv.padding_mode != "zeros":
        return f"padding_mode is {conv.padding_mode!r}"
    if "weight" not in conv._parameters:
        return "its weight is computed anew in each call"
    if not x.is_cpu or x.dtype not in _DTYPES:
        return f"its input is {x.dtype} on {x.device}"
    if x.ndim != conv.weight.ndim or not x.numel():
        return "its input has no batch axis, or is empty"
    return None


class Buffers(threading.local):
    """Memory for outputs, used again once no tensor refers to it.

    malloc gives large blocks back to the system, and faulting them in costs as much as a kernel.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[Any]] = defaultdict(list)

    def storage(self, size: int) -> Any:
        kept = self._by_size[size]
        for storage in kept:
            if not holders(storage) and not storage.is_shared():
                return storage
        if len(kept) == _KEPT_BUFFERS:  # the caller is collecting results
            return torch.UntypedStorage(size)
        kept.append(torch.from_dlpack(allocate(size)).untyped_storage())
        return kept[-1]


class Layer:
    """Gives its result with the channels last in memory, which is how the next kernel takes it."""

    def __init__(
        self,
        name: str,
        conv: Any,
        shape: tuple[int, ...],
        norm: Any,
        residual: bool,
        activation: tuple[dict[str, Any], Callable[[Any], Any]] | None,
    ) -> None:
        self.conv, self.norm = conv, norm
        keys, self._activate = activation or ({}, lambda y: y)
        keys = keys | {"bias": conv.bias is not None or norm is not None, "residual": residual}
        self.workload = _workload(name, conv, shape, keys)
        self.kernel: Kernel | None = None
        self._last = 0, *range(2, len(shape)), 1
        self._first = 0, len(shape) - 1, *range(1, len(shape) - 1)
        self._bound: tuple[Values, Any] | None = None

    def use(self, kernel: Kernel, buffers: Buffers) -> None:
        self.kernel, self._buffers = kernel, buffers
        (self._output,) = kernel.signature.outputs
        self._size = self._output.nbytes
        self._bind()

    def _bind(self) -> tuple[Values, Any]:
        conv, norm = self.conv, self.norm
        sources = [conv.weight, conv.bias]
        sources += [norm.weight, norm.bias, norm.running_mean, norm.running_var] if norm else []
        with torch.no_grad():
            assert self.kernel
            bound = self.kernel.bind(**folded(conv, norm))
            self._bound = Values(tensor for tensor in sources if tensor is not None), bound
        return self._bound

    def run(self, x: Any, *residual: Any) -> Any:
        if self._bound is None:
            y = self.norm(self.conv(x)) if self.norm else self.conv(x)
            y = self._activate(y + residual[0] if residual else y)
            return y.permute(self._last).contiguous().permute(self._first)
        values, bound = self._bound
        if not values.hold():
            _, bound = self._bind()
        inputs = [tensor.permute(self._last).contiguous() for tensor in (x, *residual)]
        storage = self._buffers.storage(self._size)
        out = x.new_empty(0).set_(storage, 0, self._output.shape)
        return bound(*inputs, out=out).permute(self._first)


def folded(conv: Any, norm: Any) -> dict[str, Any]:
    """The weight and bias of one convolution that does the work of both layers."""
    weight, bias = conv.weight, conv.bias
    if norm:
        scale = (norm.running_var.double() + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        bias = ((0 if bias is None else bias.double()) - norm.running_mean.double()) * scale
        bias = (bias if norm.bias is None else bias + norm.bias).to(weight.dtype)
        grouped = weight.reshape(conv.groups, -1, weight.shape[1], weight[0, 0].numel())
        by_output = (conv.groups, 1, -1, 1) if conv.transposed else (conv.groups, -1, 1, 1)
        weight = (grouped * scale.view(by_output)).to(weight.dtype).reshape(weight.shape)
    # Copies, since handing a tensor to a kernel counts as a write to it.
    named = {"weight": weight, "bias": bias}
    return {name: tensor.detach().clone() for name, tensor in named.items() if tensor is not None}


def _workload(name: str, conv: Any, shape: tuple[int, ...], keys: dict[str, Any]) -> Workload:
    batch, channels, *size = shape
    letters = "DHW"[-len(size) :]
    transposed = {"output_padding": conv.output_padding} if conv.transposed else {}
    return workload_from(
        {
            "name": one_line(name)[-MAX_NAME:],
            "op": f"conv{len(size)}d" + "_transpose" * conv.transposed,
            "layout": f"N{letters}C",
            "input": [batch, *size, channels],
            "weight_layout": ("IO" if conv.transposed else "OI") + letters,
            "dtype": str(conv.weight.dtype).removeprefix("torch."),
            "kernel": conv.kernel_size,
            **{k: getattr(conv, k) for k in "out_channels stride padding dilation groups".split()},
            "cache": "cold",  # in a network, weights come from memory
            **transposed,
            **keys,
        }
    )
