"""One kernel for every size along the freed axes, between guard pages."""

import command_line
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from operator_kernels import best_kernel, cpu, kernels, operator, run
from random_ops import make_op, spaces_for

from tunecli import load
from tunecli.core.errors import InputError
from tunecli.core.sizes import Symbol, evaluate, larger, least, smaller
from tunecli.measure.oracle import make_cases
from tunecli.measure.other_sizes import sized_cases
from tunecli.measure.trial import Fixture, Job
from tunecli.measure.uneven import uneven_case
from tunecli.runtime.kernel import Kernel
from tunecli.spec.workloads import workload_from
from tunecli.targets.backend import describe
from tunecli.targets.x86 import backend
from tunecli.templates import templates
from tunecli.templates.x86.conv.by_size import planned_by_size
from tunecli.templates.x86.winograd.tiles import Winograd

CONV = "conv1d, layout: NWC, input: [1, 20, 4], out_channels: 8, kernel: 3"
# The template, and a workload for it.
LAYERS = [
    ("paired", "conv1d, layout: NWC, input: [1, 90, 32], out_channels: 48, kernel: 3, padding: 1"),
    (
        "winograd",
        "conv2d, layout: NCHW, input: [1, 8, 14, 14], out_channels: 12, kernel: 3, padding: 1, "
        "bias: true, epilogue: hardswish(x + residual)",
    ),
    (
        "direct",
        "conv1d_transpose, layout: NWC, input: [1, 20, 16], out_channels: 8, kernel: 8, stride: 4",
    ),
    (
        "direct",
        "conv2d, layout: NHWC, input: [1, 8, 80, 5], out_channels: 9, kernel: 3, padding: 1",
    ),
    ("depthwise", "depthwise_conv2d, layout: NHWC, input: [1, 14, 14, 20], kernel: 3, stride: 2"),
    ("planar", "conv1d, layout: NCW, input: [2, 3, 90], out_channels: 5, kernel: 3, padding: 1"),
    ("filter", "conv1d, layout: NCW, input: [1, 1, 400], out_channels: 1, kernel: 31, padding: 15"),
    (
        "overlap",
        "conv1d_transpose, layout: NCW, input: [1, 8, 20], out_channels: 1, kernel: 16, stride: 4",
    ),
    (
        "fused",
        "conv_chain, layout: NHWC, input: [1, 8, 9, 8], residual: true, layers: [{op: conv2d, "
        "out_channels: 8, kernel: 1}, {op: depthwise_conv2d, kernel: 3, padding: 1}]",
    ),
]
OTHERS = [
    "matmul, m: 40, n: 16, k: 7, batch: 2, transpose_a: true, constant_weights: false, variable: M",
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


@pytest.mark.parametrize(("template", "text"), LAYERS, ids=[name for name, _ in LAYERS])
def test_each_algorithm_is_right_at_every_size(template, text):
    op = operator(f"op: {text}, variable: {'NHW' if 'H' in text else 'NW'}")
    if reason := templates("x86")[f"x86.{template}"].refuses(op, cpu()):
        assert template == "paired" and "this CPU" in reason
        pytest.skip(reason)
    assert_right_at_every_size(op, list(kernels(op, only=template)))


@pytest.mark.parametrize("text", OTHERS, ids=lambda text: text.partition(",")[0])
def test_other_operators_are_right_at_every_size(text):
    op = operator(f"op: {text}")
    assert_right_at_every_size(op, list(kernels(op, describe("x86", 2))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CONV}, variable: [C]", "the channels are fixed"),
        (f"{CONV}, variable: [H]", "H is not among N, W"),
        (f"{CONV}, variable: [W], stride: 2, padding: same", "give numbers"),
        ("matmul, m: 4, n: 4, k: 4, variable: [K]", "K is not among M"),
        ("layer_norm, input: [4, 8], variable: [1]", "axis 1 cannot be variable"),
        ("slice, input: [9], start: [-6], stop: [7], variable: [0]", "empty at large sizes"),
        ("resize2d, layout: NCHW, input: [1, 1, 4, 4], size: 8, variable: [W]", "give scale"),
        ("sinc, input: [4], variable: [0]", "variable: .* its sizes are fixed"),
    ],
)
def test_what_cannot_be_freed_is_named(text, message):
    with pytest.raises(InputError, match=message):
        workload_from(yaml.safe_load(f"{{op: {text}}}"))


