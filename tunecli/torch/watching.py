"""Noticing, at a cost that does not grow with the weights, that they have changed.

A storage is marked copy-on-write. With one owner nothing is ever copied, but any write clears the
mark, even one through `.data`, which version counters miss. A weight that cannot be marked, or a
PyTorch without the mark, is compared in full at each call instead.

The replay of a CUDA graph writes without torch's knowing. So of the weights that are being trained
on a GPU, one is compared in full as well: an optimiser's step changes them all.
"""

import contextlib
import ctypes
import hashlib
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunecli.core.tensors import numpy_dtype
from tunecli.torch.translation import dtype_name

_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_is_marked = getattr(torch._C, "_is_cow_tensor", lambda tensor: False)
# By storage, the watches that rely on its mark. They must look again if another renews it.
_watches: weakref.WeakKeyDictionary[Any, weakref.WeakSet["Watch"]] = weakref.WeakKeyDictionary()


def _address_by_storage(tensor: Any) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()


# Unlike `data_ptr`, both leave the mark. Only a recent PyTorch has the first.
address = getattr(torch.Tensor, "const_data_ptr", _address_by_storage)


def as_array(tensor: Any) -> np.ndarray:
    """The tensor's memory, for reading. Unlike `.numpy()`, this is not taken for a write."""
    dtype = numpy_dtype(dtype_name(tensor))
    tensor = tensor.detach().resolve_neg().cpu()
    span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    memory: Any = (ctypes.c_char * (span * dtype.itemsize)).from_address(address(tensor))
    memory.owner = tensor
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tuple(tensor.shape), dtype, memory, strides=strides)


class Watch:
    """Whether some tensors still hold what they held. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[Any], when_freed: Callable[[], None]) -> None:
        self._stale = False
        self._digests: dict[int, bytes] = {}  # by place, of the marked tensors
        self._copies: dict[int, Any] = {}  # and of the others
        files = _checkpoint_mappings()
        for place, tensor in enumerate(tensors):
            _leave_checkpoint(tensor, files)
            if self._mark(tensor):
                self._digests[place] = _digest(tensor)
            else:
                self._copies[place] = tensor.detach().contiguous().clone()
        self._trained = _copy_of_one_in_training(tensors)
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._references = [weakref.ref(storage, lambda _: when_freed()) for storage in storages]

    def is_untouched(self, tensors: Sequence[Any]) -> bool:
        """As far as the marks can tell, without reading any tensor."""
        return not (self._stale or self._copies) and all(map(_is_marked, tensors))

    def holds(self, tensors: Sequence[Any]) -> bool:
        """`tensors` lie at the addresses of those that were given first."""
        if self._trained and not _same_bits(tensors[self._trained[0]], self._trained[1]):
            return False
        if self.is_untouched(tensors):
            return True
        doubted = [at for at in self._digests if self._stale or not _is_marked(tensors[at])]
        # Reading through a pointer clears the mark too.
        for place in doubted:
            if not self._mark(tensors[place]) or _digest(tensors[place]) != self._digests[place]:
                self._stale = True
                return False
        self._stale = False
        self._trained = self._trained or _copy_of_one_in_training(tensors)
        return all(_same_bits(tensors[place], copy) for place, copy in self._copies.items())

    def _mark(self, tensor: Any) -> bool:
        """False where a write could bypass torch: in memory shared with NumPy or a process."""
        storage = tensor.untyped_storage()
        if storage not in _watches or not _is_marked(tensor):
            for watch in _watches.pop(storage, ()):
                watch._stale = True
            try:
                if not storage.resizable() and _has_other_holders(storage):  # as after .numpy()
                    return False
                torch._lazy_clone(tensor)
            except (RuntimeError, AttributeError):
                return False
        _watches.setdefault(storage, weakref.WeakSet()).add(self)
        return _is_marked(tensor)


def _copy_of_one_in_training(tensors: Sequence[Any]) -> tuple[int, Any] | None:
    """The largest that is on a GPU and has a gradient, with its place."""
    places = [at for at, x in enumerate(tensors) if x.is_cuda and x.is_leaf and x.grad is not None]
    if not places:
        return None
    place = max(places, key=lambda at: tensors[at].numel())
    return place, tensors[place].detach().contiguous().clone()


def _has_other_holders(storage: Any) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) > 2  # one tensor, and the Python object


def _digest(tensor: Any) -> bytes:
    dense = tensor.detach().contiguous().cpu()
    return hashlib.sha256((ctypes.c_char * dense.nbytes).from_address(address(dense))).digest()


def _same_bits(tensor: Any, copy: Any) -> bool:
    dense = tensor.detach().contiguous()
    if dense.is_cuda:
        return torch.equal(*(each.view(-1).view(torch.uint8) for each in (dense, copy)))
    return not _libc.memcmp(address(dense), address(copy), copy.nbytes)


def _checkpoint_mappings() -> list[range]:
    """The addresses at which safetensors files are mapped privately."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, access, *_, path = line.split(maxsplit=5)
            if access == "rw-p" and path.startswith("/") and ".so" not in path:
                with contextlib.suppress(OSError), Path(path).open("rb") as file:
                    if file.read(9)[8:] == b"{":  # after the length of its header
                        found.append(range(*(int(end, 16) for end in span.split("-"))))
    return found


def _leave_checkpoint(tensor: Any, mappings: Sequence[range]) -> None:
    """`from_pretrained` leaves weights in their file's mapping, which cannot be marked. Nothing
    but the tensor refers to that memory, so it may as well lie in PyTorch's own."""
    if any(address(tensor) in mapping for mapping in mappings):
        storage = tensor.untyped_storage()
        with contextlib.suppress(RuntimeError, AttributeError):
            if not _has_other_holders(storage):
                storage._swap_data_ptr_(storage.clone())
