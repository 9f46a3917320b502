"""Dynamo's symbolic sizes as ours, so that one compiled graph takes them all."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tunecli.core.sizes import Extent, Symbol, larger
from tunecli.graph.graph import Unsupported


class Dynamic:
    """`nodes` has the placeholder that gives each symbol its value, by the symbol's name."""

    def __init__(self, placeholders: Sequence[fx.Node], args: Sequence[Any]) -> None:
        examples = [node.meta.get("val") for node in placeholders]
        shapes = (each.shape for each in examples if isinstance(each, torch.Tensor))
        extents = {name for shape in shapes for n in shape for name in _names(n)}
        self.nodes: dict[str, fx.Node] = {}
        self._symbols: dict[str, Symbol] = {}
        for node, example, value in zip(placeholders, examples, args, strict=True):
            if isinstance(example, torch.SymInt) and (name := str(example.node.expr)) in extents:
                self.nodes[name] = node
                # Rounded, so that another run is likely to find the same kernels in the cache.
                self._symbols[name] = Symbol(name, 1, 2 ** math.ceil(math.log2(max(value, 2))))

    def extents(self, sizes: Sequence[Any]) -> tuple[Extent, ...]:
        return tuple(n if isinstance(n, int) else self._read(n.node.expr) for n in sizes)

    def _read(self, expression: Any) -> Extent:
        """One of SymPy's."""
        if expression.is_Integer:
            return int(expression)
        if str(expression) in self._symbols:
            return self._symbols[str(expression)].size
        match type(expression).__name__, list(map(self._read, expression.args)):
            case "Add", terms:
                return sum(terms)
            case "Mul", factors:
                return math.prod(factors)
            case "Pow", [base, int(power)] if power > 0:
                return math.prod([base] * power)
            case "FloorDiv" | "CleanDiv", [number, int(divisor)] if divisor > 0:
                return number // divisor
            case "Mod" | "PythonMod", [number, int(divisor)] if divisor > 0:
                return number % divisor
            case "Max", [first, second]:
                return larger(first, second)
        raise Unsupported(f"a size is computed as {expression}")


def _names(size: Any) -> list[str]:
    return [] if isinstance(size, int) else list(map(str, size.node.expr.free_symbols))


def value_at(extent: Extent, sizes: dict[str, int]) -> int:
    return extent if isinstance(extent, int) else extent.compute(lambda s: sizes[s.name])
