"""Norms, reductions, softmax and pools: their meaning, awkward shapes and hard values."""

import numpy as np
import pytest
from operator_kernels import assert_correct, cpu, kernels, operator, run
from pydantic import ValidationError

from tunecli.measure.oracle import Case, expect
from tunecli.ops.formula import parse
from tunecli.runtime.kernel import Kernel
from tunecli.targets.backend import backend_for, describe
from tunecli.templates import templates

NORMS = [
    "instance_norm, layout: NDHWC, input: [2, 21, 20, 23, 3], epilogue: 'max(x, x * slope)'",
    "instance_norm, layout: NWC, input: [1, 301, 150], affine: false, dtype: bfloat16",
    "instance_norm, layout: NCHW, input: [2, 3, 3, 5], epilogue: x + residual, dtype: float64",
    "group_norm, layout: NHWC, input: [2, 37, 41, 16], groups: 8, epilogue: relu(x + residual)",
    "group_norm, layout: NCW, input: [2, 6, 20011], groups: 2, epilogue: x * slope",
    "group_norm, layout: NCW, input: [3, 21, 1], groups: 3, dtype: float16",
    "batch_norm, layout: NCW, input: [2, 5, 77], epilogue: gelu(x)",
    "batch_norm, layout: NHWC, input: [2, 100, 131, 2], affine: false",
    "layer_norm, input: [7, 3, 33], axis: 1, epilogue: x * slope + residual",
    "layer_norm, input: [2, 20011], epilogue: x * slope + residual",
    "rms_norm, input: [2, 3, 3], dtype: float64",
    "rms_norm, input: [3001], dtype: float16",
]
OTHERS = [
    "reduce, input: [3, 5, 2, 7, 19], axes: [0, 2, 4], method: mean",
    "reduce, input: [2, 3, 5, 2101], axes: [0, 2], method: min, dtype: bfloat16",
    "reduce, input: [9001, 3], axes: 0, method: sum, dtype: float64",
    "reduce, input: [40001], axes: 0, method: max",
    "reduce, input: [5, 1, 3], axes: 1, method: sum",
    "reduce, input: [50, 3], axes: -1, method: max",
    "softmax, input: [37, 3], log: true",
    "softmax, input: [3, 2], dtype: float64",
    "softmax, input: [5, 21], dtype: float16",
    "softmax, input: [2, 5003]",
    "softmax, input: [2, 70, 3], axis: 1",
    "softmax, input: [3, 75], axis: 0, log: true",
    "max_pool1d, layout: NCW, input: [2, 3, 9001], kernel: 3, stride: 2, padding: 1",
    "max_pool3d, layout: NDHWC, input: [2, 5, 6, 7, 19], kernel: 3, stride: 2, padding: 1",
    "max_pool3d, layout: NCDHW, input: [1, 2, 4, 5, 37], kernel: 2, dilation: 2, ceil_mode: true, "
    "dtype: int8",
    "avg_pool1d, layout: NWC, input: [1, 700, 3], kernel: 200, stride: 37, padding: 50",
    "avg_pool2d, layout: NHWC, input: [2, 8, 30, 2], kernel: 3, stride: 2, padding: 1, "
    "ceil_mode: true, dtype: float16",
    "avg_pool3d, layout: NCDHW, input: [1, 2, 4, 5, 21], kernel: 3, stride: 1, padding: same, "
    "dilation: [1, 1, 2], count_include_pad: false",
]


def threaded(op):
    """The default kernel of the operator's own templates and, where there is one, the split one."""
    target, backend = describe("x86", 2), backend_for("x86")
    for name, template in templates("x86").items():
        if not template.fallback and not template.declines(op, target):
            default = template.space(op, target, 1e-5).default | {"parallel": True}
            splits = [{"split": False}, {"split": True}] if "split" in default else [{}]
            for config in (default | split for split in splits):
                compiled = backend.compile(template.build(op, target, config), target)
                yield f"{name} {config}", backend.kernel(compiled, target)


def case_of(op, x):
    rng = np.random.default_rng(0)
    inputs = op.test_inputs(rng, True) | {"input": x.astype(op.dtype)}
    return Case(inputs, expect(op, inputs, rng, np.inf))


@pytest.mark.parametrize("text", NORMS + OTHERS)
def test_awkward_shapes_and_types(text):
    op = operator(f"op: {text}")
    assert_correct(op, threaded(op))


