"""Sliding windows, line by line. With channels first, each channel is an image of one channel."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import is_integer
from tunecli.ops.conv.layer import Window
from tunecli.ops.tensor.pooling import MaxPool, MaxPoolBackward
from tunecli.templates.tir import Expr, Memory, Variable, ceil_div
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.lines import MOST_PIXELS, NOTHING, Line, Source, load_parts
from tunecli.templates.x86.streaming.streams import (
    Stream,
    Streaming,
    add_prefetch,
    pairwise_sum,
    planes,
)

_WIDEST = 32  # taps along a line, which are unrolled
_MOST_UNROLLED = 25  # taps; a larger window loops over its lines


class Windowed(Stream):
    def __init__(self, op: Any, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.run_length = op.channels if op.channels_last else 1
        self.images = op.input[0] * op.channels // self.run_length
        # An image of one column is the same memory, with the same indices, as one of one line.
        column = op.in_size[-1] == op.out_size[-1] == 1
        self.down, self.across = (Window(1, 1), *op.windows)[-2:][:: -1 if column else 1]

    @classmethod
    def declines(cls, op: Any, cpu: Cpu) -> str | None:
        if op.rank == 3:
            return "it is for one or two spatial axes"
        if max(op.kernel) > _WIDEST:
            return f"it unrolls windows of up to {_WIDEST} taps a side"
        plan = cls(op, cpu, {})
        if plan.across.size > MOST_PIXELS or math.prod(op.in_size) >= 2**31:
            return "the image is too large"
        line = plan.line()
        return "too many windows meet the image's edge" if line and line.too_irregular else None

    def line(self) -> Line | None:
        return None

    def vectors(self, pixels: int) -> int:
        return ceil_div(pixels * self.run_length, self.width)

    def sharing(self, sources: list[Source]) -> list[list[Source]]:
        """In groups that share their loads."""
        return [sources] if self.run_length < self.width else [[source] for source in sources]


class _Best:
    """The first of the largest values offered or, with `keep_nan`, the last NaN; and its index."""

    def __init__(self, f: Function, keep_nan: bool) -> None:
        self.f, self.keep_nan, self.empty = f, keep_nan, True

    def offer(self, value: Expr, index: Expr) -> None:
        f = self.f
        if self.empty:
            self.value, self.index, self.empty = f.variable(value), f.variable(index), False
            return
        wins = VectorMaths(f).beats(value, self.value.value, self.keep_nan)
        self.index.value = f.select(wins, index, self.index.value)
        self.value.value = f.select(wins, value, self.value.value)


class Maximum(Windowed):
    """
    for each band of `rows` output lines, for each vector along them, for each input line:
        shuffle each tap's pixels into place; keep the larger ones and their indices
        offer those to the output lines whose windows hold this line

    A tap in the padding is replaced by the nearest that is not, which changes no result.
    Testing each tap for a NaN would cost as much again, so a band with one is done again.
    """

    @classmethod
    def add_knobs(cls, space: Space, op: MaxPool, cpu: Cpu) -> None:
        w = cls(op, cpu, {}).down
        most = 1 if w.dilation > 1 else 4 if math.prod(op.kernel) <= _MOST_UNROLLED else 8
        space.split("rows", w.out, most=most, default=2)
        add_prefetch(space, op, cpu, "none")

    def cycles(self) -> float:
        rows, w = self.config["rows"], self.down
        lines = w.kernel + (rows - 1) * w.stride
        shuffles = (self.run_length < self.width) * (self.across.stride - 1)
        taps = self.across.kernel * (1.2 + shuffles / 3)
        band = lines * taps + rows * (w.kernel + 2 + rows) + 4  # more rows make more streams
        return band * self.images * ceil_div(w.out, rows) * self.vectors(self.across.out)

    def line(self) -> Line:
        w = self.across
        starts = np.arange(w.out) * w.stride - w.before
        first, last = -(starts // w.dilation), (w.size - 1 - starts) // w.dilation
        maps = [starts + np.clip(tap, first, last) * w.dilation for tap in range(w.kernel)]
        return Line(maps, self.run_length, self.width)

    def _row(self, f: Function, out: Expr, tap: Expr) -> Expr:
        """The first pixel of a tap's input line."""
        w = self.down
        start = f.index(out * w.stride - w.before)
        if w.before:
            tap = f.max(tap, -(start // w.dilation))
        if w.after > 0:
            tap = f.min(tap, (w.size - 1 - start) // w.dilation)
        return f.let((start + tap * w.dilation) * self.across.size)

    def work(self, f: Function) -> None:
        rows, height = self.config["rows"], self.down.out
        with planes(f, [self.images], ceil_div(height, rows)) as ((n,), first, last):
            with f.loop(first, last, name="band") as band:
                y = f.let(f.min(band * rows, height - rows))  # the last band overlaps
                total = self._band(f, n, y, rows, careful=False)
                if not is_integer(self.op.dtype):
                    with f.when(f.tirx.isnan(f.let(f.lane_sum(total)))), f.loop(rows) as row:
                        self._band(f, n, y + row, 1, careful=True)

    def _band(self, f: Function, n: Expr, y: Expr, rows: int, careful: bool) -> Expr:
        """Gives a NaN if any tap is one. Only if `careful` does that win."""
        op, w, run = self.op, self.down, self.run_length
        image = f.memory("input") + f.let(n * math.prod(op.in_size) * run)
        length = self.across.out * run
        outs = [f.memory(t.name) + f.let((n * w.out + y) * length) for t in op.outputs()]
        looped = careful or math.prod(op.kernel) > _MOST_UNROLLED
        windows = [range(row * w.stride, row * w.stride + w.kernel) for row in range(rows)]
        unrolled = [] if looped else sorted(set().union(*windows))
        lines = {tap: self._row(f, y, tap) for tap in unrolled}
        span = self.width * (self.across.stride if run < self.width else 1)
        seen = f.variable(f.splat(0, self.width, op.wide))
        for at, lanes, taps in self.line().vectors(f):
            bests = [_Best(f, careful) for _ in windows]
            for tap, line in lines.items():
                if tap >= w.kernel - w.stride:
                    self.fetch(f, image + line * run + taps[0].start, span)
                found = self._along(f, image, line, taps, seen, careful)
                for best in (best for best, own in zip(bests, windows, strict=True) if tap in own):
                    best.offer(*found)
            if looped:
                lowest = f.splat(VectorMaths(f).lowest(op.wide), self.width)
                for best, own in zip(bests, windows, strict=True):
                    top = self._row(f, y, own.start)
                    best.offer(lowest, taps[0].pixels(f, top - taps[0].pixel))
                with f.loop(windows[-1].stop, name="tap") as tap:
                    found = self._along(f, image, self._row(f, y, tap), taps, seen, careful)
                    for best, own in zip(bests, windows, strict=True):
                        with f.when(rows == 1 or f.all(tap >= own.start, tap < own.stop)):
                            best.offer(*found)
            for row, best in enumerate(bests):
                flat = best.index.value + f.cast(f.index(taps[0].pixel), "int32")
                for out, result in zip(outs, (best.value.value, flat), strict=False):
                    self.fetch(f, out + row * length + at, self.width, out=True)
                    f.store(out, row * length + at, result, lanes)
        return seen.value

    def _along(
        self,
        f: Function,
        image: Memory,
        line: Expr,
        taps: list[Source],
        seen: Variable,
        careful: bool,
    ) -> tuple[Expr, Expr]:
        """One line's maximum. Its index counts from the first tap's pixel, which saves work."""
        best, values = _Best(f, careful), []
        for group in self.sharing(taps):
            parts = load_parts(f, image + line * self.run_length, group)
            for tap in group:
                parts.append((tap.offsets, tap.pick(f, parts)))
                values.append(f.let(f.widen(parts[-1][1], self.op.dtype)))
                best.offer(values[-1], tap.pixels(f, -taps[0].pixel))
        while len(values) > 2:  # on the multipliers, since the adders are busy comparing
            values = [*values[3:], f.fma(*values[:3])]
        seen.value = seen.value + pairwise_sum(values)
        return best.value.value, best.index.value + f.cast(line, "int32")


class Routing(Windowed):
    """The input falls into cells of `stride` pixels a side, which all meet their windows alike.

    for each few `rows` of cells, for each vector along them:
        for each window that meets the cell: add its gradient to the pixel that its index names
        interleave the sums of the cell's pixels, and store them
    """

    @classmethod
    def declines(cls, op: MaxPoolBackward, cpu: Cpu) -> str | None:
        long = max(w.stride for w in op.windows) > 8
        return "it unrolls strides of up to 8" if long else super().declines(op, cpu)

    @classmethod
    def add_knobs(cls, space: Space, op: MaxPoolBackward, cpu: Cpu) -> None:
        shared = cls(op, cpu, {}).down.stride <= 2 and math.prod(op.kernel) <= _MOST_UNROLLED
        space.knob("rows", [2, 1] if shared else [1])
        add_prefetch(space, op, cpu, "inputs")

    def cycles(self) -> float:
        down, across = self.down, self.across
        each = down.kernel * across.kernel + down.stride * across.stride**2 / 2 + 6
        cells = ceil_div(across.size, across.stride)
        return 1.2 * each * self.images * ceil_div(down.size, down.stride) * self.vectors(cells)

    def line(self) -> Line:
        """A map for each of a cell's pixels, then one for each window that meets it."""
        w = self.across
        cells = np.arange(ceil_div(w.size, w.stride))
        maps = [np.where(cells * w.stride + p < w.size, cells, NOTHING) for p in range(w.stride)]
        for windows in (cells + shift for shift in _meetings(w, 1)):
            maps.append(np.where((windows >= 0) & (windows < w.out), windows, NOTHING))
        return Line(maps, self.run_length, self.width, block=max(1, self.width // self.run_length))

    def work(self, f: Function) -> None:
        height, run, stride = self.down.size, self.run_length, self.across.stride
        high, length = self.config["rows"] * self.down.stride, self.across.size * run
        with (
            planes(f, [self.images], ceil_div(height, high)) as ((n,), first, last),
            f.loop(first, last) as band,
        ):
            top = f.let(f.index(band * high))
            out = f.memory("grad_input") + f.let((n * height + top) * length)
            for at, _, sources in self.line().vectors(f):
                own = sources[:stride]
                cells = own[0].pixels(f, 0) * stride + f.cast(top * self.across.size, "int32")
                start = at + (own[0].pixel + own[0].shifts[0]) * (stride - 1) * run
                for row, sums in enumerate(self._sums(f, n, band, f.let(cells), sources[stride:])):
                    with f.when(row <= (height - 1) % high or top + row < height):
                        self._store(f, out + row * length + start, own, sums)

    def _sums(
        self, f: Function, n: Expr, band: Expr, cells: Expr, sources: list[Source]
    ) -> list[list[Expr]]:
        """For each row and column of the cells whose first pixels have these indices."""
        m, tall, zero = VectorMaths(f), self.config["rows"], f.splat(0, self.width, self.op.wide)
        sums = [[zero] * self.across.stride for _ in range(tall * self.down.stride)]
        meetings = zip(sources, _meetings(self.across, 1).values(), strict=True)
        met = [(source, columns) for source, columns in meetings if not source.empty]
        for number, (shift, rows) in enumerate(_meetings(self.down, tall).items() if met else ()):
            y = f.index(band * tall + shift)
            found = self._windows(f, n, y, [source for source, _ in met], new=number < tall)
            for (index, value), (_, columns) in zip(found, met, strict=True):
                for row, column in itertools.product(rows, columns):
                    named = m.equal(index - cells, row * self.across.size + column)
                    total = sums[row][column]
                    added = value if total is zero else total + value
                    sums[row][column] = f.let(m.select(named, added, total))
        return sums

    def _windows(
        self, f: Function, n: Expr, y: Expr, sources: list[Source], new: bool
    ) -> Iterator[tuple[Expr, Expr]]:
        """Their indices as int32, and their gradients: 0 where an index has more bits."""
        m, width, height = VectorMaths(f), self.width, self.down.out
        line = n * height + f.min(f.max(y, 0), height - 1)
        start = f.let(line * self.across.out * self.run_length)
        memories = [f.memory(name) + start for name in ("indices", "grad_output")]
        exists = f.splat(f.cast(m.within(y, height), "uint32"), width)
        for memory in memories * new:
            self.fetch(f, memory + sources[0].start, width)
        for group in self.sharing(sources):
            indices, values = [], []
            parts = (load_parts(f, memory, group) for memory in memories)
            for (held, index), (_, value) in zip(*parts, strict=True):
                words, value = f.bits_as(index, "uint32"), f.widen(value, self.op.dtype)
                low, high = (f.shuffle([words], range(half, 2 * width, 2)) for half in (0, 1))
                indices.append((held, f.let(f.bits_as(low, "int32"))))
                values.append((held, f.let(m.select(high < exists, value, 0))))
            for source in group:
                gaps = f.splat(0, width, self.op.wide) if None in source.offsets else None
                yield source.pick(f, indices), source.pick(f, values, gaps)

    def _store(self, f: Function, out: Memory, own: list[Source], sums: list[Expr]) -> None:
        """From a vector for each of a cell's pixels to the order of memory."""
        width, run = self.width, self.run_length
        places = sorted(
            (lane // run, pixel, lane)
            for pixel, source in enumerate(own)
            for lane, offset in enumerate(source.offsets)
            if offset is not None
        )
        order = [pixel * width + lane for _, pixel, lane in places]
        for vector, at in enumerate(range(0, len(order), width)):
            part = order[at : at + width]
            value = f.shuffle(sums, part + part[-1:] * (width - len(part)))
            self.fetch(f, out + vector * max(run, width), width, out=True)
            f.store(out, vector * max(run, width), value, Lanes(width, len(part)))


def _meetings(w: Window, strides: int) -> dict[int, list[int]]:
    """The pixels of so many cells that each window holds. Windows count from the first cell's."""
    found: dict[int, list[int]] = {}
    for stride, tap in itertools.product(range(strides), range(w.kernel)):
        windows, pixel = divmod(tap * w.dilation - w.before, w.stride)
        found.setdefault(stride - windows, []).append(stride * w.stride + pixel)
    return dict(sorted(found.items(), reverse=True))


class MaxPoolTemplate(Streaming):
    name, step = "x86.max_pool", Maximum
    computes, purpose = MaxPool, "max pools"


class RoutingTemplate(Streaming):
    name, step = "x86.unpool", Routing
    computes, purpose = MaxPoolBackward, "max_pool2d_backward"
