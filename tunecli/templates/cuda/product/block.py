"""A layer as an implicit matrix product. Rows are positions, and columns output channels.

    each block: a part of the sum, a group, a phase, `rows` × `columns` outputs
        for step in the part's taps × channels, `depth` at a time:
            start copying a later step's inputs and weights into one of `stages` shared tiles
            multiply this step's tiles, with the engine
        finish the sums, from registers or through shared memory
    if the sum was split: add up the parts, and finish

The engine is what differs between float32 arithmetic and the two kinds of tensor core.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from tunecli.core.space import Config
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.emit.frame import Frame, Launch
from tunecli.templates.cuda.emit.views import (
    emit_total,
    finish,
    into_parts,
    position,
    vector_width,
    widest,
)
from tunecli.templates.cuda.product.walk import Borders, Phase, Walk, split_tap, walk
from tunecli.templates.tir import Expr, Memory, Variable, ceil_div, round_up

_SHORT_EPILOGUE = 12  # instructions; a longer one is not repeated for each of a thread's sums
# (kernel, group, output channel, input channel, taps, whether these exist) -> the weight
Weight = Callable[[Launch, Expr, Expr, Expr, Sequence[Expr], Expr], Expr]
# (block, a column of its tile) -> what the sums of a run of columns are multiplied by
Factors = Callable[["Block", Expr], Memory]
Fetch = Callable[[Expr, Memory], None]  # starts copying a step's two tiles into a stage


@dataclass(frozen=True)
class Engine(ABC):
    """How a block multiplies a tile of inputs by a tile of weights."""

    rows: int
    columns: int
    depth: int
    threads: int
    slices: int  # sets of threads that share out each step's depth
    transposed: bool = field(default=False, kw_only=True)  # in both tiles, the depth is outermost

    @property
    def in_flight(self) -> int:
        """The steps that may still be multiplying when the next begins."""
        return 0

    @property
    def run(self) -> int:
        """The neighbouring columns that a thread holds."""
        return 4

    @property
    @abstractmethod
    def pitch(self) -> int:
        """Between the rows of an input tile, in elements."""

    @property
    @abstractmethod
    def registers(self) -> int:
        """For its sums and operands."""

    @abstractmethod
    def cycles(self, capability: int) -> tuple[float, float]:
        """For one step: of a multiprocessor's arithmetic, and of its shared memory."""

    @property
    def instructions(self) -> float:
        """Of one warp, to prepare a step for the tensor cores and to add up what they give."""
        return 0.0

    def additions(self, depth: int) -> float:
        """A sum of `depth` products rounds as much as so many additions in float32."""
        return depth / self.slices

    def tile_sizes(self, shifts: range) -> tuple[int, int]:
        """Of a stage's inputs and its weights, in elements."""
        inputs = (self.rows + round_up(shifts[-1], 8)) * self.pitch
        return inputs, len(shifts) * self.depth * self.columns

    def write_weight(self, k: Launch, tile: Memory, shift: Expr, place: Expr, value: Expr) -> None:
        """Into a packed tile. `place` is as `weight_index` takes it."""
        k.write(held := k.floats(1), 0, value)
        k.copy(tile + (shift * self.depth * self.columns + place), held, 1)

    def input_place(self, k: Launch, row: Expr, depth: Expr) -> Expr:
        return row * self.pitch + depth

    def transposed_place(self, k: Launch, depth: Expr, index: Expr, width: int) -> Expr:
        """Of a row or a column, in a transposed tile of `width` of them."""
        return depth * width + index

    @abstractmethod
    def weight_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr]:
        """The depth and column that a place in a weight tile holds."""

    @abstractmethod
    def start(self, k: Launch) -> Memory:
        """A thread's sums."""

    def await_tiles(self, k: Launch) -> None:
        k.barrier()

    @abstractmethod
    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        """Weight tile t meets the inputs from row `shifts[t]` on."""

    def drain(self, k: Launch, sums: Memory) -> None:  # noqa: B027
        """Wait for the steps in flight."""

    @abstractmethod
    def results(self, k: Launch, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        """Emits loops over the thread's runs, and yields their slice, row, column and sums."""


@dataclass(frozen=True)
class Shape:
    """The matrices of a layer."""

    walks: tuple[Walk, ...]
    phases: int
    rows: int  # of one group and phase
    depth: int  # of the phase with the most taps
    vector: int  # input channels in one load
    shifts: range  # the rows on from which each tap of a step reads the input tile

    @classmethod
    def of(cls, layer: Layer, slide: bool = False) -> "Shape":
        """To `slide`, rows go through the padded input along the last axis, whose stride is 1.

        All its taps then share one input tile. The rows that run over its end are dropped.
        """
        *outer, last = layer.windows
        shifts = range(0, last.reach, last.dilation) if slide else range(1)
        if slide:
            last = replace(last, kernel=1, out=last.out + shifts[-1])
        walks = tuple(map(walk, (*outer, last)))
        return cls(
            walks,
            math.prod(axis.phases for axis in walks),
            layer.batch * math.prod(axis.rows for axis in walks),
            layer.in_channels * math.prod(axis.taps for axis in walks),
            vector_width(layer.x, layer.in_channels),
            shifts,
        )


class Product:
    factors: Factors | None = None  # if the weights are packed with a scale

    def __init__(self, layer: Layer, shape: Shape, engine: Engine, config: Config) -> None:
        self.layer, self.shape, self.engine = layer, shape, engine
        self.stages = stages = config["stages"]
        self.split = split = config.get("split", 1)
        self.through_l1 = config.get("through_l1", False)
        self.row_tiles = ceil_div(shape.rows, engine.rows)
        self.column_tiles = ceil_div(layer.out_channels, engine.columns)
        self.all_steps = ceil_div(shape.depth, engine.depth)
        self.steps = ceil_div(self.all_steps, split)
        self.ahead = stages - 1 - engine.in_flight
        self.blocks = split * layer.groups * shape.phases * self.row_tiles * self.column_tiles
        self.input_rows = engine.rows + shape.shifts[-1]
        self.input_tile, self.weight_tile = engine.tile_sizes(shape.shifts)
        self.lanes = engine.depth // shape.vector  # threads that load one row of the inputs
        self.threads = self.fetchers = engine.threads  # of a block, and those that load
        plain = layer.y.channel == 1 and layer.epilogue.cost <= _SHORT_EPILOGUE
        self.staged = not (engine.slices == 1 and engine.run == 4 and (plain or split > 1))
        self.sums_pitch = engine.columns + 16 // engine.run  # spreads the rows over the banks

    @property
    def passes(self) -> int:
        """The rows of the inputs that a thread loads."""
        return ceil_div(self.input_rows * self.lanes, self.fetchers)

    @property
    def weight_extents(self) -> list[int]:
        """Of the packed weights' tiles, in the order in which blocks need them."""
        return [self.layer.groups, self.shape.phases, self.column_tiles, self.all_steps]

    @property
    def weights(self) -> int:
        return math.prod(self.weight_extents) * self.weight_tile

    @cached_property
    def shared_bytes(self) -> int:
        e = self.engine
        tiles = min(self.stages, self.steps) * (self.input_tile + self.weight_tile)
        sums = self.staged * e.slices * e.rows * self.sums_pitch * 4
        return max(tiles * ITEM_BYTES[self.layer.x.dtype], sums)

    @property
    def registers(self) -> int:
        return round_up(self.engine.registers + 3 * self.passes + 28, 8)

    @property
    def fits_registers(self) -> bool:
        return self.passes <= 16 and self.registers <= 255

    @property
    def partial_sums(self) -> int:
        layer = self.layer
        size = layer.groups * layer.batch * math.prod(layer.out_size)
        return self.split * size * round_up(layer.out_channels, 4) * (self.split > 1)

    def emit(self, frame: Frame, packed: str, resident: int) -> None:
        """`packed` is the region that holds the weights' tiles."""
        with self.launch(frame, self.blocks, resident) as (k, written):
            block = Block(self, k, written, k.block_index)
            block.emit(block.fetcher(k.memory(packed)))

    @contextmanager
    def launch(self, frame: Frame, blocks: int, resident: int) -> Iterator[tuple[Launch, Layer]]:
        """Gives the kernel, and the layer whose output its blocks must write."""
        layer = self.layer
        written = into_parts(frame, layer, self.split) if self.split > 1 else layer
        with frame.launch(
            "product", blocks, self.threads, shared_bytes=self.shared_bytes, resident=resident
        ) as k:
            yield k, written
        if self.split > 1:
            emit_total(frame, layer, written.y, self.split)

    def phases_of(self, k: Launch, flat: Expr) -> tuple[list[Expr], list[Phase], Expr]:
        """A phase's index and taps along each axis, and the length of its sum."""
        walks = self.shape.walks
        index = k.unravel(flat, [axis.phases for axis in walks])
        phases = [axis.phase(k, i) for axis, i in zip(walks, index, strict=True)]
        depth = math.prod(phase.taps for phase in phases) * self.layer.in_channels
        return index, phases, k.let(depth, "depth")

    def weight_at(
        self,
        k: Launch,
        weight: Weight,
        tile: Sequence[Expr],
        shift: Expr,
        depth: Expr,
        column: Expr,
    ) -> Expr:
        """The weight at a depth and column of a tile, which is a point of `weight_extents`."""
        layer, e, walks = self.layer, self.engine, self.shape.walks
        group, phase, column_tile, step = tile
        _, phases, total = self.phases_of(k, phase)
        depth, column = k.let(step * e.depth + depth), k.let(column_tile * e.columns + column)
        index = split_tap(k, k.let(k.div(depth, layer.in_channels)), walks, phases)
        taps = [
            phase.first_tap + u * axis.tap_pitch
            for axis, phase, u in zip(walks, phases, index, strict=True)
        ]
        taps[-1] += shift
        exists = k.all(depth < total, column < layer.out_channels)
        return weight(k, group, column, k.mod(depth, layer.in_channels), taps, exists)

    def pack(self, frame: Frame, weight: Weight) -> str:
        """Each tile as it lies in shared memory. Gives the region's name."""
        e, tiles = self.engine, math.prod(self.weight_extents)
        packed = frame.reserve("weights", self.layer.x.dtype, self.weights, "packed")
        extents = [tiles, len(self.shape.shifts), e.depth * e.columns]
        with frame.each("pack", extents, packing=True) as (k, (number, shift, place)):
            tile = k.unravel(number, self.weight_extents)
            value = k.let(self.weight_at(k, weight, tile, shift, *e.weight_index(k, place)))
            e.write_weight(k, k.memory(packed) + number * self.weight_tile, shift, place, value)
        return packed


def plain_weight(layer: Layer) -> Weight:
    """Reads the layer's weight tensor. Input channels beyond its own are zero."""

    def read(k: Launch, group: Expr, out: Expr, c: Expr, taps: Sequence[Expr], ok: Expr) -> Expr:
        source = k.memory(layer.w.name) + layer.w.at(out, group, c, taps)
        return k.read(k.load(source, 1, k.all(ok, c < layer.in_channels)))

    return read


class Block:
    """The code for tile `index` of a product. It writes the output of `written`."""

    def __init__(self, product: Product, k: Launch, written: Layer, index: Expr) -> None:
        self.product, self.k, self.written = product, k, written
        p, self.walks = product, product.shape.walks
        extents = [p.split, p.layer.groups, p.shape.phases, p.row_tiles, p.column_tiles]
        self.part, self.group, phase, row_tile, tile = k.unravel(index, extents)
        self.first_row, self.first_column = row_tile * p.engine.rows, tile * p.engine.columns
        self.phase_index, self.phases, self.depth = p.phases_of(k, phase)
        self.first_step = self.part * p.steps
        self.weight_column = (self.group * p.shape.phases + phase) * p.column_tiles + tile
        self.row_extents = [p.layer.batch, *(axis.rows for axis in self.walks)]

    def row_number(self, row: Expr) -> Expr:
        """Of a row of the tile, among the product's. Spare rows repeat the last."""
        return self.k.min(self.first_row + row, self.product.shape.rows - 1)

    def has_row(self, row: Expr) -> Expr:
        rows = self.product.shape.rows
        return rows % self.product.engine.rows == 0 or self.first_row + row < rows

    def count_steps(self) -> Expr:
        p, k, depth = self.product, self.k, self.product.engine.depth
        if isinstance(self.depth, int) and p.all_steps % p.split == 0:
            return p.steps
        return k.let(
            k.min(k.div(self.depth + depth - 1, depth) - self.first_step, p.steps), "steps"
        )

    def emit(self, fetch_tiles: Fetch) -> None:
        """All threads fetch and multiply, and meet at a barrier in each step."""
        p, k, e, steps = self.product, self.k, self.product.engine, self.count_steps()
        tiles, stage_size = k.shared(p.layer.x.dtype), p.input_tile + p.weight_tile
        filling, reading = k.variable(0, "filling"), k.variable(0, "reading")

        def next_stage(cursor: Variable) -> Memory:
            at = k.let(cursor.value, "stage")
            cursor.value = k.select(at == (p.stages - 1) * stage_size, 0, at + stage_size)
            return tiles + at

        def fetch(step: Expr) -> None:
            stage = next_stage(filling)
            with k.when(step < steps):
                fetch_tiles(k.let(self.first_step + step, "step"), stage)
            k.invoke("commit_copies")

        sums = e.start(k)
        k.await_inputs()
        with k.rolled(p.ahead) as step:
            fetch(step)
        with k.rolled(steps, "step") as step:
            k.invoke(f"await_copies<{p.ahead - 1}>")
            e.await_tiles(k)
            stage = next_stage(reading)
            if not e.in_flight:
                fetch(step + p.ahead)
            e.multiply(k, sums, stage, stage + p.input_tile, p.shape.shifts)
            if e.in_flight:
                fetch(step + p.ahead)
                k.invoke(f"await_products<{e.in_flight}>")
        e.drain(k, sums)
        self.finish(sums)

    def fetcher(self, weights: Memory) -> Fetch:
        """Of the layer's input, and of its packed weights."""
        p, k, vector, rows = (
            self.product,
            self.k,
            widest(weights.dtype),
            InputRows(self, self.k.thread),
        )

        def fetch(step: Expr, stage: Memory) -> None:
            rows.fetch(step, stage)
            source = self.weight_tile(weights, step)
            with k.shared_out(p.weight_tile // vector) as (_, item):
                to = stage + (p.input_tile + item * vector)
                k.invoke("copy_async<16, false>", to, source + item * vector, True)

        return fetch

    def weight_tile(self, weights: Memory, step: Expr) -> Memory:
        p = self.product
        return weights + self.k.let((self.weight_column * p.all_steps + step) * p.weight_tile)

    def finish(self, sums: Memory) -> None:
        if self.product.staged:
            self._finish_staged(sums)
            return
        run = self.product.engine.run
        for _, row, column, values in self._results(sums):
            with self._output(row) as at:
                column = self.first_column + column
                finish(self.k, self.written, at, self.group, column, values, run)

    def _results(self, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        p, k = self.product, self.k
        if p.factors:  # before any store, which the compiler would not move these loads across
            for _, _, column, values in p.engine.results(k, sums):
                factors = p.factors(self, column)
                with k.unrolled(p.engine.run) as i:
                    k.write(values, i, k.read(values, i) * k.read(factors, i))
        yield from p.engine.results(k, sums)

    @contextmanager
    def _output(self, row: Expr) -> Iterator[Expr]:
        """Where a row of the tile goes. The body is skipped if it goes nowhere."""
        p, k, y = self.product, self.k, self.written.y
        flat, inside = k.let(self.row_number(row), "row"), [self.has_row(row)]
        if p.shape.phases == 1 and self.row_extents[1:] == list(p.layer.out_size):
            at = position(k, y, flat, p.layer.batch, p.layer.out_size)
        else:
            n, *index = k.unravel(flat, self.row_extents)
            outs = []
            for d, (axis, size) in enumerate(zip(self.walks, p.layer.out_size, strict=True)):
                outs.append(index[d] * axis.phases + self.phase_index[d])
                inside.append(axis.rows * axis.phases == size or outs[d] < size)
            at = y.at(n, 0, 0, outs)
        with k.when(k.all(*inside)):
            yield at + self.part * (p.layer.groups * y.group)

    def _finish_staged(self, sums: Memory) -> None:
        """Through shared memory, which adds up the slices and lets a warp write whole lines."""
        p, k, e, y = self.product, self.k, self.product.engine, self.written.y
        tile = k.shared("float32")
        k.barrier()
        for part, row, column, values in self._results(sums):
            k.copy(tile + ((part * e.rows + row) * p.sums_pitch + column), values, e.run)
        k.barrier()
        width = widest(y.dtype) if y.channel == 1 else 4
        count = e.rows * e.columns // width
        with k.shared_out(count, unroll=count <= 4 * e.threads) as (_, item):
            if y.channel == 1:
                row, vector = k.unravel(item, [e.rows, e.columns // width])
            else:
                vector, row = k.unravel(item, [e.columns // width, e.rows])
            source = tile + (row * p.sums_pitch + vector * width)
            total = k.load(source, width)
            for part in range(1, e.slices):
                more = k.load(source + part * e.rows * p.sums_pitch, width)
                with k.unrolled(width) as i:
                    k.write(total, i, k.read(total, i) + k.read(more, i))
            with self._output(row) as at:
                column = self.first_column + vector * width
                finish(k, self.written, at, self.group, column, total, width)


class InputRows:
    """The rows of a block's input tiles, as one of the threads that fetch them sees them."""

    def __init__(self, block: Block, thread: Expr) -> None:
        p, k = self.product, self.k = block.product, block.k
        self.block, self.thread, self.borders = block, thread, Borders(block.walks)
        self.offsets = k.array("int32", p.passes, name="offsets")
        self.words = k.array(self.borders.dtype, p.passes, name="borders")
        self._locate()

    def _own_rows(self) -> Iterator[tuple[Expr, Expr]]:
        """Emits a loop over the rows of the input tile that this thread loads."""
        p, k = self.product, self.k
        with k.unrolled(p.passes) as turn:
            yield turn, k.div(self.thread, p.lanes) + turn * (p.fetchers // p.lanes)

    def _locate(self) -> None:
        """Each row's offset at its first tap, and its borders."""
        k, block, x = self.k, self.block, self.product.layer.x
        pairs = list(zip(block.walks, block.phases, strict=True))
        for turn, row in self._own_rows():
            flat = k.let(block.row_number(row), "row")
            if self.borders.bits:
                n, *index = k.unravel(flat, block.row_extents)
                starts = [
                    k.let(i * axis.row_step + phase.shift, "start")
                    for i, (axis, phase) in zip(index, pairs, strict=True)
                ]
                k.write(self.words, turn, self.borders.row(k, starts))
                k.write(self.offsets, turn, x.at(n, block.group, 0, starts))
            else:
                steps = [axis.row_step * s for axis, s in zip(block.walks, x.spatial, strict=True)]
                at = k.offset(flat, block.row_extents, [x.outer, *steps])
                shifts = [phase.shift for phase in block.phases]
                k.write(self.offsets, turn, at + x.at(0, block.group, 0, shifts))

    def fetch(self, step: Expr, stage: Memory) -> None:
        """Start copying a step's input tile, as much of its depth at a time as the lanes take."""
        p = self.product
        span = p.lanes * p.shape.vector
        spans = p.engine.depth // span
        for i in range(spans):
            self._fetch_span(step * spans + i, span, stage + i * span)

    def _fetch_span(self, number: Expr, span: int, stage: Memory) -> None:
        p, k, block, x = self.product, self.k, self.block, self.product.layer.x
        channels = p.layer.in_channels
        own = k.mod(self.thread, p.lanes) * p.shape.vector
        if channels % span == 0:  # the whole block is at one tap
            tap = k.div(number, channels // span)
            channel = k.mod(number, channels // span) * span + own
            exists = channels % p.engine.depth == 0 or number * span < block.depth
        else:
            depth = k.let(number * span + own, "depth")
            tap, channel = k.div(depth, channels), k.mod(depth, channels)
            exists = depth < block.depth
        index = split_tap(k, k.let(tap, "tap"), block.walks, block.phases)
        moves = [u * axis.step for u, axis in zip(index, block.walks, strict=True)]
        source = k.memory(x.name) + k.let(x.at(0, 0, channel, moves), "shift")
        word = k.let(self.borders.tap(k, index), "tap_word")
        copy = f"copy_async<{p.shape.vector * ITEM_BYTES[x.dtype]}, {str(p.through_l1).lower()}>"
        for turn, row in self._own_rows():
            inside = exists
            if self.borders.bits:
                inside = k.all(exists, self.borders.admits(k, k.read(self.words, turn) + word))
            with k.when(p.input_rows * p.lanes % p.fetchers == 0 or row < p.input_rows):
                to = stage + p.engine.input_place(k, row, own)
                k.invoke(copy, to, source + k.read(self.offsets, turn), inside)
