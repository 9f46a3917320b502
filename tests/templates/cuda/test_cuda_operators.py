"""The sampling, elementwise and vision operators on CUDA, against the float64 reference."""

from pathlib import Path

import cuda_checks
import numpy as np
import pytest
from operator_kernels import operator
from ops.test_kernels import CASES, HOSTILE, in_layout
from ops.test_tensor_operators import EVERY_FUNCTION

from tunecli.ops.conv.gradient import BackwardWeight
from tunecli.ops.conv.layer import LayeredOp
from tunecli.spec.workloads import load_workloads

EXAMPLES = load_workloads([Path(__file__).parents[3] / "workloads" / "operators.yaml"])
OTHERS = [w for w in EXAMPLES if not isinstance(w.op, LayeredOp | BackwardWeight)]


@pytest.mark.parametrize("workload", OTHERS, ids=lambda workload: workload.name)
def test_example(device, workload):
    samples = 0 if device.emulated else 3
    outcomes = device.call(cuda_checks.outcomes, workload.op.spelled_out(), [], samples)
    assert outcomes[0][2].status == "ok", outcomes[0]
    assert {outcome.status for *_, outcome in outcomes} <= {"ok", "rejected"}


@pytest.mark.parametrize("text", [EVERY_FUNCTION, "mish(" * 20 + "x0 + 3" + ")" * 20], ids=len)
def test_every_function_of_a_formula(device, text):
    keys = {"op": "elementwise", "inputs": [[5, 40, 3], [40, 1]], "expression": text}
    ((*_, outcome),) = device.call(cuda_checks.outcomes, keys, [], 0)
    assert outcome.status == "ok", outcome


@pytest.mark.parametrize(("seed", "text"), list(enumerate(CASES)), ids=CASES)
def test_awkward_shapes_and_types(device, seed, text):
    keys, samples = operator(f"op: {text}").spelled_out(), 1 if device.emulated else 3
    outcomes = device.call(cuda_checks.outcomes, keys, [], samples, seed, not device.emulated)
    assert [found for found in outcomes if found[2].status not in ("ok", "rejected")] == []


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        ("grid", "grid_sample2d, input: [2, 4, 8, 16], method: cubic"),
        ("boxes", "crop_and_resize, input: [2, 3, 9, 11], boxes: 90, size: 3"),
        ("box_indices", "crop_and_resize, input: [2, 3, 9, 11], boxes: 90, size: 3"),
        ("rois", "roi_pool, input: [2, 3, 9, 11], boxes: 90, size: 3"),
        ("rois", "roi_align, input: [2, 3, 9, 11], boxes: 90, size: 3, aligned: true"),
        ("offset", "deformable_conv2d, input: [1, 3, 6, 7], out_channels: 4, kernel: 3"),
        ("input", "max_pool2d, input: [1, 3, 8, 40], kernel: 3, stride: 2, padding: 1"),
        ("input", "pad, input: [1, 3, 8, 40], padding: [0, 0, 1, 2]"),
        ("input", "quantize, input: [1, 3, 8, 9]"),
    ],
)
def test_no_value_leads_outside_a_tensor_or_from_the_reference(device, tensor, text):
    text = text if text.startswith("pad") else in_layout(text, last=False)
    keys = operator(f"op: {text}").spelled_out()
    found, wanted = device.call(cuda_checks.with_strays, keys, tensor, HOSTILE)
    for outputs in found:
        for out, values in zip(outputs, wanted, strict=True):
            np.testing.assert_allclose(out, values, 1e-5, 1e-5)
