from pathlib import Path
from typing import Any

import click

from tunecli.cli import options


@click.command("check")
@options.workloads()
@click.option(
    "--trials",
    "samples",
    type=click.IntRange(0),
    default=2,
    show_default=True,
    help="Random candidates of each template, beside its default.",
)
@options.seed
@options.timeout
@options.json
def command(samples: int, json_path: Path | None, **flags: Any) -> None:
    """Check candidates of every template, without timing them."""
    from tunecli.cli import terminal
    from tunecli.commands.check import check
    from tunecli.report.table import Table
    from tunecli.report.text import printable

    workloads, models, settings = options.resolve(json_path=json_path, **flags)
    results = check(
        workloads,
        settings,
        samples,
        lambda r: click.echo(f"{printable(r.name)}: {r.status}", err=True),
        [] if flags["only"] else models,
    )
    rows = []
    for result in results.results:
        extra = result.model_extra or {}
        if "candidates" not in extra:  # a whole model
            error = "" if result.error is None else f"{result.error:.1e}"
            rows.append([result.name, result.status, "the whole model", error, "", ""])
            continue
        passed = [c for c in extra["candidates"] if c["status"] in ("ok", "built")]
        errors = [c["error"] for c in passed if "error" in c]
        worst = f"{max(errors):.1e}" if errors else ""
        names = ", ".join(dict.fromkeys(c["template"] for c in extra["candidates"]))
        used = terminal.counted(extra["resources"] or {})
        rows.append(
            [result.name, result.status, terminal.counted(extra["counts"]), worst, names, used]
        )
    headings = ["workload", "status", "candidates", ">worst error", "templates", "default uses"]
    kept = len(headings) - (not any(row[-1] for row in rows))
    terminal.finish(results, json_path, Table(headings[:kept], [row[:kept] for row in rows]))
