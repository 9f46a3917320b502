"""PyTorch: on oneDNN for the CPU, and on cuDNN for the GPU."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from tunecli.core.errors import InputError
from tunecli.core.machine import Cpu, Target
from tunecli.ops.base import Arrays, Op
from tunecli.peers import (  # noqa: F401  (they register)
    TF32,
    Peer,
    torch_norms,
    torch_sampling,
    torch_tensor,
)
from tunecli.peers.base import NARROW, NotOffered, Run, Way
from tunecli.peers.torch_cudnn import FORMS
from tunecli.peers.torch_graph import Call, Tensors, eager, packed

VERSION = str(torch.__version__)


def set_up(peer: Peer, target: Target) -> None:
    torch.set_grad_enabled(False)
    if isinstance(target, Cpu):
        torch.set_num_threads(target.threads)
        return
    if not torch.cuda.is_available():
        raise InputError(f"torch {VERSION} cannot use the GPU: install its CUDA build")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = peer == TF32


def sweep(size: int, target: Cpu) -> Callable[[], Any]:
    return partial(torch.zeros(size // 4).add_, 1)


def capture(calls: Callable[[], Any]) -> Callable[[], Any]:
    """As a CUDA graph, with memory from torch's allocator. Gives what replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capturing_stream()):
        calls()  # a library may set up for each stream, which it cannot do while capturing
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            calls()
        finally:
            graph.capture_end()
    return graph.replay


_capturing_stream = cache(torch.cuda.Stream)


def _tensor(array: np.ndarray, target: Target) -> Any:
    if array.dtype.name == "bfloat16":
        return _tensor(array.view("int16"), target).view(torch.bfloat16)
    return torch.from_numpy(array).to("cpu" if isinstance(target, Cpu) else "cuda")


def _in_memory_order(tensor: Any) -> np.ndarray:
    tensor = tensor.int_repr() if tensor.is_quantized else tensor
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    dense = tensor.permute(axes).cpu()
    return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()


def _through_float32(build: Callable[[Op, Tensors], Call], op: Op, tensors: Tensors) -> Call:
    """For 16-bit types, which a CPU may lack instructions for."""
    if not any(tensor.dtype in NARROW for tensor in op.inputs()) or len(op.outputs()) > 1:
        raise NotOffered
    wide = {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
    call, dtype = build(op, wide), getattr(torch, op.outputs()[0].dtype)
    variables = [(wide[t.name], tensors[t.name]) for t in op.inputs() if not t.constant]

    def widen_and_call() -> Any:
        for copy, tensor in variables:
            copy.copy_(tensor)
        return call().to(dtype)

    return widen_and_call


def _run(build: Callable[[Op, Tensors], Call], op: Op, arrays: Arrays, target: Target) -> Run:
    call = build(op, {name: _tensor(array, target) for name, array in arrays.items()})

    def outputs() -> list[np.ndarray]:
        results = call()
        return list(map(_in_memory_order, results if isinstance(results, tuple) else [results]))

    return Run(call, outputs)


def _on_cpu(op: Op, tensors: Tensors) -> Call:
    if not all(tensor.is_cpu for tensor in tensors.values()):
        raise NotOffered
    return packed(op, tensors)


WAYS: dict[str, Way] = {
    "eager": partial(_run, eager),
    "packed": partial(_run, _on_cpu),
    "eager in float32": partial(_run, partial(_through_float32, eager)),
    "packed in float32": partial(_run, partial(_through_float32, _on_cpu)),
    **{name: partial(_run, form) for name, form in FORMS.items()},
}
