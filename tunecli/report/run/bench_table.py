"""The results of `bench` for the terminal."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from tunecli.core.results import Result, Results, Timing
from tunecli.report.parts import part_tables
from tunecli.report.screen import show
from tunecli.report.table import Table
from tunecli.report.text import EFFECTIVE, failure, figure, machine_label, printable


def _time(timing: Timing | None) -> str:
    if timing is None:
        return ""
    return figure(timing.median_ms) if timing.median_ms else timing.status


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}×" if ratio else ""


def progress_line(result: Result) -> str:
    line = f"{result.name}: {_time(result)}"
    if result.median_ms:
        line += " ms"
    if result.ratio:
        line += f", {_ratio(result.ratio)} the fastest peer"
    return printable(line)


def _rate(result: Result) -> str:
    if not (result.flops and result.median_ms):
        return ""
    gflops = figure(result.flops / result.median_ms / 1e6)
    return f"{gflops}*" if result.effective else gflops


def _row(result: Result, peers: Sequence[str]) -> list[str]:
    untuned = "" if result.tuned else "(untuned default)"
    return [
        result.name,
        _time(result),
        _rate(result),
        "" if result.error is None else f"{result.error:.1e}",
        *(_time((result.peers or {}).get(peer)) for peer in peers),
        _ratio(result.ratio),
        f"{result.template} {untuned}".strip() if result.template else "",
    ]


def _classes(results: Sequence[Result]) -> list[list[object]]:
    """A class is the part of a name before its first dot."""
    ratios: dict[str, list[float]] = defaultdict(list)
    for result in results:
        if result.ratio and "." in result.name:
            ratios[result.name.partition(".")[0]].append(result.ratio)
    groups = [*ratios.items(), ("(all)", [result.ratio for result in results if result.ratio])]
    return [
        [name, len(values), *(_ratio(of(values)) for of in (statistics.geometric_mean, min, max))]
        for name, values in groups
        if values
    ]


def _notes(results: Results) -> list[str]:
    notes = [machine_label(results.machine, results.cache)]
    if any(result.effective and result.median_ms for result in results.results):
        notes.append(f"* effective: {EFFECTIVE}")
    notes += [f"{peer} {text}" for peer, text in (results.caveats or {}).items()]
    for result in results.results:
        if result.status not in ("ok", "built"):
            notes.append(f"{result.name}: tunecli: {failure(result.status, result.message)}")
        for peer, timing in (result.peers or {}).items():
            if timing.status != "ok" and timing.message:
                notes.append(f"{result.name}: {peer}: {timing.status}: {timing.message}")
    return notes


def print_results(results: Results) -> None:
    peers = list(dict.fromkeys(name for result in results.results for name in result.peers or ()))
    figures = ["ms", "GFLOP/s", "error", *peers, "ratio"]
    headings = ["workload", *(f">{heading}" for heading in figures), "template"]
    rows = [_row(result, peers) for result in results.results]
    styles = ["" if result.status in ("ok", "built") else "red" for result in results.results]
    show(Table(headings, rows, styles).without_empty_columns())
    for result in results.results:
        if result.parts:
            for table in part_tables(result.name, result.parts):
                show("", table)
    if len(rows) > 1 and (classes := _classes(results.results)):
        show("", Table(["class", ">workloads", ">geometric mean", ">least", ">most"], classes))
    show(*_notes(results))
