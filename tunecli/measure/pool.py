"""Measuring on this machine: workers build side by side, then take turns to check and time."""

import math
import queue
import statistics
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

from tunecli.core.machine import Target, usable_cores
from tunecli.core.records import Candidate, Outcome, winner_of
from tunecli.core.settings import Settings
from tunecli.measure import trial
from tunecli.measure.calibration import measure_roofline
from tunecli.measure.own_profile import describe_with_profile
from tunecli.measure.trial import Job
from tunecli.measure.worker import SETUP_TIMEOUT_S, Call, Worker, WorkerLost, close_all
from tunecli.ops.loading import load_plugins

T = TypeVar("T")

_TRIAL_MS = 10.0  # of timing, for a candidate that is neither a clear loser nor a new leader
_TURN_MS = 5.0  # of timing, for each finalist in each round
_ROUNDS = 7
_LONGEST_RACE_MS = 100  # of calls of the best finalist: a slow kernel needs few rounds
_LONGEST_COLD_MS = 20  # a slower kernel takes as long with cold caches as with warm ones
_MOST_WORKERS = 4  # each holds TVM and the test data: 400 to 900 MB


class OutOfTime(Exception):
    """The run's own deadline passed. The candidate at hand is not to blame."""


class Measurer(ABC):
    """Builds, checks and times candidates, here or elsewhere."""

    target: Target
    width: int  # how many candidates it builds at once

    @abstractmethod
    def measure(
        self,
        job: Job,
        candidates: Sequence[Candidate],
        *,
        timed: bool = True,
        leader_ms: float | None = None,
        known_code: set[str] | None = None,
        deadline: float | None = None,
    ) -> Iterator[tuple[Candidate, Outcome]]:
        """Each candidate's outcome as it comes, until `deadline` on the monotonic clock.

        Code whose hash is in `known_code` is not run again; new hashes are added to it.
        """

    @abstractmethod
    def race(
        self, job: Job, candidates: Sequence[Candidate]
    ) -> tuple[dict[Candidate, Outcome], tuple[Candidate, Outcome] | None]:
        """Time the candidates in turns. Gives all their outcomes, and the winner timed afresh."""

    @abstractmethod
    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run any importable function in a worker, which has TVM and the plugins."""

    def roofline(self) -> dict[str, float] | None:
        """The target's measured `gflops` and `gbytes_per_s`, for reports."""
        return None

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def kernel_worker(settings: Settings, last_set_up: Call | None = None) -> Worker:
    """A worker with TVM and the plugins. By default, its last set-up call gives the target."""
    described = describe_with_profile, settings.target, settings.threads
    set_up = (load_plugins, settings.plugins), last_set_up or described
    # TVM imports torch if it can, which costs each worker a second and 200 MB.
    return Worker(["torch"], set_up=set_up, start_timeout_s=settings.timeout)


