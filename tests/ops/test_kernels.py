"""Awkward shapes, every dtype and hostile values, with guard pages around each tensor."""

import numpy as np
import pytest
from operator_kernels import assert_correct, best_kernel, cpu, kernels, operator, run

from tunecli.measure.oracle import Case, expect
from tunecli.templates import templates

IMAGES = [
    "resize2d, input: [2, 3, 7, 37], size: [13, 50], method: cubic, exclude_outside: true",
    "resize2d, input: [1, 5, 20, 101], scale: [0.6, 0.3], method: linear, dtype: float16",
    "resize2d, input: [1, 35, 3, 3], scale: 2.5, coordinates: half_pixel_symmetric, dtype: uint8",
    "resize2d, input: [1, 2, 9, 1], size: [1, 5], method: linear, coordinates: pytorch_half_pixel",
    "resize3d, input: [2, 3, 4, 5, 9], size: [3, 5, 20], method: cubic, dtype: float64",
    "upsampling3d, input: [1, 4, 2, 3, 11], scale: [2, 1.5, 3], method: linear, dtype: bfloat16",
    "grid_sample2d, input: [2, 3, 9, 13], size: [7, 11], method: cubic, padding_mode: reflection",
    "grid_sample2d, input: [1, 37, 8, 4], size: [5, 21], method: nearest, dtype: float16",
    "grid_sample2d, input: [1, 1, 1, 6], size: 9, padding_mode: reflection, align_corners: true",
    "grid_sample3d, input: [2, 5, 3, 4, 5], size: [2, 3, 7], dtype: float64",
    "crop_and_resize, input: [2, 19, 9, 11], boxes: 9, size: [5, 1], extrapolation_value: -2.5",
    "crop_and_resize, input: [2, 3, 9, 5], boxes: 9, size: [17, 9], method: nearest, dtype: bf16",
    "roi_pool, input: [2, 21, 13, 17], boxes: 12, size: [3, 7], spatial_scale: 0.3",
    "roi_align, input: [2, 5, 13, 17], boxes: 12, size: [5, 2], aligned: true, dtype: float16",
    "roi_align, input: [1, 70, 9, 6], boxes: 9, size: 3, sampling_ratio: 3, spatial_scale: 0.5",
    "deformable_conv2d, input: [2, 12, 7, 9], out_channels: 38, kernel: [2, 3], stride: [1, 2], "
    "padding: [[0, 1], 2], dilation: [2, 1], groups: 2, offset_groups: 3, mask: true, bias: true",
    "deformable_conv2d, input: [1, 3, 5, 6], out_channels: 5, kernel: 3, weight_layout: WOIH, "
    "dtype: bfloat16, constant_weights: false",
    "max_pool2d, input: [2, 3, 11, 71], kernel: [3, 2], stride: [2, 3], padding: 1, ceil_mode: on",
    "max_pool2d, input: [1, 19, 9, 9], kernel: [6, 5], stride: 1, dilation: [1, 2], padding: same, "
    "dtype: int8",
    "max_pool2d, input: [1, 16, 4, 40], kernel: 2, return_indices: false, dtype: bfloat16",
    "max_pool2d, input: [2, 1, 75, 1], kernel: [37, 1], stride: [19, 1]",
    "max_pool2d, input: [1, 2, 13, 1], kernel: [7, 2], stride: [3, 1], padding: [0, 1]",
    "max_pool2d_backward, input: [2, 3, 11, 71], kernel: 3, stride: 2, padding: 1, ceil_mode: true",
    "max_pool2d_backward, input: [1, 19, 9, 20], kernel: [4, 2], stride: [1, 3], dilation: [1, 2], "
    "dtype: float16",
    "max_pool2d_backward, input: [1, 2, 9, 37], kernel: [1, 2], stride: [3, 5], padding: 0",
    "box_blur, input: [2, 3, 11, 37], kernel: [4, 7]",
    "box_blur, input: [1, 2, 7, 701], kernel: [2, 11]",
    "box_blur, input: [1, 1, 2, 5], kernel: 9, dtype: bfloat16",
    "prelu, input: [2, 5, 3, 23], per_channel: true, dtype: float16",
    "quantize, input: [3, 70, 3, 3], per_channel: true",
]
OTHERS = [
    "pad, input: [2, 5, 70], padding: [1, [0, 2], [19, 3]], value: -1.5, dtype: bfloat16",
    "pad, input: [4, 33, 3], padding: [[3, 1], [32, 5], 0], mode: reflect, dtype: uint8",
    "pad, input: [3, 4, 19], padding: [2, 4, 0], mode: symmetric, dtype: float64",
    "pad, input: [101], padding: [[40, 7]], mode: edge",
    "pad, input: [3, 1030], padding: [2, 0], mode: wrap, dtype: int32",
    "dilate, input: [3, 5, 41], stride: [1, 2, 3]",
    "dilate, input: [4, 9, 5], stride: [3, 20, 1], dtype: int8",
    "strided_set, input: [5, 7, 90], begin: [1, -1, 80], end: [4, null, 2], step: [1, -3, -2]",
    "strided_set, input: [9, 20], begin: [2], end: [100], step: [2], dtype: float16",
    "strided_set, input: [3, 50], step: [1, -1], dtype: float64",
    "prelu, input: [7]",
    "quantize, input: [3, 333], out_dtype: int8, dtype: bfloat16",
    "round, input: [3, 333], dtype: float16",
    "relu_backward, input: [3, 333], dtype: int8",
    "sinc, input: [3, 333], dtype: int32",
    "sinc, input: [3, 333], dtype: float64",
    "sinc_backward, input: [3, 333], dtype: float64",
    "gaussian_map, points: 7, size: [13, 37], dtype: float16",
    "gaussian_map, points: 40, size: [131, 150]",
    "multibox_prior, grid: [3, 5], sizes: [0.5, 0.7], ratios: [2, 1], steps: [0.3, -1], clip: true",
    "multibox_decode, input: [3, 7, 4], variances: [0.1, 0.2, 0.3, 0.4]",
    "multibox_decode, input: [5, 603, 4], clip: true, dtype: float16",
    "multibox_decode, input: [1, 2, 4], dtype: float64, clip: true",
]


