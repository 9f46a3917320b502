"""What the machine did in each run, by all else that was timed in it.

A workload has three kinds of witness: its peers, the calibration kernels that were timed between
its turns, and the other workloads. They serve twice. What they agree on in one run is taken out of
the workload's noise, so that smaller shifts show. And a shift that they share is the machine's.
So is one of an unchanged kernel in a run so disturbed that even its fastest samples lie far apart.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.ndimage import median_filter

from tunecli.report.dashboard.history import Archive, Point, Track
from tunecli.report.dashboard.shifts import Shift, find_shifts, fit, noise_of, rough_noise, scatter

_NEIGHBOURS = 16  # the other workloads that are asked: those nearest in the run
_USUAL_RUNS = 15  # around a run, whose median is a witness's usual time
_MOST_SENSITIVITY = 2
_LEAST_NOISE = 0.2  # times the threshold: assuming less finds only shifts too small to matter
_CLEAR = 2.5  # standard errors by which a witness must move to count
# Neighbouring runs share their luck, so more of them soon add no evidence. Memory's speed wanders
# for weeks, so that any number of runs on each side count as one.
_MOST_RUNS, _MOST_RUNS_OF_MEMORY = 5, 1


class Timeline:
    """A track's log times in every run of the history. NaN is where it has none."""

    def __init__(self, archive: Archive, track: Track, least: float) -> None:
        self.track, self._count = track, len(archive.runs)
        timed = track.timed
        self.runs = np.array([point.run for point in timed])
        self.own = self._logs(point.low_ms for point in timed)
        self.spread = self._logs(point.spread for point in timed)
        self.compute = self._logs(point.compute_ms for point in timed)
        self.memory = self._logs(point.memory_ms for point in timed)
        names = {name for point in timed for name in point.peers_low_ms}
        self.peers = {name: self._logs(p.peers_low_ms.get(name) for p in timed) for name in names}
        self.rebuilt = np.array([False, *(archive.rebuilt(*pair) for pair in pairwise(timed))])
        # A first look, without witnesses, tells this workload's luck from its levels.
        logs = self.own[self.runs]
        self.first_shifts = find_shifts(logs, rough_noise(logs), self.rebuilt, least)
        self.luck = self.own.copy()
        self.luck[self.runs] -= fit(logs, self.first_shifts)[1]

    def _logs(self, times_ms: Iterable[float | None]) -> np.ndarray:
        logs = np.full(self._count, np.nan)
        logs[self.runs] = np.log([ms or np.nan for ms in times_ms])
        return logs


@dataclass(frozen=True)
class Excuse:
    """How much of a shift is the machine's, in log time and in the shift's direction."""

    size: float = 0
    witness: str = ""


