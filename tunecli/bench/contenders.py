"""What runs in a benchmark's processes: checking a kernel or a peer, and timing it in turns."""

import math
import pickle
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tunecli.commands.export import write_library
from tunecli.core.machine import Cpu, Target
from tunecli.core.records import Candidate, Outcome
from tunecli.core.results import Timing
from tunecli.measure import calibration, trial
from tunecli.measure.oracle import Case
from tunecli.measure.timing import Clock
from tunecli.measure.trial import Fixture, Job
from tunecli.peers import Peer
from tunecli.peers.base import NotOffered, aligned
from tunecli.peers.forms import allowances, forms
from tunecli.runtime.library import load
from tunecli.runtime.manifest import add_to_manifest
from tunecli.targets.backend import backend_for

OURS, BASELINE = "tunecli", "baseline"

_SAMPLE_MS = 0.5  # long enough to hide the clock, and short enough to fit between preemptions
_SELF_WARMING_MS = 20.0  # a call this long gains nothing from caches that an earlier one filled
_COLD_SAMPLES = 3


@dataclass(frozen=True)
class Pace:
    """One turn: untimed calls, then `samples` means of `calls` calls each."""

    warm_up: int
    samples: int
    calls: int


_clocks: dict[str, Clock] = {}
_ways: dict[str, tuple[Clock, float | None]] = {}  # of this process's peer, with their errors


def pace(name: str, turn_ms: float, cold: bool = False) -> Pace:
    if cold:
        return Pace(0, _COLD_SAMPLES, 1)
    clock = _clocks[name]
    if (call_ms := clock(1)) < _SELF_WARMING_MS:
        call_ms = min(clock(math.ceil(min(_SAMPLE_MS / call_ms, 100))) for _ in range(3))
    calls = math.ceil(_SAMPLE_MS / call_ms)
    warm_up = math.ceil(turn_ms / 3 / call_ms) if call_ms < _SELF_WARMING_MS else 0
    return Pace(warm_up, math.ceil(turn_ms / call_ms / calls), calls)


def turn(name: str, pace: Pace) -> list[float]:
    clock = _clocks[name]
    if pace.warm_up:
        clock(pace.warm_up)
    return [float(f"{clock(pace.calls):.5g}") for _ in range(pace.samples)]


def release() -> None:
    _clocks.clear()
    _ways.clear()
    _fixture.cache_clear()


class _SharedFixture(Fixture):
    def __init__(self, job: Job, cases: list[Case]) -> None:
        self.job, self.cases = job, cases


def _shared_case(path: Path) -> Case:
    with path.open("rb") as file:
        return pickle.load(file)  # written by `share_case`, in this run's private folder


@cache
def _fixture(job: Job, shared: Path | None) -> Fixture:
    return _SharedFixture(job, [_shared_case(shared)]) if shared else Fixture(job)


def share_case(job: Job, path: Path) -> None:
    """Spare the other processes the cost of the reference."""
    with path.open("wb") as file:
        pickle.dump(_fixture(job, None).cases[0], file, pickle.HIGHEST_PROTOCOL)


def _backend_clock(target: Target, call: Callable[[], Any], cache: Any) -> Clock:
    return partial(backend_for(target.kind).time_ms, call, cache=cache, target=target)


def _own_clock(job: Job, call: Callable[[], Any]) -> Clock:
    if isinstance(job.target, Cpu) or job.cache == "cold":
        return _backend_clock(job.target, call, job.cache)
    from tunecli.targets.cuda import graphs

    return graphs.clock(graphs.capture, call, job.target)


def _enter(name: str, job: Job, kernel: Any, shared: Path | None) -> Outcome:
    tests = _fixture(job, shared)
    try:
        calls = tests.calls(kernel)
        _clocks[name] = _own_clock(job, calls[0])
        # A baseline may date from before kernels were held to uneven data.
        return tests.check(calls[: len(tests.cases)] if name == BASELINE else calls)
    except RuntimeError as error:
        return Outcome("run_error", message=_reason(error))


def enter_candidate(job: Job, candidate: Candidate, shared: Path | None) -> Outcome:
    built = trial.build(job, candidate)
    if built.status != "built" or not job.target.runnable:
        return built
    kernel = job.backend.kernel(trial.compiled(job, candidate), job.target)
    outcome = _enter(OURS, job, kernel, shared)
    return replace(outcome, packed_bytes=built.packed_bytes, code=built.code)


