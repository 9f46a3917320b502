"""ONNX's own node cases. Each passes, or is refused for what the docs call unsupported."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from operator_kernels import best_kernel, operator, run

from tunecli.ops.base import widened

onnx = pytest.importorskip("onnx")

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
# The word by which each refusal must name its cause, for the cases whose name holds the key.
UNSUPPORTED = {
    "antialias": "antialias",
    "tf_crop_and_resize": "tf_crop_and_resize",
    "not_larger": "keep_aspect_ratio_policy",
    "not_smaller": "keep_aspect_ratio_policy",
    "roialign_mode_max": "mode",
    "negative_pad": "negative",
    "pad_to_empty": "negative",
    "prelu_example": "slope",
    "quantizelinear_blocked": "block_size",
    **{f"quantizelinear_{kind}": "out_dtype" for kind in ("e4m3", "e5m2", "float", "int", "uint")},
    "argmax_2d_precomputed_strides": "storage_order",
}


def image(x):
    return {"layout": "NC" + "DHW"[5 - x.ndim :], "input": x.shape, "dtype": x.dtype.name}


def window(attributes):
    renamed = {"kernel_shape": "kernel", "strides": "stride", "dilations": "dilation"}
    renamed |= {"pads": "padding", "auto_pad": "padding", "group": "groups"}
    return {"stride": 1} | {renamed.get(key, key): value for key, value in attributes.items()}


def conv(attributes, x, weight):
    keys = {"op": f"conv{x.ndim - 2}d", "out_channels": len(weight), "kernel": weight.shape[2:]}
    return keys | image(x) | window(attributes), {"input": x, "weight": weight}


def convtranspose(attributes, x, weight):
    wanted = attributes.pop("output_shape", None)
    keys, tensors = conv(attributes, x, weight)
    keys["op"] += "_transpose"
    keys["out_channels"] = weight.shape[1] * keys.get("groups", 1)
    if wanted:
        plain = operator(keys | {"output_padding": 0}).out_shape[2:]
        keys["output_padding"] = np.subtract(wanted, plain).tolist()
    return keys, tensors


def resize(attributes, x, roi=None, scales=None, sizes=None):
    renamed = {"mode": "method", "coordinate_transformation_mode": "coordinates"}
    renamed |= {"nearest_mode": "rounding"}
    given = dict(
        zip(attributes.pop("axes", range(4)), scales if sizes is None else sizes, strict=True)
    )
    keys = {
        "op": "resize2d",
        "scale" if sizes is None else "size": [given[2].item(), given[3].item()],
    }
    return keys | image(x) | {renamed.get(k, k): v for k, v in attributes.items()}, {"input": x}


def gridsample(attributes, x, grid):
    keys = {"op": f"grid_sample{x.ndim - 2}d", "size": grid.shape[1:-1]}
    keys["method"] = attributes.pop("mode", "linear")
    return keys | image(x) | attributes, {"input": x, "grid": grid}


def roialign(attributes, x, rois, batch):
    size = attributes.pop("output_height"), attributes.pop("output_width")
    aligned = attributes.pop("coordinate_transformation_mode") == "half_pixel"
    keys = {"op": "roi_align", "boxes": len(rois), "size": size, "aligned": aligned}
    rows = np.column_stack([batch, rois]).astype(x.dtype)
    return keys | image(x) | attributes, {"input": x, "rois": rows}


def pad(attributes, x, pads, value=None, axes=None):
    padding = np.zeros((x.ndim, 2), int)
    padding[range(x.ndim) if axes is None else axes] = pads.reshape(2, -1).T
    keys = {"op": "pad", "input": x.shape, "dtype": x.dtype.name, "padding": padding.tolist()}
    return keys | attributes | {"value": 0 if value is None else value.item()}, {"input": x}


def prelu(attributes, x, slope):
    return {"op": "prelu", "input": x.shape, "axis": -1}, {"input": x, "slope": slope}


def quantizelinear(attributes, x, scale, zero_point=None):
    zero_point = np.zeros_like(scale, np.int16) if zero_point is None else zero_point
    keys = {"op": "quantize", "input": x.shape, "out_dtype": zero_point.dtype.name}
    keys["axis"] = attributes.pop("axis", 1) if scale.size > 1 else None
    return keys | attributes, {"input": x, "scale": scale.ravel(), "zero_point": zero_point.ravel()}


def maxpool(attributes, x):
    if x.ndim == 3:  # a line is an image of one row
        x, attributes["kernel_shape"] = x[:, :, None], [1, *attributes["kernel_shape"]]
    name, layout = ("max_pool2d", "NCHW") if x.ndim == 4 else ("max_pool3d", "NCDHW")
    keys = image(x) | window(attributes)
    return keys | {"op": name, "layout": layout, "input": x.shape}, {"input": x}


READERS = {
    reader.__name__: reader
    for reader in (
        conv,
        convtranspose,
        resize,
        gridsample,
        roialign,
        pad,
        prelu,
        quantizelinear,
        maxpool,
    )
}


def node_cases():
    """Importing an operator's module generates its cases; collecting all would take far longer."""
    package = import_module("onnx.backend.test.case.node")
    for name in READERS:
        import_module(f"{package.__name__}.{name}")
    return [case for case in package._NodeTestCases if "expanded" not in case.name]


CASES = [case for case in node_cases() if case.model.graph.node[0].op_type.lower() in READERS]


def as_array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def test_there_are_cases_of_every_kind():
    assert {case.model.graph.node[0].op_type.lower() for case in CASES} == READERS.keys()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case):
    (node,), (given, wanted) = case.model.graph.node, case.data_sets[0]
    values = (onnx.helper.get_attribute_value(attribute) for attribute in node.attribute)
    attributes = {
        attribute.name: value.decode() if isinstance(value, bytes) else value
        for attribute, value in zip(node.attribute, values, strict=True)
    }
    arrays = map(as_array, given)
    inputs = [next(arrays) if name else None for name in node.input]
    keys, tensors = READERS[node.op_type.lower()](attributes, *inputs)

    def compute():
        op = operator(keys)
        kernel = best_kernel(op)
        kernel.bind(**tensors)
        return op.reference(widened(tensors)), run(kernel, tensors)

    if word := next((word for key, word in UNSUPPORTED.items() if key in case.name), None):
        with pytest.raises(ValueError, match=word):
            compute()
        section = next(part for part in PAGE.split("\n## ") if keys["op"] in part.split("\n")[0])
        assert word in section.partition("Unsupported from")[2].partition("\n")[0].replace("`", " ")
        return
    for outputs in compute():
        for out, expected in zip(outputs, map(as_array, wanted), strict=False):
            # Some expected values are printed to four decimals.
            np.testing.assert_allclose(out.reshape(expected.shape), expected, case.rtol, 1e-4)
