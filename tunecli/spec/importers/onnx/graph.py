"""An ONNX graph with each tensor's shape, and the values of its small constants.

Shapes are inferred node by node, with small constants computed on the way: exporters build
sizes, pads and scales from Shape, Concat and Cast nodes, at which ONNX's own pass often stops.
ONNX Runtime's own operators are replaced by standard ones as they are met.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from tunecli.core.errors import InputError, suggest
from tunecli.ops.fields import MAX_EXTENT, listed
from tunecli.spec.importers.onnx import dialect
from tunecli.spec.importers.onnx.protos import STANDARD, attributes, subgraphs
from tunecli.spec.importers.reading import Unsupported

_SMALL = 256  # elements of the largest constant whose value is kept
_CEIL_MODE_OPSET = 22  # before it, ONNX counts a last window that no runtime computes


def _domain(proto: Any) -> str:
    return "" if proto.domain in STANDARD else proto.domain


def _reads(node: Any) -> list[str]:
    inner = (name for graph in subgraphs(node) for n in graph.node for name in _reads(n))
    return [name for name in (*node.input, *inner) if name]


def _load(path: Path) -> Any:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except OSError:
        raise
    except Exception as error:  # protobuf's and ONNX's own, which share no base
        raise InputError(f"{path} is not an ONNX model: {error}") from None


def _fix_shapes(inputs: dict[str, Any], shapes: Sequence[str]) -> None:
    """Apply each --shape: INPUT=1x3x224x224, DIMENSION=8, or the only input's sizes."""
    dims = [dim for value in inputs.values() for dim in value.type.tensor_type.shape.dim]
    symbols = {d.dim_param: [e for e in dims if e.dim_param == d.dim_param] for d in dims}
    symbols.pop("", None)
    for shape in shapes:
        name, _, text = shape.rpartition("=")
        words = listed(text)
        if not all(re.fullmatch("[0-9]+", str(w)) and 0 < float(w) <= MAX_EXTENT for w in words):
            raise InputError(f"--shape {shape!r}: write INPUT=1x3x224x224 or DIMENSION=8")
        name = name or (next(iter(inputs)) if len(inputs) == 1 else "")
        if name in inputs:
            declared = inputs[name].type.tensor_type.shape.dim
            chosen = list(declared) or [declared.add() for _ in words]
            if len(chosen) != len(words):
                raise InputError(f"--shape {shape!r}: {name} has {len(chosen)} dimensions")
        elif name in symbols and len(words) == 1:
            chosen, words = symbols[name], words * len(symbols[name])
        else:
            remedy = "give it one size" if name in symbols else suggest(name, [*inputs, *symbols])
            raise InputError(f"--shape {shape!r} names no input of the model; {remedy}")
        for dim, word in zip(chosen, words, strict=True):
            dim.dim_value = int(word)


