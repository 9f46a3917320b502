"""What an ONNX model becomes means what the model means. Nothing is compiled here."""

import copy

import numpy as np
import pytest
from onnx_models import interpreted, model, node_cases, onnx, opened, original, ort

from tunecli.core.errors import InputError
from tunecli.core.log import append
from tunecli.models import onnx_model
from tunecli.models.onnx_model import OnnxModel
from tunecli.runtime.turns import Fit
from tunecli.spec.importers.onnx.rules import RULES

MODULES = {
    "BatchNormalization": "batch_normalization",
    "InstanceNormalization": "instance_normalization",
}


def operators(subject):
    kinds = (node.op.op for piece in subject.pieces for node in piece.graph.nodes)
    return [kind for kind in kinds if kind != "transpose"]


def assert_same(made, subject):
    pairs = zip(interpreted(subject, subject.feeds), original(made, subject.feeds), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, 1e-4, 2e-5, strict=True)


@pytest.mark.parametrize("kind", sorted(RULES.keys() - {"Cast", "CastLike"}))
def test_every_case_of_the_standard_that_we_take_is_right(tmp_path, kind):
    taken = 0
    for case in node_cases(MODULES.get(kind, kind.lower())):
        if [node.op_type for node in case.model.graph.node] != [kind]:
            continue
        made, (inputs, expected) = copy.deepcopy(case.model), case.data_sets[0]
        if not all(isinstance(x, np.ndarray | np.generic) for x in inputs):
            continue
        if kind == "LayerNormalization":  # its mean and deviation would keep it with the host
            del made.graph.output[1:]
            expected = expected[:1]
        feeds = {v.name: np.asarray(x) for v, x in zip(made.graph.input, inputs, strict=True)}
        for name in list(feeds)[1:]:
            made.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        try:
            subject = opened(tmp_path, made)
        except InputError as error:
            assert "ONNX Runtime cannot run it" in str(error)
            continue
        if subject.pieces and not subject.division.left:
            taken += 1
            for found, wanted in zip(interpreted(subject, feeds), expected, strict=True):
                np.testing.assert_allclose(found, wanted, 1e-3, 1e-4, err_msg=case.name)
    assert taken


IMAGE = "float[2,8,6,6] x"
CENTRED = "m = ReduceMean<axes = [{0}]>(x)  d = Sub(x, m)  s = Pow(d, two) "
ROOT = "v = ReduceMean<axes = [{0}]>(s)  e = Add(v, tiny)  r = Sqrt(e) "
GROUPS = "g = Reshape(x, split)  n = InstanceNormalization(g, {0}, zeros)  s = Shape(x) "
GROUPS += "b = Reshape(n, s)  c = Mul(b, column)  d = Add(c, column)  y = Relu(d)"


