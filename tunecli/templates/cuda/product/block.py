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
from typing import ClassVar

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

    run: ClassVar[int]  # neighbouring columns that a thread holds
    in_flight: ClassVar[int] = 0  # steps that may still be multiplying when the next begins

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
    def __init__(
        self, layer: Layer, shape: Shape, engine: Engine, stages: int, split: int, through_l1: bool
    ) -> None:
        self.layer, self.shape, self.engine = layer, shape, engine
        self.stages, self.split, self.through_l1 = stages, split, through_l1
        self.row_tiles = ceil_div(shape.rows, engine.rows)
        self.column_tiles = ceil_div(layer.out_channels, engine.columns)
        self.all_steps = ceil_div(shape.depth, engine.depth)
        self.steps = ceil_div(self.all_steps, split)
        self.ahead = stages - 1 - engine.in_flight
        self.blocks = split * layer.groups * shape.phases * self.row_tiles * self.column_tiles
        self.input_rows = engine.rows + shape.shifts[-1]
        self.input_tile = (engine.rows + round_up(shape.shifts[-1], 8)) * engine.pitch
        self.weight_tile = len(shape.shifts) * engine.depth * engine.columns
        self.weights = layer.groups * shape.phases * self.column_tiles * self.all_steps
        self.weights *= self.weight_tile
        self.lanes = engine.depth // shape.vector  # threads that load one row of the inputs
        self.passes = ceil_div(self.input_rows * self.lanes, engine.threads)
        plain = layer.y.channel == 1 and layer.epilogue.cost <= _SHORT_EPILOGUE
        self.staged = not (engine.slices == 1 and engine.run == 4 and (plain or split > 1))
        self.sums_pitch = engine.columns + 16 // engine.run  # spreads the rows over the banks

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
    def partial_sums(self) -> int:
        layer = self.layer
        size = layer.groups * layer.batch * math.prod(layer.out_size)
        return self.split * size * round_up(layer.out_channels, 4) * (self.split > 1)

    def emit(self, frame: Frame, weight: Weight, resident: int) -> None:
        packed = frame.reserve("weights", self.layer.x.dtype, self.weights, packed=True)
        self._pack(frame, packed, weight)
        self.launch(frame, lambda block: block.fetcher(block.k.memory(packed)), resident)

    def launch(self, frame: Frame, fetcher: Callable[["Block"], Fetch], resident: int) -> None:
        layer = self.layer
        written = into_parts(frame, layer, self.split) if self.split > 1 else layer
        with frame.launch(
            "product",
            self.blocks,
            self.engine.threads,
            shared_bytes=self.shared_bytes,
            resident=resident,
        ) as k:
            block = Block(self, k, written)
            block.emit(fetcher(block))
        if self.split > 1:
            emit_total(frame, layer, written.y, self.split)

    def phases_of(self, k: Launch, flat: Expr) -> tuple[list[Expr], list[Phase], Expr]:
        """A phase's index and taps along each axis, and the length of its sum."""
        walks = self.shape.walks
        index = k.unravel(flat, [axis.phases for axis in walks])
        phases = [axis.phase(k, i) for axis, i in zip(walks, index, strict=True)]
        depth = math.prod(phase.taps for phase in phases) * self.layer.in_channels
        return index, phases, k.let(depth, "depth")

    def _pack(self, frame: Frame, packed: str, weight: Weight) -> None:
        """Each tile as it lies in shared memory, in the order in which a block needs them."""
        layer, e, walks = self.layer, self.engine, self.shape.walks
        extents = [layer.groups, self.shape.phases, self.column_tiles, self.all_steps]
        with frame.each("pack", [math.prod(extents), self.weight_tile], packing=True) as (k, at):
            group, phase, tile, step = k.unravel(at[0], extents)
            _, phases, total = self.phases_of(k, phase)
            shift, place = k.unravel(at[1], [len(self.shape.shifts), e.depth * e.columns])
            depth, column = e.weight_index(k, place)
            depth, column = k.let(step * e.depth + depth), k.let(tile * e.columns + column)
            index = split_tap(k, k.let(k.div(depth, layer.in_channels)), walks, phases)
            taps = [
                phase.first_tap + u * axis.tap_pitch
                for axis, phase, u in zip(walks, phases, index, strict=True)
            ]
            taps[-1] += shift
            exists = k.all(depth < total, column < layer.out_channels)
            value = k.floats(1)
            k.write(
                value, 0, weight(k, group, column, k.mod(depth, layer.in_channels), taps, exists)
            )
            k.copy(k.memory(packed) + (at[0] * self.weight_tile + at[1]), value, 1)


def plain_weight(layer: Layer) -> Weight:
    """Reads the layer's weight tensor. Input channels beyond its own are zero."""

    def read(k: Launch, group: Expr, out: Expr, c: Expr, taps: Sequence[Expr], ok: Expr) -> Expr:
        source = k.memory(layer.w.name) + layer.w.at(out, group, c, taps)
        return k.read(k.load(source, 1, k.all(ok, c < layer.in_channels)))

    return read


