"""The frames as sentences and tables for people, for the terminal, Markdown and the page."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tunecli.core.results import Part
from tunecli.report.parts import part_findings, part_tables
from tunecli.report.run.frames import Report, Row, peer_columns
from tunecli.report.table import Number, Table, milliseconds, ratio, share
from tunecli.report.text import EFFECTIVE, counted, figure, gist, knob_values

_EFFECTIVE = f"eff. is effective, {EFFECTIVE}. It may pass the roofline."
_NAMED = 3  # workloads in one sentence


@dataclass(frozen=True)
class ReportSection:
    """All about one machine, since times compare only within one."""

    machine: str
    summary: str
    findings: list[str]  # what a reader should know at a glance
    tables: list[Table]
    appendix: list[Table]  # what matters least, and so comes after a page's plots


@dataclass(frozen=True)
class _Column:
    heading: str  # as in a `Table`
    field: str
    show: Callable[[Any], object] = str

    def cell(self, row: Row) -> object:
        value = row.get(self.field)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            return None
        if self.field == "gflops" and row["effective"]:
            return Number(f"{figure(value)} eff.", value)
        return self.show(value)


def ranked(workloads: pd.DataFrame) -> pd.DataFrame:
    """The largest share first, with a `label`: the name, and its key where it has several."""
    shared = workloads.duplicated(["workload", "machine"], keep=False)
    keyed = workloads.workload + " (" + workloads.key.str[:6] + ")"
    labelled = workloads.assign(label=workloads.workload.mask(shared, keyed))
    return labelled.sort_values("share", ascending=False, kind="stable")


def sections(report: Report) -> list[ReportSection]:
    workloads = ranked(report.workloads)
    return [
        _section(report, workloads[workloads.machine == total["machine"]], total)
        for total in _rows(report.totals)
    ]


def footnotes(report: Report) -> list[str]:
    return [_EFFECTIVE, *report.notes] if report.workloads.effective.any() else report.notes


def _rows(frame: pd.DataFrame) -> list[Row]:
    return frame.to_dict("records")  # type: ignore[return-value]


def _section(report: Report, workloads: pd.DataFrame, total: Row) -> ReportSection:
    rows = _rows(workloads)
    failed = [row for row in rows if row["status"] not in ("ok", "built")]
    working = [row for row in rows if row["status"] in ("ok", "built")]
    footer = total | {"label": "Total"} if workloads["count"].sum() > 1 else None
    peers = [
        _Column(f">{name}".replace("_", " ", 1), name, ratio) for name in peer_columns(workloads)
    ]
    # In the order of the workloads, each computation under its first name.
    labels = workloads.drop_duplicates("key")[["key", "machine", "label"]]
    trials = _rows(labels.merge(report.failures))
    models = _models(labels.merge(report.parts))
    tables = [
        _table("Failed workloads", _FAILED, failed),
        _table("Where the time goes", _TIME, working, footer),
        *(table for model in models.items() for table in part_tables(*model)),
        _table("Winning configs", _WINNERS, [row for row in working if pd.notna(row["template"])]),
        _table("Would more tuning help?", _OUTLOOK, _with_outlook(working)),
        _table("Against peers", [_NAME, *peers], [r for r in rows if r["ratio"] > 0], footer),
    ]
    findings = _findings(working, failed)
    findings += [finding for model in models.items() for finding in part_findings(*model)]
    return ReportSection(
        machine=total["machine"],
        summary=_summary(total),
        findings=findings,
        tables=[table for table in tables if table.rows],
        appendix=[_table("Failed trials", _FAILED_TRIALS, trials)] if trials else [],
    )


def _models(parts: pd.DataFrame) -> dict[str, list[Part]]:
    """The nodes of each whole model, by its label."""
    models = {}
    for label, nodes in parts.groupby("label", sort=False):
        fields = nodes[list(Part.model_fields)].astype(object)
        models[str(label)] = [Part(**row) for row in _rows(fields.where(fields.notna(), None))]
    return models


def _with_outlook(rows: list[Row]) -> list[Row]:
    return [row for row in rows if pd.notna(row["more_tuning"])]


def _summary(total: Row) -> str:
    text = f"{total['timed']} of {counted(total['workloads'], 'workload')} timed"
    if total["trials"]:
        text += f", {counted(total['trials'], 'trial')}"
    if total["tuning_s"] > 0:
        text += f" in {figure(total['tuning_s'])} s"
    if total["peak_gflops"] > 0:
        peaks = figure(total["peak_gflops"]), figure(total["peak_gbytes_per_s"])
        text += ". Measured roofline: {} GFLOP/s, {} GB/s".format(*peaks)
    return text + "."


def _names(rows: list[Row]) -> str:
    names = ", ".join(row["label"] for row in rows[:_NAMED])
    return f"{names} and {len(rows) - _NAMED} more" if len(rows) > _NAMED else names


def _findings(working: list[Row], failed: list[Row]) -> list[str]:
    findings = [f"Failed: {_names(failed)}."] if failed else []
    timed = [row for row in working if row["share"] > 0]
    if len(timed) > 1:
        largest = ", ".join(f"{row['label']} {share(row['share'])}" for row in timed[:_NAMED])
        findings.append(f"Most time: {largest}.")
    judged = _with_outlook(timed)
    for verdict, words in ("likely", "is likely to help"), ("possibly", "may help"):
        if rows := [row for row in judged if row["more_tuning"] == verdict]:
            part = share(sum(row["share"] for row in rows))
            return [*findings, f"More tuning {words} {_names(rows)}: {part} of the time."]
    return [*findings, "More tuning is unlikely to help."] if judged else findings


def _table(title: str, columns: list[_Column], rows: list[Row], total: Row | None = None) -> Table:
    headings = [column.heading for column in columns]
    cells = [[column.cell(row) for column in columns] for row in rows]
    footer = [column.cell(total) for column in columns] if total else None
    return Table(headings, cells, total=footer, title=title).without_empty_columns()


def _size(count: float) -> Number | None:
    if count < 1:
        return None
    power = min(int(math.log(count, 1024)), 3)
    digits = figure(count / 1024**power) if power else int(count)
    return Number(f"{digits} {('B', 'KiB', 'MiB', 'GiB')[power]}", count)


def _count(count: int) -> Number | None:
    return Number(f"{count:,}", count) if count else None


_NAME = _Column("Workload", "label")
_TRIALS = _Column(">Trials", "trials", _count)
_CAUSE = [_Column("Cause", "status"), _Column("Message", "message", gist)]
_FAILED = [_NAME, *_CAUSE, _Column("Remedy", "remedy")]
_FAILED_TRIALS = [_NAME, _Column("Template", "template"), _TRIALS, *_CAUSE]
_TIME = [
    _NAME,
    _Column("Status", "status", lambda status: "" if status == "ok" else status),
    _Column(">Share", "share", share),
    _Column(">Total ms", "total_ms", milliseconds),
    _Column(">Count", "count", _count),
    _Column(">Best ms", "best_ms", milliseconds),
    _Column(">GFLOP/s", "gflops", lambda rate: Number(figure(rate), rate)),
    _Column(">Roofline", "roofline_share", lambda part: Number(f"{part:.0%}", part)),
    _Column(">vs default", "gain", ratio),
]
_WINNERS = [
    _NAME,
    _Column("Template", "template"),
    _Column("Config", "config", knob_values),
    _Column("Tuned", "tuned", lambda tuned: "" if tuned else "no"),
    _Column(">Error", "error", lambda error: Number(f"{error:.1e}" if error else "0", error)),
    _Column(">Packed", "packed_bytes", _size),
]
_OUTLOOK = [
    _NAME,
    _Column(">Share", "share", share),
    _TRIALS,
    _Column("Outlook", "more_tuning"),
    _Column("Why", "more_tuning_why"),
]
