"""A Dask cluster's hosts as they come and go, each taking requests from one queue.

Requests go through `Client.run` and not as Dask tasks: Dask would run a lost task again on any
worker, or wait for ever for the one that died. All coroutines run on the client's event loop.
"""

import asyncio
import contextlib
import logging
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tunecli.core.errors import InputError
from tunecli.core.machine import Target
from tunecli.measure.cluster import agent

POLL_S = 0.25  # between looks at the scheduler's list of workers
SILENCE_S = 20.0  # without an answer to a ping, after which a worker or the scheduler is lost
VACANT_S = 30.0  # with no usable worker, after which the run ends
_ENDING_S = 2.0
_BUSY_S = 2.0  # the length of each task that shows Dask a worker in use
ATTEMPTS = 3  # hosts that a request may be lost with

_log = logging.getLogger(__name__)


class HostsLost(Exception):
    """Every host that took this request was lost with it."""


@dataclass
class _Request:
    call: Callable[[], tuple[Any, ...]]  # a function of the agent and its arguments, as of now
    result: Future[Any] = field(default_factory=Future)
    attempts: int = 0


def _settle(future: Future[Any], value: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # the caller gave up on it
        (future.set_exception if isinstance(value, Exception) else future.set_result)(value)


class Hosts:
    def __init__(self, client: Any, run: agent.RunOrder) -> None:
        self.target: Future[Target] = Future()  # of the most common kind among the first hosts
        self.widths: dict[str, int] = {}  # of the workers that take requests, by address
        self._client, self._run, self._loop = client, run, client.loop.asyncio_loop
        self._queue: asyncio.Queue[_Request] = asyncio.Queue()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by device
        self._tasks: dict[str, asyncio.Task[None]] = {}  # one for each worker
        self._starting: set[str] = set()
        self._offers: dict[str, agent.Offer] = {}
        self._refusals: dict[str, str] = {}
        self._chosen = asyncio.Event()
        # While this task waits, an adaptive cluster that has no worker starts one.
        self._first_task = client.submit(time.sleep, 0, pure=False)
        # Done only when the run cannot go on, with the reason as its exception.
        self.failure = asyncio.run_coroutine_threadsafe(self._watch(), self._loop)

    def submit(self, call: Callable[[], tuple[Any, ...]]) -> Future[Any]:
        request = _Request(call)
        self._loop.call_soon_threadsafe(self._queue.put_nowait, request)
        return request.result

    def close(self) -> None:
        self.failure.cancel()
        asyncio.run_coroutine_threadsafe(self._end_agents(self._tasks), self._loop).result()

    async def _end_agents(self, addresses: Iterable[str]) -> None:
        """One that cannot be reached ends itself, once it is idle."""
        if self._client.status == "running":
            with contextlib.suppress(OSError):
                workers = list(addresses)
                ending = self._client.run(
                    agent.end, self._run.id, workers=workers, on_error="ignore"
                )
                await asyncio.wait_for(ending, _ENDING_S)

    async def _watch(self) -> None:
        staffed = time.monotonic()
        try:
            while True:
                self._follow(await self._listed())
                if self._offers and not self._starting and not self._chosen.is_set():
                    kinds = Counter(offer.target for offer in self._offers.values())
                    self.target.set_result(
                        max(kinds, key=lambda t: (t.runnable, kinds[t], str(t.machine)))
                    )
                    self._chosen.set()
                if self._offers or self._starting:
                    staffed = time.monotonic()
                all_refused = self._tasks and self._tasks.keys() <= self._refusals.keys()
                if time.monotonic() - staffed > VACANT_S or (
                    all_refused and not self.target.done()
                ):
                    reasons = "".join(f"\n  {a}: {why}" for a, why in self._refusals.items())
                    raise InputError(
                        "the cluster has no usable worker; start one with `dask worker ADDRESS`, "
                        f"and run the command again to go on{reasons}"
                    )
                await asyncio.sleep(POLL_S)
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _listed(self) -> set[str]:
        try:
            if self._client.status == "running":
                return set(await asyncio.wait_for(self._client.nthreads(), SILENCE_S))
        except OSError:
            pass
        raise InputError(
            "lost the cluster's scheduler. The log is intact; run the command again to go on"
        )

    def _follow(self, listed: set[str]) -> None:
        """Keep one task for each worker. One that was lost but is still listed starts over."""
        for address, task in list(self._tasks.items()):
            if task.done():
                if not task.cancelled():
                    task.result()  # a bug of ours must end the run
                if address not in listed or address not in self._refusals:
                    del self._tasks[address]
            elif address not in listed:
                task.cancel()
        for address in listed - self._tasks.keys():
            self._refusals.pop(address, None)
            self._tasks[address] = asyncio.create_task(self._employ(address))
            self._tasks[address].add_done_callback(partial(self._forget, address))
            self._starting.add(address)

    def _forget(self, address: str, _task: object = None) -> None:
        self._starting.discard(address)
        self._offers.pop(address, None)
        if self.widths.pop(address, None) and not self.failure.done():
            _log.warning("lost the worker %s; its trials wait for another", address)

    async def _employ(self, address: str) -> None:
        """A worker's life. Of several on one device, all but one stand by for it."""
        try:
            device = await self._call(address, agent.find_device, self._run.kind)
            self._starting.discard(address)
            async with self._turns[device]:
                self._starting.add(address)
                with self._shown_busy(address):
                    await self._admit(address)
                    with contextlib.suppress(OSError):
                        await self._work(address)
        except Exception as error:  # whatever is wrong with one host, the others go on
            self._forget(address)
            self._refusals[address] = str(error) or "it does not answer"
            _log.warning("not using the worker %s: %s", address, self._refusals[address])
            await self._end_agents([address])

    @contextlib.contextmanager
    def _shown_busy(self, address: str) -> Iterator[None]:
        """Dask sees only tasks. Without any, it closes an idle scheduler and retires workers."""

        async def keep_a_task() -> None:
            while True:
                options = {"workers": [address], "priority": -1000, "pure": False}
                sleeping = self._client.submit(time.sleep, _BUSY_S, **options)
                try:
                    await sleeping
                except Exception:  # whatever ails the worker, its own requests will meet too
                    await asyncio.sleep(_BUSY_S)
                finally:
                    sleeping.release()

        keeping = asyncio.create_task(keep_a_task())
        try:
            yield
        finally:
            keeping.cancel()

    async def _admit(self, address: str) -> None:
        offer = await self._ask(address, agent.offer)
        if isinstance(offer, Exception):
            raise offer
        ours = agent.code_versions(offer.target)
        if other := sorted(k for k in ours | offer.code if ours.get(k) != offer.code.get(k)):
            raise InputError(f"it has another version of {other[0]}; install this tunecli there")
        self._offers[address] = offer
        self._starting.discard(address)
        await self._chosen.wait()
        if offer.target != (target := self.target.result()):
            theirs, wanted = (vars(t) | vars(t.machine) for t in (offer.target, target))
            key = next(k for k in [*vars(target.machine), *wanted] if theirs[k] != wanted[k])
            raise InputError(
                f"it is another kind of machine: {key} {theirs[key]}, not {wanted[key]}"
            )
        self.widths[address] = offer.width

    async def _work(self, address: str) -> None:
        while True:
            request = await self._queue.get()
            if request.result.cancelled():
                continue
            try:
                _settle(request.result, await self._ask(address, *request.call()))
            except (OSError, asyncio.CancelledError) as error:
                request.attempts += 1
                if request.attempts < ATTEMPTS:
                    self._queue.put_nowait(request)
                else:
                    lost = HostsLost(f"{ATTEMPTS} hosts in a row were lost; the last: {error!r}")
                    _settle(request.result, lost)
                raise
            except Exception as error:
                _settle(request.result, error)

    async def _ask(self, address: str, *call: Any) -> Any:
        return pickle.loads(await self._call(address, agent.serve, self._run, pickle.dumps(call)))

    async def _call(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        """A frozen or unplugged host closes no connection, so it is pinged while it works."""
        call = asyncio.ensure_future(self._client.run(function, *args, workers=[address]))
        try:
            while not (await asyncio.wait([call], timeout=SILENCE_S / 4))[0]:
                await asyncio.wait_for(self._client.run(int, workers=[address]), SILENCE_S)
            return call.result()[address]
        finally:
            call.cancel()
