"""Folding the nodes after a convolution or product into it, and convolutions into chains."""

import math
from dataclasses import dataclass, field
from typing import Any

from tunecli.spec.importers.onnx import understood
from tunecli.spec.importers.onnx.graph import Graph
from tunecli.spec.importers.onnx.protos import as_typed, attributes

_NO_OPS = ("Identity", "Dropout")  # at inference
_LONGEST_CHAIN = 3  # a longer one recomputes more of its borders than fusing saves
_OF_THE_CHAIN = ("layout", "input", "dtype", "weight_dtype", "constant_weights", "residual")


@dataclass
class Fused:
    """A workload's keys, and the nodes that it stands for."""

    keys: dict[str, Any]
    nodes: list[Any] = field(default_factory=list)
    skip: str | None = None  # the tensor that `residual` adds

    @property
    def input(self) -> str:
        return self.nodes[0].input[0]

    @property
    def output(self) -> str:
        return self.nodes[-1].output[0]


class Folder:
    """Folds in the order of a workload: scales and biases, then a residual, then an activation."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.taken: set[str] = set()  # the outputs of the nodes that some layer has folded in

    def readers(self, name: str) -> list[Any]:
        """Empty if the tensor is needed as it is: by the caller, or by what cannot be folded."""
        nodes = self.graph.readers[name]
        free = all(
            understood.passes(self.graph, n) and n.output[0] not in self.taken for n in nodes
        )
        inner = name not in self.graph.outputs and self.graph.static_shape(name) is not None
        return nodes if free and inner else []

    def _next(self, name: str, *kinds: str) -> Any:
        nodes = self.readers(name)
        return nodes[0] if len(nodes) == 1 and nodes[0].op_type in kinds else None

    def fold(self, layer: Fused) -> None:
        def take(nodes: list[Any], **keys: Any) -> None:
            layer.nodes += nodes
            layer.keys |= keys
            while node := self._next(layer.output, *_NO_OPS):
                layer.nodes.append(node)

        if layer.nodes[0].op_type.startswith("QLinear"):
            return  # what follows sees its requantised result, and not the sums
        # Of what is done to rescaled sums, only a bias and ReLU mean the same on the integers.
        rescaled = layer.keys["dtype"] != self.graph.dtype(layer.input)
        take([])
        while not layer.keys.get("residual") and (node := self._affine(layer)):
            take([node], **{"bias": True} if node.op_type not in ("Mul", "Div") else {})
        may_add = not (rescaled or layer.keys.get("residual"))
        if may_add and (node := self._next(layer.output, "Add", "Sum")):
            others = [name for name in node.input if name != layer.output]
            shapes = [self.graph.static_shape(name) for name in others]
            if len(node.input) == 2 and shapes == [self.graph.shape(layer.output)]:
                layer.skip = others[0]
                take([node], residual=True)
        found = self._activation(layer.output)
        if found and (not rescaled or found[1]["activation"] == "relu"):
            take(found[0], **found[1])
        self.taken.update(node.output[0] for node in layer.nodes[1:])

    def _affine(self, layer: Fused) -> Any:
        """The next node, if it scales or shifts each channel by a constant."""
        graph, x = self.graph, layer.output
        node = self._next(x, "Add", "Sub", "Mul", "Div", "BatchNormalization")
        if not node or (node.op_type not in ("Add", "Mul") and node.input[0] != x):
            return None
        others = [name for name in node.input if name != x]
        scalable = layer.keys["constant_weights"] and "float" in layer.keys["dtype"]
        if node.op_type not in ("Add", "Sub") and not scalable:
            return None
        if not others or not graph.constants.issuperset(others):
            return None
        rank = len(graph.shape(x))
        channel = rank - 1 if layer.keys["op"] == "matmul" else 1
        if layer.keys["op"] == "matmul" and graph.shape(x)[-1:] != [layer.keys["n"]]:
            channel = -1  # a product with a vector has no axis of channels
        if node.op_type == "BatchNormalization":
            return node if channel == 1 else None
        shape = graph.static_shape(others[0])
        if shape is None or graph.static_shape(node.output[0]) != graph.shape(x):
            return None
        first = attributes(node).get("axis", rank - len(shape))
        return node if all(n == 1 or d == channel for d, n in enumerate(shape, first)) else None

    def _activation(self, x: str) -> tuple[list[Any], dict[str, Any]] | None:
        if node := self._next(x, "Relu", "Sigmoid"):
            return [node], {"activation": node.op_type.lower()}
        if node := self._next(x, "LeakyRelu"):
            slope = as_typed(attributes(node).get("alpha", 0.01))
            return [node], {"activation": "leaky_relu", "negative_slope": slope}
        if node := self._next(x, "Gelu"):
            return [node], {"activation": "gelu"}
        if node := self._next(x, "Swish"):
            return [node], {"activation": "silu"}
        if node := self._next(x, "Clip"):
            bounds = [self.graph.known(name) if name else [math.inf] for name in node.input[1:]]
            old = [[attributes(node).get(key, math.inf)] for key in ("min", "max")]
            low, high = bounds + old[len(bounds) :]
            if low == [0] and high and (high == [6] or high[0] > 1e38):
                return [node], {"activation": "relu6" if high == [6] else "relu"}
        if nodes := self._spelt_out(x, ("Sigmoid", None), ("Mul", x)):
            return nodes, {"activation": "silu"}
        for scale in ("Div", 2**0.5), ("Mul", 0.5**0.5):
            for ending in (("Mul", x), ("Mul", 0.5)), (("Mul", 0.5), ("Mul", x)):
                if nodes := self._spelt_out(x, scale, ("Erf", None), ("Add", 1.0), *ending):
                    return nodes, {"activation": "gelu"}
        return None

    def _spelt_out(self, x: str, *steps: tuple[str, str | float | None]) -> list[Any] | None:
        """Nodes of these kinds in a row, with these other operands, as the only readers of x."""
        nodes: list[Any] = []
        at, choices = x, self.readers(x)
        for kind, operand in steps:
            fitting = (n for n in choices if n.op_type == kind and self._has(n, at, operand))
            if not (node := next(fitting, None)) or len(choices) != (1 if nodes else 2):
                return None
            nodes.append(node)
            at, choices = node.output[0], self.readers(node.output[0])
        return nodes

    def _has(self, node: Any, at: str, operand: str | float | None) -> bool:
        others = [name for name in node.input if name != at]
        if not isinstance(operand, float):
            return others == ([operand] if operand else [])
        value = (self.graph.known(others[0]) if others else None) or []
        in_order = node.op_type != "Div" or node.input[0] == at
        return in_order and len(value) == 1 and math.isclose(value[0], operand, rel_tol=1e-3)


def chained(layers: list[Fused], graph: Graph) -> list[Fused]:
    """Residual blocks as chains, then other runs of convolutions that only feed one another."""

    def fusable(layer: Fused) -> bool:
        keys = layer.keys
        return (
            keys["op"].startswith("conv") and "float" in keys["dtype"] and keys["constant_weights"]
        )

    starts = {layer.input: layer for layer in layers if fusable(layer)}
    runs: list[list[Fused]] = []
    followers: set[int] = set()
    for layer in layers:
        if id(layer) in followers:
            continue
        runs.append(run := [layer])
        while fusable(run[-1]) and not run[-1].skip and (x := run[-1].output) in starts:
            if len(graph.readers[x]) > 1 or x in graph.outputs:
                break
            run.append(starts[x])
            followers.add(id(run[-1]))
    return [_chain(block) for run in runs for block in _blocks(run)]


def _blocks(run: list[Fused]) -> list[list[Fused]]:
    if run[-1].skip:  # a chain can add only its own input
        whole = run[-1].skip == run[0].input and len(run) <= _LONGEST_CHAIN
        return [run] if whole or len(run) == 1 else [*_blocks(run[:-1]), run[-1:]]
    blocks: list[list[Fused]] = [[]]
    for layer in run:
        last = blocks[-1]
        separable = len(last) > 1 and last[-2].keys["groups"] > 1  # depthwise, then pointwise
        if separable or len(last) == _LONGEST_CHAIN:
            blocks.append([])
        blocks[-1].append(layer)
    return blocks


def _chain(block: list[Fused]) -> Fused:
    if len(block) == 1:
        return block[0]
    keys = {key: value for key, value in block[0].keys.items() if key in _OF_THE_CHAIN}
    layers = [{k: v for k, v in layer.keys.items() if k not in _OF_THE_CHAIN} for layer in block]
    keys |= {"op": "conv_chain", "residual": bool(block[-1].skip), "layers": layers}
    return Fused(keys, [node for layer in block for node in layer.nodes])
