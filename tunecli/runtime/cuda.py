"""Running kernels on an NVIDIA GPU, through TVM's CUDA runtime and without its compiler."""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import tvm_ffi

from tunecli.core.errors import InputError
from tunecli.core.tensors import Signature, Tensor, numpy_dtype
from tunecli.runtime.arrays import Slot, is_capturing, is_torch, torch_on_gpu
from tunecli.runtime.cuda_driver import (
    NoGpu,
    checked,
    device_facts,
    driver,
    has_several_gpus,
    load_runtime,
    selected,
    tvm_function,
)
from tunecli.runtime.kernel import BoundKernel, Kernel
from tunecli.runtime.modules import open_module

_ALIGNMENT = 16  # kernels load this many bytes at a time

_dropped: list[tuple[int, Any]] = []  # tensors that are still to be freed, each with its GPU


def _free_dropped() -> None:
    """Not during a capture, which that would spoil. The garbage collector may run at any time."""
    with contextlib.suppress(IndexError):  # another thread took the last
        while _dropped and not is_capturing():
            device, tensor = _dropped.pop()
            with selected(device):
                del tensor


class DeviceArray:
    """A dense array on the GPU, for callers without torch. It is used on the default stream."""

    def __init__(self, shape: Sequence[int], dtype: str, device: int = 0) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.nbytes = Tensor("", self.shape, dtype).nbytes
        _free_dropped()
        try:
            self._tensor = self._allocated()
        except MemoryError:
            if not (torch := torch_on_gpu()):
                raise
            torch.cuda.empty_cache()  # torch keeps all that it has ever needed
            self._tensor = self._allocated()
        self._address = self._tensor.data_ptr()

    def _allocated(self) -> Any:
        item, place = tvm_ffi.dtype(self.dtype), tvm_ffi.device("cuda", self.device)
        try:
            return self._tvm("AllocWithScope", self.shape, item, place, None)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise MemoryError(f"cannot allocate {self.nbytes:,} bytes on the GPU") from None

    def __del__(self) -> None:
        if "_tensor" in vars(self) and not sys.is_finalizing():
            _dropped.append((self.device, vars(self).pop("_tensor")))
            _free_dropped()

    def _tvm(self, function: str, *args: Any) -> Any:
        with selected(self.device):
            return tvm_function(f"runtime.TVMTensor{function}")(*args)

    @classmethod
    def of(cls, array: np.ndarray, device: int = 0) -> Self:
        return cls(array.shape, array.dtype.name, device).filled_from(array)

    def filled_from(self, array: np.ndarray) -> Self:
        dense = np.ascontiguousarray(array)
        self._tvm("CopyFromBytes", self, ctypes.c_void_p(dense.ctypes.data), self.nbytes)
        return self

    def numpy(self) -> np.ndarray:
        return self._copy_into(np.empty(self.shape, numpy_dtype(self.dtype)))

    def mirrored(self) -> np.ndarray:
        """As `numpy`, and several times as fast, but always into the same page-locked array."""
        return self._copy_into(self._mirror)

    @cached_property
    def _mirror(self) -> np.ndarray:
        pages = np.frombuffer(mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE), numpy_dtype(self.dtype))
        (failed,) = driver().cuMemHostRegister(pages.ctypes.data, self.nbytes, 0)
        if not failed:
            weakref.finalize(self, driver().cuMemHostUnregister, pages.ctypes.data)
        return pages.reshape(self.shape)

    def _copy_into(self, array: np.ndarray) -> np.ndarray:
        self._tvm("CopyToBytes", self, ctypes.c_void_p(array.ctypes.data), self.nbytes)
        return array

    def data_ptr(self) -> int:
        return self._address

    def __tvm_ffi_object__(self) -> Any:
        return self._tensor


class CudaSlot(Slot):
    device: ClassVar[int]

    def takes(self, value: Any) -> bool:
        if type(value) is DeviceArray:
            return value.shape == self.shape and value.dtype == self.tensor.dtype
        dense = type(value) is not np.ndarray and super().takes(value)
        return dense and not value.data_ptr() % _ALIGNMENT

    def holds(self, tensor: Any) -> bool:
        return tensor.is_cuda and tensor.get_device() == self.device

    def check(self, value: Any) -> None:
        if isinstance(value, DeviceArray):  # checked as an array of its shape and type
            value = np.broadcast_to(np.zeros((), numpy_dtype(value.dtype)), value.shape)
        super().check(value)

    def dense(self, value: Any, copy: bool = False) -> Any:
        if is_torch(value):
            dense = super().dense(value, copy)
            return dense.clone() if dense.data_ptr() % _ALIGNMENT else dense
        if isinstance(value, DeviceArray) and not copy:
            return value
        return DeviceArray.of(
            value if isinstance(value, np.ndarray) else value.numpy(), self.device
        )

    def argument(self, dense: Any) -> Any:
        return dense

    def empty(self, like: Any) -> Any:
        if is_torch(like):
            return super().empty(like)
        return DeviceArray(self.shape, self.tensor.dtype, self.device)


