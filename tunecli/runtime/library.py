"""Folders of exported kernels: a manifest, and a shared library for each kernel."""

import ctypes
import importlib.util
import json
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunecli.core.errors import InputError, suggest
from tunecli.core.machine import host_features, require_platform, usable_cores
from tunecli.core.outputs import MANIFEST, write_whole
from tunecli.core.tensors import Signature

if TYPE_CHECKING:
    from tunecli.runtime.kernel import Kernel

EXPORT_VERSION = 1


def read_manifest(folder: Path) -> dict[str, dict[str, Any]]:
    """Each kernel's entry, by its workload's name."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version, entries = int(manifest["version"]), manifest.get("kernels")
        if version <= EXPORT_VERSION:
            return dict(entries)
    except OSError as error:
        raise InputError(f"{folder} is not a folder from `tunecli export`: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or not from `tunecli export`: {error!r}") from error
    raise InputError(
        f"{path}: export format version {version} is newer than version {EXPORT_VERSION}, "
        "which this tunecli reads: upgrade tunecli"
    )


def add_to_manifest(folder: Path, entries: dict[str, dict[str, Any]]) -> None:
    """Add or replace kernels, and remove the libraries that only replaced ones used."""
    before = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    after = before | entries
    manifest = {"version": EXPORT_VERSION, "kernels": after}
    write_whole(
        folder / MANIFEST, json.dumps(manifest, indent=1, ensure_ascii=False) + "\n", "export"
    )
    for file in {e["file"] for e in before.values()} - {e["file"] for e in after.values()}:
        (folder / Path(file).name).unlink(missing_ok=True)


@cache
def load_tvm_library(name: str) -> ctypes.CDLL:
    """One of TVM's runtime libraries, without importing TVM and its compiler."""
    import tvm_ffi  # noqa: F401  (loads the library that the others link to)

    spec = importlib.util.find_spec("tvm")
    assert spec and spec.origin
    return ctypes.CDLL(str(Path(spec.origin).parent / "lib" / f"lib{name}.so"), ctypes.RTLD_GLOBAL)


def open_module(path: Path) -> Any:
    import tvm_ffi

    load_tvm_library("tvm_runtime")
    return tvm_ffi.load_module(path)


def open_x86_module(path: Path) -> Any:
    """A library whose parallel loops run on our pool. The first one supplies the pool's code."""
    from tunecli.runtime.pool import ENTRY, pool

    if not pool.call:
        module = open_module(path)
        if not module.implements_function(ENTRY):  # another version exported it
            from tunecli.targets.x86_pool import pool_module

            module = pool_module()
        pool.install(module, load_tvm_library("tvm_runtime"))
    return open_module(path)


class Library(Mapping[str, "Kernel"]):
    """Kernels by their workloads' names. Each is opened when it is first asked for."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.folder, self.entries = folder.absolute(), read_manifest(folder)
        self._threads = threads
        self._opened: dict[str, Kernel] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __repr__(self) -> str:
        return f"<tunecli kernels {list(self)}>"

    def __getitem__(self, name: str) -> "Kernel":
        if name not in self.entries:
            raise KeyError(f"{self.folder} has no kernel {name!r}: {suggest(name, self.entries)}")
        if name not in self._opened:
            self._opened[name] = self._open(name, self.entries[name])
        return self._opened[name]

    def _open(self, name: str, entry: dict[str, Any]) -> "Kernel":
        import hashlib

        from tunecli.runtime.kernel import Kernel

        machine, path = entry["machine"], self.folder / Path(entry["file"]).name
        # The dynamic loader crashes on a library that was cut short.
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != entry["sha256"]:
            raise InputError(f"{path}, the kernel {name!r}, is missing or damaged: export it again")
        if machine["target"] == "cuda":
            from tunecli.runtime.cuda import open_kernel

            return open_kernel(name, path, machine["arch"], Signature.from_json(entry["signature"]))
        require_platform("x86")
        if missing := sorted(set(entry["features"]) - host_features()):
            raise InputError(
                f"kernel {name!r} was built for {machine['arch']}, and this CPU lacks "
                f"{', '.join(missing)}: tune it here, or export with --target x86:CPU"
            )
        threads = self._threads or min(machine["threads"], usable_cores())
        return Kernel(open_x86_module(path), Signature.from_json(entry["signature"]), threads)


def load(folder: str | os.PathLike[str], threads: int | None = None) -> Library:
    """Open a folder that `tunecli export` wrote.

    A kernel runs on the threads that it was tuned for, capped by the cores that this process may
    use, unless `threads` says otherwise.
    """
    require_platform()
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 1024):
        raise InputError(f"threads must be a whole number from 1 to 1024, not {threads!r}")
    return Library(Path(folder), threads)
