"""Options that several commands share. One named after a setting overrides that setting."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tunecli.core.errors import InputError

if TYPE_CHECKING:
    from tunecli.core.settings import Settings
    from tunecli.ops.workload import Workload

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

_warn = logging.getLogger(__name__).warning

log = click.option("--log", type=FILE, help="The tuning log.  [default: tuning.jsonl]")
plugin = click.option(
    "--plugin", "plugins", type=FILE, multiple=True, help="A Python file of operators or templates."
)
json = click.option("--json", "json_path", type=FILE, help="Write the results here too.")
seed = click.option("--seed", type=int, help="Seeds the choice of candidates.")
timeout = click.option("--timeout", metavar="DURATION", help="For each phase of one candidate.")


def workloads(required: bool = True) -> Callable[[Any], Any]:
    """SPEC…, and the options that say which workloads to take, for which machine."""
    usage = "SPEC..." if required else "[SPEC]..."
    decorators = [
        click.argument("specs", metavar=usage, type=FILE, nargs=-1, required=required),
        click.option("--only", metavar="GLOB", multiple=True, help="Only workloads so named."),
        click.option(
            "--template", "templates", metavar="GLOB", multiple=True, help="Only these templates."
        ),
        click.option("--target", help="x86 (the default), x86:CPU, cuda or cuda:sm_90."),
        click.option("--threads", type=int, help="[default: every usable physical core]"),
        click.option("--cache", metavar="warm|cold", help="Cold evicts caches before each call."),
        click.option("--config", metavar="FILE|PRESET", help="Settings. A flag beats the file."),
        log,
        plugin,
    ]

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def check_outputs(inputs: tuple[Path, ...], *outputs: Path | None) -> None:
    """Before any work: each output can be written, and replaces nothing that was not meant."""
    taken = [path.resolve() for path in inputs]
    for path in filter(None, outputs):
        if path.exists() and not path.is_file():  # /dev/stdout, a pipe
            continue
        if (real := path.resolve()) in taken:
            raise InputError(f"{path} is used for something else in this command: choose another")
        if path.suffix.lower() in (".yaml", ".yml"):  # as in `bench --json model.yaml`
            raise InputError(
                f"results would be written to {path}: the option before it takes a file of its "
                "own, as in --json results.json"
            )
        folder = next(parent for parent in real.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"cannot write {path}: {folder} is not a folder that may be written")
        taken.append(real)


def warn_of_missing_log(settings: "Settings") -> None:
    """For commands that only read it."""
    if "log" in settings.model_fields_set and not settings.log.exists():
        _warn("there is no log %s, so every workload is untuned", settings.log)


def warn_of_too_many_threads(settings: "Settings") -> None:
    """For commands that time kernels."""
    threads, cpus = settings.threads or 0, len(os.sched_getaffinity(0))
    if threads > cpus and not settings.cluster:
        _warn("--threads %d is over the %d CPUs here, so the times will mislead", threads, cpus)


def resolve(
    specs: tuple[Path, ...],
    only: tuple[str, ...],
    config: str | None,
    outputs: Sequence[Path | None] = (),
    **flags: Any,
) -> tuple[list["Workload"], "Settings"]:
    """Read what `workloads` and the settings' options gave. No SPEC means all in the log."""
    from tunecli.ops.loading import load_plugins
    from tunecli.spec.settings import load_settings
    from tunecli.spec.workloads import load_workloads, logged_workloads, select

    settings = load_settings(config, flags)
    check_outputs((*specs, settings.log, *settings.plugins, Path(config or "")), *outputs)
    load_plugins(settings.plugins)
    found = load_workloads(specs) if specs else logged_workloads(settings.log)
    return select(found, only), settings
