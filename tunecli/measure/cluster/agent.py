"""What runs on a cluster's host: Dask worker → agent process → the local pool's workers.

The Dask worker only passes bytes on. A fresh agent for each run holds the plugins and the pool,
so nothing of one run stays behind for the next, and ending the agent ends all that it started.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunecli import __version__
from tunecli.core.errors import InputError
from tunecli.core.machine import Target
from tunecli.core.records import Candidate
from tunecli.measure.worker import Worker, WorkerBug, WorkerLost
from tunecli.runtime.cuda_driver import device_uuid

if TYPE_CHECKING:
    from tunecli.measure.pool import Measurer
    from tunecli.measure.trial import Job

IDLE_S = 120.0  # after this long without a request, the coordinator is taken to be gone
_DRIVER_START_S = 60.0


@dataclass(frozen=True)
class RunOrder:
    """All that a host needs to start an agent. It comes with every request."""

    id: str
    kind: str  # of target
    settings: str  # as JSON
    plugins: tuple[tuple[str, bytes], ...]  # each file's name and text


@dataclass(frozen=True)
class Offer:
    """What a host measures on, and with which code."""

    target: Target
    width: int
    code: dict[str, str]


def code_versions(target: Target) -> dict[str, str]:
    """The log names the coordinator's templates, so a host must have the same."""
    from tunecli.templates import templates
    from tunecli.templates.base import generator_hash

    hashes = {name: generator_hash(template) for name, template in templates(target.kind).items()}
    return {"tunecli": __version__, **hashes}


# In the Dask worker.


async def find_device(kind: str) -> str:
    """Off the event loop, which must go on answering pings."""
    return await asyncio.to_thread(device_name, kind)


@cache
def device_name(kind: str) -> str:
    """The same in all workers that would disturb one another's timings, containers included."""
    import dask

    booted = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    host = str(dask.config.get("tunecli.host", booted))
    if kind != "cuda":
        return host
    # In a child, since a process that has started CUDA's driver can no longer fork safely.
    with contextlib.closing(Worker()) as child:
        return f"{host} GPU {child.call(device_uuid, timeout_s=_DRIVER_START_S)}"


class _Session:
    """One run's agent. A `Worker` dies with the thread that started it, so it has its own."""

    def __init__(self, run: RunOrder) -> None:
        self.run, self.device = run, device_name(run.kind)
        self.folder = tempfile.TemporaryDirectory(prefix="tunecli-plugins-")
        self.thread = ThreadPoolExecutor(1)
        self.agent = self.thread.submit(Worker, ("torch",)).result()
        self.expiry: asyncio.TimerHandle | None = None
        self.requests = 0

    def answer(self, request: bytes) -> bytes:
        try:
            return self.agent.call(_answer, self.run, self.folder.name, self.device, request)
        except (InputError, WorkerBug) as error:
            return pickle.dumps(error)
        except WorkerLost as lost:
            raise ConnectionError(f"its agent ended: {lost}") from None


_sessions: dict[str, _Session] = {}


async def serve(run: RunOrder, request: bytes) -> bytes:
    """The pickled result of a pickled call of one of the agent's functions, or its exception."""
    if run.id not in _sessions:
        _sessions[run.id] = _Session(run)
    session, loop = _sessions[run.id], asyncio.get_running_loop()
    if session.expiry:
        session.expiry.cancel()
    session.requests += 1
    try:
        return await loop.run_in_executor(session.thread, session.answer, request)
    finally:
        session.requests -= 1
        if not session.requests:
            session.expiry = loop.call_later(IDLE_S, end, run.id)


def end(run_id: str) -> None:
    if session := _sessions.pop(run_id, None):
        session.agent.retire()
        session.thread.shutdown(wait=False, cancel_futures=True)
        session.folder.cleanup()


# In the agent.


@cache
def _pool(run: RunOrder, folder: str) -> "Measurer":
    from tunecli.core.settings import Settings
    from tunecli.measure.local import open_pool
    from tunecli.ops.loading import load_plugins

    files = tuple(Path(folder, str(index), name) for index, (name, _) in enumerate(run.plugins))
    for file, (_, text) in zip(files, run.plugins, strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text)
    load_plugins(files)
    # Dask's nanny sets these for its workers. Kernels must run as they would locally.
    for name in "OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_":
        os.environ.pop(name, None)
    settings = Settings.model_validate_json(run.settings)
    return open_pool(settings.model_copy(update={"plugins": files}))


def _answer(run: RunOrder, folder: str, device: str, request: bytes) -> bytes:
    """Holds the device's lock meanwhile, so that two runs on one cluster take turns."""
    name = f"tunecli-{os.getuid()}-{hashlib.sha256(device.encode()).hexdigest()[:16]}.lock"
    flags = os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW
    with os.fdopen(os.open(Path(tempfile.gettempdir(), name), flags, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pool = _pool(run, folder)  # first, since the request may name a plugin's classes
        function, *args = pickle.loads(request)
        return pickle.dumps(function(pool, *args))


def offer(pool: "Measurer") -> Offer:
    return Offer(pool.target, pool.width, code_versions(pool.target))


def measure(
    pool: "Measurer",
    job: "Job",
    candidates: Sequence[Candidate],
    options: dict[str, Any],
    left_s: float | None,
) -> Any:
    deadline = None if left_s is None else time.monotonic() + left_s
    return list(pool.measure(job, candidates, deadline=deadline, **options))


def call(pool: "Measurer", function: Callable[..., Any], *args: Any) -> Any:
    return pool.call(function, *args)


def roofline(pool: "Measurer") -> dict[str, float] | None:
    return pool.roofline()


def race(pool: "Measurer", job: "Job", candidates: Sequence[Candidate]) -> Any:
    return pool.race(job, candidates)
