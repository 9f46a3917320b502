"""ONNX Runtime's own operators, which its optimiser and its quantiser write, as standard nodes.

Attributes that a rewrite does not take stay on its main node, to be checked as any other's are.
Blocked tensors come back in plain order, and blocked constants keep only their shapes. So those
rewrites, like the quantised ones, serve only to list workloads, and are never run.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tunecli.spec.importers.onnx.protos import attributes, optional_input
from tunecli.spec.importers.reading import Unsupported

if TYPE_CHECKING:
    from tunecli.spec.importers.onnx.graph import ModelGraph

OPSET = 23  # of the nodes written here
_BLOCKS = (8, 16)  # channels in a block, with AVX2 and with AVX-512


class _Rewrite:
    """One node, and the standard nodes that replace it. The last of them gives its output."""

    def __init__(self, graph: "ModelGraph", node: Any) -> None:
        self.graph, self.node = graph, node
        self.attributes = attributes(node)  # those not taken yet
        self.parts: list[Any] = []
        self.outputs = list(node.output)  # of the last part

    def inputs(self, count: int) -> list[str]:
        for name in filter(None, self.node.input[count:]):
            raise Unsupported(f"its further input {name!r} is not supported")
        return [optional_input(self.node, index) for index in range(count)]

    def add(self, kind: str, *inputs: str, **given: Any) -> str:
        output = f"{self.node.output[0]}/part {len(self.parts)}"
        self.parts.append(helper.make_node(kind, inputs, [output], **given))
        return output

    def main(self, kind: str, *inputs: str) -> str:
        given, self.attributes = self.attributes, {}
        return self.add(kind, *inputs, **given)

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def number(self, value: float) -> str:
        """In the type of the node's first input."""
        return self.constant(value, self.graph.dtype(self.node.input[0]))

    def channels_first(self, x: str, last: bool) -> str:
        rank = len(self.graph.shape(x)) if last else 0
        return self.add("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]) if last else x

    def channels_back(self, y: str, last: bool) -> None:
        if last:
            rank = len(self.graph.shape(self.node.input[0]))
            self.add("Transpose", y, perm=[0, *range(2, rank), 1])

    def take_activation(self) -> tuple[str, list[float]]:
        keys = [f"activation_{letter}" for letter in ("alpha", "beta", "gamma")]
        values = [self.attributes.pop(key) for key in keys if key in self.attributes]
        values = self.attributes.pop("activation_params", values)
        return self.attributes.pop("activation", ""), values

    def activate(self, y: str, kind: str, values: list[float]) -> None:
        if kind == "Clip":
            self.add(kind, y, *map(self.number, values))
        elif kind:
            self.add(kind, y, **dict(zip(("alpha", "beta", "gamma"), values, strict=False)))


def _fused_conv(r: _Rewrite, *inputs: str) -> None:
    x, weight, bias, addend = inputs or r.inputs(4)
    activation = r.take_activation()
    y = r.main("Conv", x, weight, bias)
    r.activate(r.add("Add", y, addend) if addend else y, *activation)


def _filters_in_use(weight: np.ndarray) -> int:
    """The last block is filled up with filters of zeros. Seen with another width, it is fuller."""
    counts = [len(weight)]
    for block in (block for block in _BLOCKS if len(weight) % block == 0):
        used = weight.reshape(len(weight) // block, -1, block)[-1].any(axis=0).nonzero()[0]
        counts += [len(weight) - block + int(lane) + 1 for lane in used[-1:]]
    return min(counts)


def _blocked_conv(r: _Rewrite) -> None:
    x, weight, bias, addend = r.inputs(4)
    channels, (filters, per_group, *kernel) = r.graph.shape(x)[1], r.graph.shape(weight)
    groups = r.attributes.get("group", 1)
    if groups == 1:
        filters, per_group = _filters_in_use(r.graph.stored(weight)), channels
    elif per_group == 1:
        filters = r.attributes["group"] = channels
    weight = r.add("ConstantOfShape", r.constant([filters, per_group, *kernel], np.int64))
    bias = bias and r.add("ConstantOfShape", r.constant([filters], np.int64))
    _fused_conv(r, x, weight, bias, addend)


def _reorder_input(r: _Rewrite) -> None:
    (x,) = r.inputs(1)
    r.add("Identity", r.channels_first(x, r.attributes.pop("channels_last", 0)))


def _reorder_output(r: _Rewrite) -> None:
    (x,) = r.inputs(1)
    if r.attributes.pop("channels") != r.graph.shape(x)[1]:
        raise Unsupported("the channels before it could not be told from their padding")
    r.channels_back(r.add("Identity", x), r.attributes.pop("channels_last", 0))


def _blocked_upsample(r: _Rewrite) -> None:
    scales = r.constant(r.attributes.pop("scales"))
    r.attributes = {"coordinate_transformation_mode": "asymmetric"} | r.attributes
    r.attributes["nearest_mode"] = "floor"
    r.main("Resize", *r.inputs(1), "", scales)


def _fused_gemm(r: _Rewrite) -> None:
    activation = r.take_activation()
    r.activate(r.main("Gemm", *r.inputs(3)), *activation)


def _fused_matmul(r: _Rewrite) -> None:
    operands = []
    for letter, x in zip("AB", r.inputs(2), strict=True):
        order = list(range(len(r.graph.shape(x))))
        if r.attributes.pop(f"transBatch{letter}", 0):
            order = [*order[1:-1], 0, order[-1]]
        if r.attributes.pop(f"trans{letter}", 0):
            order[-2:] = order[:-3:-1]
        operands.append(x if order == sorted(order) else r.add("Transpose", x, perm=order))
    alpha = r.attributes.pop("alpha", 1)
    y = r.main("MatMul", *operands)
    if alpha != 1:
        r.add("Mul", y, r.number(alpha))


def _gelu(r: _Rewrite) -> None:
    x, bias = r.inputs(2)
    if r.node.op_type == "FastGelu":
        r.attributes["approximate"] = "tanh"
    r.main("Gelu", r.add("Add", x, bias) if bias else x)


def _quick_gelu(r: _Rewrite) -> None:
    (x,), alpha = r.inputs(1), r.attributes.pop("alpha", 1.702)
    r.add("Mul", x, r.add("Sigmoid", x if alpha == 1 else r.add("Mul", x, r.number(alpha))))


def _norm(r: _Rewrite) -> None:
    if "Simplified" in r.node.op_type:
        r.main("RMSNormalization", *r.inputs(2))
    else:
        r.main("LayerNormalization", *r.inputs(3))


def _skip_norm(r: _Rewrite) -> None:
    """A sum, which may be its fourth output, and the norm of that."""
    simplified = "Simplified" in r.node.op_type
    x, skip, *weights, bias = r.inputs(4 if simplified else 5)
    total = r.add("Add", r.add("Add", x, bias) if bias else x, skip)
    if any(r.outputs[1:3]):
        raise Unsupported("its mean and variance are not supported")
    if any(r.outputs[3:]):
        total = r.parts[-1].output[0] = r.outputs[3]
    r.outputs, r.attributes = r.outputs[:1], {"epsilon": 1e-12} | r.attributes
    r.main("RMSNormalization" if simplified else "LayerNormalization", total, *weights)


def _max_pool_channels_last(r: _Rewrite) -> None:
    (x,) = r.inputs(1)
    r.channels_back(r.main("MaxPool", r.channels_first(x, last=True)), last=True)


def _quantized_conv(r: _Rewrite) -> None:
    (x, *rest), last = r.inputs(9), r.attributes.pop("channels_last", 0)
    r.channels_back(r.main("QLinearConv", r.channels_first(x, last), *rest), last)


def _quantized_gemm(r: _Rewrite) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = r.inputs(9)
    a = r.add("DequantizeLinear", a, a_scale, a_zero)
    b = r.add("DequantizeLinear", b, b_scale, b_zero, axis=0 if r.attributes.get("transB") else 1)
    bias = bias and r.add("DequantizeLinear", bias, r.add("Mul", a_scale, b_scale), axis=-1)
    y = r.main("Gemm", a, b, bias)
    if y_scale:
        r.add("QuantizeLinear", y, y_scale, y_zero)


def _integer_matmul(r: _Rewrite, *inputs: str) -> None:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = inputs or r.inputs(7)
    sums = r.add("Cast", r.main("MatMulInteger", a, b, a_zero, b_zero), to=TensorProto.FLOAT)
    y = r.add("Mul", sums, r.add("Mul", a_scale, b_scale))
    if bias:
        r.add("Add", y, bias)


def _dynamic_matmul(r: _Rewrite) -> None:
    a, b, b_scale, b_zero, bias = r.inputs(5)
    a = r.add("DynamicQuantizeLinear", a)
    r.parts[-1].output.extend([scale := f"{a} scale", zero := f"{a} zero point"])
    _integer_matmul(r, a, b, scale, b_scale, zero, b_zero, bias)


def _quantized(r: _Rewrite) -> None:
    """QLinearAdd and its kin: each operand, and the result, come with a scale and a zero point."""
    kind, names = r.node.op_type.removeprefix("QLinear"), list(r.node.input)
    plain = [names.pop(0)] if kind == "Where" else []
    if kind == "Concat":
        names = [*names[2:], *names[:2]]
    count = len(names) // 3  # the last zero point may be absent
    last = r.attributes.pop("channels_last", 0)
    r.attributes.pop("opset", None)  # of Softmax, whose shape is the same in all
    operands = [
        r.add("DequantizeLinear", r.channels_first(names[at], last), *names[at + 1 : at + 3])
        for at in range(0, 3 * count, 3)
    ]
    y = r.main(kind, *plain, *operands)
    dtype = r.graph.element_type(names[0])
    r.channels_back(r.add("QuantizeLinear", y, *names[3 * count :], output_dtype=dtype), last)


def _standard(r: _Rewrite) -> None:
    r.main(r.node.op_type, *r.node.input)


QUANTIZED = "Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid Softmax Where".split()
_Rewrites = dict[str, dict[str, Callable[[_Rewrite], None]]]  # by domain and operator
_EXACT: _Rewrites = {
    "": dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _norm),
    "com.microsoft": {
        "FusedConv": _fused_conv,
        "FusedGemm": _fused_gemm,
        **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _fused_matmul),
        **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
        "QuickGelu": _quick_gelu,
        **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
        "GridSample": _standard,
    },
}
_FOR_LISTING: _Rewrites = {
    "com.microsoft": {
        "NhwcMaxPool": _max_pool_channels_last,
        "QLinearConv": _quantized_conv,
        "QGemm": _quantized_gemm,
        "MatMulIntegerToFloat": _integer_matmul,
        "DynamicQuantizeMatMul": _dynamic_matmul,
        **{f"QLinear{kind}": _quantized for kind in QUANTIZED},
        **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _standard),
    },
    "com.microsoft.nchwc": {
        "Conv": _blocked_conv,
        "ReorderInput": _reorder_input,
        "ReorderOutput": _reorder_output,
        "Upsample": _blocked_upsample,
        **dict.fromkeys(
            ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"), _standard
        ),
    },
}


