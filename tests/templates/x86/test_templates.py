"""Every x86 template against the reference, over random workloads and configs."""

import ctypes
import mmap
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import tvm_ffi
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from operator_kernels import operator
from random_ops import checked, cpu, job_for, make_op, random_op, spaces_for
from tvm import te

from tunecli.core.files import shipped
from tunecli.core.records import Candidate
from tunecli.core.tensors import numpy_dtype
from tunecli.measure import trial
from tunecli.measure.oracle import make_cases, poison
from tunecli.ops.base import widened
from tunecli.runtime.kernel import Kernel
from tunecli.runtime.threads import run
from tunecli.spec.workloads import load_workloads
from tunecli.templates import templates

KINDS = ["", "_transpose", "_backward_data", "_backward_weight", "chain", "matmul"]
SOAK = int(os.environ.get("TUNECLI_SOAK", "40"))


def random_cpu(rng):
    target = cpu(rng.choice(["x86", "x86", "x86:haswell", "x86:nehalem"]), rng.choice([1, 2, 3]))
    return target if target.runnable else cpu()


def assert_right(op, template, config, target=None):
    outcome = checked(op, template, config, target)
    assert outcome.status == "ok", (outcome.message, op, template, config)


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, deadline=None, max_examples=8, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32))
def test_random_workloads_and_configs(kind, seed):
    rng = random.Random(f"{kind}{seed}")
    op, target = random_op(rng, kind), random_cpu(rng)
    for template, space in spaces_for(op, target).items():
        assert_right(op, template, space.sample(rng), target)


@pytest.mark.parametrize("target", ["x86", "x86:haswell"])
@pytest.mark.parametrize(
    "types",
    [
        {"dtype": "uint8", "weight_dtype": "int8"},
        {"dtype": "int8"},
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "out_dtype": "float32"},
        {"dtype": "float16"},
        {"dtype": "float64"},
    ],
    ids=lambda types: "-".join(types.values()),
)
def test_precisions(types, target):
    shape = {"layout": "NHWC", "input": [1, 7, 9, 19], "out_channels": 35, "kernel": 3}
    op = make_op(op="conv2d", padding=1, bias=True, activation="relu", **shape, **types)
    if not cpu(target).runnable:
        pytest.skip("this CPU lacks AVX2")
    for template, space in spaces_for(op, cpu(target)).items():
        assert_right(op, template, space.default, cpu(target))


@pytest.mark.parametrize(
    ("types", "instruction"),
    [
        ({"dtype": "uint8", "weight_dtype": "int8"}, "vpdpbusd"),
        ({"dtype": "bfloat16"}, "vdpbf16ps"),
        ({"dtype": "float64"}, "vfmadd231pd"),
        ({"dtype": "float16"}, "vcvtph2ps"),
    ],
)
def test_the_cpus_own_instructions_are_used(types, instruction):
    op = make_op(op="conv1d", layout="NWC", input=[1, 32, 32], out_channels=32, kernel=1, **types)
    target = cpu("x86:znver4")
    candidate = Candidate("x86.direct", spaces_for(op, target)["x86.direct"].default)
    assert instruction in trial.listing(job_for(op, target), candidate, "asm")


def _quick_edge_cases():
    workloads = load_workloads([shipped("workloads") / "edge-cases.yaml"])
    return [pytest.param(w.op, id=w.name) for w in workloads if w.op.flops() < 2e7]


@pytest.mark.parametrize("op", _quick_edge_cases())
def test_edge_cases(op):
    for template, space in spaces_for(op).items():
        assert_right(op, template, space.default)


def test_a_fused_block_with_a_residual():
    layers = [
        {"op": "conv2d", "out_channels": 48, "kernel": 1, "bias": True, "activation": "relu6"},
        {"op": "depthwise_conv2d", "kernel": 3, "padding": 1, "bias": True, "activation": "silu"},
        {"op": "conv2d", "out_channels": 24, "kernel": 1, "bias": True},
    ]
    op = make_op(op="conv_chain", layout="NHWC", input=[2, 9, 11, 24], layers=layers, residual=True)
    space, rng = spaces_for(op)["x86.fused"], random.Random(0)
    for config in space.default, space.sample(rng), space.sample(rng):
        assert_right(op, "x86.fused", config)


