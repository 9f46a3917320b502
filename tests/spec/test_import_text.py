"""`tunecli import` of benchdnn files and AutoTVM logs."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.cli import main
from tunecli.spec.importers import autotvm
from tunecli.spec.importers.benchdnn import batch
from tunecli.spec.importers.reading import Reading
from tunecli.spec.workloads import load_workloads

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def read_line(tmp_path_factory):
    def read_line(line):
        path.write_text(line)
        batch.read(path, "conv", reading := Reading(None))
        return reading

    path = tmp_path_factory.mktemp("benchdnn") / "line"
    return read_line


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *options, name="source"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
        arguments = ["import", name, "--out", "w.yaml", *options]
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
def test_a_benchdnn_layer_has_the_output_that_its_descriptor_states(read_line, i, o, k, s, d, p):
    reading = read_line(f"ic1oc1iw{i}ow{o}kw{k}sw{s}dw{d}" + f"pw{p}" * (p >= 0))
    if p < (o - 1) * s + (k - 1) * (d + 1) + 1:  # else the output sees only padding
        assert [w.op.out_shape for w in reading.workloads] == [(2, o, 1)]


_PIECES = (
    'g mb ic oc id ih iw oh ow kd kh kw sh ph dh n _ " * # --dir= --dt= --mb= 0 1 3 99'.split()
)


@seeded
@given(
    st.lists(st.sampled_from([*_PIECES, " ", "\\", "--batch=", "--match=", "9" * 5000]), max_size=8)
)
def test_any_benchdnn_line_is_imported_or_listed(read_line, pieces):
    reading = read_line("ic2oc2ih4kh1" + "".join(pieces))
    assert reading.workloads or reading.omissions


LAYER = "ic4oc4iw5kw1"
UPWARD, SAME, DOWNWARD = "ic4oc2ih8oh16kh4sh2ph1", "ic4oc2ih8oh8kh3ph1", "ic4oc2ih16oh8kh4sh2ph1"


@pytest.mark.parametrize(
    ("options", "keys", "omission"),
    [
        ("", {"bias": True}, ""),
        ("--dir=FWD_I --reset", {"bias": True}, ""),
        ("--dir=FWD_I --dir=", {"bias": True}, ""),
        ("--dir=FWD_I,FWD_D", {"bias": False}, ""),
        ("--dir=FWD_I --bia-dt=f32", {"bias": True}, ""),
        ("--dir=BWD_WB", {"op": "conv1d_backward_weight"}, "the gradient of the bias"),
        ("--dir=BWD_D --dt=f32:bf16:bf16", {"dtype": "bfloat16", "out_dtype": "float32"}, ""),
        ("--dir=BWD_W --dt=bf16:f32:bf16", {"dtype": "bfloat16", "out_dtype": "float32"}, ""),
        ("--cfg=u8s8s32", {"dtype": "uint8", "weight_dtype": "int8"}, ""),
        ("--dt=u8:s8:u8,u8:s8:f32", {"out_dtype": "int32"}, "conversion of --dt=u8:s8:f32"),
        ("--dt=f8_e4m3,f16", {"dtype": "float16"}, "--dt=f8_e4m3 is not supported"),
        ("--stag=abx", {"input": (2, 4, 5)}, ""),
        ("--stag=aBx16b", {"input": (2, 5, 4)}, "--stag=aBx16b"),
        ("--attr-post-ops=sum+relu", {"residual": True, "activation": "relu"}, ""),
        ("--attr-post-ops=relu:0.5+tanh", {"negative_slope": 0.5}, "post-ops tanh"),
        ("--attr-post-ops=sum:0.5+relu", {"activation": "none"}, "post-ops sum:0.5+relu"),
        ("--attr-scales=wei:per_oc", {"bias": True}, "--attr-scales=wei:per_oc"),
        ("--match=iw5 ic4oc4iw6kw1", {"input": (2, 5, 4)}, "does not match"),
        ("--pool ic4oc4iw6kw1 --conv", {"input": (2, 5, 4)}, "--pool"),
        ("--mb=3 \\\n --dt=f16 \\\n", {"dtype": "float16", "input": (3, 5, 4)}, ""),
    ],
)
def test_benchdnn_options(run, options, keys, omission):
    (workload,), printed = run(f"{options} {LAYER}")
    assert {key: getattr(workload.op, key) for key in keys} == keys and workload.count == 1
    assert omission in printed and bool(printed) == bool(omission)


@pytest.mark.parametrize("gap", ["\\\n", " \\\r\n    ", "\\\n# a comment\n"])
def test_benchdnn_lines_continue_after_a_backslash(run, gap):
    workloads, printed = run(f"--dt=f32,{gap}bf16\nic4iw5_{gap}oc4kw1")
    assert [w.op.dtype for w in workloads] == ["float32", "bfloat16"] and printed == ""


def test_benchdnn_batch_files_are_followed(run):
    Path("shapes").write_text(f"{LAYER}\nnonsense\n--batch=source\n")
    workloads, printed = run("--mb=3 --batch=shapes\n--mb=4 --batch=shapes\n--batch=gone")
    assert [w.op.input[0] for w in workloads] == [3, 4]
    for omission in "(shapes line 2)", "includes itself", "--batch=gone: there is no such file":
        assert omission in printed


@pytest.mark.parametrize(
    ("text", "name", "options", "op"),
    [
        (f"{SAME} {UPWARD}", "source", [], "conv2d_transpose"),
        (SAME, "deconv/shapes_2d", [], "conv2d_transpose"),
        ("ic4oc2ih8oh10kh5ph1", "source", [], "conv2d_transpose"),
        (f'{SAME}n"decoder:deconv1"', "source", [], "conv2d_transpose"),
        (f'{DOWNWARD}n"before_deconv"', "source", [], "conv2d"),
        (SAME, "test_deconv_ci", [], "conv2d_transpose"),
        (SAME, "source", ["--deconv"], "conv2d_transpose"),
        (SAME, "deconv/shapes_2d", ["--conv"], "conv2d"),
        (f"--conv {SAME}", "deconv/shapes_2d", [], "conv2d"),
        (f"{SAME} {DOWNWARD}", "source", [], "conv2d"),
    ],
)
def test_benchdnn_deconvolutions_are_told_from_convolutions(run, text, name, options, op):
    workloads, printed = run(text, *options, name=name)
    assert {w.op.op for w in workloads} == {op} and printed == ""
    assert all(w.op.padding == ((1, 1), (1, 1)) for w in workloads)


def test_the_gradients_of_a_benchdnn_deconvolution(run):
    (data, weight), _ = run(f"--dir=BWD_D,BWD_W {UPWARD}")
    assert (data.op.op, weight.op.op) == ("conv2d", "conv2d_backward_weight")
    assert data.op.input == weight.op.input == (2, 16, 16, 2) and data.op.out_shape == (2, 8, 8, 4)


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


@pytest.mark.parametrize(
    ("task", "weight", "rest", "out_shape"),
    [
        ("conv2d", [6, 4, 3, 3], ["NCHW", "float32"], (1, 6, 9, 8)),
        ("depthwise_conv2d_nchw", [4, 1, 3, 3], ["float32"], (1, 4, 9, 8)),
        ("conv2d_transpose_nchw", [4, 6, 3, 3], ["float32"], (1, 6, 9, 8)),
        ("group_conv2d_nchw", [6, 2, 3, 3], [[2, 2], 2, "float32"], (1, 6, 7, 6)),
    ],
)
def test_autotvm_logs_from_before_and_after_dilation(run, task, weight, rest, out_shape):
    old = [task, [1, 4, 9, 8, "float32"], [*weight, "float32"], [1, 1], [1, 1], *rest]
    line = {"i": ["cuda", "topi_nn", [], {}, old, {}], "r": [[0.5], 0], "v": 0.1}
    (workload,), printed = run(json.dumps(line))
    assert workload.op.out_shape == out_shape and printed == ""


NHWC = [tensor(1, 5, 5, 4), tensor(3, 3, 2, 4), [1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (record("conv2d_nhwc.arm_cpu", NHWC), "does not fit the input's channels"),
        (record("conv2d_nhwc.arm_cpu", [*NHWC, "NHWC", "HWOI"]), '"HWOI" is not understood'),
        (record("conv2d_nchw.cuda", [*CONV, 1, 7]), "7 is not understood"),
        (record("conv2d_backward_weight.cuda", CONV), "no such operator"),
        (record("conv2d.x86", CONV).replace("{}", '{"groups": 2}'), "is not understood"),
        (record("conv2d.x86", CONV).replace("0.2}", "0.3}"), "version 0.3"),
    ],
)
def test_an_autotvm_task_that_is_not_understood_is_left_out(run, line, reason):
    workloads, printed = run(line)
    assert workloads is None and reason in printed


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
        (f"{UPWARD}\n{DOWNWARD}", [], "by line 2, or deconvolutions, by line 1; add --conv or"),
        ("{}", ["--deconv"], "for benchdnn files"),
        ("ic1oc1iw1kw1", ["--chains"], "for ONNX models"),
        ("ic1oc1iw1kw1", ["--out", "source"], "used for something else"),
    ],
)
def test_bad_input_writes_nothing(run, text, options, message):
    workloads, printed = run(text, *options)
    assert workloads is None and message in printed and not Path("w.yaml").exists()
