"""A child process that runs functions for its parent, who holds the deadline."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from tunecli.core.errors import InputError
from tunecli.core.records import Status

T = TypeVar("T")

_LONGEST_WAIT_S = 2e6  # poll() counts milliseconds in 32 bits


class WorkerLost(Exception):
    """The process died or ran out of time. The next call starts another."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class WorkerBug(Exception):
    """An exception that nothing in the worker expected, with its traceback."""


class Worker:
    """Starts at once, and dies with the thread that started it."""

    def __init__(self, blocked: Sequence[str] = (), env: dict[str, str] | None = None) -> None:
        """`blocked` modules cannot be imported in the child; `env` is added to its environment."""
        self._blocked, self._env = blocked, env or {}
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [str(theirs.fileno()), str(os.getpid()), *self._blocked]
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # noqa: PTH100
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": paths} | self._env,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._connection = Connection(ours.detach())

    def call(self, function: Callable[..., T], *args: Any, timeout_s: float | None = None) -> T:
        """`function(*args)` in the child. The function must be importable by name."""
        if self.process.poll() is not None:
            self.close()
            self._start()
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout_s and min(timeout_s, _LONGEST_WAIT_S)):
                self.kill()
                raise WorkerLost("timeout", f"no result in {timeout_s:.3g} s")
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

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._output.close()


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
            function, args = connection.recv()
            reply: tuple[bool, Any] = False, function(*args)
        except InputError as error:
            reply = True, InputError(str(error))
        except MemoryError as error:
            reply = True, InputError(f"this machine has too little free memory: {error}")
        except Exception as error:
            reply = True, _blamed(error)
        connection.send(reply)
