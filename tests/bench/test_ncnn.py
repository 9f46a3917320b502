"""ncnn computes what the reference does, in every way in which it is timed."""

import contextlib
import json
import random
from importlib.util import find_spec

import peer_checks
import pytest
from command_line import run
from random_ops import cpu, job_for, make_op, random_op

from tunecli.bench import contenders
from tunecli.measure.worker import Worker
from tunecli.ops.conv.chain import Chain
from tunecli.ops.conv.forward import AnyConv
from tunecli.peers import PEERS

pytestmark = pytest.mark.skipif(not find_spec("ncnn"), reason="needs the peers extra")

NCNN = PEERS["ncnn"]
CONV = {"op": "conv2d", "layout": "NHWC", "input": [2, 9, 8, 32], "out_channels": 32, "kernel": 3}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    target, case_file = cpu(threads=1), tmp_path_factory.mktemp("ncnn") / "case"
    set_up = [(contenders.start_peer, NCNN, target)]
    with contextlib.closing(Worker(NCNN.blocked, NCNN.environment(target), set_up)) as worker:
        yield lambda op, function=peer_checks.right_ways: worker.call(
            function, NCNN, job_for(op, target), case_file
        )


def test_random_convolutions(ask):
    for seed in range(30):
        op = random_op(random.Random(seed), dtype="float32")
        if isinstance(op, AnyConv | Chain):
            offered = len(op.layout) < 5 and op.lowered()[0].constant_weights
            found = ask(op)
            assert isinstance(found, list) if offered else found == "unsupported", (op, found)


@pytest.mark.parametrize("residual", [False, True])
def test_every_algorithm_with_every_activation(ask, residual):
    for activation in "relu", "relu6", "leaky_relu", "sigmoid", "silu", "gelu":
        ways = ask(make_op(**CONV, bias=True, activation=activation, residual=residual))
        assert {"winograd23", "winograd43", "winograd63", "sgemm", "direct"} < set(ways)


def test_a_residual_block(ask):
    layers = [
        {"op": "conv2d", "out_channels": 32, "kernel": 1, "activation": "relu6"},
        {"op": "depthwise_conv2d", "kernel": 3, "padding": 1, "bias": True},
        {"op": "conv2d", "out_channels": 16, "kernel": 1},
    ]
    keys = {"layout": "NHWC", "input": [1, 8, 8, 16], "layers": layers, "residual": True}
    assert isinstance(ask(make_op(op="conv_chain", **keys)), list)


def test_what_it_lacks_or_gets_wrong_is_left_out(ask):
    assert ask(make_op(**CONV, dtype="float16")) == "unsupported"
    assert ask(make_op(op="matmul", m=4, n=4, k=4)) == "unsupported"
    assert ask(make_op(**CONV), peer_checks.with_a_planted_fault) == "wrong"


def test_bench_times_it_with_cold_caches(tmp_path):
    flags = "--against", "ncnn", "--cache", "cold", "--processes", 1, "--json", "r.json"
    assert "blocked layout" in run(tmp_path, "bench", "small.yaml", *flags).stdout
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert result["ratio"] == result["peers"]["ncnn"]["median_ms"] / result["median_ms"]
