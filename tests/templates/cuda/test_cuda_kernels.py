"""Every CUDA template against the float64 reference."""

import random
from pathlib import Path

import cuda_checks
import numpy as np
import pytest
from random_ops import random_op

from tunecli.measure.worker import WorkerLost
from tunecli.spec.workloads import load_workloads

WITHOUT_HALVES = ["gemm", "winograd", "mma", "wgmma", "depthwise", "chain", "gradient*"]
EMITTED = [*WITHOUT_HALVES, "*halves"]
EDGE_CASES = load_workloads([Path(__file__).parents[3] / "workloads" / "edge-cases.yaml"])
KINDS = ["", "_transpose", "_backward_data", "_backward_weight", "chain", "matmul"]
CONV = {"op": "conv2d", "layout": "NHWC", "input": [1, 9, 10, 16], "out_channels": 12}
CONV |= {"kernel": 3, "padding": 1, "bias": True, "activation": "relu"}
HALF = CONV | {"dtype": "float16", "input": [1, 9, 10, 64]}
MANY_TILES = CONV | {"input": [3, 9, 10, 12]}
LOOSE = {"tolerance": 1e-3}
STRIDED = {"kernel": [3, 5], "stride": 2}
UP = CONV | {"op": "conv2d_transpose"} | STRIDED


def assert_right(outcomes, defaults=False):
    """A random config may spill or round too much. No config may be wrong."""
    allowed = ["ok"] if defaults else ["ok", "rejected", "inaccurate"]
    assert outcomes
    assert [found for found in outcomes if found[2].status not in allowed] == []


def small_op(rng, kind, dtype, fits=lambda op: True):
    while True:
        op = random_op(rng, kind, dtype)
        if op.flops() < 2e6 and op.moved_bytes() < 2e5 and fits(op):
            return op.spelled_out()


