"""A folder of `bench --json` files as a trend for each workload and machine."""

import logging
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunecli.core.errors import InputError
from tunecli.core.results import Result, Timing, read_results
from tunecli.report.dashboard.steps import CONFIRMING_RUNS, Level, find_levels
from tunecli.report.regression.verdicts import differences
from tunecli.report.run.lines import against_fastest, seconds_of
from tunecli.report.text import machine_label

# The worst first.
STATES = ("failing", "slower", "suspect", "missing", "steady", "faster", "untimed", "retired")


class Run(NamedTuple):
    file: str
    seconds: float | None
    commit: str | None
    toolchain: dict[str, Any]  # versions by name


class Point(NamedTuple):
    """One workload in one run."""

    run: int
    status: str
    message: str | None
    median_ms: float | None
    calibrations_ms: list[float | None]  # of the arithmetic kernel, and of the memory one
    ratios: dict[str, float]  # each peer's time over ours
    template: str | None
    source: str | None
    config: dict[str, Any] | None

    @property
    def ratio(self) -> float:
        return against_fastest(self.ratios)


@dataclass(frozen=True)
class Step:
    run: int  # the first at the new level
    last_before: int
    before_ms: float
    after_ms: float
    causes: list[str]
    confirmed: bool
    drift: bool  # a calibration kernel moved with it, so the cause is the machine

    @property
    def ratio(self) -> float:
        return self.after_ms / self.before_ms


@dataclass(frozen=True)
class Trend:
    name: str
    op: str
    machine: str
    points: list[Point]
    timed: list[Point]  # those with a time, which `levels` index
    levels: list[Level]
    noise: float
    steps: list[Step]
    state: str
    change: float | None  # the ratio of times behind a state of slower, suspect or faster


@dataclass(frozen=True)
class History:
    runs: list[Run]  # the oldest first
    trends: list[Trend]  # the worst first


def read_history(folder: Path, threshold: float, skip_bad: bool = False) -> History:
    """Runs are in the order of their `time`, and of their file names where that does not tell."""
    loaded = []
    for path in _files(folder):
        try:
            results = read_results(path)
            toolchain = results.libraries or {"tvm": str(results.machine.get("tvm", ""))}
            name = str(path.relative_to(folder))
            run = Run(name, seconds_of(results, path), results.commit, toolchain)
        except InputError as error:
            if not skip_bad:
                raise InputError(f"{error}\nRemove that file, or pass --skip-bad") from error
            logging.getLogger(__name__).warning("skipped: %s", error)
            continue
        # A new TVM is a cause of steps, and so stays within a trend.
        machine = machine_label(results.machine | {"tvm": None}, results.cache)
        points = [((r.name, r.key, r.op), _point(r)) for r in results.results]
        loaded.append((run, machine, points))
    loaded.sort(key=lambda entry: entry[0].seconds or 0)
    runs = [run for run, _, _ in loaded]
    series: dict[tuple[Any, ...], list[Point]] = defaultdict(list)
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, (_, machine, points) in enumerate(loaded):
        numbers[machine].append(number)
        for identity, point in points:
            series[machine, *identity].append(Point(number, *point))
    if not series:
        raise InputError(f"{folder} holds no results: put files of `tunecli bench --json` there")
    trends = [
        _trend(name, op, machine, points, runs, numbers[machine], threshold)
        for (machine, name, _, op), points in series.items()
    ]
    trends.sort(key=lambda trend: (STATES.index(trend.state), -(trend.change or 1), trend.name))
    return History(runs, trends)


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder: give one of `tunecli bench --json` files")

    def natural(path: Path) -> str:  # run-9 before run-10
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))

    found = (path.relative_to(folder) for path in folder.rglob("*.json"))
    shown = (path for path in found if not any(part.startswith(".") for part in path.parts))
    return [folder / path for path in sorted(shown, key=natural)]


def _median_ms(timing: Timing) -> float | None:
    if timing.status != "ok":
        return None
    return timing.median_ms or (statistics.median(timing.samples_ms) if timing.samples_ms else None)


def _point(result: Result) -> tuple[Any, ...]:
    """A `Point` but for its run's number."""
    ours = _median_ms(result)
    peers = {name: _median_ms(peer) for name, peer in (result.peers or {}).items()}
    ratios = {name: theirs / ours for name, theirs in peers.items() if theirs and ours}
    probes = result.calibration_ms, result.memory_calibration_ms
    calibrations = [
        statistics.median(p) if p and isinstance(p, list) else p or None for p in probes
    ]
    chosen = result.template, result.source, result.config
    return result.status, result.message, ours, calibrations, ratios, *chosen


def _trend(
    name: str,
    op: str,
    machine: str,
    points: list[Point],
    runs: list[Run],
    machine_runs: list[int],
    threshold: float,
) -> Trend:
    timed = [point for point in points if point.median_ms]
    times = np.array([point.median_ms for point in timed])
    levels, noise = find_levels(times, threshold) if timed else ([], 0.0)
    steps = [_step(timed, *pair, runs, threshold) for pair in pairwise(levels)]
    state, change = _standing([step for step in steps if not step.drift], threshold)
    if points[-1].run != machine_runs[-1]:
        state, change = "missing" if points[-1].run == machine_runs[-2] else "retired", None
    elif not points[-1].median_ms:
        state, change = "untimed" if points[-1].status in ("ok", "built") else "failing", None
    return Trend(name, op, machine, points, timed, levels, noise, steps, state, change)


def _step(timed: list[Point], old: Level, new: Level, runs: list[Run], threshold: float) -> Step:
    before, after = timed[new.start - 1], timed[new.start]
    was, now = runs[before.run].toolchain, runs[after.run].toolchain
    causes = differences(was, now, ignored=was.keys() ^ now.keys())
    if before.template != after.template:
        causes.append(f"template {before.template} → {after.template}")
    else:
        causes += ["the template's source"] * (before.source != after.source)
        causes += differences(before.config or {}, after.config or {})
    moved, drift = np.log(new.median_ms / old.median_ms), False
    for probe in range(len(before.calibrations_ms)):
        sides = [
            [
                ms
                for point in timed[level.start : level.stop]
                if (ms := point.calibrations_ms[probe])
            ]
            for level in (old, new)
        ]
        if all(sides):  # a kernel feels the machine at most as much as a calibration kernel does
            machine = np.log(np.median(sides[1]) / np.median(sides[0])) * np.sign(moved)
            drift |= bool(abs(moved) - machine < min(np.log1p(threshold), abs(moved) / 2))
    confirmed = new.stop - new.start >= CONFIRMING_RUNS
    return Step(after.run, before.run, old.median_ms, new.median_ms, causes, confirmed, drift)


def _standing(steps: list[Step], threshold: float) -> tuple[str, float | None]:
    """Slower means slower than at its best, so a regression stays until it is wholly mended."""
    loss = lasting_loss = overall = 1.0
    for step in steps:
        loss, overall = max(loss * step.ratio, 1), overall * step.ratio
        if step.confirmed:
            lasting_loss = loss
    if loss >= 1 + threshold:
        return "slower" if lasting_loss >= 1 + threshold else "suspect", loss
    return ("faster", overall) if overall * (1 + threshold) <= 1 else ("steady", None)
