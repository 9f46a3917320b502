"""What a peer's module gives.

WAYS                  by name, each way in which the library might be fastest
MODEL_WAYS            if it runs ONNX files, each way to open one as a call that gives its outputs
VERSION               of the library
set_up(peer, target)  once in its process
sweep(size, target)   a call that streams `size` bytes through the library's own threads
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.core.machine import Target
from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops.base import Arrays, Op

NARROW = ("float16", "bfloat16")


class NotOffered(Exception):
    """The library lacks this operator, or this way does not apply to it."""


@dataclass(frozen=True)
class Run:
    call: Callable[[], Any]  # all that is timed
    outputs: Callable[[], Sequence[np.ndarray]]  # calls once, and gives the results


Way = Callable[[Op, Arrays, Target], Run]


def aligned(tensor: Tensor, values: np.ndarray | None = None) -> np.ndarray:
    """An array that starts on a cache line, as each library's own allocator would give."""
    spare = np.zeros(tensor.nbytes + 64, np.uint8)
    array = np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), spare, -spare.ctypes.data % 64)
    if values is not None:
        array[...] = values.reshape(tensor.shape)
    return array


def to_channels_first(layout: str) -> list[int]:
    """The permutation of axes from `layout` to the order in which all peers name them."""
    return [layout.index(letter) for letter in "NCDHW" if letter in layout]


def from_channels_first(layout: str) -> list[int]:
    return np.argsort(to_channels_first(layout)).tolist()
