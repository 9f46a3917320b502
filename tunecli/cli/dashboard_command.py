"""`tunecli dashboard`."""

from pathlib import Path

import click

from tunecli.cli.options import FOLDER
from tunecli.core.errors import InputError


@click.command("dashboard")
@click.argument("history", type=FOLDER)
@click.option("--out", type=FOLDER, required=True, help="The site's folder.")
@click.option("--title", default="Kernel performance", show_default=True)
@click.option("--commit-url", metavar="URL", help="Commits link to this, followed by their hash.")
@click.option("--threshold", metavar="SHARE", help="The least step to mark.  [default: 10%]")
@click.option("--config", metavar="FILE|PRESET", help="Settings, for their threshold.")
@click.option("--skip-bad", is_flag=True, help="Warn of an unreadable file instead of stopping.")
def command(
    history: Path,
    out: Path,
    title: str,
    commit_url: str | None,
    threshold: str | None,
    config: str | None,
    skip_bad: bool,
) -> None:
    """Build a static site from a folder of `bench --json` files."""
    from tunecli.report.dashboard.site import write_dashboard
    from tunecli.report.dashboard.trends import read_overview
    from tunecli.spec.settings import load_settings

    if commit_url and not commit_url.startswith(("https://", "http://")):
        raise InputError(f"--commit-url must begin with https:// or http://, not {commit_url!r}")
    least = load_settings(config, {"threshold": threshold}).threshold
    click.echo(write_dashboard(read_overview(history, least, skip_bad), out, title, commit_url))
