"""One kernel for every size along the freed axes, between guard pages."""

import pytest
from operator_kernels import kernels, operator, run

from tunecli.measure.oracle import make_cases
from tunecli.measure.other_sizes import sized_cases
from tunecli.measure.uneven import uneven_case
from tunecli.runtime.kernel import Kernel

LAYERS = [
    "conv1d, layout: NWC, input: [1, 300, 32], out_channels: 128, kernel: 3, padding: 1",
    "conv1d, layout: NCW, input: [2, 12, 50], out_channels: 9, kernel: 7, dilation: 3, padding: 9",
    "conv1d_transpose, layout: NWC, input: [1, 20, 16], out_channels: 8, kernel: 8, stride: 4, "
    "padding: 2",
    "conv2d, layout: NHWC, input: [1, 14, 14, 8], out_channels: 20, kernel: 3, stride: 2, "
    "bias: true, epilogue: hardswish(x + residual)",
    "conv2d, layout: NCHW, input: [1, 32, 9, 20], out_channels: 16, kernel: 1, residual: true",
    "conv2d, layout: NHWC, input: [1, 8, 8, 5], out_channels: 9, kernel: 3, dtype: int8",
    "depthwise_conv2d, layout: NHWC, input: [1, 14, 14, 20], kernel: 3, stride: 2, padding: 1",
    "conv2d_transpose, layout: NCHW, input: [1, 6, 5, 7], out_channels: 6, groups: 6, kernel: 3, "
    "stride: 2, padding: 1",
    "conv3d, layout: NDHWC, input: [1, 4, 6, 6, 4], out_channels: 8, kernel: 3, padding: 1",
    "conv_chain, layout: NHWC, input: [1, 8, 9, 8], residual: true, layers: [{op: conv2d, "
    "out_channels: 16, kernel: 1}, {op: depthwise_conv2d, kernel: 3, padding: 1}, "
    "{op: conv2d, out_channels: 8, kernel: 1}]",
]
CASES = [
    f"{text}, variable: {text.split('layout: ')[1].split(',')[0].replace('C', '')}"
    for text in LAYERS
]
CASES += [
    "matmul, m: 40, n: 128, k: 32, bias: true, variable: M",
    "matmul, m: 9, n: 12, k: 7, batch: 2, transpose_a: true, constant_weights: false, variable: M",
    "elementwise, inputs: [[2, 30, 3], [30, 1], [3]], expression: x0 * x1 + x2, variable: [0, 1]",
    "elementwise, inputs: [[2, 5, 90], [5, 1]], expression: silu(x0 * x1), variable: [0, -1]",
    "transpose, input: [2, 3, 50, 9], order: [0, 2, 3, 1], variable: [0, 2, 3]",
    "transpose, input: [1, 70, 20], order: [0, 2, 1], dtype: uint8, variable: 1",
    "slice, input: [8, 40, 30], start: [4, 2, -1], stop: [null, -1, 1], step: [1, 1, -2], "
    "variable: [1, 2]",
    "concat, inputs: [[2, 20, 3], [2, 20, 1]], axis: 2, variable: [0, 1]",
    "concat, inputs: [[3, 20], [3, 50], [3, 1]], axis: 1, variable: [0, 1]",
    "pad, input: [2, 4, 50], padding: [0, 1, [3, 5]], mode: reflect, variable: [1, 2]",
    "pad, input: [9, 30, 5], padding: [1, [2, 0], 0], value: 2, dtype: bfloat16, variable: [0, 1]",
    "instance_norm, layout: NHWC, input: [1, 12, 12, 3], epilogue: x * residual, variable: NHW",
    "group_norm, layout: NCW, input: [2, 12, 100], groups: 3, variable: NW",
    "layer_norm, input: [2, 9, 24], variable: [0, 1]",
    "global_avg_pool, layout: NHWC, input: [1, 7, 7, 24], variable: NHW",
    "reduce, input: [3, 4, 50], axes: [2], method: max, variable: [0, 2]",
    "softmax, input: [9, 5], variable: 0",
    "max_pool2d, layout: NCHW, input: [1, 2, 20, 20], kernel: 3, stride: 2, padding: 1, "
    "ceil_mode: true, variable: NHW",
    "avg_pool1d, layout: NWC, input: [1, 50, 12], kernel: 4, stride: 2, padding: 1, "
    "count_include_pad: false, variable: NW",
    "resize2d, layout: NCHW, input: [1, 2, 12, 20], scale: [2, 1.5], method: linear, variable: NHW",
    "upsampling2d, layout: NHWC, input: [1, 6, 6, 24], scale: 2, variable: NHW",
]


def assert_right_at_every_size(op, built):
    tuned = make_cases(op)[0]
    cases = [(op, tuned), *((sized.op, sized.case) for sized in sized_cases(op, tuned.inputs))]
    assert len(cases) > 4 and built
    for label, kernel in built:
        for index, (sized, case) in enumerate(cases):
            threaded = Kernel(kernel.module, kernel.signature, 1 + index % 3)
            outputs = run(threaded, case.inputs, index % 2 == 0, sized.outputs())
            assert case.error(outputs) <= op.default_tolerance(), (label, sized.inputs()[0].shape)
        sized, case = cases[len(cases) // 2]
        if uneven := uneven_case(sized, case.inputs, op.default_tolerance()):
            assert uneven.fault(run(kernel, uneven.inputs, True, sized.outputs())[0]) is None, label


@pytest.mark.parametrize(
    "text", CASES, ids=lambda text: f"{CASES.index(text)}-{text.split(',')[0]}"
)
def test_every_template_that_applies_is_right_at_every_size(text):
    op = operator(f"op: {text}")
    assert_right_at_every_size(op, list(kernels(op)))
