"""Sampling, pooling and elementwise operators as ONNX nodes."""

import math
from collections.abc import Sequence

import numpy as np

from tunecli.ops.conv.deformable import DeformableConv
from tunecli.ops.sampling.crop import CropAndResize
from tunecli.ops.sampling.grid_sample import GridSample
from tunecli.ops.sampling.resize import Resampling
from tunecli.ops.sampling.roi import RoiAlign, RoiPool
from tunecli.ops.tensor.elementwise import Prelu, Quantize, Round
from tunecli.ops.tensor.movement import Pad
from tunecli.ops.tensor.pooling import AveragePool, BoxBlur, MaxPool
from tunecli.peers.base import NotOffered
from tunecli.peers.forms import by_size, weight_form
from tunecli.peers.onnx_graph import ABSENT, MICROSOFT, PeerGraph, Value, build, flat_pads, window


@build.register
def _resize(op: Resampling, g: PeerGraph) -> Sequence[Value]:
    coordinates, rule = op.rules()
    if op.method == "nearest" and rule.rounding == "round":
        raise NotOffered("ONNX's Resize does not round ties to even")
    direct = g.as_given(op.channels_last)  # Resize takes any axes, and has fast paths for both
    order = op.ordered if direct else lambda batch, channel, rest: (batch, channel, *rest)
    extent: list[Value] = [np.array(order(1, 1, list(map(float, op.scales()))), "float32")]
    if by_size(op) and any(scale.denominator > 1 for scale in op.scales()):
        extent = [ABSENT, np.array(order(op.input[0], op.channels, op.out_size), "int64")]
    y = g.node(
        "Resize",
        g.values["input"] if direct else g.image("input", op.layout),
        ABSENT,
        *extent,
        mode=op.method,
        coordinate_transformation_mode=coordinates,
        nearest_mode=rule.rounding if op.method == "nearest" else None,
        cubic_coeff_a=rule.cubic_a,
        exclude_outside=rule.zeros,
    )
    return [y if direct else g.in_layout(y, op.layout)]


@build.register
def _grid_sample(op: GridSample, g: PeerGraph) -> Sequence[Value]:
    how = {"mode": op.method, "padding_mode": op.padding_mode, "align_corners": op.align_corners}
    y = g.node("GridSample", g.image("input", op.layout), g.values["grid"], **how)
    return [g.in_layout(y, op.layout)]


@build.register
def _roi_pool(op: RoiPool, g: PeerGraph) -> Sequence[Value]:
    how = {"pooled_shape": op.size, "spatial_scale": op.spatial_scale}
    y = g.node("MaxRoiPool", g.image("input", op.layout), g.values["rois"], **how)
    return [g.in_layout(y, op.layout)]


@build.register
def _roi_align(op: RoiAlign, g: PeerGraph) -> Sequence[Value]:
    images, boxes = g.node("Split", g.values["rois"], np.array([1, 4]), axis=1, outputs=2)
    y = g.node(
        "RoiAlign",
        g.image("input", op.layout),
        boxes,
        g.cast(g.reshape(images, [op.boxes]), "int64"),
        output_height=op.size[0],
        output_width=op.size[1],
        spatial_scale=op.spatial_scale,
        sampling_ratio=op.sampling_ratio,
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
    )
    return [g.in_layout(y, op.layout)]


@build.register
def _crop_and_resize(op: CropAndResize, g: PeerGraph) -> Sequence[Value]:
    y = g.node(
        "CropAndResize",
        g.image("input", op.layout),
        *(g.values["boxes"], g.values["box_indices"], np.array(op.size, "int32")),
        domain=MICROSOFT,
        mode="bilinear" if op.method == "linear" else op.method,
        extrapolation_value=op.extrapolation_value,
    )
    return [g.in_layout(y, op.layout)]


@build.register
def _deformable(op: DeformableConv, g: PeerGraph) -> Sequence[Value]:
    x, offset = g.image("input", op.layout), g.image("offset", op.layout)
    weight = g.transpose(g.values["weight"], weight_form(op)[0])
    rest = [g.values.get("bias", np.zeros(op.out_channels, g.number(0, op.dtype).dtype))]
    rest += [g.image("mask", op.layout)] if op.mask else []
    groups = {"group": op.groups, "offset_group": op.offset_groups}
    y = g.node("DeformConv", x, weight, offset, *rest, **window(op), **groups)
    return [g.in_layout(y, op.layout)]


@build.register
def _max_pool(op: MaxPool, g: PeerGraph) -> Sequence[Value]:
    how, x = window(op) | {"ceil_mode": op.ceil_mode}, g.image("input", op.layout)
    if not op.return_indices:
        return [g.in_layout(g.node("MaxPool", x, **how), op.layout)]
    y, flat = g.node("MaxPool", x, outputs=2, **how)
    within_image = g.node("Mod", flat, np.array(math.prod(op.in_size)))
    return [g.in_layout(value, op.layout) for value in (y, within_image)]


@build.register
def _average_pool(op: AveragePool, g: PeerGraph) -> Sequence[Value]:
    how = window(op) | {"ceil_mode": op.ceil_mode, "count_include_pad": op.count_include_pad}
    return [g.in_layout(g.node("AveragePool", g.image("input", op.layout), **how), op.layout)]


@build.register
def _box_blur(op: BoxBlur, g: PeerGraph) -> Sequence[Value]:
    sides = [w.before for w in op.windows] + [w.after for w in op.windows]
    how = {"kernel_shape": op.kernel, "pads": sides, "count_include_pad": 1}
    return [g.in_layout(g.node("AveragePool", g.image("input", op.layout), **how), op.layout)]


@build.register
def _pad(op: Pad, g: PeerGraph) -> Sequence[Value]:
    if op.mode == "symmetric":
        raise NotOffered("ONNX has no symmetric padding")
    sides, value = np.array(flat_pads(op)), g.number(op.value, op.dtype)
    return [g.node("Pad", g.values["input"], sides, value, mode=op.mode)]


@build.register
def _prelu(op: Prelu, g: PeerGraph) -> Sequence[Value]:
    slope = g.reshape(g.values["slope"], [-1] + [1] * (len(op.input) - 1 - (op.axis or 0)))
    return [g.node("PRelu", g.values["input"], slope)]


@build.register
def _quantize(op: Quantize, g: PeerGraph) -> Sequence[Value]:
    shape = [-1] if op.per_channel else []
    constants = (g.reshape(g.values[name], shape) for name in ("scale", "zero_point"))
    return [g.node("QuantizeLinear", g.values["input"], *constants, axis=op.axis)]


@build.register
def _round(op: Round, g: PeerGraph) -> Sequence[Value]:
    return [g.node("Round", g.values["input"])]