def export_candidate(job: Job, candidate: Candidate, folder: Path) -> None:
    """As the kernel `OURS` of the folder."""
    add_to_manifest(folder, {OURS: write_library(job, candidate, folder)})


def enter_export(role: str, job: Job, folder: Path, name: str, shared: Path | None) -> Outcome:
    """Whatever its role, it runs on the same tensors and threads."""
    return _enter(role, job, load(folder, job.target.machine.threads)[name], shared)


def enter_probes(target: Target) -> list[str]:
    probes = calibration.probes(target)
    _clocks.update({name: _backend_clock(target, p.call, "warm") for name, p in probes.items()})
    return list(probes)


def start_peer(peer: Peer, target: Target) -> str:
    peer.library().set_up(peer, target)
    return peer.library().VERSION


@cache
def _evictor(peer: Peer, cpu: Cpu) -> Callable[[], Any]:
    """On the peer's own threads, so that they are as awake at its call as ours are at ours."""
    return peer.library().sweep(cpu.beyond_caches_bytes, cpu)


def _peer_clock(peer: Peer, job: Job, call: Callable[[], Any]) -> Clock:
    if not isinstance(job.target, Cpu):
        if job.cache == "cold":
            return _backend_clock(job.target, call, job.cache)
        from tunecli.targets.cuda import graphs

        return graphs.clock(peer.library().capture, call, job.target)
    timer = timeit.Timer(call, _evictor(peer, job.target) if job.cache == "cold" else "pass")
    return lambda calls: timer.timeit(calls) * 1e3 / calls


def _plain_clock(call: Callable[[], Any]) -> Clock:
    timer = timeit.Timer(call)
    return lambda calls: timer.timeit(calls) * 1e3 / calls


def enter_call(name: str, call: Callable[[], Any]) -> None:
    _clocks[name] = _plain_clock(call)


def offer_way(name: str, call: Callable[[], Any], error: float | None) -> None:
    """For `keep_fastest_way` to choose from."""
    _ways[name] = _plain_clock(call), error


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[-300:]


def enter_peer(peer: Peer, job: Job, shared: Path) -> Timing:
    """Build and check every way in which the peer can run the job. Says why if none is right.

    A way that only rounds beyond our tolerance still competes: leaving it out would flatter us.
    """
    case, failures = _shared_case(shared), [Timing(status="unsupported")]
    allowed, wanted = allowances(job.op, case.inputs), case.expected[0].values
    for label, form in forms(job.op):
        pairs = zip(form.inputs(), job.op.inputs(), strict=True)
        arrays = {t.name: aligned(t, case.inputs[own.name]) for t, own in pairs}
        for name, way in peer.library().WAYS.items():
            try:
                run = way(form, arrays, job.target)
                shaped = zip(run.outputs(), job.op.outputs(), strict=True)
                outputs = [out.reshape(tensor.shape) for out, tensor in shaped]
                if (excused := allowed(outputs[0], wanted)) is not None:
                    outputs[0][excused] = wanted[excused]
                checked = job.judge(case.error(outputs))
            except Exception as error:  # each library refuses with exceptions of its own
                if str(error) or not isinstance(error, NotOffered):
                    failures.append(Timing(status="unsupported", message=_reason(error)))
                continue
            if checked.status == "wrong":
                message = f"error {checked.error:.1e}" if checked.error else checked.message
                failures.append(Timing(status="wrong", error=checked.error, message=message))
            else:
                clock = _peer_clock(peer, job, run.call)
                _ways[f"{name} {label}".strip()] = clock, checked.error or 0.0
    wrong = [failure for failure in failures if failure.status == "wrong"]
    return Timing(status="ok") if _ways else (wrong or failures)[-1]


def keep_fastest_way(peer: Peer, turn_ms: float, cold: bool) -> Timing:
    _clocks.update({way: clock for way, (clock, _) in _ways.items()})
    best_ms = {way: _clocks[way](1) for way in _ways}
    for slack in 3.0, 1.5, 1.2:
        close = [way for way in _ways if best_ms[way] < slack * min(best_ms.values()) + 1]
        for way in close if len(close) > 1 else ():
            best_ms[way] = min(best_ms[way], *turn(way, pace(way, turn_ms / 3, cold)))
    way = min(best_ms, key=best_ms.__getitem__)
    clock, error = _ways[way]
    release()
    _clocks[peer.name] = clock
    return Timing(status="ok", error=error, way=way)