@pytest.mark.parametrize(
    ("body", "opset", "kinds"),
    [
        (GROUPS.format("ones"), 17, "group_norm"),
        (GROUPS.format("pair"), 17, "instance_norm elementwise"),
        ((CENTRED + ROOT + "n = Div(d, r)  y = Mul(n, row)").format(-1), 13, "layer_norm"),
        ((CENTRED + ROOT + "n = Div(d, r)  y = Mul(n, column)").format(1), 11, "layer_norm"),
        (
            CENTRED.format(2) + ROOT.format(3) + "y = Div(d, r)",
            13,
            "reduce elementwise rms_norm",
        ),
        (f"s = Mul(x, x) {ROOT.format(-1)} i = Div(one, r)  y = Mul(i, x)", 13, "rms_norm"),
        (
            "n = ReduceL2<axes = [1, 2, 3]>(w)  u = Div(w, n)  a = Conv(x, u)  b = Div(a, root) "
            "c = Erf(b)  d = Add(c, one)  e = Mul(a, d)  y = Mul(e, half)",
            11,
            "conv2d",
        ),
        (
            "p = Pad(x, pads)  a = Conv(p, w)  v = Abs(vector) "
            "b = BatchNormalization(a, vector, vector, vector, v)  c = HardSigmoid(b) "
            "y = Mul(b, c)",
            14,
            "conv2d",
        ),
        ("y = Pad(x, crops, half)", 14, "slice pad"),
        ("y = Softmax<axis = 2>(x)", 11, "softmax"),
        ("y = Clip<max = 0.5>(x)", 9, "elementwise"),
        ("y = Slice<starts = [1], ends = [-1], axes = [2]>(x)", 9, "slice"),
        ("a = Conv(x, w)  y = DepthToSpace<blocksize = 2>(a)", 13, "conv2d"),
        (
            "t = Transpose<perm = [0, 3, 1, 2]>(x)  a = Conv(t, square) "
            "u = Transpose<perm = [0, 2, 3, 1]>(a)  y = Add(u, row)",
            13,
            "conv2d",
        ),
        (
            "s = Shape(x)  n = Gather(s, first)  u = Unsqueeze<axes = [0]>(n) "
            "t = Concat<axis = 0>(u, rest)  f = Reshape(x, t) "
            "y = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(f, dense, vector)",
            11,
            "matmul",
        ),
        ("t = Transpose<perm = [0, 1, 3, 2]>(x)  y = MatMul(x, t)", 13, "matmul"),
        ('y = com.microsoft.FusedConv<activation = "Relu">(x, w, vector)', 13, "conv2d"),
        (
            "f = Reshape(x, tokens)  a, , , b = com.microsoft.SkipLayerNormalization"
            "<epsilon = 0.001>(f, f, row, row, row)  c = com.microsoft.FastGelu(a, row) "
            "y = Mul(b, c)",
            13,
            "elementwise layer_norm",
        ),
        ("y = SimplifiedLayerNormalization(x, row)", 13, "rms_norm"),
    ],
)
def test_what_exporters_write_is_fused_and_right(tmp_path, body, opset, kinds):
    constants = {"w": (8, 8, 3, 3), "square": (6, 6, 1, 1), "dense": (8, 288), "pair": (2,)}
    constants |= {"column": (8, 1, 1), "row": (6,), "vector": (8,), "first": np.int64(0)}
    constants |= {"ones": np.ones(2, "float32"), "zeros": np.zeros(2, "float32"), "rest": [-1]}
    constants |= {"split": [0, 2, -1], "tokens": [2, 48, 6]}
    constants |= {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "crops": [0, 0, -1, 2, 0, 0, 1, -2]}
    made = model(IMAGE, "float y", body, opset, **constants)
    subject = opened(tmp_path, made)
    assert operators(subject) == kinds.split() and not subject.reasons()
    assert_same(made, subject)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("b = LRN<size = 3>(a)", "LRN: there is no such operator here"),
        ("n = RandomNormalLike(a)  o = Mul(n, zero)  b = Add(a, o)", "RandomNormalLike"),
        ("i = Cast<to = 7>(a)  j = Add(i, i)  b = Cast<to = 1>(j)", "Add: it computes in int64"),
        (
            "t = ReduceMax<keepdims = 0>(a)  c = Greater(t, zero)  b = If(c) <"
            "then_branch = yes () => (float[2,8,6,6] p) { p = Add(a, x) }, "
            "else_branch = no () => (float[2,8,6,6] q) { q = Neg(a) }>",
            "If: it has graphs inside it",
        ),
        (
            "b = Loop(three, , x) <body = step (int64 i, bool go, float[2,8,6,6] u) => "
            "(bool on, float[2,8,6,6] v) { on = Identity(go)  v = Add(u, a) }>",
            "Loop: it has graphs inside it",
        ),
        (
            "l = SplitToSequence(x)  c = Conv(a, w)  m = SequenceInsert(l, c) "
            "b = ConcatFromSequence<axis = 0>(m)",
            "SplitToSequence",
        ),
        (
            "t = ReduceMax<keepdims = 0>(a, inner)  i = ArgMax(t)  j = Add(i, ahead) "
            "b = Slice(a, start, j, ahead)",
            "Slice: its input ends is not a constant",
        ),
    ],
)
def test_the_host_takes_what_we_lack_and_the_layers_around_it_stay_ours(tmp_path, middle, reason):
    constants = {"w": (8, 8, 1, 1), "three": np.int64(3), "inner": [1, 2, 3]}
    body = f"a = Conv(x, w)  {middle}  y = Conv(b, w)  z = Shape(a)"
    made = model(IMAGE, "float y, int64 z", body, start=[0], ahead=[2], **constants)
    subject = opened(tmp_path, made)
    assert any(line.startswith(reason) for line in subject.reasons()), subject.reasons()
    assert operators(subject).count("conv2d") == body.count("Conv(")
    assert_same(made, subject)


