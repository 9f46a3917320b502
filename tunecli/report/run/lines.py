"""Reading logs and results into columns. A `Record` for each line would take several times as long.

A *series* is one computation on one machine in one cache mode: all that may be compared.
"""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tunecli.core.errors import InputError
from tunecli.core.log import read_lines
from tunecli.core.results import Result, read_results, seconds_of
from tunecli.report.text import machine_label

_PHASES = ("build", "check", "time")
_SECONDS = tuple(f"{phase}_s" for phase in _PHASES)
_WORDS = ("kind", "template", "source", "status")
_FLAGS = ("default", "effective", "exhausted")
_NUMBERS = (
    "time",
    "elapsed_s",
    "median_ms",
    "error",
    "estimate_ms",
    "predicted_ms",
    "packed_bytes",
)
_OPTIONAL = ("message", *_FLAGS, *_NUMBERS)
_COLUMNS = ("series", *_WORDS, "config", "candidate", "samples_ms", "rivals", *_OPTIONAL, *_SECONDS)
_words_of = itemgetter(*_WORDS)


@dataclass
class Series:
    number: int
    key: str
    machine: str  # with the cache mode
    hardware: str  # without it, as a roofline is measured
    flops: float = np.nan
    bytes: float = np.nan
    names: dict[str, tuple[str, int]] = field(default_factory=dict)  # each one's op and count
    benches: list[tuple[float, Result]] = field(default_factory=list)  # with the time of each
    origin: dict[str, list[str]] = field(default_factory=dict)  # the names in each file, of late
    ever_listed: set[str] = field(default_factory=set)

    def note_origin(self, origin: dict[str, list[str]]) -> None:
        self.origin |= origin
        self.ever_listed.update(*origin.values())

    def drop_former_names(self) -> None:
        """A workload that its file has renamed must not be in the total twice."""
        former = self.ever_listed.difference(*self.origin.values())
        self.names = {n: v for n, v in self.names.items() if n not in former} or self.names


