"""The command line. Each command parses, calls one function and chooses the exit code.

Commands import what they need when they run, so that `--help` and completion stay quick.
"""

import io
import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

from tunecli import __version__
from tunecli.core.errors import InputError, suggest

_COMMANDS = (
    "tune",
    "bench",
    "check",
    "show",
    "export",
    "report",
    "compare",
    "dashboard",
    "import",
    "ops",
    "init",
    "doctor",
)


class _Group(click.Group):
    """Finds each command as `command` in the module `<name>_command`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f"{__name__}.{name}_command").command if name in _COMMANDS else None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}: {suggest(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            sys.exit(130)
        except Exception as error:
            if isinstance(error, OSError) and error.filename:  # as when a settings file names it
                click.echo(f"error: cannot use {error.filename}: {error.strerror}", err=True)
                sys.exit(2)
            workers = sys.modules.get("tunecli.measure.worker")
            if workers and isinstance(error, workers.WorkerLost):  # and no candidate is to blame
                click.echo(f"error: lost a worker: {error}. Run the command again", err=True)
                sys.exit(1)
            plugins = sys.modules.get("tunecli.ops.loading")
            if not (failure := plugins and plugins.plugin_failure(error)):
                raise
            click.echo(f"error: {failure}", err=True)
            sys.exit(2)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tunecli")
def main() -> None:
    """Turn YAML workloads into checked, tuned kernels for x86 and CUDA."""
    logging.basicConfig(format="warning: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, in a locale that is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    # A BLAS pool in this process would spin on the cores where candidates are timed.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