def test_the_spellings_of_the_key_are_one_workload():
    keys = {operator(f"op: {CONV}, variable: {axes}").key for axes in ("[w, n]", "NW", "'N, W'")}
    fixed = operator(f"op: {CONV}")
    assert len(keys) == 1 and keys != {fixed.key}
    assert operator(f"op: {CONV}, variable: []").key == fixed.key


def test_the_check_rejects_a_kernel_that_is_wrong_at_another_size():
    op = operator("op: elementwise, inputs: [[40, 8]], expression: 2 * x0, variable: 0")
    kernel, tests = best_kernel(op), Fixture(Job(op, op.key, 1e-5, cpu()))
    assert tests.check(tests.calls(kernel)).status == "ok"
    bound = kernel.bind()
    kernel.bind = lambda: lambda x, out: bound(x * (1 if len(x) != 7 else 3), out=out)
    outcome = tests.check(tests.calls(kernel))
    assert outcome.status == "wrong" and "at axis0 = 7" in outcome.message


def test_an_export_takes_any_size_and_names_one_that_cannot_work(tmp_path):
    keys = f"{{name: a, op: {CONV}, residual: true, variable: [N, W], templates: direct}}"
    (tmp_path / "layer.yaml").write_text(keys)
    command_line.run(tmp_path, "export", "layer.yaml", "--out", "kernels")
    conv = load(tmp_path / "kernels")["a"].bind(weight=np.ones((3, 4, 8), np.float32))
    x, residual = np.ones((3, 1001, 4), np.float32), np.ones((3, 999, 8), np.float32)
    np.testing.assert_array_equal(conv(x, residual), residual * 13)
    np.testing.assert_array_equal(conv(residual=residual[:1, :1], input=x[:1, :3]), 13)
    with pytest.raises(ValueError, match="size 2 along W, where the kernel needs at least 3"):
        conv(x[:, :2], residual)
    with pytest.raises(ValueError, match="residual has the size 1 along N, but input has 3"):
        conv(x, residual[:1])
    with pytest.raises(ValueError, match=r"residual has shape .* takes \(3, 999, 8\)"):
        conv(x, residual[:, 1:])


def test_a_kernel_holds_a_second_plan_where_the_tuned_one_would_be_mostly_empty():
    text = "conv1d, layout: NWC, input: [1, 140, 16], out_channels: 16, kernel: 3, padding: 1"
    op, target, template = (
        operator(f"op: {text}, variable: W"),
        cpu(),
        templates("x86")["x86.winograd"],
    )
    config = template.space(op, target, 7e-6).default | {"tile_w": 10, "rows": 12, "vectors": 1}
    program = template.build(op, target, config)
    assert (
        program.signature.packed_bytes
        > template.build(op.at({}), target, config).signature.packed_bytes
    )
    kernel = backend.kernel(backend.compile(program, target), target)
    assert_right_at_every_size(op, [("two plans", kernel)])


def test_a_short_input_gets_a_plan_that_keeps_both_threads_busy():
    shape = {"layout": "NWC", "input": [1, 128, 192], "variable": ["W"], "out_channels": 768}
    op, target = make_op(op="conv1d", kernel=3, padding=1, **shape), describe("x86:znver3", 2)
    config = spaces_for(op, target)["x86.winograd"].default
    config |= {"tile_w": 8, "piece_w": 3, "rows": 4, "vectors": 3, "parallel": "tiles"}
    step = planned_by_size(Winograd, op, lambda own: own.lowered()[0], target, config)
    assert any(plan.grid.cuts(2).channel_homes == 2 for _, plan in step.options)


def test_scratch_follows_the_size():
    op = operator(f"op: {CONV}, padding: 1, variable: W")
    ((_, kernel),) = kernels(op, only="direct")
    small, large = (kernel.signature.at({"W": w}).scratch_bytes(1) for w in (10, 100_000))
    assert large > 100 * small


@settings(deadline=None)
@given(st.lists(st.tuples(st.sampled_from("+-*/<>"), st.integers(1, 9)), max_size=6), st.data())
def test_a_symbolic_size_has_the_value_and_the_bounds_of_its_arithmetic(steps, data):
    def computed(w, h, top, bottom):
        total = w
        for sign, n in steps:
            other = n if n % 3 else h - n
            options = total + other, other - total, total * other, total // n
            total = (*options, bottom(total, other), top(total, other))["+-*/<>".index(sign)]
        return total

    w, h = data.draw(st.integers(2, 50)), data.draw(st.integers(1, 50))
    size = computed(Symbol("W", 2, 9).size, Symbol("H", 1, 9).size, larger, smaller)
    assert least(size) <= computed(w, h, max, min) == evaluate(str(size), {"W": w, "H": h})
