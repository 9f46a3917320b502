import random
from dataclasses import replace

import peer_checks
import psutil
import pytest
from ops.test_tensor_operators import EVERY_FUNCTION
from random_ops import cpu, job_for, make_op, random_op

from tunecli.bench import contenders
from tunecli.bench.arena import Arena
from tunecli.core.errors import InputError
from tunecli.core.files import shipped
from tunecli.measure.worker import Worker
from tunecli.peers import TF32, choose_peers
from tunecli.spec.workloads import load_workloads

pytestmark = pytest.mark.skipif(not peer_checks.installed(), reason="needs the peers extra")

PEERS = peer_checks.GENERAL
CONV = {"op": "conv2d", "layout": "NHWC", "input": [1, 9, 8, 16], "out_channels": 16, "kernel": 3}
# The files in ops/ whose operators some peer has. Any other must be reported as unsupported.
OFFERED = (
    "chain forward gradient crop deformable elementwise grid_sample matmul movement pooling "
    "norms expression rearranging reduction resize roi"
).split()
ONNX_ONLY = {"crop_and_resize", "roi_pool", "roi_align", "deformable_conv2d"}
TORCH_ONLY = ("backward_weight", "_backward", "dilate", "strided_set", "sinc")


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    target, case_file = cpu(threads=1), tmp_path_factory.mktemp("peers") / "case"
    with Arena() as arena:
        runners = {
            name: arena.add(
                Worker(
                    peer.blocked, peer.environment(target), [(contenders.start_peer, peer, target)]
                )
            )
            for name, peer in PEERS.items()
        }

        def ask(name, op, function=peer_checks.right_ways):
            return arena.alone(runners[name], function, PEERS[name], job_for(op, target), case_file)

        ask.arena, ask.runners = arena, runners
        yield ask


@pytest.mark.parametrize(
    "workload", load_workloads([shipped("workloads") / "operators.yaml"]), ids=lambda w: w.name
)
def test_every_operator_has_the_peers_that_offer_it(ask, workload):
    op = workload.op
    offered = type(op).__module__.rpartition(".")[2] in OFFERED
    expected = {
        "torch": offered and op.op not in ONNX_ONLY,
        "onnxruntime": offered and not op.op.endswith(TORCH_ONLY),
    }
    for name, has in expected.items():
        found = ask(name, op)
        assert isinstance(found, list) if has else found == "unsupported", (name, found)
    assert ask("openvino", op) != "wrong"


@pytest.mark.parametrize("seed", range(25))
def test_peers_agree_with_the_reference_on_random_convolutions(ask, seed):
    op = random_op(random.Random(seed), dtype="float32")
    for name in ["torch"] if op.op.endswith("weight") else PEERS:
        assert isinstance(ask(name, op), list), (name, op)


@pytest.mark.parametrize(
    "keys",
    [
        {"bias": True, "residual": True, "activation": "relu", "padding": [[0, 1], [2, 1]]},
        {"op": "conv2d_transpose", "stride": 2, "groups": 2, "activation": "gelu"},
        {"op": "conv1d", "layout": "NCW", "input": [1, 16, 30]},
        {"op": "conv2d_backward_data", "stride": 2},
    ],
)
def test_torch_tries_its_packed_path(ask, keys):
    assert any(way.startswith("packed") for way in ask("torch", make_op(**CONV | keys)))


@pytest.mark.parametrize(
    "keys",
    [
        {"epilogue": "(hardswish(x) + residual) / 3"},
        {"epilogue": "1 - clip(x + residual, -1, 2)"},
        {"epilogue": "elu(x, 2) * gelu_tanh(x)", "op": "conv2d_transpose"},
    ],
)
def test_peers_run_an_epilogue(ask, keys):
    op = make_op(**CONV | keys)
    assert {"eager", "packed"} <= set(ask("torch", op))
    assert ask("onnxruntime", op) == ask("openvino", op) == ["graph"]


def test_peers_have_every_function_of_a_formula(ask):
    op = make_op(op="elementwise", inputs=[[5, 40, 3], [40, 1]], expression=EVERY_FUNCTION)
    assert all(isinstance(ask(name, op), list) for name in PEERS)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_types(ask, dtype):
    op = make_op(**CONV, dtype=dtype)
    assert isinstance(ask("torch", op), list)
    assert (ask("openvino", op) == "unsupported") == (dtype == "float64")


def test_integers(ask):
    assert ask("onnxruntime", make_op(**CONV, dtype="uint8", weight_dtype="int8")) == ["graph"]


@pytest.mark.parametrize("name", PEERS)
def test_a_wrong_peer_is_caught(ask, name):
    assert ask(name, make_op(**CONV), peer_checks.with_a_planted_fault) == "wrong"


def test_nothing_phones_home_and_idle_peers_are_stopped(ask):
    ask("torch", make_op(**CONV))
    assert isinstance(ask("openvino", make_op(**CONV)), list)
    assert ask.arena.alone(ask.runners["openvino"], peer_checks.telemetry_modules) == []
    processes = {name: psutil.Process(r.process.pid) for name, r in ask.runners.items()}
    assert processes["onnxruntime"].environ()["ORT_DISABLE_TELEMETRY"] == "1"
    assert processes["torch"].status() == psutil.STATUS_STOPPED


def test_an_older_target_limits_the_peers_that_can_be():
    older = replace(cpu(), features=frozenset({"avx"}))
    assert PEERS["torch"].environment(older)["ONEDNN_MAX_CPU_ISA"] == "AVX"
    assert "ONEDNN_MAX_CPU_ISA" not in PEERS["torch"].environment(cpu())
    assert [name for name, peer in PEERS.items() if peer.caveat(older)] == ["onnxruntime"]


def test_choosing_peers(monkeypatch):
    assert [p.name for p in choose_peers(["Torch, openvino", "torch"], "x86")] == [
        "torch",
        "openvino",
    ]
    assert choose_peers(["torch"], "cuda") == [PEERS["torch"], TF32]
    with pytest.raises(InputError, match="did you mean 'openvino'"):
        choose_peers(["openvin"], "x86")
    with pytest.raises(InputError, match="only on the CPU"):
        choose_peers(["openvino"], "cuda")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"tunecli\[peers\]"):
        choose_peers(["torch"], "x86")
