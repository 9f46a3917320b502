"""ONNX nodes into a graph of ours, one by one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.core.sizes import Extent, symbols_in, usual
from tunecli.graph import graph as ours
from tunecli.graph.builder import Builder, Item
from tunecli.graph.graph import Constant, Unsupported
from tunecli.spec.importers.onnx import understood
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.nodes import well_formed
from tunecli.spec.importers.onnx.protos import label
from tunecli.spec.importers.onnx.rules import RULES
from tunecli.spec.importers.onnx.sizes import FreeSizes
from tunecli.spec.importers.onnx.step import NodeView

# ONNX Runtime computes float16 in float32, and rounds less often than kernels in a row would.
_DTYPES = ("float32", "float64")


class Translator:
    """A tensor that no node so far has made becomes an input when it is first read."""

    def __init__(
        self, graph: ModelGraph, free: FreeSizes | None = None, builder: Builder | None = None
    ) -> None:
        """Without `free`, every size is the example's."""
        self.graph, self.free, self.builder = graph, free, builder or Builder()
        self.items: dict[str, Item] = {}  # by the names of the model's tensors
        self.inputs: list[str] = []

    def item(self, name: str) -> Item:
        if name not in self.items:
            shape, dtype = self.graph.shape(name), self.graph.dtype(name)
            self.check_type(dtype)
            if 0 in shape:
                raise Unsupported("it has an empty tensor")
            if name in self.graph.constants:
                if self.free and self.free.varies(name) and symbols_in(self.elements(name)):
                    raise Unsupported("it computes with a size that varies")
                self.items[name] = Constant.source(name, shape, dtype)
            else:
                shape = self.free.shape_of_given(name) if self.free else shape
                self.items[name] = self.builder.reshape(self.given(shape or [1], dtype), shape)
                self.inputs.append(name)
        return self.items[name]

    def elements(self, name: str) -> list[Extent]:
        """Of a constant."""
        array = self.free.value(name, self._shape_of) if self.free else self.graph.array(name)
        return array.ravel().tolist()

    def _shape_of(self, name: str) -> Sequence[Extent]:
        assert self.free
        return self.items[name].shape if name in self.items else self.free.shape_of_given(name)

    def check_type(self, dtype: str) -> None:
        if dtype not in _DTYPES:
            raise Unsupported(f"it computes in {dtype}")

    def given(self, shape: Sequence[int], dtype: str) -> Item:
        return self.builder.input(shape, dtype)

    def add(self, node: Any) -> None:
        graph = self.graph
        if refusal := graph.refusals.get(node.output[0]):
            raise Unsupported(refusal)
        understood.check(graph, node)
        if node.op_type not in RULES:
            raise Unsupported("it has no kernel in a whole model")
        self.builder.label = self.label(node)
        with well_formed():
            step = NodeView(graph, node, self.builder, self.item, self.items, self.elements)
            made = RULES[node.op_type](step)
        results = dict(zip(node.output, made if isinstance(made, list) else [made], strict=False))
        for name, result in results.items():
            shape = self.free.in_example(result.shape) if self.free else list(result.shape)
            if shape != graph.shape(name):
                raise Unsupported(f"ONNX gives it the shape {graph.shape(name)}, and we {shape}")
            if any(symbols_in([size]) and usual(size) < 2 for size in result.shape):
                raise Unsupported("a size that varies is 1 in the example")
        self.items |= results

    def label(self, node: Any) -> str:
        return label(self.graph.origin(node))


class _Constants(Mapping[str, np.ndarray]):
    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph

    def __getitem__(self, name: str) -> np.ndarray:
        return self._graph.array(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._graph.constants)

    def __len__(self) -> int:
        return len(self._graph.constants)


@dataclass(frozen=True)
class Piece:
    """A graph of ours, and the model's tensors that its ends stand for."""

    graph: ours.Graph
    inputs: list[str]
    ranks: list[int]  # of its outputs, since ours give a scalar one axis
    sources: ours.Sources  # of its constants
    shapes: dict[str, list[Extent]]  # that tensors from outside must have for it to be right

    def fit(self, names: Sequence[str]) -> dict[str, Any]:
        """How a turn with these inputs calls it, as `runtime.turns.Fit` takes that."""
        least = {
            (str(node.sizes[symbol.name]), symbol.least)
            for node in self.graph.nodes
            for symbol in node.op.symbols
        }
        return {
            "reads": [names.index(name) for name in self.inputs],
            "shapes": [[*map(str, self.shapes[x])] if x in self.shapes else None for x in names],
            "least": sorted(least),
            "telling": [str(tensor.size) for tensor in self.graph.inputs[len(self.inputs) :]],
            "ranks": self.ranks,
        }


class Untranslatable(Unsupported):
    def __init__(self, node: Any, reason: Unsupported) -> None:
        super().__init__(str(reason))
        self.node = node


def translate(
    graph: ModelGraph, nodes: Iterable[Any], outputs: Sequence[str], free: FreeSizes | None = None
) -> Piece:
    """Its inputs that the model has too come first, in the model's order."""
    translator, nodes = Translator(graph, free), list(nodes)
    builder = translator.builder
    node = nodes[0]
    try:
        for name in graph.inputs:
            if any(name in node.input for node in nodes) and graph.dtype(name) in _DTYPES:
                translator.item(name)
        for node in nodes:
            translator.add(node)
        for name in outputs:
            node = graph.producers[name]
            builder.label = translator.label(node)
            y = translator.item(name)
            builder.output(builder.reshape(y, y.shape or [1]))
        fused = builder.graph()
    except Unsupported as reason:
        raise Untranslatable(node, reason) from None
    ranks, shapes = [len(graph.shape(name)) for name in outputs], free.given if free else {}
    return Piece(fused, translator.inputs, ranks, _Constants(graph), shapes)
