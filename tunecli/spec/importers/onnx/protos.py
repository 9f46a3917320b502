"""The parts of an ONNX node, as Python values."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

STANDARD = ("", "ai.onnx")


def attributes(node: Any) -> dict[str, Any]:
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


def optional_input(node: Any, index: int) -> str:
    """The input's name, or nothing."""
    return node.input[index] if index < len(node.input) else ""


def subgraphs(node: Any) -> list[Any]:
    found = [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]
    return found + [graph for a in node.attribute for graph in a.graphs]


def reads(node: Any) -> list[str]:
    """Its inputs, and the outer tensors that the graphs inside it use."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def is_random(node: Any) -> bool:
    if node.op_type == "Dropout":
        return bool(optional_input(node, 2))
    inner = (is_random(each) for graph in subgraphs(node) for each in graph.node)
    return "Random" in node.op_type or node.op_type in ("Bernoulli", "Multinomial") or any(inner)


def label(node: Any) -> str:
    """/layer1/conv1/Conv, as PyTorch exports it, reads layer1.conv1."""
    name = str(node.name or node.output[0])
    return name.strip("/").removesuffix(f"/{node.op_type}").replace("/", ".")


def declared_shape(kind: Any) -> list[int | str | None] | None:
    """Of a type: for each axis its size, its name, or None. None if not even the rank is known."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def fixed_shape(kind: Any) -> Any:
    """None unless every size is a number."""
    shape = declared_shape(kind)
    return shape if shape is None or all(isinstance(size, int) for size in shape) else None


def as_typed(number: Any) -> Any:
    """0.1 for the float32 that is nearest to it, as its author wrote it."""
    is_float32 = (
        isinstance(number, float) and abs(number) < 1e38 and float(np.float32(number)) == number
    )
    return float(str(np.float32(number))) if is_float32 else number