class Graph:
    def __init__(self, path: Path, shapes: Sequence[str]) -> None:
        model = _load(path)
        graph = model.graph
        self.opsets = {_domain(opset): opset.version for opset in model.opset_import}
        self._folder = path.parent
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.constants = set(self._initializers)
        self.inputs = {v.name: v for v in graph.input if v.name not in self.constants}
        self.outputs = {value.name for value in graph.output}
        _fix_shapes(self.inputs, shapes)
        # What the file says of inner tensors may hold only for its own input shapes.
        stated = [] if shapes else [*graph.value_info, *graph.output]
        self._types = {value.name: value.type for value in (*stated, *self.inputs.values())}
        self._values: dict[str, np.ndarray] = {}
        for tensor in graph.initializer:
            self._types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if math.prod(tensor.dims) <= _SMALL and tensor.data_location != tensor.EXTERNAL:
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    self._values[tensor.name] = numpy_helper.to_array(tensor)
        self.nodes: list[Any] = []  # those that run at inference, in order
        self.readers: dict[str, list[Any]] = defaultdict(list)
        self.failures: dict[str, str] = {}  # by tensor: why its shape is unknown
        self.producers: dict[str, Any] = {}
        self._origins: dict[str, Any] = {}  # by output: the file's node that this one is part of
        self.refusals: dict[str, str] = {}  # by output: why a node of the dialect is not replaced
        for node in graph.node:
            try:
                parts = dialect.standard_nodes(self, node)
            except Unsupported as error:
                parts, self.refusals[node.output[0]] = [], str(error)
            self._origins |= {part.output[0]: node for part in parts}
            for part in parts or [node] * bool(node.output):
                self._add(part)

    def _add(self, node: Any) -> None:
        self._infer(node)
        self.producers |= dict.fromkeys(filter(None, node.output), node)
        if self._is_constant(node):
            self.constants.update(node.output)
            self._evaluate(node)
        else:
            self.nodes.append(node)
            for name in dict.fromkeys(_reads(node)):
                self.readers[name].append(node)

    def origin(self, node: Any) -> Any:
        """The node as the file has it."""
        return self._origins.get(node.output[0], node)

    def opset_of(self, node: Any) -> int:
        """The version of the standard operators that gives the node its meaning."""
        return dialect.OPSET if node.output[0] in self._origins else self.opsets.get("", 1)

    def is_used(self, name: str) -> bool:
        return name in self.outputs or bool(self.readers[name])

    def _output_types(self, node: Any) -> dict[str, Any]:
        names, opset, domain = list(filter(None, node.input)), self.opset_of(node), _domain(node)
        if node.op_type in ("MaxPool", "AveragePool"):
            opset = max(opset, _CEIL_MODE_OPSET)
        if not onnx.defs.has(node.op_type, opset, domain):
            return dialect.opaque_types(self, node) if domain in ("", "com.microsoft") else {}
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset, domain),
            node,
            {name: self._types[name] for name in names},
            {n: numpy_helper.from_array(self._values[n]) for n in names if n in self._values},
            opset_imports=[helper.make_opsetid("", opset)],
        )

    def _infer(self, node: Any) -> None:
        inherited = next((self.failures[n] for n in node.input if n in self.failures), None)
        try:
            found = self._output_types(node)
        except Exception:  # inputs that are unknown, or do not fit the operator
            found = {}
        origin = self.origin(node)
        here = f"after {origin.op_type} {origin.name or origin.output[0]!r}"
        for name in filter(None, node.output):
            if name in found and (_static(found[name]) is not None or name not in self._types):
                self._types[name] = found[name]
            if self.static_shape(name) is None:
                self.failures[name] = inherited or here

    def _is_constant(self, node: Any) -> bool:
        if node.op_type in ("Shape", "Size"):
            return self.static_shape(node.input[0]) is not None
        pure = node.domain in STANDARD and not subgraphs(node) and "Random" not in node.op_type
        return pure and self.constants.issuperset(_reads(node))

    def _evaluate(self, node: Any) -> None:
        shapes = [self.static_shape(name) for name in node.output]
        if any(shape is None or math.prod(shape) > _SMALL for shape in shapes):
            return
        if node.op_type in ("Shape", "Size"):
            feeds = {node.input[0]: np.broadcast_to(np.int8(0), self.shape(node.input[0]))}
        elif self._values.keys() >= set(_reads(node)):
            feeds = {name: self._values[name] for name in _reads(node)}
        else:
            return
        from onnx.reference import ReferenceEvaluator

        with contextlib.suppress(Exception):  # then the value stays unknown
            results = ReferenceEvaluator(node, opsets={"": self.opset_of(node)}).run(None, feeds)
            self._values.update(zip(node.output, map(np.asarray, results), strict=True))

    def static_shape(self, name: str) -> list[int] | None:
        return _static(self._types[name]) if name in self._types else None

    def shape(self, name: str) -> list[int]:
        if (shape := self.static_shape(name)) is None:
            raise Unsupported(f"shapes are unknown {self.failures.get(name, f'from {name!r} on')}")
        return shape

    def element_type(self, name: str) -> int:
        """ONNX's code for it."""
        self.shape(name)
        code = self._types[name].tensor_type.elem_type
        if code not in helper.get_all_tensor_dtypes():
            raise Unsupported(f"{name!r} has no element type")
        return code

    def dtype(self, name: str) -> str:
        return str(helper.tensor_dtype_to_np_dtype(self.element_type(name)))

    def known(self, name: str) -> list[Any] | None:
        """A small constant's elements."""
        return self._values[name].ravel().tolist() if name in self._values else None

    def stored(self, name: str) -> np.ndarray:
        """An initializer of any size, from its external file if it has one."""
        try:
            return numpy_helper.to_array(self._initializers[name], str(self._folder))
        except (KeyError, OSError, onnx.checker.ValidationError):
            raise Unsupported("its weights are needed, and cannot be read") from None

    def argument(self, node: Any, index: int, attribute: str = "") -> Any:
        """A constant input's elements, which older opsets give as an attribute. None if absent."""
        if index >= len(node.input) or not node.input[index]:
            return attributes(node).get(attribute)
        if (value := self.known(node.input[index])) is None:
            raise Unsupported(f"its input {attribute or index} is not a constant in the file")
        return value

    def dynamic_inputs(self) -> dict[str, list[str]]:
        """The inputs whose shapes are not fixed, with their dimensions as declared."""
        return {
            name: [
                str(dim.dim_value) if dim.dim_value > 0 else dim.dim_param or "?"
                for dim in value.type.tensor_type.shape.dim
            ]
            for name, value in self.inputs.items()
            if _static(value.type) is None
        }


def _static(kind: Any) -> list[int] | None:
    dims = kind.tensor_type.shape.dim
    fixed = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
    return [dim.dim_value for dim in dims] if fixed and kind.tensor_type.HasField("shape") else None
