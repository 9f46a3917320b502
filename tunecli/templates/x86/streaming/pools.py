"""Max and average pools of any rank, in two stages. With channels first, a channel is an image.

for each line of the output, a `span` of pixels at a time:
    combine the input lines that its windows hold into one padded line, which stays in L1
    combine each window's pixels along that line
"""

import math
from collections.abc import Sequence

from tunecli.core.machine import Cpu
from tunecli.core.sizes import maybe, usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import is_integer
from tunecli.ops.conv.layer import Window
from tunecli.ops.tensor.pooling import LONGEST_NARROW_SUM, AveragePool, MaxPool, taps_within
from tunecli.templates.tir import Expr, Memory, Variable, ceil_div, ravel
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.multiply import unrolled
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.columns import write_lines
from tunecli.templates.x86.streaming.streams import Stream, Streaming, constants, sweep

_LINE_ELEMENTS = 4096
_WIDEST_SHUFFLED = 4  # stride
_NO_INDEX = 1 << 30  # of the padding, which loses every tie


class WindowPool(Stream):
    def __init__(self, op: MaxPool | AveragePool, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        *self.outer, self.across = op.windows
        w, self.averages = self.across, isinstance(op, AveragePool)
        self.indexed = len(op.outputs()) > 1
        self.channels = op.channels if op.channels_last else 1
        self.images = op.input[0] * op.channels // self.channels
        most = max(1, (_LINE_ELEMENTS // self.channels - w.reach) // w.stride + 1)
        self.span = max(most, ceil_div(2 * w.reach, w.stride))
        self.spans = ceil_div(w.out, self.span)
        if isinstance(w.out, int):
            self.span = ceil_div(w.out, self.spans)
        self.held = (self.span - 1) * w.stride + w.reach  # pixels of the line
        # Where they are few channels, a vector has the outputs of several pixels.
        self.pixels = 1
        if self.width % self.channels == 0 and w.stride <= _WIDEST_SHUFFLED:
            self.pixels = min(self.width // self.channels, 1 << self.span.bit_length() - 1)
        long = max(w.kernel, math.prod(op.kernel[:-1])) > LONGEST_NARROW_SUM
        self.dtype = "float64" if self.averages and long else op.wide
        self.block = self.width * config.get("vectors", 1)

    @classmethod
    def declines(cls, op: MaxPool | AveragePool, cpu: Cpu) -> str | None:
        return "the image is too large" if math.prod(op.in_size) >= _NO_INDEX // 2 else None

    @classmethod
    def add_knobs(cls, space: Space, op: MaxPool | AveragePool, cpu: Cpu) -> None:
        space.knob("vectors", [2, 1] if len(op.outputs()) > 1 else [4, 2, 1])

    def items(self) -> int:
        return self.images * math.prod(self.op.out_size[:-1]) * self.spans

    def cycles(self) -> float:
        lines, w = math.prod(self.op.kernel[:-1]), self.across
        first = ceil_div(self.held * self.channels, self.width) * (lines + 1)
        vectors = ceil_div(self.span, self.pixels) * ceil_div(self.channels, self.width)
        second = vectors * (w.kernel * (w.stride if self.pixels > 1 else 1) + 1)
        return self.items() * ((first + second) * (1 + 1.5 * self.indexed) + 30)

    def reserve(self, frame: Frame) -> None:
        size = self.held * self.channels + _WIDEST_SHUFFLED * self.block
        frame.reserve("line", self.dtype, size, "private")
        if self.indexed:
            frame.reserve("line_indices", "int32", size, "private")

    def work(self, f: Function) -> None:
        w, out_size = self.across, self.op.out_size
        with f.each([self.images, *out_size[:-1], self.spans]) as (n, *line, span):
            if isinstance(w.out, int):  # the last span overlaps
                first, count = f.let(f.min(span * self.span, w.out - self.span)), self.span
            else:
                first = f.let(f.index(span * self.span))
                count = f.let(f.min(w.out - first, self.span))
            lines = [f.memory(name) for name in ["line", "line_indices"][: 1 + self.indexed]]
            self._combine_lines(f, n, line, first, (count - 1) * w.stride + w.reach, lines)
            place = f.let(ravel([n, *line, first], [self.images, *out_size]) * self.channels)
            outs = [f.memory(tensor.name) + place for tensor in self.op.outputs()]
            for whole in f.branches(self.pixels == 1 or count >= self.pixels):
                self._combine_pixels(
                    f, line, first, count, self.pixels if whole else 1, lines, outs
                )

    def _nothing(self, f: Function, width: int) -> list[Expr]:
        """The value of the padding, and its index."""
        value = f.const(0, self.dtype) if self.averages else VectorMaths(f).lowest(self.dtype)
        return [f.splat(value, width), f.splat(_NO_INDEX, width, "int32")][: 1 + self.indexed]

    def _offer(
        self, f: Function, held: Sequence[Variable], value: Expr, index: Expr = None
    ) -> None:
        """Indices are offered in any order: the first maximum wins, or the last NaN."""
        m, best, value = VectorMaths(f), held[0].value, f.let(value)
        if self.averages:
            held[0].value = best + value
        elif not self.indexed:
            held[0].value = f.select(m.beats(value, best, keep_nan=True), value, best)
        else:
            index, own, either = f.let(index), held[1].value, f.tirx.any
            wins = either(value > best, f.all(m.equal(value, best), index < own))
            if not is_integer(self.dtype):
                later = either(m.equal(best, best), index > own)
                wins = either(wins, f.all(f.tirx.isnan(value), later))
            index = f.let(f.select(wins, index, own))
            held[0].value, held[1].value = f.select(wins, value, best), index

    def _combine_lines(
        self,
        f: Function,
        n: Expr,
        line: Sequence[Expr],
        first: Expr,
        length: Expr,
        lines: Sequence[Memory],
    ) -> None:
        w, channels, width = self.across, self.channels, self.width
        start = f.let(first * w.stride - w.before)
        low, high = f.let(f.max(start, 0)), f.let(f.min(start + length, w.size))

        def pad(begin: Expr, end: Expr) -> None:
            """It runs over, into what is written next or into the spare room."""
            with f.loop(f.div((end - begin) * channels + width - 1, width)) as turn:
                for memory, nothing in zip(lines, self._nothing(f, width), strict=True):
                    f.store_raw(memory, (begin - start) * channels + turn * width, nothing)

        if w.before:
            pad(start, low)
        if maybe(w.after > 0):
            pad(high, start + length)
        x = f.memory("input") + f.let((n * math.prod(self.op.in_size) + low) * channels)
        corner, counts = [], []
        for v, out in zip(self.outer, line, strict=True):
            top, bottom = _taps(f, v, out, 0, v.size)
            corner.append(f.let(out * v.stride - v.before + top * v.dilation))
            counts.append(f.let(bottom - top))
        count = (high - low) * channels
        known = count if isinstance(count, int) else min(self.held, usual(w.size)) * channels
        block = min(self.block, 1 << known.bit_length() - 1)
        for at, lanes in sweep(f, f.let(count), block):
            held = [f.variable(nothing) for nothing in self._nothing(f, block)]
            with f.loops(counts) as taps:
                places = [
                    c + t * v.dilation for c, t, v in zip(corner, taps, self.outer, strict=True)
                ]
                pixel = f.let(f.index(ravel([*places, 0], self.op.in_size)))
                for ahead in range(256, 256 + block, 16):
                    f.prefetch(x, pixel * channels + at + ahead)
                value = f.cast(f.load(x, pixel * channels + at, lanes), self.dtype)
                self._offer(f, held, value, f.splat(f.cast(pixel, "int32"), block))
            for memory, total in zip(lines, held, strict=True):
                f.store(memory, (low - start) * channels + at, total.value, lanes)

    def _combine_pixels(
        self,
        f: Function,
        line: Sequence[Expr],
        first: Expr,
        span: Expr,
        pixels: int,
        lines: Sequence[Memory],
        outs: Sequence[Memory],
    ) -> None:
        """Of `span` outputs along the line, with so many `pixels` in a vector."""
        w, channels = self.across, self.channels
        lines_counted: Expr = 1
        if self.averages:
            for v, out, bounds in zip(self.outer, line, self.op.counted(), strict=False):
                top, bottom = _taps(f, v, out, *bounds)
                lines_counted = f.let(lines_counted * (bottom - top))

        def values(at: Expr, lanes: Lanes) -> list[Expr]:
            width = lanes.width
            own = [lane // channels if pixels > 1 else 0 for lane in range(width)]  # their pixels
            out = f.cast(f.index(first + pixel), "int32")
            out = f.let(constants(f, own, "int32") + out if pixels > 1 else out)

            def read(memory: Memory, tap: Expr) -> Expr:
                place = (pixel * w.stride + tap * w.dilation) * channels + at
                if pixels == 1:
                    return f.load_raw(memory, place, width)
                picks = [lane + own[lane] * (w.stride - 1) * channels for lane in range(width)]
                return f.shuffle([f.load_raw(memory, place, width * w.stride)], picks)

            held = [f.variable(nothing) for nothing in self._nothing(f, width)]
            for tap in unrolled(f, w.kernel, 2):
                column = out * w.stride + f.cast(f.index(tap * w.dilation - w.before), "int32")
                index = read(lines[1], tap) + column if self.indexed else None
                self._offer(f, held, read(lines[0], tap), index)
            if not self.averages:
                return [total.value for total in held]
            left, right = taps_within(VectorMaths(f), w, out, *self.op.counted()[-1])
            count = f.cast(f.index(right - left), self.dtype) * f.cast(
                f.index(lines_counted), self.dtype
            )
            return [held[0].value * (f.like(1, count) / count)]

        with f.loop(f.div(span + pixels - 1, pixels), name="pixel") as turn:
            pixel = f.let(f.min(turn * pixels, span - pixels))
            own_outs = [out + pixel * channels for out in outs]
            write_lines(f, own_outs, pixels * channels, self.block, values)


def _taps(f: Function, w: Window, out: Expr, low: int, high: int) -> tuple[Expr, Expr]:
    first, last = taps_within(VectorMaths(f), w, f.index(out), low, high)
    return f.let(first), f.let(last)


class PoolTemplate(Streaming):
    name, step = "x86.pool", WindowPool
    computes, purpose = (MaxPool, AveragePool), "max and average pools"
    variable = True
