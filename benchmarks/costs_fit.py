"""Fitting a CPU's profile to timed configs, by least squares on the logarithms of the times."""

import gzip
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import total_ordering
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import lsq_linear

from tunecli.core.machine import Cpu
from tunecli.core.profiles import CpuProfile
from tunecli.core.records import Candidate, Record
from tunecli.core.space import Space
from tunecli.ops.workload import Workload
from tunecli.spec.workloads import workload_from
from tunecli.templates import templates

_TEMPLATES = "x86.direct", "x86.depthwise", "x86.winograd", "x86.paired"
_OWN_LEVEL = 0.7  # so much of a contest's mean error is forgiven, as the order matters most
_OUTLIER = 0.05  # a larger error counts only linearly
_PRIOR = 0.08  # what a constant's change costs, as a share of what it does to the estimates
_LEAST_NEEDS = 0, 0.03, 0.1, 0.2  # in stages, since two constants may stand in for each other
_STEPS, _DAMPING = 4, 0.65


@dataclass(frozen=True)
class Contest:
    """Configs of one workload, whose times compare."""

    workload: Workload
    cold: bool
    times_ms: dict[Candidate, float]

    def spaces(self, cpu: Cpu, profile: CpuProfile) -> dict[str, Space]:
        cpu, op = replace(cpu, cold=self.cold, own_profile=profile), self.workload.op
        names = dict.fromkeys(candidate.template for candidate in self.times_ms)
        return {n: templates("x86")[n].space(op, cpu, self.workload.tolerance) for n in names}

    def estimates_ms(self, cpu: Cpu, profile: CpuProfile) -> list[Any]:
        spaces = self.spaces(cpu, profile)
        return [spaces[c.template].estimate_ms(c.config) for c in self.times_ms]


def read_trials(log: Path) -> list[Record]:
    """The timed trials of the templates that a profile describes. The log may be gzipped."""
    text = gzip.decompress(log.read_bytes()) if log.suffix == ".gz" else log.read_bytes()
    lines = (json.loads(line) for line in text.splitlines() if line.endswith(b"}"))
    fitted = (x for x in lines if x["kind"] == "trial" and x["template"] in _TEMPLATES)
    return [Record.from_json(line) for line in fitted if line["status"] == "ok"]


def contests_of(records: Sequence[Record], pooled: bool = False) -> list[Contest]:
    """One for each workload, cache mode and, unless they are `pooled`, source."""
    samples: dict[Any, dict[Candidate, list[float]]] = defaultdict(lambda: defaultdict(list))
    workloads = {}
    for r in records:
        samples[r.key, r.cache, pooled or r.source][r.candidate] += r.outcome.samples_ms
        workloads[r.key] = r.workload
    return [
        Contest(
            workload_from(workloads[key]),
            cache == "cold",
            {candidate: _undisturbed_ms(times) for candidate, times in own.items()},
        )
        for (key, cache, _), own in samples.items()
    ]


