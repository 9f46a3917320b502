"""`tunecli import` of benchdnn files and AutoTVM logs."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.cli import main
from tunecli.spec.importers import autotvm, benchdnn
from tunecli.spec.importers.reading import Reading
from tunecli.spec.workloads import load_workloads

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *options):
        Path("source").write_bytes(text.encode() if isinstance(text, str) else text)
        arguments = ["import", "source", "--out", "w.yaml", *options]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return load_workloads(["w.yaml"]) if result.exit_code == 0 else None, result.stderr

    return run


@pytest.mark.parametrize(
    ("descriptor", "shape", "out_shape", "padding"),
    [
        ("ic8ih10oc8kh3", (2, 10, 10, 8), (2, 8, 8, 8), (0, 0)),
        ("ic8ih8oc8oh4kh3sh2", (2, 8, 8, 8), (2, 4, 4, 8), (0, 1)),
        ("ic8ih56oc8oh28kh1sh2", (2, 56, 56, 8), (2, 28, 28, 8), (0, 0)),
        ("mb1ic4id9oc4kd3dd1", (1, 9, 9, 9, 4), (1, 5, 5, 5, 4), (0, 0)),
        ("kw3_pw1_oc6ic4_iw9g2", (2, 9, 4), (2, 9, 6), (1, 1)),
        ("ic1oc1iw10ow4kw3pw0", (2, 6, 1), (2, 4, 1), (0, 0)),
        ("ic1oc1id4kd1ih6kh3", (2, 4, 6, 6, 1), (2, 4, 4, 4, 1), (0, 0)),
        ("--deconv ic4oc2iw5ow10kw3sw2pw1", (2, 5, 4), (2, 10, 2), (1, 0)),
        ("--mb=7 ic4oc2iw5kw1", (7, 5, 4), (7, 5, 2), (0, 0)),
        ("--mb=7 --reset ic4oc2iw5kw1 # a comment", (2, 5, 4), (2, 5, 2), (0, 0)),
    ],
)
def test_benchdnn_descriptors(run, descriptor, shape, out_shape, padding):
    (workload,), printed = run(descriptor)
    op = workload.op
    assert (op.input, op.out_shape, op.padding[0], printed) == (shape, out_shape, padding, "")


def test_benchdnn_names_counts_options_and_omissions(run):
    workloads, printed = run(
        '\ufeffic4oc4iw5kw1n"a #1*4"\r\nic4oc4iw5kw1nb*2\r\nic4oc8iw5kw1n"a #1"\r\n'
        "ic4oc4iw5\r\n--alg=wino --dir=FWD_B,BWD_D --dt=bf16 ic4oc4iw5kw1\r\ng3ic4oc4iw5kw1",
        *("--layout", "NCHW"),
    )
    first, second, forward, backward = workloads
    assert (first.name, first.count, first.op.input) == ("a #1", 6, (2, 4, 5))
    assert second.name == f"a #1.{second.key[:6]}"
    assert (forward.op.bias, forward.op.dtype) == (True, "bfloat16")
    assert backward.op.op == "conv1d_backward_data"
    for omission in "kw and sw must be at least 1 (line 4)", "--alg=wino", "does not divide":
        assert omission in printed and omission in Path("w.yaml").read_text()


@seeded
@given(
    *(st.integers(low, high) for low, high in [(1, 30), (1, 9), (1, 5), (1, 4), (0, 2), (-1, 3)])
)
def test_a_benchdnn_layer_has_the_output_that_its_descriptor_states(i, o, k, s, d, p):
    reading = Reading(None)
    benchdnn.read([f"ic1oc1iw{i}ow{o}kw{k}sw{s}dw{d}" + f"pw{p}" * (p >= 0)], reading)
    if p < (o - 1) * s + (k - 1) * (d + 1) + 1:  # else the output sees only padding
        assert [w.op.out_shape for w in reading.workloads] == [(2, o, 1)]


_PIECES = (
    'g mb ic oc id ih iw oh ow kd kh kw sh ph dh n _ " * # --dir= --dt= --mb= 0 1 3 99'.split()
)


@seeded
@given(st.lists(st.sampled_from([*_PIECES, " ", "9" * 5000]), max_size=8))
def test_any_benchdnn_line_is_imported_or_listed(pieces):
    reading = Reading(None)
    benchdnn.read(["ic2oc2ih4kh1" + "".join(pieces)], reading)
    assert reading.workloads or reading.omissions


def tensor(*shape, dtype="float32"):
    return ["TENSOR", list(shape), dtype]


def record(task, args, costs=(0.002,), error=0):
    line = {"input": ["llvm -mcpu=x", task, args, {}], "result": [costs, error, 1.0, 1.0]}
    return json.dumps(line | {"version": 0.2})


CONV = [
    tensor(1, 4, 9, 8),
    tensor(6, 4, 3, 3),
    [1, 1],
    [0, 1, 2, 3],
    [1, 1],
    "NCHW",
    "NCHW",
    "float32",
]
INT8 = [tensor(1, 4, 5, 5, dtype="int8"), tensor(4, 3, 3, 3, dtype="int8")]


@pytest.mark.parametrize(
    ("task", "args", "out_shape", "keys"),
    [
        ("conv2d_NCHWc.x86", CONV, (1, 6, 9, 10), {"padding": ((0, 2), (1, 3))}),
        (
            "depthwise_conv2d_nchw.cuda",
            [tensor(1, 4, 8, 8), tensor(4, 2, 3, 3), [2, 2], [1, 1], [1, 1], "float32"],
            (1, 8, 4, 4),
            {"groups": 4},
        ),
        (
            "conv3d_ndhwc.x86",
            [tensor(1, 5, 5, 5, 4), tensor(1, 2, 3, 2, 6), [1] * 3, "SAME", [1] * 3, 2, "float32"],
            (1, 5, 5, 5, 6),
            {"groups": 2, "kernel": (1, 2, 3), "padding": ((0, 0), (1, 0), (1, 1))},
        ),
        (
            "conv2d_transpose_nchw.arm_cpu",
            [*INT8, [2, 2], [1, 1, 1, 1], "int32", [1, 0]],
            (1, 3, 10, 9),
            {"dtype": "int8", "out_dtype": "int32"},
        ),
        (
            "conv1d_transpose_nchw.cuda",
            [tensor(1, 4, 5), tensor(4, 1, 4), [2], [1], "float32", [0]],
            (1, 1, 10),
            {"layout": "NCW"},
        ),
        ("dense_pack.x86", [tensor(2, 5), tensor(3, 5), None, "float32"], (2, 3), {"bias": False}),
        (
            "batch_matmul.cuda",
            [tensor(4, 2, 5), tensor(4, 3, 5), [4, 2, 3]],
            (4, 2, 3),
            {"transpose_b": True, "constant_weights": False},
        ),
        (
            "batch_matmul.x86",
            [tensor(4, 5, 2), tensor(4, 5, 3), None, "float32", 1, 0],
            (4, 2, 3),
            {"transpose_a": True, "transpose_b": False},
        ),
    ],
)
def test_autotvm_tasks(run, task, args, out_shape, keys):
    (workload,), _ = run(record(task, args))
    assert workload.op.outputs()[0].shape == out_shape
    assert {key: getattr(workload.op, key) for key in keys} == keys


def test_autotvm_trials_of_both_versions_merge_with_the_best_time(run):
    old = ["conv2d", [1, 4, 9, 8, "float32"], [6, 4, 3, 3, "float32"], *CONV[2:6], "float32"]
    lines = [
        "# a comment",
        record("conv2d_NCHWc.x86", CONV, [1e9], 4),
        record("conv2d_nchw.cuda", CONV, [0.004, 0.002]),
        json.dumps({"i": ["cuda", "topi_x86_conv2d", [], {}, old, {}], "r": [[0.5], 0], "v": 0.1}),
        record("conv2d_nchw.cuda", CONV)[:50],
        record("softmax.x86", [tensor(1, 4)]),
        record("conv2d_nchw_winograd_without_weight_transform.cuda", CONV),
    ]
    (workload,), printed = run("\n".join(lines), "--layout", "channels_last")
    assert (workload.count, workload.op.input) == (1, (1, 9, 8, 4))
    assert "3 ms on llvm -mcpu=x; 500 ms on cuda" in Path("w.yaml").read_text()
    assert [f"(line {n})" in printed for n in range(1, 8)] == [False] * 4 + [True] * 3


@seeded
@given(
    st.sampled_from(["conv2d", "conv2d_transpose", "depthwise_conv2d", "dense", "batch_matmul"]),
    st.lists(st.sampled_from([*CONV, None, 0, "SAME", [], {}, tensor(), tensor(2, 2)]), max_size=8),
)
def test_any_autotvm_record_is_imported_or_listed(task, args):
    for arguments in args, CONV[:2] + args:
        reading = Reading(None)
        autotvm.read([record(task, arguments)], reading)
        assert len(reading.workloads) + len(reading.omissions) == 1


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("hello", [], "read as a benchdnn file, holds no workloads"),
        (b"\xff\x08", [], "not UTF-8 text"),
        ("ic1oc1iw1kw1", ["--layout", "last"], "unknown --layout"),
        ("ic1oc1iw1kw1", ["--chains"], "for ONNX models"),
        ("ic1oc1iw1kw1", ["--out", "source"], "used for something else"),
    ],
)
def test_bad_input_writes_nothing(run, text, options, message):
    workloads, printed = run(text, *options)
    assert workloads is None and message in printed and not Path("w.yaml").exists()
