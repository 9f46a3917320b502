"""A report as one self-contained HTML page. Its plots are drawn by pages/report.js."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from tunecli.report.run.frames import Report
from tunecli.report.run.sections import footnotes, ranked, sections
from tunecli.report.text import knob_values, printable
from tunecli.report.web import get_plotlyjs, render, rounded

_POINTS = 20_000  # trials drawn on the whole page; beyond that, an even sample of each workload's
_MOST_POINTS, _LEAST_POINTS = 1000, 25  # of one workload
_TRIAL_FIELDS = ("elapsed_s", "median_ms", "predicted_ms", "estimate_ms")


def to_html(report: Report) -> str:
    workloads, plots = ranked(report.workloads), _plots(report)
    numbers = {identity: number for number, identity in enumerate(plots)}
    machines = []
    for total in report.totals.itertuples():
        ours = workloads[workloads.machine == total.machine]
        fields = ("best_ms", "default_ms", "gflops", "flops_per_byte")
        machines.append(
            {
                "peaks": rounded([total.peak_gflops, total.peak_gbytes_per_s]),  # type: ignore[list-item]
                "label": [printable(label) for label in ours.label],
                "effective": ours.effective.tolist(),
                "template": ours.template.fillna("").tolist(),
                "config": [knob_values(config) for config in ours.config],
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


def _drawn_trials(report: Report) -> pd.DataFrame:
    """An even sample of each workload's timed trials, with every gain and the last trial."""
    trials = report.trials[report.trials.current & report.trials.median_ms.notna()]
    groups = trials.groupby(["key", "machine"])
    room = np.clip(_POINTS // max(groups.ngroups, 1), _LEAST_POINTS, _MOST_POINTS)
    stride = np.ceil(groups.median_ms.transform("size") / room)
    gains = trials.best_so_far_ms != groups.best_so_far_ms.shift()
    ends = groups.cumcount(ascending=False) == 0
    return trials[(groups.cumcount() % stride == 0) | gains | ends]


def _plots(report: Report) -> dict[tuple[Any, ...], dict[str, Any]]:
    """What the plots of each workload need, by its key and machine."""
    plots: dict[tuple[Any, ...], dict[str, Any]] = defaultdict(lambda: defaultdict(list))

    def add(name: str, frame: pd.DataFrame, *columns: Any) -> None:
        for key, machine, *row in zip(frame.key, frame.machine, *columns, strict=True):
            plots[key, machine][name].append(row)

    trials = _drawn_trials(report)
    add("trials", trials, trials.template, *(rounded(trials[name]) for name in _TRIAL_FIELDS))
    timed = report.templates[report.templates.timed > 0]
    times = rounded(timed.best_ms), rounded(timed.median_ms)
    add("templates", timed, timed.template, timed.timed, *times)
    knobs = report.knobs
    labels = [
        knob if winner is None else f"{knob} = {winner}"
        for knob, winner in zip(knobs.knob, knobs.winner, strict=True)
    ]
    add("knobs", knobs, knobs.template, labels, knobs.importance.astype(float).round(3))
    return plots
