"""An exported model's files.

The manifest names a plan, and holds its hash. The plan lists the turns, and names their files:
a library and its weights for a turn of ours, an ONNX model for the host's, and both for one whose
sizes may vary. Each file is named by the hash of its content.

A file of weights starts with int64s: their number, then for each its offset in bytes, its bits, its
rank, and `_MOST_AXES` sizes. They are floats, in the order of the library's `pack`.
"""

import contextlib
import hashlib
import json
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.core.errors import InputError
from tunecli.core.outputs import write_whole
from tunecli.core.tensors import Signature, Tensor
from tunecli.runtime.host import HostTurn
from tunecli.runtime.kernel import Kernel
from tunecli.runtime.manifest import Entry, damaged
from tunecli.runtime.model import Call, Model, Port, Turn
from tunecli.runtime.modules import open_x86_module
from tunecli.runtime.turns import Fit, NativeTurn, SizedTurn

_PLAN_VERSION = 1
_MOST_AXES = 13
_ALIGNMENT = 64


def _name_of(content: Any, suffix: str) -> str:
    return f"model-{hashlib.sha256(content).hexdigest()[:32]}{suffix}"


def store(folder: Path, content: Any, suffix: str) -> str:
    """Gives the file's name."""
    write_whole(folder / (name := _name_of(content, suffix)), content, "export")
    return name


def store_plan(folder: Path, plan: dict[str, Any], entry: Entry) -> Entry:
    """Gives the entry with its files added."""
    content = json.dumps({"version": _PLAN_VERSION, "sealed": _sealed(entry), **plan}).encode()
    keys = "library", "weights", "source"
    files = [turn[key] for turn in plan["turns"] for key in keys if key in turn]
    own = {"file": store(folder, content, ".plan"), "sha256": hashlib.sha256(content).hexdigest()}
    return entry | own | {"files": files}


def _sealed(entry: Entry) -> list[Any]:
    return [entry["key"], entry["features"], entry["machine"]["target"], entry["machine"]["arch"]]


def weights_file(tensors: Iterable[Tensor], arrays: Iterable[np.ndarray]) -> bytearray:
    tensors = list(tensors)
    table = np.zeros((len(tensors), 3 + _MOST_AXES), np.int64)
    content = bytearray(8 + table.nbytes)
    for at, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
        content += bytes(-len(content) % _ALIGNMENT)
        facts = [len(content), 8 * array.itemsize, len(tensor.shape), *tensor.shape]
        table[at, : len(facts)] = facts
        content += array.tobytes()
    content[: 8 + table.nbytes] = np.int64(len(tensors)).tobytes() + table.tobytes()
    return content


def _weights(content: Any, tensors: Iterable[Tensor]) -> dict[str, np.ndarray]:
    tensors = list(tensors)
    table = np.ndarray((len(tensors), 3 + _MOST_AXES), np.int64, content, 8)
    pairs = zip(tensors, table[:, 0].tolist(), strict=True)
    return {t.name: np.ndarray(t.shape, t.dtype, content, offset) for t, offset in pairs}


def _mapped(folder: Path, name: str, file: str) -> Any:
    """It stays readable if a later export removes the file."""
    with contextlib.suppress(OSError, ValueError), (folder / file).open("rb") as stream:
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        if _name_of(content, Path(file).suffix) == file:
            return content
    raise InputError(
        f"{folder / file}, a part of the model {name!r}, is missing or damaged: export it again"
    )


def read_plan(folder: Path, name: str, entry: Entry) -> dict[str, Any]:
    content = _mapped(folder, name, entry["file"])[:]
    if hashlib.sha256(content).hexdigest() != entry["sha256"]:
        raise damaged(folder, name, f"its sha256 is not that of {entry['file']}")
    plan = json.loads(content)
    if plan["version"] > _PLAN_VERSION:
        raise InputError(f"the model {name!r} is from a later release: upgrade tunecli")
    if plan["sealed"] != _sealed(entry):
        raise damaged(folder, name, "its key, machine or features are not those of its plan")
    return plan


def open_model(folder: Path, name: str, entry: Entry, threads: int) -> Model:
    plan = read_plan(folder, name, entry)

    def native(turn: dict[str, Any]) -> NativeTurn:
        _mapped(folder, name, turn["library"])  # the dynamic loader crashes on a damaged one
        signature = Signature.from_json(turn["signature"])
        if (machine := entry["machine"])["target"] == "cuda":
            from tunecli.runtime.cuda import open_kernel

            kernel: Kernel = open_kernel(name, folder / turn["library"], machine["arch"], signature)
        else:
            kernel = Kernel(open_x86_module(folder / turn["library"]), signature, threads)
        weights = _weights(_mapped(folder, name, turn["weights"]), signature.constants)
        return NativeTurn(kernel.bind(**weights), turn, Fit(**turn["fit"]))

    def call_of(turn: dict[str, Any]) -> Call:
        if "source" not in turn:
            return native(turn)
        source, names = _mapped(folder, name, turn["source"]), (turn["inputs"], turn["outputs"])
        if "library" not in turn:
            return HostTurn(source[:], *names, threads if turn["parallel"] else 1, turn["waiting"])
        return SizedTurn(
            lambda: source[:], names, threads, native(turn), entry["machine"]["target"]
        )

    turns = [Turn(turn["inputs"], turn["outputs"], call_of(turn)) for turn in plan["turns"]]
    inputs, outputs = ([Port(**port) for port in plan[key]] for key in ("inputs", "outputs"))
    return Model(inputs, outputs, turns, plan["about"])