def _undisturbed_ms(samples_ms: list[float]) -> float:
    """The mean of the fastest half: other programs only ever add time."""
    return statistics.fmean(sorted(samples_ms)[: max(1, (len(samples_ms) - 1) // 2)])


def wrong(profile: CpuProfile, seed: int) -> CpuProfile:
    """With every constant too large or too small, by a factor of two to four."""
    rng = random.Random(seed)
    return CpuProfile(*(value * rng.uniform(2, 4) ** rng.choice([-1, 1]) for value in profile))


@total_ordering
class Dual:
    """A number with its slope along each constant, so that one estimate gives all the slopes."""

    __array_ufunc__ = None

    def __init__(self, value: float, slopes: Any = 0.0) -> None:
        self.value, self.slopes = value, slopes

    def __add__(self, other: Any) -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value + other, self.slopes)
        return Dual(self.value + other.value, self.slopes + other.slopes)

    def __mul__(self, other: Any) -> "Dual":
        if not isinstance(other, Dual):
            return Dual(self.value * other, self.slopes * float(other))
        return Dual(self.value * other.value, self.slopes * other.value + other.slopes * self.value)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Dual":
        return self + other * -1

    def __rsub__(self, other: float) -> "Dual":
        return self * -1 + other

    def __truediv__(self, other: float) -> "Dual":
        return self * (1 / other)

    def __lt__(self, other: Any) -> bool:
        return self.value < getattr(other, "value", other)


def fit(
    contests: Sequence[Contest], cpu: Cpu, start: CpuProfile, fixed: Collection[str]
) -> tuple[CpuProfile, dict[str, float]]:
    """The profile, and the need for each constant that differs from `start`'s.

    The need is by how many per cent the squared error would grow without that change, the others
    being fitted again. A constant with little need stays as it was, and none becomes negative.
    """
    found = {name: getattr(start, name) for name in start._fields if name not in fixed}
    need: dict[str, float] = {}
    for least_need in _LEAST_NEEDS:
        found = {name: value for name, value in found.items() if need.get(name, 100) > least_need}
        for _ in range(_STEPS):
            found, need = _step(contests, cpu, start, found)
    return start._replace(**{name: float(f"{value:.3g}") for name, value in found.items()}), need


def _step(
    contests: Sequence[Contest], cpu: Cpu, start: CpuProfile, found: dict[str, float]
) -> tuple[dict[str, float], dict[str, float]]:
    """One step of Gauss and Newton's method. Gives the constants, and the need for each."""
    values, prior = np.array([[value, getattr(start, name)] for name, value in found.items()]).T
    duals = dict(zip(found, map(Dual, values.tolist(), np.eye(len(found))), strict=True))
    parts = [_errors(contest, cpu, start._replace(**duals), len(found)) for contest in contests]
    errors, slopes = (np.concatenate(each) for each in zip(*parts, strict=True))
    # Each constant is counted in units of its effect. The last rows hold it near its start.
    effects = np.maximum(1e-9, np.linalg.norm(slopes, axis=0))
    matrix = np.vstack([slopes / effects, _PRIOR * np.eye(len(found))])
    wanted = np.concatenate([errors, _PRIOR * (prior - values) * effects])
    step = lsq_linear(matrix, wanted, (-values * effects, np.inf), "bvls").x / effects
    values = np.maximum(0, values + _DAMPING * step)
    freedom = np.diag(np.linalg.inv(matrix.T @ matrix))
    need = 100 * ((values - prior) * effects) ** 2 / freedom / (errors @ errors)
    return dict(zip(found, values.tolist(), strict=True)), dict(zip(found, need, strict=True))


def _errors(
    contest: Contest, cpu: Cpu, profile: CpuProfile, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each config's error, and how the constants move its estimate: both weighted."""
    duals = [Dual(0.0) + estimate for estimate in contest.estimates_ms(cpu, profile)]
    estimates = np.array([dual.value for dual in duals])
    slopes = np.array([np.broadcast_to(dual.slopes, count) / dual.value for dual in duals])
    times = np.array(list(contest.times_ms.values()))
    # A config matters if it is fast, or if it is thought to be.
    weights = np.maximum(times.min() / times, estimates.min() / estimates) ** 3
    errors = np.log(times / estimates)
    errors -= _OWN_LEVEL * np.average(errors, weights=weights)
    slopes -= _OWN_LEVEL * np.average(slopes, axis=0, weights=weights)
    roots = np.sqrt(weights / np.maximum(1, abs(errors) / _OUTLIER))
    return errors * roots, slopes * roots[:, None]


def regrets(contests: Sequence[Contest], cpu: Cpu, profile: CpuProfile) -> dict[str, list[float]]:
    """By cache mode: the time of each contest's lowest estimate, over its best time."""
    found = defaultdict(list)
    for contest in contests:
        times = list(contest.times_ms.values())
        chosen = times[np.argmin(contest.estimates_ms(cpu, profile))]
        found["cold" if contest.cold else "warm"].append(chosen / min(times))
    return found
