"""One workload's timing: our kernel, the baseline, the peers and the calibration, in turns."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from tunecli.bench import contenders
from tunecli.bench.contenders import BASELINE, OURS, Pace
from tunecli.bench.stage import Runner, Stage, Step
from tunecli.core.machine import usable_memory_bytes
from tunecli.core.records import Candidate, Outcome
from tunecli.core.results import Result, Timing
from tunecli.measure.worker import WorkerLost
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
class _Entry:
    """A contender. It runs in each of `runners` in rotation."""

    name: str
    runners: Sequence[Runner]
    timing: Timing
    turn_ms: float
    cold: bool = False
    pace: Pace | None = None
    turns: list[tuple[int, list[float]]] = field(default_factory=list)  # each with its process

    def attempt(self, stage: Stage, process: int, *step: Any) -> Any:
        """A contender that crashes or hangs is out, and gives None from then on."""
        if self.timing.status == "ok":
            try:
                return stage.alone(self.runners[process], *step)
            except WorkerLost as lost:
                self.timing = _timing(lost)
        return None

    def take_turn(self, stage: Stage, visit: int) -> None:
        at, name = visit % len(self.runners), self.name
        if self.pace is None:
            self.pace = self.attempt(stage, at, contenders.pace, name, self.turn_ms, self.cold)
        if samples := self.attempt(stage, at, contenders.turn, name, self.pace):
            self.turns.append((at, samples))

    def timed(self) -> Timing:
        if self.timing.status != "ok" or not self.turns:
            return self.timing
        samples = [ms for _, turn in sorted(self.turns, key=itemgetter(0)) for ms in turn]
        return self.timing.model_copy(
            update={
                "median_ms": statistics.median(samples),
                "samples_ms": samples,
                "processes": len(self.runners),
                "turns": len(self.turns),
            }
        )


def _timing(*outcomes: Outcome | WorkerLost) -> Timing:
    """Of the first failure, if there is one."""
    outcome = next((o for o in outcomes if o.status != "ok"), outcomes[0])
    if isinstance(outcome, WorkerLost):
        return Timing(status=outcome.status, message=str(outcome))
    return Timing(status=outcome.status, error=outcome.error, message=outcome.message)


@dataclass
class Contest:
    stage: Stage
    ours: Sequence[Runner]
    peers: dict[Peer, Runner]
    folder: Path  # private to this run
    plan: Plan
    baseline: tuple[Path, str] | None = None  # a folder, and a kernel's name in it

    def run(self, undecided: Callable[[Result], bool]) -> Result:
        """With a baseline, timing goes on for a while as long as the result is `undecided`."""
        candidate, outcome = self._first_that_works()
        result = self.plan.result(candidate, outcome)
        if outcome.status == "ok":
            entries = self._enter(candidate, outcome)
            for _ in range(_MOST_BATCHES):
                self._take_turns(entries)
                result = self._with_timings(result, entries)
                if not (self.baseline and undecided(result)):
                    break
        self.stage.together([(runner, (contenders.release,)) for runner in self.stage.runners])
        return result

    def _first_that_works(self) -> tuple[Candidate, Outcome]:
        """Only a config that rounds too much or does not fit gives way. Others have failed."""
        for candidate in self.plan.choices():
            step = contenders.enter_candidate, self.plan.job, candidate, None
            try:
                outcome = self.stage.alone(self.ours[0], *step)
            except WorkerLost as lost:
                outcome = Outcome(lost.status, message=str(lost))
            if outcome.status not in ("inaccurate", "rejected"):
                break
        return candidate, outcome

    def _enter(self, candidate: Candidate, outcome: Outcome) -> dict[str, _Entry]:
        job, stage, first, shared = self.plan.job, self.stage, self.ours[0], self.folder / "case"
        ours = self.ours[: max(1, usable_memory_bytes() // (16 * job.op.moved_bytes()))]
        cold, float32 = job.cache == "cold", all(t.dtype == "float32" for t in job.op.inputs()[:1])
        peers = {peer: runner for peer, runner in self.peers.items() if peer != TF32 or float32}
        builders = [] if self.baseline else ours[1:]
        steps: list[tuple[Runner, Step]] = [
            *((r, (contenders.enter_peer, peer, job, shared)) for peer, r in peers.items()),
            *((r, (contenders.enter_candidate, job, candidate, shared)) for r in builders),
        ]
        if peers or ours[1:]:
            stage.alone(first, contenders.share_case, job, shared)
        if job.target.kind == "cuda":  # cuDNN picks its kernels by timing them: it needs the GPU
            entered = [stage.together([step])[0] for step in steps]
        else:
            entered = stage.together(steps)
        timings = {OURS: _timing(outcome, *entered[len(peers) :])}
        if self.baseline:
            # Ours is exported too: the same kernel may be a tenth slower where the JIT puts it.
            stage.alone(first, contenders.export_candidate, job, candidate, self.folder)
            for role, kernel in (OURS, (self.folder, OURS)), (BASELINE, self.baseline):
                step = contenders.enter_export, role, job, *kernel
                steps = [(r, (*step, None if r is first else shared)) for r in ours]
                timings[role] = _timing(*stage.together(steps))
        turn_ms = _PAIRED_TURN_MS if self.baseline else _TURN_MS
        entries = [_Entry(name, ours, timing, turn_ms, cold) for name, timing in timings.items()]
        for (peer, runner), timing in zip(peers.items(), entered, strict=False):
            timing = _timing(timing) if isinstance(timing, WorkerLost) else timing
            entries.append(entry := _Entry(peer.name, [runner], timing, _TURN_MS, cold))
            chosen = entry.attempt(stage, 0, contenders.keep_fastest_way, peer, _TURN_MS, cold)
            entry.timing = chosen or entry.timing
        for name in stage.alone(first, contenders.enter_probes, job.target):
            entries.append(_Entry(name, [first], Timing(status="ok"), _PROBE_TURN_MS))
        return {entry.name: entry for entry in entries}

    def _take_turns(self, entries: dict[str, _Entry]) -> None:
        kernels = [entries[name] for name in (OURS, BASELINE) if name in entries]
        others = [entry for entry in entries.values() if entry not in kernels]
        processes = len(entries[OURS].runners)
        visits = math.ceil(_VISITS / processes) * processes
        pairs = math.ceil(_PAIRS / visits) if self.baseline else 1
        for visit in range(visits):
            for pair in range(pairs):
                for entry in kernels[:: 1 if (visit + pair) % 2 else -1]:
                    if any(k.timing.status in _LOST for k in kernels):
                        return  # it took the process that both run in with it
                    entry.take_turn(self.stage, visit)
            for entry in others:
                entry.take_turn(self.stage, visit)

    def _with_timings(self, result: Result, entries: dict[str, _Entry]) -> Result:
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
