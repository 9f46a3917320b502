"""OpenVINO: tuned for latency, in the workload's own precision, on memory shared with NumPy."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from tunecli.core.machine import Cpu
from tunecli.ops.base import Arrays
from tunecli.peers import (  # noqa: F401  (they register)
    Peer,
    onnx_norms,
    onnx_sampling,
    onnx_tensor,
)
from tunecli.peers.base import NotOffered
from tunecli.peers.onnx_graph import streaming, ways

VERSION = openvino.__version__.partition("-")[0]
_core = cache(openvino.Core)


def set_up(peer: Peer, target: Cpu) -> None:
    _core().get_versions("CPU")  # loads the plugin


def _shared(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return openvino.Tensor(array.view("uint16"), list(array.shape), openvino.Type.bf16)
    return openvino.Tensor(array, shared_memory=True)


def _compiled(model: Any, target: Cpu, precision: Any) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,  # left alone, it turns float32 into bfloat16
        "INFERENCE_NUM_THREADS": target.threads,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": True,
    }
    return _core().compile_model(model, "CPU", settings)


def open_model(
    path: Path, feeds: Arrays, target: Cpu, own_precision: bool, fixed: bool
) -> Callable[[], Any]:
    precision = _core().get_property("CPU", "INFERENCE_PRECISION_HINT") if own_precision else "f32"
    if own_precision and precision == openvino.Type.f32:
        raise NotOffered("its default is float32")
    model = _core().read_model(path)
    # It drops an input that nothing reads.
    feeds = {name: x for name, x in feeds.items() if any(name in p.names for p in model.inputs)}
    if fixed:
        model.reshape({name: list(x.shape) for name, x in feeds.items()})
    elif not model.is_dynamic():
        raise NotOffered("it cannot run this model")
    request = _compiled(model, target, precision).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def compile_model(model: bytes, feeds: Arrays, outputs: Arrays, target: Cpu) -> Callable[[], Any]:
    dtypes = {array.dtype.name for array in outputs.values()}
    if "float64" in dtypes:
        raise NotOffered("OpenVINO would compute float64 in float32")
    precision = "bf16" if "bfloat16" in dtypes else "f16" if "float16" in dtypes else "f32"
    compiled = _compiled(_core().read_model(model), target, precision)
    request = compiled.create_infer_request()
    for name, array in (feeds | outputs).items():
        request.set_tensor(name, _shared(array))
    request.memory = feeds, outputs  # it holds only their addresses
    # The compiled class's own method: the Python wrapper's spends some 20 µs on arguments.
    return partial(super(openvino.InferRequest, request).infer, {}, True, False)


WAYS = ways(compile_model)
MODEL_WAYS = {
    "any size": partial(open_model, fixed=False),
    "fixed sizes": partial(open_model, fixed=True),
}
sweep = partial(streaming, compile_model)
