"""ncnn: the peer with Winograd's algorithm, on images in its own blocked layout.

It takes no channels-last image, and its transpositions are slow. So inputs are converted before
the timing and outputs after it, and a layer costs what it would among others in an ncnn network.
"""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from tunecli.core.machine import Cpu, host_features
from tunecli.ops.base import Arrays, Op
from tunecli.ops.conv.chain import Chain
from tunecli.ops.conv.forward import AnyConv
from tunecli.ops.formula import Formula, X
from tunecli.peers import Peer
from tunecli.peers.base import NotOffered, Run, from_channels_first, to_channels_first
from tunecli.peers.forms import pads, steps, weight_form

VERSION = ncnn.__version__

Settings = dict[int, Any]  # of a layer, which a .param file numbers

# The numbers of the settings for the width and the height.
_KERNEL, _DILATION, _STRIDE = (1, 11), (2, 12), (3, 13)
_BEFORE, _AFTER, _EXTRA = (4, 14), (15, 16), (18, 19)
_OUTPUTS, _BIAS, _WEIGHTS, _GROUPS, _ACTIVATION, _ITS_NUMBERS = 0, 5, 6, 7, 9, -23310
_FLOAT32_TAG = bytes(4)  # before weights, which may also be stored in 16 bits
_AS_IT_IS = 1  # to `extract`: without unpacking the channel blocks

# Activations that a convolution applies itself: their codes and numbers.
_FUSED = {
    "relu": (1, []),
    "relu6": (3, [0, 6]),
    "sigmoid": (4, []),
    "hardswish": (6, [1 / 6, 0.5]),
}
# The same and others, as layers of their own.
_LAYERS: dict[str, tuple[str, Settings]] = {
    "relu": ("ReLU", {}),
    "relu6": ("Clip", {0: 0.0, 1: 6.0}),
    "sigmoid": ("Sigmoid", {}),
    "hardswish": ("HardSwish", {0: 1 / 6, 1: 0.5}),
    "silu": ("Swish", {}),
    "gelu": ("GELU", {}),
    "gelu_tanh": ("GELU", {0: 1}),
    "tanh": ("TanH", {}),
}
_ALGORITHMS = ("winograd23", "winograd43", "winograd63", "sgemm")
# With pools of ours, no result is copied out. They last as long as any matrix that came from them.
_BLOBS, _WORKSPACE = ncnn.UnlockedPoolAllocator(), ncnn.PoolAllocator()


def set_up(peer: Peer, target: Cpu) -> None:
    ncnn.set_omp_num_threads(target.threads)


@dataclass
class _NetFiles:
    """The text of a .param file and the bytes of a .bin file."""

    lines: list[str] = field(default_factory=list)
    weights: list[bytes] = field(default_factory=list)
    blobs: int = 0

    def layer(
        self, kind: str, inputs: Sequence[str], settings: Settings, outputs: int = 1
    ) -> list[str]:
        names = [f"blob{self.blobs + index}" for index in range(outputs)]
        self.blobs += outputs
        words = [f"{number}={_spelled(value)}" for number, value in settings.items()]
        head = [kind, f"layer{len(self.lines)}", str(len(inputs)), str(outputs)]
        self.lines.append(" ".join([*head, *inputs, *names, *words]))
        return names

    def load(self, target: Cpu, algorithms: Sequence[str] = _ALGORITHMS) -> Any:
        net = ncnn.Net()
        net.opt.num_threads = target.threads
        for option in "fp16_storage", "fp16_packed", "fp16_arithmetic", "bf16_storage":
            setattr(net.opt, f"use_{option}", False)
        for name in _ALGORITHMS:
            setattr(net.opt, f"use_{name}_convolution", name in algorithms)
        net.opt.use_winograd_convolution = any("winograd" in name for name in algorithms)
        with tempfile.TemporaryDirectory() as folder:
            head = ["7767517", f"{len(self.lines)} {self.blobs}"]
            Path(folder, "param").write_text("\n".join([*head, *self.lines, ""]))
            Path(folder, "bin").write_bytes(b"".join(self.weights))
            if net.load_param(f"{folder}/param") or net.load_model(f"{folder}/bin"):
                raise NotOffered("ncnn refused the model")
        return net


