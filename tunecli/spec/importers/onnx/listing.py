"""An ONNX model's nodes as workloads, in the file's layout or in the one that was asked for.

Layers are fused by the passes that fuse a whole model. But this also lists what a whole model
leaves to its host, such as the integer sums of a quantised layer, and it needs no weights.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError
from tunecli.core.tensors import Tensor, is_integer
from tunecli.graph.builder import Builder, Item
from tunecli.graph.graph import Constant, Unsupported
from tunecli.graph.values import Value
from tunecli.ops.base import Op
from tunecli.spec.importers.onnx import files, quantization, understood
from tunecli.spec.importers.onnx.chains import chained
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.nodes import (
    READERS,
    WEIGHTED,
    Keys,
    caveats,
    keys_of,
    well_formed,
)
from tunecli.spec.importers.onnx.protos import (
    STANDARD,
    declared_shape,
    fixed_shape,
    label,
    optional_input,
    reads,
    subgraphs,
)
from tunecli.spec.importers.onnx.translation import Translator
from tunecli.spec.importers.reading import Reading
from tunecli.spec.writing import one_line

_GLUE = ("Identity", "Transpose", "QuantizeLinear", "DequantizeLinear")  # within one fused node


def _has_reader(graph: ModelGraph, node: Any) -> bool:
    known = node.op_type in READERS and node.domain in STANDARD
    return known and not quantization.requantises(graph, node)


class _Listing(Translator):
    """The builder's nodes are named by the places of the model's nodes."""

    def __init__(self, graph: ModelGraph, reading: Reading) -> None:
        super().__init__(graph, builder=Builder(channels_last=bool(reading.channels_last)))
        self.reading = reading
        self.alone: list[tuple[str, Keys]] = []  # the workloads that nothing can be fused with
        self.left: dict[str, str] = {}  # by a node's output: why it is no workload
        self._places = {node.output[0]: str(place) for place, node in enumerate(graph.nodes)}
        self._biases: set[str] = set()  # the outputs of the nodes that an integer layer has taken
        images = [
            graph.static_shape(node.input[0]) or ()
            for node in graph.nodes
            if node.input and any(word in node.op_type for word in ("Conv", "Pool", "Resize"))
        ]
        # Where an operator has no layout, a tensor of the rank of the images counts as one.
        self._moved_ranks = set(map(len, images)) - {0, 1, 2} if reading.channels_last else set()

    def label(self, node: Any) -> str:
        return self._places[node.output[0]]

    def check_type(self, dtype: str) -> None:
        if dtype not in ("float16", "bfloat16"):
            super().check_type(dtype)

    def _order(self, rank: int) -> list[int]:
        return [0, *range(2, rank), 1] if rank in self._moved_ranks else list(range(rank))

    def given(self, shape: Sequence[int], dtype: str) -> Item:
        return self.builder.input(shape, dtype, self._order(len(shape)))

    def take(self, node: Any) -> None:
        graph, origin = self.graph, self.graph.origin(node)
        if _has_reader(graph, node):
            with self.reading.entry(label(origin), origin.op_type):
                if self._take_layer(node):
                    return
        elif node.output[0] in self._biases:
            return
        else:
            try:
                return self.add(node)
            except Unsupported as reason:
                self.left[node.output[0]] = str(reason)
        self.keep(reads(node))

    def add(self, node: Any) -> None:
        if subgraphs(node):
            raise Unsupported("the graphs inside it are not read")
        if node.op_type == "QuantizeLinear" and understood.passes(self.graph, node):
            raise Unsupported("it requantises the result of a quantised operator")
        if node.op_type == "DequantizeLinear" and understood.passes(self.graph, node):
            raise Unsupported("there is no such operator here")
        # Of what is done to rescaled sums, only ReLU means the same on the integers.
        held = [self.items[name].dtype for name in node.input if name in self.items]
        rescaled = any(map(is_integer, held)) and node.op_type not in ("Relu", "Identity")
        if rescaled or quantization.reads_integers(self.graph, node):
            raise Unsupported("it is quantised, and has no workload on integers")
        super().add(node)

    def keep(self, names: Sequence[str]) -> None:
        """These tensors are needed as they are, so nothing is fused across them."""
        for item in map(self.items.get, names):
            if isinstance(item, Value):
                self.builder.output(item, item.order)

    def _take_layer(self, node: Any) -> bool:
        """True if it went into the builder."""
        graph, reading, origin = self.graph, self.reading, self.graph.origin(node)
        understood.check(graph, node)
        keys = keys_of(graph, node)
        with well_formed():
            keys |= quantization.integer_types(graph, node, keys)
        op = reading.validated(keys).op
        shape, expected = list(op.outputs()[0].shape), graph.shape(node.output[0])
        if math.prod(shape) != math.prod(expected):
            raise Unsupported(f"ONNX gives it the shape {expected}, and its workload has {shape}")
        for find in caveats, quantization.caveats:
            for part in find(graph, node, keys):
                reading.leave_out(label(origin), f"{origin.op_type}: {part}")
        # What follows a QLinear node sees its requantised result, and not the sums.
        if node.op_type not in WEIGHTED or node.op_type.startswith("QLinear"):
            self.alone.append((self.label(node), self._laid_out(keys)))
            return False
        output = node.output[0]
        if is_integer(keys["dtype"]) and (added := quantization.bias_after(graph, node, keys)):
            op, output = reading.validated(keys | {"bias": True}).op, added.output[0]
            self._biases.add(output)
        self.builder.label = self.label(node)
        self.items[output] = self.builder.reshape(self._weighted(node, op), expected)
        return True

    def _laid_out(self, keys: Keys) -> Keys:
        if "layout" in keys or "input" not in keys:
            return keys
        order = self._order(len(keys["input"]))
        moved = {
            key: [keys[key][at] for at in order] for key in ("input", "padding") if key in keys
        }
        return (
            keys
            | moved
            | ({"axis": order.index(keys["axis"] % len(order))} if "axis" in keys else {})
        )

    def _weighted(self, node: Any, op: Op) -> Value:
        builder, layout = self.builder, getattr(op, "layout", "")
        order = [0, *range(2, len(layout)), 1] if layout.endswith("C") else []
        names = [node.input[0], node.input[1], optional_input(node, 2)]

        def operand(name: str, tensor: Tensor) -> Item:
            """The model's tensor if that fits, or else one that stands in for it."""
            item = self.items.get(name)
            if tensor.constant:
                return Constant.source(name, tensor.shape, tensor.dtype)
            if item and (item.size, item.dtype) == (tensor.size, tensor.dtype):
                return builder.permute(item, order) if order and tensor.name == "input" else item
            self.keep([name])
            return builder.input(tensor.shape, tensor.dtype)

        if "float" in op.inputs()[0].dtype and names[0] not in self.graph.constants:
            self.item(names[0])  # so that a residual block can be told by its input
        inputs = {t.name: operand(name, t) for name, t in zip(names, op.inputs(), strict=False)}
        return builder.node(op.spelled_out(), inputs, order)

    def workloads(self, chains: bool) -> list[tuple[Any, Keys]]:
        """Each with its first node. Copies that only reorder axes are not among them."""
        self.keep(sorted(self.graph.outputs))
        fused = self.builder.graph()
        found = chained(fused) if chains else [(n.name, n.op.spelled_out()) for n in fused.nodes]
        found = [(place, keys) for place, keys in found if keys["op"] != "transpose"] + self.alone
        found.sort(key=lambda pair: int(pair[0]))
        return [(self.graph.nodes[int(place)], keys) for place, keys in found]


