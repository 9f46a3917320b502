"""The check on uneven data passes what keeps to its window, and nothing else."""

import random

import numpy as np
import pytest
from random_ops import checked, make_op, random_op, spaces_for

from tunecli.core.tensors import numpy_dtype
from tunecli.measure import trial
from tunecli.measure.uneven import uneven_case
from tunecli.ops.base import widened
from tunecli.templates.x86.winograd.tiles import Winograd

IMAGE = {"layout": "NHWC", "input": [1, 20, 40, 16], "out_channels": 16, "kernel": 3, "padding": 1}


def case_and_answer(op):
    ordinary = op.test_inputs(np.random.default_rng(0), True)
    case = uneven_case(op, ordinary, op.default_tolerance())
    (answer,) = op.reference(widened(case.inputs))
    return case, np.ascontiguousarray(answer, numpy_dtype(op.outputs()[0].dtype))


@pytest.mark.parametrize("kind", ["", "_transpose", "_backward_data", "chain", "matmul"])
def test_the_operators_own_reference_passes(kind):
    rng = random.Random(kind)
    for dtype in ["float32", "float16", "bfloat16", "float64"] * 3:
        case, answer = case_and_answer(op := random_op(rng, kind, dtype))
        assert case.fault(answer) is None, op


@pytest.mark.parametrize("name", ["conv2d", "conv2d_transpose", "deformable_conv2d"])
def test_each_kind_of_fault_is_named(name):
    case, answer = case_and_answer(make_op(op=name, **IMAGE))
    assert case.fault(answer) is None
    assert "is lost" in case.fault(np.nan_to_num(answer))
    assert "spreads" in case.fault(answer + 0 * np.roll(answer, 1, 2))
    assert "exactly the bias" in case.fault(answer + np.float32(1e-20))
    assert "spoiled" in case.fault(answer + np.float32(1e-5) * (answer != 0))


@pytest.mark.parametrize(
    "keys",
    [
        {"op": "conv2d", **IMAGE, "bias": True, "activation": "relu"},
        {"op": "conv1d", "layout": "NCW", "input": [2, 32, 900], "out_channels": 32, "kernel": 7},
    ],
)
def test_winograd_without_its_guard_is_refused(keys, monkeypatch):
    op = make_op(**keys)
    monkeypatch.setattr(Winograd, "guard", None)
    monkeypatch.setattr(trial, "_kernels", type(trial._kernels)())
    outcome = checked(op, "x86.winograd", spaces_for(op)["x86.winograd"].default)
    assert outcome.status == "wrong"
    assert "uneven data" in outcome.message
