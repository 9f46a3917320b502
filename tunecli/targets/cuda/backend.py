"""Compiling for NVIDIA GPUs, and timing on one by device events."""

import ctypes
import hashlib
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunecli.core.errors import InputError, suggest
from tunecli.core.machine import Gpu, Machine
from tunecli.core.records import Cache
from tunecli.core.tensors import numpy_dtype
from tunecli.runtime.cuda import CudaKernel, DeviceArray
from tunecli.runtime.cuda_driver import NoGpu, checked, device_facts, driver, load_runtime
from tunecli.targets.backend import Backend, Compiled, Rejected
from tunecli.targets.cuda import compiler
from tunecli.targets.cuda.image import DeviceImage
from tunecli.templates.base import Program

# Where no such GPU is at hand, a typical one: multiprocessors, KiB for a block, MiB of L2.
_TYPICAL = {
    "sm_80": (108, 163, 40),
    "sm_86": (84, 99, 6),
    "sm_87": (16, 163, 4),
    "sm_89": (128, 99, 72),
    "sm_90": (132, 227, 50),
    "sm_100": (148, 227, 126),
    "sm_103": (148, 227, 126),
    "sm_110": (20, 227, 32),
    "sm_120": (170, 99, 96),
    "sm_121": (48, 99, 24),
}
_ANY_OTHER = _TYPICAL["sm_86"]  # no GPU from sm_80 on gives a block less shared memory
_LEAST_MAJOR = 8  # for cp.async
MOST_CALLS = 50  # in one burst; the driver's queue holds only about a thousand launches


class Cuda(Backend):
    def describe(self, arch: str | None, threads: int | None) -> Gpu:
        compiler.compiler()
        try:
            found = device_facts()
        except NoGpu as error:
            if not arch:
                remedy = "without one, `tunecli check --target cuda:sm_90` still compiles"
                raise InputError(f"--target cuda needs a GPU, and {error}; {remedy}") from None
            found = {}
        if found and arch in (None, found["arch"]):
            if found["major"] < _LEAST_MAJOR:
                raise InputError(
                    f"the {found['name']} is {found['arch']}; tunecli needs sm_80 or later"
                )
            load_runtime()
            machine = Machine("cuda", found["arch"], found["name"], 1, tvm.__version__)
            limits = (found[key] for key in ("multiprocessors", "shared_bytes", "l2_bytes"))
            return Gpu(machine, True, *limits)
        known = [f"sm_{n}" for n in compiler.capabilities() if n >= 10 * _LEAST_MAJOR]
        if not arch or arch not in known:
            raise InputError(f"unknown GPU in --target cuda:{arch}: {suggest(arch, known)}")
        multiprocessors, shared_kib, l2_mib = _TYPICAL.get(arch, _ANY_OTHER)
        machine = Machine("cuda", arch, f"any {arch}", 1, tvm.__version__)
        return Gpu(machine, False, multiprocessors, shared_kib << 10, l2_mib << 20)

    def compile(self, program: Program, target: Gpu) -> Compiled:
        image, resources = DeviceImage.build(program, target)
        if (spilled := resources["spill_bytes"]) and not getattr(program, "may_spill", False):
            raise Rejected(f"{spilled} bytes spill from {resources['registers']} registers")
        made_from = f"{compiler.OPTIONS}{image.source}{image.host}"
        code = hashlib.sha256(made_from.encode()).hexdigest()[:16]
        return Compiled(image, program.signature, code, resources)

    def listing(self, compiled: Compiled, form: str) -> str:
        image = compiled.module
        return compiler.disassemble(image.cubin) if form == "asm" else image.source

    def save(self, compiled: Compiled, target: Gpu, path: Path) -> dict[str, Any]:
        compiled.module.save(path)
        return {"resources": compiled.resources}

    def kernel(self, compiled: Compiled, target: Gpu) -> CudaKernel:
        return CudaKernel(compiled.module.load(), compiled.signature)

    def upload(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray.of(array)

    def download(self, array: Any) -> np.ndarray:
        return array.mirrored()

    def fill(self, array: Any, value: float) -> None:
        item = np.array(value, numpy_dtype(array.dtype))
        pattern = np.resize(item.reshape(1).view(f"u{min(item.itemsize, 4)}"), 2)
        # Of a wider item, the upper half twice: that is still a NaN, or an unlikely integer.
        memset = getattr(driver(), f"cuMemsetD{8 * pattern.itemsize}")
        checked(memset(array.data_ptr(), int(pattern[1]), array.nbytes // pattern.itemsize))

    def time_ms(self, call: Callable[[], Any], calls: int, cache: Cache, target: Gpu) -> float:
        if cache == "warm":
            calls = min(calls, MOST_CALLS)
            return _stopwatch().burst_ms(call, call, calls) / calls
        evict = _evictor(target)
        return sum(_stopwatch().burst_ms(evict, call, 1) for _ in range(calls)) / calls

    def roofline(self, target: Gpu) -> dict[str, float]:
        """The nominal float32 peak and memory bandwidth, from the device's clocks."""
        found, lanes = device_facts(), 64 if target.capability == 80 else 128
        return {
            "gflops": round(2 * lanes * target.multiprocessors * found["clock_khz"] / 1e6, 1),
            "gbytes_per_s": round(2 * found["bus_bits"] / 8 * found["memory_khz"] / 1e6, 1),
        }


backend = Cuda()


@cache
def _evictor(gpu: Gpu) -> Callable[[], None]:
    lines = DeviceArray([gpu.l2_bytes], "int32")
    return lambda: backend.fill(lines, 0)


class _Stopwatch:
    """Holds the stream back while a burst is queued, so that it times the GPU and not Python."""

    def __init__(self) -> None:
        self._context = DeviceArray([1], "uint8")  # the driver's calls need one to be current
        self._start, self._stop = (checked(driver().cuEventCreate(0)) for _ in range(2))
        # cuda-bindings 13.0 wraps a host function in a callback of its own, which may hold
        # Python's lock. Nothing could be queued during such a sleep.
        self._queue_on_host = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        self._sleep = ctypes.CDLL(None).usleep
        self._call_us = 20.0  # to queue one call, as last seen

    def burst_ms(self, before: Callable[[], Any], call: Callable[[], Any], calls: int) -> float:
        api, stream = driver(), 0
        for margin in 1.5, 3, 10:  # a call that waits for the GPU can never be queued in time
            hold_us = int(margin * (self._call_us * (calls + 1) + 50))
            started = time.perf_counter()
            self._queue_on_host(None, self._sleep, ctypes.c_void_p(hold_us))
            before()
            checked(api.cuEventRecord(self._start, stream))
            for _ in range(calls):
                call()
            checked(api.cuEventRecord(self._stop, stream))
            in_time = api.cuEventQuery(self._start)[0] == api.CUresult.CUDA_ERROR_NOT_READY
            self._call_us = min(500.0, (time.perf_counter() - started) * 1e6 / (calls + 1))
            checked(api.cuEventSynchronize(self._stop))  # a fault before this shows here
            if in_time:
                break
        return checked(api.cuEventElapsedTime(self._start, self._stop))


_stopwatch = cache(_Stopwatch)
