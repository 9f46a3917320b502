"""Timing calls as a CUDA graph, in which no library pays more for a launch than another."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import tvm_ffi

from tunecli.core.machine import Gpu
from tunecli.runtime.cuda_driver import checked, driver
from tunecli.targets.cuda.backend import MOST_CALLS, backend

Call = Callable[[], Any]


@cache
def _stream() -> Any:
    return checked(driver().cuStreamCreate(driver().CUstream_flags.CU_STREAM_NON_BLOCKING))


def capture(calls: Call) -> Call:
    """Of our own kernels, on arrays that are not torch's. Gives what replays them."""
    calls()  # the first call allocates scratch
    api, stream = driver(), _stream()
    checked(
        api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    )
    try:
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), int(stream)):
            calls()
    finally:
        graph = checked(api.cuStreamEndCapture(stream))
    ready = checked(api.cuGraphInstantiate(graph, 0))
    checked(api.cuGraphDestroy(graph))

    def replay() -> None:
        checked(api.cuGraphLaunch(ready, 0))

    weakref.finalize(replay, api.cuGraphExecDestroy, ready).atexit = False
    return replay


def clock(capture: Callable[[Call], Call], call: Call, gpu: Gpu) -> Callable[[int], float]:
    """Gives the mean time of so many calls. A call that waits for the GPU cannot be captured,
    and is timed on the stream."""

    @cache
    def graph_of(count: int) -> Call | None:
        def repeated() -> None:
            for _ in range(count):
                call()

        try:
            return capture(repeated)
        except RuntimeError:
            return None

    def time_ms(calls: int) -> float:
        count = min(calls, MOST_CALLS)
        if replay := graph_of(count):
            return backend.time_ms(replay, 1, "warm", gpu) / count
        return backend.time_ms(call, count, "warm", gpu)

    return time_ms