def in_layout(text, last):
    """`text` gives the input with its channels first."""
    name, rest = text.split(", input: [", 1)
    sizes, rest = rest.split("]", 1)
    n, c, *spatial = map(int, sizes.split(","))
    letters = "DHW"[-len(spatial) :]
    layout, shape = (
        (f"N{letters}C", [n, *spatial, c]) if last else (f"NC{letters}", [n, c, *spatial])
    )
    return f"{name}, layout: {layout}, input: {shape}{rest}"


CASES = [in_layout(text, last) for text in IMAGES for last in (False, True)] + OTHERS


@pytest.mark.parametrize("text", CASES, ids=str)
def test_awkward_shapes_and_types(text):
    op = operator(f"op: {text}")
    assert_correct(op, [*kernels(op, samples=1, fallback=False), *kernels(op, fallback=True)])


@pytest.mark.parametrize(
    ("arch", "text"), [("haswell", t) for t in CASES[::3]] + [("x86-64", t) for t in CASES[1::7]]
)
def test_narrower_vectors(arch, text):
    if not cpu(arch).runnable:
        pytest.skip(f"this CPU cannot run {arch} code")
    op = operator(f"op: {text}")
    assert_correct(op, kernels(op, cpu(arch), fallback=False))


HOSTILE = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**32, 1e-45, 70000]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        ("grid", "grid_sample2d, input: [2, 3, 8, 16], padding_mode: zeros, method: cubic"),
        ("grid", "grid_sample2d, input: [2, 3, 8, 16], padding_mode: reflection"),
        ("grid", "grid_sample3d, input: [1, 1, 4, 4, 8], padding_mode: border, method: nearest"),
        ("boxes", "crop_and_resize, input: [2, 3, 9, 11], boxes: 90, size: 3"),
        ("box_indices", "crop_and_resize, input: [2, 3, 9, 11], boxes: 90, size: 3"),
        ("rois", "roi_pool, input: [2, 3, 9, 11], boxes: 90, size: 3"),
        ("rois", "roi_align, input: [2, 3, 9, 11], boxes: 90, size: 3, aligned: true"),
        ("rois", "roi_align, input: [2, 3, 9, 11], boxes: 90, size: 3, sampling_ratio: 2"),
        ("offset", "deformable_conv2d, input: [1, 3, 6, 7], out_channels: 4, kernel: 3"),
        ("indices", "max_pool2d_backward, input: [1, 3, 8, 40], kernel: 2"),
        ("input", "max_pool2d, input: [1, 3, 8, 40], kernel: 3, stride: 2, padding: 1"),
        ("input", "max_pool2d, input: [1, 3, 8, 40], kernel: [2, 5], stride: [3, 4]"),
        ("input", "max_pool2d, input: [1, 3, 14, 9], kernel: 6, stride: 1, padding: 2"),
        ("input", "roi_pool, input: [2, 3, 9, 11], boxes: 9, size: 3"),
        ("input", "quantize, input: [1, 3, 8, 9]"),
    ],
)
def test_hostile_values_stay_inside_the_tensors_and_mean_what_the_reference_says(tensor, text):
    op, rng = operator(f"op: {in_layout(text, last=False)}"), np.random.default_rng(0)
    inputs = op.test_inputs(rng, True)
    spoiled = inputs[tensor].reshape(-1)[::7]
    spoiled[:] = rng.choice(HOSTILE, spoiled.size).astype(spoiled.dtype)
    expected = expect(op, inputs, rng, np.inf)
    for label, kernel in kernels(op):
        for out, wanted in zip(run(kernel, inputs), expected, strict=True):
            np.testing.assert_allclose(out, wanted.values, 1e-5, 1e-5, err_msg=label)