class Block:
    """The code of one block of a product. It writes the output of `written`."""

    def __init__(self, product: Product, k: Launch, written: Layer) -> None:
        self.product, self.k, self.written = product, k, written
        p, self.walks = product, product.shape.walks
        extents = [p.split, p.layer.groups, p.shape.phases, p.row_tiles, p.column_tiles]
        self.part, self.group, phase, row_tile, tile = k.unravel(k.block_index, extents)
        self.first_row, self.first_column = row_tile * p.engine.rows, tile * p.engine.columns
        self.phase_index, self.phases, self.depth = p.phases_of(k, phase)
        self.first_step = self.part * p.steps
        self.first_tile = (
            (self.group * p.shape.phases + phase) * p.column_tiles + tile
        ) * p.all_steps
        self.row_extents = [p.layer.batch, *(axis.rows for axis in self.walks)]
        self.borders = Borders(self.walks)

    def emit(self, fetch_tiles: Fetch) -> None:
        p, k, e = self.product, self.k, self.product.engine
        steps = k.div(self.depth + e.depth - 1, e.depth) - self.first_step
        steps = p.steps if isinstance(self.depth, int) and p.all_steps % p.split == 0 else steps
        steps = k.let(k.min(steps, p.steps), "steps")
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
        if p.staged:
            self._finish_staged(sums)
        else:
            for _, row, column, values in e.results(k, sums):
                with self._output(row) as at:
                    finish(k, self.written, at, self.group, self.first_column + column, values, 4)

    def fetcher(self, weights: Memory) -> Fetch:
        """Of the layer's input, and of its packed weights."""
        p, k, vector = self.product, self.k, widest(weights.dtype)
        offsets, words = self._locate_rows()

        def fetch(step: Expr, stage: Memory) -> None:
            self._fetch_inputs(step, stage, offsets, words)
            source = weights + k.let((self.first_tile + step) * p.weight_tile)
            with k.shared_out(p.weight_tile // vector) as (_, item):
                to = stage + (p.input_tile + item * vector)
                k.invoke("copy_async<16, false>", to, source + item * vector, True)

        return fetch

    def _own_rows(self) -> Iterator[tuple[Expr, Expr]]:
        """Emits a loop over the rows of the input tile that this thread loads."""
        p, k = self.product, self.k
        at_once = p.engine.threads // p.lanes
        with k.unrolled(p.passes) as turn:
            yield turn, k.div(k.thread, p.lanes) + turn * at_once

    def _locate_rows(self) -> tuple[Memory, Memory]:
        """Each row's offset at its first tap, and its borders. Spare rows repeat the last."""
        p, k, x = self.product, self.k, self.product.layer.x
        offsets = k.array("int32", p.passes, name="offsets")
        words = k.array(self.borders.dtype, p.passes, name="borders")
        pairs = list(zip(self.walks, self.phases, strict=True))
        for turn, row in self._own_rows():
            flat = k.let(k.min(self.first_row + row, p.shape.rows - 1), "row")
            if self.borders.bits:
                n, *index = k.unravel(flat, self.row_extents)
                starts = [
                    k.let(i * axis.row_step + phase.shift, "start")
                    for i, (axis, phase) in zip(index, pairs, strict=True)
                ]
                k.write(words, turn, self.borders.row(k, starts))
                k.write(offsets, turn, x.at(n, self.group, 0, starts))
            else:
                steps = [axis.row_step * s for axis, s in zip(self.walks, x.spatial, strict=True)]
                at = k.offset(flat, self.row_extents, [x.outer, *steps])
                k.write(offsets, turn, at + x.at(0, self.group, 0, [f.shift for f in self.phases]))
        return offsets, words

    def _fetch_inputs(self, step: Expr, stage: Memory, offsets: Memory, words: Memory) -> None:
        p, k, e, x = self.product, self.k, self.product.engine, self.product.layer.x
        channels = p.layer.in_channels
        own = k.mod(k.thread, p.lanes) * p.shape.vector
        if channels % e.depth == 0:  # the whole block is at one tap
            tap, exists = k.div(step, channels // e.depth), True
            channel = k.mod(step, channels // e.depth) * e.depth + own
        else:
            depth = k.let(step * e.depth + own, "depth")
            tap, channel, exists = (
                k.div(depth, channels),
                k.mod(depth, channels),
                depth < self.depth,
            )
        index = split_tap(k, k.let(tap, "tap"), self.walks, self.phases)
        moves = [u * axis.step for u, axis in zip(index, self.walks, strict=True)]
        source = k.memory(x.name) + k.let(x.at(0, 0, channel, moves), "shift")
        word = k.let(self.borders.tap(k, index), "tap_word")
        copy = f"copy_async<{p.shape.vector * ITEM_BYTES[x.dtype]}, {str(p.through_l1).lower()}>"
        for turn, row in self._own_rows():
            inside = exists
            if self.borders.bits:
                inside = k.all(exists, self.borders.admits(k, k.read(words, turn) + word))
            with k.when(p.input_rows * p.lanes % e.threads == 0 or row < p.input_rows):
                to = stage + e.input_place(k, row, own)
                k.invoke(copy, to, source + k.read(offsets, turn), inside)

    @contextmanager
    def _output(self, row: Expr) -> Iterator[Expr]:
        """Where a row of the tile goes. The body is skipped if it goes nowhere."""
        p, k, y = self.product, self.k, self.written.y
        flat = k.let(self.first_row + row, "row")
        inside = [p.shape.rows % p.engine.rows == 0 or flat < p.shape.rows]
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
        for part, row, column, values in e.results(k, sums):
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
