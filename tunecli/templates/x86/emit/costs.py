"""What instructions and memory cost, roughly. Estimates only rank configs; trials decide."""

import math

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer

CYCLES_PER_MS = 4.15e6
LAUNCH_CYCLES = 5000  # to start and join the threads once
FMAS_PER_CYCLE = 2
FMA_LATENCY = 4
L2_BYTES_PER_CYCLE = 48
CROWDED_LOAD_CYCLES = 4  # where `crowding` is 1
_L1_WAYS, _L1_WAY_BYTES = 8, 4096


def step_cycles(rows: int, vectors: int, tiles: int = 1) -> float:
    """One step of a register tile: bound by multiplies, by loads, or by one multiply's latency.

    Where several `tiles` take steps in turn, each hides the others' latency.
    """
    multiplies, loads = rows * vectors / FMAS_PER_CYCLE, (rows + vectors) / 2
    return max(multiplies, loads, FMA_LATENCY / tiles) + 0.05 * loads


def multiply_cycles(layer: Layer, lanes: int) -> float:
    """The least that one core needs for a layer's plain sum."""
    return layer.flops / 2 / lanes / FMAS_PER_CYCLE


def streams(cpu: Cpu, layer: Layer) -> bool:
    """Whether the output is so large that little of it would stay in the caches for its reader."""
    outputs = layer.batch * layer.groups * layer.out_channels * math.prod(layer.out_size)
    return usual(outputs) * ITEM_BYTES[layer.y.dtype] > 0.75 * cpu.l3_bytes


def crowding(lines: float, pitch_bytes: int) -> float:
    """From 0 to 1: how many of these cache lines, so far apart, push each other out of L1."""
    sets = _L1_WAY_BYTES // max(64, math.gcd(pitch_bytes, _L1_WAY_BYTES))
    return min(1.0, max(0.0, lines / sets / _L1_WAYS - 1) / 2)


def past_l2(cpu: Cpu, own_bytes: float) -> float:
    """The share of a core's data that its L2 does not keep."""
    return min(1.0, max(0.0, own_bytes / cpu.l2_bytes - 0.5))


def stream_cycles(cpu: Cpu, moved_bytes: float, own_bytes: float, all_bytes: float) -> float:
    """For one core to move `moved_bytes`, cycling through `own_bytes` of all cores' `all_bytes`."""
    if own_bytes < 0.7 * cpu.l1_bytes:
        return 0.0
    past_l3 = min(1.0, max(0.0, 1.4 * (all_bytes / cpu.l3_bytes - 0.5)))
    slower = 1 / 22 - 1 / L2_BYTES_PER_CYCLE + past_l3 * (1 / 9 - 1 / 22)
    return moved_bytes * (1 / L2_BYTES_PER_CYCLE + past_l2(cpu, own_bytes) * slower)


def cold_cycles(cpu: Cpu, weight_bytes: float) -> float:
    """The least that one core's weights cost where they come from memory at every call."""
    return weight_bytes / 6 * cpu.cold


def packing_cycles(layer: Layer, weight_bytes: float) -> float:
    """For one core's packed weights, where they change with every call."""
    per_line = 8 if layer.w.outer == 1 else 16  # other layouts are gathered lane by lane
    return 0.0 if layer.constant_weights else LAUNCH_CYCLES + weight_bytes / 64 * per_line


def overlapped(compute_cycles: float, memory_cycles: float) -> float:
    """Memory hides behind arithmetic, but never wholly."""
    return max(compute_cycles, memory_cycles) + 0.25 * min(compute_cycles, memory_cycles)


def estimate(
    compute_cycles: float, memory_cycles: float, extra_cycles: float = 0
) -> dict[str, float]:
    """A space's model of one threaded pass. `extra_cycles` overlap with nothing."""
    cycles = overlapped(compute_cycles, memory_cycles) + LAUNCH_CYCLES + extra_cycles
    return {
        "estimate_ms": cycles / CYCLES_PER_MS,
        "compute_ms": compute_cycles / CYCLES_PER_MS,
        "memory_ms": memory_cycles / CYCLES_PER_MS,
    }
