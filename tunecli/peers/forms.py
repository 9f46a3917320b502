"""Operators as peers take them, and other forms of one computation that may suit a peer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tunecli.ops.base import REGISTRY, Arrays, Op
from tunecli.ops.conv.chain import Chain
from tunecli.ops.conv.forward import AnyConv
from tunecli.ops.conv.gradient import BackwardData
from tunecli.ops.conv.layer import Layer
from tunecli.ops.conv.shape import ConvShape
from tunecli.ops.sampling.crop import CropAndResize
from tunecli.ops.sampling.resize import Resampling
from tunecli.ops.sampling.roi import RoiPooling
from tunecli.ops.tensor.elementwise import Quantize


def forms(op: Op) -> Iterator[tuple[str, Op]]:
    """Operators with the same tensors in the same order and memory, each with a label."""
    yield "", op
    if isinstance(op, BackwardData):
        yield from ((f"transposed {label}".strip(), f) for label, f in forms(_as_transposed(op)))
    elif isinstance(op, ConvShape | Chain) and len(op.layout) == 3:
        yield "as 2-D", _parsed(_with_height(op.spelled_out()))  # where the fast paths are


def _parsed(keys: dict[str, Any]) -> Op:
    return REGISTRY[keys["op"]].model_validate(keys)


def _with_height(keys: dict[str, Any]) -> dict[str, Any]:
    neutral = {"kernel": 1, "stride": 1, "dilation": 1, "padding": [0, 0], "output_padding": 0}
    lifted = keys | {key: [value, *keys[key]] for key, value in neutral.items() if key in keys}
    lifted |= {k: keys[k].replace("W", "HW") for k in ("layout", "weight_layout") if k in keys}
    if "input" in keys:
        at = keys["layout"].index("W")
        lifted["input"] = [*keys["input"][:at], 1, *keys["input"][at:]]
    if "layers" in keys:
        lifted["layers"] = list(map(_with_height, keys["layers"]))
    return lifted | {"op": keys["op"].replace("1d", "2d")}


def _as_transposed(op: BackwardData) -> Op:
    unread = [after - w.after for (_, after), w in zip(pads(op), op.windows, strict=True)]
    return _parsed(
        op.spelled_out()
        | {
            "op": f"conv{op.rank}d_transpose",
            "input": op.out_shape,
            "out_channels": op.channels,
            "weight_layout": str(op.weight_layout).translate(str.maketrans("IO", "OI")),
            "output_padding": unread,
        }
    )


def pads(op: Any) -> list[tuple[int, int]]:
    return [(int(before), int(after)) for before, after in op.padding]


def weight_form(conv: ConvShape) -> tuple[list[int], list[int]]:
    """The permutation, and then the shape, that make the weight PyTorch's and ONNX's."""
    layout = str(conv.weight_layout)
    channels = "CM" if "M" in layout else "IO" if conv.transposed else "OI"
    order = [layout.index(letter) for letter in channels + conv.letters]
    shape = [conv.weight_shape[axis] for axis in order]
    return order, [shape[0] * shape[1], 1, *shape[2:]] if channels == "CM" else shape


def steps(op: AnyConv | Chain) -> list[tuple[AnyConv, Layer]]:
    """Each convolution, beside the layer whose views name its tensors."""
    return list(zip(op.convs if isinstance(op, Chain) else [op], op.lowered(), strict=True))


def by_size(op: Resampling) -> bool:
    """Whether the output's size says all that the scales do."""
    triples = zip(op.in_size, op.scales(), op.out_size, strict=True)
    return all(size * scale == out for size, scale, out in triples)


def allowances(op: Op, arrays: Arrays) -> Callable[[np.ndarray, np.ndarray], Any]:
    """From a peer's output and the reference, where the peer may differ and still compete.

    Boxes of no image, for which a peer would read wild memory, are pointed at the first one.
    """
    if isinstance(op, Quantize):  # multiplying by the scale's inverse moves values across ties
        return lambda out, wanted: abs(out.astype(np.int32) - wanted) == 1
    if isinstance(op, RoiPooling):
        images, corners = arrays["rois"][:, 0], arrays["rois"][:, 1:]
    elif isinstance(op, CropAndResize):
        images, corners = arrays["box_indices"], arrays["boxes"]
    else:
        return lambda out, wanted: None
    wild = (images < 0) | (images >= op.input[0])
    images[wild] = 0
    return lambda out, wanted: wild | (corners[:, 2:] < corners[:, :2]).any(1)  # or malformed
