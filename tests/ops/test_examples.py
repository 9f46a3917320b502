"""Every operator has an example, and every template computes it."""

from pathlib import Path

import pytest
from operator_kernels import assert_correct, cpu, kernels, operator

from tunecli.core.machine import Gpu, Machine
from tunecli.ops import operators
from tunecli.spec.workloads import load_workloads
from tunecli.targets.backend import backend_for
from tunecli.templates import templates

EXAMPLES = load_workloads([Path(__file__).parents[2] / "workloads" / "operators.yaml"])
every_example = pytest.mark.parametrize("workload", EXAMPLES, ids=lambda workload: workload.name)


def test_every_operator_has_an_example():
    built_in = {name for name, cls in operators().items() if cls.__module__.startswith("tunecli.")}
    assert {workload.op.op for workload in EXAMPLES} == built_in


@every_example
def test_every_x86_template_matches_the_reference(workload):
    assert_correct(workload.op, kernels(workload.op))


@every_example
def test_both_targets_have_a_space_to_search(workload):
    gpu = Gpu(Machine("cuda", "sm_90", "", 0, ""), False, 132, 48 << 10, 50 << 20)
    for target in cpu(), gpu:
        generic = templates(target.kind)[f"{target.kind}.generic"]
        space = generic.space(workload.op, target, workload.tolerance)
        assert space.size >= 8 and space.estimate_ms(space.default) > 0


@every_example
def test_a_validated_operator_reads_back_as_itself(workload):
    assert type(workload.op).model_validate(workload.op.spelled_out()).key == workload.key


@pytest.mark.parametrize("rows", [1, 7])
def test_a_transposed_definition_survives_tiles_of_odd_height(rows):
    op = operator(
        "op: conv2d_transpose, layout: NHWC, input: [1, 14, 14, 8], out_channels: 16, "
        "kernel: 4, stride: 2, padding: 1"
    )
    template, backend = templates("x86")["x86.generic"], backend_for("x86")
    config = template.space(op, cpu(), 1e-5).default | {"width": 16, "rows": rows}
    compiled = backend.compile(template.build(op, cpu(), config), cpu())
    assert_correct(op, [(config, backend.kernel(compiled, cpu()))])
