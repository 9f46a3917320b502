"""Operators: what to compute. Each file in these folders registers its own as it is imported."""

import pkgutil
from functools import cache
from importlib import import_module

from tunecli.ops.base import REGISTRY, Op


@cache
def _import_built_in() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)


def operators() -> dict[str, type[Op]]:
    """Every operator's class, by each value of `op` that names it."""
    _import_built_in()
    return dict(sorted(REGISTRY.items()))