def test_a_fused_chain_whose_padding_exceeds_its_kernel_on_one_thread():
    layers = [
        {"op": "conv2d", "out_channels": 16, "kernel": 1},
        {"op": "depthwise_conv2d", "kernel": 3, "padding": 4},
    ]
    op = make_op(op="conv_chain", layout="NHWC", input=[2, 8, 8, 16], layers=layers)
    assert_right(op, "x86.fused", spaces_for(op)["x86.fused"].default, cpu(threads=1))


def test_the_default_cuts_up_a_very_long_sum():
    op = make_op(op="matmul", m=4, n=16, k=400_000)
    assert_right(op, "x86.direct", spaces_for(op)["x86.direct"].default)


def bound_kernel(op, template, config, inputs, kind=Kernel, target=None, threads=2):
    job = job_for(op, target)
    built = trial.compiled(job, Candidate(template, config))
    return kind(built.module, built.signature, threads).bind(**inputs)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("groups", [1, 24])
@pytest.mark.parametrize(("name", "stride"), [("conv2d", 1), ("conv2d_transpose", 2)])
def test_a_nan_or_inf_spoils_only_its_windows(name, stride, groups, value):
    shape = {"layout": "NHWC", "input": [1, 17, 18, 24], "out_channels": 24, "kernel": 3}
    op = make_op(op=name, stride=stride, groups=groups, padding=1, activation="relu", **shape)
    inputs = op.test_inputs(np.random.default_rng(0), True)
    inputs["input"][0, 5, 6, 7] = inputs["input"][0, 16, 0, 23] = value
    with np.errstate(invalid="ignore"):
        (expected,) = op.reference(widened(inputs))
    for template, space in spaces_for(op).items():
        got = bound_kernel(op, template, space.default, inputs)()
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected), template)
        np.testing.assert_array_equal(np.isinf(got), np.isinf(expected), template)
        if not np.isfinite(value):
            np.testing.assert_allclose(got, expected, atol=1e-3, err_msg=template)


def test_the_same_input_gives_the_same_bits_on_any_number_of_threads():
    op = make_op(op="conv3d", layout="NDHWC", input=[1, 5, 9, 9, 32], out_channels=40, kernel=3)
    inputs = op.test_inputs(np.random.default_rng(0), True)
    for template, space in spaces_for(op).items():
        built = trial.compiled(job_for(op), Candidate(template, space.default))
        kernels = [Kernel(built.module, built.signature, threads) for threads in (1, 2, 2, 7)]
        assert len({kernel.bind(**inputs)().tobytes() for kernel in kernels}) == 1


