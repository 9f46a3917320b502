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
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]


def as_typed(number: Any) -> Any:
    """0.1 for the float32 that is nearest to it, as its author wrote it."""
    is_float32 = (
        isinstance(number, float) and abs(number) < 1e38 and float(np.float32(number)) == number
    )
    return float(str(np.float32(number))) if is_float32 else number
