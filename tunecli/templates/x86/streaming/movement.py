"""Padding, dilating and setting a slice, with every output written once.

for each line, which is the last axis that moves and all after it:
    if no source line lands on it: copy the background
    else for each vector: load its sources, shuffle them over the background, store
"""

import math

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES, numpy_dtype
from tunecli.ops.tensor.movement import Movement, SourceRun
from tunecli.templates.tir import Expr, Memory, ravel
from tunecli.templates.x86.emit.copying import BITS
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.lines import MOST_PIXELS, NOTHING, Line
from tunecli.templates.x86.streaming.streams import Stream, Streaming, planes, sweep

_LONG_RUN = 1024  # elements; so long a pixel makes a line of its own


class Move(Stream):
    def __init__(self, op: Movement, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.width = cpu.vector_bytes // ITEM_BYTES[op.dtype]
        shape, self.runs = op.out_shape, op.runs()
        moving = [d for d, size in enumerate(shape) if self.runs[d] != [SourceRun(range(size))]]
        self.axis = max(moving, default=0)
        self.run_length = math.prod(shape[self.axis + 1 :])
        self.single = self.run_length >= _LONG_RUN
        self.outer = shape[: self.axis + self.single]
        self.pixels = 1 if self.single else shape[self.axis]

    @classmethod
    def declines(cls, op: Movement, cpu: Cpu) -> str | None:
        kernel = cls(op, cpu, {})
        if kernel.pixels > MOST_PIXELS or kernel._line().too_irregular:
            return "the last axis that moves is too long, or its step too large"
        return None

    @classmethod
    def add_knobs(cls, space: Space, op: Movement, cpu: Cpu) -> None:
        super().add_knobs(space, op, cpu)
        space.knob("align", [False, True])

    def items(self) -> int:
        return math.prod(self.outer)

    def _line(self) -> Line:
        if self.single:
            return Line([np.zeros(1, int)], self.run_length, self.width)
        sources, runs = np.full(self.pixels, NOTHING), self.runs[self.axis]
        for run in runs:
            outs = slice(run.outs.start, run.outs.stop, run.outs.step)
            sources[outs] = run.first + run.direction * np.arange(len(run.outs))
        return Line([sources], self.run_length, self.width, runs[0].outs.step)

    def work(self, f: Function) -> None:
        op, m, line, unroll = self.op, VectorMaths(f), self._line(), self.config["unroll"]
        bits, rank = BITS[ITEM_BYTES[op.dtype]], len(self.outer)
        length, source_length = (math.prod(s[rank:]) for s in (op.out_shape, op.source.shape))
        *outer, height = self.outer or (1,)
        with planes(f, outer, height) as (plane, first, last), f.loop(first, last) as row:
            at = [*plane, row][:rank]
            mapped = [op.source_index(m, d, f.index(index)) for d, index in enumerate(at)]
            start = f.let(ravel(at, self.outer) * length)
            out, old = (f.memory(name, bits) + start for name in ("output", "input"))
            aligned = out if self.config["align"] else None
            for lands in f.branches(m.all(*(inside for _, inside in mapped))):
                if not lands:
                    for i, lanes in sweep(f, length, self.width, unroll, aligned):
                        f.store_raw(out, i, self._background(f, old, i, lanes), lanes)
                    continue
                index = ravel([index for index, _ in mapped], op.source.shape[:rank])
                source = f.memory(op.source.name, bits) + f.let(index * source_length)
                for i, lanes, (read,) in line.vectors(f, unroll, aligned, merge=True):
                    gaps = None in read.offsets[: lanes.count]
                    fill = self._background(f, old, i, lanes) if gaps else None
                    f.store_raw(out, i, read.load(f, source, fill), lanes)

    def _background(self, f: Function, old: Memory, at: Expr, lanes: Lanes) -> Expr:
        if self.op.background is None:
            return f.load_raw(old, at, lanes)
        stored = str(old.buffer.dtype)
        word = np.array(self.op.background).astype(numpy_dtype(self.op.dtype)).view(stored)
        return f.splat(int(word), self.width, stored)


class MovementTemplate(Streaming):
    name, step = "x86.movement", Move
    computes, purpose = Movement, "pad, dilate and strided_set"
