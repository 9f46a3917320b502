"""Whether a kernel got slower: only a change that is both large and significant counts."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from scipy.special import bdtr, stdtrit

from tunecli.core.errors import InputError
from tunecli.core.results import Result, Results
from tunecli.peers import AS_SHIPPED

# The worst first. The first three fail the gate.
Verdict = Literal[
    "regressed", "newly failing", "missing", "inconclusive", "faster", "new", "unchanged"
]
FAILING = ("regressed", "newly failing", "missing")

_FALSE_ALARMS = 0.01  # for all the workloads of a comparison together
_DOUBT = 0.1  # with which a large change may hide behind "unchanged"
_BATCHES = 8  # of samples that do not say which process they came from
# Standard deviations of a run's log time that its samples cannot show.
_UNSEEN_DRIFT = {True: 0.015, False: 0.02}  # by whether calibration kernels were timed
_LONE_SAMPLE = 0.1
# A calibration that moves this much means other cores, where a kernel may move either way: two
# virtual CPUs that come to share an L3 cache reach memory more slowly, and each other faster.
_UPHEAVAL = 0.25


class Choice(Protocol):
    """The kernel that a run chose for a workload."""

    @property
    def template(self) -> str | None: ...
    @property
    def config(self) -> dict[str, Any] | None: ...
    @property
    def source(self) -> str | None: ...
    @property
    def code(self) -> str | None: ...


@dataclass(frozen=True)
class ChangeEstimate:
    """Of log(new time / base time)."""

    base_ms: float
    new_ms: float
    change: float
    certain: tuple[float, float]  # an interval that allows for the number of workloads
    likely: tuple[float, float]  # a narrower one
    drift: tuple[float, float] = (0, 0)  # the least and the most that the machine may have added

    def verdict(self, threshold: float) -> Verdict:
        large, (least, most) = math.log1p(threshold), self.drift
        if self.change - most > large and self.certain[0] > most:
            return "regressed"
        if self.change - least < -large and self.certain[1] < least:
            return "faster"
        small = -large <= self.likely[0] - most and self.likely[1] - least <= large
        return "unchanged" if small else "inconclusive"

    def straddles(self, threshold: float) -> bool:
        low, high = self.certain
        return low < math.log1p(threshold) < high or self.verdict(threshold) == "inconclusive"


@dataclass(frozen=True)
class Judgement:
    name: str
    verdict: Verdict
    estimate: ChangeEstimate | None = None
    notes: Sequence[str] = ()  # what changed in this workload, or why it failed


@dataclass(frozen=True)
class Comparison:
    judgements: list[Judgement]
    changes: list[str]  # that concern every workload
    threshold: float
    machine: Mapping[str, Any]
    cache: str

    @property
    def failed(self) -> bool:
        return any(judgement.verdict in FAILING for judgement in self.judgements)


def _levels(samples: Sequence[float] | float, parts: int) -> np.ndarray:
    """The log time of each of so many runs of samples. Noise only ever adds, so take a low one."""
    logs = np.log(np.atleast_1d(samples))
    return np.array([np.quantile(run, 0.25) for run in np.array_split(logs, min(parts, logs.size))])


def _drift(base: Result, new: Result) -> list[float]:
    """A kernel feels the machine somewhere between not at all and as a calibration kernel does."""
    pairs = (
        (base.calibration_ms, new.calibration_ms),
        (base.memory_calibration_ms, new.memory_calibration_ms),
    )
    moves = [_levels(b, _BATCHES).mean() - _levels(a, _BATCHES).mean() for a, b in pairs if a and b]
    return moves + [-move for move in moves if abs(move) > _UPHEAVAL]


def _between_runs(base: Result, new: Result, doubt: float) -> ChangeEstimate:
    """Welch's interval. A process counts once, since its samples share their luck."""
    sides = [
        _levels(r.samples_ms or (), r.processes if r.processes and r.processes > 2 else _BATCHES)
        for r in (base, new)
    ]
    drift = _drift(base, new)
    seen = [s.var(ddof=1) / s.size if s.size > 1 else _LONE_SAMPLE**2 for s in sides]
    variance = sum(seen) + 2 * _UNSEEN_DRIFT[bool(drift)] ** 2
    spread = sum(v**2 / max(s.size - 1, 1) for v, s in zip(seen, sides, strict=True))
    freedom = variance**2 / max(spread, variance**2 / 1000)
    before, after = (float(side.mean()) for side in sides)
    change = after - before

    def interval(doubt: float) -> tuple[float, float]:
        margin = -stdtrit(freedom, doubt) * math.sqrt(variance)
        return change - margin, change + margin

    same = base.samples_ms == new.samples_ms  # one run, compared with itself
    likely = (0.0, 0.0) if same else interval(_DOUBT)
    bounds = min([0, *drift]), max([0, *drift])
    return ChangeEstimate(
        math.exp(before), math.exp(after), change, interval(doubt), likely, bounds
    )


