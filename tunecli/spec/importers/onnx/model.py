"""An ONNX model's nodes as workloads."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunecli.core.errors import InputError
from tunecli.spec.importers.onnx import quantization, understood
from tunecli.spec.importers.onnx.fusion import Folder, Fused, chained
from tunecli.spec.importers.onnx.graph import Graph
from tunecli.spec.importers.onnx.nodes import READERS, WEIGHTED, caveats
from tunecli.spec.importers.onnx.protos import STANDARD, subgraphs
from tunecli.spec.importers.reading import Reading, Unsupported
from tunecli.spec.writing import one_line

_GLUE = ("Identity", "Transpose", "QuantizeLinear", "DequantizeLinear")  # within one fused node
_FOLDABLE = "Add Sub Sum Mul Div BatchNormalization Relu Clip LeakyRelu Sigmoid Gelu".split()


def _name(node: Any) -> str:
    """/layer1/conv1/Conv, as PyTorch exports it, reads layer1.conv1."""
    name = str(node.name or node.output[0])
    return name.strip("/").removesuffix(f"/{node.op_type}").replace("/", ".")


def _layer(graph: Graph, node: Any, reading: Reading) -> Fused:
    understood.check(graph, node)
    try:
        keys = READERS[node.op_type](graph, node)
        keys |= quantization.integer_types(graph, node, keys)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        raise Unsupported("its inputs or attributes are malformed") from None
    shape = list(reading.validated(keys).op.outputs()[0].shape)
    expected = graph.shape(node.output[0])
    if math.prod(shape) != math.prod(expected):
        raise Unsupported(f"ONNX gives it the shape {expected}, and its workload has {shape}")
    return Fused(keys, [node])


def _refuse_dynamic(path: Path, graph: Graph, nodes: list[Any]) -> None:
    """Leaving out the nodes that depend on a dynamic input would leave out the model."""
    dynamic = graph.dynamic_inputs()
    if dynamic and any(
        graph.static_shape(name) is None for n in nodes for name in n.input[:2] if name
    ):
        name, dims = next(iter(dynamic.items()))
        sizes = (dim if dim.isdigit() else "224" if axis else "1" for axis, dim in enumerate(dims))
        example = "x".join(sizes) or "1x3x224x224"
        shapes = ", ".join(f"{name} [{', '.join(dims)}]" for name, dims in dynamic.items())
        raise InputError(
            f"{one_line(f'{path}: dynamic input shapes: {shapes}')}. Fix each input, as in "
            f"--shape {one_line(name)}={example}, or each named dimension, with --shape NAME=1"
        )


def _move_channels_last(layers: list[Fused]) -> None:
    """In operators without a layout, a tensor of the rank of the model's images counts as one."""
    ranks = {len(layer.keys["layout"]) for layer in layers if "layout" in layer.keys}
    for keys in (layer.keys for layer in layers if "layout" not in layer.keys):
        if (rank := len(keys.get("input", ()))) in ranks:
            order = [0, *range(2, rank), 1]
            keys |= {
                k: [keys[k][axis] for axis in order] for k in ("input", "padding") if k in keys
            }
            if "axis" in keys:
                keys["axis"] = order.index(keys["axis"] % rank)


def _why_not(graph: Graph, node: Any) -> str:
    if subgraphs(node):
        return "the graphs inside it are not read"
    if refusal := graph.refusals.get(node.output[0]):
        return refusal
    try:
        understood.check(graph, node)
    except Unsupported as error:
        return str(error)
    if node.op_type == "QuantizeLinear":
        return "it requantises the result of a quantised operator"
    if node.op_type in _FOLDABLE:
        return "it folds into no convolution or product before it"
    return "there is no such operator here"


def _list_the_rest(graph: Graph, handled: set[str], reading: Reading) -> None:
    """Each node of the file that is not handled, or else each of its parts that is not."""
    parts_by_origin: dict[str, list[Any]] = {}
    for node in graph.nodes:
        parts_by_origin.setdefault(graph.origin(node).output[0], []).append(node)
    for parts in parts_by_origin.values():
        origin, rest = graph.origin(parts[0]), [p for p in parts if p.output[0] not in handled]
        work = [part for part in rest if part.op_type not in _GLUE]
        if len(rest) == len(parts):
            why = _why_not(graph, (work or rest)[0])
            reading.leave_out(_name(origin), f"{origin.op_type}: {why}")
        elif work:
            kinds = ", ".join(dict.fromkeys(part.op_type for part in work))
            reading.leave_out(_name(origin), f"{origin.op_type}: the {kinds} within it")


def read(path: Path, shapes: Sequence[str], chains: bool, reading: Reading) -> None:
    try:
        graph = Graph(path, shapes)
    except InputError:
        raise
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged ONNX model ({error}); export it again") from None
    nodes = [
        node
        for node in graph.nodes
        if node.op_type in READERS
        and node.domain in STANDARD
        and not quantization.requantises(graph, node)
    ]
    _refuse_dynamic(path, graph, nodes)
    layers = []
    for node in nodes:
        name, kind = _name(origin := graph.origin(node)), origin.op_type
        with reading.entry(name, kind):
            layers.append(layer := _layer(graph, node, reading))
            for find in caveats, quantization.caveats:
                for part in find(graph, node, layer.keys):
                    reading.leave_out(name, f"{kind}: {part}")
    if reading.channels_last:
        _move_channels_last(layers)
    folder = Folder(graph)
    for layer in reversed(layers):  # of two layers that meet in a sum, the later takes it
        if layer.nodes[0].op_type in WEIGHTED:
            folder.fold(layer)
    for layer in chained(layers, graph) if chains else layers:
        first = graph.origin(layer.nodes[0])
        with reading.entry(_name(first), first.op_type):
            reading.add(layer.keys | {"cache": "cold"}, _name(first))
    _list_the_rest(graph, folder.taken | {node.output[0] for node in nodes}, reading)
