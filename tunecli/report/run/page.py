"""A report as one self-contained HTML page. Its plots are drawn by pages/report.js."""

from collections import defaultdict
from typing import Any

import pandas as pd

from tunecli.report.run.frames import Report
from tunecli.report.run.sections import footnotes, labelled, sections
from tunecli.report.web import get_plotlyjs, render, rounded

_POINTS = 20_000  # trials drawn on the whole page; beyond that, an even sample of each workload's
_MOST_POINTS, _LEAST_POINTS = 1000, 25  # of one workload
_TRIAL_FIELDS = ("elapsed_s", "median_ms", "predicted_ms", "estimate_ms")


def to_html(report: Report) -> str:
    workloads, plots = labelled(report.workloads), _plots(report)
    numbers = {identity: number for number, identity in enumerate(plots)}
    machines = []
    for total in report.totals.itertuples():
        ours = workloads[workloads.machine == total.machine]
        fields = ("best_ms", "default_ms", "gflops", "flops_per_byte")
        machines.append(
            {
                "peaks": rounded([total.peak_gflops, total.peak_gbytes_per_s]),  # type: ignore[list-item]
                "label": ours.label.tolist(),
                "effective": ours.effective.tolist(),
                "plots": [numbers.get((key, total.machine)) for key in ours.key],
                **{name: rounded(ours[name]) for name in fields},
            }
        )
    return render(
        "report.html",
        sections=zip(sections(report), report.totals.to_dict("records"), machines, strict=True),
        notes=footnotes(report),
        data={"machines": machines, "plots": list(plots.values())},
        plotly=get_plotlyjs(),
    )


def _plots(report: Report) -> dict[tuple[Any, ...], dict[str, Any]]:
    """What the plots of each workload need, by its key and machine."""
    plots: dict[tuple[Any, ...], dict[str, Any]] = defaultdict(lambda: defaultdict(list))

    def add(name: str, frame: pd.DataFrame, *columns: list[Any]) -> None:
        for key, machine, *row in zip(frame.key, frame.machine, *columns, strict=True):
            plots[key, machine][name].append(row)

    trials = report.trials[report.trials.current & report.trials.median_ms.notna()]
    groups = trials.groupby(["key", "machine"])
    room = min(max(_POINTS // max(groups.ngroups, 1), _LEAST_POINTS), _MOST_POINTS)
    stride = -(-groups.median_ms.transform("size") // room)
    gains = trials.best_so_far_ms != groups.best_so_far_ms.shift()
    ends = groups.cumcount(ascending=False) == 0
    drawn = trials[(groups.cumcount() % stride == 0) | gains | ends]
    add("trials", drawn, drawn.template.tolist(), *(rounded(drawn[name]) for name in _TRIAL_FIELDS))
    timed = report.templates[report.templates.timed > 0]
    times = rounded(timed.best_ms), rounded(timed.median_ms)
    add("templates", timed, timed.template.tolist(), timed.timed.tolist(), *times)
    knobs = report.knobs
    columns = (
        knobs.template,
        knobs.knob,
        knobs.importance.astype(float).round(3),
        map(str, knobs.best),
    )
    add("knobs", knobs, *([*column] for column in columns))
    return plots