@pytest.mark.parametrize(
    "text",
    [
        "resize2d, input: [1, 2, 9, 20], scale: 1.7, method: linear",
        "grid_sample2d, input: [1, 2, 9, 20]",
        "grid_sample2d, input: [1, 2, 9, 20], method: cubic, padding_mode: reflection",
        "box_blur, input: [1, 2, 9, 20], kernel: 3",
        "roi_align, input: [1, 2, 9, 20], boxes: 20, size: 3",
    ],
)
def test_a_nan_spoils_only_the_windows_that_hold_it(text):
    op, rng = operator(f"op: {in_layout(text, last=False)}"), np.random.default_rng(0)
    inputs = op.test_inputs(rng, True)
    inputs["input"][0, 0, 0, 0] = inputs["input"][0, 1, 4, 19] = np.nan
    case = Case(inputs, expect(op, inputs, rng, np.inf))
    assert 0 < np.isnan(case.expected[0].values).mean() < 0.2
    assert_correct(op, kernels(op), [case])


@pytest.mark.parametrize("arch", [None, "haswell"])
def test_series_hold_far_from_zero(arch):
    """Here the values are too small, or too large, for a test of the whole output's norm."""
    if not cpu(arch).runnable:
        pytest.skip(f"this CPU cannot run {arch} code")
    x = np.float32([2**22 + 0.5, -(2**22) - 1.5, 2**23 + 1, -(2**23) - 2, 2**31, -1000.3, np.nan])
    sign, r = 1 - 2 * (np.rint(x.astype(float)) % 2), x.astype(float) - np.rint(x)
    sinc = sign * np.sin(np.pi * r) / (np.pi * x.astype(float))
    for _, kernel in kernels(operator("op: sinc, input: 7"), cpu(arch)):
        np.testing.assert_allclose(kernel(x), sinc, 1e-6)
    for _, kernel in kernels(operator("op: sinc_backward, input: 7"), cpu(arch)):
        slope = (sign * np.cos(np.pi * r) - sinc) / x
        np.testing.assert_allclose(kernel(x, np.ones_like(x))[2:], slope[2:], 1e-5)
    growths = np.float32([-np.inf, -3e38, -600, -200, 200, 600, np.inf, np.nan])
    offsets, anchors = np.zeros((2, 1, 8, 4), np.float32)
    offsets[..., 2], anchors[:] = growths, (-1, -1, 1, 1)
    with np.errstate(over="ignore"):
        wanted = np.exp(growths * 0.2)
    for _, kernel in kernels(operator("op: multibox_decode, input: [1, 8, 4]"), cpu(arch)):
        np.testing.assert_allclose(kernel(offsets, anchors)[0, :, 2], wanted, 1e-5)


def test_the_generic_kernel_indexes_past_two_to_the_31():
    """Untouched pages cost no memory, so only the pixels that are read are set."""
    op = operator(
        "op: resize2d, layout: NCHW, input: [1, 3, 32768, 32768], size: 2, dtype: uint8, "
        "coordinates: align_corners"
    )
    x, wanted = np.zeros(op.input, np.uint8), np.arange(1, 13).reshape(op.out_shape)
    x[:, :, ::32767, ::32767] = wanted
    for label, kernel in kernels(op):
        np.testing.assert_array_equal(kernel(x), wanted, label)


def test_what_a_template_declines_runs_on_the_generic_one():
    op = operator("op: box_blur, layout: NCHW, input: [1, 1, 5, 40], kernel: [1, 35]")
    assert "32 taps" in templates("x86")["x86.blur"].declines(op, cpu())
    assert_correct(op, [("generic", best_kernel(op))])
