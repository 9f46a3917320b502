"""The keys of the workload that each kind of ONNX node is, and what that workload lacks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tunecli.ops.sampling.resize import exact
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.protos import as_typed, attributes, optional_input
from tunecli.spec.importers.reading import Unsupported, layout_name

Keys = dict[str, Any]

_OPERANDS = {  # where the weight and the bias are not the inputs 1 and 2
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (3, 8)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1, None)),
    "DeformConv": (1, 3),
}
# tf_half_pixel_for_nn lies half a pixel after half_pixel, which another rounding makes up for.
_HALF_A_PIXEL_ON = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


def _tensor(graph: ModelGraph, node: Any) -> Keys:
    return {"input": graph.shape(node.input[0]), "dtype": graph.dtype(node.input[0])}


def _image(graph: ModelGraph, node: Any) -> Keys:
    keys = _tensor(graph, node)
    return keys | {"layout": layout_name(len(keys["input"]) - 2)}


def _weights(graph: ModelGraph, node: Any) -> tuple[list[int], Keys]:
    """The weight's shape, and the keys that follow from the weight and the bias."""
    index, bias_index = _OPERANDS.get(node.op_type, (1, 2))
    weight, bias = node.input[index], optional_input(node, bias_index) if bias_index else ""
    if attributes(node).get("beta") == 0:
        bias = ""
    return graph.shape(weight), {
        "weight_dtype": graph.dtype(weight),
        "constant_weights": graph.constants.issuperset(filter(None, (weight, bias))),
        "bias": bool(bias),
    }


def _window(node: Any, kernel: list[int]) -> Keys:
    given = attributes(node)
    mode = given.get("auto_pad") or "NOTSET"
    if given.get("kernel_shape", kernel) != kernel:
        raise Unsupported("kernel_shape does not fit the weight")
    if mode != "NOTSET" and any(given.get("pads", ())):
        raise Unsupported("it has both auto_pad and pads")
    return {
        "kernel": kernel,
        "stride": given.get("strides", [1] * len(kernel)),
        "dilation": given.get("dilations", [1] * len(kernel)),
        "padding": given.get("pads", [0] * 2 * len(kernel)) if mode == "NOTSET" else mode,
    }


def _conv(graph: ModelGraph, node: Any) -> Keys:
    keys, ((out_channels, per_group, *kernel), weights) = _image(graph, node), _weights(graph, node)
    groups = attributes(node).get("group", 1)
    if per_group * groups != keys["input"][1]:
        raise Unsupported("the weight does not fit the input's channels")
    sizes = {"op": f"conv{len(kernel)}d", "out_channels": out_channels, "groups": groups}
    return keys | weights | sizes | _window(node, kernel)


