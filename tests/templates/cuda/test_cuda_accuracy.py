"""An output answers to its own window, in every template that scales or mixes its inputs."""

from pathlib import Path

import cuda_checks
import numpy as np
import pytest

IMAGE = {"op": "conv2d", "layout": "NHWC", "input": [1, 7, 12, 12], "out_channels": 8}
IMAGE |= {"kernel": 3, "padding": 1}
AUDIO = {"op": "conv1d", "layout": "NWC", "input": [1, 64, 18], "out_channels": 16, "groups": 2}
AUDIO |= {"kernel": 13, "dilation": 2}
VOLUME = {"op": "conv3d", "layout": "NDHWC", "input": [1, 3, 4, 12, 8], "out_channels": 8}
VOLUME |= {"kernel": 3, "stride": [2, 1, 1], "padding": 1}
UP = IMAGE | {"op": "conv2d_transpose", "input": [1, 3, 8, 8], "kernel": 4, "stride": 2}
SMALL = IMAGE | {"input": [1, 5, 12, 12], "kernel": [1, 3], "padding": [0, 1]}
ONE_WARP = {"threads_down": 4, "threads_across": 4, "slices": 2, "slice_depth": 8, "stages": 2}
TILED = ONE_WARP | {"tile0": 4, "tile1": 6, "thread_rows": 2, "thread_columns": 4}

KERNELS = {
    "winograd": (IMAGE, "cuda.winograd", TILED),
    "dilated groups": (AUDIO, "cuda.winograd", {"tile0": 5, "piece0": 5}),
    "transposed": (UP, "cuda.winograd", {"tile0": 1, "tile1": 4, "piece1": 2}),
    "on tensor cores": (VOLUME, "cuda.winograd_halves", {"tile0": 1, "tile1": 2, "tile2": 6}),
    "fused": (IMAGE, "cuda.winograd_fused", {"tile": 5, "groups": 1}),
    "halves": (SMALL, "cuda.halves", {}),
    "rounded": (SMALL | {"tolerance": 1e-3}, "cuda.rounded", {}),
}


@pytest.fixture(params=KERNELS)
def kernel(request, device):
    keys, template, knobs = KERNELS[request.param]
    if not device.call(cuda_checks.applies, keys, template):
        pytest.skip("needs sm_90")
    return keys, template, knobs


def test_hard_inputs_and_weights(device, kernel):
    assert device.call(cuda_checks.hard_faults, *kernel) == []


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("winograd", r"(repair_\d+\([^;]*?\{)", r"\1 return;"),
        ("fused", r"(repair_\d+\([^;]*?\{)", r"\1 return;"),
        ("rounded", r"(?s)(.*product_\d+\([^;]*?\{)", r"\1 return;"),
    ],
)
def test_only_uneven_data_needs_the_slow_path(emulator, name, pattern, replacement):
    whole = emulator.call(cuda_checks.of_ordinary_data, *KERNELS[name])
    fault = Path(emulator.env["EMULATOR_BUILT"], "fault")
    fault.write_text(f"{pattern}\n{replacement}")
    try:
        assert emulator.call(cuda_checks.outcome, *KERNELS[name]).status == "wrong"
        unguarded = emulator.call(cuda_checks.of_ordinary_data, *KERNELS[name])
    finally:
        fault.unlink()
        emulator.call(cuda_checks.forget_kernels)
    np.testing.assert_array_equal(unguarded, whole)


def test_the_tensor_cores_cut_their_sums_short(device):
    """Terms that are all positive show that as a bias, which rounding would not have."""
    assert -1e-4 < device.call(cuda_checks.bias_of_long_sums) < -1e-6
