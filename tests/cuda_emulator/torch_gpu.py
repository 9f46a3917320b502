"""Lets torch's CPU tensors pass for CUDA ones on the emulator, whose memory is the host's.

Streams and CUDA graphs are the emulator's. PyTorch's own operators run at once, in no graph.
"""

import contextlib
import ctypes
from unittest import mock

import torch
import tvm_ffi

from tunecli.runtime.cuda import CudaKernel, CudaSlot
from tunecli.runtime.cuda_driver import checked, driver

_DEVICE_TYPE_OFFSET, _CUDA = 8, 2  # from dlpack.h
_capturing = []  # the stream, while a graph is recorded


def _as_cuda(value):
    if not torch.is_tensor(value):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int.from_address(tensor + _DEVICE_TYPE_OFFSET).value = _CUDA
    return tvm_ffi.from_dlpack(capsule)


def install():
    """For the rest of this process."""
    call = CudaKernel._call

    def call_on_stream(kernel, function, arguments, scratch):
        stream, graph_memory = _capturing[0] if _capturing else (0, [])
        graph_memory += filter(torch.is_tensor, (*arguments, scratch))
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), int(stream)):
            call(kernel, function, list(map(_as_cuda, arguments)), _as_cuda(scratch))

    CudaKernel._call, CudaSlot.holds = call_on_stream, lambda slot, tensor: True
    cuda = mock.Mock(current_device=int, is_current_stream_capturing=lambda: bool(_capturing))
    for module in "arrays", "cuda":
        mock.patch(f"tunecli.runtime.{module}.torch_on_gpu", lambda: mock.Mock(cuda=cuda)).start()


@contextlib.contextmanager
def graph():
    """As `torch.cuda.graph`: waiting, allocating or freeing spoils it. Gives what replays it."""
    api, memory, ready = driver(), [], []
    stream = checked(api.cuStreamCreate(1))
    checked(api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    _capturing.append((stream, memory))

    def replay(_kept=memory):
        checked(api.cuGraphLaunch(ready[0], 0))

    try:
        yield replay
    finally:
        _capturing.clear()
        ready.append(checked(api.cuGraphInstantiate(checked(api.cuStreamEndCapture(stream)), 0)))
