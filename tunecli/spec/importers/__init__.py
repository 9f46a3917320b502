"""Workload files from other tools' descriptions of a network. A file here for each format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecli.core.errors import InputError, suggest
from tunecli.spec.importers import autotvm, benchdnn
from tunecli.spec.importers.reading import Reading
from tunecli.spec.writing import workloads_yaml

_CHANNELS_LAST = {
    **dict.fromkeys(("channels_last", "NWC", "NHWC", "NDHWC"), True),
    **dict.fromkeys(("channels_first", "NCW", "NCHW", "NCDHW"), False),
}


@dataclass(frozen=True)
class Imported:
    text: str  # of the workload file
    workloads: int
    layers: int  # the sum of their counts
    left_out: list[str]


def _channels_last(layout: str | None) -> bool | None:
    if layout is None:
        return None
    for name, last in _CHANNELS_LAST.items():
        if name.lower() == layout.lower().replace("-", "_"):
            return last
    raise InputError(f"unknown --layout {layout!r}; {suggest(layout, _CHANNELS_LAST)}")


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; for an ONNX model, add --format onnx"
        ) from None


def _read(path: Path, form: str | None, shapes: Sequence[str], chains: bool, into: Reading) -> str:
    """Returns what the file was read as."""
    if form == "onnx" or (form is None and path.suffix.lower() == ".onnx"):
        try:
            from tunecli.spec.importers.onnx import model
        except ImportError:
            raise InputError("reading ONNX needs an extra: pip install 'tunecli[onnx]'") from None
        model.read(path, shapes, chains, into)
        return "an ONNX model"
    if shapes or chains:
        raise InputError(f"--shape and --chains are for ONNX models, and {path} is read as text")
    lines = _lines(path)
    if form == "autotvm" or (form is None and any(x.lstrip().startswith("{") for x in lines)):
        autotvm.read(lines, into)
        return "an AutoTVM log"
    benchdnn.read(lines, into)
    return "a benchdnn file"


def import_file(
    path: Path,
    form: str | None = None,
    layout: str | None = None,
    shapes: Sequence[str] = (),
    chains: bool = False,
) -> Imported:
    """`form` is onnx, benchdnn or autotvm; None tells it from the file's name and lines."""
    reading = Reading(_channels_last(layout))
    try:
        source = _read(path, form, shapes, chains, reading)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    left_out = reading.left_out()
    if not reading.workloads:
        reasons = "".join(f"\n  {line}" for line in left_out[:10])
        raise InputError(f"{path}, read as {source}, holds no workloads{reasons}")
    header = [f"Imported from {path.name}, {source}.", *(f"Left out: {x}" for x in left_out)]
    return Imported(
        workloads_yaml((w.to_json() for w in reading.workloads), header, reading.comments),
        len({workload.key for workload in reading.workloads}),
        sum(workload.count for workload in reading.workloads),
        left_out,
    )
