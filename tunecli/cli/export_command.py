from pathlib import Path
from typing import Any

import click

from tunecli.cli import options


@click.command("export")
@options.workloads()
@click.option("--out", type=options.FOLDER, required=True, help="Other kernels in it are kept.")
@options.timeout
@options.json
def command(out: Path, json_path: Path | None, **flags: Any) -> None:
    """Write the best kernels, and whole models, as a folder that tunecli.load opens."""
    from tunecli.cli import terminal
    from tunecli.commands.export import export
    from tunecli.report.table import Table

    workloads, models, settings = options.resolve(
        json_path=json_path, export=out, whole_models=True, **flags
    )
    options.warn_of_missing_log(settings)
    results = export(workloads, settings, out, models)
    rows = [
        [r.name, r.status, r.template, "tuned" if r.tuned else "default (untuned)"]
        for r in results.results
    ]
    terminal.finish(results, json_path, Table(["workload", "status", "template", "config"], rows))