class CudaKernel(Kernel):
    """With torch tensors it runs on torch's current stream, and does not wait for the result."""

    def __init__(self, module: Any, signature: Signature, device: int = 0) -> None:
        super().__init__(module, signature, 1)
        self.device = device
        self.slot = type("CudaSlot", (CudaSlot,), {"device": device})
        self._scratch: DeviceArray | None = None
        self._turn = threading.Lock()  # at that scratch
        self._nothing = DeviceArray([1], "uint8", device)

    def bind(self, **tensors: Any) -> BoundKernel:
        with selected(self.device):
            bound = _BoundToGpu(self, tensors)
            if self.signature.constants:  # they may be used on any stream from now on
                checked(driver().cuCtxSynchronize())
        return bound

    def allocate(self, size: int) -> DeviceArray:
        return DeviceArray([size], "uint8", self.device) if size else self._nothing

    def launch(self, function: Any, arguments: Sequence[Any]) -> None:
        if has_several_gpus():
            with selected(self.device):
                self._launch(function, arguments)
        else:  # entering the block would add a microsecond to every call
            self._launch(function, arguments)

    def _launch(self, function: Any, arguments: Sequence[Any]) -> None:
        if not self._scratch_bytes:
            self._call(function, arguments, self._nothing)
        elif (like := next(filter(is_torch, arguments), None)) is not None:
            # torch's allocator knows the stream, so calls on two streams never share scratch.
            scratch = like.new_empty(self._scratch_bytes, dtype=sys.modules["torch"].uint8)
            self._call(function, arguments, scratch)
        else:
            with self._turn:  # another thread's launches must not come between those of one call
                self._scratch = self._scratch or self.allocate(self._scratch_bytes)
                self._call(function, arguments, self._scratch)

    def _call(self, function: Any, arguments: Sequence[Any], scratch: Any) -> None:
        if self._managed:
            function(*arguments, scratch, 1)
        else:  # a scheduled kernel takes scratch only if it needs some
            function(*arguments, *([scratch] if self._scratch_bytes else []))


class _BoundToGpu(BoundKernel):
    """NumPy arrays are copied to the GPU, and their results back."""

    def __init__(self, kernel: Kernel, tensors: dict[str, Any]) -> None:
        super().__init__(kernel, tensors)
        self._copying = threading.Lock()

    @cached_property
    def _copies(self) -> tuple[list[Any], list[Any]]:
        """Of the inputs and outputs. Allocating them would take longer than a small model."""
        return [s.empty(None) for s in self._slots], [s.empty(None) for s in self._outputs]

    def _through_copies(self, args: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        for slot, array in zip(self._slots, args, strict=True):
            slot.check(array)
        with self._copying:
            inputs, outputs = self._copies
            self._launch([*map(DeviceArray.filled_from, inputs, args), *outputs])
            return [output.numpy() for output in outputs]

    def _convert_and_call(self, args: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        single = len(self._outputs) == 1
        outs = [] if out is None else [out] if single else list(out)
        first = next(iter([*outs, *args, *named.values(), *self._held.values()]), None)
        if not isinstance(first, np.ndarray):
            return super()._convert_and_call(args, named, out)
        if outs and len(outs) != len(self._outputs):
            raise TypeError(f"out must hold {len(self._outputs)} arrays")
        for slot, wanted in zip(self._outputs, outs, strict=False):
            slot.check(wanted)
        plain = len(args) == len(self._slots) and not named and not self._held
        if plain and all(isinstance(x, np.ndarray) for x in args):
            results = self._through_copies(args)
        else:
            found = super()._convert_and_call(args, named, None)
            found = [found] if single else found
            results = [r.cpu().numpy() if is_torch(r) else r.numpy() for r in found]
        for wanted, result in zip(outs, results, strict=False):
            wanted[...] = result
        return (outs or results)[0] if single else tuple(outs or results)


# A module is never unloaded, since that would select its GPU at whatever moment it is collected.
_open_for_good = cache(open_module)


def open_kernel(name: str, path: Path, arch: str, signature: Signature) -> CudaKernel:
    """An exported kernel, for torch's current device or else the first."""
    device = torch.cuda.current_device() if (torch := torch_on_gpu()) else 0
    try:
        found = device_facts(device)
    except NoGpu as error:
        raise InputError(f"kernel {name!r} runs on an NVIDIA GPU, and {error}") from None
    if found["arch"] != arch:
        raise InputError(
            f"kernel {name!r} was built for {arch}, and the {found['name']} is {found['arch']}: "
            f"tune it here, or export with --target cuda:{found['arch']}"
        )
    load_runtime()
    return CudaKernel(_open_for_good(path), signature, device)
