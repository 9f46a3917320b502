"""Templates: how to compute. A folder per target; each file there registers its own."""

import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module

from tunecli.templates.base import REGISTRY, Template


@cache
def _import_built_in(kind: str) -> None:
    package = import_module(f"{__name__}.{kind}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)


def templates(kind: str) -> dict[str, Template]:
    """Every template for "x86" or "cuda", by name."""
    _import_built_in(kind)
    return {name: t for name, t in sorted(REGISTRY.items()) if kind in t.targets}


def matches(name: str, globs: Sequence[str]) -> bool:
    """Whether the globs, if there are any, admit a template. They may leave its target out."""
    spellings = (name.lower(), name.lower().partition(".")[2])
    return not globs or any(fnmatchcase(s, glob.lower()) for glob in globs for s in spellings)
