"""Numbers and endings for the commands' own output."""

from collections.abc import Mapping
from pathlib import Path

import click

from tunecli.core.results import Results, write_results
from tunecli.report.screen import show
from tunecli.report.table import Table
from tunecli.report.text import failure, printable


def milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:.4g} ms" if value < 1e4 else f"{value / 1e3:.1f} s"


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def finish(results: Results, json_path: Path | None, *shown: Table | str) -> None:
    """Write the JSON, print, say why each failed workload failed, and exit with 1 if any did."""
    if json_path:  # first, since a closed pipe ends the command
        write_results(json_path, results)
    show(*shown)
    failed = [result for result in results.results if result.status not in ("ok", "built")]
    for result in failed:
        cause = result.template and f"{result.template} {result.config}"
        why = failure(result.status, cause, result.message)
        click.echo(f"{printable(result.name)}: {why}", err=True)
    if failed:
        raise SystemExit(1)
