"""Sampling at given points, and deformable convolution.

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
from tunecli.ops.crop import CropAndResize
from tunecli.ops.deformable import DeformableConv
from tunecli.ops.grid_sample import GridSample
from tunecli.ops.interpolation import corners
from tunecli.ops.maths import unravel
from tunecli.ops.points import Operand, Sample
from tunecli.templates.tir import Expr, ceil_div, ravel, round_up
from tunecli.templates.x86 import costs
from tunecli.templates.x86.frame import Frame, Function
from tunecli.templates.x86.multiply import (
    RegisterTile,
    add_register_tile,
    panel_cycles,
    panel_widths,
    unrolled,
)
from tunecli.templates.x86.pixels import Block, PixelKernel
from tunecli.templates.x86.streams import Streaming, VectorMaths, counting, sweep
from tunecli.templates.x86.vector import Lanes, lane_count


class Sampler(PixelKernel):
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
        """This thread's: the output image, the first position, and how many there are."""
        with f.each([self.op.out_shape[0], ceil_div(self.positions, self.tile)]) as (outer, tile):
            first = f.let(tile * self.tile)
            ragged = self.positions % self.tile
            yield (
                outer,
                first,
                f.let(f.min(self.tile, self.positions - first)) if ragged else self.tile,
            )

    def run(self, f: Function) -> None:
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


class Deformer(Sampler):
    """
    for each tile of positions, for each tap:
        sample every input channel into a matrix of positions × channels
        multiply that by the tap's packed weights, in register tiles, onto the tile's sums
    """

    packs = True

    def __init__(self, op: DeformableConv, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.taps, self.rows, self.panel = math.prod(op.kernel), config["rows"], config["vectors"]
        self.depth, self.outs = op.channels // op.groups, op.out_channels // op.groups
        self.columns = ceil_div(self.outs, self.width)
        self.panels = ceil_div(self.columns, self.panel)
        self.panel_size = self.depth * self.panel * self.width
        # An odd number of cache lines, so that the rows of a register tile use different sets.
        self.sample_pitch, self.sum_pitch = (
            (ceil_div(n, 16) | 1) * 16 for n in (op.channels, op.out_channels + self.width)
        )

    @classmethod
    def add_knobs(cls, space: Space, op: DeformableConv, cpu: Cpu) -> None:
        super().add_knobs(space, op, cpu)
        width = cpu.vector_bytes // (8 if op.wide == "float64" else 4)
        add_register_tile(space, cpu, 16, ceil_div(op.out_channels // op.groups, width))
        space.knob("unroll", [2, 1, 4])

    def _sets(self) -> int:
        return self.op.offset_groups

    def cycles(self) -> float:
        whole, rest = divmod(self.positions, self.tile)
        tiles = self.op.input[0] * (
            whole * ceil_div(self.tile, self.rows) + ceil_div(rest, self.rows)
        )
        steps = self.depth * panel_cycles(self.rows, self.columns, self.panel)
        weights = 4 * self.op.terms * self.op.out_channels
        fetching = costs.stream_cycles(self.cpu, weights * self.items(), weights, weights) / 2
        each = self.taps * self.op.groups * (steps + 2 * self.rows * self.columns)
        own = 4 * self.tile * (self.sample_pitch + self.sum_pitch)
        each *= 1 + max(0, own / self.cpu.l2_bytes - 0.5) / 4  # the tile leaves the cache
        return super().cycles() + tiles * each + fetching

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        op, rows = self.op, round_up(self.tile, self.rows)
        frame.reserve("samples", op.wide, rows * self.sample_pitch, "private")
        frame.reserve("sums", op.wide, rows * self.sum_pitch, "private")
        frame.reserve(
            "panels", op.wide, self.taps * op.groups * self.panels * self.panel_size, "packed"
        )
        frame.reserve("biases", op.wide, op.out_channels, "packed")

    def pack(self, f: Function) -> None:
        """As [tap, group, panel, input channel, output channel]."""
        op, width = self.op, self.width
        view = op.weight_view(next(tensor for tensor in op.inputs() if tensor.name == "weight"))
        extents = [*op.kernel, op.groups, self.panels, self.depth, self.panel]
        with f.each(extents) as at:
            *tap, group, panel, c, v = at
            k = f.let((panel * self.panel + v) * width)
            lanes = Lanes(width, f.max(self.outs - k, 0))
            value = f.load(f.memory("weight"), view.at(k, group, c, tap), lanes, view.outer)
            f.store(f.memory("panels"), ravel(at, extents) * width, value)
        with f.each([op.out_channels]) as (k,):
            bias = f.load(f.memory("bias"), k, 1) if op.bias else f.const(0, op.wide)
            f.store(f.memory("biases"), k, bias)

    def run(self, f: Function) -> None:
        op, samples, sums = self.op, f.memory("samples"), f.memory("sums")
        shared = op.channels // op.offset_groups
        with self.tiles(f) as (n, first, count):
            with f.loop(count) as p:
                for k, lanes in sweep(f, op.out_channels, self.width):
                    f.store(
                        sums, p * self.sum_pitch + k, f.load(f.memory("biases"), k, lanes), lanes
                    )
            with f.loop(self.taps, name="tap") as tap:
                with f.loop(op.offset_groups) as group:
                    self.tabulate(f, n, f.index(group * self.taps + tap), first, count)
                    with f.loop(count) as p:
                        for block in self.blocks(f, shared, group * shared):
                            for (c, lanes), value in zip(
                                block, self.interpolate(f, p, block), strict=True
                            ):
                                f.store(samples, p * self.sample_pitch + c, value, lanes)
                self._multiply(f, tap, count)

            def finished(p: Expr, block: Block) -> list[Expr]:
                return [f.load(sums, p * self.sum_pitch + k, self.lanes) for k, _ in block]

            self.write(f, n, first, count, finished)

    def _multiply(self, f: Function, tap: Expr, count: Expr) -> None:
        width, groups = self.width, self.op.groups
        with f.loops([groups, self.panels]) as (group, panel):
            weights = f.memory("panels") + f.let(
                ((tap * groups + group) * self.panels + panel) * self.panel_size
            )
            k = f.let(panel * self.panel * width)
            for vectors in panel_widths(f, panel, self.columns, self.panel):
                with f.loop(f.div(count + self.rows - 1, self.rows)) as band:
                    x = f.memory("samples") + f.let(
                        band * self.rows * self.sample_pitch + group * self.depth
                    )
                    y = f.memory("sums") + f.let(
                        band * self.rows * self.sum_pitch + group * self.outs + k
                    )
                    tile = RegisterTile(f, self.rows, vectors, f.splat(0, width, self.op.wide))
                    for c in unrolled(f, self.depth, self.config["unroll"]):
                        tile.step(
                            lambda r: f.splat(f.read(x, r * self.sample_pitch + c), width),  # noqa: B023
                            lambda v: f.load(weights, (c * self.panel + v) * width, width),  # noqa: B023
                        )
                    for r, v, total in tile:
                        at, lanes = (
                            r * self.sum_pitch + v * width,
                            f.lanes(width, k + v * width, self.outs),
                        )
                        f.store(y, at, f.load(y, at, width) + total, lanes)


class PointsTemplate(Streaming):
    name, kernel = "x86.points", Sampler
    computes, purpose = (GridSample, CropAndResize), "grid_sample and crop_and_resize"


class DeformableTemplate(Streaming):
    name, kernel = "x86.deformable", Deformer
    computes, purpose = DeformableConv, "deformable_conv2d"
