"""Workload files from other tools' descriptions of a network. A file here for each format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecli.core.errors import InputError, suggest
from tunecli.spec.importers import autotvm
from tunecli.spec.importers.benchdnn import batch
from tunecli.spec.importers.reading import Reading, text_lines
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


def _form(path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        return "onnx"
    return "autotvm" if any(x.lstrip().startswith("{") for x in text_lines(path)) else "benchdnn"


def _read(
    path: Path, form: str, shapes: Sequence[str], chains: bool, driver: str | None, into: Reading
) -> str:
    """Returns what the file was read as."""
    if driver and form != "benchdnn":
        raise InputError(f"--{driver} is for benchdnn files, and {path} is read as {form}")
    if form == "onnx":
        try:
            from tunecli.spec.importers.onnx import listing
        except ImportError:
            raise InputError("reading ONNX needs an extra: pip install 'tunecli[onnx]'") from None
        listing.read(path, shapes, chains, into)
        return "an ONNX model"
    if shapes or chains:
        raise InputError(f"--shape and --chains are for ONNX models, and {path} is read as text")
    if form == "autotvm":
        autotvm.read(text_lines(path), into)
        return "an AutoTVM log"
    if batch.read(path, driver, into) == "deconv":
        return "a benchdnn file of deconvolutions"
    return "a benchdnn file"


def import_file(
    path: Path,
    form: str | None = None,
    layout: str | None = None,
    shapes: Sequence[str] = (),
    chains: bool = False,
    driver: str | None = None,
) -> Imported:
    """`form` is onnx, benchdnn or autotvm; benchdnn's `driver` is conv or deconv.

    None tells either from the file's name and lines.
    """
    reading = Reading(_channels_last(layout))
    try:
        source = _read(path, form or _form(path), shapes, chains, driver, reading)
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
