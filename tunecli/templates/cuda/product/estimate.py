"""What a product needs of the GPU, and how long it should take."""

import math

from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import MOST_ELEMENTS
from tunecli.templates.cuda.product.plan import Plan
from tunecli.templates.cuda.product.relay import RelayedProduct
from tunecli.templates.cuda.product.relay_estimate import relayed_cycles
from tunecli.templates.tir import ceil_div

STEP_INSTRUCTIONS = 34.1  # of each warp, besides its copies and arithmetic
COPY_INSTRUCTIONS = 8.06
ROW_INSTRUCTIONS = 94.8  # to locate one row
FINISH_INSTRUCTIONS = 12.9  # for each sum
STAGED_INSTRUCTIONS = 7.57
LONE_WARP_CYCLES = 0.809  # for each cycle of arithmetic, with no other warp to fill the gaps
DEPENDENT_CYCLES = 0.471  # for each instruction of index arithmetic
FIRST_STEP_CYCLES = 1130.0
ARRIVAL_CYCLES_PER_BYTE = 0.0279
BARRIER_CYCLES = 231.0
COMMON_BYTES_PER_CYCLE = 58.0  # from L2 into each multiprocessor, when all are fetching
FETCH_BYTES_PER_CYCLE = 60.5  # from L2 into one multiprocessor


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
    moved = x_bytes + p.weights * item + (parts or y_bytes * (cost.SCATTERED if scattered else 1))
    live = x_bytes + p.weights * item + parts + y_bytes + other_bytes
    launch_cycles = relayed_cycles if isinstance(p, RelayedProduct) else _lockstep_cycles
    cycles = launch_cycles(p, gpu, steps, cost.memory_cycles(gpu, moved, live))
    if parts:
        cycles += cost.copy_cycles(gpu, parts + y_bytes, live)
    if packs:
        cycles += cost.copy_cycles(gpu, 4 * p.weights * item, live)
    padded = p.row_tiles * e.rows * p.column_tiles * e.columns * p.steps * p.split * e.depth
    return {
        "estimate_ms": cycles / cost.CYCLES_PER_MS,
        "waves": p.blocks / gpu.multiprocessors / held,
        "resident_warps": held * e.threads / 32,
        "steps": steps,
        "padding": padded / (p.shape.rows * layer.out_channels * p.shape.depth),
        "intensity": e.rows * e.columns / (e.rows + e.columns),
        "shared_bytes": p.shared_bytes,
    }


def _lockstep_cycles(p: Plan, gpu: Gpu, steps: float, memory: float) -> float:
    e, layer, item = p.engine, p.layer, ITEM_BYTES[p.layer.x.dtype]
    warps, held = e.threads / 32, resident(p, gpu)
    arithmetic, shared = (len(p.shape.shifts) * n for n in e.cycles(gpu.capability))

    # One step. Strided channels cost a 32-byte sector for each element.
    sector = 1 if layer.x.channel == 1 else 32 // item
    input_bytes, weight_bytes = p.input_rows * e.depth * item, p.weight_tile * item
    copies = p.passes + weight_bytes / 16 / e.threads
    overhead = STEP_INSTRUCTIONS + COPY_INSTRUCTIONS * copies
    shared += (input_bytes * max(sector, 4 / p.shape.vector / item * 2) + weight_bytes) / 128
    fetched = input_bytes * sector**0.5 + weight_bytes
    issue = overhead * warps / 4
    busy = cost.overlapped(
        arithmetic + issue * (not e.in_flight), issue, shared, fetched / FETCH_BYTES_PER_CYCLE
    )
    lone = overhead * DEPENDENT_CYCLES + BARRIER_CYCLES
    if not e.in_flight:
        lone += arithmetic * 4 / min(warps, 4) * LONE_WARP_CYCLES
    arrival = (cost.LATENCY_CYCLES + fetched * ARRIVAL_CYCLES_PER_BYTE) / p.ahead
    alone = cost.overlapped(lone, arithmetic * e.in_flight, arrival)

    # Before and after the steps.
    sums = e.rows * e.columns * e.slices / e.threads
    ends = ROW_INSTRUCTIONS * (1 + p.passes * any(a.padded for a in p.shape.walks))
    ends += sums * (FINISH_INSTRUCTIONS + STAGED_INSTRUCTIONS * p.staged)

    common_bytes = p.blocks * steps * fetched + 4 * p.partial_sums
    memory = max(memory, common_bytes / gpu.multiprocessors / COMMON_BYTES_PER_CYCLE)
    block_alone = steps * alone + ends * DEPENDENT_CYCLES + FIRST_STEP_CYCLES
    busy = steps * busy + ends * warps / 4
    return cost.grid_cycles(gpu, p.blocks, held, busy, block_alone, memory)