def _between_turns(base: Result, new: Result, doubt: float) -> ChangeEstimate:
    """The median over pairs of turns, with the sign test's interval. Drift hits both of a pair."""
    before, after = (_levels(r.samples_ms or (), r.turns or 1) for r in (base, new))
    changes = np.sort(after - before)

    def interval(doubt: float) -> tuple[float, float]:
        beyond = int((bdtr(np.arange(changes.size), changes.size, 0.5) <= doubt).sum())
        return (changes[beyond - 1], changes[-beyond]) if beyond else (-math.inf, math.inf)

    base_ms, change = math.exp(np.median(before)), float(np.median(changes))
    return ChangeEstimate(
        base_ms, base_ms * math.exp(change), change, interval(doubt), interval(_DOUBT)
    )


def differences(
    base: Mapping[str, Any], new: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    return [
        f"{key} {base.get(key)} → {new.get(key)}"
        for key in {**base, **new}
        if key not in ignored and base.get(key) != new.get(key)
    ]


def against_fastest(ratios: Mapping[str, float]) -> float:
    """The least of the peers' ratios. A lower precision, such as TF32, is only shown."""
    shown = {peer.name for peer in AS_SHIPPED.values()}
    return min((r for name, r in ratios.items() if r > 0 and name not in shown), default=np.nan)


def kernel_differences(base: Choice, new: Choice) -> list[str]:
    """What is known to differ. Where the same code was generated, nothing else matters."""
    if base.code and base.code == new.code:
        return []
    if base.template and new.template and base.template != new.template:
        return [f"template: {base.template} → {new.template}"]
    notes = []
    same_code = base.code is not None and base.code == new.code
    if base.source and new.source and base.source != new.source and not same_code:
        notes.append("the template's source changed")
    if base.config and new.config and (knobs := differences(base.config, new.config)):
        notes.append("config: " + ", ".join(knobs))
    if base.code and new.code and not notes:
        notes.append("the generated code changed")
    return notes


def _causes(base: Result, new: Result) -> list[str]:
    notes = kernel_differences(base, new)
    if base.tuned is True and new.tuned is False:
        notes.append("no longer tuned")
    return notes


def _failure(result: Result) -> str:
    return ": ".join([result.status, *(result.message or "").strip().splitlines()[:1]])


def judge(
    base: Result | None, new: Result | None, threshold: float, count: int, paired: bool = False
) -> Judgement:
    """One of `count` workloads. `paired` says that both sides were timed in alternate turns."""
    if new is None:
        assert base
        return Judgement(base.name, "missing")
    causes = _causes(base, new) if base else []
    if new.status != "ok":
        if base and base.status == new.status:
            return Judgement(new.name, "inconclusive", notes=[f"in both: {_failure(new)}"])
        return Judgement(new.name, "newly failing", notes=[_failure(new), *causes])
    if base is None:
        return Judgement(new.name, "new")
    if base.key and new.key and base.key != new.key:
        return Judgement(new.name, "new", notes=["the name now stands for another computation"])
    if base.cache and new.cache and base.cache != new.cache:
        raise InputError(
            f"{new.name!r} was timed with a {base.cache} cache, then with a {new.cache} one: "
            "give both runs the same --cache, or use `tunecli bench --baseline DIR`"
        )
    if base.status != "ok":
        return Judgement(new.name, "new", notes=[f"the base had failed: {_failure(base)}"])
    if not (base.samples_ms and new.samples_ms):
        raise InputError(f"{new.name!r} has no samples_ms: compare files from `bench --json`")
    estimate = (_between_turns if paired else _between_runs)(base, new, _FALSE_ALARMS / count)
    if (drift := max(map(abs, estimate.drift))) > math.log1p(threshold) / 2:
        causes.append(f"the machine drifted: a calibration kernel moved {math.expm1(drift):.0%}")
    return Judgement(new.name, estimate.verdict(threshold), estimate, causes)


def _by_name(results: Results) -> dict[tuple[str, int], Result]:
    seen: Counter[str] = Counter()
    named = {}
    for result in results.results:
        named[result.name, seen[result.name]] = result
        seen[result.name] += 1
    return named


def compare(base: Results, new: Results, threshold: float) -> Comparison:
    """Two runs of `bench --json`. Raises InputError where a verdict would mean nothing."""
    machines = [{**run.machine, "cache": run.cache} for run in (base, new)]
    if unlike := differences(machines[0], machines[1], ignored=["tvm"]):
        raise InputError(
            f"the runs are from different machines or settings ({'; '.join(unlike)}), so their "
            "times do not compare. Export the base's kernels, and time both on one machine with "
            "`tunecli bench --baseline DIR`"
        )
    before, after = _by_name(base), _by_name(new)
    count = max(1, len(before.keys() & after.keys()))
    judgements = [judge(before.get(k), after.get(k), threshold, count) for k in after | before]
    old, now = base.libraries or {}, new.libraries or {}
    tools = differences(old, now, old.keys() ^ now.keys()) or differences(base.machine, new.machine)
    changes = [f"toolchain: {text}" for text in tools]
    if base.commit and new.commit and base.commit != new.commit:
        changes.append(f"commit: {base.commit[:12]} → {new.commit[:12]}")
    comparison = Comparison(judgements, changes, threshold, new.machine, new.cache)
    if not comparison.failed and not any(judgement.estimate for judgement in judgements):
        raise InputError("no workload is timed in both runs, so nothing was compared")
    return comparison
