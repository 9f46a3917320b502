"""An export's manifest: its entries, and the libraries that they describe.

Native code trusts the sizes that it is given, so nothing in an entry is used unchecked. Each
library ends in a seal, a copy of the facts that it must be run by, and is named by its content.
"""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tunecli.core.errors import InputError
from tunecli.core.outputs import MANIFEST, write_whole
from tunecli.core.tensors import ITEM_BYTES, Signature
from tunecli.runtime.unsealed import Disagreement, unsealed_signature

EXPORT_VERSION = 2  # adds variable kernels; a folder without any stays at version 1
MOST_THREADS = 1024
MODEL = "model"  # the `op` of a whole model

Entry = dict[str, Any]

_SEAL = b"\ntunecli seal: "  # the dynamic loader reads no further than the library's own end

_Bytes = Annotated[int, Field(ge=0, lt=1 << 40)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Tensor(_Strict):
    name: str
    shape: list[Annotated[int, Field(ge=0)]]
    dtype: str
    constant: bool

    @field_validator("dtype")
    @classmethod
    def _known(cls, dtype: str) -> str:
        if dtype not in ITEM_BYTES:
            raise ValueError(f"unknown type {dtype!r}")
        return dtype


class _Signature(_Strict):
    inputs: list[_Tensor]
    outputs: Annotated[list[_Tensor], Field(min_length=1)]
    managed: bool
    packed_bytes: _Bytes
    shared_bytes: _Bytes
    thread_bytes: _Bytes


class _Machine(_Strict):
    target: Literal["x86", "cuda"]
    arch: str
    threads: Annotated[int, Field(ge=1, le=MOST_THREADS)]


class _Workload(_Strict):
    op: str


class _Kernel(_Strict):
    """What is read of an entry. The rest is for people."""

    file: Annotated[str, Field(pattern=r"^[\w-]+\.so$")]
    sha256: str
    key: str
    machine: _Machine
    signature: _Signature
    workload: _Workload
    features: list[str] = []
    template: str | None = None
    config: dict[str, Any] | None = None
    source: str | None = None


class _Model(_Strict):
    file: Annotated[str, Field(pattern=r"^model-\w+\.plan$")]
    files: list[Annotated[str, Field(pattern=r"^model-\w+\.\w+$")]]
    sha256: str
    key: str
    machine: _Machine
    workload: _Workload
    features: list[str]


def is_model(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("workload") == {"op": MODEL}


def read_manifest(folder: Path) -> dict[str, Entry]:
    """Each kernel's and each model's entry, by its name."""
    entries = unchecked_entries(folder)
    for name, entry in entries.items():
        if fault := _fault_of(entry):
            raise damaged(folder, name, fault)
    return entries


def unchecked_entries(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if (version := int(manifest["version"])) <= EXPORT_VERSION:
            return {**manifest["kernels"], **manifest.get("models", {})}
    except OSError as error:
        raise InputError(f"{folder} is not a folder from `tunecli export`: {error}") from error
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or not from `tunecli export`: {error!r}") from error
    raise InputError(
        f"{path}: export format version {version} is newer than version {EXPORT_VERSION}, "
        "which this tunecli reads: upgrade tunecli"
    )


def _fault_of(entry: Any) -> str | None:
    try:
        kernel = (_Model if is_model(entry) else _Kernel).model_validate(entry)
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc'])) or 'its entry'}: {first['msg']}"
    if kernel.machine.target == "x86" and "features" not in entry:
        return "features: Field required"
    return None


def damaged(folder: Path, name: str, fault: str) -> InputError:
    return InputError(f"{folder / MANIFEST} is damaged at {name!r} ({fault}): export it again")


def _sealed_facts(entry: Entry) -> dict[str, Any]:
    facts = {key: entry.get(key) for key in ("key", "signature", "features")}
    return facts | {key: entry["machine"][key] for key in ("target", "arch")}


def store_library(folder: Path, library: bytes, entry: Entry) -> Entry:
    """Write a library, sealed. Gives its entry with the file's name and hash added."""
    library += _SEAL + json.dumps(_sealed_facts(entry)).encode()
    digest = hashlib.sha256(library).hexdigest()
    # Named by content: no user's text reaches a path, and a loaded one is never rewritten.
    file = f"{entry['key']}-{digest[:12]}.so"
    write_whole(folder / file, library, "export")
    return entry | {"file": file, "sha256": digest}


def checked_signature(folder: Path, name: str, entry: Entry) -> Signature:
    """How to call the entry's library, once that is known to be whole and to agree."""
    path = folder / entry["file"]
    library = b""
    with contextlib.suppress(OSError):
        library = path.read_bytes()
    # The dynamic loader crashes on a library that was cut short.
    if not library or hashlib.sha256(library).hexdigest() != entry["sha256"]:
        raise InputError(f"{path}, the kernel {name!r}, is missing or damaged: export it again")
    _, sealed, seal = library.rpartition(_SEAL)
    if not sealed:
        try:
            return unsealed_signature(library, entry)
        except Disagreement as fault:
            raise damaged(folder, name, str(fault)) from None
    facts = _sealed_facts(entry)
    for key, value in json.loads(seal).items():
        if facts.get(key) != value:
            raise damaged(folder, name, f"its {key} is not that of {entry['file']}")
    return Signature.from_json(entry["signature"])


def computation(entry: Entry) -> tuple[str, str]:
    """Kernels that agree in this can stand in for each other.

    A model's key ends in that of the sizes for which it was built first, after a _.
    """
    return entry["key"].partition("_")[0], entry["machine"]["target"]


def add_to_manifest(folder: Path, entries: dict[str, Entry]) -> None:
    """Add kernels. Each replaces only one of the same computation, whose library is removed."""
    with _locked(folder):
        before = unchecked_entries(folder) if (folder / MANIFEST).exists() else {}
        sound = {name: entry for name, entry in before.items() if not _fault_of(entry)}
        added = set(map(computation, entries.values()))
        renewed = {n for n, e in sound.items() if e.get("renamed") and computation(e) in added}
        after = {name: entry for name, entry in before.items() if name not in renewed} | entries
        for name, old in sound.items():
            if name in entries and computation(old) not in added:
                _keep_renamed(after, name, old)
        models = {name: entry for name, entry in after.items() if is_model(entry)}
        kernels = {name: entry for name, entry in after.items() if name not in models}
        # Models stand apart, so that release 0.1 still opens the kernels beside them.
        whole = {"version": _version_for(kernels), "kernels": kernels} | (
            {"models": models} if models else {}
        )
        manifest = json.dumps(whole, indent=1, ensure_ascii=False)
        write_whole(folder / MANIFEST, manifest + "\n", "export")
        for file in {file for entry in sound.values() for file in files_of(entry)}:
            if file not in manifest:
                (folder / file).unlink(missing_ok=True)


def files_of(entry: Entry) -> list[str]:
    return [entry["file"], *(entry["files"] if is_model(entry) else ())]


def _version_for(entries: dict[str, Entry]) -> int:
    sound = (entry for entry in entries.values() if not _fault_of(entry))
    return EXPORT_VERSION if any(entry["signature"].get("freed") for entry in sound) else 1


def _keep_renamed(entries: dict[str, Entry], name: str, old: Entry) -> None:
    """Its name has gone to another computation, such as the same layer at another batch size."""
    key, target = computation(old)
    suffix = target if key == computation(entries[name])[0] else key[:6]
    other = f"{name}.{suffix}"
    while other in entries:
        other += f".{target}"
    entries[other] = old | {"renamed": True}
    logging.getLogger(__name__).warning(
        "%r named another computation in this folder, whose kernel stays as %r", name, other
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that two exports into one folder both keep their kernels."""
    import fcntl  # only here, since manifests can be read on any system

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems lock no folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
