"""Options that several commands share. One named after a setting overrides that setting."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tunecli.core.errors import InputError
from tunecli.core.machine import allowed_cpus, require_platform
from tunecli.core.outputs import MANIFEST, check_outputs

if TYPE_CHECKING:
    from tunecli.core.settings import Settings
    from tunecli.models.onnx_model import OnnxModel
    from tunecli.ops.workload import Workload


class _UsablePath(click.Path):
    """It need not exist, but the system must be able to tell whether it does."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            os.stat(value)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise InputError(f"cannot use {value}: {error.strerror}") from error
        return super().convert(value, param, ctx)


FILE = _UsablePath(dir_okay=False, path_type=Path)
FOLDER = _UsablePath(file_okay=False, path_type=Path)

_warn = logging.getLogger(__name__).warning

log = click.option("--log", type=FILE, help="The tuning log.  [default: tuning.jsonl]")
plugin = click.option(
    "--plugin", "plugins", type=FILE, multiple=True, help="A Python file of operators or templates."
)
json = click.option("--json", "json_path", type=FILE, help="Write the results here too.")
seed = click.option("--seed", type=int, help="Seeds the choice of candidates.")
timeout = click.option("--timeout", metavar="DURATION", help="For each phase of one candidate.")


def _on_linux(ctx: click.Context, _: click.Parameter, value: Any) -> Any:
    """While the command line is parsed: the command's own imports would fail elsewhere."""
    if not ctx.resilient_parsing:
        require_platform()
    return value


def workloads(required: bool = True) -> Callable[[Any], Any]:
    """SPEC…, and the options that say which workloads to take, for which machine."""
    usage = "SPEC..." if required else "[SPEC]..."
    decorators = [
        click.argument(
            "specs", metavar=usage, type=FILE, nargs=-1, required=required, callback=_on_linux
        ),
        click.option(
            "--shape",
            "shapes",
            metavar="NAME=SIZES",
            multiple=True,
            help="Of a model: an input (x=1x3x224x224) or a named dimension (batch=8).",
        ),
        click.option(
            "--inputs", "feeds_file", type=FILE, help="Of a model: real inputs, as an .npz file."
        ),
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


def warn_of_missing_log(settings: "Settings") -> None:
    """For commands that only read it."""
    if "log" in settings.model_fields_set and not settings.log.exists():
        _warn("there is no log %s, so every workload is untuned", settings.log)


def warn_of_too_many_threads(settings: "Settings") -> None:
    """For commands that time kernels."""
    threads, cpus = settings.threads or 0, len(allowed_cpus())
    if threads > cpus and not settings.cluster:
        _warn("--threads %d is over the %d CPUs here, so the times will mislead", threads, cpus)


def resolve(
    specs: tuple[Path, ...],
    only: tuple[str, ...],
    config: str | None,
    json_path: Path | None = None,
    export: Path | None = None,
    summaries: Sequence[Path | None] = (),
    shapes: Sequence[str] = (),
    feeds_file: Path | None = None,
    whole_models: bool = False,
    **flags: Any,
) -> tuple[list["Workload"], list["OnnxModel"], "Settings"]:
    """Read what `workloads` and the settings' options gave. No SPEC means all in the log.

    `json_path`, the folder `export` and the `summaries` are what the command will write.
    Unless it takes `whole_models`, a model's nodes are workloads, which `only` picks from.
    """
    from tunecli.ops.loading import load_plugins
    from tunecli.spec.settings import load_settings
    from tunecli.spec.workloads import load_workloads, logged_workloads, select

    settings = load_settings(config, flags)
    inputs = [*specs, settings.log, *settings.plugins, Path(config or ""), feeds_file or Path()]
    if export:
        check_outputs(inputs, export / MANIFEST, kind="export")
        inputs += [export, export / MANIFEST]
    check_outputs(inputs, json_path, kind="results")
    check_outputs([*inputs, json_path or Path()], *summaries)
    load_plugins(settings.plugins)
    paths = [path for path in specs if path.suffix.lower() == ".onnx"]
    files = [path for path in specs if path not in paths]
    if not paths and (shapes or feeds_file):
        raise InputError("--shape and --inputs are for ONNX models, and no SPEC is one")
    found = load_workloads(files) if specs else logged_workloads(settings.log)
    models = _open_models(paths, shapes, feeds_file, settings) if paths else []
    for model in models:
        if model.name in [workload.name for workload in found]:
            raise InputError(f"a workload has the name of {model.path}, {model.name!r}: rename one")
    if whole_models:
        chosen = select([*found, *models], only)
        return [w for w in found if w in chosen], [m for m in models if m in chosen], settings
    found += [workload for model in models for workload in model.workloads()]
    return select(found, only), models, settings


def _open_models(
    paths: Sequence[Path], shapes: Sequence[str], feeds_file: Path | None, settings: "Settings"
) -> list["OnnxModel"]:
    try:
        from tunecli.models.onnx_model import open_models
    except ImportError:
        raise InputError("reading ONNX needs an extra: pip install 'tunecli[onnx]'") from None
    on_gpu = settings.target.lower().startswith("cuda")
    return open_models(paths, shapes, feeds_file, settings.log, any_size=not on_gpu)


def warn_of_guessed_sizes(models: Sequence["OnnxModel"]) -> None:
    """For commands that time kernels."""
    for model in models:
        if model.guessed:
            _warn("%s is timed on %s; --shape gives other sizes", model.path, model.example)
