"""Fitting a CPU's profile to timed configs, by least squares on the logarithms of the times."""

import gzip
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import lsq_linear

from tunecli.core.machine import Cpu
from tunecli.core.profiles import CpuProfile
from tunecli.core.records import Candidate, Record
from tunecli.spec.workloads import workload_from
from tunecli.tuning.refitting import PRICED, Contest, errors_and_slopes

_PRIOR = 0.08  # what a constant's change costs, as a share of what it does to the estimates
_LEAST_NEEDS = 0, 0.03, 0.06, 0.1  # in stages, since two constants may stand in for each other
_LEAST_SHARE = 0.1  # of its start. At 0, a constant would leave its knob to chance
_STEPS, _DAMPING = 4, 0.65


def read_trials(log: Path) -> list[Record]:
    """The timed trials of the templates that a profile describes. The log may be gzipped."""
    text = gzip.decompress(log.read_bytes()) if log.suffix == ".gz" else log.read_bytes()
    lines = (json.loads(line) for line in text.splitlines() if line.endswith(b"}"))
    fitted = (x for x in lines if x["kind"] == "trial" and x["template"] in PRICED)
    return [Record.from_json(line) for line in fitted if line["status"] == "ok"]


def contests_of(records: Sequence[Record]) -> list[Contest]:
    """One for each workload and cache mode.

    The machine drifts between two sources, so the later one's times are scaled by the configs
    that both hold.
    """
    samples: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    workloads = {r.key: r.workload for r in records}
    for r in records:
        samples[r.key, r.cache][r.source][r.candidate] += r.outcome.samples_ms
    contests = []
    for (key, cache), sources in samples.items():
        times_ms: dict[Candidate, float] = {}
        for source in sources.values():
            own = {candidate: _undisturbed_ms(times) for candidate, times in source.items()}
            drift = statistics.median([own[c] / times_ms[c] for c in own if c in times_ms] or [1])
            for candidate, time_ms in own.items():
                earlier_ms = times_ms.get(candidate, time_ms / drift)
                times_ms[candidate] = (earlier_ms + time_ms / drift) / 2
        contests.append(Contest(workload_from(workloads[key]), cache == "cold", times_ms))
    return contests


def _undisturbed_ms(samples_ms: list[float]) -> float:
    """The mean of the fastest half: other programs only ever add time."""
    return statistics.fmean(sorted(samples_ms)[: max(1, (len(samples_ms) - 1) // 2)])


def wrong(profile: CpuProfile, seed: int) -> CpuProfile:
    """With every constant too large or too small, by a factor of two to four."""
    rng = random.Random(seed)
    return CpuProfile(*(value * rng.uniform(2, 4) ** rng.choice([-1, 1]) for value in profile))


def fit(
    contests: Sequence[Contest], cpu: Cpu, start: CpuProfile, fixed: Collection[str]
) -> tuple[CpuProfile, dict[str, float]]:
    """The profile, and the need for each constant that differs from `start`'s.

    The need is by how many per cent the squared error would grow without that change, the others
    being fitted again. A constant with little need stays as it was.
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
    errors, slopes = errors_and_slopes(contests, cpu, start, found)
    # Each constant is counted in units of its effect. The last rows hold it near its start.
    effects = np.maximum(1e-9, np.linalg.norm(slopes, axis=0))
    matrix = np.vstack([slopes / effects, _PRIOR * np.eye(len(found))])
    wanted = np.concatenate([errors, _PRIOR * (prior - values) * effects])
    step = (
        lsq_linear(matrix, wanted, ((_LEAST_SHARE * prior - values) * effects, np.inf), "bvls").x
        / effects
    )
    values = np.maximum(0, values + _DAMPING * step)
    freedom = np.diag(np.linalg.inv(matrix.T @ matrix))
    need = 100 * ((values - prior) * effects) ** 2 / freedom / (errors @ errors)
    return dict(zip(found, values.tolist(), strict=True)), dict(zip(found, need, strict=True))


def default_of(contest: Contest, cpu: Cpu, profile: CpuProfile) -> Candidate:
    spaces = contest.spaces(cpu, profile)
    return min(contest.times_ms, key=lambda c: spaces[c.template].score(c.config))


def regrets(contests: Sequence[Contest], cpu: Cpu, profile: CpuProfile) -> dict[str, list[float]]:
    """By cache mode: the time of the config that a default would be, over its contest's best."""
    found = defaultdict(list)
    for contest in contests:
        ratio = contest.times_ms[default_of(contest, cpu, profile)] / min(contest.times_ms.values())
        found["cold" if contest.cold else "warm"].append(ratio)
    return found
