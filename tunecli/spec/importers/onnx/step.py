"""One ONNX node, as a rule sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tunecli.graph.builder import Builder, Item
from tunecli.spec.importers.onnx.graph import Graph
from tunecli.spec.importers.onnx.protos import as_typed, attributes, optional_input


@dataclass(frozen=True)
class Step:
    graph: Graph
    node: Any
    builder: Builder
    item: Callable[[str], Item]  # of a tensor's name
    at_hand: Mapping[str, Item]  # the tensors that the builder has already

    @cached_property
    def given(self) -> dict[str, Any]:
        """The attributes."""
        return {name: as_typed(value) for name, value in attributes(self.node).items()}

    @property
    def opset(self) -> int:
        return self.graph.opset_of(self.node)

    @property
    def shape(self) -> list[int]:
        """Of the first output."""
        return self.graph.shape(self.node.output[0])

    @property
    def x(self) -> Item:
        return self.item(self.node.input[0])

    def input(self, index: int) -> Any:
        """None if it is absent."""
        name = optional_input(self.node, index)
        return self.item(name) if name else None

    def operand(self, index: int) -> Any:
        """The same, but a constant of one element is a number."""
        value = number(self.graph, optional_input(self.node, index))
        return self.input(index) if value is None else value

    def argument(self, index: int, attribute: str) -> Any:
        return self.graph.argument(self.node, index, attribute)


def number(graph: Graph, name: str) -> float | None:
    """The value of a constant that has one element."""
    values = graph.known(name) or []
    if len(values) != 1:
        return None
    return float(values[0] if graph.dtype(name) == "float64" else as_typed(values[0]))
