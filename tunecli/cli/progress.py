"""Progress while tuning: a live display on a terminal, plain lines elsewhere."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Self

import click
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from tunecli.cli.terminal import counted, milliseconds
from tunecli.core.records import Record
from tunecli.core.settings import Settings
from tunecli.report.table import Table
from tunecli.report.text import figure, printable
from tunecli.tuning.tuner import Tuner

_ROWS = 12
_QUIET_S = 10  # the longest that plain output stays silent


class Progress:
    """Draws only when a trial ends: a thread that refreshed it would disturb the timings."""

    def __init__(self, settings: Settings, started: float) -> None:
        self._settings, self._started, self._drawn = settings, started, 0.0
        console = Console(stderr=True)
        starting = Text("starting workers…")
        self._live = Live(starting, console=console, auto_refresh=False, transient=True)
        self._on_terminal = console.is_terminal and not console.is_dumb_terminal

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def __call__(self, tuners: Sequence[Tuner], tuner: Tuner, record: Record) -> None:
        now, outcome = time.monotonic(), record.outcome
        if self._on_terminal:
            if now - self._drawn > 0.25:
                self._drawn = now
                self._live.update(self._display(tuners, tuner), refresh=True)
            return
        name, time_ms = printable(tuner.plan.workload.name), milliseconds(outcome.median_ms)
        trial = f"trial {len(tuner.trials)}"
        if record.kind == "best":
            line = f"{time_ms} with {record.candidate.template}, the winner after {trial}"
        elif outcome.status == "ok" and tuner.trials_since_gain == 0:
            line = f"{trial}: {time_ms} with {record.candidate.template}, the best so far"
        elif tuner.failures[outcome.status] == 1:
            cause = (outcome.message or "").strip().partition("\n")[0]
            line = f"{trial}: {outcome.status}: {cause}"
        elif now - self._drawn > _QUIET_S:
            line = f"{trial}: no gain"
        else:
            return
        self._drawn = now
        click.echo(f"[{now - self._started:5.1f} s] {name}: {line}", err=True)

    def _display(self, tuners: Sequence[Tuner], current: Tuner) -> Group:
        spent_s, done = time.monotonic() - self._started, sum(t.new_trials for t in tuners)
        # A workload that waits for gains to stop takes about twice its patience in all.
        unknown = math.inf if self._settings.time else 2 * self._settings.patience
        to_do = sum(unknown if math.isinf(t.remaining) else t.remaining for t in tuners)
        left_s = min(to_do * spent_s / max(done, 1), (self._settings.time or math.inf) - spent_s)
        left_s = max(left_s, 0)
        first = max(0, min(tuners.index(current) - _ROWS // 2, len(tuners) - _ROWS))
        rows = []
        for tuner in tuners[first : first + _ROWS]:
            best_ms = tuner.best_ms if math.isfinite(tuner.best_ms) else None
            speed = best_ms and figure(tuner.plan.workload.op.flops() / best_ms / 1e6)
            mark = "▶ " if tuner is current else "  "
            name, failures = mark + tuner.plan.workload.name, counted(tuner.failures)
            rows.append([name, len(tuner.trials), milliseconds(best_ms), speed, failures])
        failed = counted(sum((tuner.failures for tuner in tuners), Counter())) or "none"
        summary = f"{done} trials in {spent_s:.0f} s, about {left_s:.0f} s left; failures: {failed}"
        return Group(
            Table(["  workload", ">trials", ">best", ">GFLOP/s", "failures"], rows),
            ProgressBar(spent_s + left_s, spent_s, width=60),
            Text("\n" + summary),
        )
