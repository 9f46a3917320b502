"""An ONNX graph with each tensor's shape, and the values of its small constants.

Shapes are inferred node by node, with small constants computed on the way: exporters build
sizes, pads and scales from Shape, Concat and Cast nodes, at which ONNX's own pass often stops.
ONNX Runtime's own operators are replaced by standard ones as they are met.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunecli.core.errors import InputError
from tunecli.graph.graph import Unsupported
from tunecli.spec.importers.onnx import dialect, files
from tunecli.spec.importers.onnx.protos import (
    STANDARD,
    attributes,
    fixed_shape,
    is_random,
    reads,
    subgraphs,
)

MEASURES = ("Shape", "Size")  # they need only the shape of their input
_SMALL = 256  # elements of the largest constant whose value is kept
_CEIL_MODE_OPSET = 22  # before it, ONNX counts a last window that no runtime computes


def _domain(proto: Any) -> str:
    return "" if proto.domain in STANDARD else proto.domain


class ModelGraph:
    def __init__(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        stated: Mapping[str, Any] | None = None,
        listed_from: Path | None = None,
    ) -> None:
        """`inputs` has their types, and `stated` those of tensors at which inference may fail.

        A graph that is only `listed_from` a file needs no weights, and is never run.
        """
        graph = model.graph
        self.model, self.inputs, self.listed_from = model, inputs, listed_from
        self.opsets = {_domain(opset): opset.version for opset in model.opset_import}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.constants = set(self.initializers)
        self.outputs = {value.name for value in graph.output}
        self.types = {**(stated or {}), **inputs}
        self.uninferred: set[str] = set()  # tensors whose shapes do not follow from the inputs'
        self._values: dict[str, np.ndarray] = {}
        for tensor in graph.initializer:
            self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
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
            for part in parts or ([node] if node.output else []):
                self._add(part)

    def _add(self, node: Any) -> None:
        self._infer(node)
        self.producers |= dict.fromkeys(filter(None, node.output), node)
        if self._is_constant(node):
            self.constants.update(node.output)
            self._evaluate(node)
        else:
            self.nodes.append(node)
            for name in reads(node):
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
            {name: self.types[name] for name in names},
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
            if name in found and (fixed_shape(found[name]) is not None or name not in self.types):
                self.types[name] = found[name]
            if name not in found or fixed_shape(found[name]) is None:
                self.uninferred.add(name)
            if self.static_shape(name) is None:
                self.failures[name] = inherited or here

    def _is_constant(self, node: Any) -> bool:
        if node.op_type in MEASURES and node.domain in STANDARD:
            return self.static_shape(node.input[0]) is not None
        pure = node.domain in STANDARD and not subgraphs(node) and not is_random(node)
        return pure and self.constants.issuperset(reads(node))

    def _evaluate(self, node: Any) -> None:
        shapes = [self.static_shape(name) for name in node.output]
        if any(shape is None or math.prod(shape) > _SMALL for shape in shapes):
            return
        if node.op_type in MEASURES or self._values.keys() >= set(reads(node)):
            with contextlib.suppress(Unsupported):  # then the value stays unknown
                self._values |= self.computed(node, self._values)

    def computed(self, node: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs of a node that computes constants."""
        try:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                return {node.output[0]: numpy_helper.to_array(node.attribute[0].t)}
            if node.op_type in MEASURES:
                feeds = {node.input[0]: np.broadcast_to(np.int8(0), self.shape(node.input[0]))}
            else:
                feeds = {name: arrays[name] for name in reads(node)}
            from onnx.reference import ReferenceEvaluator  # slow to import

            # Given a node alone, it would read that by the newest opset.
            ends = ([onnx.ValueInfoProto(name=n) for n in names] for names in (feeds, node.output))
            evaluator = ReferenceEvaluator(
                helper.make_graph([node], "", *ends), {"": self.opset_of(node)}
            )
            with np.errstate(all="ignore"):
                results = evaluator.run(None, feeds)
            found = dict(zip(node.output, map(np.asarray, results), strict=True))
        except Exception:  # the evaluator has no exception of its own
            raise Unsupported(f"a constant from {node.op_type} cannot be computed here") from None
        if any(self.static_shape(name) != list(array.shape) for name, array in found.items()):
            raise Unsupported(f"a constant from {node.op_type} has an unexpected shape")
        return found

    def array(self, name: str) -> np.ndarray:
        """A constant of any size. A large one is computed anew each time."""
        arrays, wanted = {}, [name]
        while wanted:
            last, node = wanted[-1], self.producers.get(wanted[-1])
            if last in arrays:
                wanted.pop()
            elif last in self._values:
                arrays[last] = self._values[last]
            elif node is None:
                arrays[last] = self.stored(last)
            elif node.op_type in MEASURES or arrays.keys() >= set(reads(node)):
                arrays |= self.computed(node, arrays)
            else:
                wanted += reads(node)
        return arrays[name]

    def static_shape(self, name: str) -> list[int] | None:
        return fixed_shape(self.types[name]) if name in self.types else None

    def shape(self, name: str) -> list[int]:
        if (shape := self.static_shape(name)) is None:
            raise Unsupported(f"shapes are unknown {self.failures.get(name, f'from {name!r} on')}")
        return shape

    def element_type(self, name: str) -> int:
        """ONNX's code for it."""
        self.shape(name)
        code = self.types[name].tensor_type.elem_type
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
            if self.listed_from:
                files.load_tensor(self.initializers[name], self.listed_from)
            return numpy_helper.to_array(self.initializers[name])
        except (InputError, KeyError, TypeError, ValueError):
            raise Unsupported("its weights are needed, and cannot be read") from None

    def argument(self, node: Any, index: int, attribute: str = "") -> Any:
        """A constant input's elements, which older opsets give as an attribute. None if absent."""
        if index >= len(node.input) or not node.input[index]:
            return attributes(node).get(attribute)
        if (value := self.known(node.input[index])) is None:
            raise Unsupported(f"its input {attribute or index} is not a constant in the file")
        return value
