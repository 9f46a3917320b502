import time
from pathlib import Path
from typing import Any

import click

from tunecli.cli import options
from tunecli.core.errors import InputError


@click.command("tune")
@options.workloads()
@click.option("--trials", type=int, help="Per workload, counting those that the log holds.")
@click.option("--time", metavar="DURATION", help="A bound on the whole run, such as 90s or 5m.")
@click.option("--search", metavar="xgb|random|grid", help="[default: xgb]")
@click.option("--cluster", metavar="ADDRESS", help="Measure on this dask.distributed cluster.")
@options.seed
@options.timeout
@options.json
def command(json_path: Path | None, **flags: Any) -> None:
    """Search for each workload's fastest correct kernel.

    With neither --trials nor --time, it stops when gains stop. Run it again to resume.
    """
    started = time.monotonic()
    from tunecli.cli import terminal
    from tunecli.cli.progress import Progress
    from tunecli.core.log import append
    from tunecli.report.table import Table
    from tunecli.report.text import EFFECTIVE, figure
    from tunecli.tuning.run import tune

    workloads, models, settings = options.resolve(json_path=json_path, **flags)
    options.warn_of_too_many_threads(settings)
    options.warn_of_guessed_sizes(models)
    for model in models:
        model.warn_if_mostly_left()
    if not workloads:
        raise InputError("there is nothing to tune: `tunecli show` says what is left out, and why")
    if lines := [model.log_line() for model in models if model.division.varying]:
        append(settings.log, *lines)
    with Progress(settings, started) as progress:
        results = tune(workloads, settings, progress, started)
    rows: list[list[object]] = []
    for r in results.results:
        if not r.median_ms:
            rows.append([r.name, r.status])
            continue
        speed = figure((r.flops or 0) / r.median_ms / 1e6) + ("*" if r.effective else " ")
        gain = r.default_ms and f"{r.default_ms / r.median_ms:.2f}×"
        time_ms, error = terminal.milliseconds(r.median_ms), f"{r.error:.1e}"
        rows.append([r.name, time_ms, speed, gain, error, r.template, getattr(r, "trials", "")])
    headings = ["workload", ">time", ">GFLOP/s", ">vs default", ">error", "template", ">trials"]
    notes = (
        [f"* effective: {EFFECTIVE}"] if any(result.effective for result in results.results) else []
    )
    terminal.finish(results, json_path, Table(headings, rows), *notes)
