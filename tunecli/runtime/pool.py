"""The process's one pool of threads: its memory, and starting its workers.

The code that runs on this memory is native. `targets/x86_pool.py` generates it, and every exported
library carries a copy.
"""

import ctypes
import os
import signal
import threading
import zlib
from ctypes import c_int64
from typing import Any

from tunecli.core.machine import physical_cores, usable_cpus

MOST_THREADS = 256
MOST_CPUS = 1024  # as in the C library's cpu_set_t
OPENMP_FUNCTIONS = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
CpuSet = ctypes.c_uint8 * (MOST_CPUS // 8)


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class Desk(ctypes.Structure):
    """Where the caller leaves a task for one worker. It fills two cache lines."""

    _fields_ = (
        *_words("state function closure tasks float_mode error asleep arrival"),
        *_words("number thread seat"),  # the task's number, the worker's pthread, where it runs
        ("_rest_of_second_line", c_int64 * 5),
    )


class State(ctypes.Structure):
    _fields_ = (
        ("desks", Desk * MOST_THREADS),  # of our workers; the first is the caller's, and empty
        ("team_desks", Desk * MOST_THREADS),  # of torch's OpenMP threads
        ("seats", CpuSet * MOST_THREADS),  # the CPUs, shared out so that no two threads meet
        ("seat_of_cpu", c_int64 * MOST_CPUS),
        *_words("busy distrust_until_ns"),  # `busy` is 0, or the address of the desks in use
        ("_rest_of_lines", c_int64 * 14),  # each call writes the above, and only reads the below
        *_words("size callers_seat call_key"),
        *_words("launch work"),  # the addresses of two of the pool's functions
        *_words("tvm_launch"),  # and of other libraries'
        *_words(" ".join(OPENMP_FUNCTIONS)),
    )


# The native code is named for the memory that it expects, so another version's is never taken.
_LAYOUT = [(name, getattr(s, name).offset) for s in (Desk, State) for name, *_ in s._fields_]
ENTRY = f"tunecli_pool_{zlib.crc32(repr(_LAYOUT).encode()):08x}"

_libc = ctypes.CDLL(None)


class Pool:
    """Workers start when a kernel first wants them, and stay until the process ends."""

    def __init__(self) -> None:
        self.call: Any = None  # call(function, threads, on_torchs_team, *arguments)
        self.state: Any = None
        self.prepared_for = 0  # the most threads that a kernel has asked for
        self._lock = threading.Lock()

    def install(self, module: Any, tvm_runtime: ctypes.CDLL) -> None:
        """Take the pool's code from a module. Kernels that are loaded afterwards launch on it."""
        with self._lock:
            if self.call:
                return
            # Workers run the module's code until the process is gone, so it is never freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
            self.state = state = State.from_address(module[ENTRY]())
            state.size, state.tvm_launch = 1, address_of(tvm_runtime.TVMBackendParallelLaunch)
            _libc.pthread_key_create(ctypes.byref(state, State.call_key.offset), None)
            tvm_runtime.TVMFFIEnvModRegisterContextSymbol(
                b"__TVMBackendParallelLaunch", ctypes.c_void_p(state.launch)
            )
            self.call = module[f"{ENTRY}_call"]

    def prepare(self, threads: int) -> None:
        """Have that many threads, the caller included, as far as the process may use them."""
        with self._lock:
            size = min(threads, usable_cpus(), MOST_THREADS)
            if size > self.state.size:
                while self.state.size < size and self._start_worker():
                    self.state.size += 1
                self._seat_workers()
            self.prepared_for = max(threads, self.prepared_for)

    def _start_worker(self) -> bool:
        """False if the system allows no more threads. Those that there are do the work then."""
        desk = self.state.desks[self.state.size]
        desk.number = self.state.size
        thread, work = ctypes.byref(desk, Desk.thread.offset), ctypes.c_void_p(self.state.work)
        # A new thread inherits the mask, and signals are for the program's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            return _libc.pthread_create(thread, None, work, ctypes.byref(desk)) == 0
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _seat_workers(self) -> None:
        """Left alone, Linux often wakes a worker on the caller's core and keeps both there."""
        state = self.state
        for seat, cpus in enumerate(seats(physical_cores(), state.size)):
            cpus = [cpu for cpu in cpus if cpu < MOST_CPUS]
            bits = sum(1 << cpu for cpu in cpus).to_bytes(ctypes.sizeof(CpuSet), "little")
            state.seats[seat] = CpuSet.from_buffer_copy(bits)
            for cpu in cpus:
                state.seat_of_cpu[cpu] = seat
            if seat:
                state.desks[seat].seat = seat
                thread = ctypes.c_void_p(state.desks[seat].thread)
                _libc.pthread_setname_np(thread, b"tunecli")
                _libc.pthread_setaffinity_np(thread, ctypes.sizeof(CpuSet), state.seats[seat])
        state.callers_seat = 0

    def after_fork(self) -> None:
        """The workers stay behind in the parent. The child starts its own when it needs them."""
        self._lock, self.prepared_for = threading.Lock(), 0
        if state := self.state:
            ctypes.memset(state.desks, 0, state.size * ctypes.sizeof(Desk))
            state.size, state.busy = 1, 0


def seats(cores: list[list[int]], count: int) -> list[list[int]]:
    """The CPUs in `count` sets. A core is divided only where there are too few cores."""
    if count <= len(cores):
        return [[cpu for core in cores[seat::count] for cpu in core] for seat in range(count)]
    cpus = sorted(cpu for core in cores for cpu in core)
    return [cpus[seat % len(cpus) :: count] for seat in range(count)]


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


pool = Pool()
os.register_at_fork(after_in_child=pool.after_fork)
