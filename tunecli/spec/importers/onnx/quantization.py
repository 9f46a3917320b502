"""The integer operators that the QDQ form spells as DequantizeLinear, operator, QuantizeLinear."""

import math
from collections.abc import Iterator
from typing import Any

from tunecli.spec.importers.onnx import dialect, understood
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.nodes import WEIGHTED, Keys
from tunecli.spec.importers.onnx.protos import STANDARD, attributes

_MOVES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_SELECTS = ("MaxPool", "Resize", "Upsample")
_RUN_ON_INTEGERS = (*WEIGHTED, *_MOVES, *_SELECTS, *dialect.QUANTIZED)


def _producer(graph: ModelGraph, name: str, through: tuple[str, ...]) -> tuple[Any, list[Any]]:
    """The standard node that makes a tensor, looking through some kinds; and those on the way."""
    passed: list[Any] = []
    while (node := graph.producers.get(name)) and node.domain in STANDARD and node not in passed:
        if node.op_type not in through or not node.input:
            return node, passed
        passed.append(node)
        name = node.input[0]
    return None, passed


def _is_dequantized(graph: ModelGraph, name: str) -> bool:
    node, _ = _producer(graph, name, _MOVES)
    return node is not None and node.op_type == "DequantizeLinear"


def reads_integers(graph: ModelGraph, node: Any) -> bool:
    """Whether a runtime may run it on 8-bit integers. Quantised weights alone do not count."""
    return any(_is_dequantized(graph, x) for x in node.input if x not in graph.constants)


def _integers(graph: ModelGraph, name: str, free_axis: int | None = None) -> str | None:
    """The 8-bit type behind a tensor, if it has one scale, or one for each place on `free_axis`."""
    node, moves = _producer(graph, name, _MOVES)
    if not _is_dequantized(graph, name) or not understood.passes(graph, node):
        return None
    if math.prod(graph.shape(node.input[1])) > 1:
        rank = len(graph.shape(node.input[0]))
        axis = attributes(node).get("axis", 1) % rank
        for move in reversed(moves):
            if move.op_type != "Transpose":
                return None
            axis = attributes(move).get("perm", range(rank)[::-1]).index(axis)
        if free_axis is None or axis != free_axis % rank:
            return None
    dtype = graph.dtype(node.input[0])
    return dtype if dtype in ("int8", "uint8") else None


def _output_channels_axis(keys: Keys) -> int:
    """Of the weight. A scale along any other axis cannot be taken out of the sums."""
    if keys["op"] == "matmul":
        return -2 if keys["transpose_b"] else -1
    return 1 if keys["op"].endswith("transpose") else 0


def integer_types(graph: ModelGraph, node: Any, keys: Keys) -> Keys:
    """The keys that make a workload the integer one that its node stands for, if it does."""
    if not (dtype := _integers(graph, node.input[0])):
        return {}
    if node.op_type in WEIGHTED:
        weight = _integers(graph, node.input[1], _output_channels_axis(keys))
        return {"dtype": dtype, "weight_dtype": weight} if weight else {}
    selects = node.op_type in _SELECTS and keys.get("method", "nearest") == "nearest"
    return {"dtype": dtype} if selects else {}


def requantises(graph: ModelGraph, node: Any) -> bool:
    """Whether it is the QuantizeLinear that ends an integer operator, and no step of its own."""
    if node.op_type != "QuantizeLinear" or not node.input:
        return False
    before, _ = _producer(graph, node.input[0], through=("Relu", "Clip", "Identity"))
    if before is None or before.op_type not in _RUN_ON_INTEGERS:
        return False
    return reads_integers(graph, before)


def bias_after(graph: ModelGraph, node: Any, keys: Keys) -> Any:
    """The node that adds a constant to each channel of an integer layer, if it alone reads that."""
    y = node.output[0]
    if y in graph.outputs or [reader.op_type for reader in graph.readers[y]] != ["Add"]:
        return None
    (added,), shape = graph.readers[y], graph.shape(y)
    others = [name for name in added.input if name != y and name in graph.constants]
    if not understood.passes(graph, added) or graph.static_shape(added.output[0]) != shape:
        return None
    channels = [keys["n"]] if keys["op"] == "matmul" else [shape[1]] + [1] * (len(shape) - 2)
    own = graph.static_shape(others[0]) if others else None
    fits = own and own[-len(channels) :] == channels and math.prod(own) == channels[0]
    return added if fits else None


def caveats(graph: ModelGraph, node: Any, keys: Keys) -> Iterator[str]:
    """What the workload of a quantised node lacks."""
    dequantized = any(_is_dequantized(graph, name) for name in node.input[:2])
    if node.op_type.endswith("Integer"):
        if any(node.input[2:]):
            yield "its zero points; the integer sums are imported"
    elif dequantized and "float" in keys["dtype"] and node.op_type != "QuantizeLinear":
        yield f"its quantisation, which no 8-bit workload matches; {keys['dtype']} is imported"
    elif node.op_type.startswith("QLinear") or (dequantized and node.op_type in WEIGHTED):
        yield "its zero points and requantisation; the integer sums are imported"
