"""ONNX Runtime: every graph optimisation on, with inputs and outputs bound ahead of the call."""

import os
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import onnxruntime
import psutil

from tunecli.core.machine import Cpu, physical_cores
from tunecli.ops.base import Arrays
from tunecli.peers import (  # noqa: F401  (they register)
    Peer,
    onnx_norms,
    onnx_sampling,
    onnx_tensor,
)
from tunecli.peers.onnx_graph import element_type, streaming, ways

VERSION = onnxruntime.__version__


def set_up(peer: Peer, target: Cpu) -> None:
    onnxruntime.disable_telemetry_events()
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


def open_model(path: Path, feeds: Arrays, target: Cpu, own_precision: bool) -> Callable[[], Any]:
    return partial(_session(path).run, None, feeds)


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