def fenced(size, at_end):
    """Bytes that begin or end at a page that faults."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, -(-size // page) * page + 2 * page), np.uint8)
    for offset in 0, len(pages) - page:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), page, 0) == 0
    return pages[len(pages) - page - size if at_end else page :][:size]


def fenced_copy(array, at_end):
    copy = fenced(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class FencedKernel(Kernel):
    """With packed and scratch memory of just the stated sizes, full of NaN."""

    def allocate(self, size):
        memory = fenced(max(size, 64), True)
        memory.fill(0xFF)
        return tvm_ffi.from_dlpack(memory)

    def launch(self, function, arguments):
        scratch = self.allocate(self.signature.scratch_bytes(self.threads))
        managed = [scratch, self.threads] if self.signature.managed else []
        run(function, [*arguments, *managed], self.threads)


@pytest.mark.parametrize("seed", range(SOAK))
def test_soak_between_guard_pages(seed):
    rng = random.Random(f"soak{seed}")
    op, target = random_op(rng), random_cpu(rng)
    spaces = spaces_for(op, target)
    template = rng.choices(list(spaces), [0.1 if "generic" in name else 1 for name in spaces])[0]
    assert_right_between_guard_pages(op, template, spaces[template].sample(rng), target)


@pytest.mark.parametrize("seed", range(SOAK // 8))
def test_soak_of_paired_products(seed):
    """Few random layers are wide enough for them, and only AMD's cores are offered them."""
    rng = random.Random(f"paired{seed}")
    target = cpu(rng.choice(["x86:znver3", "x86:znver4"]), rng.choice([1, 2, 3]))
    if not target.runnable:
        pytest.skip("this CPU lacks the instructions")
    while templates("x86")["x86.paired"].declines(op := random_op(rng), target):
        pass
    config = spaces_for(op, target)["x86.paired"].sample(rng)
    assert_right_between_guard_pages(op, "x86.paired", config, target)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("filter", "conv1d, layout: NWC, input: [2, 300, 19], groups: 19, out_channels: 19"),
        ("filter", "conv1d, layout: NCW, input: [1, 1, 999], out_channels: 2, stride: 3"),
        (
            "filter",
            "conv2d, layout: NCHW, input: [1, 2, 37, 53], out_channels: 1, dilation: [1, 2]",
        ),
        (
            "filter",
            "conv2d_transpose, layout: NCHW, input: [1, 9, 3, 5], groups: 9, out_channels: 9",
        ),
        ("overlap", "conv1d_transpose, layout: NCW, input: [2, 6, 9], out_channels: 2, stride: 10"),
        (
            "overlap",
            "conv1d_transpose, layout: NWC, input: [1, 900, 5], out_channels: 3, stride: 7",
        ),
        (
            "overlap",
            "conv2d_transpose, layout: NCHW, input: [1, 8, 3, 3], out_channels: 2, stride: 90",
        ),
    ],
)
def test_long_kernels_and_strides(template, text):
    op = operator(f"op: {text}, kernel: 37, padding: 17, bias: true, activation: relu")
    space = spaces_for(op)[template := f"x86.{template}"]
    assert_right(op, template, space.default)
    assert_right_between_guard_pages(op, template, space.sample(random.Random(0)), cpu())


def test_an_output_beyond_the_caches_is_streamed():
    small_cache = replace(cpu(), l3_bytes=1 << 12)
    op = make_op(op="conv2d", layout="NHWC", input=[1, 9, 30, 1], out_channels=20, kernel=3)
    config = spaces_for(op, small_cache)["x86.direct"].default | {"stream": True}
    assert "movnt" in trial.listing(
        job_for(op, small_cache), Candidate("x86.direct", config), "asm"
    )
    assert_right_between_guard_pages(op, "x86.direct", config, small_cache)


def assert_right_between_guard_pages(op, template, config, target):
    (tensor,) = op.outputs()
    for at_end, case in enumerate(make_cases(op)):
        inputs = {name: fenced_copy(array, at_end) for name, array in case.inputs.items()}
        out = np.full(tensor.shape, poison(tensor.dtype), numpy_dtype(tensor.dtype))
        out = fenced_copy(out, at_end)
        bound_kernel(op, template, config, inputs, FencedKernel, target, 1 + 2 * at_end)(out=out)
        assert case.error([out]) <= op.default_tolerance(), (op, template, config)


def test_the_default_is_accurate_where_padding_is_much_of_the_image():
    keys = {"layout": "NDHWC", "input": [1, 9, 9, 9, 96], "out_channels": 96, "padding": 1}
    op = make_op(op="conv3d", kernel=3, **keys)
    assert_right(op, "x86.winograd", spaces_for(op)["x86.winograd"].default)


def test_the_generic_kernel_visits_only_the_taps_that_reach_a_transposed_output():
    keys = {"layout": "NCW", "input": [1, 3, 5], "out_channels": 2, "padding": 7}
    op = make_op(op="conv1d_transpose", kernel=1001, stride=250, **keys)
    config = spaces_for(op, cpu())["x86.generic"].default
    assert_right(op, "x86.generic", config)
    sums = op.define({t.name: te.placeholder(t.shape, t.dtype, t.name) for t in op.inputs()})[
        0
    ].op.input_tensors[0]
    assert [int(axis.dom.extent) for axis in sums.op.reduce_axis] == [5, 3]
