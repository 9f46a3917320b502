"""A history as a static site. Its plots are drawn by pages/dashboard.js."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.core.outputs import write_whole
from tunecli.report.dashboard.history import STATES, History, Trend
from tunecli.report.web import PLOTLY_FILE, get_plotlyjs, render, rounded

_SPARK_POINTS, _SPARK_WIDTH, _SPARK_HEIGHT = 60, 160, 28
_SPARK_LEAST_RANGE = 0.5  # of log time, so that noise alone draws a calm line


def write_dashboard(history: History, out: Path, title: str, commit_url: str | None) -> Path:
    """The page holds all the data and is replaced last, so a site is always whole."""
    runs = [
        {
            "file": run.file,
            "date": run.seconds and time.strftime("%Y-%m-%d %H:%M", time.gmtime(run.seconds)),
            "commit": run.commit,
        }
        for run in history.runs
    ]
    counts = Counter(trend.state for trend in history.trends)
    page = render(
        "dashboard.html",
        title=title,
        runs=runs,
        trends=history.trends,
        machines=sorted({trend.machine for trend in history.trends}),
        counts={state: counts[state] for state in STATES if counts[state]},
        spark=_spark,
        spark_box=f"0 -2 {_SPARK_WIDTH} {_SPARK_HEIGHT + 4}",
        plotly=PLOTLY_FILE,
        data={"runs": runs, "commitUrl": commit_url, "trends": list(map(_data, history.trends))},
    )
    write_whole(out / PLOTLY_FILE, get_plotlyjs())
    write_whole(out / ".nojekyll", "")  # GitHub Pages then serves the files as they are
    write_whole(out / "index.html", page)
    return out / "index.html"


def _data(trend: Trend) -> dict[str, Any]:
    timed = trend.timed
    peers = sorted({name for point in timed for name in point.ratios})
    failed = [point for point in trend.points if point.status not in ("ok", "built")]
    last = trend.points[-1]
    return {
        "run": [point.run for point in timed],
        "ms": rounded(point.median_ms for point in timed),
        "peers": [[name, rounded(point.ratios.get(name) for point in timed)] for name in peers],
        "failed": [[point.run, point.status] for point in failed],
        "levels": [[level.start, level.stop, level.median_ms] for level in trend.levels],
        "noise": trend.noise,
        "steps": [vars(step) for step in trend.steps],
        "message": last.message,
        "kernel": [last.template or "", *(f"{k}={v}" for k, v in (last.config or {}).items())],
    }


def _spark(trend: Trend) -> str:
    """The points of an SVG polyline over the whole trend."""
    if len(trend.timed) < 2:
        return ""
    logs = np.log([point.median_ms or 0.0 for point in trend.timed])
    edges = np.unique(np.linspace(0, len(logs), _SPARK_POINTS, endpoint=False).astype(int))
    means = np.add.reduceat(logs, edges) / np.diff(edges, append=len(logs))
    means[-1] = logs[-1]
    middle, extent = (means.max() + means.min()) / 2, max(np.ptp(means), _SPARK_LEAST_RANGE)
    xs, ys = np.linspace(0, _SPARK_WIDTH, len(means)), (0.5 - (means - middle) / extent)
    return " ".join(f"{x:.0f},{y * _SPARK_HEIGHT:.1f}" for x, y in zip(xs, ys, strict=True))
