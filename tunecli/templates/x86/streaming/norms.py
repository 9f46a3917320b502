"""Norms of images: one pass for the statistics, and one that applies them."""

import math
from collections.abc import Mapping

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.space import Config, Space
from tunecli.ops.tensor.norms import BatchNorm, ChannelNorm, LayerNorm, Norm
from tunecli.templates.base import Program
from tunecli.templates.step import Area
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.columns import (
    Adder,
    Columns,
    reciprocal,
    write_lines,
)
from tunecli.templates.x86.streaming.line_norms import Lines
from tunecli.templates.x86.streaming.normalising import Normalising, affine, elementwise_constants
from tunecli.templates.x86.streaming.streams import Streaming

_TABLES = "centre", "scale", "shift"
_CHANNEL_CYCLES = 40  # from a channel's totals to its entries in the tables


class Images(Normalising):
    """
    for each piece of each image: sum d and d² for each channel, in float64    (`statistics`)
    for each group of channels: make tables of its mean and its inverse deviation
    for each piece: y = (x − centre) × scale + shift, then the epilogue        (`apply`)

    d is x less its channel's first value, so that a large mean cancels nothing. The centre is the
    mean as float32 rounds it, and the shift makes up the difference.

    A unit is the images that are normalised together. With channels last, that is one image. With
    channels first it is a group's planes, each an image of one channel. Unless the units are
    `split`, one thread takes a unit through all three stages while it is in the cache.
    """

    def __init__(self, op: Norm, cpu: Cpu, config: Config) -> None:
        self.planes, self.group, channels = 1, 1, 1
        if isinstance(op, ChannelNorm):
            self.units = op.input[0]
            self.pixels, self.group = math.prod(op.in_size), op.group_size
            if op.channels_last or self.pixels == 1:
                channels = op.channels
            else:
                self.planes = self.group
                self.units *= op.channels // self.group
        else:
            self.units = math.prod(op.input[: op.parameter_axes.start])
            self.pixels = math.prod(op.parameter_shape)
        super().__init__(op, cpu, config, channels)
        self.split = config.get("split", False)
        self.fixed = isinstance(op, BatchNorm)  # its tables are made once, from constants
        self.by_element = isinstance(op, LayerNorm)  # and not by channel, are its constants

    @classmethod
    def declines(cls, op: Norm, cpu: Cpu) -> str | None:
        return "its lines are short" if not Lines.declines(op, cpu) else None

    @classmethod
    def add_knobs(cls, space: Space, op: Norm, cpu: Cpu) -> None:
        space.knob("split", [False, True] if cpu.threads > 1 else [False])
        space.couple("split", "parallel")

    @property
    def columns(self) -> Columns:
        dense = self.in_pitch == self.out_pitch == self.channels
        return Columns(self.pixels, self.channels, 2 * self.width, dense)

    @property
    def pieces(self) -> int:
        """Of each image."""
        return self.columns.pieces(self.cpu.threads) if self.split else 1

    def items(self) -> int:
        return self.units * (self.planes * self.pieces if self.split else 1)

    def cycles(self) -> float:
        each = 2 + self.op.tail.cost / 2 + (0 if self.fixed else 3)
        cycles = math.prod(self.op.input) / self.width * each
        if self.fixed:
            return cycles + self.split
        cycles += self.units * self.planes * self.channels * _CHANNEL_CYCLES
        return cycles + self.split * 2 * costs.LAUNCH_CYCLES * self.cpu.threads

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        images, room = self.planes * (self.units if self.split else 1), self.columns.room
        if self.fixed:
            frame.reserve("tables", self.op.wide, self._fixed_images * self._table_size, "packed")
            return
        area: Area = "shared" if self.split else "private"
        frame.reserve("tables", self.op.wide, images * self._table_size, area)
        frame.reserve("totals", "float64", images * self.pieces * 2 * room, area)
        frame.reserve("pivots", "float64", room, "private")

    @property
    def _table_names(self) -> tuple[str, ...]:
        if "slope" in self.op.tail.names and not self.by_element:
            return (*_TABLES, "slope")
        return _TABLES

    @property
    def _table_length(self) -> int:
        return 1 if self.channels == 1 else self.columns.room

    @property
    def _table_size(self) -> int:
        return len(self._table_names) * self._table_length

    @property
    def _fixed_images(self) -> int:
        return self.op.channels // self.channels

    def pack(self, f: Function) -> None:
        super().pack(f)
        if self.fixed:
            with f.parallel(), f.each([self._fixed_images, self.channels]) as (image, c):
                given = (self.constant(f, name, image + c) for name in ("mean", "variance"))
                mean, variance = (f.cast(value, "float64") for value in given)
                self._tabulate(f, image, c, mean, self._inverse_deviation(f, variance))

    def run(self, f: Function) -> None:
        if self.split and not self.fixed:
            self.statistics(f)
        super().run(f)

    def statistics(self, f: Function) -> None:
        """The launches that make the tables, where the units are split."""
        with f.parallel(), f.each([self.units * self.planes, self.pieces]) as (image, piece):
            self._sum(f, image, piece)
        with f.parallel(), f.each([self.units]) as (unit,):
            self._conclude(f, unit)

    def work(self, f: Function) -> None:
        if not self.split:
            with f.each([self.units]) as (unit,):
                if not self.fixed:
                    with f.loop(self.planes) as plane:
                        self._sum(f, unit * self.planes + plane, 0)
                    self._conclude(f, unit)
                with f.loop(self.planes) as plane:
                    self.apply(f, unit * self.planes + plane, 0)
            return
        # What was read last is still in the cache. A small tensor is, whole, and near its core.
        backwards = usual(self.op.inputs()[0].nbytes) > self.cpu.l3_bytes / 4 and not self.fixed
        with f.each([self.items()]) as (item,):
            item = self.items() - 1 - item if backwards else item
            self.apply(f, *f.unravel(item, [self.units * self.planes, self.pieces]))

    def _slot(self, f: Function, image: Expr) -> Expr:
        """Of an image's totals and tables."""
        if self.fixed:
            return f.mod(image, self._fixed_images)
        return image if self.split else f.mod(image, self.planes)

    def _totals(self, f: Function, image: Expr, piece: Expr) -> list[Memory]:
        room = self.columns.room
        start = f.let((self._slot(f, image) * self.pieces + piece) * 2 * room)
        return [f.memory("totals") + start + n * room for n in (0, 1)]

    def _tables(self, f: Function, image: Expr) -> dict[str, Memory]:
        tables = f.memory("tables") + f.let(self._slot(f, image) * self._table_size)
        return {name: tables + n * self._table_length for n, name in enumerate(self._table_names)}

    def _input(self, f: Function, image: Expr) -> Memory:
        return f.memory("input") + f.let(image * self.pixels * self.in_pitch)

    def _pivot(self, f: Function, image: Expr, channel: Expr, lanes: Lanes | int = 1) -> Expr:
        first = f.cast(f.load(self._input(f, image), channel, lanes), "float64")
        return f.let(first if self.op.centred else f.like(0, first))

    def _sum(self, f: Function, image: Expr, piece: Expr) -> None:
        columns, pivots = self.columns, f.memory("pivots")
        if self.channels > 1 < columns.fold:
            with f.loops([columns.fold, self.channels]) as (pixel, c):
                f.write(pivots, pixel * self.channels + c, self._pivot(f, image, c))

        def rule(at: Expr, lanes: Lanes) -> Adder:
            if columns.fold == 1:
                pivot = self._pivot(f, image, at, lanes)
            elif self.channels == 1:
                pivot = f.let(f.splat(self._pivot(f, image, 0), lanes.width))
            else:
                pivot = f.let(f.load(pivots, at, lanes.width))

            def add(totals: list[Expr], x: Expr) -> list[Expr]:
                d = f.let(f.cast(x, "float64") - pivot)
                return [totals[0] + d, f.fma(d, d, totals[1])]

            return add

        x, totals = self._input(f, image), self._totals(f, image, piece)
        for memory in totals:
            columns.clear(f, memory)
        columns.accumulate(f, x, self.in_pitch, (piece, self.pieces), totals, rule)

    def _conclude(self, f: Function, unit: Expr) -> None:
        """From the totals of a unit's pieces to its tables."""
        columns, zero = self.columns, f.const(0, "float64")
        with f.loop(self.planes) as plane:
            for totals in self._totals(f, unit * self.planes + plane, 0):
                columns.gather(f, totals, self.pieces, 2 * columns.room, lambda a, b: a + b)

        def place(member: Expr) -> tuple[Expr, Expr]:
            """The image and the channel of a group's member."""
            if self.planes > 1:
                return unit * self.planes + member, 0
            return unit, group * self.group + member

        def moments(image: Expr, c: Expr) -> tuple[Expr, Expr]:
            """One channel's mean and variance. Uncentred, they are 0 and the mean square."""
            share = reciprocal(f, self.pixels, "float64")
            d, square = (f.let(f.read(t, c) * share) for t in self._totals(f, image, 0))
            if not self.op.centred:
                return zero, square
            return f.let(self._pivot(f, image, c) + d), f.let(square - d * d)

        with f.loop(self.planes * self.channels // self.group, name="group") as group:
            mean, variance = moments(*place(0))
            if self.group > 1:
                shifts, squares = f.variable(zero), f.variable(zero)
                with f.loop(self.group, name="member") as member:
                    own_mean, own_variance = moments(*place(member))
                    shifts.value += own_mean - mean
                    squares.value += own_variance + (own_mean - mean) * (own_mean - mean)
                share = f.const(1 / self.group, "float64")
                shift = f.let(shifts.value * share)
                mean, variance = f.let(mean + shift), f.let(squares.value * share - shift * shift)
            inverse = self._inverse_deviation(f, f.select(variance < zero, zero, variance))
            with f.loop(self.group, name="member") as member:
                self._tabulate(f, *place(member), mean, inverse)

    def _inverse_deviation(self, f: Function, variance: Expr) -> Expr:
        deviation = f.intrinsic("llvm.sqrt", variance + f.const(self.op.epsilon, "float64"))
        return f.let(f.const(1, "float64") / deviation)

    def _tabulate(self, f: Function, image: Expr, c: Expr, mean: Expr, inverse: Expr) -> None:
        weight = bias = slope = None
        if not self.by_element:
            own = f.mod(image * self.channels + c, self.op.channels)
            weight, bias, slope = (self.constant(f, n, own) for n in ("weight", "bias", "slope"))
        centre = f.let(f.cast(mean, self.op.wide))
        scale = f.let(inverse if weight is None else inverse * f.cast(weight, "float64"))
        shift = (f.cast(centre, "float64") - mean) * scale
        shift = shift if bias is None else shift + f.cast(bias, "float64")
        entries = zip(self._tables(f, image).values(), (centre, scale, shift, slope), strict=False)
        for table, entry in entries:
            entry = f.let(f.cast(entry, self.op.wide))
            with f.loop(1 if self.channels == 1 else self.columns.fold) as pixel:
                f.write(table, pixel * self.channels + c, entry)

    def apply(self, f: Function, image: Expr, piece: Expr) -> None:
        """One piece of the output, from the tables."""
        columns, tables, x = self.columns, self._tables(f, image), self._input(f, image)
        out = f.memory("output") + f.let(image * self.pixels * self.out_pitch)
        lone = {name: f.let(f.read(t)) for name, t in tables.items() if self.channels == 1}

        def write(row: Expr, count: int) -> None:
            pixel = f.let(row * columns.fold)

            def value(at: Expr, lanes: Lanes) -> list[Expr]:
                t = {
                    name: f.splat(lone[name], lanes.width) if lone else f.load(table, at, lanes)
                    for name, table in tables.items()
                }
                for line in range(0, lanes.width, 16):
                    f.prefetch(x, pixel * self.in_pitch + at + line + 512)
                given = f.load(x, pixel * self.in_pitch + at, lanes)
                y, slope = f.fma(given - t["centre"], t["scale"], t["shift"]), t.get("slope")
                if self.by_element:
                    weight, bias, slope = elementwise_constants(self, f, pixel + at, lanes)
                    y = affine(f, y, weight, bias)
                place = (image * self.pixels + pixel) * self.channels + at
                return [self.finished(f, y, slope, place, lanes)]

            write_lines(f, [out + pixel * self.out_pitch], count, columns.width, value)

        if columns.rows:
            with f.loop(*columns.piece(f, piece, self.pieces), name="row") as row:
                write(row, columns.length)
        if columns.rest:
            with f.when(piece >= self.pieces - 1):
                write(columns.rows, columns.rest)


class NormTemplate(Streaming):
    name, step, in_place = "x86.norm", Images, True
    computes, purpose = Norm, "normalisations"
    variable = True

    def pitched(self, op: Norm) -> tuple[str, ...]:
        return ("input", "output") if isinstance(op, ChannelNorm) and op.channels_last else ()

    def build_pitched(
        self, op: Norm, target: Cpu, config: Config, pitches: Mapping[str, int]
    ) -> Program:
        op = op.freed()
        step = Images(op, target, config)
        step.in_pitch, step.out_pitch = (pitches.get(t, step.channels) for t in ("input", "output"))
        return self.program(step)
