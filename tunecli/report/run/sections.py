"""The frames as tables for people, which the terminal, Markdown and the page all show."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tunecli.report.run.frames import Report, Row, peer_columns
from tunecli.report.table import Table
from tunecli.report.text import EFFECTIVE, figure

_MESSAGE_LENGTH = 160
_EFFECTIVE = f"eff. is effective, {EFFECTIVE}. It may pass the roofline."


@dataclass(frozen=True)
class Section:
    machine: str
    summary: str
    tables: list[Table]


@dataclass(frozen=True)
class _Column:
    heading: str
    field: str
    show: Callable[[Any], str] = str
    numeric: bool = True

    def cell(self, row: Row) -> str:
        value = row.get(self.field)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            return ""
        return self.show(value) + " eff." * (self.field == "gflops" and row["effective"])


def labelled(workloads: pd.DataFrame) -> pd.DataFrame:
    """With a `label`: the name, and part of the key where one name has several definitions."""
    shared = workloads.duplicated(["workload", "machine"], keep=False)
    keyed = workloads.workload + " (" + workloads.key.str[:6] + ")"
    return workloads.assign(label=workloads.workload.mask(shared, keyed))


def sections(report: Report) -> list[Section]:
    """One for each machine, since times compare only within one."""
    workloads, found = labelled(report.workloads), []
    for total in _rows(report.totals):
        ours = workloads[workloads.machine == total["machine"]]
        rows = _rows(ours)
        failures = report.failures[report.failures.machine == total["machine"]]
        causes = failures.groupby("status").agg(
            trials=("trials", "sum"), workloads=("key", "nunique"), message=("message", "last")
        )
        weighted = total | {"label": "Total", "best_ms": total["total_ms"]}
        footer = weighted if ours["count"].sum() > 1 else None
        peers = [_Column(name.replace("_", " ", 1), name, _times) for name in peer_columns(ours)]
        tables = [
            _table("Speed", _SPEED, rows, footer),
            _table("Against peers", [_NAME, *peers], [r for r in rows if r["ratio"] > 0], footer),
            _table("Kernels", _KERNELS, rows),
            _table("Failed trials", _FAILURES, _rows(causes.reset_index())),
        ]
        found.append(Section(total["machine"], _summary(total), [t for t in tables if t.rows]))
    return found


def footnotes(report: Report) -> list[str]:
    return [*[_EFFECTIVE] * bool(report.workloads.effective.any()), *report.notes]


def _rows(frame: pd.DataFrame) -> list[Row]:
    return frame.to_dict("records")  # type: ignore[return-value]


def _summary(total: Row) -> str:
    text = f"{total['timed']} of {total['workloads']} workloads timed, {total['trials']:,} trials"
    if total["tuning_s"] > 0:
        text += f" in {figure(total['tuning_s'])} s"
    if total["peak_gflops"] > 0:
        peaks = figure(total["peak_gflops"]), figure(total["peak_gbytes_per_s"])
        text += ". Measured roofline: {} GFLOP/s, {} GB/s".format(*peaks)
    return text + ". The total is weighted by count." * (total["workloads"] > 1)


def _table(title: str, columns: list[_Column], rows: list[Row], total: Row | None = None) -> Table:
    headings = [f">{c.heading}" if c.numeric else c.heading for c in columns]
    cells = [[column.cell(row) for column in columns] for row in rows]
    footer = [column.cell(total) for column in columns] if total else None
    return Table(headings, cells, total=footer, title=title).without_empty_columns()


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def _size(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1024)), 3)
    unit = ("B", "KiB", "MiB", "GiB")[power]
    return f"{figure(count / 1024**power) if power else int(count)} {unit}" if count else ""


def _last_line(message: Any) -> str:
    line = str(message).strip().rpartition("\n")[2]
    return line if len(line) <= _MESSAGE_LENGTH else line[: _MESSAGE_LENGTH - 1] + "…"


_NAME = _Column("Workload", "label", numeric=False)
_SPEED = [
    _NAME,
    _Column("Status", "status", lambda status: "" if status == "ok" else status, numeric=False),
    _Column("Count", "count"),
    _Column("Best ms", "best_ms", figure),
    _Column("GFLOP/s", "gflops", figure),
    _Column("Roofline", "roofline_share", "{:.0%}".format),
    _Column("vs default", "gain", _times),
]
_KERNELS = [
    _NAME,
    _Column("Template", "template", numeric=False),
    _Column("Tuned", "tuned", lambda tuned: "" if tuned else "no", numeric=False),
    _Column("Error", "error", lambda error: f"{error:.1e}" if error else "0"),
    _Column("Packed", "packed_bytes", _size),
    _Column("Trials", "trials", lambda count: f"{count:,}" if count else ""),
    _Column(
        "Failures",
        "failures",
        lambda causes: ", ".join(f"{count} {cause}" for cause, count in causes.items()),
        numeric=False,
    ),
]
_FAILURES = [
    _Column("Cause", "status", numeric=False),
    _Column("Trials", "trials", "{:,}".format),
    _Column("Workloads", "workloads"),
    _Column("Example", "message", _last_line, numeric=False),
]