@pytest.mark.parametrize("text", NORMS[::8] + OTHERS[::6])
def test_the_widest_vectors_compile_and_the_narrowest_are_right(text):
    op = operator(f"op: {text}")
    assert_correct(op, kernels(op, cpu("x86-64"), fallback=False))
    for template in templates("x86").values():
        if not template.fallback and not template.declines(op, wide := cpu("znver4")):
            program = template.build(op, wide, template.space(op, wide, 1e-5).default)
            assert backend_for("x86").compile(program, wide).code


HARD = [
    "instance_norm, layout: NWC, input: [1, 60001, 3]",
    "group_norm, layout: NCW, input: [1, 4, 30001], groups: 2",
    "layer_norm, input: [9, 771]",
]


@pytest.mark.parametrize("text", HARD)
def test_norms_cancel_nothing_keep_their_bits_and_run_in_place(text):
    op, rng = operator(f"op: {text}"), np.random.default_rng(0)
    noise = rng.standard_normal(op.input)
    background = np.where(rng.random(op.input) < 0.01, noise, 0) - 1024.3
    first_apart = np.full(op.input, 3.3)
    first_apart.flat[:3] = 5e3
    cases = [case_of(op, x) for x in (noise + 1e4, background, first_apart, noise * 0 + 1e6 / 3)]
    built = list(threaded(op))
    for case in cases:
        assert_correct(op, built, [case])
    constants = dict(cases[0].inputs)
    x = constants.pop("input")
    for label, kernel in built:
        wanted = kernel.bind(**constants)(x)
        own = x.copy()
        bound = Kernel(kernel.module, kernel.signature, 3).bind(**constants)
        bound._launch([own, own])  # a call would see the overlap, and write elsewhere first
        np.testing.assert_array_equal(own, wanted, label)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "text",
    [
        "softmax, input: [40, 3]",
        "softmax, input: [40, 29], log: true",
        "softmax, input: [11, 40], axis: 0",
        "reduce, input: [40, 29], axes: 1, method: max",
        "reduce, input: [29, 40], axes: 0, method: sum",
        "instance_norm, layout: NWC, input: [1, 29, 40]",
        "layer_norm, input: [40, 29]",
        "max_pool3d, layout: NCDHW, input: [1, 2, 4, 5, 29], kernel: 3, stride: 2, padding: 1",
        "avg_pool2d, layout: NHWC, input: [1, 9, 9, 4], kernel: 2, stride: 1",
    ],
)
def test_nan_and_infinity_mean_what_the_reference_says(text):
    op, rng = operator(f"op: {text}"), np.random.default_rng(0)
    x = rng.standard_normal(op.input)
    x.flat[rng.choice(x.size, 12)] = [np.nan, np.inf, -np.inf, -np.inf] * 3
    if "norm" not in op.op:
        x[-1, ..., -1] = x[..., -1] = -np.inf if op.op == "softmax" else 0
    case = case_of(op, x)
    for label, kernel in kernels(op):
        for out, wanted in zip(run(kernel, case.inputs), case.expected, strict=True):
            np.testing.assert_allclose(out, wanted.values, 1e-5, 1e-5, err_msg=label)


def test_long_sums_of_equal_terms_stay_accurate():
    op = operator("op: global_avg_pool, layout: NWC, input: [1, 2000003, 2]")
    for label, kernel in kernels(op):
        assert (kernel(np.full(op.input, 0.1, "float32")) == np.float32(0.1)).all(), label


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group_norm, layout: NWC, input: [1, 4, 6], groups: 4", "must divide the 6 channels"),
        ("layer_norm, input: [4, 6], axis: 2", "give one from -2 to 1"),
        ("layer_norm, input: [4, 6], epilogue: x + residul", "residual"),
        ("reduce, input: [4, 6], axes: [1, -1], method: sum", "names an axis twice"),
        ("instance_norm, layout: NHWC, input: [1, 4, 6]", "NHWC needs 4 sizes"),
        ("avg_pool1d, layout: NHWC, input: [1, 4, 4, 6], kernel: 2", "takes NWC or NCW"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValidationError, match=message):
        operator(f"op: {text}")


def test_an_epilogue_brings_its_tensors():
    plain = operator("op: rms_norm, input: [4, 6]")
    op = plain.with_epilogue(parse("x*slope+residual"))
    assert [t.name for t in op.inputs()] == ["input", "weight", "slope", "residual"]
    assert op.with_epilogue(plain.tail).key == plain.key
