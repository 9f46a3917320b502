"""`tunecli ops`: the operators and their keys."""

from pathlib import Path

import click

from tunecli.cli import options


@click.command("ops")
@click.argument("op", required=False)
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "markdown", "schema"], case_sensitive=False),
    default="text",
    help="markdown: the reference page. schema: a JSON Schema of workload files, for editors.",
)
@options.plugin
def command(op: str | None, form: str, plugins: tuple[Path, ...]) -> None:
    """List the operators and their keys, or explain the keys of OP."""
    from tunecli.ops.loading import load_plugins
    from tunecli.spec import listing, reference

    if op and form != "text":
        raise click.UsageError(f"--format {form} covers every operator; leave out OP")
    load_plugins(plugins)
    if form == "text":
        click.echo(listing.one_operator(op) if op else listing.all_operators())
    else:
        click.echo(
            reference.markdown() if form == "markdown" else reference.json_schema(), nl=False
        )
