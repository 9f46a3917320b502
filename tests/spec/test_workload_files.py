import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tunecli.core import log
from tunecli.core.errors import InputError
from tunecli.core.files import shipped
from tunecli.ops import operators
from tunecli.spec import document
from tunecli.spec.workloads import keys_of, load_workloads, logged_workloads, select, workload_from
from tunecli.spec.writing import workloads_yaml

CLEAN = """\
workloads:
  - name: conv
    op: conv3d
    layout: NDHWC
    input: [1, 8, 10, 12, 16]
    out_channels: 10
    kernel: 3
    padding: 1
    bias: true
    tolerance: 0.0001
"""
CHAIN = """\
op: conv_chain
layout: NHWC
input: [1, 8, 8, 4]
layers:
  - {op: conv2d, out_channels: 8, kernel: 1}
  - op: conv2d
    out_channels: 8
    kernel: 3
"""
MATMUL = {"op": "matmul", "m": 2, "n": 3, "k": 4}

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("my w.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_workloads([Path("my w.yaml")])

    return load


def test_the_clean_file(load):
    (conv,) = load(CLEAN)
    assert (conv.name, conv.count, conv.tolerance) == ("conv", 1, 1e-4)
    assert conv.op.out_shape == (1, 8, 10, 12, 10) and conv.op.bias


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("workloads:", "\ufeffworkloads:"),
        ("workloads:", "---\n# nothing\n---\nworkloads:"),
        ("workloads:\n", ""),
        ("\n", "\r\n"),
        (": ", ":\t"),
        ("channels: 10", "channels: '10'"),
        ("channels: 10", "channels: 010"),
        ("channels: 10", "channels: 10.0"),
        ("0.0001", "1e-4"),
        ("0.0001", "'1E-4'"),
        ("kernel: 3", "kernel: 3x3x3"),
        ("kernel: 3", "kernel: 3 × 3 × 3"),
        ("kernel: 3", "kernel: (3, 3, 3)"),
        ("kernel: 3", "kernel: (3,)"),
        ("kernel: 3", "kernel: !!python/tuple [3, 3, 3]"),
        ("[1, 8, 10, 12, 16]", "1, 8, 10, 12, 16"),
        ("[1, 8, 10, 12, 16]", "1x8x10x12x16"),
        ("padding: 1", "padding: SAME"),
        ("padding: 1", "padding: 1.0"),
        ("padding: 1", "padding: [1, 1, 1, 1, 1, 1]"),
        ("padding: 1", "padding: ( (1, 1), (1, 1), (1, 1) )"),
        ("conv3d", "Conv3D"),
        ("NDHWC", "ndhwc"),
        ("true", "Yes"),
    ],
)
def test_other_spellings_read_like_the_clean_file(load, old, new):
    assert load(CLEAN.replace(old, new))[0].to_json() == load(CLEAN)[0].to_json()


