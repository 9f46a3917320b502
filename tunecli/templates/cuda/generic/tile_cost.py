"""How long a tile of outputs should take, from what its kind of operator lets them share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tunecli.core.gpu_profiles import GpuProfile
from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.base import Op
from tunecli.ops.conv.layer import Window
from tunecli.ops.sampling.points import Points
from tunecli.ops.sampling.resize import Resampling
from tunecli.ops.sampling.roi import RoiAlign, RoiPooling
from tunecli.ops.shaped import Image
from tunecli.ops.tensor.elementwise import Elementwise, Quantize
from tunecli.ops.tensor.movement import Movement
from tunecli.ops.tensor.pooling import BoxBlur, MaxPool, MaxPoolBackward
from tunecli.ops.vision.multibox import MultiboxDecode, MultiboxPrior
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.generic.stages import MOST_UNROLLED
from tunecli.templates.cuda.generic.tiles import Tile
from tunecli.templates.tir import ceil_div

Spans = Sequence[int]  # how many indices of each axis of the output a tile covers


@dataclass(frozen=True)
class Work:
    """Of one kernel. Loads are counted in elements."""

    shape: tuple[int, ...]
    dtype: str
    moved_bytes: int
    each: float  # instructions for each output
    loads: Callable[[Spans], float]
    shared: Callable[[Spans], float] = lambda spans: 0  # instructions to locate the reads
    flat: bool = False  # it reads at its own index in memory, whatever the axes
    vectors: bool = True  # neighbouring outputs read neighbours, which the compiler can see
    stride: float = 1  # between those reads
    scatter: float = 1  # times as many lines, where the data decide the addresses
    terms: float = 1  # of a sum that stays a loop
    straggling: float = 0  # how much longer than the usual thread the slowest takes


def sampling(
    op: Points, shape: tuple[int, ...], channel: int, dtype: str, costs: GpuProfile
) -> Work:
    """Along the axis `channel` of `shape`, the outputs share their taps."""
    rank, last = len(op.in_size), channel == len(shape) - 1 and shape[-1] % 4 == 0
    return Work(
        shape,
        dtype,
        math.prod(shape) * ITEM_BYTES[dtype] * 2,
        1.5 * op.taps**rank,
        lambda spans: math.prod(spans) * op.taps**rank,
        lambda s: costs.tile_point_instructions * rank * math.prod(s) / s[channel],
        last,
        scatter=1 if last else costs.tile_point_lines,
    )


def work_of(op: Op, costs: GpuProfile) -> Work:
    out = op.outputs()[0]
    terms = op.flops() / 2 / out.size
    streams = max(sum(tensor.size for tensor in op.inputs()) / out.size, 0.25)
    plain = Work(
        out.shape, out.dtype, op.moved_bytes(), 2 * terms, lambda s: streams * math.prod(s)
    )
    if isinstance(op, Elementwise):
        each = 2 * terms * costs.tile_arithmetic + costs.tile_division_instructions * isinstance(
            op, Quantize
        )
        return replace(plain, dtype=op.dtype, each=each, flat=True)
    if isinstance(op, MultiboxDecode | MultiboxPrior):  # a box's corners share most of the work
        return replace(plain, each=2, shared=lambda s: terms * 3 * math.prod(s[:-1]))
    if isinstance(op, Movement):
        moved = [d for d, (run, *_) in enumerate(op.runs()) if run.outs != range(out.shape[d])]
        return replace(
            plain,
            loads=math.prod,
            shared=lambda spans: costs.tile_index_instructions * sum(spans[d] for d in moved),
            vectors=len(out.shape) - 1 not in moved,
        )
    if isinstance(op, Image):
        return _of_image(op, plain, terms, costs)
    # As in a matrix product: one operand goes with the channels, and the other with the rest.
    layout = getattr(op, "layout", None) or ""
    channel = layout.index("C") if len(layout) == len(out.shape) > 0 else -1
    if terms <= 1 or not out.shape:
        return plain
    return replace(
        plain,
        each=1.5 * terms,
        loads=lambda s: terms * (s[channel] + math.prod(s) / s[channel]),
        vectors=channel != 1 or len(out.shape) == 2,
        terms=terms if terms > MOST_UNROLLED else 1,
    )


def _of_image(op: Image, plain: Work, terms: float, costs: GpuProfile) -> Work:
    _, channel, spatial = op.parts(range(len(plain.shape)))
    last = op.channels_last and op.channels % 4 == 0
    gathered = replace(plain, each=1.5 * terms, loads=lambda s: terms * math.prod(s), vectors=last)
    if isinstance(op, Points):
        return replace(
            sampling(op, plain.shape, channel, op.dtype, costs), moved_bytes=plain.moved_bytes
        )
    if isinstance(op, Resampling):
        return replace(
            gathered,
            shared=lambda s: (
                costs.tile_tap_instructions * sum(s[d] for d in spatial)
                + terms * math.prod(s) / s[channel]
            ),
            stride=1 if last else float(op.axes[-1].step),
        )
    if isinstance(op, RoiPooling):
        aligns, fixed = isinstance(op, RoiAlign), getattr(op, "sampling_ratio", 0)
        largest = math.prod(op.in_size) / math.prod(op.size)
        located = costs.tile_box_instructions + costs.tile_point_instructions * aligns * terms / 4
        return replace(
            gathered,
            shared=lambda spans: located * math.prod(spans) / spans[channel],
            scatter=1 if last else costs.tile_bin_lines,
            terms=1 if fixed else terms / (1 + 3 * aligns),
            straggling=0 if fixed else costs.tile_longest_bin * largest * (1 + 3 * aligns) / terms,
        )
    if not isinstance(op, BoxBlur | MaxPool | MaxPoolBackward):
        return gathered
    windows: Sequence[Window] = op.windows
    power = -1 if isinstance(op, MaxPoolBackward) else 1
    taps = math.prod(ceil_div(w.kernel, w.stride if power < 0 else 1) for w in windows)

    def loads(spans: Spans) -> float:
        reads = list(map(float, spans))
        for d, w in zip(spatial, windows, strict=True):
            reads[d] = min(
                (spans[d] - 1) * w.stride**power + w.reach / w.stride ** (power < 0),
                spans[d] * w.kernel,
            )
        return math.prod(reads) * (3 if power < 0 else 1)

    each = 2 * terms if isinstance(op, BoxBlur) else costs.tile_pick_instructions * taps
    stride = 1 if op.channels_last else windows[-1].stride ** power
    return replace(plain, each=each, loads=loads, stride=stride)


def _spans(shape: Sequence[int], tile: Tile, axis: int) -> list[int]:
    spans: list[int] = []
    left = tile.run
    for extent in reversed(shape):
        spans.insert(0, min(left, extent))
        left = ceil_div(left, extent)
    if tile.rows > 1:
        spans[axis] *= tile.rows
    return spans


def tile_model(work: Work, gpu: Gpu, tile: Tile, axis: int, threads: int) -> dict[str, float]:
    costs = gpu.profile
    width, item = math.prod(work.shape[-1:]), ITEM_BYTES[work.dtype]
    outputs, vector = tile.rows * tile.run, math.gcd(tile.run, 16 // item)
    # The outputs of a run that may cross into the next row are located one by one.
    apart = tile.run if width % tile.run and tile.run % width and not work.flat else 1
    spans = _spans(work.shape, replace(tile, run=tile.run // apart), axis)
    loads = apart * work.loads(spans) / (vector if work.vectors and apart == 1 else 1)
    instructions = (
        costs.tile_thread_instructions + work.each * outputs + costs.tile_load_instructions * loads
    )
    instructions += apart * (work.shared(spans) + costs.tile_index_instructions * (not work.flat))
    # A warp's lanes are a run apart, and start again in each row of the tile.
    lines = tile.run * item / 4 * (tile.rows if tile.pitch * item < 32 else 1)
    traffic = costs.tile_line_cycles * loads * min(max(lines * work.stride, 1), 32) * work.scatter
    gaps = lines - vector * item / 4
    traffic += (
        outputs
        / vector
        * (costs.tile_store_cycles * max(lines - gaps, 1) + costs.tile_partial_cycles * gaps)
    )

    blocks = ceil_div(math.prod(tile.extents), threads)
    each = ceil_div(blocks, gpu.multiprocessors)
    registers = min(
        24 + 2 * outputs + int(work.loads(spans) / work.terms) // 2, 65536 // threads, 255
    )
    waves = max(1.0, each / min(2048 // threads, 65536 // threads // registers, 32))
    missed = min(1.0, max(float(gpu.cold), work.moved_bytes / gpu.l2_bytes - 0.75))
    per_byte = missed / costs.memory_bytes_per_cycle + (1 - missed) / costs.tile_l2_bytes_per_cycle
    alone = (
        costs.tile_lone_cycles * instructions
        + costs.tile_wait_cycles * loads
        + costs.tile_turn_cycles * work.terms
    )
    cycles = costs.tile_launch_cycles + costs.tile_exposed * alone
    cycles += cost.overlapped(
        gpu,
        each * threads / 32 * instructions / 4,
        each * threads / 32 * traffic,
        each * costs.tile_block_cycles,
        ((waves + math.ceil(waves)) / 2 + work.straggling) * alone,
        work.moved_bytes * per_byte / gpu.multiprocessors,
    )
    return {
        "estimate_ms": cycles / costs.cycles_per_ms,
        "waves": waves,
        "outputs": outputs,
        "instructions": instructions / outputs,
        "lines": traffic / outputs,
    }
