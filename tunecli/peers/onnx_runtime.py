"""ONNX Runtime: every graph optimisation on, with inputs and outputs bound ahead of the call."""

import os
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import onnxruntime
import psutil

from tunecli.core.errors import InputError
from tunecli.core.machine import Cpu, Target, physical_cores
from tunecli.ops.base import Arrays
from tunecli.peers import (  # noqa: F401  (they register)
    Peer,
    onnx_norms,
    onnx_sampling,
    onnx_tensor,
)
from tunecli.peers.onnx_graph import element_type, streaming, ways

VERSION = onnxruntime.__version__
_ON_GPU = "CUDAExecutionProvider"


def set_up(peer: Peer, target: Target) -> None:
    onnxruntime.disable_telemetry_events()
    if not isinstance(target, Cpu):
        if _ON_GPU not in onnxruntime.get_available_providers():
            raise InputError(
                f"onnxruntime {VERSION} cannot use the GPU: install onnxruntime-gpu in its place"
            )
        onnxruntime.preload_dlls()  # finds cuDNN in NVIDIA's Python packages
        return
    # One pool for all sessions: an idle session's own would spin beside the one being timed.
    onnxruntime.set_global_thread_pool_sizes(target.threads, 1)


@cache
def _pin_threads() -> None:
    """The shared pool, which starts with the first session, has no setting for this in Python."""
    threads = sorted(thread.id for thread in psutil.Process().threads())
    for thread, core in zip(threads, cycle(physical_cores())):
        os.sched_setaffinity(thread, core)


def _session(model: bytes | Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    _pin_threads()
    return session


def _gpu_session(path: Path, tf32: bool) -> Any:
    """It would go on with the CPU where its CUDA libraries fail, and that time would mislead."""
    options = {"use_tf32": int(tf32), "cudnn_conv_algo_search": "EXHAUSTIVE"}
    session = onnxruntime.InferenceSession(path, providers=[(_ON_GPU, options)])
    if _ON_GPU not in session.get_providers():
        raise RuntimeError("it could not load CUDA or cuDNN")
    session.disable_fallback()
    return session


def open_model(path: Path, feeds: Arrays, target: Target, own_precision: bool) -> Callable[[], Any]:
    session = _session(path) if isinstance(target, Cpu) else _gpu_session(path, own_precision)
    return partial(session.run, None, feeds)


def compile_model(model: bytes, feeds: Arrays, outputs: Arrays, target: Cpu) -> Callable[[], Any]:
    session = _session(model)
    binding = session.io_binding()
    for bind, arrays in (binding.bind_input, feeds), (binding.bind_output, outputs):
        for name, a in arrays.items():
            bind(name, "cpu", 0, element_type(a.dtype.name), a.shape, a.ctypes.data)
    binding.memory = feeds, outputs  # it holds only their addresses
    return partial(session.run_with_iobinding, binding)


WAYS = ways(compile_model)
MODEL_WAYS = {"run": open_model}
sweep = partial(streaming, compile_model)
