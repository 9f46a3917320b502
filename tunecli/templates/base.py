"""What every template gives: whether it applies, its space, and TIR for a config."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from tunecli.core.errors import InputError
from tunecli.core.space import Config, Space
from tunecli.core.tensors import Signature
from tunecli.ops.base import Op

REGISTRY: dict[str, "Template"] = {}

_PACKAGE = Path(__file__).parents[1]
_GENERATING = ("core", "ops", "targets", "templates")  # the folders that a kernel's code depends on


@dataclass(frozen=True)
class Program:
    """A kernel as TIR, ready to compile."""

    module: Any  # a tvm.IRModule with the functions that `signature` describes
    signature: Signature
    pipeline: str = "default"  # the name of the TVM pipeline that lowers it
    parts: Mapping[str, Any] = field(default_factory=dict)  # PrimFuncs that it calls by name


class Template(ABC):
    """A way to compute some operators on one kind of target. Defining a subclass registers it.

    Only `build` may import TVM: the process that searches never loads it.
    """

    name: ClassVar[str]  # such as "x86.direct"
    computes: ClassVar[Any] = ()  # the class of its operators, or a tuple of them
    targets: ClassVar[tuple[str, ...]] = ("x86",)
    fallback: ClassVar[bool] = False  # correct for anything, and seldom the fastest
    effective: ClassVar[bool] = False  # may do less arithmetic than `Op.flops`
    in_place: ClassVar[bool] = False  # the output may be the memory of an input of its shape
    least_tolerance: ClassVar[float] = 0.0  # it rounds too much for a workload that asks for less
    variable: ClassVar[bool] = False  # builds from `op.freed()`, so its kernels take any size

    def __init_subclass__(cls) -> None:
        if "name" in cls.__dict__:
            if cls.name in REGISTRY:
                raise InputError(f"two templates are named {cls.name!r}: rename the plugin's")
            REGISTRY[cls.name] = cls()

    def declines(self, op: Op, target: Any) -> str | None:
        """Why this template does not apply, or None if it does."""
        return None if isinstance(op, self.computes) else "it computes other operators"

    def refuses(self, op: Op, target: Any) -> str | None:
        """As `declines`, and for `variable` too. A GPU's kernels are compiled for each size."""
        fixed = op.symbols and not self.variable and target.kind == "x86"
        return self.declines(op, target) or ("it is built for fixed sizes" if fixed else None)

    @abstractmethod
    def space(self, op: Any, target: Any, tolerance: float) -> Space:
        """The splits and knobs. `tolerance` is the error that a candidate may have."""

    @abstractmethod
    def build(self, op: Any, target: Any, config: Config) -> Program: ...

    def pitched(self, op: Any) -> tuple[str, ...]:
        """The tensors that may be some of the channels, which are last, of a wider tensor."""
        return ()

    def build_pitched(
        self, op: Any, target: Any, config: Config, pitches: Mapping[str, int]
    ) -> Program:
        """`pitches` has the channels of the wider tensor, for those that lie in one."""
        return self.build(op, target, config)


def is_built_in(generator: Template | Op) -> bool:
    return type(generator).__module__.startswith(f"{_PACKAGE.name}.")


def generator_hash(*generators: Template | Op) -> str:
    """A hash of the text that makes kernels: tunecli's own, and the files of these plugins."""
    plugins = (inspect.getfile(type(each)) for each in generators if not is_built_in(each))
    names = [type(each).__name__ for each in generators if not is_built_in(each)]
    return _hash_of(tuple(plugins), tuple(names))


@cache
def _hash_of(plugins: tuple[str, ...], names: tuple[str, ...]) -> str:
    own = sorted(file for part in _GENERATING for file in (_PACKAGE / part).rglob("*.py"))
    digest = hashlib.sha256(" ".join(names).encode())
    for file in [*own, *map(Path, plugins)]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
