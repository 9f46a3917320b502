"""An overview as a static site. Its plots are drawn by pages/dashboard.js."""

import time
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from tunecli.core.outputs import write_whole
from tunecli.report.dashboard import remarks
from tunecli.report.dashboard.history import Archive, BenchRun, Track
from tunecli.report.dashboard.trends import STATES, Change, Overview, Trend
from tunecli.report.parts import part_tables
from tunecli.report.table import Table
from tunecli.report.text import knob_values, remedy
from tunecli.report.web import PLOTLY_FILE, get_plotlyjs, render, rounded

_SPARK_POINTS, _SPARK_WIDTH, _SPARK_HEIGHT = 60, 160, 28
_SPARK_LEAST_RANGE = 0.5  # of log time, so that noise alone draws a calm line


def write_dashboard(overview: Overview, out: Path, title: str, commit_url: str | None) -> Path:
    """The page holds all the data and is replaced last, so a site is always whole."""
    runs = [_run(run, commit_url) for run in overview.archive.runs]
    counts = Counter(trend.state for trend in overview.trends)
    page = render(
        "dashboard.html",
        title=title,
        runs=runs,
        rows=[_row(overview, trend) for trend in overview.trends],
        machines=sorted({trend.track.machine for trend in overview.trends}),
        counts={state: counts[state] for state in STATES if counts[state]},
        meanings=STATES,
        spark_box=f"0 -2 {_SPARK_WIDTH} {_SPARK_HEIGHT + 4}",
        plotly=PLOTLY_FILE,
        data={"runs": runs, "trends": [_plotted(trend) for trend in overview.trends]},
    )
    write_whole(out / PLOTLY_FILE, get_plotlyjs())
    write_whole(out / ".nojekyll", "")  # GitHub Pages then serves the files as they are
    write_whole(out / "index.html", page)
    return out / "index.html"


def _run(run: BenchRun, commit_url: str | None) -> dict[str, str | None]:
    date = time.strftime("%Y-%m-%d %H:%M", time.gmtime(run.seconds)) if run.seconds else None
    url = None
    if commit_url and run.commit:
        url = f"{commit_url.removesuffix('/')}/{quote(run.commit, safe='')}"
    return {"name": run.short_name, "date": date, "url": url}


def _row(overview: Overview, trend: Trend) -> dict[str, Any]:
    track, last = trend.track, trend.track.points[-1]
    lead = remarks.lead_over_peers(track)
    sentences = remarks.of_absence(trend) + remarks.of_disturbance(track)
    sentences += remarks.of_compare(overview, trend)
    if trend.state != "retired":
        sentences += lead.remarks
    return {
        "trend": trend,
        "track": track,
        "last": last,
        "since": remarks.since(trend),
        "since_run_before": remarks.since_run_before(track),
        "lead": lead,
        "remarks": sentences,
        "spark": _spark(track),
        "changes": _marked(trend),
        "remedy": remedy(last.status),
        "config": knob_values(last.config),
        "part_tables": _part_tables(overview.archive, track),
    }


def _marked(trend: Trend) -> list[Change]:
    return [change for change in trend.changes if change.large or change in trend.behind]


def _part_tables(archive: Archive, track: Track) -> list[Table]:
    """Of a whole model's last timed run."""
    if track.op != "model" or not track.timed:
        return []
    parts = archive.result(track, track.timed[-1]).parts
    return part_tables(track.name, parts) if parts else []


def _plotted(trend: Trend) -> dict[str, Any]:
    timed = trend.track.timed
    peers = []
    for name in sorted({name for point in timed for name in point.peers_ms}):
        ratios = (point.peers_ms.get(name, 0) / (point.median_ms or 1) for point in timed)
        peers.append([name, rounded(ratios)])
    return {
        "run": [point.run for point in timed],
        "ms": rounded(point.low_ms for point in timed),
        "median_ms": rounded(point.median_ms for point in timed),
        "peers": peers,
        "failed": [[point.run, point.status] for point in trend.track.points if point.failed],
        "levels": _corners(trend),
        "band": remarks.band(trend),
        "marks": [
            {
                "from": change.first.run,
                "to": change.after.run,
                "ratio": change.after_ms / change.before_ms,
                "tone": change.tone,
            }
            for change in _marked(trend)
        ],
    }


def _corners(trend: Trend) -> list[tuple[float, float | None]]:
    """Of the line through the levels, each as a run and a time."""
    if not (timed := trend.track.timed):
        return []
    corners: list[tuple[float, float | None]] = []
    for change in trend.changes:
        corners.append((change.first.run - 0.5, change.before_ms))
        corners.append((change.after.run - 0.5, change.after_ms))
    first_ms = trend.changes[0].before_ms if trend.changes else trend.level_ms
    return [(timed[0].run - 0.5, first_ms), *corners, (timed[-1].run + 0.5, trend.level_ms)]


def _spark(track: Track) -> str:
    """The points of an SVG polyline over the whole track. The last run is never averaged."""
    if len(track.timed) < 2:
        return ""
    logs = track.logs
    groups = np.array_split(logs[:-1], min(_SPARK_POINTS, len(logs)) - 1)
    means = np.array([*(group.mean() for group in groups), logs[-1]])
    middle, extent = (means.max() + means.min()) / 2, max(np.ptp(means), _SPARK_LEAST_RANGE)
    xs = np.linspace(0, _SPARK_WIDTH, len(means))
    ys = _SPARK_HEIGHT * (0.5 - (means - middle) / extent)
    return " ".join(f"{x:.0f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
