"""Padding whose sizes may differ from call to call. `movement.py` plans fixed ones lane by lane.

The last padded axis is a line, and all after it make up a pixel.

    for each line of the output:
        if it lies in the padding of a constant: fill it
        else: copy its source line, then copy or fill each pixel at the two ends
"""

import math
from typing import Any

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Extent
from tunecli.core.space import Config
from tunecli.core.tensors import ITEM_BYTES, numpy_dtype
from tunecli.ops.tensor.movement import Pad
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel
from tunecli.templates.x86.emit.copying import BITS
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.streaming.streams import Stream, Streaming, sweep

_PIECE = 4096  # elements of a long line, for one thread at a time


class Padder(Stream):
    def __init__(self, op: Pad, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.width = cpu.vector_bytes // ITEM_BYTES[op.dtype]
        self.sides: Any = op.padding
        self.axis = max((d for d, pair in enumerate(self.sides) if any(pair)), default=0)
        self.pixel = math.prod(op.input[self.axis + 1 :])
        self.length = op.input[self.axis] * self.pixel  # of a source line
        self.grid = [*op.out_shape[: self.axis], ceil_div(self.length, _PIECE)]

    @classmethod
    def declines(cls, op: Pad, cpu: Cpu) -> str | None:
        return None if op.variable else "it is for variable sizes"

    def items(self) -> int:
        return math.prod(self.grid)

    def _source(self, f: Function, axis: int, out: Expr) -> tuple[Expr, Expr]:
        """The index that an output's comes from, and whether it has one."""
        size, at = self.op.input[axis], f.let(f.index(out - self.sides[axis][0]))
        if not any(self.sides[axis]):
            return at, True
        if self.op.mode == "constant":
            return at, f.all(at >= 0, at < size)
        below, above = {
            "reflect": (-at, 2 * size - 2 - at),
            "symmetric": (-1 - at, 2 * size - 1 - at),
            "edge": (0, size - 1),
            "wrap": (at + size, at - size),
        }[self.op.mode]
        return f.let(f.select(at < 0, below, f.select(at < size, at, above))), True

    def work(self, f: Function) -> None:
        op, axis, pixel, bits = self.op, self.axis, self.pixel, BITS[ITEM_BYTES[self.op.dtype]]
        before, after = self.sides[axis]
        with f.each(self.grid) as (*line, piece):
            sources = [self._source(f, d, index) for d, index in enumerate(line)]
            start = ravel([index for index, _ in sources], op.input[:axis]) * self.length
            x = f.memory("input", bits) + f.let(start)
            start = ravel(line, op.out_shape[:axis]) * op.out_shape[axis] * pixel
            out = f.memory("output", bits) + f.let(start)
            first = f.let(f.index(piece * _PIECE))
            count = f.let(f.min(self.length - first, _PIECE))
            for copied in f.branches(f.all(*(inside for _, inside in sources))):
                self._run(f, out + before * pixel + first, x + first if copied else None, count)
                with f.when(piece < 1):
                    for end, pixels in (0, before), (before + op.input[axis], after):
                        self._end(f, out, x if copied else None, end, pixels)

    def _end(self, f: Function, out: Memory, x: Memory | None, first: Extent, pixels: int) -> None:
        if pixels and self.op.mode == "constant":
            self._run(f, out + first * self.pixel, None, pixels * self.pixel)
        elif pixels and x:
            with f.loop(pixels) as turn:
                index, _ = self._source(f, self.axis, first + turn)
                self._run(f, out + (first + turn) * self.pixel, x + index * self.pixel, self.pixel)

    def _run(self, f: Function, out: Memory, x: Memory | None, count: Expr) -> None:
        """Copy so many elements or, without a source, fill them."""
        width = self.width
        if isinstance(count, int):
            width = min(width, 1 << count.bit_length() - 1)
        stored = str(out.buffer.dtype)
        word = np.array(self.op.background).astype(numpy_dtype(self.op.dtype)).view(stored)
        for at, lanes in sweep(f, count, width, self.config["unroll"]):
            value = f.load_raw(x, at, lanes) if x else f.splat(int(word), width, stored)
            f.store_raw(out, at, value, lanes)


class PaddingTemplate(Streaming):
    name, step, variable = "x86.pad", Padder, True
    computes, purpose = Pad, "pad"