@pytest.mark.parametrize("dtype", ["float32", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_random_workloads_and_configs(device, request, kind, dtype):
    rng = random.Random(request.node.name)
    for seed in range(1 if device.emulated else 2):
        keys = small_op(rng, kind, dtype)
        assert_right(device.call(cuda_checks.outcomes, keys, EMITTED, 1, seed))


@pytest.mark.parametrize("seed", range(12))
def test_winograd_with_any_stride_dilation_and_tile(device, seed):
    def wide(op):
        (layer,) = op.lowered()
        dense = any(w.kernel > w.stride and w.out > 1 and w.dilation == 1 for w in layer.windows)
        return dense and min(layer.in_channels, layer.out_channels) >= 8

    keys = small_op(random.Random(seed), KINDS[seed % 3], "float32", wide)
    names = ["winograd"] if seed % 4 else ["winograd", "winograd_halves"]
    assert_right(device.call(cuda_checks.outcomes, keys, names, 1, seed))


LINE = {"op": "conv1d", "input": [2, 37, 18], "layout": "NWC", "groups": 2}
VOLUME = {"op": "conv3d", "input": [1, 9, 3, 4, 11], "layout": "NCDHW", "residual": True}


@pytest.mark.parametrize(
    ("keys", "knobs"),
    [
        (LINE | {"kernel": 7, "dilation": 3, "out_channels": 16}, {"tile": 3, "piece": 4}),
        ({"input": [3, 9, 10, 24]}, {"tile": 4, "groups": 1, "overlap": True, "split": 2}),
        (CONV | STRIDED, {"piece": 0, "relay": False, "overlap": False}),
        (UP | {"stride": [2, 1]}, {"piece": 3, "overlap": False}),
        (VOLUME | {"padding": [0, 1, 2], "stride": [1, 1, 2], "kernel": [3, 2, 4]}, {"tile": 3}),
    ],
)
def test_winograd_fused_into_the_product(device, keys, knobs):
    if not device.call(cuda_checks.applies, CONV | LOOSE, "cuda.rounded"):  # before sm_90
        knobs = knobs | {"overlap": False}
    assert (
        device.call(cuda_checks.outcome, CONV | keys, "cuda.winograd_fused", knobs).status == "ok"
    )


@pytest.mark.parametrize("workload", EDGE_CASES, ids=lambda workload: workload.name)
def test_edge_cases(device, workload):
    if device.emulated and (workload.op.flops() > 4e7 or workload.op.moved_bytes() > 2e6):
        pytest.skip("too large to emulate")
    keys = workload.op.spelled_out()
    # The tensor cores pad a thin layer so far that they would take minutes to emulate.
    thin = device.emulated and workload.op.flops() > 2e6
    names = WITHOUT_HALVES if thin else EMITTED
    assert_right(device.call(cuda_checks.outcomes, keys, names, 0), defaults=True)


@pytest.mark.parametrize("keys", [CONV, HALF], ids=["float32", "float16"])
def test_an_epilogue_is_any_formula(device, keys):
    keys = keys | {"activation": "none", "epilogue": "max(mish(x), residual) * sin(x) / 3"}
    assert_right(device.call(cuda_checks.outcomes, keys, [], 0), defaults=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
def test_the_generic_template_takes_any_type(device, dtype):
    keys = CONV | {"dtype": dtype, "activation": "relu" if "int" in dtype else "gelu"}
    assert_right(device.call(cuda_checks.outcomes, keys, ["generic"], 1), defaults=True)


@pytest.mark.parametrize(
    ("keys", "template", "knobs"),
    [
        (CONV | {"input": [1, 5, 5, 64]}, "cuda.gemm", {"split": 3, "slices": 2, "slice_depth": 8}),
        (CONV | {"layout": "NCHW", "residual": True}, "cuda.gemm", {"repack": 4}),
        (CONV | {"layout": "NCHW", "residual": True}, "cuda.winograd", {"unpack": True}),
        (HALF | {"dilation": 2, "input": [2, 9, 10, 24]}, "cuda.mma", {"slide": True}),
        (HALF | {"kernel": [2, 5]}, "cuda.wgmma", {"slide": True, "groups": 1, "split": 2}),
        (HALF | {"out_dtype": "float32"}, "cuda.mma", {"split": 3, "stages": 2}),
        (HALF | {"out_channels": 40}, "cuda.wgmma", {"groups": 2, "group_rows": 128, "stages": 3}),
        (HALF | {"out_channels": 64}, "cuda.wgmma", {"relay": True, "columns": 64, "slide": True}),
        (MANY_TILES, "cuda.halves", {"groups": 1, "stages": 2, "slide": True, "split": 2}),
        (MANY_TILES, "cuda.halves", {"relay": False, "overlap": False, "slide": True}),
        (CONV, "cuda.winograd_halves", {"relay": False, "overlap": False, "tile1": 5}),
        (MANY_TILES | LOOSE, "cuda.rounded", {"relay": True, "groups": 1, "group_rows": 64}),
        (CONV | LOOSE | {"layout": "NCHW", "residual": True}, "cuda.rounded", {"relay": False}),
        (CONV | LOOSE, "cuda.winograd_halves", {"halves": 1}),
        (CONV | {"groups": 16, "out_channels": 16}, "cuda.depthwise", {"vector": 4, "run": 3}),
        (HALF | {"groups": 16, "out_channels": 64}, "cuda.depthwise", {"vector": 4, "height": 2}),
        (CONV | {"groups": 16, "out_channels": 32} | STRIDED, "cuda.depthwise", {"vector": 2}),
    ],
)
def test_paths_that_random_configs_seldom_take(device, keys, template, knobs):
    if not device.call(cuda_checks.applies, keys, template):
        pytest.skip("needs sm_90")
    assert device.call(cuda_checks.outcome, keys, template, knobs).status == "ok"


@pytest.mark.parametrize("algorithm", ["halves", "winograd"])
def test_a_chains_layer_ignores_the_other_algorithms_knobs(device, algorithm):
    layers = [{"op": "conv2d", "out_channels": 8, "kernel": kernel} for kernel in (3, 1)]
    keys = {"op": "conv_chain", "layout": "NHWC", "input": [1, 6, 6, 8], "layers": layers}
    assert device.call(cuda_checks.chain_outcome, keys, algorithm).status == "ok"


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("keys", "template", "knobs"),
    [
        (CONV, "cuda.winograd", {"tile0": 4, "tile1": 3, "input_width": 8, "output_width": 8}),
        (UP, "cuda.winograd", {"tile0": 2, "piece0": 2, "tile1": 3, "piece1": 3}),
        (CONV, "cuda.winograd_fused", {"tile": 3}),
        (UP, "cuda.gemm", {}),
        (UP, "cuda.halves", {}),
        (CONV | LOOSE, "cuda.rounded", {}),
        (HALF | {"input": [1, 9, 10, 3]}, "cuda.mma", {}),
        (CONV | STRIDED, "cuda.depthwise", {}),
    ],
)
def test_a_nan_or_inf_spoils_its_windows_only_and_always_alike(
    device, keys, template, knobs, value
):
    if not device.call(cuda_checks.applies, keys, template):
        pytest.skip("needs sm_90")
    first, second, wanted = device.call(cuda_checks.spoilt, keys, template, knobs, value)
    assert 0 < np.isfinite(wanted).mean() < 1
    np.testing.assert_allclose(first, wanted, rtol=2e-3, atol=2e-3, equal_nan=True)
    assert first.tobytes() == second.tobytes()


def test_a_graph_repeats_the_call_without_python(device):
    ms, calls, error = device.call(cuda_checks.timed_as_a_graph, CONV, "cuda.gemm")
    assert ms > 0 == calls
    assert error < 1e-5


STAGED = {"threads_down": 8, "threads_across": 8, "slices": 2, "slice_depth": 8, "stages": 2}


@pytest.mark.parametrize(
    ("keys", "template", "knobs", "pattern", "replacement"),
    [
        (CONV, "cuda.gemm", STAGED, r"(await_copies<\d>\(\);\s*)__syncthreads\(\);", r"\1"),
        (CONV, "cuda.gemm", STAGED, r"await_copies<0>", "await_copies<1>"),
        (CONV, "cuda.gemm", STAGED, r"\(10 - start", "(11 - start"),
        (
            CONV,
            "cuda.winograd",
            {"tile0": 3, "tile1": 3},
            r"(?s)(inputs_\d\([^;]*\{.*?)__syncthreads\(\);",
            r"\1",
        ),
        (CONV, "cuda.depthwise", {}, r"< \(uint\)10\)", "< (uint)9)"),
        (
            CONV,
            "cuda.halves",
            {"relay": True, "stages": 2, "split": 1},
            r"await_products<0>\(\);",
            "",
        ),
        (HALF, "cuda.mma", {"warps_down": 2}, r"__syncthreads\(\);", ""),
        (
            HALF,
            "cuda.wgmma",
            {"stages": 3, "split": 1, "slide": False, "relay": False},
            r"await_products<1>",
            "await_products<2>",
        ),
    ],
    ids=[
        "barrier",
        "wait",
        "halo",
        "transform barrier",
        "short halo",
        "halves wait",
        "mma barrier",
        "wgmma wait",
    ],
)
def test_the_emulator_catches_planted_faults(emulator, keys, template, knobs, pattern, replacement):
    assert emulator.call(cuda_checks.outcome, keys, template, knobs).status == "ok"
    fault = Path(emulator.env["EMULATOR_BUILT"], "fault")
    fault.write_text(f"{pattern}\n{replacement}")
    try:
        status = emulator.call(cuda_checks.outcome, keys, template, knobs).status
    except WorkerLost as lost:  # it read a guard page
        status = lost.status
    finally:
        fault.unlink()
    assert status in ("wrong", "crash")


def test_the_generic_template_takes_a_transposed_layer(device):
    assert_right(device.call(cuda_checks.outcomes, UP, ["generic"], 1))
