"""`tunecli compare`, and the gate's options, which `bench --baseline` shares."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tunecli.cli.options import FILE
from tunecli.core.outputs import check_outputs, write_whole

if TYPE_CHECKING:
    from tunecli.report.regression.verdicts import Comparison


def gate_options(command: Any) -> Any:
    for decorator in (
        click.option("--junit", type=FILE, help="Write the verdicts as JUnit XML."),
        click.option("--markdown", type=FILE, help="Write a summary for a pull request."),
        click.option("--threshold", metavar="SHARE", help="The least regression.  [default: 10%]"),
    ):
        command = decorator(command)
    return command


def publish(comparison: "Comparison", markdown: Path | None, junit: Path | None) -> None:
    from tunecli.report.regression.comparison import print_comparison, to_junit, to_markdown

    print_comparison(comparison)
    for path, render in (markdown, to_markdown), (junit, to_junit):
        if path:
            write_whole(path, render(comparison))


@click.command("compare")
@click.argument("base", metavar="BASE.json", type=FILE)
@click.argument("new", metavar="NEW.json", type=FILE)
@click.option("--config", metavar="FILE|PRESET", help="Settings, for the threshold.")
@gate_options
def command(
    base: Path,
    new: Path,
    config: str | None,
    threshold: str | None,
    markdown: Path | None,
    junit: Path | None,
) -> None:
    """The regression gate over two `bench --json` files.

    Exits with 1 if a workload regressed, newly fails or is missing, and with 2 if the runs cannot
    be compared. `bench --baseline` is the more sensitive gate.
    """
    from tunecli.core.results import read_results
    from tunecli.report.regression.verdicts import compare
    from tunecli.spec.settings import load_settings

    check_outputs((base, new, Path(config or "")), markdown, junit)
    settings = load_settings(config, {"threshold": threshold})
    comparison = compare(read_results(base), read_results(new), settings.threshold)
    publish(comparison, markdown, junit)
    sys.exit(int(comparison.failed))
