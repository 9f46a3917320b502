"""Folders of exported kernels: a manifest, and a shared library for each kernel."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError, suggest
from tunecli.core.machine import host_features, require_platform, usable_cores
from tunecli.runtime.manifest import (
    MOST_THREADS,
    Entry,
    checked_signature,
    computation,
    is_model,
    read_manifest,
)
from tunecli.runtime.modules import open_x86_module


class Library(Mapping[str, Any]):
    """Kernels and models by their names. Each is opened when it is first asked for."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.folder, self.entries = folder.absolute(), read_manifest(folder)
        self._threads = threads
        self._opened: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __repr__(self) -> str:
        return f"<tunecli kernels {list(self)}>"

    def __getitem__(self, name: str) -> Any:
        if name not in self.entries:
            raise KeyError(f"{self.folder} has no kernel {name!r}: {suggest(name, self.entries)}")
        if name not in self._opened:
            try:
                self._opened[name] = self._open(name, self.entries[name])
            except (InputError, RuntimeError):
                if not (successor := self._successor(name, self.entries[name])):
                    raise
                self._opened[name] = self._open(name, successor)
        return self._opened[name]

    def _successor(self, name: str, entry: Entry) -> Entry | None:
        """The same computation's kernel, where a later export has removed this one."""
        if (self.folder / entry["file"]).exists():
            return None
        entries = read_manifest(self.folder)
        # A model under another name may have other weights.
        now = [other for its, other in entries.items() if its == name or not is_model(other)]
        return next((other for other in now if computation(other) == computation(entry)), None)

    def _open(self, name: str, entry: Entry) -> Any:
        from tunecli.runtime.kernel import Kernel

        machine, path = entry["machine"], self.folder / entry["file"]
        signature: Any = None if is_model(entry) else checked_signature(self.folder, name, entry)
        if machine["target"] == "cuda" and signature:
            from tunecli.runtime.cuda import open_kernel

            kernel = open_kernel(name, path, machine["arch"], signature)
            if entry["workload"].get("variable"):  # the one kind that needs the compiler to run
                return import_module("tunecli.tuning.per_size").PerSize(kernel, entry)
            return kernel
        if machine["target"] == "cuda":  # a model, whose threads are those of its host
            from tunecli.runtime.model_files import open_model

            return open_model(self.folder, name, entry, self._threads or usable_cores())
        require_platform("x86")
        if missing := sorted(set(entry["features"]) - host_features()):
            raise InputError(
                f"kernel {name!r} was built for {machine['arch']}, and this CPU lacks "
                f"{', '.join(missing)}: tune it here, or export with --target x86:CPU"
            )
        threads = self._threads or min(machine["threads"], usable_cores())
        if is_model(entry):
            from tunecli.runtime.model_files import open_model

            return open_model(self.folder, name, entry, threads)
        return Kernel(open_x86_module(path), signature, threads)


def load(folder: str | os.PathLike[str], threads: int | None = None) -> Library:
    """Open a folder that `tunecli export` wrote.

    A kernel runs on the threads that it was tuned for, capped by the cores that this process may
    use, unless `threads` says otherwise.
    """
    require_platform()
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= MOST_THREADS):
        raise InputError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
        )
    return Library(Path(folder), threads)
