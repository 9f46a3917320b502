"""Sampling at given points.

for each tile of output positions:
    tabulate the offset and the weight of each corner, with vectors along the positions
    for each position and block of channels: add up the corners' pixels
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.maths import unravel
from tunecli.ops.sampling.crop import CropAndResize
from tunecli.ops.sampling.grid_sample import GridSample
from tunecli.ops.sampling.interpolation import corners
from tunecli.ops.sampling.points import Operand, Sample
from tunecli.templates.tir import Expr, ceil_div, lane_count, ravel, round_up
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.sampling.pixels import Block, PixelStream
from tunecli.templates.x86.streaming.streams import Streaming, counting


class Sampler(PixelStream):
    def __init__(self, op: Any, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.corners, self.pitch = op.taps**op.rank, round_up(self.tile, self.width)

    @classmethod
    def declines(cls, op: Any, cpu: Cpu) -> str | None:
        large = max(math.prod(op.input), math.prod(op.out_size)) >= 2**31 - 1024
        return "its tables hold 32-bit offsets" if large else None

    @classmethod
    def add_knobs(cls, space: Space, op: Any, cpu: Cpu) -> None:
        super().add_knobs(space, op, cpu)
        space.split("tile", math.prod(op.out_size), most=512, step=16, default=64)

    def cycles(self) -> float:
        tables = self.items() * (self.pitch * (2 + self.corners / 4) + 100)
        return (tables + self.pixel_cycles(self.corners)) * self.op.points / self._sets()

    def _sets(self) -> int:
        return 1

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        frame.reserve("offsets", "int32", self.corners * self.pitch, "private")
        frame.reserve("weights", self.op.wide, self.corners * self.pitch, "private")

    @contextlib.contextmanager
    def tiles(self, f: Function) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This piece's: the output image, the first position, and how many there are."""
        with f.each([self.op.out_shape[0], ceil_div(self.positions, self.tile)]) as (outer, tile):
            first = f.let(tile * self.tile)
            ragged = self.positions % self.tile
            yield (
                outer,
                first,
                f.let(f.min(self.tile, self.positions - first)) if ragged else self.tile,
            )

    def work(self, f: Function) -> None:
        with self.tiles(f) as (outer, first, count):
            self.tabulate(f, outer, 0, first, count)
            self.write(f, outer, first, count, lambda p, block: self.interpolate(f, p, block))

    def samples(
        self, f: Function, outer: Expr, point: Expr, first: Expr, count: Expr
    ) -> Iterator[tuple[Expr, Sample]]:
        """Each vector's place in the tile, and where it samples."""
        op, width = self.op, self.width
        with f.loop(f.div(count + width - 1, width)) as vector:
            start = f.let(first + vector * width)
            values = [
                f.let(self._operand(f, operand, start)) for operand in op.operands(outer, point)
            ]
            at = unravel(counting(f, start, width), op.out_size)
            yield vector * width, op.locate(VectorMaths(f), values, outer, point, at)

    def enter(self, f: Function, table: str, row: int, p: Expr, value: Expr) -> None:
        spread = value if lane_count(value) > 1 else f.splat(value, self.width)
        f.store(f.memory(table), row * self.pitch + p, spread)

    def tabulate(self, f: Function, outer: Expr, point: Expr, first: Expr, count: Expr) -> None:
        """The first corner's offset is negative where the sample lies outside."""
        m = VectorMaths(f)
        for p, sample in self.samples(f, outer, point, first, count):
            image = m.cast(sample.image, "int32") * self.image_stride
            for corner, (index, weight) in enumerate(corners(sample.axes)):
                offset = ravel(index, self.op.in_size) * self.pixel_stride + image
                self.enter(
                    f,
                    "offsets",
                    corner,
                    p,
                    offset if corner else m.select(sample.inside, offset, -1),
                )
                self.enter(f, "weights", corner, p, weight)

    def _operand(self, f: Function, operand: Operand, position: Expr) -> Expr:
        width, stride = self.width, operand.stride
        memory = f.memory(operand.name) + operand.start + position * stride
        left = width if self.positions % width == 0 else self.positions - position
        if stride == 0:
            return f.splat(f.cast(f.load(memory, 0, 1), "float64"), width)
        if stride > 4:
            return f.cast(f.load(memory, 0, Lanes(width, left), stride), "float64")
        span = (left - 1) * stride + 1
        parts = [
            f.load(memory, at, Lanes(width, span - at)) for at in range(0, stride * width, width)
        ]
        return f.cast(f.shuffle(parts, range(0, stride * width, stride)), "float64")

    def interpolate(self, f: Function, p: Expr, block: Block) -> list[Expr]:
        offsets, weights = f.memory("offsets") + p, f.memory("weights") + p
        totals = [f.variable(f.splat(self.op.fill, self.lanes, self.op.wide)) for _ in block]
        with f.when(f.read(offsets) >= 0):
            for corner in range(self.corners):
                pixel = self.source(f) + f.cast(f.read(offsets, corner * self.pitch), "int64")
                weight = f.let(f.splat(f.read(weights, corner * self.pitch), self.lanes))
                for total, value in zip(totals, self.read(f, pixel, block), strict=True):
                    total.value = f.fma(value, weight, total.value) if corner else value * weight
        return [total.value for total in totals]


class PointsTemplate(Streaming):
    name, step = "x86.points", Sampler
    computes, purpose = (GridSample, CropAndResize), "grid_sample and crop_and_resize"
