"""The one rule for every file that a command writes: it replaces only a file of its own kind.

`check_outputs` applies the rule before any work, and `write_whole` again as it writes.
"""

import json
import os
import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from tunecli.core.errors import InputError

# The files that cost their owner work. A report or a page is of no kind, and is made again at will.
Kind = Literal["log", "export", "results", "workloads", "model", "program"]

MANIFEST = "manifest.json"

_DESCRIPTIONS: dict[Kind, str] = {
    "log": "a tuning log",
    "export": "part of an export",
    "results": "a file of --json results",
    "workloads": "a workload or settings file",
    "model": "an ONNX model",
    "program": "a Python file",
}
_SUFFIXES: dict[str, Kind] = {
    ".yaml": "workloads",
    ".yml": "workloads",
    ".onnx": "model",
    ".py": "program",
}
_EXPORTED = (".so", ".plan", ".turn", ".weights")
_LOG_LINE = re.compile(rb'\{"version": ?\d+, ?"kind":')
_HEAD_BYTES = 1 << 16


def check_outputs(inputs: Iterable[Path], *outputs: Path | None, kind: Kind | None = None) -> None:
    """Each output can be written, is no input or other output, and replaces only its own `kind`."""
    taken = [os.path.realpath(path) for path in inputs]
    for path in filter(None, outputs):
        try:
            if _is_stream(path):
                continue
            if (real := os.path.realpath(path)) in taken:
                raise InputError(
                    f"{path} is used for something else in this command: choose another"
                )
            taken.append(real)
            _check_kind(path, Path(real), kind)
            _check_permission(path, Path(real))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_whole(path: Path, content: str | bytes, kind: Kind | None = None) -> None:
    """Replace `path` in one step, so that a failure leaves what was there."""
    check_outputs((), path, kind=kind)
    data = content.encode() if isinstance(content, str) else content
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        partial = real.with_name(f".tunecli-{os.getpid()}-{threading.get_ident()}.partial")
        try:
            partial.write_bytes(data)
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, where there is nothing to replace."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _check_kind(path: Path, real: Path, kind: Kind | None) -> None:
    if _SUFFIXES.get(path.suffix.lower()) == "workloads" != kind:  # as in `bench --json net.yaml`
        raise InputError(
            f"results would be written to {path}: the option before it takes a file of its "
            "own, as in --json results.json"
        )
    if real.is_file() and (found := _kind_of(real)) and found != kind:
        raise InputError(
            f"{path} is {_DESCRIPTIONS[found]}, which this command would destroy: "
            "choose another name"
        )


def _check_permission(path: Path, real: Path) -> None:
    folder = next(parent for parent in real.parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {folder} is not a folder that may be written")
    if os.path.lexists(real) and not (real.is_file() and os.access(real, os.W_OK)):
        raise InputError(f"cannot write {path}: it is read-only, a folder or a loop of links")


def _kind_of(file: Path) -> Kind | None:
    """Our own formats are known by their content, whatever they are called."""
    if file.suffix in _EXPORTED and (file.parent / MANIFEST).is_file():
        return "export"
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
    if head.startswith(b"{"):
        if _LOG_LINE.search(head):
            return "log"
        keys = _json_object(file).keys()
        if {"version", "kernels"} <= keys:
            return "export"
        if {"version", "machine", "results"} <= keys:
            return "results"
    return _SUFFIXES.get(file.suffix.lower())


def _json_object(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        return {}
