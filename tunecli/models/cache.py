"""Compiled nodes and models on disk, shared safely by any number of processes."""

import atexit
import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tunecli.core.files import cache_root
from tunecli.core.gpu_profiles import GPU_PROFILE_VARIABLE
from tunecli.core.machine import cache_bytes, cpu_info, host_features, usable_cores
from tunecli.core.profiles import PROFILE_VARIABLE
from tunecli.core.settings import Settings
from tunecli.templates.base import generator_hash

_UNUSED_S = 30 * 24 * 3600  # after which another version's or machine's folder is removed
_MARK = "tunecli-cache"  # a file in each folder of ours, touched at each use


def digest(*parts: Any) -> str:
    """Of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Cache:
    """An entry is a JSON file. It may name a binary file, which is named by its own content."""

    folder: Path

    def read(self, key: str) -> dict[str, Any] | None:
        """None unless the entry is there and whole."""
        try:
            stored = json.loads((self.folder / f"{key}.json").read_bytes())
            entry = stored["entry"]
            file = entry.get("file")
            if file and _content_name((self.folder / file).read_bytes(), Path(file).suffix) != file:
                return None
            return entry if stored["digest"] == digest(entry) else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def write(self, key: str, entry: dict[str, Any], binary: Path | None = None) -> dict[str, Any]:
        """Gives the entry as `read` would."""
        if binary:
            content = binary.read_bytes()
            entry = entry | {"file": _content_name(content, binary.suffix)}
            self._replace(entry["file"], content)
        entry = json.loads(json.dumps(entry))
        self._replace(f"{key}.json", json.dumps({"entry": entry, "digest": digest(entry)}).encode())
        return entry

    def _replace(self, name: str, content: bytes) -> None:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.write(content)
        Path(file.name).replace(self.folder / name)

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """While one process builds an entry, others that want it wait, and then find it."""
        with (self.folder / f"{key}.lock").open("w") as file:
            with contextlib.suppress(OSError):  # without locks, the work is only done twice
                fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _content_name(content: bytes, suffix: str) -> str:
    return hashlib.sha256(content).hexdigest()[:24] + suffix


def open_cache(settings: Settings) -> Cache:
    """The folder for this version of tunecli, this kind of machine and these settings."""
    machine = cpu_info("model name"), sorted(host_features()), list(map(cache_bytes, (1, 2, 3)))
    on_gpu = settings.target.lower().startswith("cuda")
    gpu = _own_gpu() if on_gpu else None
    plugins = [hashlib.sha256(path.read_bytes()).hexdigest() for path in settings.plugins]
    asked = settings.target, settings.threads or usable_cores(), settings.templates, plugins
    profile = Path(os.environ.get(GPU_PROFILE_VARIABLE if on_gpu else PROFILE_VARIABLE, ""))
    costs = profile.read_bytes().hex() if profile.is_file() else None
    kind = digest(generator_hash(), version("apache-tvm"), machine, gpu, asked, costs)
    return Cache(_made(cache_root() / kind))


def _own_gpu() -> dict[str, Any] | None:
    from tunecli.runtime.cuda_driver import NoGpu, device_facts

    try:
        return device_facts()
    except NoGpu:
        return None


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / _MARK).touch()
    except OSError as error:
        return _made(_stand_in(folder.parent, str(error.strerror)) / folder.name)
    for mark in folder.parent.glob(f"*/{_MARK}"):
        with contextlib.suppress(OSError):
            if mark.stat().st_mtime < time.time() - _UNUSED_S:
                shutil.rmtree(mark.parent)
    return folder


@cache
def _stand_in(root: Path, reason: str) -> Path:
    logging.getLogger(__name__).warning(
        "tunecli cannot keep kernels in %s (%s), so every process builds them anew; "
        "set TUNECLI_CACHE to a folder that it may write",
        *(root, reason),
    )
    folder, owner = tempfile.mkdtemp(prefix="tunecli-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
