import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from onnx_models import node_cases

from tunecli.cli import main
from tunecli.ops.base import widened
from tunecli.spec.workloads import load_workloads

onnx = pytest.importorskip("onnx")
from onnx import numpy_helper  # noqa: E402

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


@pytest.fixture
def run(tmp_path):
    def run(model, *options):
        source, out = tmp_path / "m.onnx", tmp_path / "w.yaml"
        source.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        arguments = ["import", str(source), "--out", str(out), *options]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code in (0, 2)
        return load_workloads([out]) if result.exit_code == 0 else [], result.stderr

    return run


def model(body, x="1,4,8,8", outputs="float y", opset=20, **constants):
    """A graph in ONNX's text form. A constant is an array, or the shape of one."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "other": 1, "com.microsoft": 1]>'
    made = onnx.parser.parse_model(f"{header} g (float[{x}] x) => ({outputs}) {{ {body} }}")
    for output in made.graph.output:
        output.type.tensor_type.ClearField("shape")
    defaults = {"w": (4, 4, 1, 1), "c": (4,), "column": (4, 1, 1), "row": (8,)}
    numbers = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "six": 6}
    for name, value in (
        defaults | {k: np.float32(v) for k, v in numbers.items()} | constants
    ).items():
        array = np.ones(value, "float32") if isinstance(value, tuple) else np.asarray(value)
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


@pytest.mark.parametrize(
    ("after", "folded", "others", "left_out"),
    [
        ("b = BatchNormalization(a, c, c, c, c)  y = Relu(b)", "bias relu(x)", "", ""),
        ("b = Mul(a, column)  d = Add(column, b)  y = Clip(d, zero, six)", "bias relu6(x)", "", ""),
        ("b = Identity(a)  d = Add(x, b)  y = Sigmoid(d)", "sigmoid(x + residual)", "", ""),
        ("b = Sigmoid(a)  y = Mul(a, b)", "silu(x)", "", ""),
        ("y = Gelu(a)", "gelu(x)", "", ""),
        (
            "b = Div(a, root) d = Erf(b) e = Add(d, one) f = Mul(a, e) y = Mul(f, half)",
            "gelu(x)",
            "",
            "",
        ),
        ("y = LeakyRelu<alpha = 0.1>(a)", "leaky_relu(x, 0.1)", "", ""),
        ('y = Gelu<approximate = "tanh">(a)', "gelu_tanh(x)", "", ""),
        ("y = Clip(a, zero, one)", "clip(x, 0, 1)", "", ""),
        ("y = Add(a, row)", "x", "elementwise", ""),
        ("y = Add(a, a)", "x + x", "", ""),
        ("b = Relu(a)  y = BatchNormalization(b, c, c, c, c)", "x", "elementwise", ""),
        ("b = Relu(a)  y = Add(b, x)", "relu(x) + residual", "", ""),
        ("b = Relu(a)  y = Concat<axis = 1>(a, b)", "x", "elementwise concat", ""),
        ("y = other.Relu(a)", "x", "", "Relu"),
        ("y = Relu<limit = 3.0>(a)", "x", "", "Relu"),
        ("y = Relu(a, c)", "x", "", "Relu"),
        (
            "y, m, v = BatchNormalization<training_mode = 1>(a, c, c, c, c)",
            "x",
            "",
            "BatchNormalization",
        ),
        (
            "t = Cast<to = 9>(one)  b = Dropout(a, half, t)  y = Relu(b)",
            "x",
            "elementwise",
            "Dropout",
        ),
        ("b, mask = Dropout(a)  y = Where(mask, b, x)", "x", "", "Dropout Where"),
        ("y = com.microsoft.BiasGelu(a, column)", "bias gelu(x)", "", ""),
        ("y = com.microsoft.QuickGelu<alpha = 1.0>(a)", "silu(x)", "", ""),
        ("y = com.microsoft.QuickGelu(a)", "x * sigmoid(x * 1.702)", "", ""),
    ],
)
def test_what_folds_into_a_convolution_and_what_is_listed(run, after, folded, others, left_out):
    (conv, *rest), printed = run(model(f"a = Conv(x, w)  {after}"))
    assert "bias " * conv.op.bias + str(conv.op.tail) == folded
    assert [workload.op.op for workload in rest] == others.split()
    assert [line.split(": ")[1] for line in printed.splitlines()] == left_out.split()


def test_nothing_folds_over_an_output_of_the_model(run):
    (conv, relu), _ = run(model("a = Conv(x, w)  y = Relu(a)", outputs="float a, float y"))
    assert conv.op.activation == "none" and str(relu.op.expression) == "relu(x0)"


def test_dynamic_shapes(run):
    dynamic = model("y = Conv(x, w)", x="batch,4,h,8")
    assert "x [batch, 4, h, 8]. Fix each input, as in --shape x=1x4x224x8" in run(dynamic)[1]
    for shapes in ["x=2x4x6x8"], ["2,4,6,8"], ["batch=2", "h=6"]:
        (conv,), _ = run(dynamic, *(f"--shape={shape}" for shape in shapes))
        assert conv.op.input == (2, 4, 6, 8)
    for shape, message in ("bach=2", "'batch'"), ("x=2x4", "4 dimensions"), ("h=0", "write"):
        assert message in run(dynamic, "--shape", shape)[1]


def test_sizes_computed_in_the_graph_and_a_change_of_layout(run):
    body = """
        s = Shape(x)  t = Mul(s, factors)  a = Resize<mode = "linear">(x, , , t)
        b = Pad(a, pads)  d = PRelu(b, column)  y = Conv(d, w)"""
    graph = model(body, x="1,4,8,6", factors=[1, 1, 2, 3], pads=[0, 0, 1, 0, 0, 0, 0, 2])
    (resize, pad, prelu, conv), printed = run(graph, "--layout", "NHWC")
    assert resize.op.out_shape == pad.op.input == (1, 16, 18, 4) and printed == ""
    assert pad.op.out_shape == prelu.op.input == conv.op.input == (1, 17, 20, 4)
    assert prelu.op.axis == 3 and conv.cache == "cold"


def test_chains(run):
    body = """
        a = Conv(x, up)  b = Relu(a)  d = Conv<group = 8, pads = [1, 1, 1, 1]>(b, deep)
        e = Conv(d, down)  f = Add(e, x)  g = Conv(f, w)  h = Conv(g, w)  y = Add(h, g)"""
    graph = model(body, up=(8, 4, 1, 1), deep=(8, 1, 3, 3), down=(4, 8, 1, 1))
    assert len(run(graph)[0]) == 5
    block, plain, last = (workload.op for workload in run(graph, "--chains")[0])
    assert block.residual and [conv.groups for conv in block.convs] == [1, 8, 1]
    assert block.convs[0].activation == "relu" and (plain.op, last.residual) == ("conv2d", True)


@pytest.mark.parametrize("file", sorted(LIGHT.glob("*.onnx")), ids=lambda file: file.stem)
def test_real_graphs_keep_every_layer(run, file):
    kinds = [node.op_type for node in onnx.load(file).graph.node]
    workloads, printed = run(file.read_bytes(), "--chains")
    weighted = [w for w in workloads if hasattr(w.op, "lowered")]
    assert sum(w.count * len(w.op.lowered()) for w in weighted) == sum(
        map(kinds.count, ["Conv", "Gemm"])
    )
    assert len(workloads) == len({w.key for w in workloads}) and "unknown" not in printed


@pytest.mark.parametrize("data", [b"", b"not a model", b"\x08\x07:\x05\n\x03\x22\x01X"])
def test_a_file_that_is_no_model(run, data):
    workloads, printed = run(data)
    assert not workloads and printed.startswith("error: ")


def test_a_damaged_model_is_imported_or_refused(run):
    data = model("a = Conv(x, w)  b = Mul(a, column)  y = Clip(b, zero, six)").SerializeToString()
    rng = np.random.default_rng(0)
    for at, byte in zip(range(150), rng.choice([0, 1, 3, 127, 255], 150), strict=True):
        workloads, printed = run(data[:at] + bytes([byte]) + data[at + 1 :], "--chains")
        assert workloads or printed.startswith("error: ")


@pytest.mark.parametrize(
    ("kind", "module", "least"),
    [
        ("Conv", "conv", 6),
        ("ConvTranspose", "convtranspose", 11),
        ("Gemm", "gemm", 11),
        ("MatMul", "matmul", 3),
        ("Resize", "resize", 25),
        ("GridSample", "gridsample", 16),
        ("RoiAlign", "roialign", 2),
        ("DeformConv", "deformconv", 4),
        ("Pad", "pad", 5),
        ("MaxPool", "maxpool", 12),
    ],
)
def test_an_imported_node_computes_what_onnx_expects(run, kind, module, least):
    checked = 0
    for case in node_cases(module):
        graph, (inputs, (expected, *_)) = case.model.graph, case.data_sets[0]
        if [node.op_type for node in graph.node] != [kind]:
            continue
        given = dict(zip((value.name for value in graph.input), inputs, strict=True))
        if kind in ("Resize", "Pad"):
            graph.initializer.extend(
                numpy_helper.from_array(np.asarray(v), k) for k, v in list(given.items())[1:]
            )
        workloads, printed = run(case.model)
        if not workloads:
            assert f"{kind}: " in printed
            continue
        op = workloads[0].op
        if kind == "RoiAlign":
            inputs = [inputs[0], np.column_stack([inputs[2], inputs[1]])]
        if kind == "DeformConv":
            names = dict(
                zip(graph.node[0].input, "input weight offset bias mask".split(), strict=False)
            )
            inputs = [next(given[k] for k in given if names[k] == t.name) for t in op.inputs()]
        if kind == "Gemm":  # with the factors that the importer says it left out
            factors = dict(re.findall(r"multiply the (\w+) by (\S+)", printed))
            inputs = [inputs[0], inputs[1] * float(factors.get("weight", 1)), *inputs[2:]]
            if op.bias or op.residual:
                beta = float(factors.get("residual" if op.residual else "bias", 1))
                addend = np.broadcast_to(beta * inputs[2], expected.shape).reshape(op.m, op.n)
                inputs[2] = addend if op.residual else addend[0]
        arrays = {t.name: a.reshape(t.shape) for t, a in zip(op.inputs(), inputs, strict=False)}
        found = op.reference(widened(arrays))[0]
        assert op.op == "matmul" or found.shape == expected.shape, case.name
        np.testing.assert_allclose(found.ravel(), expected.ravel(), 1e-3, 1e-3, err_msg=case.name)
        checked += 1
    assert checked >= least


@pytest.mark.parametrize(
    ("body", "opset", "reason"),
    [
        ("y = Conv<wrap = 1>(x, w)", 20, "the attribute wrap"),
        ("y = Conv(x, w, c, x)", 20, "further input 'x'"),
        ("a, y = Conv(x, w)", 20, "further output 'y'"),
        ("y = Conv<kernel_shape = [3, 3]>(x, w)", 20, "kernel_shape does not fit"),
        ('y = Conv<auto_pad = "VALID", pads = [1, 1, 1, 1]>(x, w)', 20, "both auto_pad and pads"),
        ("y = other.Conv(x, w)", 20, "in the domain other"),
        ("y = Conv(x, w)", 99, "opset 99"),
        ("y = Round(x)", 10, "opset 10 has no such operator"),
        ("y = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(x)", 8, "the attribute ceil_mode"),
        ("y = com.microsoft.FusedConv<wrap = 1>(x, w)", 20, "the attribute wrap"),
        ("y = com.microsoft.FusedConv(x, w, c, x, x)", 20, "further input 'x'"),
        ("y = com.microsoft.QuickGelu<beta = 1>(x)", 20, "beta = 1"),
        ("y = Resize(x, mixed)", 10, "rounds up along one axis and down along another"),
    ],
)
def test_what_is_not_understood_leaves_the_node_out(run, body, opset, reason):
    workloads, printed = run(model(body, opset=opset, mixed=np.float32([1, 1, 0.75, 2])))
    assert not workloads and reason in printed


def test_the_factors_of_gemm_are_named(run):
    def gemm(factors):
        (layer,), printed = run(model(f"y = Gemm<{factors}>(x, m, c)", x="3,4", m=(4, 4)))
        return layer.op.bias, printed

    assert gemm("beta = 0.0") == (False, "") and gemm("beta = 1.0") == (True, "")
    assert "its beta; multiply the bias by 0.5" in gemm("beta = 0.5")[1]
    assert "its alpha; multiply the weight by 2.0" in gemm("alpha = 2.0")[1]


def test_a_bias_that_is_computed_is_not_bound_once(run):
    body = "b = ReduceMean<axes = [0, 2, 3], keepdims = 0>(x)  y = Conv(x, w, b)"
    (_, conv), _ = run(model(body, opset=13))
    assert conv.op.bias and not conv.op.constant_weights


def test_a_product_with_a_vector_has_no_bias_along_its_rows(run):
    (product,), printed = run(model("a = MatMul(x, row)  y = Add(a, c)", x="4,8"))
    assert not product.op.bias and product.op.residual and printed == ""


def test_the_indices_of_max_pool(run):
    body = "y, i = MaxPool<kernel_shape = [2, 2]>(x)"
    for x, outputs, indices, said in [
        ("1,4,8,8", "float y", False, False),
        ("1,4,8,8", "float y, int64 i", True, True),
        ("1,1,8,8", "float y, int64 i", True, False),
    ]:
        (pool,), printed = run(model(body, x, outputs))
        assert (pool.op.return_indices, "offsets of its indices" in printed) == (indices, said)


@pytest.fixture
def ort():
    return pytest.importorskip("onnxruntime")


NEAREST_OF_TF = 'Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = '


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Resize(x, down)", 10),
        ("y = Resize(x, up)", 10),
        ("y = Resize(x, both)", 10),
        ('y = Resize<mode = "linear">(x, down)', 10),
        ("y = Upsample(x, up)", 9),
        ('y = Resize<mode = "linear">(x, none, channels_last)', 11),
        *(
            (f'y = {NEAREST_OF_TF}"{rounding}">(x, none, {scales})', 11)
            for rounding in ("floor", "round_prefer_floor")
            for scales in ("down", "up", "both", "wide")
        ),
        ("y = MaxPool<kernel_shape=[2, 2], strides=[3, 3], pads=[1, 1, 1, 1], ceil_mode=1>(x)", 12),
    ],
)
def test_old_opsets_compute_what_onnx_runtime_does(run, ort, body, opset):
    scales = {"down": [0.75, 0.6], "up": [1.5, 2], "both": [0.5, 2.5], "wide": [1, 2]}
    constants = {name: np.float32([1, 1, *pair]) for name, pair in scales.items()}
    constants["channels_last"] = np.float32([1, 2, 1.5, 1])
    graph = model(body, opset=opset, none=(0,), **constants)
    x = np.random.default_rng(0).random((1, 4, 8, 8), np.float32)
    (expected,) = ort.InferenceSession(graph.SerializeToString()).run(None, {"x": x})
    (workload,), _ = run(graph)
    np.testing.assert_allclose(workload.op.reference(widened({"input": x}))[0], expected, atol=1e-5)


def network():
    """With channel counts that fill no block, and a layer after each kind of fused node."""
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, stem, b20)  r = Relu(a)
        d = Conv<group = 20, pads = [1, 1, 1, 1]>(r, deep)  d6 = Clip(d, zero, six)
        e = Conv(d6, point, e20)  f = Add(e, r)  g = Relu(f)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(g)
        h = Conv(p, narrow)  s = Sigmoid(h)  i = Mul(h, s)
        j = Conv(i, square)  k = LeakyRelu<alpha = 0.1>(j)  l = Concat<axis = 1>(k, p)
        m = AveragePool<kernel_shape = [2, 2]>(l)  n = Conv(m, last)  o = GlobalAveragePool(n)
        q = Flatten(o)  t = Gemm<transB = 1>(q, dense, b6)  u = Relu(t)
        v = Softmax(u)  y = MatMul(v, head)"""
    shapes = {"stem": (20, 3, 3, 3), "deep": (20, 1, 3, 3), "point": (20, 20, 1, 1)}
    shapes |= {"narrow": (12, 20, 1, 1), "square": (12, 12, 1, 1), "last": (4, 32, 1, 1)}
    shapes |= {"dense": (6, 4), "head": (6, 5), "b20": (20,), "e20": (20,), "b6": (6,)}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return onnx.shape_inference.infer_shapes(model(body, x="1,3,8,8", **weights))


