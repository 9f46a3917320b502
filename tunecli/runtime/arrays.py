"""Passing NumPy arrays and torch tensors to a kernel, without a copy where their memory allows."""

import ctypes
import sys
from collections.abc import Sequence
from inspect import unwrap
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm_ffi

from tunecli.core.tensors import Tensor, numpy_dtype

_may_share_memory = unwrap(np.may_share_memory)  # without the dispatch to other libraries


class Slot:
    """One tensor argument of a kernel that runs on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.nbytes = tensor, tensor.shape, tensor.nbytes
        self._dtype = numpy_dtype(tensor.dtype)
        self._plain = tensor.dtype != "bfloat16"
        self._torch_dtype = None  # known from the first torch tensor on
        # A compiled function checks shapes, types and devices. It cannot know a GPU's other needs.
        self.self_checking = type(self) is Slot and self._plain

    def takes(self, value: Any) -> bool:
        """Whether a kernel can use `value` as it is."""
        if type(value) is np.ndarray:
            fits = value.shape == self.shape and value.dtype == self._dtype
            return fits and self._plain and value.flags.carray
        return (
            self._torch_dtype is not None
            and getattr(value, "dtype", None) is self._torch_dtype
            and value.shape == self.shape
            and self.holds(value)
            and value.is_contiguous()
            and not (value.requires_grad or value.is_neg())
        )

    def holds(self, tensor: Any) -> bool:
        """Whether a torch tensor is on the kernel's device."""
        return tensor.is_cpu

    def check(self, value: Any) -> None:
        """Refuse a wrong kind of array, shape or type, by name."""
        name = self.tensor.name
        if not isinstance(value, np.ndarray) and not is_torch(value):
            kind = type(value).__name__
            raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {kind}")
        if (dtype := str(value.dtype).removeprefix("torch.")) != self.tensor.dtype:
            raise TypeError(f"{name} has dtype {dtype}, but the kernel takes {self.tensor.dtype}")
        if (shape := tuple(value.shape)) != self.shape:
            raise ValueError(f"{name} has shape {shape}, but the kernel takes {self.shape}")
        if is_torch(value):
            if not self.holds(value):
                raise ValueError(f"{name} is on {value.device}, where this kernel does not run")
            self._torch_dtype = value.dtype

    def dense(self, value: Any, copy: bool = False) -> Any:
        """A checked value in row-major order: itself if it is so already."""
        if is_torch(value):
            dense = value.detach().resolve_neg().contiguous()
            return dense.clone() if copy else dense
        return np.array(value, order="C", copy=True if copy else None)

    def argument(self, dense: Any) -> Any:
        """What to hand the kernel for a dense value. It shares the value's memory."""
        if is_torch(dense) or self.takes(dense):
            return dense
        # DLPack refuses read-only arrays and NumPy's bfloat16, so describe the memory afresh.
        interface = dense.__array_interface__ | {"data": (dense.ctypes.data, False)}
        if not self._plain:
            interface |= {"typestr": "<u2", "descr": [("", "<u2")]}
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, of=dense)).__dlpack__()
        if not self._plain:
            _relabel_as_bfloat16(capsule)
        return tvm_ffi.from_dlpack(capsule)

    def empty(self, like: Any) -> Any:
        if is_torch(like):
            return like.new_empty(
                self.shape, dtype=getattr(sys.modules["torch"], self.tensor.dtype)
            )
        # A store across two cache lines costs double.
        spare: Any = np.empty(self.nbytes + 64, np.uint8)
        start = ctypes.addressof(ctypes.c_char.from_buffer(spare))  # `.ctypes` is thrice as slow
        return np.ndarray(self.shape, self._dtype, spare, -start % 64)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_on_gpu() -> Any:
    """The module `torch`, if this program has used a GPU through it. Otherwise None."""
    cuda = getattr(torch := sys.modules.get("torch"), "cuda", None)
    return torch if cuda and cuda.is_initialized() else None


def is_capturing() -> bool:
    """Whether torch's current stream is recording a CUDA graph."""
    return (torch := torch_on_gpu()) is not None and torch.cuda.is_current_stream_capturing()


def address(dense: Any) -> int:
    return dense.ctypes.data if isinstance(dense, np.ndarray) else dense.data_ptr()


def overlap(a: Any, b: Any) -> bool:
    """Whether two dense values share memory."""
    if type(a) is np.ndarray and type(b) is np.ndarray:
        return _may_share_memory(a, b)
    return -a.nbytes < address(a) - address(b) < b.nbytes


def dense_and_apart(inputs: Sequence[Any], out: Any) -> bool:
    """Whether all are dense arrays of one library, and `out` overlaps no input.

    This is most of the cost of a small kernel's call, so it calls no other Python function.
    """
    kind = type(out)
    if kind is np.ndarray:
        for x in inputs:
            if type(x) is not kind or not x.flags.carray or _may_share_memory(x, out):
                return False
        return out.flags.carray
    if kind.__module__ != "torch" or not out.is_cpu:
        return False
    start, size = out.data_ptr(), out.nbytes
    for x in inputs:
        if type(x) is not kind or not (x.is_cpu and x.is_contiguous()) or x.is_neg():
            return False
        if -x.nbytes < x.data_ptr() - start < size:
            return False
    return out.is_contiguous() and not out.is_neg()


def claim(out: Any) -> None:
    """Tell autograd that these tensors are about to be overwritten, as torch's own `out=` does.

    A backward pass that saved one of them then raises, where it would give a wrong gradient.
    """
    if (torch := sys.modules.get("torch")) is None:
        return
    for tensor in out if isinstance(out, (tuple, list)) else (out,):
        if isinstance(tensor, torch.Tensor):
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    "out requires a gradient, and a kernel records none: "
                    "give another tensor, or call it under torch.no_grad()"
                )
            torch.autograd.graph.increment_version(tensor)


def assign(out: Any, result: Any) -> None:
    if is_torch(out):
        out.copy_(result)
    else:
        out[...] = result


def _relabel_as_bfloat16(capsule: Any) -> None:
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    type_code_offset, bfloat = 20, 4  # from dlpack.h
    ctypes.c_uint8.from_address(tensor + type_code_offset).value = bfloat
