"""The templates for a weight's gradient, against the float64 reference."""

import cuda_checks
import pytest

DENSE = {"op": "conv2d_backward_weight", "layout": "NHWC", "input": [2, 9, 10, 24], "kernel": 3}
DENSE |= {"out_channels": 72, "padding": 1}
HALF = DENSE | {"dtype": "float16"}
ODD = {"layout": "NCHW", "input": [3, 6, 7, 9], "out_channels": 10, "groups": 2, "stride": 2}
DEPTHWISE = DENSE | {"groups": 24, "out_channels": 24}


@pytest.mark.parametrize(
    ("keys", "template", "knobs"),
    [
        (DENSE, "cuda.gradient", {"thread_rows": 8, "slices": 2, "split": 3}),
        (DENSE | ODD, "cuda.gradient", {"split": 1}),
        (HALF, "cuda.gradient_mma", {"warp_rows": 48, "warps_down": 2, "split": 1}),
        (HALF | ODD, "cuda.gradient_mma", {}),
        (HALF, "cuda.gradient_wgmma", {"columns": 72, "group_rows": 128, "groups": 2, "split": 3}),
        (DEPTHWISE | {"input": [5, 35, 4, 24]}, "cuda.gradient_narrow", {"run": 4}),
        (HALF | ODD | {"weight_layout": "WOIH"}, "cuda.gradient_narrow", {}),
        (DENSE | ODD | {"dtype": "int8", "dilation": 2}, "cuda.gradient_narrow", {}),
    ],
)
def test_gradient(device, keys, template, knobs):
    if "wgmma" in template and not device.call(cuda_checks.outcomes, keys, [template], 0):
        pytest.skip("needs sm_90")
    assert device.call(cuda_checks.outcome, keys, template, knobs).status == "ok"
