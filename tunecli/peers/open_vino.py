"""OpenVINO: tuned for latency, in the workload's own precision, on memory shared with NumPy."""

from collections.abc import Callable
from functools import cache, partial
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
from tunecli.peers.base import Unsupported
from tunecli.peers.onnx_graph import streaming, ways

VERSION = openvino.__version__.partition("-")[0]
_core = cache(openvino.Core)


def set_up(peer: Peer, target: Cpu) -> None:
    _core().get_versions("CPU")  # loads the plugin


def _shared(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return openvino.Tensor(array.view("uint16"), list(array.shape), openvino.Type.bf16)
    return openvino.Tensor(array, shared_memory=True)


def compile_model(model: bytes, feeds: Arrays, outputs: Arrays, target: Cpu) -> Callable[[], Any]:
    dtypes = {array.dtype.name for array in outputs.values()}
    if "float64" in dtypes:
        raise Unsupported("OpenVINO would compute float64 in float32")
    precision = "bf16" if "bfloat16" in dtypes else "f16" if "float16" in dtypes else "f32"
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,  # left alone, it turns float32 into bfloat16
        "INFERENCE_NUM_THREADS": target.threads,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": True,
    }
    compiled = _core().compile_model(_core().read_model(model), "CPU", settings)
    request = compiled.create_infer_request()
    for name, array in (feeds | outputs).items():
        request.set_tensor(name, _shared(array))
    request.memory = feeds, outputs  # it holds only their addresses
    # The compiled class's own method: the Python wrapper's spends some 20 µs on arguments.
    return partial(super(openvino.InferRequest, request).infer, {}, True, False)


WAYS = ways(compile_model)
sweep = partial(streaming, compile_model)