class Witnesses:
    """Of all the timed workloads of one machine."""

    def __init__(self, archive: Archive, tracks: Sequence[Track], least: float) -> None:
        self._archive, self._least = archive, least
        self._lines = [Timeline(archive, track, least) for track in tracks]
        agreed = [self._agreed_luck(index) for index in range(len(tracks))]
        sensitivity = _sensitivity([line.luck[line.runs] for line in self._lines], agreed)
        # For each workload, what the machine added to the log time of each timed run.
        self.weather = [sensitivity * luck for luck in agreed]
        self._noises = [
            noise_of(line.luck[line.runs] - weather, len(line.first_shifts))
            for line, weather in zip(self._lines, self.weather, strict=True)
        ]

    def shifts(self, index: int) -> list[Shift]:
        line, own_noise = self._lines[index], self._noises[index]
        # An estimate from few runs is itself uncertain. Within that, be like the other workloads.
        doubt = own_noise / np.sqrt(2 * len(line.runs))
        noise = float(np.clip(np.median(self._noises), own_noise - doubt, own_noise + doubt))
        noise = max(noise, _LEAST_NOISE * self._least)
        logs = line.own[line.runs] - self.weather[index]
        return find_shifts(logs, noise, line.rebuilt, self._least)

    def excuse(self, index: int, shift: Shift, span: range, direction: float) -> Excuse:
        """`span` is the workload's timed runs from the shift before to the one after."""
        line = self._lines[index]
        runs, progress = line.runs[span], shift.progress(np.array(span))
        before, after = line.track.timed[shift.first - 1], line.track.timed[shift.last]
        rebuilt = self._archive.rebuilt(before, after)

        def move(logs: np.ndarray) -> float:
            return direction * _move(logs[runs], progress)[0]

        def clear_move(logs: np.ndarray, most_runs: int = _MOST_RUNS) -> float:
            size, error = _move(logs[runs], progress, most_runs)
            return 0 if abs(size) < _CLEAR * error else direction * size

        others = [
            other for other in self._neighbours(index) if not _rebuilt_between(other, before, after)
        ]
        others_move = _median([move(other.own) for other in others])

        def felt(own: float, of_others: list[float]) -> float:
            """Less what the other workloads saw of it too, and were not slowed by."""
            return own - np.fmax(_median(of_others) - others_move, 0)

        old, new = (self._archive.runs[point.run].libraries for point in (before, after))
        same_peers = [name for name in line.peers if old.get(name) == new.get(name)]
        peers = felt(
            _median([clear_move(line.peers[name]) for name in same_peers]),
            [
                move(other.peers[name])
                for other in others
                for name in other.peers.keys() & same_peers
            ],
        )
        compute = felt(clear_move(line.compute), [move(other.compute) for other in others])
        # Few kernels feel memory in full, so it takes other workloads that slowed down with it.
        memory = clear_move(line.memory, _MOST_RUNS_OF_MEMORY)
        if rebuilt or not np.isnan(others_move):
            memory = min(memory, np.nan_to_num(others_move))
        moves = {"its peers": peers, "a calibration kernel": np.fmax(compute, memory)}
        # A slowdown of every workload may well be ours, unless the same kernels ran.
        same_kernel = (after.code or after.source) and not rebuilt
        if np.isnan(list(moves.values())).all() and same_kernel and len(others) > 1:
            moves["the other workloads"] = others_move
        if not rebuilt:
            moves["the spread of its samples"] = clear_move(line.spread)
        excuses = [Excuse(float(size), witness) for witness, size in moves.items() if size > 0]
        return max(excuses, key=lambda excuse: excuse.size, default=Excuse())

    def _neighbours(self, index: int) -> list[Timeline]:
        """Of those that were timed in its last run or later, or else of all."""
        last = self._lines[index].runs[-1]
        others = [other for other in range(len(self._lines)) if other != index]
        others.sort(key=lambda other: (self._lines[other].runs[-1] < last, abs(other - index)))
        return [self._lines[other] for other in others[:_NEIGHBOURS]]

    def _agreed_luck(self, index: int) -> np.ndarray:
        """In each timed run, the median of how far the kinds of witness are from their usual.

        The memory calibration is not asked: it wanders far more than any kernel does.
        """
        line = self._lines[index]
        kinds = [
            _medians([other.luck for other in self._neighbours(index)], line.runs),
            _medians([_from_usual(logs) for logs in line.peers.values()], line.runs),
            _from_usual(line.compute)[line.runs],
        ]
        return np.nan_to_num(_medians(kinds, np.arange(len(line.runs))))


def _rebuilt_between(line: Timeline, before: Point, after: Point) -> bool:
    return bool(line.rebuilt[(line.runs > before.run) & (line.runs <= after.run)].any())


def _median(values: list[float]) -> float:
    """Of those that are known, or NaN."""
    known = [value for value in values if not np.isnan(value)]
    return float(np.median(known)) if known else np.nan


def _medians(series: list[np.ndarray], at: np.ndarray) -> np.ndarray:
    """Place by place, of the series that have a value there."""
    if not series:
        return np.full(len(at), np.nan)
    ordered = np.sort(np.array(series)[:, at], axis=0)  # NaN comes last
    known, places = np.sum(~np.isnan(ordered), axis=0), np.arange(len(at))
    return (ordered[(known - 1) // 2, places] + ordered[known // 2, places]) / 2


def _from_usual(logs: np.ndarray) -> np.ndarray:
    known, deviations = ~np.isnan(logs), logs.copy()
    deviations[known] -= median_filter(logs[known], size=_USUAL_RUNS, mode="mirror")
    return deviations


def _sensitivity(own: list[np.ndarray], agreed: list[np.ndarray]) -> float:
    """How much of its witnesses' luck a workload of this machine shares, by least squares."""
    ours, theirs = np.concatenate(own), np.concatenate(agreed)
    if not theirs.any():
        return 0
    return float(np.clip(ours @ theirs / (theirs @ theirs), 0, _MOST_SENSITIVITY))


def _move(logs: np.ndarray, progress: np.ndarray, most_runs: int = 1) -> tuple[float, float]:
    """How far a witness moved along with a shift, and the standard error. NaN if it cannot tell."""
    known = ~np.isnan(logs)
    logs, progress = logs[known], progress[known]
    if not known.any() or np.ptp(progress) < 0.5:
        return np.nan, np.nan
    logs, progress = logs - logs.mean(), progress - progress.mean()
    weight = progress @ progress  # half the runs on each side, where the sides are equal
    size = progress @ logs / weight
    return size, scatter(logs - size * progress) / np.sqrt(min(weight, most_runs / 2))
