"""Defaults keep clear of configs that are far slower than their estimates."""

import pytest
from random_ops import cpu, make_op, spaces_for


@pytest.mark.parametrize("groups", [24, 40])
def test_a_wide_depthwise_vector_is_full(groups):
    shape = {"layout": "NWC", "input": [32, 8000, groups], "out_channels": groups}
    op = make_op(op="conv1d", kernel=31, stride=2, padding=15, groups=groups, **shape)
    assert spaces_for(op, cpu("x86:znver3"))["x86.depthwise"].default["vectors"] == 1


@pytest.mark.parametrize(("out_channels", "most"), [(4, 4), (12, 2)])
def test_channels_are_folded_no_further_than_fills_the_vectors(out_channels, most):
    shape = {"layout": "NHWC", "input": [1, 75, 75, 640], "out_channels": out_channels}
    op = make_op(op="conv2d", kernel=3, stride=2, padding=1, **shape)
    config = spaces_for(op, cpu("x86:znver3"))["x86.direct"].default
    assert 1 < config["fold"] <= most
