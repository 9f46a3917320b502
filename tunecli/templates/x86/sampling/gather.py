"""Sampling at given points in planes of one channel, with vectors along the positions.

for each tile of output positions:
    tabulate, for each line that a sample reads, where its run of neighbouring pixels starts
    for each channel and vector of positions, for each line:
        load each position's run, shuffle the runs into a vector for each column, and weigh those

On Zen 5 a gather instruction takes 13 cycles, and 16 plain loads of whole runs take 8.
"""

import math
from functools import reduce
from operator import or_
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.sampling.crop import CropAndResize
from tunecli.ops.sampling.grid_sample import GridSample
from tunecli.ops.sampling.interpolation import corners
from tunecli.templates.tir import Expr, Memory, ravel, round_up
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.sampling.points import Sampler
from tunecli.templates.x86.streaming.streams import Streaming, weighted


class Gatherer(Sampler):
    def __init__(self, op: Any, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config | {"lanes": 1, "block": 1})
        self.lines, self.columns = op.taps ** (op.rank - 1), op.taps

    @classmethod
    def declines(cls, op: Any, cpu: Cpu) -> str | None:
        if op.channels_last and op.channels > 1:
            return "it is for channels first, or for one channel"
        if op.taps > min(op.in_size[-1], cls(op, cpu, {}).width):
            return "the filter is wider than a line, or than a vector"
        return super().declines(op, cpu)

    @classmethod
    def add_knobs(cls, space: Space, op: Any, cpu: Cpu) -> None:
        space.split("tile", math.prod(op.out_size), most=1024, step=16, default=256)

    def cycles(self) -> float:
        each = 1 + self.corners / 2 + self.op.channels * self.lines * (0.4 + 0.2 * self.columns)
        return self.op.out_shape[0] * round_up(self.positions, self.width) * each * 1.2

    def reserve(self, frame: Frame) -> None:
        """`used` has a bit for each column that a tap reads, and none for a sample outside."""
        frame.reserve("offsets", "int32", self.lines * self.pitch, "private")
        frame.reserve("used", "int32", self.pitch, "private")
        frame.reserve("weights", self.op.wide, (self.lines + self.columns) * self.pitch, "private")

    def work(self, f: Function) -> None:
        op, width = self.op, self.width
        with self.tiles(f) as (outer, first, count):
            self.tabulate(f, outer, 0, first, count)
            with f.loop(op.channels, name="channel") as channel:
                plane = f.memory("input") + f.let(channel * math.prod(op.in_size))
                start = (outer * op.channels + channel) * self.positions + first
                out = f.memory("output") + f.let(start)
                with f.loop(f.div(count + width - 1, width)) as vector:
                    p = f.let(vector * width)
                    value = f.let(self._interpolate(f, plane, p))
                    for whole in f.branches(self.positions % width == 0 or p + width <= count):
                        f.store(out, p, value, Lanes(width, width if whole else count - p))

    def tabulate(self, f: Function, outer: Expr, point: Expr, first: Expr, count: Expr) -> None:
        op, m = self.op, VectorMaths(f)
        for p, sample in self.samples(f, outer, point, first, count):
            *above, taps = sample.axes
            lowest = reduce(f.min, (tap.index for tap in taps))
            start = f.let(f.min(lowest, op.in_size[-1] - op.taps) if op.taps > 1 else lowest)
            image = m.cast(sample.image, "int32") * self.image_stride
            for line, (index, weight) in enumerate(corners(above)):
                self.enter(f, "offsets", line, p, ravel([*index, start], op.in_size) + image)
                if op.taps > 1:
                    self.enter(f, "weights", line, p, weight)
            # At an edge, several taps read one pixel.
            for column in range(self.columns * (op.taps > 1)):
                shares = [m.select(m.equal(t.index - start, column), t.weight, 0) for t in taps]
                self.enter(f, "weights", self.lines + column, p, sum(shares[1:], shares[0]))
            used = reduce(or_, (f.like(1, start) << (tap.index - start) for tap in taps))
            self.enter(f, "used", 0, p, m.select(sample.inside, used, 0))

    def _interpolate(self, f: Function, plane: Memory, p: Expr) -> Expr:
        m, width, weights = VectorMaths(f), self.width, f.memory("weights") + p
        used = f.let(f.load(f.memory("used"), p, width))
        across = [
            f.let(f.load(weights, (self.lines + c) * self.pitch, width))
            for c in range(self.columns)
        ]
        terms = []
        for line in range(self.lines):
            values = self._columns(f, plane, f.memory("offsets") + line * self.pitch + p)
            if self.columns > 1:  # a NaN beside the window must stay out
                values = [m.select((used & 1 << c) > 0, v, 0) for c, v in enumerate(values)]
            along = f.let(weighted(f, list(zip(values, across, strict=True))))
            terms.append((along, f.load(weights, line * self.pitch, width)))
        return m.select(used > 0, weighted(f, terms), self.op.fill)

    def _columns(self, f: Function, plane: Memory, offsets: Memory) -> list[Expr]:
        width, n = self.width, self.columns
        runs = [
            f.let(f.load_raw(plane, f.cast(f.read(offsets, lane), "int64"), n))
            for lane in range(width)
        ]
        # Neighbouring runs go to different vectors, so that the last shuffles stay within 16 bytes.
        per = max(1, min(4, width) // n)
        order = [lane for v in range(n) for lane in range(width) if lane // per % n == v]
        vectors = [
            f.let(f.shuffle([runs[lane] for lane in order[at : at + width // n]], range(width)))
            for at in range(0, width, width // n)
        ]
        picks = ([order.index(lane) * n + c for lane in range(width)] for c in range(n))
        return [f.let(f.widen(f.shuffle(vectors, pick), self.op.dtype)) for pick in picks]


class GatherTemplate(Streaming):
    name, step = "x86.gather", Gatherer
    computes, purpose = (GridSample, CropAndResize), "grid_sample and crop_and_resize"
