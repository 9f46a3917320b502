"""`tunecli report`."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tunecli.cli.options import FILE
from tunecli.core.errors import InputError
from tunecli.core.outputs import check_outputs, write_whole

if TYPE_CHECKING:
    from tunecli.report.run.frames import Report

_SUFFIXES = {
    ".txt": "table",
    ".csv": "csv",
    ".md": "markdown",
    ".markdown": "markdown",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
}
_TRACKERS = ("github-action-benchmark", "bencher-v1", "bencher")
_TABLES = (
    "workloads",
    "totals",
    "peers",
    "templates",
    "knobs",
    "failures",
    "latest",
    "parts",
    "trials",
)


@click.command("report")
@click.argument("files", metavar="[FILE]...", type=FILE, nargs=-1)
@click.option(
    "--log", "logs", type=FILE, multiple=True, help="A log; repeatable.  [default: tuning.jsonl]"
)
@click.option(
    "--format",
    "form",
    type=click.Choice([*dict.fromkeys(_SUFFIXES.values()), *_TRACKERS], case_sensitive=False),
    help="[default: by the suffix of --out, or else table]",
)
@click.option("--out", type=FILE, help="Write here instead of to stdout.")
@click.option(
    "--table",
    type=click.Choice(_TABLES),
    help="The frame for csv or json.  [default: csv: workloads; json: all but trials]",
)
def command(
    files: tuple[Path, ...],
    logs: tuple[Path, ...],
    form: str | None,
    out: Path | None,
    table: str | None,
) -> None:
    """Summarise logs as tables, CSV, Markdown, JSON or one HTML page.

    Each FILE is a log, or the output of `bench --json` if its name ends in .json. The formats
    github-action-benchmark, bencher-v1 (for new Bencher projects) and bencher (version 0) leave a
    failed workload out, and then exit with 1.
    """
    from tunecli.core.settings import Settings
    from tunecli.report.run.formats import print_tables
    from tunecli.report.run.frames import read_report
    from tunecli.report.text import printable
    from tunecli.report.trackers import untimed

    form = form or (_SUFFIXES.get(out.suffix.lower()) if out else "table")
    if not form:
        raise InputError(f"{out}: give --format, or a name that ends in {', '.join(_SUFFIXES)}")
    if table and form not in ("csv", "json"):
        raise InputError(f"--table goes with --format csv or json, not {form}")
    check_outputs((*files, *logs, Settings().log), out)
    results = [path for path in files if path.suffix.lower() == ".json"]
    report = read_report(*(path for path in files if path not in results), *logs, results=results)
    if out:
        write_whole(out, _render(report, form, table))
        click.echo(f"wrote {out}", err=True)
    elif form == "table":
        print_tables(report, sys.stdout)
    else:
        click.echo(_render(report, form, table).encode(), nl=False)
    if form in _TRACKERS and (left := untimed(report)):
        click.echo(f"left out, having no timing: {printable(', '.join(left))}", err=True)
        sys.exit(1)


def _render(report: "Report", form: str, table: str | None) -> str:
    from tunecli.report import trackers
    from tunecli.report.run import formats

    match form:
        case "table":
            formats.print_tables(report, text := io.StringIO())
            return text.getvalue()
        case "csv":
            return formats.to_csv(report, table or "workloads")
        case "markdown":
            return formats.to_markdown(report)
        case "json":
            return formats.to_json(report, [table] if table else list(_TABLES[:-1]))
        case "html":
            from tunecli.report.run.page import to_html

            return to_html(report)
        case "bencher-v1":
            return trackers.to_bencher(report, version=1)
        case "bencher":
            return trackers.to_bencher(report)
        case _:
            return trackers.to_github_action_benchmark(report)
