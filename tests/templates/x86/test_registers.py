"""Products keep their sums in registers. A spill in that loop halves a kernel's speed."""

import re

import pytest
from random_ops import cpu, job_for, make_op, spaces_for

from tunecli.core.records import Candidate
from tunecli.measure import trial

TEMPLATE = "x86.winograd"
LOOP = re.compile(r"^(\.LBB\w+):(?:(?!^\.LBB).)*?\tj\w+\t\1$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(("channels", "rows", "vectors"), [(16, 6, 2), (32, 3, 4)])
def test_sixteen_registers_hold_twelve_sums(channels, rows, vectors):
    shape = {"layout": "NDHWC", "input": [1, 48, 48, 48, channels], "out_channels": channels}
    op, target = make_op(op="conv3d", kernel=3, padding=1, **shape), cpu("x86:znver3")
    config = spaces_for(op, target)[TEMPLATE].default
    config |= {"rows": rows, "vectors": vectors, "unroll": 2, "run": 2, "late": False}
    assembly = trial.listing(job_for(op, target), Candidate(TEMPLATE, config), "asm")
    loops = (match[0] for match in LOOP.finditer(assembly))
    products = [loop for loop in loops if loop.count("vfmadd231ps") >= 24 and "vsubps" not in loop]
    assert products
    assert not any(re.search(r"%ymm\d+, -?\d*\(%rsp\)", loop) for loop in products)
