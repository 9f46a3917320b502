"""All that the importer knows of each standard operator.

A node is read or folded only if it passes `check`. So whatever a later opset or another tool adds
to an operator leaves the node out, with a reason, until it is entered here.
"""

from dataclasses import dataclass, field
from typing import Any

import onnx

from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.protos import STANDARD, attributes, optional_input
from tunecli.spec.importers.reading import Unsupported

_NEWEST = 29  # the last opset whose changes to these operators are accounted for


@dataclass(frozen=True)
class _Form:
    inputs: int
    attributes: str = ""  # those that are read, or that cannot change the result
    only: dict[str, Any] = field(default_factory=dict)  # those that may have just this value
    outputs: int = 1


_WINDOW = "auto_pad dilations kernel_shape pads strides"
_PLAIN = """Abs Ceil Cos Erf Exp Floor GlobalAveragePool GlobalMaxPool HardSwish Identity Log Mish
    Neg Reciprocal Relu Round Sigmoid Sin Softplus Softsign Sqrt Tanh"""
_REDUCTIONS = "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"
_ANY = 1 << 31  # inputs or outputs
_FORMS = {
    "Conv": _Form(3, f"{_WINDOW} group"),
    "ConvInteger": _Form(4, f"{_WINDOW} group"),
    "QLinearConv": _Form(9, f"{_WINDOW} group"),
    "ConvTranspose": _Form(3, f"{_WINDOW} group output_padding output_shape"),
    "DeformConv": _Form(5, "dilations kernel_shape pads strides group offset_group"),
    "Gemm": _Form(3, "alpha beta broadcast transA transB"),
    "MatMul": _Form(2),
    "MatMulInteger": _Form(4),
    "QLinearMatMul": _Form(8),
    "GridSample": _Form(2, "align_corners mode padding_mode"),
    "MaxPool": _Form(1, f"{_WINDOW} ceil_mode storage_order", outputs=2),
    "MaxRoiPool": _Form(2, "pooled_shape spatial_scale"),
    "PRelu": _Form(2),
    "Pad": _Form(4, "mode pads value"),
    "QuantizeLinear": _Form(3, "axis output_dtype saturate", {"block_size": 0, "precision": 0}),
    "DequantizeLinear": _Form(3, "axis output_dtype", {"block_size": 0}),
    "Resize": _Form(
        4,
        "axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
        "mode nearest_mode",
        {"antialias": 0, "keep_aspect_ratio_policy": "stretch"},
    ),
    "Upsample": _Form(2, "mode scales"),
    "RoiAlign": _Form(
        3,
        "coordinate_transformation_mode output_height output_width sampling_ratio spatial_scale",
        {"mode": "avg"},
    ),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _Form(2, "axis broadcast")),
    **dict.fromkeys(_PLAIN.split(), _Form(1)),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _Form(_ANY)),
    **dict.fromkeys(_REDUCTIONS.split(), _Form(2, "axes keepdims noop_with_empty_axes")),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "Swish"), _Form(1, "alpha")),
    **dict.fromkeys(("Flatten", "LogSoftmax", "Softmax"), _Form(1, "axis")),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _Form(2, "axes")),
    "AveragePool": _Form(1, f"{_WINDOW} ceil_mode count_include_pad"),
    "Cast": _Form(1, "to saturate round_mode"),
    "CastLike": _Form(2, "saturate round_mode"),
    "Concat": _Form(_ANY, "axis"),
    "DepthToSpace": _Form(1, "blocksize mode"),
    "SpaceToDepth": _Form(1, "blocksize", {"mode": "DCR"}),
    "Expand": _Form(2),
    "Gather": _Form(2, "axis"),
    "GroupNormalization": _Form(3, "epsilon num_groups stash_type"),
    "HardSigmoid": _Form(1, "alpha beta"),
    "InstanceNormalization": _Form(3, "epsilon"),
    "LayerNormalization": _Form(3, "axis epsilon stash_type"),
    "RMSNormalization": _Form(2, "axis epsilon stash_type"),
    "Pow": _Form(2),
    "Reshape": _Form(2, "allowzero"),
    "Selu": _Form(1, "alpha gamma"),
    "Slice": _Form(5, "axes ends starts"),
    "Split": _Form(2, "axis num_outputs split", outputs=_ANY),
    "Transpose": _Form(1, "perm"),
    "BatchNormalization": _Form(
        5, "epsilon momentum", {"is_test": 1, "spatial": 1, "training_mode": 0}
    ),
    "Clip": _Form(3, "min max"),
    "Dropout": _Form(3, "ratio seed", {"is_test": 1}),
    "Gelu": _Form(1, "approximate"),
}


def _check_version(kind: str, opset: int) -> None:
    if opset > (installed := onnx.defs.onnx_opset_version()):
        raise Unsupported(f"opset {opset} is beyond the installed onnx's {installed}; upgrade onnx")
    if not onnx.defs.has(kind, opset):
        raise Unsupported(f"opset {opset} has no such operator")
    if (version := onnx.defs.get_schema(kind, opset).since_version) > _NEWEST:
        raise Unsupported(f"it changed in opset {version}, and {_NEWEST} is the last one read")


def check(graph: ModelGraph, node: Any) -> None:
    """Raises Unsupported unless the node's domain, version and every part of it are known."""
    if node.domain not in STANDARD:
        raise Unsupported(f"there is no such operator here, in the domain {node.domain}")
    if not (form := _FORMS.get(node.op_type)):
        raise Unsupported("there is no such operator here")
    _check_version(node.op_type, opset := graph.opset_of(node))
    defined = onnx.defs.get_schema(node.op_type, opset).attributes
    for name, value in attributes(node).items():
        if name not in defined:
            raise Unsupported(f"it has the attribute {name}, which opset {opset} does not define")
        if name not in form.attributes.split() and form.only.get(name) != value:
            raise Unsupported(f"{name} = {value} is not supported")
    for name in filter(None, node.input[form.inputs :]):
        raise Unsupported(f"its further input {name!r} is not supported")
    for name in filter(graph.is_used, node.output[form.outputs :]):
        raise Unsupported(f"its further output {name!r} is not supported")
    training = optional_input(node, 2) if node.op_type == "Dropout" else ""
    tested = opset >= 7 or "is_test" not in defined or "is_test" in attributes(node)
    if not tested or (training and graph.known(training) != [False]):
        raise Unsupported("it is in training mode")


def passes(graph: ModelGraph, node: Any) -> bool:
    try:
        check(graph, node)
    except Unsupported:
        return False
    return True
