"""Deformable convolution.

for each tile of positions, for each tap:
    sample every input channel into a matrix of positions × channels
    multiply that by the tap's packed weights, in register tiles, onto the tile's sums
"""

import math
from collections.abc import Callable
from functools import partial

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.conv.deformable import DeformableConv
from tunecli.templates.bilinear import rounding_error
from tunecli.templates.guard import USUAL_ALLOWANCE
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import (
    Loader,
    RegisterTile,
    add_register_tile,
    panel_cycles,
    panel_widths,
    unrolled,
)
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.sampling.pixels import Block
from tunecli.templates.x86.sampling.points import Sampler
from tunecli.templates.x86.streaming.streams import Streaming, sweep
from tunecli.templates.x86.winograd import pairing
from tunecli.templates.x86.winograd.pairing import Pairing

Operands = Callable[[Expr], tuple[Loader, Loader]]  # of a step


class Deformer(Sampler):
    paired = False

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
        columns = ceil_div(op.out_channels // op.groups, width)
        add_register_tile(space, cpu, 16, columns, **(pairing.REGISTERS if cls.paired else {}))
        space.knob("unroll", [1] if cls.paired else [2, 1, 4])

    def _sets(self) -> int:
        return self.op.offset_groups

    def cycles(self) -> float:
        whole, rest = divmod(self.positions, self.tile)
        tiles = self.op.input[0] * (
            whole * ceil_div(self.tile, self.rows) + ceil_div(rest, self.rows)
        )
        per_step = pairing.step_cycles if self.paired else panel_cycles
        steps = self.depth * per_step(self.rows, self.columns, self.panel)
        steps += (
            self.paired
            * self.rows
            * (pairing.row_cycles(self.depth / self.width) + 2 * self.columns)
        )
        steps *= 1 + 0.1 * (4 * self.panel_size > self.cpu.l1_bytes)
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
        with f.parallel():
            op, width = self.op, self.width
            view = op.weight_view(next(tensor for tensor in op.inputs() if tensor.name == "weight"))
            with f.each([self.taps * op.groups]) as (matrix,):
                *tap, group = f.unravel(matrix, [*op.kernel, op.groups])
                with f.loops([self.depth, self.columns]) as (c, column):
                    k = f.let(column * width)
                    lanes = Lanes(width, self.outs - k)
                    value = f.load(f.memory("weight"), view.at(k, group, c, tap), lanes, view.outer)
                    f.store(self._weights(f, matrix, c, column), 0, value)
                self._packed(f, matrix)
            with f.each([op.out_channels]) as (k,):
                bias = f.load(f.memory("bias"), k, 1) if op.bias else f.const(0, op.wide)
                f.store(f.memory("biases"), k, bias)

    def _weights(self, f: Function, matrix: Expr, c: Expr, column: Expr) -> Memory:
        panel, v = f.div(column, self.panel), f.mod(column, self.panel)
        at = (matrix * self.panels + panel) * self.panel_size + (c * self.panel + v) * self.width
        return f.memory("panels") + f.let(at)

    def _packed(self, f: Function, matrix: Expr) -> None:
        """What one tap's and group's weights still need."""

    def work(self, f: Function) -> None:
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
            weights = self._weights(f, tap * groups + group, 0, panel * self.panel)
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
                    operands = partial(self._operands, f, x, weights)
                    self._sum(f, tile, operands, tap, band, panel)
                    for r, v, total in tile:
                        at, lanes = (
                            r * self.sum_pitch + v * width,
                            f.lanes(width, k + v * width, self.outs),
                        )
                        f.store(y, at, f.load(y, at, width) + total, lanes)

    def _operands(self, f: Function, x: Memory, weights: Memory, c: Expr) -> tuple[Loader, Loader]:
        return (
            lambda r: f.splat(f.read(x, r * self.sample_pitch + c), self.width),
            lambda v: f.load(weights, (c * self.panel + v) * self.width, self.width),
        )

    def _sum(self, f: Function, tile: RegisterTile, operands: Operands, *place: Expr) -> None:
        """`place` is the tile's tap, band and panel."""
        for c in unrolled(f, self.depth, self.config["unroll"]):
            tile.step(*operands(c))


class PairedDeformer(Deformer):
    paired = True

    @classmethod
    def declines(cls, op: DeformableConv, cpu: Cpu) -> str | None:
        if not pairing.pays(cpu):
            return "this CPU adds in the pipes that multiply"
        if op.wide != "float32" or op.groups > 1 or op.channels % 16 or not op.constant_weights:
            return "it needs float32 sums, constant weights, one group, and channels in 16s"
        return super().declines(op, cpu)

    @property
    def _pairing(self) -> Pairing:
        slack = max(pairing.MOST_ROUNDING, USUAL_ALLOWANCE / rounding_error([], self.depth)) ** 2
        return Pairing(1, self.depth, self.columns, self.width, self.rows, slack)

    def _scales(self, f: Function, tap: Expr) -> Memory:
        return f.memory("scales") + f.let(tap * self._pairing.scales_size)

    def _notes(self, f: Function, band: Expr) -> Memory:
        return f.memory("notes") + f.let(band * self._pairing.notes_size)

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        own, bands = self._pairing, ceil_div(self.tile, self.rows)
        frame.reserve("scales", "float32", self.taps * own.scales_size, "packed")
        frame.reserve("notes", "float32", bands * own.notes_size, "private")
        frame.reserve("factors", "float64", own.factors_size, "private")

    def _packed(self, f: Function, matrix: Expr) -> None:
        weights = partial(self._weights, f, matrix)
        self._pairing.pack(f, weights, self._scales(f, matrix), f.memory("factors"))

    def _multiply(self, f: Function, tap: Expr, count: Expr) -> None:
        samples, scales = f.memory("samples"), self._scales(f, tap)
        with f.loop(f.div(count + self.rows - 1, self.rows)) as band:

            def row(r: Expr) -> pairing.Row:
                start = samples + f.let((band * self.rows + r) * self.sample_pitch)
                for vector in unrolled(f, self._pairing.vectors, pairing.UNROLLED):
                    at = f.let(vector * self.width)
                    yield vector, f.load(start, at, self.width), partial(f.store, start, at)

            rows = f.let(f.min(count - band * self.rows, self.rows))
            notes = self._notes(f, band)
            self._pairing.balance(f, row, rows, scales, notes)
        super()._multiply(f, tap, count)

    def _sum(self, f: Function, tile: RegisterTile, operands: Operands, *place: Expr) -> None:
        tap, band, panel = place
        notes = self._notes(f, band)
        for paired in self._pairing.branches(f, notes):
            with f.loop(self.depth // pairing.RUN, name="run") as run:
                pairing.add_run(tile, lambda step: operands(run * pairing.RUN + step), paired)
        self._pairing.complete(f, tile, notes, self._scales(f, tap), panel * self.panel)


class DeformableTemplate(Streaming):
    name, step = "x86.deformable", Deformer
    computes, purpose = DeformableConv, "deformable_conv2d"


class PairedDeformableTemplate(DeformableTemplate):
    name, step = "x86.deformable_paired", PairedDeformer
    effective = True