def standard_nodes(graph: "ModelGraph", node: Any) -> list[Any]:
    """What replaces the node; nothing, if it is not one of these operators."""
    rewrite = _EXACT.get(node.domain, {}).get(node.op_type)
    if graph.listed_from:
        rewrite = rewrite or _FOR_LISTING.get(node.domain, {}).get(node.op_type)
    standard = not node.domain and onnx.defs.has(node.op_type, graph.opsets.get("", 1))
    if not rewrite or not node.output or standard:
        return []
    if node.domain and (version := graph.opsets.get(node.domain, 1)) != 1:
        raise Unsupported(f"version {version} of {node.domain} is not supported")
    try:
        rewrite(r := _Rewrite(graph, node))
    except (IndexError, KeyError, TypeError, ValueError):
        raise Unsupported("its inputs or attributes are malformed") from None
    for name, value in r.attributes.items():
        raise Unsupported(f"{name} = {value} is not supported")
    r.parts[-1].output[:] = r.outputs
    return r.parts


def opaque_types(graph: "ModelGraph", node: Any) -> dict[str, Any]:
    """The outputs of a fused node that is no workload, so that the layers after it are read."""

    def like(index: int, shape: list[int] | None = None) -> Any:
        name = node.input[index]
        return helper.make_tensor_type_proto(graph.element_type(name), shape or graph.shape(name))

    given, first = attributes(node), graph.shape(node.input[0])
    match node.op_type:
        case "LayerNormalization" | "SimplifiedLayerNormalization" | "BiasSoftmax":
            types = {0: like(0)}
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization":
            types = {0: like(0), 3: like(0)}
        case "EmbedLayerNormalization":
            embedded = like(2, [*first, graph.shape(node.input[2])[1]])
            types = {0: embedded, 1: like(0, first[:1]), 2: embedded}
        case "Attention" | "QAttention":
            widths = given.get("qkv_hidden_sizes") or [graph.shape(node.input[1])[1] // 3]
            types = {0: like(2 if node.op_type == "QAttention" else 0, [*first[:2], widths[-1]])}
        case "MatMulNBits":
            types = {0: like(0, [*first[:-1], given["N"]])}
        case _:
            types = {}
    return {name: types[index] for index, name in enumerate(node.output) if index in types}
