"""Running native code with the right threads and with scratch memory, for any caller."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tunecli.runtime.memory import allocate
from tunecli.runtime.pool import OPENMP_FUNCTIONS, address_of, pool

_CALLS_TO_SETTLE = 16
_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags in /proc

# Scratch that no call is using, with its size. What a burst of callers needed beyond this is freed.
_spare_scratch: deque[tuple[int, Any]] = deque(maxlen=2 * (os.cpu_count() or 1))


def run(
    function: Any,
    arguments: Sequence[Any],
    threads: int,
    scratch_bytes: int | None = None,
    for_torch: bool = False,
    brief: bool = False,
) -> None:
    """Call a compiled function, so that all its parallel loops run on up to `threads` threads.

    It may be one kernel or a whole model. With `scratch_bytes`, it gets two more arguments, as a
    managed `Signature` has them: that much scratch, and the number of threads.

    `for_torch` says that the caller works with torch's tensors. The call then keeps to
    `torch.get_num_threads()`, and runs on torch's own threads, which would otherwise spin on the
    cores that it needs. Joining them takes some 3 µs, which a `brief` call would not win back.
    """
    on_team = False
    if for_torch:
        threads = min(threads, sys.modules["torch"].get_num_threads())
        on_team = threads > 1 and not brief and _caller.has_team()
    if threads > pool.prepared_for:
        pool.prepare(threads)
    if scratch_bytes is None:
        pool.call(function, threads, on_team, *arguments)
        return
    try:
        scratch = _spare_scratch.pop()
    except IndexError:
        scratch = -1, None
    if scratch[0] < scratch_bytes:
        scratch = scratch_bytes, allocate(scratch_bytes)
    try:
        pool.call(function, threads, on_team, *arguments, scratch[1], threads)
    finally:
        _spare_scratch.append(scratch)


class _Caller(threading.local):
    """OpenMP starts a team for each thread that asks, which a passing thread should not pay for."""

    def __init__(self) -> None:
        is_main = threading.get_ident() == threading.main_thread().ident
        self._calls_left = 0 if is_main else _CALLS_TO_SETTLE

    def has_team(self) -> bool:
        if self._calls_left:
            self._calls_left -= 1
            return False
        return _find_openmp()


@cache
def _find_openmp() -> bool:
    """Tell the pool of torch's OpenMP. False if it has none, or its threads were lost in a fork."""
    torch = sys.modules["torch"]
    library = ctypes.CDLL(torch._C.__file__)  # finds the runtime that torch itself uses
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        for name in OPENMP_FUNCTIONS:
            setattr(pool.state, name, address_of(getattr(library, name)))
    except (OSError, AttributeError):
        return False
    return torch.backends.openmp.is_available() and not flags & _FORKED_WITHOUT_EXEC


_caller = _Caller()
os.register_at_fork(after_in_child=_find_openmp.cache_clear)
