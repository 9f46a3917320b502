"""What every template gives: whether it applies, its space, and TIR for a config."""

import hashlib
import inspect
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from tunecli.core.errors import InputError
from tunecli.core.space import Config, Space
from tunecli.core.tensors import Signature
from tunecli.ops.base import Op

REGISTRY: dict[str, "Template"] = {}

_FOLDER = Path(__file__).parent
_IMPORT = re.compile(r"from tunecli\.templates([\w.]*) import (\([^)]*|.*)")


@dataclass(frozen=True)
class Program:
    """A kernel as TIR, ready to compile."""

    module: Any  # a tvm.IRModule with the functions that `signature` describes
    signature: Signature
    pipeline: str = "default"  # the name of the TVM pipeline that lowers it


class Template(ABC):
    """A way to compute some operators on one kind of target. Defining a subclass registers it.

    Only `build` may import TVM: the process that searches never loads it.
    """

    name: ClassVar[str]  # such as "x86.direct"
    computes: ClassVar[Any] = ()  # the class of its operators, or a tuple of them
    targets: ClassVar[tuple[str, ...]] = ("x86",)
    fallback: ClassVar[bool] = False  # correct for anything, and seldom the fastest
    effective: ClassVar[bool] = False  # may do less arithmetic than `Op.flops`

    def __init_subclass__(cls) -> None:
        if "name" in cls.__dict__:
            if cls.name in REGISTRY:
                raise InputError(f"two templates are named {cls.name!r}: rename the plugin's")
            REGISTRY[cls.name] = cls()

    def declines(self, op: Op, target: Any) -> str | None:
        """Why this template does not apply, or None if it does."""
        return None if isinstance(op, self.computes) else "it computes other operators"

    @abstractmethod
    def space(self, op: Any, target: Any, tolerance: float) -> Space:
        """The splits and knobs. `tolerance` is the error that a candidate may have."""

    @abstractmethod
    def build(self, op: Any, target: Any, config: Config) -> Program: ...

    @property
    def built_in(self) -> bool:
        return type(self).__module__.startswith(f"{__package__}.")


def source_hash(*generators: Template | Op) -> str:
    """A hash of the code with which these templates and operators make kernels."""
    return _source_hash(frozenset(Path(inspect.getfile(type(each))) for each in generators))


@cache
def _source_hash(files: frozenset[Path]) -> str:
    """Of these files, and of all the templates' modules that they import in turn."""
    texts: dict[Path, bytes] = {}
    waiting = set(files)
    while waiting:
        file = waiting.pop()
        texts[file] = file.read_bytes()
        for package, names in _IMPORT.findall(texts[file].decode(errors="replace")):
            place = _FOLDER.joinpath(*package.split("."))
            paths = [place, *(place / name for name in re.findall(r"\w+", names))]
            waiting |= {p for path in paths if (p := path.with_suffix(".py")).is_file()}
        waiting -= texts.keys()
    return hashlib.sha256(b"".join(sorted(texts.values()))).hexdigest()[:12]
