"""The graph: nodes in running order, over flat tensors and constants."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tunecli.core.sizes import Extent, Symbol, evaluate, symbols_in, usual
from tunecli.core.tensors import Tensor, numpy_dtype
from tunecli.ops import operators
from tunecli.ops.base import Op
from tunecli.ops.workload import Workload

Keys = dict[str, Any]  # of a workload
Sources = Mapping[str, np.ndarray]  # the model's own weights, by name


class Unsupported(Exception):
    """Why one part of a model, or one entry of a file, cannot be a workload."""


def operator(keys: Keys) -> Op:
    """From the keys that a workload file would hold."""
    try:
        return operators()[keys["op"]].model_validate(keys)
    except KeyError:
        raise Unsupported(f"there is no operator {keys['op']}") from None
    except ValueError as error:
        details = error.errors()[0]["msg"] if hasattr(error, "errors") else error
        details = str(details).removeprefix("Value error, ")
        raise Unsupported(f"{keys['op']} refuses it: {details}") from None


@dataclass(frozen=True, eq=False)
class Constant:
    """A recipe for an array. It is followed at each bind, since a model's weights may change."""

    shape: tuple[int, ...]
    dtype: str
    compute: Callable[[Sources], np.ndarray]  # may give a wider type, and any strides

    @classmethod
    def source(cls, name: str, shape: Sequence[int], dtype: str) -> "Constant":
        return cls(tuple(shape), dtype, lambda sources: sources[name])

    @classmethod
    def full(cls, shape: Sequence[int], value: float, dtype: str) -> "Constant":
        return cls(tuple(shape), dtype, lambda _: np.full(shape, value, np.float32))

    def derived(
        self, function: Callable[..., np.ndarray], shape: Sequence[int], *others: "Constant"
    ) -> "Constant":
        """`function` of this array and the others, reshaped to `shape`."""

        def compute(sources: Sources) -> np.ndarray:
            with np.errstate(all="ignore"):
                result = function(*(each.compute(sources) for each in (self, *others)))
            return np.reshape(result, shape)

        return Constant(tuple(shape), self.dtype, compute)

    def reshaped(self, shape: Sequence[int]) -> "Constant":
        return self.derived(np.asarray, shape)

    def array(self, sources: Sources) -> np.ndarray:
        return np.asarray(self.compute(sources), numpy_dtype(self.dtype), order="C")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Operand = str | Constant  # a tensor's name, or a constant
Shaped = tuple[Operand, tuple[Extent, ...]]


def _at_usual_sizes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _at_usual_sizes(each) for key, each in value.items()}
    return list(map(_at_usual_sizes, value)) if isinstance(value, list | tuple) else usual(value)


def _variable_key(keys: Keys, shapes: Mapping[str, Sequence[Extent]]) -> Keys:
    axes = {axis for shape in shapes.values() for axis, n in enumerate(shape) if symbols_in([n])}
    if not axes:
        return {}
    if "variable" not in operators().get(keys["op"], Op).model_fields:
        raise Unsupported(f"{keys['op']} takes only fixed sizes")
    if keys["op"] == "matmul":
        return {"variable": ["M"]}
    return {"variable": [keys["layout"][a] if "layout" in keys else a for a in sorted(axes)]}


@dataclass(frozen=True, eq=False)
class Node:
    """Tensors have no shapes of their own. Each node reads them in its operator's shapes."""

    name: str  # of the layer in the model
    op: Op
    inputs: dict[str, Operand]  # by the operator's names for them
    output: str
    parts: tuple[str, ...] = ()  # the names of the layers that were fused into it
    sizes: Mapping[str, Extent] = field(default_factory=dict)  # of the operator's freed axes

    @classmethod
    def of_keys(cls, name: str, keys: Keys, operands: Mapping[str, Shaped], output: str) -> "Node":
        """Where the shapes hold symbolic sizes, the operator's axes are freed to match."""
        shapes = {role: shape for role, (_, shape) in operands.items()}
        op = operator(_at_usual_sizes(keys) | _variable_key(keys, shapes))
        sizes: dict[str, Any] = {}
        pairs = [
            pair
            for tensor in (op.freed().inputs() if op.symbols else ())
            if symbols_in(tensor.shape)
            for pair in zip(tensor.shape, shapes[tensor.name], strict=True)
        ]
        for own, given in pairs:
            sizes.setdefault(str(own), given)
        sizes = {symbol.name: sizes[symbol.name] for symbol in op.symbols}
        if any(evaluate(str(own), sizes) != given for own, given in pairs):
            raise Unsupported("its inputs' sizes vary apart from one another")
        inputs = {tensor.name: operands[tensor.name][0] for tensor in op.inputs()}
        return cls(name, op, inputs, output, sizes=sizes)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The operator's inputs, then its output, with their sizes in the graph's terms."""
        op = self.op.freed()
        if not self.sizes:
            return {tensor.name: tensor for tensor in (*op.inputs(), *op.outputs())}
        return {
            t.name: replace(t, shape=tuple(evaluate(str(n), self.sizes) for n in t.shape))
            for t in (*op.inputs(), *op.outputs())
        }

    @property
    def result(self) -> Tensor:
        return [*self.tensors.values()][-1]

    @property
    def operands(self) -> dict[str, Shaped]:
        return {role: (operand, self.tensors[role].shape) for role, operand in self.inputs.items()}

    @property
    def reads(self) -> list[str]:
        return [each for each in self.inputs.values() if isinstance(each, str)]


@dataclass(frozen=True)
class Graph:
    """Every output is written by a node of its own."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]

    @property
    def symbols(self) -> list[Symbol]:
        """The sizes that may differ from call to call. Each is, alone, an extent of some input."""
        return symbols_in(extent for tensor in self.inputs for extent in tensor.shape)

    def readers(self) -> dict[str, list[Node | None]]:
        """By tensor, each node that reads it. None stands for the caller."""
        found: dict[str, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                found[name].append(node)
        for tensor in self.outputs:
            found[tensor.name].append(None)
        return found

    def constants(self) -> dict[str, tuple[Tensor, Constant]]:
        """Each node's constants, by the names that the compiled model gives them."""
        found = {}
        for index, node in enumerate(self.nodes):
            for tensor in node.op.inputs():
                if isinstance(operand := node.inputs[tensor.name], Constant):
                    name = constant_name(index, tensor.name)
                    found[name] = replace(tensor, name=name, constant=True), operand
        return found

    def constant_arrays(self, sources: Sources) -> dict[str, np.ndarray]:
        """What the compiled model's `bind` takes."""
        constants = self.constants().items()
        return {name: each.array(sources).reshape(t.shape) for name, (t, each) in constants}

    def workloads(self) -> list[Workload]:
        """One for each node. In a model, weights come from memory: they are timed cold."""
        return [
            Workload(node.name, node.op, node.op.op, node.op.default_tolerance(), cache="cold")
            for node in self.nodes
        ]

    def outline(self) -> list[Any]:
        """All that compiled code depends on, as plain data."""
        nodes = [
            (node.op.key, [x if isinstance(x, str) else None for x in node.inputs.values()])
            for node in self.nodes
        ]
        written = [node.output for node in self.nodes]
        ends = [(t.name, t.dtype, list(map(str, t.shape))) for t in self.inputs + self.outputs]
        sizes = [list(map(str, node.sizes.values())) for node in self.nodes]
        return [ends, nodes, written, sizes, [vars(symbol) for symbol in self.symbols]]


def constant_name(node_index: int, role: str) -> str:
    return f"node{node_index}_{role}"
