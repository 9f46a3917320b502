"""The reference and Winograd's matrices, without any kernel."""

import itertools
import random

import numpy as np
import pytest
from random_ops import make_op, random_op

from tunecli.measure.oracle import Expected
from tunecli.ops.base import widened
from tunecli.ops.conv.layer import Window
from tunecli.ops.conv.reference import convolve
from tunecli.templates import bilinear


def _windows():
    sizes = [False, True], [1, 2, 3, 4, 7], [1, 2, 3], [1, 2, 4], [0, 3]
    for transposed, k, s, d, p in itertools.product(*sizes):
        spare = (k - 1) * d + 1 - 2 * p
        out = 12 * s + spare if transposed else (13 - spare) // s + 1
        if out > 0 and bilinear.supports(window := Window(13, out, k, s, d, p, transposed)):
            yield window


def _by_winograd(axis, x, weight, size):
    def apply(matrix, values):
        rows = bilinear.apply_matrix(matrix, values, lambda v: v, lambda c, v, t: c * v + (t or 0))
        return np.array([row or 0.0 for row in rows])

    def transformed(matrix, values, grid, *place):
        at = axis.origin(grid, *place) + grid.pitch * np.arange(matrix.shape[1])
        return apply(matrix, [values[i] if 0 <= i < len(values) else 0.0 for i in at])

    y = np.full(size, np.nan)
    for tile, fan in itertools.product(range(axis.tiles), range(axis.fans)):
        products = sum(
            transformed(axis.g, weight, axis.taps, 0, term, fan)
            * transformed(axis.b, x, axis.inputs, tile, term)
            for term in range(axis.terms)
        )
        for j, value in enumerate(apply(axis.a, list(products))):
            if 0 <= (at := axis.origin(axis.outputs, tile, 0, fan) + j * axis.outputs.pitch) < size:
                y[at] = value
    return y


@pytest.mark.parametrize("tile", [1, 2, 5])
def test_every_axis_plan_is_the_convolution(tile):
    rng = np.random.default_rng(0)
    for window in _windows():
        x, weight = rng.normal(size=window.size), rng.normal(size=window.kernel)
        expected = convolve([window], x[None, :, None], weight[:, None, None, None]).ravel()
        for piece in bilinear.piece_choices(window):
            axis = bilinear.plan_axis(window, tile, piece)
            np.testing.assert_allclose(
                _by_winograd(axis, x, weight, window.out), expected, atol=1e-9
            )


@pytest.mark.parametrize("seed", range(30))
def test_the_gradients_are_the_adjoints(seed):
    data = random_op(random.Random(seed), "_backward_data", "float64")
    keys = data.spelled_out()
    del keys["constant_weights"]
    forward = make_op(**keys | {"op": f"conv{data.rank}d"})
    weight = make_op(**keys | {"op": f"conv{data.rank}d_backward_weight"})
    rng = np.random.default_rng(seed)
    arrays = forward.test_inputs(rng, True) | {"grad_output": rng.normal(size=data.out_shape)}
    total = np.vdot(forward.reference(arrays)[0], arrays["grad_output"])
    assert np.vdot(data.reference(arrays)[0], arrays["input"]) == pytest.approx(total)
    assert np.vdot(weight.reference(arrays)[0], arrays["weight"]) == pytest.approx(total)


@pytest.mark.parametrize("seed", range(30))
def test_a_sampled_reference_is_part_of_the_whole_with_its_borders(seed):
    op = random_op(random.Random(seed), ["", "_transpose"][seed % 2], "float32")
    rng = np.random.default_rng(seed)
    inputs = op.test_inputs(rng, True)
    (whole,) = op.reference(widened(inputs))
    picks, values = op.sample_reference(inputs, rng, op.flops() / 10)
    np.testing.assert_allclose(values, whole[np.ix_(*picks)], atol=1e-12)
    assert [(pick[0], pick[-1] + 1) for pick in picks] == [(0, n) for n in whole.shape]


def test_the_check_sees_one_bad_element_and_an_unwritten_one_outside_its_sample():
    values = np.ones(1_000_000, np.float32)
    out = values.copy()
    out[-1] += 1e-3
    assert Expected(values).error(out) > 1e-5
    out[5] = np.nan
    assert Expected(values[:2], [np.arange(2)]).error(out) == np.inf