def _spelled(value: Any) -> str:
    if isinstance(value, list):  # its length, then its numbers
        return ",".join([str(len(value)), *(_spelled(float(number)) for number in value)])
    return f"{value:e}" if isinstance(value, float) else str(int(value))


def _convolution(conv: AnyConv, weight: np.ndarray, groups: int) -> tuple[str, Settings, bytes]:
    order, shape = weight_form(conv)
    weight = weight.transpose(order).reshape(shape)
    if conv.transposed:  # within a group, ncnn has the outputs first
        weight = weight.reshape(groups, -1, *shape[1:]).swapaxes(1, 2)
    before, after = zip(*pads(conv), strict=True)
    if min(before + after) < 0:
        raise NotOffered("ncnn has no negative padding")
    by_axis = {_KERNEL: conv.kernel, _DILATION: conv.dilation, _STRIDE: conv.stride}
    by_axis |= {_BEFORE: before, _AFTER: after}
    if conv.transposed:
        by_axis[_EXTRA] = conv.extra_outputs()
    settings: Settings = {
        number: value
        for numbers, values in by_axis.items()
        for number, value in zip(numbers, np.flip(values), strict=False)
    }
    outputs = shape[1] * groups if conv.transposed else shape[0]
    settings |= {_OUTPUTS: outputs, _WEIGHTS: weight.size, _GROUPS: groups}
    kind = "Deconvolution" if conv.transposed else "Convolution"
    kind += ("DepthWise" if groups > 1 else "") + ("1D" if conv.rank == 1 else "")
    return kind, settings, _FLOAT32_TAG + weight.tobytes()


def _fused(epilogue: Formula) -> Settings | None:
    """The settings with which a convolution applies the epilogue itself, if it can."""
    if not epilogue.args or epilogue.args[0] != X:
        return None
    if epilogue.kind == "leaky_relu" and epilogue.args[1].value is not None:
        return {_ACTIVATION: 2, _ITS_NUMBERS: [epilogue.args[1].value]}
    if epilogue.kind not in _FUSED:
        return None
    code, numbers = _FUSED[epilogue.kind]
    return {_ACTIVATION: code} | ({_ITS_NUMBERS: numbers} if numbers else {})


def _epilogue(model: _NetFiles, formula: Formula, blobs: dict[str, str]) -> str:
    """A sum with the residual, and activations. Each blob may be read only once."""
    if not formula.args:
        if formula.value is not None or formula.text not in blobs:
            raise NotOffered("the epilogue has no form in ncnn's layers here")
        return blobs.pop(formula.text)
    first = _epilogue(model, formula.args[0], blobs)
    if formula.kind == "+":
        return model.layer("BinaryOp", [first, _epilogue(model, formula.args[1], blobs)], {})[0]
    if formula.kind == "leaky_relu" and formula.args[1].value is not None:
        return model.layer("ReLU", [first], {0: float(formula.args[1].value)})[0]
    if formula.kind not in _LAYERS:
        raise NotOffered(f"the epilogue's {formula.kind} has no form in ncnn's layers here")
    kind, settings = _LAYERS[formula.kind]
    return model.layer(kind, [first], settings)[0]


def _build(op: AnyConv | Chain, arrays: Arrays) -> tuple[_NetFiles, dict[str, str], str]:
    """The model, the blob of each input, and that of the output."""
    model = _NetFiles()
    inputs = {t.name: model.layer("Input", [], {})[0] for t in op.inputs() if not t.constant}
    y, residuals = inputs["input"], [inputs.get("residual", "")]
    if isinstance(op, Chain) and (readers := sum(bool(x.residual) for x in op.lowered())):
        y, *residuals = model.layer("Split", [y], {}, 1 + readers)
    for conv, layer in steps(op):
        kind, settings, weight = _convolution(conv, arrays[layer.w.name], layer.groups)
        model.weights += [weight, arrays[layer.bias.name].tobytes() if layer.bias else b""]
        fused = _fused(layer.epilogue)
        (y,) = model.layer(kind, [y], settings | {_BIAS: bool(layer.bias)} | (fused or {}))
        if not fused:
            blobs = {"x": y} | ({"residual": residuals.pop()} if layer.residual else {})
            y = _epilogue(model, layer.epilogue, blobs)
    return model, inputs, y


