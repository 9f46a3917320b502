"""The table of rules, and what they share. A rule gives a node's result, or a list of them."""

from collections.abc import Callable
from typing import Any

from tunecli.core.sizes import Extent, symbols_in
from tunecli.graph.builder import Item
from tunecli.graph.graph import Unsupported
from tunecli.spec.importers.onnx.step import NodeView

Rule = Callable[[NodeView], Any]

RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)


def without(keys: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if name not in names}


def fixed(*sizes: Extent) -> bool:
    return not symbols_in(sizes)


def of_rank(s: NodeView, x: Item, rank: int) -> Item:
    return s.builder.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)
