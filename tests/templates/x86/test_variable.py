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


@pytest.mark.parametrize("text", CASES, ids=range(len(CASES)))
def test_every_template_that_applies_is_right_at_every_size(text):
    op = operator(f"op: {text}")
    assert_right_at_every_size(op, list(kernels(op)))