def _blocked(image: np.ndarray) -> Any:
    """A channels-first image, with its channels in the widest blocks that ncnn would use."""
    lanes = 16 if "avx512f" in host_features() else 8 if "avx" in host_features() else 4
    block = math.gcd(len(image), lanes)
    dense = np.ascontiguousarray(image)  # a matrix only borrows it, so it needs a name
    return _repacked(ncnn.Mat(dense).clone(), block if block >= 4 else 1)


def _repacked(matrix: Any, block: int) -> Any:
    ncnn.convert_packing(matrix, result := ncnn.Mat(), block, ncnn.Option())
    return result


def _caller(net: Any, feeds: list[dict[str, Any]], output: str) -> tuple[Callable[[], None], Any]:
    """A call that runs each image of a batch in turn, and the matrices that then hold results."""
    results = [ncnn.Mat() for _ in feeds]

    def call() -> None:
        for feed, result in zip(feeds, results, strict=True):
            result.release()
            extractor = net.create_extractor()
            extractor.set_blob_allocator(_BLOBS)
            extractor.set_workspace_allocator(_WORKSPACE)
            for blob, image in feed.items():
                extractor.input(blob, image)
            if extractor.extract(output, result, _AS_IT_IS):
                raise RuntimeError("ncnn failed to run the model")

    return call, results


def _run(op: Op, arrays: Arrays, target: Cpu, algorithms: Sequence[str]) -> Run:
    if not isinstance(op, AnyConv | Chain):
        raise NotOffered(f"ncnn is timed on convolutions only, and not on {op.op}")
    if any(tensor.dtype != "float32" for tensor in (*op.inputs(), *op.outputs())):
        raise NotOffered("ncnn is timed in float32 only")
    if not all(layer.constant_weights for layer in op.lowered()):
        raise NotOffered("ncnn is timed with constant weights only")
    if any(conv.rank == 3 or (conv.rank == 1 and conv.transposed) for conv, _ in steps(op)):
        raise NotOffered("ncnn has only a scalar loop for it")  # 1-D is also tried as 2-D
    dense = [conv for conv, layer in steps(op) if conv.rank == 2 and not conv.transposed]
    tiled = any(tuple(conv.kernel) == (3, 3) and max(conv.stride) == 1 for conv in dense)
    if algorithms != _ALGORITHMS and not (dense and (tiled or not algorithms)):
        raise NotOffered  # the choice would change nothing
    model, inputs, output = _build(op, arrays)
    images = {b: arrays[name].transpose(to_channels_first(op.layout)) for name, b in inputs.items()}
    batch = op.lowered()[0].batch
    feeds = [{blob: _blocked(x[n]) for blob, x in images.items()} for n in range(batch)]
    call, results = _caller(model.load(target, algorithms), feeds, output)

    def outputs() -> list[np.ndarray]:
        call()
        found = np.stack([np.array(_repacked(result, 1)) for result in results])
        return [found.transpose(from_channels_first(op.layout))]

    return Run(call, outputs)


WAYS = {
    "its own choice": partial(_run, algorithms=_ALGORITHMS),
    **{name: partial(_run, algorithms=(name,)) for name in _ALGORITHMS},
    "direct": partial(_run, algorithms=()),
}


def sweep(size: int, target: Cpu) -> Callable[[], Any]:
    model, mean, whole = _NetFiles(), 0, 4
    (image,) = model.layer("Input", [], {})
    (output,) = model.layer("Pooling", [image], {mean: 1, whole: 1})
    planes = np.ones((size // 4 // 4096 // 16 * 16, 64, 64), "float32")
    return _caller(model.load(target), [{image: _blocked(planes)}], output)[0]
