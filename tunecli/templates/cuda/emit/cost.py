"""The analytic model that all CUDA templates share, in cycles of a multiprocessor.

The constants were fitted to timings on an H100. Elsewhere they still rank configs sensibly.
"""

import math

from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import ceil_div

CYCLES_PER_MS = 1.98e6
LAUNCH_CYCLES = 1780.0
LATENCY_CYCLES = 144.0  # of a load from L2
L2_BYTES_PER_CYCLE = 15.9  # for each multiprocessor
MEMORY_BYTES_PER_CYCLE = 11.4
SCATTERED = 13.0  # times as long, to write values that each take a sector of their own
CACHED_SHARE = 0.354  # of L2, that a call may touch before it starts to miss
OVERLAP = 2.76
COPY_CYCLES = 1780.0  # for a launch that moves next to nothing
BLOCK_CYCLES = 8.91  # to start a block


def resident_blocks(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor holds at once."""
    warps = ceil_div(threads, 32)
    by_registers = 4 * (16384 // (32 * registers)) // warps  # each quarter has its own file
    by_shared = (gpu.shared_bytes + 1024) // (shared_bytes + 1024)
    return min(by_registers, by_shared, 48 // warps, 16)


def overlapped(*cycles: float) -> float:
    """Work on different units hides behind the slowest, but never entirely."""
    return sum(c**OVERLAP for c in cycles) ** (1 / OVERLAP)


def memory_cycles(gpu: Gpu, moved_bytes: float, live_bytes: float) -> float:
    """To move so much, when a call touches `live_bytes` in all."""
    missed = min(1.0, max(float(gpu.cold), live_bytes / gpu.l2_bytes - CACHED_SHARE))
    per_byte = missed / MEMORY_BYTES_PER_CYCLE + (1 - missed) / L2_BYTES_PER_CYCLE
    return moved_bytes * per_byte / gpu.multiprocessors


def grid_cycles(
    gpu: Gpu, blocks: int, resident: int, busy: float, alone: float, memory: float
) -> float:
    """A launch whose blocks each keep a multiprocessor `busy`, and take `alone` by themselves."""
    each = ceil_div(blocks, gpu.multiprocessors)
    rounds = max(1.0, each / resident)
    waiting = (rounds + math.ceil(rounds)) / 2 * alone
    return LAUNCH_CYCLES + overlapped(each * (busy + BLOCK_CYCLES), waiting, memory)


def copy_cycles(gpu: Gpu, moved_bytes: float, live_bytes: float) -> float:
    return COPY_CYCLES + memory_cycles(gpu, moved_bytes, live_bytes)


def tensor_bytes(layer: Layer) -> tuple[int, int]:
    """Of the layer's input and output."""
    images = layer.batch * layer.groups
    return (
        images * layer.in_channels * math.prod(layer.in_size) * ITEM_BYTES[layer.x.dtype],
        images * layer.out_channels * math.prod(layer.out_size) * ITEM_BYTES[layer.y.dtype],
    )
