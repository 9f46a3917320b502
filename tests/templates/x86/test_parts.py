"""A search compiles a guard once, and what it times is what an export computes."""

from dataclasses import replace

import numpy as np
import pytest
from random_ops import job_for, make_op, spaces_for

from tunecli.core.records import Candidate
from tunecli.measure import trial

TEMPLATE = "x86.winograd"


def layer(**keys):
    shape = {"layout": "NHWC", "input": [1, 20, 22, 16], "out_channels": 24}
    return make_op(op="conv2d", kernel=3, padding=1, bias=True, residual=True, **shape, **keys)


def candidate(op, **knobs):
    config = spaces_for(op)[TEMPLATE].default | {"tile_h": 4, "tile_w": 4, "late": False}
    return Candidate(TEMPLATE, config | {"piece_h": 3, "piece_w": 3} | knobs)


def test_candidates_that_differ_in_their_products_share_all_parts():
    op = layer()
    job = replace(job_for(op), searching=True)
    first, second, other_tiles = (
        trial.program(job, candidate(op, **knobs)).parts.keys()
        for knobs in ({"rows": 2, "block": 1}, {"rows": 3, "block": 4}, {"tile_h": 2})
    )
    assert first and first == second
    assert len(other_tiles - first) == 1  # the judge
    assert not trial.program(job_for(op), candidate(op)).parts


@pytest.mark.parametrize("constant_weights", [True, False])
def test_a_kernel_in_parts_gives_the_bits_of_a_whole_one(constant_weights):
    op = layer(constant_weights=constant_weights)
    arrays = op.test_inputs(np.random.default_rng(0), signed=True)
    arrays["input"][0, 3, 4], arrays["input"][0, 9, 9], arrays["input"][0, 14:] = -9999, np.nan, 0
    found = []
    for job in job_for(op), replace(job_for(op), searching=True):
        kernel = job.backend.kernel(trial.compiled(job, candidate(op)), job.target)
        bound = kernel.bind(**{t.name: arrays[t.name] for t in kernel.signature.constants})
        found.append(bound(*(arrays[t.name] for t in kernel.signature.variables)))
    assert np.isnan(found[0]).any(-1).sum() == 9
    np.testing.assert_array_equal(*found)


def test_a_variable_kernel_packs_its_weights_in_a_part():
    op = layer(variable=["H", "W"])
    job = replace(job_for(op), searching=True)
    assert trial.program(job, candidate(op)).parts
    assert trial.measure(job, candidate(op), 0, None).status == "ok"
