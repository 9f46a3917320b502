"""The analytic model that all CUDA templates share, in cycles of a multiprocessor."""

import math

from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import ceil_div


def resident_blocks(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor holds at once."""
    warps = ceil_div(threads, 32)
    by_registers = 4 * (16384 // (32 * registers)) // warps  # each quarter has its own file
    by_shared = (gpu.shared_bytes + 1024) // (shared_bytes + 1024)
    return min(by_registers, by_shared, 48 // warps, 16)


def overlapped(gpu: Gpu, *cycles: float) -> float:
    """Work on different units hides behind the slowest, but never entirely."""
    return sum(c**gpu.profile.overlap for c in cycles) ** (1 / gpu.profile.overlap)


def memory_cycles(gpu: Gpu, moved_bytes: float, live_bytes: float) -> float:
    """To move so much, when a call touches `live_bytes` in all."""
    costs = gpu.profile
    missed = min(1.0, max(float(gpu.cold), live_bytes / gpu.l2_bytes - costs.cached_share))
    per_byte = missed / costs.memory_bytes_per_cycle + (1 - missed) / costs.l2_bytes_per_cycle
    return moved_bytes * per_byte / gpu.multiprocessors


def grid_cycles(
    gpu: Gpu, blocks: int, resident: int, busy: float, alone: float, memory: float
) -> float:
    """A launch whose blocks each keep a multiprocessor `busy`, and take `alone` by themselves."""
    costs, each = gpu.profile, ceil_div(blocks, gpu.multiprocessors)
    rounds = max(1.0, each / resident)
    waiting = (rounds + math.ceil(rounds)) / 2 * alone
    return costs.launch_cycles + overlapped(
        gpu, each * (busy + costs.block_cycles), waiting, memory
    )


def copy_cycles(gpu: Gpu, moved_bytes: float, live_bytes: float) -> float:
    return gpu.profile.copy_cycles + memory_cycles(gpu, moved_bytes, live_bytes)


def tensor_bytes(layer: Layer) -> tuple[int, int]:
    """Of the layer's input and output."""
    images = layer.batch * layer.groups
    return (
        images * layer.in_channels * math.prod(layer.in_size) * ITEM_BYTES[layer.x.dtype],
        images * layer.out_channels * math.prod(layer.out_size) * ITEM_BYTES[layer.y.dtype],
    )