def _conv_transpose(graph: ModelGraph, node: Any) -> Keys:
    keys, ((channels, per_group, *kernel), weights) = _image(graph, node), _weights(graph, node)
    given, window, rank = attributes(node), _window(node, kernel), len(kernel)
    if channels != keys["input"][1]:
        raise Unsupported("the weight does not fit the input's channels")
    sizes, mode = keys["input"][2:], given.get("auto_pad", "")
    extra, wanted = given.get("output_padding", [0] * rank), given.get("output_shape", [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(sizes, window["stride"], strict=True)]
    if wanted:
        window["padding"] = []
        for axis, (n, s, d) in enumerate(
            zip(sizes, window["stride"], window["dilation"], strict=True)
        ):
            total = (n - 1) * s + extra[axis] + (kernel[axis] - 1) * d + 1 - wanted[axis]
            extra[axis], total = extra[axis] + max(-total, 0), max(total, 0)
            halves = [total // 2, total - total // 2]
            window["padding"].append(halves if mode == "SAME_UPPER" else halves[::-1])
    groups = given.get("group", 1)
    own = {"op": f"conv{rank}d_transpose", "out_channels": per_group * groups, "groups": groups}
    return keys | weights | window | own | {"output_padding": extra}


def _matmul(graph: ModelGraph, node: Any) -> Keys:
    a, (b, keys), given = graph.shape(node.input[0]), _weights(graph, node), attributes(node)
    flip_a, flip_b = bool(given.get("transA") and a[1:]), bool(given.get("transB"))
    a, b = a if a[1:] else [1, *a], b if b[1:] else [*b, 1]
    (m, k), (depth, n) = a[-2:][:: -1 if flip_a else 1], b[-2:][:: -1 if flip_b else 1]
    if depth != k:
        raise Unsupported("the matrices' sizes do not fit")
    if flip_a and math.prod(a[:-2]) > 1:
        raise Unsupported("it transposes a batch of inputs")
    if math.prod(b[:-2]) == 1:  # one weight for all: the leading axes are more rows
        m *= math.prod(a[:-2])
    elif math.prod(a[:-2]) == math.prod(b[:-2]) == math.prod(graph.shape(node.output[0])[:-2]):
        keys["batch"] = math.prod(a[:-2])
    else:
        raise Unsupported("the batch is broadcast")
    if keys["bias"] and math.prod((added := graph.shape(node.input[2]))[:-1]) > 1:
        if math.prod(added) != m * n:
            raise Unsupported("it adds a value for each row")
        constant = node.input[1] in graph.constants
        keys |= {"bias": False, "residual": True, "constant_weights": constant}
    sizes = {"m": m, "n": n, "k": k, "transpose_a": flip_a, "transpose_b": flip_b}
    return keys | sizes | {"op": "matmul", "dtype": graph.dtype(node.input[0])}


def _deform_conv(graph: ModelGraph, node: Any) -> Keys:
    weight, groups = node.input[1], attributes(node).get("offset_group", 1)
    keys = _conv(graph, node) | {"mask": bool(optional_input(node, 4))}
    rank = len(graph.shape(weight)) - 2
    return keys | {"op": f"deformable_conv{rank}d", "offset_groups": groups}


def _old_rounding(scales: list[float]) -> str:
    """Before opset 11, ONNX Runtime's nearest rounds up along an axis that shrinks, else down."""
    between_pixels = [scale for scale in scales if exact(scale).numerator != 1]
    roundings = {"ceil" if scale < 1 else "floor" for scale in between_pixels}
    if len(roundings) > 1:
        raise Unsupported("before opset 11, it rounds up along one axis and down along another")
    return roundings.pop() if roundings else "floor"


def _resize(graph: ModelGraph, node: Any) -> Keys:
    keys, given, old = _image(graph, node), attributes(node), graph.opset_of(node) < 11
    shape = keys["input"]
    scales = graph.argument(node, 1 if old else 2, "scales")
    key, unchanged = ("scale", [1] * len(shape)) if scales else ("size", shape)
    whole = list(unchanged)
    for axis, value in zip(
        given.get("axes", range(len(shape))),
        scales or graph.argument(node, 3, "sizes"),
        strict=True,
    ):
        whole[axis] = as_typed(value)
    if len(shape) > 3 and whole[1] != unchanged[1] and whole[-1] == unchanged[-1]:
        keys["layout"] = layout_name(len(shape) - 2, channels_last=True)
        whole, unchanged = ([v[0], v[-1], *v[1:-1]] for v in (whole, unchanged))
    if whole[:2] != unchanged[:2]:
        raise Unsupported("it resizes the batch or the channels")
    if len(shape) == 3:  # a row of an image
        keys |= {"layout": "NCHW", "input": [*shape[:2], 1, shape[2]]}
        whole.insert(2, 1)
    method = given.get("mode", "nearest").removeprefix("bi")
    coordinates = given.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    rounding = given.get("nearest_mode", "round_prefer_floor")
    if old and method == "nearest":
        rounding = _old_rounding(whole[2:])
    if coordinates == "tf_half_pixel_for_nn":
        if method != "nearest" or rounding not in _HALF_A_PIXEL_ON:
            raise Unsupported(f"{coordinates} needs nearest, with {' or '.join(_HALF_A_PIXEL_ON)}")
        coordinates, rounding = "half_pixel", _HALF_A_PIXEL_ON[rounding]
    return keys | {
        "op": f"resize{len(whole) - 2}d",
        key: whole[2:],
        "method": method,
        "coordinates": coordinates,
        "rounding": rounding,
        "cubic_coeff_a": as_typed(given.get("cubic_coeff_a", -0.75)),
        "exclude_outside": bool(given.get("exclude_outside")),
    }


def _grid_sample(graph: ModelGraph, node: Any) -> Keys:
    given, size = attributes(node), graph.shape(node.input[1])[1:-1]
    return _image(graph, node) | {
        "op": f"grid_sample{len(size)}d",
        "size": size,
        "method": given.get("mode", "linear").removeprefix("bi"),
        "padding_mode": given.get("padding_mode", "zeros"),
        "align_corners": bool(given.get("align_corners")),
    }


def _regions(graph: ModelGraph, node: Any) -> Keys:
    scale = as_typed(attributes(node).get("spatial_scale", 1.0))
    return _image(graph, node) | {"boxes": graph.shape(node.input[1])[0], "spatial_scale": scale}


def _roi_pool(graph: ModelGraph, node: Any) -> Keys:
    return _regions(graph, node) | {"op": "roi_pool", "size": attributes(node)["pooled_shape"]}


def _roi_align(graph: ModelGraph, node: Any) -> Keys:
    given = attributes(node)
    default = "half_pixel" if graph.opset_of(node) >= 16 else "output_half_pixel"
    return _regions(graph, node) | {
        "op": "roi_align",
        "size": [given.get("output_height", 1), given.get("output_width", 1)],
        "sampling_ratio": given.get("sampling_ratio", 0),
        "aligned": given.get("coordinate_transformation_mode", default) == "half_pixel",
    }


def _pool(graph: ModelGraph, node: Any, kind: str) -> Keys:
    given = attributes(node)
    window = _window(node, given["kernel_shape"])
    own = {"op": f"{kind}_pool{len(window['kernel'])}d", "ceil_mode": bool(given.get("ceil_mode"))}
    return _image(graph, node) | window | own


def _max_pool(graph: ModelGraph, node: Any) -> Keys:
    given, indices = attributes(node), any(map(graph.is_used, node.output[1:]))
    if indices and given.get("storage_order"):
        raise Unsupported("its indices have a storage_order")
    return _pool(graph, node, "max") | {"return_indices": indices}


def _average_pool(graph: ModelGraph, node: Any) -> Keys:
    counted = bool(attributes(node).get("count_include_pad"))
    return _pool(graph, node, "avg") | {"count_include_pad": counted}


def _pad(graph: ModelGraph, node: Any) -> Keys:
    keys, pads = _tensor(graph, node), graph.argument(node, 1, "pads")
    axes = graph.argument(node, 3, "axes") or range(len(keys["input"]))
    padding = [[0, 0] for _ in keys["input"]]
    for axis, *pair in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        padding[axis] = pair
    mode, value = attributes(node).get("mode", "constant"), graph.argument(node, 2, "value") or 0
    value = as_typed(value[0] if isinstance(value, list) else value) if mode == "constant" else 0
    return keys | {"op": "pad", "padding": padding, "mode": mode, "value": value}


def _prelu(graph: ModelGraph, node: Any) -> Keys:
    keys, slope = _tensor(graph, node), graph.shape(node.input[1])
    first = len(keys["input"]) - len(slope) if graph.opset_of(node) >= 7 else 1
    if len(axes := [axis for axis, size in enumerate(slope, first) if size > 1]) > 1:
        raise Unsupported("its slope varies along more than one axis")
    return keys | {"op": "prelu"} | ({"axis": axes[0]} if axes else {})


def _quantize(graph: ModelGraph, node: Any) -> Keys:
    keys = _tensor(graph, node) | {"op": "quantize", "out_dtype": graph.dtype(node.output[0])}
    per_axis = math.prod(graph.shape(node.input[1])) > 1
    return keys | ({"axis": attributes(node).get("axis", 1)} if per_axis else {})


def keys_of(graph: ModelGraph, node: Any) -> Keys:
    """Of a node that is among the `READERS`."""
    with well_formed():
        return READERS[node.op_type](graph, node)


@contextmanager
def well_formed() -> Iterator[None]:
    """For reading a node, whose parts may be of any kind in a damaged file."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise Unsupported("its inputs or attributes are malformed") from None


def caveats(graph: ModelGraph, node: Any, keys: Keys) -> Iterator[str]:
    """The parts of an imported node that its workload lacks."""
    given, kind = attributes(node), node.op_type
    if kind == "Gemm" and (alpha := as_typed(given.get("alpha", 1))) != 1:
        yield f"its alpha; multiply the weight by {alpha}"
    beta = as_typed(given.get("beta", 1))
    if kind == "Gemm" and optional_input(node, 2) and beta not in (0, 1):
        yield f"its beta; multiply the {'bias' if keys['bias'] else 'residual'} by {beta}"
    if keys.get("return_indices") and math.prod(graph.shape(node.input[0])[:2]) > 1:
        yield "the offsets of its indices; ONNX counts over the tensor, the workload in each plane"
    bound = kind in ("PRelu", "QuantizeLinear")
    if bound and not graph.constants.issuperset(filter(None, node.input[1:])):
        yield "that its parameters change from call to call; the workload binds them once"


WEIGHTED: dict[str, Callable[[ModelGraph, Any], Keys]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), _conv),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    "ConvTranspose": _conv_transpose,
}
READERS = WEIGHTED | {
    "AveragePool": _average_pool,
    "DeformConv": _deform_conv,
    "GridSample": _grid_sample,
    "MaxPool": _max_pool,
    "MaxRoiPool": _roi_pool,
    "PRelu": _prelu,
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Round": lambda graph, node: _tensor(graph, node) | {"op": "round"},
    "Upsample": _resize,
}
