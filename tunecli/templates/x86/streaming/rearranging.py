"""Slices, transpositions and concatenations. `emit/copying.py` has their loops and shuffles."""

import itertools
import math
from collections.abc import Sequence

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Extent, usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.tensor.rearranging import Concat, Strided
from tunecli.templates.tir import Memory, ceil_div
from tunecli.templates.x86.emit.copying import (
    BITS,
    CopyMove,
    StridedCopy,
    move_tile,
    power_of_two,
    tile_loop,
)
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.streaming.streams import Stream, Streaming

_PIECE_BYTES = 16 << 10  # of a long row, for one thread at a time
_NARROW = 16  # elements; a shorter row is shuffled together with its neighbours

_Part = tuple[Memory, Extent, Extent]  # an input, its part of a row, and where that starts


class Gather(Stream):
    def __init__(self, op: Strided, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        pitches = [math.prod(op.input[axis + 1 :]) for axis in range(len(op.input))]
        self.offset = sum(pitches[walk.axis] * walk.start for walk in op.walks())
        strides = [pitches[walk.axis] * walk.step for walk in op.walks()]
        self.copy = StridedCopy(cpu, op.dtype, op.out_shape, strides, config["block"] << 10)

    @classmethod
    def add_knobs(cls, space: Space, op: Strided, cpu: Cpu) -> None:
        space.knob("block", [8, 1, 2, 4, 16, 64])  # in KiB

    def items(self) -> int:
        return math.prod(self.copy.blocks)

    def work(self, f: Function) -> None:
        self.copy.emit(f, "input", "output", self.offset)


class Join(Stream):
    """
    for each row, which is the axis and all after it, or each piece of a long one:
        for each input: copy its part
    Narrow rows go several at a time, through shuffles.
    """

    def __init__(self, op: Concat, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.width = cpu.vector_bytes // ITEM_BYTES[op.dtype]
        self.lengths = [math.prod(shape[op.axis :]) for shape in op.shapes]
        *self.starts, self.total = itertools.accumulate(self.lengths, initial=0)
        self.pieces = ceil_div(self.total * ITEM_BYTES[op.dtype], _PIECE_BYTES)
        self.together = 1  # rows
        if (
            isinstance(self.total, int)
            and self.total < _NARROW
            and any(n % self.width for n in self.lengths)
        ):
            self.together = power_of_two(min(usual(op.rows), self.width, _NARROW))

    @classmethod
    def add_knobs(cls, space: Space, op: Concat, cpu: Cpu) -> None:
        space.knob("vectors", [2, 1, 4])

    def items(self) -> int:
        return ceil_div(self.op.rows, self.together) * self.pieces

    def work(self, f: Function) -> None:
        bits = BITS[ITEM_BYTES[self.op.dtype]]
        inputs = [f.memory(tensor.name, bits) for tensor in self.op.inputs()]
        parts, out = (
            [*zip(inputs, self.lengths, self.starts, strict=True)],
            f.memory("output", bits),
        )
        for together in f.branches(self.together > 1 and self.op.rows >= self.together):
            if together:
                self._shuffle_rows(f, parts, out)
            else:
                self._copy_rows(f, parts, out)

    def _shuffle_rows(self, f: Function, parts: Sequence[_Part], out: Memory) -> None:
        with tile_loop(f, *f.share(self.items()), self.op.rows, self.together) as row:
            moves = []
            for x, length, start in parts:
                source = x + row * length
                for r, i in itertools.product(range(self.together), range(length)):
                    moves.append(CopyMove(source, r * length + i, r * self.total + start + i))
            move_tile(f, out + row * self.total, moves, min(self.width, _NARROW))

    def _copy_rows(self, f: Function, parts: Sequence[_Part], out: Memory) -> None:
        most = self.config["vectors"] * self.width
        with f.each([self.op.rows, self.pieces]) as (row, piece):
            for x, length, start in parts:
                wide = power_of_two(min(length, most)) if isinstance(length, int) else most
                for fits in f.branches(length >= wide):
                    tile = wide if fits else 1
                    count = ceil_div(length, tile)
                    first, last = (f.div((piece + n) * count, self.pieces) for n in (0, 1))
                    with tile_loop(f, first, last, length, tile) as at:
                        value = f.load_raw(x, row * length + at, tile)
                        f.store_raw(out, row * self.total + start + at, value)


class RearrangeTemplate(Streaming):
    name, step = "x86.rearrange", Gather
    computes, purpose = Strided, "slice and transpose"
    variable = True


class JoinTemplate(Streaming):
    name, step = "x86.concat", Join
    computes, purpose = Concat, "concat"
    variable = True
