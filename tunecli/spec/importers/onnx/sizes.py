"""Symbolic sizes for a model with dynamic axes, so that one compiled turn takes them all.

Which sizes vary, and which vary together, is told from the model's shapes for two examples. That
is only a guess, and no result rests on it: a turn is translated for the shapes that were guessed,
and at run time it takes only inputs that have them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunecli.core.sizes import Extent, Symbol, least, symbols_in
from tunecli.graph.graph import Unsupported
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.protos import attributes, reads

_MOVES = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.floor_divide}


@dataclass(frozen=True)
class Samples:
    """The model at a second example, beside the first."""

    second: ModelGraph
    tuned: Mapping[str, Sequence[int]] = field(default_factory=dict)  # shapes, by tensor


class FreeSizes:
    """Of one turn. Each size that varies is `multiple` times a symbol, where both examples are."""

    def __init__(
        self, graph: ModelGraph, samples: Samples, varying: Collection[str], multiple: int = 1
    ) -> None:
        self._graph, self._samples, self._varying = graph, samples, varying
        self._multiple = multiple
        self.given: dict[str, list[Extent]] = {}  # the shapes of the tensors from outside the turn
        self._extents: dict[tuple[int, int], Extent] = {}  # by its sizes in the two examples
        self._example: dict[Symbol, int] = {}
        self._values: dict[str, np.ndarray] = {}

    def shape_of_given(self, name: str) -> list[Extent]:
        if name not in self.given:
            first = self._graph.shape(name)
            second = self._samples.second.static_shape(name) or first
            if len(second) != len(first):
                raise Unsupported("the number of its axes varies")
            tuned = self._samples.tuned.get(name, ())
            tuned = tuned if len(tuned) == len(first) else first
            sizes = enumerate(zip(first, second, tuned, strict=True))
            self.given[name] = [self._extent(axis, *each) for axis, each in sizes]
        return self.given[name]

    def _extent(self, axis: int, first: int, second: int, tuned: int) -> Extent:
        if first == second:
            return first
        if (first, second) not in self._extents:
            divides = axis and not (first % self._multiple or second % self._multiple)
            multiple = self._multiple if divides else 1
            # A kernel for one element could not tell an axis that varies from a broadcast one.
            usual = max(tuned // multiple, 2)
            symbol = Symbol(f"size{len(self._example)}", 1, usual)
            self._example[symbol] = first // multiple
            self._extents[first, second] = symbol.size * multiple
        return self._extents[first, second]

    def in_example(self, shape: Sequence[Extent]) -> list[int]:
        return [n if isinstance(n, int) else n.compute(self._example.__getitem__) for n in shape]

    def varies(self, name: str) -> bool:
        """Whether it is a constant only for as long as the sizes stay the same."""
        return name in self._graph.constants and name in self._varying

    def value(self, name: str, shape_of: Callable[[str], Sequence[Extent]]) -> np.ndarray:
        """Of a constant. It holds objects if it depends on the sizes."""
        if not self.varies(name):
            return self._graph.array(name)
        if name not in self._values:
            try:
                self._values[name] = self._computed(name, shape_of)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                raise Unsupported("it computes with a size that varies") from None
        return self._values[name]

    def _computed(self, name: str, shape_of: Callable[[str], Sequence[Extent]]) -> np.ndarray:
        graph = self._graph
        node = graph.producers[name]
        kind, given = node.op_type, attributes(node)
        if kind in ("Shape", "Size") and node.input[0] not in graph.constants:
            shape = list(shape_of(node.input[0]))[given.get("start") : given.get("end")]
            result: Any = _objects(shape) if kind == "Shape" else _objects(shape).prod()
        else:
            arrays = {each: self.value(each, shape_of) for each in reads(node)}
            if not any(array.dtype == object for array in arrays.values()):
                return graph.array(name)
            result = self._of_sizes(node, arrays)
        result = np.asarray(result, object)
        return result if symbols_in(result.flat) else graph.array(name)

    def _of_sizes(self, node: Any, arrays: dict[str, np.ndarray]) -> Any:
        kind, inputs = node.op_type, [arrays[name] for name in node.input if name]
        if kind in ("Shape", "Size"):
            return 0  # that of a list of sizes is fixed
        if self._graph.dtype(node.output[0]) not in ("int64", "int32"):
            raise TypeError
        if kind == "Cast":
            return inputs[0]
        if kind == "Div" and any(least(n) < 0 for n in inputs[0].astype(object).flat):
            raise ValueError  # ONNX rounds toward zero
        if kind == "Div" and np.any(inputs[1].astype(np.int64) < 1):
            raise ValueError
        if kind in _ARITHMETIC:
            return _ARITHMETIC[kind](*(array.astype(object) for array in inputs))
        moved = list(dict.fromkeys(node.input)) if kind == "Concat" else [node.input[0]]
        if kind not in _MOVES or any(arrays[n].dtype == object for n in arrays.keys() - {*moved}):
            raise TypeError
        # The node moves the elements' numbers as it would move the elements.
        elements: list[Any] = []
        for name in moved:
            array, first = arrays[name], len(elements)
            elements += array.ravel().tolist()
            arrays[name] = np.arange(first, len(elements)).reshape(array.shape)
        return _objects(elements)[self._graph.computed(node, arrays)[node.output[0]]]


def _objects(elements: Sequence[Extent]) -> np.ndarray:
    array = np.empty(len(elements), object)
    array[:] = elements
    return array
