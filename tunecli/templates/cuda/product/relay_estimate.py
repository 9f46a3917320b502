"""How long a relayed product should take, in cycles of a multiprocessor."""

from tunecli.core.gpu_profiles import GpuProfile
from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.cuda.product.plan import Plan
from tunecli.templates.cuda.product.relay import GROUP
from tunecli.templates.tir import ceil_div

_COPY_INSTRUCTIONS = 8


def _slowest(costs: GpuProfile, *cycles: float) -> float:
    return sum(c**costs.relay_overlap for c in cycles) ** (1 / costs.relay_overlap)


def relayed_cycles(p: Plan, gpu: Gpu, steps: float, memory_cycles: float) -> float:
    """`steps` are a tile's, on average."""
    e, item, taps = p.engine, ITEM_BYTES[p.layer.x.dtype], len(p.shape.shifts)
    groups, costs = e.threads / GROUP, gpu.profile
    arithmetic, shared = (taps * n for n in e.cycles(gpu))
    sector = 1 if p.layer.x.channel == 1 else 32 // item  # what a strided channel's load brings
    fetched = (e.planes * p.input_rows * e.depth * sector**0.5 + p.weight_tile) * item
    copies = e.planes * p.passes * e.depth / (p.lanes * p.shape.vector)
    one_group = costs.relay_step_cycles + taps * e.instructions * costs.relay_instruction_cycles
    if not e.overlaps:  # it does nothing while its products run
        one_group += costs.relay_arithmetic * arithmetic / groups
    filling = max(1, p.stages - 1 - e.in_flight)
    step = _slowest(
        costs,
        one_group,
        costs.relay_arithmetic * arithmetic,
        costs.relay_shared * (shared + fetched / 128),
        costs.relay_issue * (groups * taps * e.instructions + _COPY_INSTRUCTIONS * copies),
        costs.relay_fetch_cycles + costs.relay_copy_cycles * copies,
        (costs.relay_latency_cycles + fetched / costs.relay_bytes_per_cycle) / filling,
    )
    tile = (
        steps * step
        + costs.relay_tile_cycles
        + costs.relay_finish_cycles * e.outputs * e.rows * e.columns / GROUP
    )
    return costs.relay_launch_cycles + _slowest(
        costs,
        ceil_div(p.blocks, gpu.multiprocessors) * tile,
        costs.relay_memory * memory_cycles,
        p.blocks * steps * fetched / gpu.multiprocessors / costs.relay_common_bytes_per_cycle,
    )
