"""What a product needs of the GPU, and how long it should take."""

import math

from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.launch import MOST_ELEMENTS
from tunecli.templates.cuda.product.plan import Plan
from tunecli.templates.cuda.product.relay import RelayedProduct
from tunecli.templates.cuda.product.relay_estimate import relayed_cycles
from tunecli.templates.tir import ceil_div


def within_limits(p: Plan, gpu: Gpu) -> bool:
    return (
        p.fetchers % max(32, p.lanes) == 0
        and p.threads <= 512
        and p.fits_registers
        and p.shared_bytes <= gpu.shared_bytes
        and cost.resident_blocks(gpu, p.threads, p.registers, p.shared_bytes) > 0
        and max(p.weights, p.partial_sums) < MOST_ELEMENTS
    )


def has_no_idle_part(p: Plan) -> bool:
    return (p.split - 1) * p.steps < p.all_steps and p.ahead <= max(p.steps, 1)


def resident(p: Plan, gpu: Gpu) -> int:
    """The blocks that a multiprocessor should hold: no more than the grid has for it."""
    most = cost.resident_blocks(gpu, p.threads, p.registers, p.shared_bytes)
    return min(most, ceil_div(p.blocks, gpu.multiprocessors))


def product_model(p: Plan, gpu: Gpu, packs: bool, other_bytes: int = 0) -> dict[str, float]:
    """`other_bytes` are touched by the call's other kernels."""
    e, layer, item, held = p.engine, p.layer, ITEM_BYTES[p.layer.x.dtype], resident(p, gpu)
    share = math.prod(a.window.kernel / a.taps / a.phases for a in p.shape.walks)
    steps = max(1.0, p.steps * share)  # a block's, on average
    x_bytes, y_bytes = cost.tensor_bytes(layer)
    parts = 4 * p.partial_sums
    scattered = layer.y.channel != 1 and p.shape.phases > 1
    moved = (
        x_bytes
        + p.weights * item
        + (parts or y_bytes * (gpu.profile.scattered if scattered else 1))
    )
    live = x_bytes + p.weights * item + parts + y_bytes + other_bytes
    launch_cycles = relayed_cycles if isinstance(p, RelayedProduct) else _lockstep_cycles
    cycles = launch_cycles(p, gpu, steps, cost.memory_cycles(gpu, moved, live))
    if parts:
        cycles += cost.copy_cycles(gpu, parts + y_bytes, live)
    if packs:
        cycles += cost.copy_cycles(gpu, 4 * p.weights * item, live)
    padded = p.row_tiles * e.rows * p.column_tiles * e.columns * p.steps * p.split * e.depth
    return {
        "estimate_ms": cycles / gpu.profile.cycles_per_ms,
        "waves": p.blocks / gpu.multiprocessors / held,
        "resident_warps": held * e.threads / 32,
        "steps": steps,
        "padding": padded / (p.shape.rows * layer.out_channels * p.shape.depth),
        "intensity": e.rows * e.columns / (e.rows + e.columns),
        "shared_bytes": p.shared_bytes,
    }


def _lockstep_cycles(p: Plan, gpu: Gpu, steps: float, memory: float) -> float:
    e, layer, item = p.engine, p.layer, ITEM_BYTES[p.layer.x.dtype]
    warps, held, costs = e.threads / 32, resident(p, gpu), gpu.profile
    arithmetic, shared = (len(p.shape.shifts) * n for n in e.cycles(gpu))

    # One step. Strided channels cost a 32-byte sector for each element.
    sector = 1 if layer.x.channel == 1 else 32 // item
    input_bytes, weight_bytes = e.planes * p.input_rows * e.depth * item, p.weight_tile * item
    copies = e.planes * p.passes + weight_bytes / 16 / e.threads
    overhead = costs.product_step_instructions + costs.product_copy_instructions * copies
    shared += (input_bytes * max(sector, 4 / p.shape.vector / item * 2) + weight_bytes) / 128
    fetched = input_bytes * sector**0.5 + weight_bytes
    issue = overhead * warps / 4
    busy = cost.overlapped(
        gpu,
        arithmetic + issue * (not e.in_flight),
        issue,
        shared,
        fetched / costs.product_fetch_bytes_per_cycle,
    )
    lone = overhead * costs.product_dependent_cycles + costs.product_barrier_cycles
    if not e.in_flight:
        lone += arithmetic * 4 / min(warps, 4) * costs.product_lone_warp_cycles
    arrival = (costs.latency_cycles + fetched * costs.product_arrival_cycles_per_byte) / p.ahead
    alone = cost.overlapped(gpu, lone, arithmetic * e.in_flight, arrival)

    # Before and after the steps.
    sums = e.rows * e.columns * e.slices * e.outputs / e.threads
    ends = costs.product_row_instructions * (1 + p.passes * any(a.padded for a in p.shape.walks))
    ends += sums * (
        costs.product_finish_instructions + costs.product_staged_instructions * p.staged
    )

    common_bytes = p.blocks * steps * fetched + 4 * p.partial_sums
    memory = max(memory, common_bytes / gpu.multiprocessors / costs.product_common_bytes_per_cycle)
    block_alone = (
        steps * alone + ends * costs.product_dependent_cycles + costs.product_first_step_cycles
    )
    busy = steps * busy + ends * warps / 4
    return cost.grid_cycles(gpu, p.blocks, held, busy, block_alone, memory)
