"""Parallel loops are cut into pieces, and no result shows which thread took which."""

import math

import numpy as np
import pytest
from forks import in_child, worker_ids
from hypothesis import given, settings
from hypothesis import strategies as st
from operator_kernels import operator, run
from random_ops import cpu, spaces_for

from tunecli.measure.oracle import make_cases
from tunecli.runtime.kernel import Kernel
from tunecli.targets.backend import backend_for
from tunecli.templates import templates
from tunecli.templates.x86.emit import pieces
from tunecli.templates.x86.emit.pieces import PieceGrid, Side

DENSE = "op: conv2d, layout: NHWC, input: [1, 13, 11, 24], out_channels: 104, kernel: 3, padding: 1"
GRADIENT = DENSE.replace("conv2d", "conv2d_backward_weight")
DEPTHWISE = "op: depthwise_conv2d, layout: NHWC, input: [1, 7, 7, 136], kernel: 3, padding: 1"
CHAIN = """op: conv_chain, layout: NHWC, input: [2, 37, 9, 8], layers: [
    {op: conv2d, out_channels: 24, kernel: 1},
    {op: depthwise_conv2d, kernel: 3, padding: 1},
    {op: conv2d, out_channels: 8, kernel: 1}]"""
RESIZE = "op: resize2d, layout: NCHW, input: [1, 3, 20, 30], size: [47, 61], method: linear"


@pytest.mark.parametrize(
    ("keys", "template", "parallel"),
    [
        (DENSE, "x86.direct", "pixels"),
        (DENSE, "x86.direct", "channels"),
        (DENSE, "x86.winograd", "tiles"),
        (DENSE, "x86.winograd", "channels"),
        (DENSE, "x86.winograd", "stages"),
        (DENSE, "x86.generic", True),
        (GRADIENT, "x86.weight_gradient", "strips"),
        (DEPTHWISE, "x86.depthwise", None),
        (CHAIN, "x86.fused", None),
        (RESIZE, "x86.resize", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_sixteen_threads_give_the_right_result_and_the_bits_of_one(
    keys, template, parallel, monkeypatch
):
    monkeypatch.setattr(pieces, "_LEAST_PIECE_CYCLES", 1)  # small layers are cut as large ones are
    op, target = operator(keys), cpu("x86", 16)
    config = spaces_for(op, target)[template].default
    config = config | {"strip": 64} if "strip" in config else config
    config = config | {"parallel": parallel} if parallel else config
    program = templates("x86")[template].build(op, target, config)
    built, case = backend_for("x86").compile(program, target), make_cases(op)[0]

    def check():
        (alone,) = run(Kernel(built.module, built.signature, 1), case.inputs)
        assert case.error([alone]) <= op.default_tolerance()
        for threads in [16] * 10 + [2, 3, 7, 64, 200]:
            (shared,) = run(Kernel(built.module, built.signature, threads), case.inputs)
            np.testing.assert_array_equal(shared, alone)
        assert len(worker_ids()) == 15

    in_child(check, cpus=16)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 500), st.integers(1, 100), st.integers(1, 128), st.booleans())
def test_a_grid_gives_every_thread_at_most_one_home(pixels, channels, threads, by_channels):
    cuts = PieceGrid(Side(pixels, 4), Side(channels), 1e9, by_channels).cuts(threads)
    assert cuts.pixel_homes * cuts.channel_homes <= threads
    assert cuts.pixel_homes <= pixels and cuts.channel_homes <= channels and min(cuts) >= 1


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 500), st.integers(1, 50), st.integers(1, 64), st.integers(1, 16))
def test_pieces_cover_a_side_once_and_add_no_blocks(items, block, homes, pieces):
    side = Side(items, block)
    starts = [side.start(piece, homes, pieces) for piece in range(homes * pieces + 1)]
    lengths = np.diff(starts)
    assert starts[0] == 0 and starts[-1] == items and lengths.min() >= 0
    assert np.ceil(lengths / block).sum() <= homes * side.blocks(homes)


@pytest.mark.parametrize("by_channels", [False, True])
def test_a_small_image_with_many_channels_keeps_64_cores_busy(by_channels):
    grid = PieceGrid(Side(14, 4), Side(32), 1e8, by_channels)
    assert 14 * 32 / 64 / math.prod(grid.busiest(64)) > 0.85
    assert grid.busiest(2) == ((14, 16) if by_channels else (7, 32))
