"""Resizing in separable passes, from tables of taps.

for each output line:
    `ring`: resize, along the line, the source lines that are new to a ring; blend the ring's lines
    else:   blend the source lines as they are loaded, and resize along the line into the output

Along a line, narrow pixels are permuted within registers, and wide ones are read one by one.
"""

import math
from collections.abc import Callable, Sequence

from tunecli.core.machine import Cpu
from tunecli.core.sizes import larger
from tunecli.core.space import Config, Space
from tunecli.ops.sampling.interpolation import Tap, corners
from tunecli.ops.sampling.resize import Resampling
from tunecli.templates.tir import Expr, Memory, Variable, ceil_div, ravel, round_up, scalar_type
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.multiply import unrolled
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import (
    Stream,
    Streaming,
    counting,
    planes,
    sweep,
    weighted,
)

Read = Callable[[Expr, Lanes], Expr]  # from a source line

_PERMUTES = {64: "llvm.x86.avx512.permvar.sf.512", 32: "llvm.x86.avx2.permps"}
_MOST_WINDOWS = 8  # vectors loaded for one permute


def _int32(f: Function, size: Expr) -> Expr:
    return size if isinstance(size, int) else f.cast(f.index(size), "int32")


class Resizer(Stream):
    def __init__(self, op: Resampling, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.run_length = run = op.channels if op.channels_last else 1
        self.images = op.input[0] * op.channels // run
        self.across, self.down = op.axes[-1], op.axes[-2]
        self.length, self.source_length = self.across.out * run, self.across.size * run
        self.vectors = ceil_div(self.length, self.width)
        self.pitch = self.vectors * self.width
        pixels = self.width // run if self.width % run == 0 else (self.width - 2) // run + 2
        span = (math.ceil(self.across.step * (pixels - 1)) + 1) * run
        self.windows, together = (
            ceil_div(
                min(n, self.source_length) if isinstance(self.source_length, int) else n, self.width
            )
            for n in (span, span + (self.across.count - 1) * run)
        )
        self.loads = 1 if together == self.windows else self.across.count  # sets of windows

    @classmethod
    def declines(cls, op: Resampling, cpu: Cpu) -> str | None:
        longest = op.channels * max(op.in_size[-1], op.out_size[-1])
        return "a line is too long for its tables" if longest >= 2**31 else None

    @classmethod
    def add_knobs(cls, space: Space, op: Resampling, cpu: Cpu) -> None:
        plan = cls(op, cpu, {})
        permutes = "avx2" in cpu.features and op.wide != "float64"
        fits = plan.run_length < 2 * plan.width and plan.windows <= _MOST_WINDOWS
        space.knob("gather", ["permute", "pixel"] if permutes and fits else ["pixel"])
        space.knob("ring", [True, False])
        space.knob("align", [False, True])
        space.couple("gather", "ring")
        super().add_knobs(space, op, cpu)

    def items(self) -> int:
        return self.images * math.prod(self.op.out_size[:-1])

    def cycles(self) -> float:
        ring, taps = self.config["ring"], self.across.count
        blended = math.prod(axis.count for axis in self.op.axes[: -2 if ring else -1])
        if self.config["gather"] == "permute":
            along: float = self.vectors * (
                taps * (1 + self.windows) + self.loads * self.windows * blended
            )
        else:
            vectors = ceil_div(self.run_length, self.width)
            along = self.across.out * taps * (1 + vectors * blended)
        if ring:
            new_lines = min(float(self.down.step), self.down.count)
            along = along * new_lines + self.vectors * (1 + self.down.count)
        return self.items() * (along * 0.7 + 20)

    def reserve(self, frame: Frame) -> None:
        for d, axis in enumerate(self.op.axes):
            permuted = axis is self.across and self.config["gather"] == "permute"
            size = axis.count * (self.pitch if permuted else round_up(axis.out, self.width))
            frame.reserve(f"indices{d}", "int32", size, "private")
            frame.reserve(f"weights{d}", self.op.wide, size, "private")
        frame.reserve("starts", "int32", self.vectors * self.loads, "private")
        frame.reserve(
            "ring", self.op.wide, self.down.count * self.pitch * self.config["ring"], "private"
        )

    def work(self, f: Function) -> None:
        op, rank = self.op, self.op.rank
        with f.when(f.previous_piece < 0):  # the thread keeps its tables for its further pieces
            for d in range(rank):
                permuted = d == rank - 1 and self.config["gather"] == "permute"
                (self._tabulate_lanes if permuted else self._tabulate)(f, d)
        outer = [self.images, *op.out_size[:-2]]
        with planes(f, outer, self.down.out) as ((n, *depth), first, last):
            above = [self._taps(f, d, index) for d, index in enumerate(depth)]
            image = f.memory("input") + f.let(n * math.prod(op.in_size) * self.run_length)
            newest = f.variable(-1, "newest")  # the last source line in the ring
            with f.loop(first, last, name="y") as y:
                line = ravel([n, *depth, y], [*outer, self.down.out])
                out, taps = (
                    f.memory("output") + f.let(line * self.length),
                    self._taps(f, rank - 2, y),
                )
                if self.config["ring"]:
                    self._fill_ring(f, image, above, taps, newest)
                    self._blend_ring(f, taps, out)
                else:
                    self._along(f, self._reader(f, image, [*above, taps]), out)

    def _fill_ring(
        self, f: Function, image: Memory, above: list[list[Tap]], taps: list[Tap], newest: Variable
    ) -> None:
        start, stop = f.let(f.max(newest.value + 1, taps[0].index)), taps[-1].index + 1
        with f.loop(start, stop, name="line") as new:
            read = self._reader(f, image, [*above, [Tap(new, f.const(1, self.op.wide))]])
            self._along(f, read, self._slot(f, new))
        newest.value = taps[-1].index

    def _blend_ring(self, f: Function, taps: list[Tap], out: Memory) -> None:
        slots = [(self._slot(f, tap.index), tap.weight) for tap in taps]
        aligned = out if self.config["align"] else None
        for at, lanes in sweep(f, self.length, self.width, self.config["unroll"], aligned):
            terms = [(f.load(slot, at, self.width), weight) for slot, weight in slots]
            f.store(out, at, weighted(f, terms), lanes)

    def _slot(self, f: Function, line: Expr) -> Memory:
        return f.memory("ring") + f.let((line & (self.down.count - 1)) * self.pitch)

    def _tabulate(self, f: Function, d: int) -> None:
        """As [tap, output]."""
        axis, width = self.op.axes[d], self.width
        with f.loop(ceil_div(axis.out, width)) as vector:
            outs = f.min(counting(f, vector * width, width), _int32(f, axis.out - 1))
            for number, tap in enumerate(axis.taps(VectorMaths(f), outs)):
                at = number * round_up(axis.out, width) + vector * width
                f.store(f.memory(f"indices{d}"), at, tap.index)
                if axis.count > 1:
                    f.store(f.memory(f"weights{d}"), at, tap.weight)

    def _taps(self, f: Function, d: int, out: Expr) -> list[Tap]:
        axis = self.op.axes[d]
        indices, weights = f.memory(f"indices{d}"), f.memory(f"weights{d}")
        places = [number * round_up(axis.out, self.width) + out for number in range(axis.count)]
        return [
            Tap(
                f.let(f.cast(f.read(indices, at), "int64")),
                f.let(f.read(weights, at)) if axis.count > 1 else f.const(1, self.op.wide),
            )
            for at in places
        ]

    def _place(self, f: Function, vector: Expr) -> Expr:
        """The last vector of a line overlaps the one before it."""
        last = larger(self.length - self.width, 0)
        return f.min(vector * self.width, last) if self.length % self.width else vector * self.width

    def _tabulate_lanes(self, f: Function, d: int) -> None:
        """As [vector, tap, lane], with the indices counted from the start of the tap's windows."""
        width, run = self.width, self.run_length
        latest = _int32(f, larger(self.source_length - self.windows * width, 0))
        with f.loop(self.vectors) as vector:
            elements = f.let(
                f.min(counting(f, self._place(f, vector), width), _int32(f, self.length - 1))
            )
            for number, tap in enumerate(self.across.taps(VectorMaths(f), f.div(elements, run))):
                if number < self.loads:
                    start = f.let(f.min(f.shuffle([tap.index], [0]) * run, latest))
                    f.write(f.memory("starts"), vector * self.loads + number, start)
                at = (vector * self.across.count + number) * width
                f.store(f.memory(f"indices{d}"), at, tap.index * run + f.mod(elements, run) - start)
                if self.across.count > 1:
                    f.store(f.memory(f"weights{d}"), at, tap.weight)

    def _reader(self, f: Function, image: Memory, axes: Sequence[Sequence[Tap]]) -> Read:
        lines = [
            (image + f.let(ravel(index, self.op.in_size[:-1]) * self.source_length), f.let(weight))
            for index, weight in corners(axes)
        ]
        return lambda at, lanes: weighted(f, [(f.load(line, at, lanes), w) for line, w in lines])

    def _along(self, f: Function, read: Read, out: Memory) -> None:
        if self.config["gather"] == "pixel":
            self._by_pixel(f, read, out)
            return
        for vector in unrolled(f, self.vectors - 1, self.config["unroll"]):
            f.store(out, vector * self.width, self._permuted(f, read, vector))
        last, lanes = self.vectors - 1, Lanes(self.width, self.length)
        f.store(out, self._place(f, last), self._permuted(f, read, last), lanes)

    def _by_pixel(self, f: Function, read: Read, out: Memory) -> None:
        run, unroll = self.run_length, self.config["unroll"]
        width = min(self.width, 1 << (run - 1).bit_length())
        for x in unrolled(f, self.across.out, unroll if run <= width else 1):
            taps, pixel = self._taps(f, self.op.rank - 1, x), out + x * run
            aligned = pixel if self.config["align"] and run >= 8 * width else None
            for at, lanes in sweep(f, run, width, unroll, aligned):
                terms = [(read(tap.index * run + at, lanes), tap.weight) for tap in taps]
                f.store(pixel, at, weighted(f, terms), lanes)

    def _permuted(self, f: Function, read: Read, vector: Expr) -> Expr:
        width, d, terms = self.width, self.op.rank - 1, []
        for number in range(self.across.count):
            if number < self.loads:
                start = f.cast(f.read(f.memory("starts"), vector * self.loads + number), "int64")
                windows = [
                    f.let(read(start + at, Lanes(width, self.source_length - at)))
                    for at in range(0, self.windows * width, width)
                ]
            at = (vector * self.across.count + number) * width
            indices = f.let(f.load(f.memory(f"indices{d}"), at, width))
            value = None
            for n, window in enumerate(windows):
                name, floats = _PERMUTES[self.cpu.vector_bytes], f.bits_as(window, "float32")
                picked = f.bits_as(f.intrinsic(name, floats, indices), scalar_type(window))
                value = f.select(indices < n * width, value, picked) if n else picked
            terms.append((value, f.load(f.memory(f"weights{d}"), at, width)))
        return weighted(f, terms)


class ResizeTemplate(Streaming):
    name, step = "x86.resize", Resizer
    computes, purpose = Resampling, "resizes"
    variable = True
