"""Fixed kernels that measure the machine: its roofline, costs and drift. Runs in workers."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import add
from typing import Any

from tunecli.core.machine import Cpu, Target
from tunecli.core.profiles import MEASURED
from tunecli.core.tensors import Signature, Tensor
from tunecli.measure.timing import take_samples
from tunecli.targets.backend import backend_for
from tunecli.templates.base import Program
from tunecli.templates.step import Step
from tunecli.templates.x86.emit.costs import FMAS_PER_CYCLE
from tunecli.templates.x86.emit.frame import Frame, Function, cache_sweep
from tunecli.templates.x86.emit.vector import lanes_of

_CHAINS = 12  # independent sums: more than two pipes of latency 5 can keep busy
_STEPS = 1 << 18  # about half a millisecond
_MOST_SWEPT_BYTES = 512 << 20
_ROOF_MS = 25.0
_LAUNCHES = 256
_UNDISTURBED = 0.85  # of the cores' time, which a measurement must have had


@dataclass(frozen=True)
class Probe:
    call: Callable[[], Any]
    work: int  # flops or bytes, in one call
    unit: str  # of the work per nanosecond


class _MultiplyAdds(Step):
    def reserve(self, frame: Frame) -> None:
        lanes = lanes_of(frame.cpu, "float32")
        frame.reserve("values", "float32", lanes * (_CHAINS + 1), "packed")
        frame.reserve("total", "float32", lanes, "private")

    def run(self, f: Function) -> None:
        lanes = lanes_of(f.cpu, "float32")
        with f.parallel(f.threads):
            values = f.memory("values")  # zeros, but the compiler cannot know it
            factor = f.let(f.load(values, lanes * _CHAINS, lanes))
            sums = [f.variable(f.load(values, lanes * i, lanes)) for i in range(_CHAINS)]
            with f.loop(_STEPS):
                for each in sums:
                    each.value = f.fma(each.value, factor, factor)
            f.store(f.memory("total"), 0, reduce(add, (each.value for each in sums)))


class _Launches(Step):
    def reserve(self, frame: Frame) -> None:
        frame.reserve("mark", "float32", 1, "private")

    def run(self, f: Function) -> None:
        with f.loop(_LAUNCHES), f.parallel(f.threads):
            f.write(f.memory("mark"), 0, f.const(0, "float32"))


def _program(cpu: Cpu, step: Step) -> Program:
    return Frame(cpu, [Tensor("seeds", (1,), "uint8", constant=True)], ()).program([step])


def _launcher(cpu: Cpu, program: Program) -> Callable[[], Any]:
    from tunecli.runtime.kernel import Kernel  # in the parent, it would import torch

    module, signature = backend_for(cpu.kind).compile(program, cpu).module, program.signature
    kernel = Kernel(module, Signature((), (), True, 0, 0, signature.thread_bytes), cpu.threads)
    return partial(kernel.launch, module["main"], [kernel.allocate(signature.packed_bytes)])


@cache
def probes(target: Target) -> dict[str, Probe]:
    """By name. One keeps the multiply-add units busy; one reads and writes memory."""
    if not isinstance(target, Cpu):
        return {}
    flops = 2 * lanes_of(target, "float32") * _CHAINS * _STEPS * target.threads
    size = min(2 * target.beyond_caches_bytes, _MOST_SWEPT_BYTES)
    return {
        "compute": Probe(_launcher(target, _program(target, _MultiplyAdds())), flops, "gflops"),
        "memory": Probe(_launcher(target, cache_sweep(target, size)), 2 * size, "gbytes_per_s"),
    }


def measure_roofline(target: Target) -> dict[str, float] | None:
    """The float32 peak as `gflops`, and memory's as `gbytes_per_s`. None where they are unknown."""
    backend = backend_for(target.kind)
    if not target.runnable:
        return None
    if own := getattr(backend, "roofline", None):
        return own(target)
    rates = {p.unit: p.work / _least_ms(p.call, target) / 1e6 for p in probes(target).values()}
    return {unit: round(rate, 1) for unit, rate in rates.items()} or None


def measure_constants(cpu: Cpu) -> dict[str, float] | None:
    """Those of a profile that need no fit, or None while other programs keep the cores busy."""
    compute, memory = probes(cpu)["compute"], probes(cpu)["memory"]
    started_s, used_s = time.monotonic(), time.process_time()
    cycles_per_ms = _CHAINS * _STEPS / FMAS_PER_CYCLE / _least_ms(compute.call, cpu)
    if time.process_time() - used_s < _UNDISTURBED * cpu.threads * (time.monotonic() - started_s):
        return None
    launch_ms = _least_ms(_launcher(cpu, _program(cpu, _Launches())), cpu) / _LAUNCHES
    byte_ms = _least_ms(memory.call, cpu) / (memory.work / cpu.threads)
    found = cycles_per_ms, launch_ms * cycles_per_ms, byte_ms * cycles_per_ms
    return {name: float(f"{value:.2g}") for name, value in zip(MEASURED, found, strict=True)}


def _least_ms(call: Callable[[], Any], target: Target) -> float:
    call()
    clock = partial(backend_for(target.kind).time_ms, call, cache="warm", target=target)
    return min(take_samples(clock, _ROOF_MS))
