"""Operators as ONNX graphs, for ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, singledispatch
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tunecli.core.machine import Target
from tunecli.core.tensors import Tensor, is_integer, numpy_dtype
from tunecli.ops.base import Arrays, Op
from tunecli.ops.conv.chain import Chain
from tunecli.ops.conv.forward import AnyConv
from tunecli.ops.conv.matmul import Matmul
from tunecli.ops.formula import Formula
from tunecli.peers.base import (
    NARROW,
    NotOffered,
    Run,
    Way,
    aligned,
    from_channels_first,
    to_channels_first,
)
from tunecli.peers.forms import pads, steps, weight_form

ABSENT = ""  # in the place of an optional input
MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
_OPSETS, _IR_VERSION = {"": 21, MICROSOFT: 1}, 10
_NODES = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "negative": "Neg"}
_NODES |= {"leaky_relu": "LeakyRelu", "hardswish": "HardSwish"}

Value = str | np.ndarray  # a name in the graph, or a constant
# From a model, its inputs and its outputs' memory, a call that runs it.
Compiler = Callable[[bytes, Arrays, Arrays, Any], Callable[[], Any]]


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype))


class PeerGraph:
    """With `widen`, 16-bit tensors are cast to float32 on the way in and back on the way out."""

    def __init__(
        self, tensors: Sequence[Tensor], arrays: Arrays, widen: bool = False, direct: bool = False
    ) -> None:
        self._direct, self.went_direct = direct, False
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._variables = [tensor for tensor in tensors if not tensor.constant]
        self._widen = widen
        self.feeds = {tensor.name: arrays[tensor.name] for tensor in self._variables}
        self.values: dict[str, Value] = {}
        for t in tensors:
            value = arrays[t.name] if t.constant else t.name
            self.values[t.name] = self.cast(value, "float32") if self._widens(t.dtype) else value

    def _widens(self, dtype: str) -> bool:
        return self._widen and dtype in NARROW

    def as_given(self, channels_last: bool) -> bool:
        """For a node that takes either layout: whether to leave the channels last."""
        self.went_direct = self._direct and channels_last
        return self.went_direct

    def number(self, value: Any, dtype: str) -> np.ndarray:
        return np.array(value, "float32" if self._widens(dtype) else numpy_dtype(dtype))

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        self._constants.append(numpy_helper.from_array(value, f"c{len(self._constants)}"))
        return self._constants[-1].name

    def node(self, kind: str, *inputs: Value, outputs: Any = 1, **attributes: Any) -> Any:
        """The node's output, or a list if it has several."""
        names = [f"v{len(self._nodes)}_{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(kind, map(self._name, inputs), names, **attributes))
        return names if outputs > 1 else names[0]

    def cast(self, value: Value, dtype: str) -> Value:
        if isinstance(value, str):
            return self.node("Cast", value, to=element_type(dtype))
        return value.astype(numpy_dtype(dtype))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        if isinstance(value, str):
            return self.node("Transpose", value, perm=order)
        return np.ascontiguousarray(value.transpose(order))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if isinstance(value, str):
            return self.node("Reshape", value, np.array(shape, "int64"))
        return value.reshape(shape)

    def image(self, name: str, layout: str) -> Value:
        """An input with its channels first. Both runtimes fold this into their own reordering."""
        return self.transpose(self.values[name], to_channels_first(layout))

    def in_layout(self, value: Value, layout: str) -> Value:
        return self.transpose(value, from_channels_first(layout))

    def run(
        self, results: Sequence[Any], outputs: Sequence[Tensor], compiler: Compiler, target: Target
    ) -> Run:
        def info(name: str, tensor: Tensor) -> Any:
            return helper.make_tensor_value_info(name, element_type(tensor.dtype), tensor.shape)

        named = {
            str(self.cast(result, tensor.dtype) if self._widens(tensor.dtype) else result): tensor
            for result, tensor in zip(results, outputs, strict=True)
        }
        ins, outs = [info(t.name, t) for t in self._variables], [info(*n) for n in named.items()]
        model = helper.make_model(
            helper.make_graph(self._nodes, "workload", ins, outs, self._constants),
            opset_imports=[helper.make_opsetid(*pair) for pair in _OPSETS.items()],
            ir_version=_IR_VERSION,
        )
        memory = {name: aligned(tensor) for name, tensor in named.items()}
        call = compiler(model.SerializeToString(), self.feeds, memory, target)

        def results_of_a_call() -> list[np.ndarray]:
            call()
            return list(memory.values())

        return Run(call, results_of_a_call)


def ways(compiler: Compiler) -> dict[str, Way]:
    def run(op: Op, arrays: Arrays, target: Target, widen: bool, direct: bool) -> Run:
        if widen and not any(tensor.dtype in NARROW for tensor in op.inputs()):
            raise NotOffered
        graph = PeerGraph(op.inputs(), arrays, widen, direct)
        results = build(op, graph)
        if direct and not graph.went_direct:
            raise NotOffered
        return graph.run(results, op.outputs(), compiler, target)

    return {
        "graph"
        + (" without transposes" if direct else "")
        + (" in float32" if widen else ""): partial(run, widen=widen, direct=direct)
        for widen in (False, True)
        for direct in (False, True)
    }


def streaming(compiler: Compiler, size: int, target: Target) -> Callable[[], Any]:
    half = Tensor("input", (size // 8 // 4096, 4096), "float32")
    graph = PeerGraph([half], {"input": aligned(half, np.ones(half.shape, "float32"))})
    return graph.run([graph.node("Relu", "input")], [half], compiler, target).call


@singledispatch
def build(op: Op, g: PeerGraph) -> Sequence[Value]:
    """Add the operator's nodes, and give its outputs."""
    raise NotOffered(f"ONNX has no {op.op}")


def flat_pads(op: Any) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in pads(op)]


def window(op: Any) -> dict[str, Any]:
    """The attributes that convolutions and pools share."""
    spacing = {"strides": op.stride, "dilations": op.dilation}
    return {"kernel_shape": op.kernel, "pads": flat_pads(op), **spacing}


def formula_nodes(g: PeerGraph, formula: Formula, values: Mapping[str, Value], dtype: str) -> Value:
    def leaf(part: Formula) -> Value:
        return values[part.text] if part.value is None else g.number(part.value, dtype)

    def apply(kind: str, x: Value, *rest: Value) -> Value:
        fixed = bool(rest) and not isinstance(rest[0], str)
        match kind:
            case "relu6":
                return g.node("Clip", x, g.number(0, dtype), g.number(6, dtype))
            case "clip" if any(isinstance(bound, str) for bound in rest):
                return g.node("Min", g.node("Max", x, rest[0]), rest[1])
            case "leaky_relu" if fixed and np.ndim(rest[0]):
                return g.node("PRelu", x, rest[0])
            case "leaky_relu" | "elu" if fixed and not np.ndim(rest[0]):
                return g.node(_NODES.get(kind, "Elu"), x, alpha=float(rest[0]))
            case "leaky_relu" | "elu":
                below = g.node("Mul", x if kind == "leaky_relu" else g.node("Elu", x), *rest)
                return g.node("Where", g.node("Less", x, g.number(0, dtype)), below, x)
            case "silu":
                return g.node("Mul", x, g.node("Sigmoid", x))
            case "gelu_tanh":
                return g.node("Gelu", x, approximate="tanh")
            case "hardsigmoid":
                return g.node("HardSigmoid", x, alpha=1 / 6)
        return g.node(_NODES.get(kind, kind.capitalize()), x, *rest)

    return formula.fold(leaf, apply)


@build.register
def _convolutions(op: AnyConv | Chain, g: PeerGraph) -> Sequence[Value]:
    y = x = g.image("input", op.layout)
    for conv, layer in steps(op):
        order, shape = weight_form(conv)
        weight = g.transpose(g.values[layer.w.name], order)
        weight = g.reshape(weight, shape) if "M" in str(conv.weight_layout) else weight
        bias = [g.values[layer.bias.name]] if layer.bias else []
        attributes = window(conv) | {"group": layer.groups}
        if is_integer(conv.dtype) and not conv.transposed:
            y = g.node("ConvInteger", y, weight, **attributes)
            y = g.node("Add", y, g.reshape(bias[0], [-1] + [1] * conv.rank)) if bias else y
        elif conv.transposed:
            extra = conv.extra_outputs()
            y = g.node("ConvTranspose", y, weight, *bias, output_padding=extra, **attributes)
        else:
            y = g.node("Conv", y, weight, *bias, **attributes)
        values = {"x": y}
        if layer.residual:
            values["residual"] = x if isinstance(op, Chain) else g.image("residual", op.layout)
        y = formula_nodes(g, layer.epilogue, values, layer.y.dtype)
    return [g.in_layout(y, op.layout)]


@build.register
def _matmul(op: Matmul, g: PeerGraph) -> Sequence[Value]:
    swap = [0, 2, 1] if op.batch else [1, 0]
    a = g.transpose(g.values["input"], swap) if op.transpose_a else g.values["input"]
    b = g.transpose(g.values["weight"], swap) if op.transpose_b else g.values["weight"]
    y = g.node("MatMulInteger" if is_integer(op.dtype) else "MatMul", a, b)
    y = g.node("Add", y, g.values["bias"]) if op.bias else y
    return [formula_nodes(g, op.tail, g.values | {"x": y}, str(op.out_dtype))]