class ReportLines:
    """All that some logs and `--json` files hold."""

    def __init__(self, logs: Sequence[Path], results: Sequence[Path]) -> None:
        self.series: list[Series] = []
        self.rooflines: dict[str, tuple[float, float]] = {}  # GFLOP/s and GB/s, by hardware
        self._found: dict[tuple[Any, ...], Series] = {}
        self._cells: list[Any] = []  # row after row: an object for each would keep the GC busy
        for path in {os.path.realpath(path): path for path in logs}.values():
            self._read_log(path)
        for path in results:
            self._read_results(path)
        for series in self.series:
            series.benches.sort(key=itemgetter(0))
            series.drop_former_names()
        self.measurements = _frame(self._cells, merged=len(logs) > 1)

    def _read_log(self, path: Path) -> None:
        measured, damaged = 0, []
        for line in read_lines(path):
            try:
                if (kind := line["kind"]) in ("trial", "retime", "best"):
                    self._add_record(line)
                    measured += 1
                elif kind == "bench":
                    result = Result.model_validate(line["result"])
                    conditions = line["machine"], line["cache"], float(line["time"])
                    origin = _origin(line)
                    self._add_result(*conditions, result).note_origin(origin)
                    measured += 1
                    self._add_roofline(line["machine"], line.get("roofline"))
                elif kind == "roofline":
                    self._add_roofline(line["machine"], line)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                damaged.append(repr(error).partition("\n")[0])
        if not measured:
            cause = (
                f"its records are damaged ({damaged[0]})" if damaged else "it is empty or cut off"
            )
            raise InputError(f"{path} holds no measurement: {cause}. `tunecli tune` writes a log")
        if damaged:
            logging.getLogger(__name__).warning(
                "%s: skipped %d damaged records, the first for %s", path, len(damaged), damaged[0]
            )

    def _read_results(self, path: Path) -> None:
        results = read_results(path)
        if not results.results:
            raise InputError(f"{path} holds no results: `tunecli bench --json` writes them")
        time = seconds_of(results, path) or path.stat().st_mtime
        for result in results.results:
            self._add_result(results.machine, results.cache, time, result)
        self._add_roofline(results.machine, results.roofline)

    def _add_record(self, line: dict[str, Any]) -> None:
        workload, words, config = line["workload"], _words_of(line), line["config"]
        samples, rivals = tuple(line["samples_ms"]), tuple(line.get("rivals", ()))
        if set(map(type, words + rivals)) != {str} or not math.isfinite(sum(samples)):
            raise ValueError("a field has the wrong type")
        name, named = str(workload["name"]), (str(workload["op"]), int(workload.get("count", 1)))
        candidate = hash((line["template"], frozenset(config.items())))
        optional = *map(line.get, _OPTIONAL), *map(line.get("seconds", {}).get, _PHASES)
        work = float(line["flops"]), float(line["bytes"])
        origin = line.get("origin") and _origin(line)
        series = self._series(line["key"], line["machine"], line["cache"])
        series.names[name] = named
        if origin:
            series.note_origin(origin)
        series.flops, series.bytes = work
        self._cells += (series.number, *words, config, candidate, samples, rivals, *optional)

    def _add_result(
        self, machine: dict[str, Any], cache: str, time: float, result: Result
    ) -> Series:
        series = self._series(result.key or result.name, machine, cache)
        series.names[result.name] = (result.op, result.count)
        series.flops, series.bytes = result.flops or series.flops, result.bytes or series.bytes
        series.benches.append((time, result))
        return series

    def _add_roofline(self, machine: dict[str, Any], roofline: dict[str, Any] | None) -> None:
        if roofline:
            peaks = float(roofline.get("gflops", 0)), float(roofline.get("gbytes_per_s", 0))
            if all(0 < peak < np.inf for peak in peaks):
                self.rooflines[machine_label(machine, "")] = peaks

    def _series(self, key: str, machine: dict[str, Any], cache: str) -> Series:
        spelling = (key, cache, *machine, *map(str, machine.values()))
        if spelling not in self._found:  # a label is too slow to make for every line
            label = machine_label(machine, cache)
            new = Series(len(self.series), str(key), label, machine_label(machine, ""))
            self._found[spelling] = self._found.setdefault((key, label), new)
            if self._found[spelling] is new:
                self.series.append(new)
        return self._found[spelling]


def _origin(line: dict[str, Any]) -> dict[str, list[str]]:
    return {file: list(map(str, names)) for file, names in (line.get("origin") or {}).items()}


def _frame(cells: list[Any], merged: bool) -> pd.DataFrame:
    table = np.fromiter(cells, object, len(cells)).reshape(-1, len(_COLUMNS))
    frame = pd.DataFrame(table, columns=_COLUMNS, dtype=object)
    for name in (*_NUMBERS, *_SECONDS):
        frame[name] = pd.to_numeric(frame[name], errors="coerce").astype(float)
    frame = frame.astype({"series": int, "candidate": int} | dict.fromkeys(_FLAGS, bool))
    timed = (frame.status == "ok") & (frame.median_ms > 0) & np.isfinite(frame.median_ms)
    frame["median_ms"] = frame.median_ms.where(timed)
    if merged:
        frame = frame.sort_values("time", kind="stable", ignore_index=True)
    frame["current"] = _current(frame)
    return frame


def _current(frame: pd.DataFrame) -> np.ndarray:
    """Whether each line is of a template source that no later line of its series has replaced."""
    pairs = frame.drop_duplicates(["series", "template", "source"], keep="last")
    sources: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for series, template, source in zip(pairs.series, pairs.template, pairs.source, strict=True):
        sources[series].append((template, source))
    kept = set()
    for series, seen in sources.items():
        newest = dict(seen)  # built-in templates share a source; a plugin has its own
        replaced = {source for name, source in seen if source != newest[name]} - {seen[-1][1]}
        kept |= {(series, *pair) for pair in newest.items() if pair[1] not in replaced}
    lines = zip(frame.series.tolist(), frame.template.tolist(), frame.source.tolist(), strict=True)
    return np.array([line in kept for line in lines], dtype=bool)
