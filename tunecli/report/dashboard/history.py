"""Reading a folder of `bench --json` files into a track for each workload and machine."""

import logging
import re
import statistics
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.core.errors import InputError
from tunecli.core.results import Result, Results, Timing, read_results, seconds_of
from tunecli.report.regression.verdicts import differences, kernel_differences
from tunecli.report.text import machine_label


@dataclass(frozen=True)
class BenchRun:
    path: Path
    file: str  # within the history
    seconds: float | None
    commit: str | None
    libraries: dict[str, str]  # versions by name
    peers: frozenset[str]
    names: frozenset[str]  # of its workloads
    partial: bool  # it says that it ran with --only

    @property
    def short_name(self) -> str:
        return self.commit[:8] if self.commit else self.file

    def toolchain(self) -> dict[str, str]:
        """The libraries that our kernels are made and run with."""
        return {name: version for name, version in self.libraries.items() if name not in self.peers}


@dataclass(frozen=True, slots=True)
class Point:
    """One workload in one run, without its samples: a long history has hundreds of megabytes.

    Medians are what `bench` prints. Trends go by *low* times, the tenth percentile of the samples:
    noise only adds time, and a busy machine can multiply the median while the low time stays.
    """

    run: int
    status: str
    message: str | None
    median_ms: float | None
    low_ms: float | None
    spread: float  # the lower quartile over the low time: near 1, unless few samples ran in peace
    compute_ms: float | None  # the low times of the two calibration kernels
    memory_ms: float | None
    peers_ms: dict[str, float]
    peers_low_ms: dict[str, float]
    peer_failures: dict[str, str]  # the status of each peer that has no time
    template: str | None
    config: dict[str, Any] | None
    source: str | None
    code: str | None

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "built")


@dataclass
class Track:
    """One definition of one workload on one machine: all that may be compared."""

    machine: str
    name: str
    key: str | None
    op: str
    points: list[Point] = field(default_factory=list)

    @cached_property
    def timed(self) -> list[Point]:
        return [point for point in self.points if point.median_ms]

    @cached_property
    def logs(self) -> np.ndarray:
        """The log of the low time of each timed run."""
        return np.log([point.low_ms or np.nan for point in self.timed])


@dataclass(frozen=True)
class Archive:
    runs: list[BenchRun]  # the oldest first
    tracks: list[Track]
    _read: dict[int, Results] = field(default_factory=dict)

    def result(self, track: Track, point: Point) -> Result:
        """All that the point's file holds of it."""
        if point.run not in self._read:
            self._read[point.run] = read_results(self.runs[point.run].path)
        results = reversed(self._read[point.run].results)
        return next(r for r in results if (r.name, r.key) == (track.name, track.key))

    def upgrades(self, before: Point, after: Point) -> list[str]:
        old, new = self.runs[before.run].toolchain(), self.runs[after.run].toolchain()
        return differences(old, new, ignored=old.keys() ^ new.keys())

    def rebuilt(self, before: Point, after: Point) -> bool:
        """Whether anything of ours is known to differ: the kernel, or what it runs on."""
        if kernel_differences(before, after):
            return True
        same_libraries = self.runs[before.run].libraries == self.runs[after.run].libraries
        return not same_libraries and bool(self.upgrades(before, after))


def read_archive(folder: Path, skip_bad: bool = False) -> Archive:
    """Runs are in the order of their `time`, and of their file names where that does not tell."""
    loaded = []
    for path in _files(folder):
        try:
            results = read_results(path)
            loaded.append((_run(folder, path, results), _points(results)))
        except InputError as error:
            if not skip_bad:
                raise InputError(f"{error}\nRemove that file, or pass --skip-bad") from error
            logging.getLogger(__name__).warning("skipped: %s", error)
    loaded.sort(key=lambda entry: entry[0].seconds or 0)
    tracks: dict[tuple[Any, ...], Track] = {}
    for number, (_, points) in enumerate(loaded):
        for identity, point in points.items():
            if identity not in tracks:
                tracks[identity] = Track(*identity)
            tracks[identity].points.append(replace(point, run=number))
    if not tracks:
        raise InputError(f"{folder} holds no results: put files of `tunecli bench --json` there")
    return Archive([run for run, _ in loaded], list(tracks.values()))


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder: give one of `tunecli bench --json` files")

    def natural(path: Path) -> str:  # run-9 before run-10
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))

    found = (path.relative_to(folder) for path in folder.rglob("*.json"))
    shown = (path for path in found if not any(part.startswith(".") for part in path.parts))
    return [folder / path for path in sorted(shown, key=natural)]


def _run(folder: Path, path: Path, results: Results) -> BenchRun:
    return BenchRun(
        path=path,
        file=str(path.relative_to(folder)),
        seconds=seconds_of(results, path),
        commit=results.commit,
        libraries=results.libraries or {"tvm": str(results.machine.get("tvm", ""))},
        peers=frozenset(peer for result in results.results for peer in result.peers or ()),
        names=frozenset(result.name for result in results.results),
        partial=bool(results.only),
    )


def _points(results: Results) -> dict[tuple[Any, ...], Point]:
    """By the identity of their tracks. A new TVM is a cause of steps, so it stays within one."""
    machine = results.machine | {"tvm": None}
    return {
        (machine_label(machine, r.cache or results.cache), r.name, r.key, r.op): _point(r)
        for r in results.results
    }


def _low(samples: list[float] | float | None) -> float | None:
    if isinstance(samples, list):
        return sorted(samples)[len(samples) // 10] if samples else None
    return samples


def _median_ms(timing: Timing) -> float | None:
    if timing.status != "ok":
        return None
    return timing.median_ms or (statistics.median(timing.samples_ms) if timing.samples_ms else None)


def _low_ms(timing: Timing) -> float | None:
    return _low(timing.samples_ms) or timing.median_ms if timing.status == "ok" else None


def _point(result: Result) -> Point:
    peers, samples = result.peers or {}, sorted(result.samples_ms or ())
    return Point(
        run=0,  # known once all are read
        status=result.status,
        message=result.message,
        median_ms=_median_ms(result),
        low_ms=_low_ms(result),
        spread=samples[len(samples) // 4] / samples[len(samples) // 10] if samples else 1,
        compute_ms=_low(result.calibration_ms),
        memory_ms=_low(result.memory_calibration_ms),
        peers_ms={name: ms for name, peer in peers.items() if (ms := _median_ms(peer))},
        peers_low_ms={name: ms for name, peer in peers.items() if (ms := _low_ms(peer))},
        peer_failures={name: peer.status for name, peer in peers.items() if peer.status != "ok"},
        template=result.template,
        config=result.config,
        source=result.source,
        code=result.code,
    )
