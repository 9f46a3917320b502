"""TVM's thread pool and our scratch memory. Each Python thread has its own of both."""

import contextlib
import ctypes
import mmap
import os
import threading
from itertools import zip_longest
from typing import Any

import numpy as np
import tvm_ffi

from tunecli.core.machine import physical_cores

_HUGE_PAGE = 2 << 20
_ONE_CORE_EACH = -2  # TVM's affinity mode in which the caller lists the CPUs
current_cpu = ctypes.PyDLL(None).sched_getcpu

# TVM's idle threads otherwise spin for a tenth of a second after every call.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "5000")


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


class _Pool(threading.local):
    """Workers are pinned to the cores after the caller's, and follow when the caller moves.

    Left alone, Linux often wakes a worker on the caller's core and keeps both there for seconds.
    """

    # The number of threads, the caller's CPU, and the scratch memory's size and tensor. Every
    # call reads them, and one thread-local lookup is quicker than four.
    state: tuple[int, int, int, Any] = 0, 0, -1, None
    forked = False

    def prepare(self, threads: int, scratch_bytes: int) -> Any:
        """Get set for a kernel, and give its scratch memory."""
        place, (size, scratch) = (threads, current_cpu()), self.state[2:]
        if place != self.state[:2]:
            self._place(*place)
        if scratch_bytes > size:
            size, scratch = scratch_bytes, allocate(scratch_bytes)
        self.state = *place, size, scratch
        return scratch

    def _place(self, threads: int, own: int) -> None:
        cores = sorted(physical_cores(), key=lambda cpus: (own not in cpus, cpus[0] < own))
        # TVM gives the caller all of these, so its affinity stays as it was.
        cpus = [cpu for rank in zip_longest(*cores) for cpu in rank if cpu is not None]
        configure = tvm_ffi.get_global_func("runtime.config_threadpool")
        configure(_ONE_CORE_EACH, threads, [str(cpu) for cpu in cpus[: 1 if self.forked else None]])

    def after_fork(self) -> None:
        """The workers stay behind in the parent, so the child works alone and pins nothing."""
        if self.state[0]:
            self.forked, self.state = True, _Pool.state
            os.environ["TVM_BIND_THREADS"] = "0"


pool = _Pool()
os.register_at_fork(after_in_child=pool.after_fork)
