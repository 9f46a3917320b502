"""Users' own operators and templates, which register themselves as their module is imported."""

import contextlib
import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from functools import cache, partial
from importlib import import_module, metadata, util
from importlib.machinery import SourceFileLoader
from pathlib import Path

from tunecli.core.errors import InputError
from tunecli.ops import operators
from tunecli.ops.base import REGISTRY

ENTRY_POINTS = "tunecli.plugins"

_labels: dict[str, str] = {}  # how messages name each plugin, by its top-level module


def load_plugins(files: Iterable[Path]) -> None:
    """Those of installed packages, then these files. Loading one again does nothing."""
    for load in partial(_load_installed), *(partial(_load_file, file) for file in files):
        known = operators()
        with blaming_plugins():
            load()
        if taken := [name for name, cls in known.items() if REGISTRY[name] is not cls]:
            culprit = REGISTRY[taken[0]].__name__
            REGISTRY.update(known)
            raise InputError(f"the operator {taken[0]!r} exists: give {culprit} other `names`")
    for name, cls in operators().items():
        if not re.fullmatch(r"[a-z][a-z0-9_]+", name):
            raise InputError(
                f"{cls.__name__}.names must be a tuple of lower-case words, not {name!r}"
            )
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(cls.__abstractmethods__))
            raise InputError(f"the operator {name!r} ({cls.__name__}) must define {missing}")


@cache
def _load_installed() -> None:
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        _labels[entry.module.partition(".")[0]] = f"{entry.name} ({entry.value})"
        try:
            import_module(entry.module)
        except ModuleNotFoundError as error:
            if not f"{entry.module}.".startswith(f"{error.name}."):
                raise
            raise InputError(f"the plugin {entry.name}: {error}; reinstall or remove it") from None


def _load_file(file: Path) -> None:
    try:
        text = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the plugin {file}: {error.strerror}") from None
    # Operators are pickled by their module's name, which so is the same wherever a copy lies.
    name = f"tunecli_plugin_{hashlib.sha256(text).hexdigest()[:16]}"
    if name in sys.modules:
        return
    loader = SourceFileLoader(name, str(file.absolute()))
    spec = util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec
    sys.modules[name], _labels[name] = util.module_from_spec(spec), str(file)
    try:
        loader.exec_module(sys.modules[name])
    except SyntaxError as error:
        where = "".join(traceback.format_exception_only(error)).rstrip()
        raise InputError(f"the plugin {file} failed:\n{where}") from None


def plugin_failure(error: Exception) -> InputError | None:
    """For a bug that passed through a plugin's code: the traceback of the plugin's own frames."""
    own = [
        (frame, line, label)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (label := _labels.get(frame.f_globals.get("__name__", "").partition(".")[0]))
    ]
    if not own or isinstance(error, InputError | MemoryError):
        return None
    frames = traceback.StackSummary.extract((frame, line) for frame, line, _ in own).format()
    text = "".join([*frames, *traceback.format_exception_only(error)]).rstrip()
    return InputError(
        f"the plugin {own[-1][2]} failed:\nTraceback (most recent call last):\n{text}"
    )


@contextlib.contextmanager
def blaming_plugins(*spared: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, spared) or not (failure := plugin_failure(error)):
            raise
        raise failure from None
