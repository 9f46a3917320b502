"""Each track's changes, what caused them, and the state that they leave it in."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tunecli.report.dashboard.absence import Absence, absences
from tunecli.report.dashboard.history import Archive, Point, Track, read_archive
from tunecli.report.dashboard.shifts import CONFIRMING_RUNS, Shift, fit, noise_of
from tunecli.report.dashboard.witnesses import Excuse, Witnesses
from tunecli.report.regression.verdicts import kernel_differences

# With their meanings, the worst first.
STATES = {
    "failing": "Failed in its latest run",
    "slower": "Slower than at its best level",
    "suspect": f"Slower, but in fewer than {CONFIRMING_RUNS} runs so far",
    "missing": "Not in the latest run, which was whole",
    "steady": "At the level where it began",
    "faster": "Faster than at first",
    "untimed": "Built, but not run",
    "retired": "No longer run",
}
ALARMS = ("failing", "slower", "suspect")

_ALARM_OUTLASTS = 3  # whole runs without the workload, since one may only look whole


@dataclass(frozen=True)
class Change:
    """A step, or a creep over several runs."""

    before: Point  # the last at the old level
    first: Point  # the first that is not
    after: Point  # the first at the new level
    before_ms: float
    after_ms: float
    ratio: float  # of those times, without the machine's part: 1 if it is all the machine's
    witness: str  # what shows the machine's part, if it has one
    causes: list[str]
    confirmed: bool
    large: bool  # it passes the threshold

    @property
    def is_creep(self) -> bool:
        return self.first is not self.after

    @property
    def tone(self) -> str:
        """The name of its colour on the page."""
        if self.ratio == 1:
            return "quiet"
        if self.ratio < 1:
            return "good"
        return "bad" if self.confirmed else "warn"


@dataclass
class Trend:
    track: Track
    absence: Absence
    changes: list[Change] = field(default_factory=list)
    level_ms: float | None = None  # the latest
    noise: float = 0  # the standard deviation of log time about its levels
    weather: float = 0  # what the machine added to the last run's log time, over the one before
    state: str = "steady"
    ratio: float | None = None  # of times, behind a state of slower, suspect or faster
    behind: list[Change] = field(default_factory=list)  # the changes that make up that ratio


@dataclass(frozen=True)
class Overview:
    archive: Archive
    threshold: float
    trends: list[Trend]  # the worst first


def read_overview(folder: Path, threshold: float, skip_bad: bool = False) -> Overview:
    return overview_of(read_archive(folder, skip_bad), threshold)


def overview_of(archive: Archive, threshold: float) -> Overview:
    by_machine = defaultdict(list)
    for track in archive.tracks:
        by_machine[track.machine].append(track)
    trends, least = [], math.log1p(threshold)
    for tracks in by_machine.values():
        away = absences(archive.runs, tracks, len(by_machine))
        found = [Trend(track, absence) for track, absence in zip(tracks, away, strict=True)]
        if timed := [trend for trend in found if trend.track.timed]:
            witnesses = Witnesses(archive, [trend.track for trend in timed], least)
            for index, trend in enumerate(timed):
                _find_changes(trend, archive, witnesses, index, least)
        trends += found
    for trend in trends:
        _settle_state(trend, threshold)
    order = list(STATES)
    trends.sort(key=lambda trend: (order.index(trend.state), -(trend.ratio or 1), trend.track.name))
    return Overview(archive, threshold, trends)


def _find_changes(
    trend: Trend, archive: Archive, witnesses: Witnesses, index: int, least: float
) -> None:
    """The witnesses say where the time shifted. By how much is read from the times as they are."""
    timed, logs, shifts = trend.track.timed, trend.track.logs, witnesses.shifts(index)
    levels, fitted = fit(logs, shifts)
    trend.level_ms, trend.noise = math.exp(levels[-1]), noise_of(logs - fitted, len(shifts))
    trend.weather = float(np.diff(witnesses.weather[index][-2:]).sum())
    around = [Shift(0, 0), *shifts, Shift(len(timed), len(timed))]
    for number, shift in enumerate(shifts):
        span = range(around[number].last, around[number + 2].first)
        old, new = levels[number : number + 2]
        excuse = witnesses.excuse(index, shift, span, np.sign(new - old))
        own, witness = _own_part(abs(new - old), excuse, least)
        before, after = timed[shift.first - 1], timed[shift.last]
        change = Change(
            before=before,
            first=timed[shift.first],
            after=after,
            before_ms=math.exp(old),
            after_ms=math.exp(new),
            ratio=math.exp(math.copysign(own, new - old)),
            witness=witness,
            causes=[*archive.upgrades(before, after), *kernel_differences(before, after)],
            confirmed=len(timed) - shift.first >= CONFIRMING_RUNS,
            large=bool(abs(new - old) >= least),
        )
        trend.changes.append(change)


def _own_part(size: float, excuse: Excuse, least: float) -> tuple[float, str]:
    """Of a shift in log time. A part that is small, and under half of it, is within the noise."""
    slight = min(least, size / 2)
    if size - excuse.size < slight:
        return 0, excuse.witness
    return (size, "") if excuse.size < slight else (size - excuse.size, excuse.witness)


def _settle_state(trend: Trend, threshold: float) -> None:
    last, absence = trend.track.points[-1], trend.absence
    if last.failed:
        trend.state = "failing"
    elif not last.median_ms:
        trend.state = "untimed"
    else:
        trend.state, trend.ratio, trend.behind = _standing(trend.changes, threshold)
    outlasts = _ALARM_OUTLASTS if trend.state in ALARMS else 0
    if absence.retired_because or absence.whole_runs > outlasts:
        gone = absence.retired_because or absence.whole_runs > 1
        trend.state, trend.ratio, trend.behind = "retired" if gone else "missing", None, []


def _standing(changes: list[Change], threshold: float) -> tuple[str, float | None, list[Change]]:
    """Slower means slower than at its best, so a regression stays until it is wholly mended."""
    ours = [change for change in changes if change.ratio != 1]
    losses: list[Change] = []  # since its best level. Only a large change begins a loss
    for change in ours:
        if losses or change.large:
            losses.append(change)
        if _product(losses) <= 1:
            losses = []
    if _product(losses) >= 1 + threshold:
        lasting = _product([change for change in losses if change.confirmed])
        return "slower" if lasting >= 1 + threshold else "suspect", _product(losses), losses
    if _product(ours) * (1 + threshold) <= 1:
        return "faster", _product(ours), ours
    return "steady", None, []


def _product(changes: list[Change]) -> float:
    return math.prod(change.ratio for change in changes)