def _refuse_dynamic(path: Path, graph: ModelGraph) -> None:
    """Leaving out the nodes that depend on a dynamic input would leave out the model."""
    dynamic = {
        name: [str(size or "?") for size in declared_shape(kind) or ()]
        for name, kind in graph.inputs.items()
        if fixed_shape(kind) is None
    }
    read = (name for n in graph.nodes if _has_reader(graph, n) for name in n.input[:2] if name)
    if dynamic and any(graph.static_shape(name) is None for name in read):
        name, dims = next(iter(dynamic.items()))
        sizes = (dim if dim.isdigit() else "224" if axis else "1" for axis, dim in enumerate(dims))
        example = "x".join(sizes) or "1x3x224x224"
        shapes = ", ".join(f"{name} [{', '.join(dims)}]" for name, dims in dynamic.items())
        raise InputError(
            f"{one_line(f'{path}: dynamic input shapes: {shapes}')}. Fix each input, as in "
            f"--shape {one_line(name)}={example}, or each named dimension, with --shape NAME=1"
        )


def _list_the_rest(graph: ModelGraph, left: dict[str, str], reading: Reading) -> None:
    """Each node of the file that is left out, or else each of its parts that is."""
    parts_by_origin: dict[str, list[Any]] = {}
    for node in graph.nodes:
        parts_by_origin.setdefault(graph.origin(node).output[0], []).append(node)
    for parts in parts_by_origin.values():
        origin, rest = graph.origin(parts[0]), [p for p in parts if p.output[0] in left]
        work = [part for part in rest if part.op_type not in _GLUE]
        if len(rest) == len(parts):
            reading.leave_out(
                label(origin), f"{origin.op_type}: {left[(work or rest)[0].output[0]]}"
            )
        elif work:
            kinds = ", ".join(dict.fromkeys(part.op_type for part in work))
            reading.leave_out(label(origin), f"{origin.op_type}: the {kinds} within it")


def read(path: Path, shapes: Sequence[str], chains: bool, reading: Reading) -> None:
    model = files.load(path)
    # What the file says of inner tensors may hold only for its own input shapes.
    stated = (
        {} if shapes else {v.name: v.type for v in (*model.graph.value_info, *model.graph.output)}
    )
    with files.undamaged(path):
        graph = ModelGraph(model, files.shaped_inputs(model, shapes), stated, listed_from=path)
    _refuse_dynamic(path, graph)
    listing = _Listing(graph, reading)
    for node in graph.nodes:
        listing.take(node)
    for node, keys in listing.workloads(chains):
        origin = graph.origin(node)
        with reading.entry(label(origin), origin.op_type):
            reading.add(keys | {"cache": "cold"}, label(origin))
    _list_the_rest(graph, listing.left, reading)
