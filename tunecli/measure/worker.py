"""A child process that runs functions for its parent, who holds the deadline."""

import contextlib
import ctypes
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from tunecli.core.errors import InputError
from tunecli.core.machine import BINDING_VARIABLES, unpinned
from tunecli.core.records import Outcome, Status

T = TypeVar("T")
Call = tuple[Any, ...]  # a function, then its arguments

SETUP_TIMEOUT_S = 600.0  # for work that no candidate is to blame for
_FIRST_START_S = 60.0
_LEAST_START_S = 10.0
_WAKE_S = 0.25  # between signals that wake a stopped process


class WorkerLost(Exception):
    """The process died, or ran out of time or memory. The next call starts another if need be."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return self.message

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.status, message=self.message)


class WorkerBug(Exception):
    """An exception that nothing in the worker expected, with its traceback."""


class Worker:
    """Starts at once, is replaced when it is lost, and dies with the thread that started it."""

    def __init__(
        self,
        blocked: Sequence[str] = (),
        env: dict[str, str] | None = None,
        set_up: Sequence[Call] = (),
        start_timeout_s: float | None = None,
    ) -> None:
        """`blocked` modules cannot be imported in the child; `env` is added to its environment.

        Each new process makes the calls in `set_up` first. One that hangs in them for
        `start_timeout_s` is replaced, and its successor gets as long as it needs.
        """
        self._blocked, self._env, self._set_up = blocked, env or {}, set_up
        self._start_timeout_s = max(start_timeout_s or _FIRST_START_S, _LEAST_START_S)
        self._retired = False
        self._start()

    def _start(self) -> None:
        self._greetings: list[Any] | None = None  # what the set-up calls gave
        self.holding: object = None  # for the owner, to note what it has put into this process
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [str(theirs.fileno()), str(os.getpid()), *self._blocked]
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # noqa: PTH100
        inherited = {name: os.environ[name] for name in os.environ.keys() - set(BINDING_VARIABLES)}
        with theirs, unpinned():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=inherited | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": paths} | self._env,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._connection = Connection(ours.detach())

    def call(
        self,
        function: Callable[..., T],
        *args: Any,
        timeout_s: float | None = None,
        wake: bool = True,
    ) -> T:
        """`function(*args)` in the child. The function must be importable by name.

        A child that a signal stops meanwhile is woken, unless `wake` is false: as in a trial,
        whose times would be wrong.
        """
        self.ready()
        return self._ask((function, *args), timeout_s, wake)

    def ready(self) -> list[Any]:
        """Have a live process that is set up. Gives what its set-up calls gave."""
        try:
            return self._ready_within(self._start_timeout_s)
        except WorkerLost as lost:
            if lost.status != "timeout":
                raise
            return self._ready_within(SETUP_TIMEOUT_S)

    def _ready_within(self, timeout_s: float) -> list[Any]:
        if self._retired:
            raise WorkerLost("crash", "the worker was closed")
        if self.process.poll() is not None:
            self.close()
            self._start()
        if self._greetings is None:
            self._greetings = [self._ask(call, timeout_s, wake=True) for call in self._set_up]
        return self._greetings

    def _ask(self, call: Call, timeout_s: float | None, wake: bool) -> Any:
        self.process.send_signal(signal.SIGCONT)
        left_s = timeout_s or math.inf  # counted down, so time in which we too are stopped is free
        try:
            self._connection.send(call)
            while not self._connection.poll(min(left_s, _WAKE_S)):
                if (left_s := left_s - _WAKE_S) <= 0:
                    self.kill()
                    raise WorkerLost("timeout", f"no result in {timeout_s:.3g} s")
                if wake:
                    self.process.send_signal(signal.SIGCONT)
            failed, result = self._connection.recv()
        except (EOFError, OSError):
            raise self._cause_of_death() from None
        if failed:
            raise result
        return result

    def _cause_of_death(self) -> WorkerLost:
        time.sleep(0.01)  # the socket closes a moment before the exit status is there
        self.kill()
        code = self.process.returncode
        if code == -signal.SIGKILL:
            return WorkerLost("out_of_memory", "the worker was killed, as for lack of memory")
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 600))
        printed = self._output.read().decode(errors="replace").strip()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return WorkerLost("crash", f"{cause}\n{printed}".strip())

    def kill(self) -> None:
        """End the process and any compiler that it started."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def pause(self) -> None:
        """Stop the process until the next call."""
        self.process.send_signal(signal.SIGSTOP)

    def retire(self) -> None:
        """End the process, and start no other."""
        self._retired = True
        self.kill()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._output.close()


def close_all(workers: Sequence[Worker], threads: Executor) -> None:
    """End the workers, and the threads that may be waiting for them."""
    for worker in workers:
        worker.retire()
    threads.shutdown(cancel_futures=True)
    for worker in workers:
        worker.close()


class _Blocker:
    """Makes some modules look uninstalled."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _blamed(error: Exception) -> Exception:
    from tunecli.ops.loading import plugin_failure

    return plugin_failure(error) or WorkerBug("".join(traceback.format_exception(error)))


def serve() -> None:
    descriptor, parent, *blocked = sys.argv[1:]
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    if os.getppid() != int(parent):
        return
    sys.meta_path.insert(0, _Blocker(blocked))
    with contextlib.suppress(OSError):  # when memory runs out, go before the parent does
        Path("/proc/self/oom_score_adj").write_text("900")
    connection = Connection(int(descriptor))
    while True:
        try:
            function, *args = connection.recv()
            reply: tuple[bool, Any] = False, function(*args)
        except InputError as error:
            reply = True, InputError(str(error))
        except MemoryError as error:
            reply = True, WorkerLost("out_of_memory", f"too little free memory: {error}")
        except Exception as error:
            reply = True, _blamed(error)
        connection.send(reply)