@pytest.mark.parametrize(
    ("body", "left", "sizes"),
    [
        (
            "a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)  b = Relu(a) "
            "c = GlobalAveragePool(b)  s = Shape<end = 1>(c)  t = Concat<axis = 0>(s, rest) "
            "d = Reshape(c, t)  y = Gemm(d, dense)",
            "",
            [(1, 1, 1), (3, 7, 10)],
        ),
        (
            "a = Conv<pads = [1, 1, 1, 1]>(x, w)  s = Shape(a)  z = ConstantOfShape(s) "
            "e = Exp(z)  b = Add(a, e)  g = Reshape(b, split) "
            "n = InstanceNormalization(g, ones, zeros)  c = Reshape(n, s)  m = Mul(s, doubling) "
            "y = Resize(c, , , m)",
            "",
            [(1, 2, 5), (2, 3, 3)],
        ),
        (
            "a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) "
            "b = ConvTranspose<strides = [2, 2]>(a, up)  c = Add(b, x)  y = Conv(c, up)",
            "",
            [(1, 2, 6), (3, 10, 4)],
        ),
        (
            'a = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)  y = Conv(a, point)',
            "Conv: its padding depends on a size that varies",
            [(1, 4, 5)],
        ),
        (
            "a = Conv(x, w)  s = Shape<start = 3>(a)  f = Cast<to = 1>(s)  b = Div(a, f) "
            "y = Conv(b, point)",
            "Div: it computes with a size that varies",
            [(1, 3, 4), (2, 5, 9)],
        ),
        ("a = Conv(x, w)  y = Squeeze(a)", "Squeeze: it drops an axis", [(1, 3, 4), (2, 4, 4)]),
    ],
)
def test_one_translation_holds_for_every_size(tmp_path, monkeypatch, body, left, sizes):
    monkeypatch.setattr(onnx_model, "_SHARE_FOR_ANY_SIZE", 1)
    constants = {"w": (8, 8, 3, 3), "up": (8, 8, 2, 2), "point": (8, 8, 1, 1), "dense": (8, 5)}
    constants |= {"ones": np.ones(2, "float32"), "zeros": np.zeros(2, "float32"), "rest": [-1]}
    constants |= {"split": [0, 2, -1], "doubling": [1, 1, 2, 2]}
    made = model("float[n,8,h,w] x", "float y", body, **constants)
    subject = opened(tmp_path, made, "2x8x16x16")
    assert subject.takes_any_size and "".join(subject.reasons()).startswith(left)
    assert bool(left) == bool(subject.reasons())
    for batch, *size in sizes:
        subject.feeds = {"x": np.random.default_rng(0).random((batch, 8, *size), np.float32)}
        assert_same(made, subject)


def test_a_turn_takes_only_the_sizes_that_it_was_translated_for(tmp_path):
    body = "a = Add(x, z)  y = Conv(a, w)"
    made = model("float[1,8,t] x, float[1,8,t] z", "float y", body, w=(8, 8, 5))
    (share,) = opened(tmp_path, made).division.shares
    fit = Fit(**share.piece.fit(share.inputs))
    taken = [fit.sizes([(1, 8, a), (1, 8, b)]) for a, b in [(5, 5), (4, 4), (9, 1), (0, 0)]]
    assert taken == [{"size0": 5}, None, None, None]


@pytest.mark.parametrize(
    ("x", "body", "sizes", "free"),
    [
        ("n,c,t", "y = Conv(x, long)", [1, 5, 16384], 2),
        ("n,5,t", "a = Conv(x, w)  s = Shape<start = 2>(a)  p = Slice(table, first, s, last) "
         "b = Add(a, p)  y = Conv(b, w)", [1, 5, 256], 2),
        ("n,5,t", "a = Conv(x, w)  y = Add(a, table)", [1, 5, 256], 1),
    ],
)  # fmt: skip
def test_sizes_are_found_that_suit_the_model(tmp_path, monkeypatch, x, body, sizes, free):
    monkeypatch.setattr(onnx_model, "_SHARE_FOR_ANY_SIZE", 1)
    constants = {"long": (2, 5, 400), "w": (5, 5, 1), "table": (1, 5, 256), "last": [2]}
    subject = opened(tmp_path, model(f"float[{x}] x", "float y", body, first=[0], **constants))
    assert list(subject.feeds["x"].shape) == sizes
    assert len(subject.pieces[0].graph.symbols) == free


