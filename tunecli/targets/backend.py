"""What differs between targets in compiling, running and timing a kernel. Runs in workers."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tunecli.core.errors import InputError, suggest
from tunecli.core.machine import Target, require_platform
from tunecli.core.records import Cache
from tunecli.core.tensors import Signature
from tunecli.templates.base import Program

if TYPE_CHECKING:
    from tunecli.runtime.kernel import Kernel

_MODULES = {"x86": ".x86", "cuda": ".cuda.backend"}
KINDS = tuple(_MODULES)


class Rejected(Exception):
    """The compiled candidate is over a limit of the hardware."""


@dataclass(frozen=True)
class Compiled:
    module: Any
    signature: Signature
    code: str  # a hash of the generated code
    resources: dict[str, int] = field(default_factory=dict)


class Backend(ABC):
    """Each target has one, as `backend` in its module."""

    @abstractmethod
    def describe(self, arch: str | None, threads: int | None) -> Target: ...

    @abstractmethod
    def compile(self, program: Program, target: Any) -> Compiled: ...

    @abstractmethod
    def listing(self, compiled: Compiled, form: str) -> str:
        """The kernel as "source" or "asm"."""

    @abstractmethod
    def save(self, compiled: Compiled, target: Any, path: Path) -> dict[str, Any]:
        """Write a shared library. Returns what the manifest says of the hardware that it needs."""

    @abstractmethod
    def kernel(self, compiled: Compiled, target: Any) -> "Kernel": ...

    def upload(self, array: np.ndarray) -> Any:
        """The array as users of this target hold theirs."""
        return array

    def download(self, array: Any) -> np.ndarray:
        return array

    def fill(self, array: Any, value: float) -> None:
        array.fill(value)

    @abstractmethod
    def time_ms(self, call: Callable[[], Any], calls: int, cache: Cache, target: Any) -> float:
        """The mean time of so many calls."""


@cache
def backend_for(kind: str) -> Backend:
    # TVM imports ml_dtypes if it can, which doubles its start-up. Only our own bfloat16 needs it.
    loaded = sys.modules.setdefault("ml_dtypes", None)  # type: ignore[arg-type]
    try:
        return import_module(_MODULES[kind], __package__).backend
    finally:
        if not loaded:
            del sys.modules["ml_dtypes"]


def split_target(spec: str) -> tuple[str, str | None]:
    """The kind and architecture in a `--target` such as x86:haswell."""
    kind, _, arch = spec.strip().lower().partition(":")
    if kind not in KINDS:
        raise InputError(f"unknown target {spec!r}: {suggest(kind, KINDS)}")
    require_platform(kind)
    return kind, arch or None


def describe(spec: str, threads: int | None) -> Target:
    kind, arch = split_target(spec)
    return backend_for(kind).describe(arch, threads)
