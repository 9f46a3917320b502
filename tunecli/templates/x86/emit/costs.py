"""What instructions and memory cost, roughly. Estimates only rank configs; trials decide."""

import math

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer

# These also decide how kernels cut their work into pieces, so they are no part of a CPU's profile.
LAUNCH_CYCLES = 5000  # to start and join the threads once
FMAS_PER_CYCLE = 2
FMA_LATENCY = 4
L2_BYTES_PER_CYCLE = 48
_L1_WAYS, _L1_WAY_BYTES = 8, 4096
LINE_BYTES, PAGE_BYTES = 64, 4096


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


def share(value: float) -> float:
    """Held between 0 and 1."""
    return 0.0 if value < 0 else 1.0 if value > 1 else value


def past_l2(cpu: Cpu, own_bytes: float) -> float:
    """The share of a core's data that its L2 does not keep."""
    price = cpu.profile
    return share(price.l2_loss * (own_bytes / cpu.l2_bytes - price.l2_kept))


def stream_cycles(cpu: Cpu, moved_bytes: float, own_bytes: float, all_bytes: float) -> float:
    """For one core to move `moved_bytes`, cycling through `own_bytes` of all cores' `all_bytes`."""
    if own_bytes < 0.7 * cpu.l1_bytes:
        return 0.0
    price = cpu.profile
    past_l3 = share(price.l3_loss * (all_bytes / cpu.l3_bytes - price.l3_kept))
    slower = price.l3_byte - price.l2_byte + past_l3 * (price.memory_byte - price.l3_byte)
    return moved_bytes * (price.l2_byte + past_l2(cpu, own_bytes) * slower)


def cold_cycles(cpu: Cpu, weight_bytes: float) -> float:
    """The least that one core's weights cost where they come from memory at every call."""
    return weight_bytes * cpu.profile.cold_byte if cpu.cold else 0.0


def packing_cycles(layer: Layer, weight_bytes: float) -> float:
    """For one core's packed weights, where they change with every call."""
    per_line = 8 if layer.w.outer == 1 else 16  # other layouts are gathered lane by lane
    return 0.0 if layer.constant_weights else LAUNCH_CYCLES + weight_bytes / 64 * per_line


def overlapped(cpu: Cpu, compute_cycles: float, memory_cycles: float) -> float:
    """Memory hides behind arithmetic, but never wholly."""
    shorter, longer = sorted([compute_cycles, memory_cycles])
    return longer + cpu.profile.unhidden * shorter


def in_ms(cpu: Cpu, cycles: float) -> float:
    return cycles / cpu.profile.cycles_per_ms


def estimate(
    cpu: Cpu, compute_cycles: float, memory_cycles: float, extra_cycles: float = 0
) -> dict[str, float]:
    """A space's model of one threaded pass. `extra_cycles` overlap with nothing."""
    cycles = overlapped(cpu, compute_cycles, memory_cycles) + cpu.profile.launch + extra_cycles
    return {
        "estimate_ms": in_ms(cpu, cycles),
        "compute_ms": in_ms(cpu, compute_cycles),
        "memory_ms": in_ms(cpu, memory_cycles),
    }