def test_a_model_remembers_the_sizes_that_it_was_tuned_for(tmp_path):
    made = model("float[1,8,t] x", "float y", "y = Conv(x, w)", w=(8, 8, 5))
    tuned = opened(tmp_path, made, "t=77")
    append(log := tmp_path / "tuning.jsonl", tuned.log_line())
    assert OnnxModel(tuned.path, log=log).workloads() == tuned.workloads()
    assert OnnxModel(tuned.path, ["t=9"], log=log).workloads() != tuned.workloads()


def test_quantised_and_blocked_layers_are_never_run_from_their_rewrites(tmp_path):
    body = "q = QuantizeLinear(x, half)  d = DequantizeLinear(q, half)  y = Conv(d, w)"
    subject = opened(tmp_path, model(IMAGE, "float y", body, w=(8, 8, 1, 1)))
    assert not subject.pieces and "Conv: it is quantised (y)" in subject.reasons()
    made = model("float[1,16,8,8] x", "float y", "y = Conv(x, w)", w=(16, 16, 3, 3))
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "blocked.onnx")
    ort.InferenceSession(made.SerializeToString(), options)
    assert_same(made, OnnxModel(tmp_path / "blocked.onnx"))


def test_a_small_turn_goes_back_to_the_host(tmp_path):
    body = "a = Conv(x, w)  b = GlobalLpPool(a)  c = Conv(b, v)  y = Hardmax(c)"
    subject = opened(tmp_path, model(IMAGE, "float y", body, w=(8, 8, 3, 3), v=(8, 8, 1, 1)))
    assert len(subject.division.shares) == 2
    assert any(line.startswith("Conv: too little work") for line in subject.reasons())


def test_nodes_out_of_order(tmp_path):
    made = model(IMAGE, "float y", "y = Relu(a)  a = Conv(x, w)", w=(8, 8, 1, 1))
    subject = opened(tmp_path, made)
    assert operators(subject) == ["conv2d"]
    assert_same(made, subject)


def test_external_weights_are_read_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    path, made = folder / "m.onnx", model(IMAGE, "float y", "y = Conv(x, w)", w=(8, 8, 3, 3))
    onnx.save(copy.deepcopy(made), path, save_as_external_data=True, location="m.data")
    assert_same(made, OnnxModel(path))
    (data := folder / "m.data").rename(outside := tmp_path / "m.data")
    with pytest.raises(InputError, match=r"'w' are in 'm\.data', which is missing"):
        OnnxModel(path)
    data.write_bytes(outside.read_bytes()[:100])
    with pytest.raises(InputError, match="cut short"):
        OnnxModel(path)
    data.unlink()
    data.symlink_to(outside)
    for location in "m.data", "../m.data", str(outside):
        stored = onnx.load(path, load_external_data=False)
        stored.graph.initializer[0].external_data[0].value = location
        path.write_bytes(stored.SerializeToString())
        with pytest.raises(InputError, match="outside the model's folder"):
            OnnxModel(path)


def test_a_damaged_model_is_opened_or_refused(tmp_path):
    body = "a = Conv(x, w)  b = Mul(a, half)  y = Clip(b, zero, one)"
    data = model("float[1,2,4,4] x", "float y", body, w=(2, 2, 1, 1)).SerializeToString()
    refused, rng = 0, np.random.default_rng(0)
    for at, byte in enumerate(rng.choice([0, 1, 3, 127, 255], len(data))):
        (path := tmp_path / "m.onnx").write_bytes(data[:at] + bytes([byte]) + data[at + 1 :])
        try:
            OnnxModel(path).workloads()
        except InputError:
            refused += 1
    assert 0 < refused < len(data)
