"""One workload's timing: our kernel, the baseline, the peers and the calibration, in turns."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from tunecli.bench import contenders
from tunecli.bench.arena import Arena
from tunecli.bench.contenders import BASELINE, OURS, Pace
from tunecli.core.machine import Target
from tunecli.core.records import Candidate, Outcome
from tunecli.core.results import Result, Timing
from tunecli.measure.worker import Call, Worker, WorkerLost
from tunecli.peers import TF32, Peer
from tunecli.tuning.plan import Plan

_TURN_MS = 15.0
_VISITS = 5
# A baseline's turns are short and many, so that both sides of a pair meet the same machine.
_PAIRED_TURN_MS = 4.0
_PAIRS = 30
_MOST_BATCHES = 4  # of pairs, for a verdict that stays open
_PROBE_TURN_MS = 2.0
_LOST = ("crash", "timeout", "out_of_memory")


@dataclass
class Entry:
    """A contender. It runs in each of `workers` in rotation."""

    name: str
    workers: Sequence[Worker]
    timing: Timing
    turn_ms: float
    cold: bool = False
    pace: Pace | None = None
    turns: list[tuple[int, list[float]]] = field(default_factory=list)  # each with its process

    def attempt(self, arena: Arena, process: int, *call: Any) -> Any:
        """A contender that crashes or hangs is out, and gives None from then on."""
        if self.timing.status == "ok":
            try:
                return arena.alone(self.workers[process], *call)
            except WorkerLost as lost:
                self.timing = timing_of(lost)
        return None

    def take_turn(self, arena: Arena, visit: int) -> None:
        at, name = visit % len(self.workers), self.name
        if self.pace is None:
            self.pace = self.attempt(arena, at, contenders.pace, name, self.turn_ms, self.cold)
        if samples := self.attempt(arena, at, contenders.turn, name, self.pace):
            self.turns.append((at, samples))

    def timed(self) -> Timing:
        if self.timing.status != "ok" or not self.turns:
            return self.timing
        samples = [ms for _, turn in sorted(self.turns, key=itemgetter(0)) for ms in turn]
        return self.timing.model_copy(
            update={
                "median_ms": statistics.median(samples),
                "samples_ms": samples,
                "processes": len(self.workers),
                "turns": len(self.turns),
            }
        )


def timing_of(*outcomes: Outcome | Timing | WorkerLost) -> Timing:
    """Of the first failure, if there is one."""
    outcome = next((o for o in outcomes if o.status != "ok"), outcomes[0])
    if isinstance(outcome, WorkerLost):
        return Timing(status=outcome.status, message=str(outcome))
    return Timing(status=outcome.status, error=outcome.error, message=outcome.message)


@dataclass
class Turns:
    """What the timings of a kernel and of a whole model share."""

    arena: Arena
    ours: Sequence[Worker]
    peers: dict[Peer, Worker]
    baseline: tuple[Path, str] | None  # a folder, and a name in it

    def enter_all(self, calls: Sequence[tuple[Worker, Call]], target: Target) -> list[Any]:
        if target.kind == "cuda":  # cuDNN picks its kernels by timing them: it needs the GPU
            return [self.arena.together([call])[0] for call in calls]
        return self.arena.together(calls)

    def entries(
        self,
        ours: Sequence[Worker],
        timings: dict[str, Timing],
        peers: dict[Peer, Timing | WorkerLost],
        target: Target,
        cold: bool,
    ) -> dict[str, Entry]:
        """Of those that have been entered in their processes, and of the calibration."""
        arena, turn_ms = self.arena, _PAIRED_TURN_MS if self.baseline else _TURN_MS
        entries = [Entry(name, ours, timing, turn_ms, cold) for name, timing in timings.items()]
        for peer, timing in peers.items():
            timing = timing_of(timing) if isinstance(timing, WorkerLost) else timing
            entries.append(entry := Entry(peer.name, [self.peers[peer]], timing, _TURN_MS, cold))
            chosen = entry.attempt(arena, 0, contenders.keep_fastest_way, peer, _TURN_MS, cold)
            entry.timing = chosen or entry.timing
        for name in arena.alone(ours[0], contenders.enter_probes, target):
            entries.append(Entry(name, ours[:1], Timing(status="ok"), _PROBE_TURN_MS))
        return {entry.name: entry for entry in entries}

    def timed(
        self, result: Result, entries: dict[str, Entry], undecided: Callable[[Result], bool]
    ) -> Result:
        """With a baseline, timing goes on for a while as long as the result is `undecided`."""
        for _ in range(_MOST_BATCHES):
            self._take_turns(entries)
            result = self._with_timings(result, entries)
            if not (self.baseline and undecided(result)):
                break
        return result

    def _take_turns(self, entries: dict[str, Entry]) -> None:
        kernels = [entries[name] for name in (OURS, BASELINE) if name in entries]
        others = [entry for entry in entries.values() if entry not in kernels]
        processes = len(entries[OURS].workers)
        visits = math.ceil(_VISITS / processes) * processes
        pairs = math.ceil(_PAIRS / visits) if self.baseline else 1
        for visit in range(visits):
            for pair in range(pairs):
                for entry in kernels if (visit + pair) % 2 else reversed(kernels):
                    if any(k.timing.status in _LOST for k in kernels):
                        return  # it took the process that both run in with it
                    entry.take_turn(self.arena, visit)
            for entry in others:
                entry.take_turn(self.arena, visit)

    def _with_timings(self, result: Result, entries: dict[str, Entry]) -> Result:
        timings = {name: entry.timed() for name, entry in entries.items()}
        result = result.model_copy(update=dict(timings[OURS]))
        result.baseline = timings.get(BASELINE)
        peers = {peer: timings[peer.name] for peer in self.peers if peer.name in timings}
        result.peers = {peer.name: timing for peer, timing in peers.items()} or None
        rivals_ms = [t.median_ms for peer, t in peers.items() if peer.counted and t.median_ms]
        result.ratio = min(rivals_ms) / result.median_ms if rivals_ms and result.median_ms else None
        if "compute" in timings:
            result.calibration_ms = timings["compute"].samples_ms
            result.memory_calibration_ms = timings["memory"].samples_ms
        return result


@dataclass
class Contest(Turns):
    folder: Path  # private to this run
    plan: Plan

    def run(self, undecided: Callable[[Result], bool]) -> Result:
        candidate, outcome = self._first_that_works()
        result = self.plan.result(candidate, outcome)
        if outcome.status == "ok":
            try:
                result = self.timed(result, self._enter(candidate, outcome), undecided)
            except WorkerLost as lost:  # the other workloads go on
                result = self.plan.result(candidate, lost.outcome)
        self.arena.together([(worker, (contenders.release,)) for worker in self.arena.workers])
        return result

    def _first_that_works(self) -> tuple[Candidate, Outcome]:
        """Only a config that rounds too much or does not fit gives way. Others have failed."""
        for candidate in self.plan.choices():
            call = contenders.enter_candidate, self.plan.job, candidate, None
            try:
                outcome = self.arena.alone(self.ours[0], *call)
            except WorkerLost as lost:
                outcome = lost.outcome
            if outcome.status not in ("inaccurate", "rejected"):
                break
        return candidate, outcome

    def _enter(self, candidate: Candidate, outcome: Outcome) -> dict[str, Entry]:
        job, arena, first, shared = self.plan.job, self.arena, self.ours[0], self.folder / "case"
        ours = self.ours[: job.affordable_processes]
        cold = job.cache == "cold"
        float32 = all(first_input.dtype == "float32" for first_input in job.op.inputs()[:1])
        peers = {peer: worker for peer, worker in self.peers.items() if peer != TF32 or float32}
        builders = [] if self.baseline else ours[1:]
        calls: list[tuple[Worker, Call]] = [
            *((w, (contenders.enter_peer, peer, job, shared)) for peer, w in peers.items()),
            *((w, (contenders.enter_candidate, job, candidate, shared)) for w in builders),
        ]
        if peers or ours[1:]:
            arena.alone(first, contenders.share_case, job, shared)
        entered = self.enter_all(calls, job.target)
        timings = {OURS: timing_of(outcome, *entered[len(peers) :])}
        if self.baseline:
            # Ours is exported too: the same kernel may be a tenth slower where the JIT puts it.
            exported = self.folder / job.key
            arena.alone(first, contenders.export_candidate, job, candidate, exported)
            for role, kernel in (OURS, (exported, OURS)), (BASELINE, self.baseline):
                call = contenders.enter_export, role, job, *kernel
                calls = [(w, (*call, None if w is first else shared)) for w in ours]
                timings[role] = timing_of(*arena.together(calls))
        return self.entries(
            ours, timings, dict(zip(peers, entered, strict=False)), job.target, cold
        )
