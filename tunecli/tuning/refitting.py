"""Refitting a CPU's profile to timed configs, by least squares on the logarithms of the times.

Where a constant is wrong, it is wrong in every workload. So a dozen tuned layers mend the estimates
of others, which trees could only do from many more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import total_ordering
from typing import Any

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.profiles import MEASURED, CpuProfile
from tunecli.core.records import Candidate
from tunecli.core.space import Space
from tunecli.ops.workload import Workload
from tunecli.templates import templates

# Those whose estimates a profile prices.
PRICED = tuple(
    f"x86.{name}"
    for name in ("direct", "depthwise", "winograd", "paired", "filter", "overlap", "planar")
)

_OWN_LEVEL = 0.7  # so much of a contest's mean error is forgiven, as the order matters most
_OUTLIER = 0.05  # a larger error counts only linearly
# Changing a constant e-fold costs as much as one trial that is so far off. A profile that misses
# the trials by less than a badly wrong one does is held more firmly, or noise would move it.
_FIRMNESS, _BAD_MISS = 0.06, 0.12
_DAMPINGS = 1, 1, 1, 1, 0.6, 0.6  # one for each step
_LONGEST_STEP = 0.7  # of a constant's logarithm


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


def errors_and_slopes(
    contests: Sequence[Contest], cpu: Cpu, profile: CpuProfile, values: Mapping[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """With these values in the profile: each config's error, and how they move its estimate."""
    duals: dict[str, Any] = dict(
        zip(values, map(Dual, values.values(), np.eye(len(values))), strict=True)
    )
    profile = profile._replace(**duals)
    errors, slopes = zip(*(_of_one(c, cpu, profile, len(values)) for c in contests), strict=True)
    return np.concatenate(errors), np.concatenate(slopes)


def _of_one(
    contest: Contest, cpu: Cpu, profile: CpuProfile, count: int
) -> tuple[np.ndarray, np.ndarray]:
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


def refitted(contests: Sequence[Contest], cpu: Cpu) -> CpuProfile:
    """The CPU's profile, by Gauss and Newton's method. A constant that no trial tells of stays."""
    start = cpu.profile
    ratios = [min(c.times_ms.values()) / min(c.estimates_ms(cpu, start)) for c in contests]
    timed = start._replace(cycles_per_ms=start.cycles_per_ms / float(np.median(ratios)))
    names = [name for name, value in start._asdict().items() if value and name not in MEASURED]
    first, changes = np.array([getattr(start, name) for name in names]), np.zeros(len(names))

    def values() -> dict[str, float]:
        return dict(zip(names, (first * np.exp(changes)).tolist(), strict=True))

    errors, _ = errors_and_slopes(contests, cpu, timed, {})
    miss = max(1e-3, float(np.sqrt(np.mean(errors**2))))
    held = (_FIRMNESS * max(1, _BAD_MISS / miss) ** 2) ** 2 * np.eye(len(names))
    for damping in _DAMPINGS:
        errors, slopes = errors_and_slopes(contests, cpu, timed, values())
        slopes *= first * np.exp(changes)  # now along the logarithms
        step = np.linalg.solve(slopes.T @ slopes + held, slopes.T @ errors - held @ changes)
        changes += damping * np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    return timed._replace(**values())
