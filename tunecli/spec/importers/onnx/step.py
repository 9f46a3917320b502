"""One ONNX node, as a rule sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tunecli.core.sizes import Extent, symbols_in
from tunecli.graph.builder import Builder, Item
from tunecli.graph.graph import Unsupported
from tunecli.graph.values import broadcast_shape
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.nodes import Keys, keys_of
from tunecli.spec.importers.onnx.protos import as_typed, attributes, optional_input


@dataclass(frozen=True)
class NodeView:
    graph: ModelGraph
    node: Any
    builder: Builder
    item: Callable[[str], Item]  # of a tensor's name
    at_hand: Mapping[str, Item]  # the tensors that the builder has already
    elements: Callable[[str], list[Extent]]  # of a constant, whose sizes may be symbolic

    @cached_property
    def given(self) -> dict[str, Any]:
        """The attributes."""
        return {name: as_typed(value) for name, value in attributes(self.node).items()}

    @property
    def opset(self) -> int:
        return self.graph.opset_of(self.node)

    @property
    def rank(self) -> int:
        """Of the first output. Its sizes in `graph` hold only for the example."""
        return len(self.graph.shape(self.node.output[0]))

    @property
    def x(self) -> Item:
        return self.item(self.node.input[0])

    def input(self, index: int) -> Any:
        """None if it is absent."""
        name = optional_input(self.node, index)
        return self.item(name) if name else None

    def operand(self, index: int) -> Any:
        """The same, but a constant is a number if it has one element, or only repeats one."""
        name = optional_input(self.node, index)
        if (value := self.number(name)) is not None:
            return value
        if (shape := self._filled(name)) is not None:
            others = [x for x in self.node.input if x and x not in self.graph.constants]
            own = self.item(others[0]).shape
            if broadcast_shape([own, shape]) == own:
                return float(self.graph.array(name).flat[0])
        return self.input(index)

    def _filled(self, name: str) -> list[Extent] | None:
        """The shape of a constant such as exp(zeros_like(x))."""
        while name in self.graph.constants and (node := self.graph.producers.get(name)):
            if node.op_type == "ConstantOfShape":
                return self.elements(node.input[0])
            if node.op_type not in ("Cast", "Exp", "Identity", "Neg"):
                break
            name = node.input[0]
        return None

    def number(self, name: str) -> float | None:
        """The value of a constant that has one element."""
        values = self.graph.known(name) or []
        if len(values) != 1 or symbols_in(self.elements(name)):
            return None
        return float(values[0] if self.graph.dtype(name) == "float64" else as_typed(values[0]))

    def sizes(self, index: int, attribute: str) -> Any:
        """A constant input's elements, which may be symbolic, or else the attribute."""
        name = optional_input(self.node, index)
        if name and name not in self.graph.constants:
            raise Unsupported(f"its input {attribute} is not a constant in the file")
        return self.elements(name) if name else self.given.get(attribute)

    def argument(self, index: int, attribute: str) -> Any:
        """The same, as plain numbers."""
        if symbols_in((values := self.sizes(index, attribute)) or ()):
            raise Unsupported("it computes with a size that varies")
        return values

    def keys(self) -> Keys:
        """Of its workload at the example's sizes. The arguments in them hold for all sizes."""
        for index, name in enumerate(self.node.input):
            if index and self.graph.known(name) is not None:
                self.argument(index, "")
        return keys_of(self.graph, self.node)