@pytest.mark.parametrize("name", ["1.10", "007", "no", "true", "1:30", "层 één"])
def test_a_name_stays_as_typed(load, name):
    assert load(CLEAN.replace("name: conv", f"name: {name}"))[0].name == name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kernel:", "kernal:", ":7: kernal: 3: unknown key for conv3d; did you mean 'kernel'?"),
        ("out_channels", "filters", ":6: filters: 10: .* 'out_channels'"),
        ("op:", "Op:", ":3: Op: .* did you mean 'op'?"),
        ("bias: true", "kernel: 5", ":9: 'kernel': repeated key, first given at my w.yaml:7"),
        ("conv3d", "conv3", ':3: op: "conv3": unknown operator; did you mean'),
        ("    layout: NDHWC\n", "", ":2: layout: missing; .* NDHWC"),
        ("NDHWC", "NHWC", ":4: layout: .* takes NDHWC or NCDHW"),
        ("NDHWC", "NCDHW16c", ":4: layout: .* blocked layouts"),
        ("bias: true", "weight_layout: OIDHW8i", ":9: weight_layout: .* blocked layouts"),
        ("kernel: 3", "kernel: 11", ":7: kernel: 11: spans 11 along D"),
        ("kernel: 3", "kernel: [3, 3]", ":7: kernel: .* each of the 3 spatial axes"),
        ("kernel: 3", "kernel:", ":7: kernel: has no value"),
        ("kernel: 3", "kernel: 2.5", ":7: kernel: 2.5: expected a whole number"),
        ("kernel: 3", "kernel: true", ":7: kernel: true: expected a whole number"),
        ("bias: true", "groups: 4", ":9: groups: 4: does not divide the 10 output .* of 2"),
        ("bias: true", "bias: maybe", ":9: bias: .* expected true or false"),
        ("bias: true", "cache: cool", ":9: cache: .* did you mean 'cold'"),
        ("bias: true", "count: 0", ":9: count: 0: must be at least 1"),
        ("padding: 1", "padding: -1", ":8: padding: -1: .* negative"),
        ("0.0001", "nan", ":10: tolerance: .* finite"),
        ("[1, 8", "[-1, 8", ":5: input: .* name its axis in variable"),
        ("[1, 8", "[N, 8", ":5: input: .* name its axis in variable"),
        ("[1, 8, 10", "[9999, 99999, 99999", ":5: input: .* GiB of memory"),
        ("name: conv", 'name: "a\\e[2J"', r':2: name: "a\\u001b\[2J": .* control characters'),
        ("    op", "\top", ":3: indented with a tab"),
        ("    op", "\xa0\xa0\xa0\xa0op", ":[34]: a no-break space"),
        ("kernel: 3", "kernel:\xa03", ":[78]: a no-break space"),
        ("16]", "16", ":6: not valid YAML: .* from line 5"),
        ("kernel: 3", "kernel: !!python/name:os.system x", ":7: the tag .* is not read"),
        ("kernel: 3", "templates: *direct", ":7: the alias .* quote a pattern"),
        ("workloads:", "workload:", ":1: workload: .* did you mean 'workloads'?"),
        ("workloads:", "stride: 2\nworkloads:", ":1: stride: 2: .* under `defaults`"),
        ("workloads:", "defaults: {strid: 2}\nworkloads:", ":1: strid: 2: .* 'stride'"),
        ("workloads:", "defaults: {stride: 0}\nworkloads:", ":1: stride: 0: must be at least 1"),
        ("workloads:", "trials: 9\nworkloads:", ":1: trials: 9: is a setting; .* --config"),
        ("workloads:", "defaults: {target: cuda}\nworkloads:", ":1: target: .* is a setting"),
        (CLEAN, "patience: 9", ":1: patience: 9: is a setting"),
        ("  - name", "    name", ":1: workloads: .* start each workload with '- '"),
        (CLEAN, "{op: conv2d, kernel: (3, 3)}", r":1: '3\)': .* write a list as \[3, 3\]"),
        (CLEAN, "{op: conv2d, epilogue: clip(x, 0, 1)}", ":1: '0': .* quote the formula"),
        (CLEAN, "{op: conv2d, epilogue: max(x, residual)}", ":1: .* quote the formula"),
        (CLEAN, "conv3d", ":1: .* expected `workloads:`"),
        (CLEAN, "# nothing", ": holds no workloads"),
        (CLEAN, CHAIN + "    strid: 2", ":9: strid: 2: unknown key for conv2d in layer 1.*stride"),
        (CLEAN, CHAIN + "    groups: 3", ":9: groups: 3: does not divide the 8 input"),
        (CLEAN, CHAIN + "    residual: true", ":9: residual: true: belongs to the chain"),
        (CLEAN, CHAIN + "  - {op: conv2d, kernel: 1}", ":9: out_channels: missing"),
        (CLEAN, CHAIN + "  - {op: matmul}", ':9: op: "matmul": a layer is a convolution'),
        (CLEAN, CHAIN + "residual: true", ":9: residual: true: .* differs from the input"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_names_its_line_key_and_remedy(load, old, new, message):
    with pytest.raises(InputError, match=f"^my w.yaml{message}"):
        load(CLEAN.replace(old, new, 1))


def test_every_workload_with_a_mistake_is_reported(load):
    with pytest.raises(InputError, match=r"(?s):1: m: .*:10: m: .*\nand 2 more$"):
        load("- {op: matmul, m: 0, n: 1, k: 1}\n" * 12)


def test_files_that_are_not_text(load):
    with pytest.raises(InputError, match=r":2: .* UTF-8"):
        load(CLEAN.replace("conv\n", "café\n").encode("latin-1"))
    with pytest.raises(InputError, match=r"cannot read absent\.yaml"):
        load_workloads(["absent.yaml"])


@pytest.mark.parametrize(("name", "remedy"), [("m.onnx", "tunecli import"), ("t.jsonl", "--log")])
def test_a_model_or_a_log_in_place_of_workloads(name, remedy):
    with pytest.raises(InputError, match=remedy):
        load_workloads([name])


def test_defaults_fill_only_operators_with_the_key_in_their_own_document(load, caplog):
    conv, dense, later = load(
        "defaults: {layout: NWC, bias: true, multiplier: 2}\nworkloads:\n"
        "- {op: conv1d, input: [1, 4, 4], out_channels: 4, kernel: 1, bias: false}\n"
        "- {op: matmul, m: 1, n: 1, k: 1}\n---\n{op: matmul, m: 1, n: 1, k: 1}"
    )
    assert (conv.op.layout, conv.op.bias, dense.op.bias, later.op.bias) == ("NWC", 0, 1, 0)
    assert "my w.yaml:1: multiplier: 2: no workload" in caplog.text


@pytest.mark.parametrize(("dtype", "out"), [("uint8", "int32"), ("bfloat16", "bfloat16")])
def test_the_other_types_follow_dtype(dtype, out):
    op = workload_from(MATMUL | {"dtype": dtype}).op
    assert (op.weight_dtype, op.out_dtype) == (dtype, out)


def test_anchors_and_merges(load):
    a, b = load(
        "dense: &dense {op: matmul, m: 2, n: 3, k: 4}\n"
        "workloads: [{<<: *dense, name: a}, {k: 5, <<: *dense, name: b}]"
    )
    assert (a.op.k, b.op.k, b.op.n) == (4, 5, 3)


def test_alias_bombs_and_deep_nesting_are_refused(load):
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    towers = [f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(50)]
    for text, limit in [
        ("\n".join(["a0: &a0 x", *levels]), f"{document.MAX_VALUES:,} values"),
        ("\n".join(["a0: &a0 x", *towers]), f"{document.MAX_DEPTH} levels"),
        ("[" * 50 + "]" * 50, f"{document.MAX_DEPTH} levels"),
        ("[" * 100_000, "nest"),
        ("a: &a [*a]", "no complete anchor"),
        ("#" * (document.MAX_BYTES + 1), "MiB"),
    ]:
        with pytest.raises(InputError, match=limit):
            load(text)


def test_names_and_identity(load):
    a, b, unnamed = load(json.dumps([MATMUL | {"name": n} for n in ("a", "b", None, "a", None)]))
    assert a.key == b.key == unnamed.key and (a.count, b.count, unnamed.count) == (2, 1, 2)
    assert unnamed.name == f"matmul.2x4.{a.key[:6]}"
    assert len(load_workloads(["my w.yaml", "./my w.yaml"])) == 3
    with pytest.raises(InputError, match=r":2: name: .* a different workload at my w\.yaml:1"):
        load("\n".join(f"- {json.dumps(MATMUL | {'name': 'a', 'k': k})}" for k in (1, 2)))


def test_select(load):
    workloads = load(json.dumps([MATMUL | {"name": n} for n in ("enc.a", "enc.b", "dec[0]")]))
    assert select(workloads, ()) == workloads
    assert [w.name for w in select(workloads, ["dec[0]", "*.b"])] == ["enc.b", "dec[0]"]
    with pytest.raises(InputError, match=r"'enc_a' matches no workload; did you mean 'enc\.a'"):
        select(workloads, ["enc.*", "enc_a"])


def test_workloads_from_a_log(tmp_path):
    path = tmp_path / "log.jsonl"
    with pytest.raises(InputError, match="no log"):
        logged_workloads(path)
    path.touch()
    with pytest.raises(InputError, match="holds no workloads"):
        logged_workloads(path)
    old, *_ = runs = [
        workload_from(MATMUL | {"name": "a", **keys}) for keys in ({"k": 9}, {}, {"count": 3})
    ]
    lines = ({"version": 1, "kind": "trial", "key": w.key, "workload": w.to_json()} for w in runs)
    log.append(path, {"version": 1, "kind": "roofline"}, *lines)
    found = [(w.name, w.op.k, w.count) for w in logged_workloads(path)]
    assert found == [(f"a.{old.key[:6]}", 9, 1), ("a", 4, 3)]


@pytest.mark.parametrize("file", sorted(shipped("workloads").rglob("*.yaml")), ids=lambda f: f.stem)
def test_shipped_files_load_from_anywhere_and_can_be_written_again(load, file):
    workloads = load_workloads([file.relative_to(shipped("workloads").parent)])
    again = load(workloads_yaml(w.to_json() for w in workloads))
    assert {w.key for w in again} == {w.key for w in workloads}
    assert sum(w.count for w in again) == sum(w.count for w in workloads)


@pytest.mark.parametrize(
    ("model", "layers", "multiply_adds"),
    [("resnet50", 54, 4.09e9), ("r3d_18", 21, 40.70e9), ("mobilenet_v2", 53, 0.301e9)],
)
def test_model_files_add_up_to_their_networks(model, layers, multiply_adds):
    workloads = load_workloads([f"workloads/models/{model}.yaml"])
    assert sum(w.count for w in workloads) == layers
    total = sum(w.count * w.op.flops() for w in workloads) / 2
    assert total == pytest.approx(multiply_adds, rel=2e-3)


def test_a_thousand_workloads(load):
    text = "".join(f"- {json.dumps(MATMUL | {'k': k})}\n" for k in range(1, 1001))
    assert [w.op.k for w in load(text)] == list(range(1, 1001))


def loads_or_names_the_file(load, text):
    try:
        workloads = load(text)
    except InputError as error:
        assert re.match(r"my w\.yaml(:\d+)?: ", str(error))
    else:
        assert all(workload_from(w.to_json()).key == w.key for w in workloads)


@seeded
@given(st.sampled_from([CLEAN, CHAIN]), st.data())
def test_a_damaged_file_loads_or_is_refused_by_place(load, text, data):
    start = data.draw(st.integers(0, len(text)))
    noise = data.draw(st.text("[]{}():,-*&!|>?#'\"\t\n 019xe.<\0é", max_size=4))
    loads_or_names_the_file(
        load, text[:start] + noise + text[start + data.draw(st.integers(0, 6)) :]
    )


_ATOMS = [None, True, 0, -1, 1, 2, 3, 2**31, 10**30, 0.5, 1e308, "", "same", "3x3", "(", "NHWC"]
_VALUES = st.recursive(
    st.sampled_from(_ATOMS),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("op"), inner),
    max_leaves=6,
)


@settings(seeded, max_examples=400)
@given(st.sampled_from(sorted(operators())), st.data())
def test_any_value_of_any_key_loads_or_is_refused_by_place(load, op, data):
    rank = next((int(c) for c in op if c.isdigit()), 2)
    plausible = {"layout": "NC" + "DHW"[3 - rank :], "input": [4] * (rank + 2), "kernel": 1}
    fields = keys_of(operators()[op])
    keys = {key: plausible.get(key, 2) for key, field in fields.items() if field.is_required()}
    changes = data.draw(st.dictionaries(st.sampled_from(sorted(fields)), _VALUES, max_size=2))
    loads_or_names_the_file(load, json.dumps(keys | {"op": op} | changes))
