"""Memory for packed constants and for scratch."""

import contextlib
import mmap
from typing import Any

import numpy as np
import tvm_ffi

_HUGE_PAGE = 2 << 20


def allocate(size: int) -> Any:
    """Aligned bytes as a TVM tensor, on huge pages if there are many.

    Huge pages spare TLB misses, and map evenly onto the sets of a physically indexed L2.
    """
    huge = size >= _HUGE_PAGE // 8
    length = -(-size // _HUGE_PAGE) * _HUGE_PAGE + _HUGE_PAGE if huge else max(size, 1)
    try:
        pages = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    data = np.frombuffer(pages, np.uint8)
    if huge:
        with contextlib.suppress(OSError):  # the kernel may have been built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
        data = data[-data.ctypes.data % _HUGE_PAGE :]
    return tvm_ffi.from_dlpack(data[: max(size, 1)])
