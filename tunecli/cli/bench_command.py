"""`tunecli bench`."""

import sys
from pathlib import Path
from typing import Any

import click

from tunecli.cli import options
from tunecli.cli.compare_command import gate_options, publish
from tunecli.core.errors import InputError

_PROCESSES = 5


@click.command("bench")
@options.workloads(required=False)
@click.option(
    "--against", metavar="PEERS", multiple=True, help="Any of torch,onnxruntime,openvino,ncnn."
)
@click.option(
    "--baseline",
    type=options.FOLDER,
    help="Exported kernels to time in turn, as a regression gate.",
)
@gate_options
@click.option(
    "--processes",
    type=click.IntRange(1, 32),
    help=f"Fresh processes to sample.  [default: {_PROCESSES} with --json or --baseline, else 1]",
)
@options.timeout
@options.json
def command(
    specs: tuple[Path, ...],
    only: tuple[str, ...],
    against: tuple[str, ...],
    baseline: Path | None,
    markdown: Path | None,
    junit: Path | None,
    processes: int | None,
    json_path: Path | None,
    **flags: Any,
) -> None:
    """Check and time the best logged configs afresh.

    With no SPEC, takes every workload in the log. An untuned workload runs its default config.
    """
    from tunecli.bench.baseline import Baseline
    from tunecli.bench.run import bench
    from tunecli.core.results import write_results
    from tunecli.report.run.bench_table import print_results, progress_line

    if not baseline and (markdown or junit or flags["threshold"]):
        raise InputError("--markdown, --junit and --threshold are for verdicts: give --baseline")
    workloads, models, settings = options.resolve(
        specs, only, json_path=json_path, summaries=[markdown, junit], whole_models=True, **flags
    )
    options.warn_of_missing_log(settings)
    options.warn_of_too_many_threads(settings)
    options.warn_of_guessed_sizes(models)
    base = Baseline(baseline, settings.threshold, only) if baseline else None
    results = bench(
        workloads,
        settings,
        against,
        base,
        processes or (_PROCESSES if json_path or baseline else 1),
        lambda result: click.echo(progress_line(result), err=True),
        models,
    )
    results.only = list(only) or None
    try:
        comparison = base.compare(results) if base else None
    finally:  # the timings stand even if they cannot be compared
        if json_path:
            write_results(json_path, results)
        print_results(results)
    if comparison:
        click.echo()
        publish(comparison, markdown, junit)
    broken = any(result.status not in ("ok", "built") for result in results.results)
    sys.exit(int(broken or bool(comparison and comparison.failed)))
