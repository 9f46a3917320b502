"""The check on ordinary data passes right kernels, however little an activation leaves."""

import numpy as np
import pytest
from operator_kernels import best_kernel, operator, run

from tunecli.core.records import HEADROOM
from tunecli.measure.oracle import expect, make_cases
from tunecli.measure.uneven import uneven_case

CONV = "op: conv1d, layout: NWC, input: [1, 100, 64], out_channels: 1, kernel: 3, bias: true"


@pytest.mark.parametrize(
    "keys",
    [
        f"{CONV}, activation: relu",
        f"{CONV}, epilogue: relu(x - 3) / 1000",
        "op: matmul, m: 2, n: 1, k: 300, bias: true, activation: gelu",
        "op: elementwise, inputs: [[99], [99]], expression: relu(x0 * x1 - 2.5)",
    ],
)
def test_a_right_kernel_passes_whatever_is_drawn_and_a_wrong_one_fails(keys):
    op = operator(keys)
    kernel, tolerance = best_kernel(op), op.default_tolerance()
    for seed in range(30):
        for case in (cases := make_cases(op, seed)):
            (out,) = run(kernel, case.inputs)
            assert case.error([out]) < HEADROOM * tolerance / 2
            if np.abs(out).max() > 1e-6:
                assert case.error([out * 0]) > 10 * tolerance
        if uneven := uneven_case(op, cases[0].inputs, tolerance):
            assert uneven.fault(run(kernel, uneven.inputs)[0]) is None


@pytest.mark.parametrize("flops", [1e9, 1e4], ids=["whole", "sampled"])
def test_the_tip_of_one_sum_is_judged_by_its_terms(flops):
    op, rng = operator(f"{CONV}, activation: relu"), np.random.default_rng(0)
    inputs = op.test_inputs(rng, signed=True)
    inputs["input"][0, 0] = 2 * np.sign(inputs["weight"][0, :, 0])  # the first sum is the largest
    (sums,) = op.with_epilogue("x").reference(inputs)
    inputs["bias"] -= np.float32(sums.max() - 1e-4)
    (expected,) = expect(op, inputs, rng, flops)
    (right,) = op.reference(inputs)
    assert np.flatnonzero(right).tolist() == [0]
    assert expected.error(right + 1e-6 * (right > 0)) < 1e-6
    assert expected.error(right * 2) > 1e-5
    assert expected.error(right + 1e-5) > 1e-5


def test_a_jump_does_not_widen_the_tolerance():
    op = operator("op: elementwise, inputs: [[8]], expression: relu(floor(x0))")
    x = np.arange(8, dtype="float32")
    (expected,) = expect(op, {"x0": x}, np.random.default_rng(0), 1e9)
    assert expected.error(x + 1e-3) > 1e-4
