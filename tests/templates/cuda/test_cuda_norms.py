"""The templates for norms, against the float64 reference."""

import cuda_checks
import numpy as np
import pytest

ROWS = {"op": "rms_norm", "input": [3, 23, 96], "epilogue": "silu(x * slope) + residual"}
IMAGES = {"op": "instance_norm", "layout": "NHWC", "input": [2, 19, 23, 24], "epilogue": "relu(x)"}
GROUPS = IMAGES | {"op": "group_norm", "groups": 3, "affine": False}
KERNELS = [
    (ROWS, "cuda.row_norm"),
    ({"op": "layer_norm", "input": [5, 7, 9], "axis": 1, "dtype": "float16"}, "cuda.row_norm"),
    (IMAGES, "cuda.image_norm"),
    (GROUPS | {"input": [1, 5, 5, 99], "dtype": "bfloat16"}, "cuda.image_norm"),
]


@pytest.mark.parametrize(("keys", "template"), KERNELS)
def test_norm(device, keys, template):
    assert device.call(cuda_checks.outcome, keys, template, {}).status == "ok"


@pytest.mark.parametrize(
    ("keys", "template"),
    [({"op": "layer_norm", "input": [9, 100]}, "cuda.row_norm"), (GROUPS, "cuda.image_norm")],
)
def test_a_large_mean_takes_no_precision(device, keys, template):
    got, wanted = device.call(cuda_checks.shifted, keys, template, 1e5)
    np.testing.assert_allclose(got, wanted, atol=1e-5)