def optimised(ort, path, level):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(saved := path.with_name("optimised.onnx"))
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return saved


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
def test_an_optimised_model_gives_the_workloads_of_the_original(run, ort, tmp_path, level):
    onnx.save(network(), plain := tmp_path / "plain.onnx")
    saved = onnx.load(optimised(ort, plain, level))
    assert any(node.domain.startswith("com.microsoft") for node in saved.graph.node)
    assert {w.key for w in run(saved)[0]} == {w.key for w in run(network())[0]}


def test_layers_after_a_fused_transformer_node_are_read(run):
    body = """
        a = com.microsoft.Attention<num_heads = 2>(x, qkv)
        b = com.microsoft.SkipLayerNormalization(a, x, row)
        y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(b, x)"""
    (*_, norm, product), printed = run(model(body, x="2,5,8", qkv=(8, 24)))
    assert (product.op.batch, product.op.m, product.op.n, product.op.k) == (2, 5, 5, 8)
    assert "Attention: " in printed and norm.op.op == "layer_norm"
    assert str(product.op.tail) == "x * 0.5"


@pytest.mark.parametrize("level", [None, "ORT_ENABLE_ALL"])
@pytest.mark.parametrize("form", ["QDQ", "QDQ per channel", "QOperator", "dynamic"])
def test_a_quantized_model_gives_each_layer_on_integers(run, ort, tmp_path, form, level):
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        feeds = iter([{"x": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)}])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(network(), plain := tmp_path / "plain.onnx")
    path = tmp_path / "quantized.onnx"
    if form == "dynamic":
        q.quantize_dynamic(plain, path, weight_type=q.QuantType.QUInt8)
    else:
        options = {"per_channel": "channel" in form, "activation_type": q.QuantType.QUInt8}
        q.quantize_static(plain, path, Samples(), q.QuantFormat[form.split()[0]], **options)
    saved = onnx.load(optimised(ort, path, level) if level else path)
    saved.graph.ClearField("value_info")  # so that no stated shape stands in for a lost one

    def layers(workloads):
        return [w.op for w in workloads if hasattr(w.op, "weight_dtype") for _ in range(w.count)]

    workloads, printed = run(saved)
    found, original = layers(workloads), layers(run(network())[0])
    assert sorted(op.outputs()[0].shape for op in found) == sorted(
        op.outputs()[0].shape for op in original
    )
    types = ("uint8", "uint8" if form == "dynamic" else "int8", "int32")
    assert {(op.dtype, op.weight_dtype, op.out_dtype) for op in found} == {types}
    assert sum(w.count for w in workloads if w.op.op == "quantize") == (form != "dynamic")
    assert "zero points" in printed and "unknown" not in printed


@pytest.mark.parametrize(
    ("data", "axis", "dtype"), [("b", 0, "uint8"), ("b", 1, "float32"), ("x", 0, "float32")]
)
def test_qdq_is_integer_only_where_the_scales_come_out_of_the_sums(run, data, axis, dtype):
    body = f"""
        a = QuantizeLinear(x, half)  b = DequantizeLinear(a, half)
        v = DequantizeLinear<axis = {axis}>(bytes, c)  d = Conv({data}, v)  y = Sigmoid(d)"""
    (_, conv), printed = run(model(body, bytes=np.ones((4, 4, 1, 1), "int8")))
    assert conv.op.dtype == dtype and ("float32 is imported" in printed) == (dtype == "float32")
    assert conv.op.activation == ("sigmoid" if dtype == "float32" else "none")
