"""How long a relayed product should take, in cycles of a multiprocessor.

The constants come from the H100's data sheet and from counting instructions, not from timings.
benchmarks/gpu_fit.py fits them to a tuning log.
"""

from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.cuda.product.plan import Plan
from tunecli.templates.cuda.product.relay import GROUP
from tunecli.templates.tir import ceil_div

RELAY_LAUNCH_CYCLES = 3500.0  # until the first stage is full
RELAY_TILE_CYCLES = 400.0  # between two tiles
RELAY_FINISH_CYCLES = 5.0  # for each sum of a thread
RELAY_STEP_CYCLES = 100.0  # of a multiplying warp, to wait for a stage and to free it
RELAY_INSTRUCTION_CYCLES = 2.0  # of a warp that runs alone
RELAY_FETCH_CYCLES = 100.0  # of a fetching warp, for each step
RELAY_COPY_CYCLES = 20.0  # and for each of its copies
RELAY_LATENCY_CYCLES = 1000.0  # from starting a stage's copies until they arrive
RELAY_BYTES_PER_CYCLE = 60.0  # from L2 into one multiprocessor
RELAY_COMMON_BYTES_PER_CYCLE = 45.0  # and into each, when all are fetching
# What each unit takes, over its time at the peak.
RELAY_ARITHMETIC = 1.3
RELAY_ISSUE = 1.2
RELAY_SHARED = 1.0
RELAY_MEMORY = 1.0
RELAY_OVERLAP = 5.0  # the larger, the better the slowest unit hides the others
_COPY_INSTRUCTIONS = 8


def _slowest(*cycles: float) -> float:
    return sum(c**RELAY_OVERLAP for c in cycles) ** (1 / RELAY_OVERLAP)


def relayed_cycles(p: Plan, gpu: Gpu, steps: float, memory_cycles: float) -> float:
    """`steps` are a tile's, on average."""
    e, item, taps = p.engine, ITEM_BYTES[p.layer.x.dtype], len(p.shape.shifts)
    groups = e.threads / GROUP
    arithmetic, shared = (taps * n for n in e.cycles(gpu.capability))
    sector = 1 if p.layer.x.channel == 1 else 32 // item  # what a strided channel's load brings
    fetched = (p.input_rows * e.depth * sector**0.5 + p.weight_tile) * item
    copies = p.passes * e.depth / (p.lanes * p.shape.vector)
    one_group = RELAY_STEP_CYCLES + taps * e.instructions * RELAY_INSTRUCTION_CYCLES
    if not e.in_flight:  # it does nothing while its products run
        one_group += RELAY_ARITHMETIC * arithmetic / groups
    filling = max(1, p.stages - 1 - e.in_flight)
    step = _slowest(
        one_group,
        RELAY_ARITHMETIC * arithmetic,
        RELAY_SHARED * (shared + fetched / 128),
        RELAY_ISSUE * (groups * taps * e.instructions + _COPY_INSTRUCTIONS * copies),
        RELAY_FETCH_CYCLES + RELAY_COPY_CYCLES * copies,
        (RELAY_LATENCY_CYCLES + fetched / RELAY_BYTES_PER_CYCLE) / filling,
    )
    tile = steps * step + RELAY_TILE_CYCLES + RELAY_FINISH_CYCLES * e.rows * e.columns / GROUP
    return RELAY_LAUNCH_CYCLES + _slowest(
        ceil_div(p.blocks, gpu.multiprocessors) * tile,
        RELAY_MEMORY * memory_cycles,
        p.blocks * steps * fetched / gpu.multiprocessors / RELAY_COMMON_BYTES_PER_CYCLE,
    )