class LocalPool(Measurer):
    def __init__(self, settings: Settings, workers: int | None = None) -> None:
        self.settings = settings
        self.width = workers or settings.workers or min(usable_cores(), _MOST_WORKERS)
        self._workers = [kernel_worker(settings) for _ in range(self.width)]
        self._threads = ThreadPoolExecutor(self.width)
        self._homes: dict[tuple[Job, Candidate], Worker] = {}
        self._without_data: dict[Job, Outcome] = {}  # why a job's test data cannot be made
        try:
            greetings = list(self._threads.map(Worker.ready, self._workers))
        except BaseException:
            self.close()
            raise
        self.target = greetings[0][-1]

    def close(self) -> None:
        close_all(self._workers, self._threads)

    def roofline(self) -> dict[str, float] | None:
        return self.call(measure_roofline, self.target)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self._call(self._workers[0], function, *args)

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """The same for each item, in order, on all the workers."""
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            idle.put(worker)

        def call(item: Any) -> T:
            worker = idle.get()
            try:
                return self._call(worker, function, item)
            finally:
                idle.put(worker)

        return self._threads.map(call, items)

    def _call(
        self,
        worker: Worker,
        function: Callable[..., T],
        *args: Any,
        timeout_s: float = SETUP_TIMEOUT_S,
        deadline: float | None = None,
        wake: bool = True,
    ) -> T:
        left_s = deadline - time.monotonic() if deadline else timeout_s
        if left_s <= 0:
            raise OutOfTime
        try:
            # A call may run a little past the deadline: a worker is slow to replace.
            return worker.call(function, *args, timeout_s=min(timeout_s, left_s + 1), wake=wake)
        except WorkerLost as lost:
            if lost.status == "timeout" and left_s + 1 < timeout_s:
                raise OutOfTime from None
            raise

    def _attempt(
        self,
        worker: Worker,
        step: Callable[..., Any],
        job: Job,
        *args: Any,
        deadline: float | None = None,
        hopeless_s: float = math.inf,
    ) -> Any:
        """One step of a trial. A worker that dies or hangs in it gives a failed outcome."""
        if failure := self._prepare(worker, job, deadline):
            return failure
        timeout_s = min(job.timeout_s(self.settings), hopeless_s)
        try:
            return self._call(
                worker, step, job, *args, timeout_s=timeout_s, deadline=deadline, wake=False
            )
        except WorkerLost as lost:
            if lost.status != "timeout":
                return lost.outcome
            if timeout_s == hopeless_s:  # for good: a longer --timeout would not make it win
                return Outcome("timeout", message=f"{lost}, so it is far behind the leader")
            return replace(lost.outcome, seconds={"timeout": timeout_s})

    def _prepare(self, worker: Worker, job: Job, deadline: float | None) -> Outcome | None:
        """Have the test data in a worker that runs kernels. Failing twice, the workload fails."""
        if job in self._without_data or not self.target.runnable:
            return self._without_data.get(job)
        for _ in range(2):
            try:
                worker.ready()
                if worker.holding != job:
                    self._call(worker, trial.prepare, job, deadline=deadline)
                    worker.holding = job
                return None
            except WorkerLost as lost:
                cause = lost
        # The status is one that the next run tries again, since no candidate is to blame.
        message = f"cannot compute the reference for {job.op.moved_bytes():,} bytes: {cause}"
        return self._without_data.setdefault(job, Outcome("out_of_memory", message=message))

    def _build(
        self, job: Job, candidates: Sequence[Candidate], deadline: float | None
    ) -> dict[Candidate, Outcome]:
        """Build on all workers at once, noting where each kernel lives."""
        built: dict[Candidate, Outcome] = {}
        homeless: queue.SimpleQueue[Candidate] = queue.SimpleQueue()
        workers = self._workers[: job.affordable_processes]
        homes = {c: self._homes.get((job, c)) for c in candidates}
        for candidate in candidates:
            if homes[candidate] is None:
                homeless.put(candidate)

        def work(worker: Worker) -> None:
            own = [c for c in candidates if homes[c] is worker]
            try:
                while True:
                    c = own.pop() if own else homeless.get_nowait()
                    built[c] = self._attempt(worker, trial.build, job, c, deadline=deadline)
                    self._homes[job, c] = worker
            except (queue.Empty, OutOfTime):
                return

        list(self._threads.map(work, {*workers, *filter(None, homes.values())}))
        return {c: built[c] for c in candidates if c in built}

    def _built(
        self, job: Job, candidates: Sequence[Candidate], deadline: float | None
    ) -> Iterator[tuple[Candidate, Outcome]]:
        """In batches, since nothing may build while a kernel is timed."""
        size = 4 * self.width  # a worker keeps only so many kernels
        for start in range(0, len(candidates), size):
            yield from self._build(job, candidates[start:][:size], deadline).items()

    def _run(
        self,
        job: Job,
        candidate: Candidate,
        built: Outcome,
        budget_ms: float,
        leader_ms: float | None = None,
        keep: bool = False,
        deadline: float | None = None,
    ) -> Outcome:
        if built.status != "built" or not self.target.runnable:
            return built
        # A worker that replaces another builds the kernel again.
        hopeless_s = job.hopeless_s(leader_ms) + 2 * built.seconds.get("build", 0)
        call = trial.measure, job, candidate, budget_ms, leader_ms, keep
        home = self._homes[job, candidate]
        ran = self._attempt(home, *call, deadline=deadline, hopeless_s=hopeless_s)
        kept = {key: vars(built)[key] for key in ("code", "packed_bytes", "resources")}
        return replace(ran, seconds=built.seconds | ran.seconds, **kept)

    def measure(
        self,
        job: Job,
        candidates: Sequence[Candidate],
        *,
        timed: bool = True,
        leader_ms: float | None = None,
        known_code: set[str] | None = None,
        deadline: float | None = None,
    ) -> Iterator[tuple[Candidate, Outcome]]:
        known_code = set() if known_code is None else known_code
        for candidate, built in self._built(job, candidates, deadline):
            if built.code in known_code:
                yield candidate, replace(built, status="duplicate")
                continue
            try:
                budget_ms = _TRIAL_MS if timed else 0
                outcome = self._run(job, candidate, built, budget_ms, leader_ms, deadline=deadline)
            except OutOfTime:
                return
            if outcome.code:
                known_code.add(outcome.code)
            if outcome.median_ms:
                leader_ms = min(outcome.median_ms, leader_ms or outcome.median_ms)
            yield candidate, outcome

    def race(
        self, job: Job, candidates: Sequence[Candidate]
    ) -> tuple[dict[Candidate, Outcome], tuple[Candidate, Outcome] | None]:
        # In one process: where its arrays happen to lie can be worth several per cent.
        homes = Counter(self._homes[job, c] for c in candidates if (job, c) in self._homes)
        home = max(homes, key=homes.__getitem__, default=self._workers[0])
        self._homes.update({(job, c): home for c in candidates})
        built = self._build(job, candidates, None)
        outcomes = {c: self._run(job, c, outcome, 0, keep=True) for c, outcome in built.items()}

        def take_turn(candidate: Candidate, before: Outcome, budget_ms: float) -> Outcome:
            more = self._attempt(
                self._homes[job, candidate], trial.sample, job, candidate, budget_ms
            )
            if isinstance(more, Outcome):
                return more
            return replace(before, samples_ms=before.samples_ms + more)

        def running() -> list[Candidate]:
            return [c for c, outcome in outcomes.items() if outcome.status == "ok"]

        def time_of(candidate: Candidate) -> float:
            return statistics.median(outcomes[candidate].samples_ms)

        field = running()
        for turn in range(_ROUNDS):
            for candidate in field if turn % 2 else reversed(field):
                outcomes[candidate] = take_turn(candidate, outcomes[candidate], _TURN_MS)
            field = [c for c in field if c in running()]
            best_ms = min(map(time_of, field), default=0.0)
            if turn:  # with each round, a finalist must be closer to the best to stay in
                field = [c for c in field if time_of(c) < best_ms * (1 + 0.5 / turn)]
            if len(field) < 2 or best_ms * (turn + 1) > _LONGEST_RACE_MS:
                break
        result = None
        if field:
            brief = min(map(time_of, field)) < _LONGEST_COLD_MS
            if job.cache == "warm" and job.target.kind == "x86" and brief and len(running()) > 1:
                with suppress(WorkerLost):
                    for c, ms in self._call(home, trial.sample_cold, job, running()).items():
                        outcomes[c] = replace(outcomes[c], cold_ms=ms)
            winner = winner_of({candidate: outcomes[candidate] for candidate in field})
            # The least of several noisy times is too low, so the winner's is taken again.
            fresh = take_turn(winner, replace(outcomes[winner], samples_ms=()), 8 * _TURN_MS)
            result = (winner, fresh) if fresh.status == "ok" else None
        with suppress(WorkerLost):
            if home.process.poll() is None:
                self._call(home, trial.release)
        return outcomes, result
