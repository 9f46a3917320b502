"""Small ONNX models in ONNX's text form, and running them without compiling anything."""

import warnings

import numpy as np
import pytest

from tunecli.core.sizes import evaluate
from tunecli.ops.base import widened
from tunecli.runtime.turns import Fit

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

from tunecli.models.onnx_model import OnnxModel  # noqa: E402
from tunecli.runtime.host import HostTurn  # noqa: E402

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "tiny": 1e-5}


def model(inputs, outputs, body, opset=20, **constants):
    """A constant is an array, a list of integers, or the shape of random weights."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    made = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
    for output in made.graph.output:
        if output.type.HasField("tensor_type") and not output.type.tensor_type.shape.dim:
            output.type.tensor_type.ClearField("shape")
    rng, numbers = np.random.default_rng(0), {k: np.float32(v) for k, v in NUMBERS.items()}
    for name, value in (numbers | constants).items():
        if isinstance(value, tuple):
            value = rng.standard_normal(value, np.float32) / np.float32(np.prod(value[1:]) ** 0.5)
        if name in body:
            made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return made


def classifier():
    """Wholly ours."""
    body = """
        a = Conv<strides = [2, 2]>(x, stem, shift)  b = HardSwish(a)  c = GlobalAveragePool(b)
        d = Flatten(c)  y = Gemm<transB = 1>(d, head)"""
    weights = {"stem": (8, 3, 2, 2), "shift": (8,), "head": (10, 8)}
    return model("float[1,3,16,16] x", "float[1,10] y", body, **weights)


def opened(folder, made, *shapes):
    onnx.save(made, path := folder / "m.onnx")
    return OnnxModel(path, shapes)


def original(made, feeds):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return ort.InferenceSession(made.SerializeToString(), options).run(None, feeds)


def interpreted(subject, feeds):
    """Each node of ours by its operator's reference, and the host's turns as they are."""
    values = dict(feeds)
    for share in subject.division.shares:
        if not (piece := share.piece):
            source = subject.division.model_of(share).SerializeToString()
            turn = HostTurn(source, share.inputs, share.outputs, 1)
            values |= zip(share.outputs, turn([values[x] for x in share.inputs]), strict=True)
            continue
        fit = Fit(**piece.fit(share.inputs))
        sizes = fit.sizes([values[name].shape for name in share.inputs])
        assert sizes is not None, "the turn does not take these sizes"
        own = {t.name: values[x] for t, x in zip(piece.graph.inputs, piece.inputs, strict=False)}
        for node in piece.graph.nodes:
            op = node.op
            if node.sizes:
                op = op.at({axis: evaluate(str(n), sizes) for axis, n in node.sizes.items()})
            operands = {
                role: own[x] if isinstance(x, str) else x.array(piece.sources)
                for role, x in node.inputs.items()
            }
            arrays = {t.name: np.reshape(operands[t.name], t.shape) for t in op.inputs()}
            with np.errstate(all="ignore"):
                own[node.output] = np.asarray(op.reference(widened(arrays))[0])
        for tensor, name, rank in zip(piece.graph.outputs, share.outputs, fit.ranks, strict=True):
            shape = [evaluate(str(n), sizes) for n in tensor.shape[:rank]]
            values[name] = own[tensor.name].astype(tensor.dtype).reshape(shape)
    return [values[output.name] for output in subject.proto.graph.output]


def node_cases(module):
    """ONNX's own cases, among them one operator's. Importing its module makes them."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        __import__(f"{node.__name__}.{module}")
    return node._NodeTestCases
