"""The newest timings as github-action-benchmark and Bencher take them.

Neither has a way to say that a benchmark failed, so such a workload is left out.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tunecli.report.run.frames import Report
from tunecli.report.text import figure


class _Entry(NamedTuple):
    name: str
    median_ms: float
    low_ms: float
    high_ms: float
    about: str


def untimed(report: Report) -> list[str]:
    """The workloads that are left out, each with its status."""
    left = report.latest[~_timed(report.latest)]
    return [f"{name} ({status})" for name, status in zip(left.workload, left.status, strict=True)]


def to_github_action_benchmark(report: Report) -> str:
    """For its tool `customSmallerIsBetter`. It never compares units, so the unit is fixed."""
    return _dumps(
        [
            {
                "name": entry.name,
                "unit": "ms",
                "value": round(entry.median_ms, 9),
                "range": f"± {figure((entry.high_ms - entry.low_ms) / 2)}",
                "extra": entry.about,
            }
            for entry in _entries(report)
        ]
    )


def to_bencher(report: Report, version: int = 0) -> str:
    """Bencher Metric Format: latencies in nanoseconds, with absolute bounds.

    A project takes only the version that it is set to. In version 1 a name has a list of variants.
    """
    results: dict[str, Any] = {}
    for entry in _entries(report):
        measures = {
            "latency": {
                "value": round(entry.median_ms * 1e6, 3),
                "lower_value": round(entry.low_ms * 1e6, 3),
                "upper_value": round(entry.high_ms * 1e6, 3),
            }
        }
        results[entry.name] = [{"parameters": {}, "measures": measures}] if version else measures
    return _dumps(results)


def _timed(latest: pd.DataFrame) -> pd.Series:
    return (latest.status == "ok") & latest.median_ms.notna()


def _entries(report: Report) -> Iterator[_Entry]:
    """The bounds are the samples' quartiles. Both tools match by name, so names are unique."""
    several = report.latest.machine.nunique() > 1
    for row in report.latest[_timed(report.latest)].to_dict("records"):
        median = row["median_ms"]
        low, high = np.quantile(row["samples_ms"] or [median], [0.25, 0.75]).tolist()
        name = f"{row['workload']} on {row['machine']}" if several else row["workload"]
        about = [text for text in (row["template"], row["machine"]) if isinstance(text, str)]
        yield _Entry(name, median, min(low, median), max(high, median), "\n".join(about))


def _dumps(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False) + "\n"
