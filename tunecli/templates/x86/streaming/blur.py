"""The box blur, in two separable sums. A running sum would carry a NaN beyond its windows.

for each `strip` of columns, whose lines then stay in the cache from one band to the next:
    for each band of `rows` output lines, for each vector along them:
        sum down the window, loading each input once for the band
        sum along the line: by shuffles of the last few sums, if `carry` keeps them in registers,
        and otherwise in a second pass, over lines with zero margins
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.tensor.pooling import BoxBlur
from tunecli.templates.tir import Expr, Memory, ceil_div, lane_count, round_up
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import (
    Streaming,
    add_prefetch,
    pairwise_sum,
    planes,
    sweep,
)
from tunecli.templates.x86.streaming.windows import Windowed

Columns = Callable[[Expr, Lanes], list[Expr]]  # each line's sums down the window, at one place

_MOST_CARRIED = 16  # vectors for one line


class _Queue:
    """The last few vectors of a line, in registers."""

    def __init__(self, f: Function, zero: Expr, length: int) -> None:
        self.f, self.width = f, lane_count(zero)
        self.vectors = [f.variable(zero) for _ in range(length)]

    def push(self, newest: Expr) -> None:
        for older, newer in pairwise(self.vectors):
            older.value = newer.value
        self.vectors[-1].value = newest

    def back(self, elements: int) -> Expr:
        """The vector that starts so far before the newest."""
        at, lane = divmod((len(self.vectors) - 1) * self.width - elements, self.width)
        pair = [vector.value for vector in self.vectors[at : at + 2]]
        return self.f.shuffle(pair, range(lane, lane + self.width))


class Blur(Windowed):
    def __init__(self, op: BoxBlur, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        w, run = self.across, self.run_length
        self.length, self.shifts = w.size * run, [(tap - w.before) * run for tap in range(w.kernel)]
        self.behind, self.ahead = (ceil_div(n * run, self.width) for n in (w.before, w.after))
        self.margin = self.ahead * self.width
        self.pitch = round_up(self.length, self.width) + self.margin

    @classmethod
    def add_knobs(cls, space: Space, op: BoxBlur, cpu: Cpu) -> None:
        plan = cls(op, cpu, {})
        space.split("rows", plan.down.size, most=8, default=4)
        vectors, taps = plan.vectors(plan.across.size), plan.across.kernel
        space.knob("strip", [min(n, vectors) for n in (20, 28, 40, 80, vectors)])
        space.knob("group", range(1, min(taps, math.isqrt(taps) + 1) + 1))  # taps summed first
        space.knob("carry", [True, False] if 2 * plan.ahead < _MOST_CARRIED else [False])
        space.couple("rows", "group", "strip", "carry")
        add_prefetch(space, op, cpu, "inputs")

    def cycles(self) -> float:
        rows, group, taps = self.config["rows"], self.config["group"], self.across.kernel
        vectors = strip = self.vectors(self.across.size)
        along = 3 + taps / 2 + 8 / vectors
        loads = (rows + self.down.kernel - 1) / rows
        if self.config["carry"]:
            queue, strip = self.behind + self.ahead, min(strip, self.config["strip"])
            taps = group - 1 + sum(divmod(taps, group))
            registers = rows * (queue * min(group, 1.5) + 2) + taps + 4
            spills = max(0, registers - self.cpu.registers) / rows
            along = queue / 8 + spills + taps / 4 + loads * queue * (1 / strip - 1 / vectors)
        held = strip * (4 * rows + self.down.kernel) * self.cpu.vector_bytes
        evicted = min(1, max(0, held / self.cpu.l1_bytes - 0.6))
        each = along + taps / 2 + loads * (1 + evicted / 2) + rows / 5
        return self.images * ceil_div(self.down.size, rows) * (0.7 * each * rows * vectors + 10)

    def reserve(self, frame: Frame) -> None:
        size = (
            0
            if self.config["carry"]
            else self.config["rows"] * self.pitch + self.margin + self.width
        )
        frame.reserve("sums", self.op.wide, size, "private")

    def work(self, f: Function) -> None:
        rows, w = self.config["rows"], self.down
        inner, bands = self.length // self.width - self.ahead, w.size // rows
        strips = max(1, ceil_div(inner, self.config["strip"])) if self.config["carry"] else 1
        with planes(f, [self.images], bands) as ((n,), first, last), f.loop(strips) as strip:
            span = [f.let(f.div((strip + i) * max(inner, 0), strips)) for i in (0, 1)]
            # The lines left over make a band that overlaps the last. One piece takes both, since
            # a line's sums are added in another order in each.
            more = f.select(last >= bands, int(w.size % rows > 0), 0)
            with f.loop(first, last + more, name="band") as band:
                top = f.let(f.min(band * rows, w.size - rows))
                start = f.let((n * w.size + top) * self.length)
                image, out = (f.memory(name) + start for name in ("input", "output"))
                for known in self._tops(f, top):
                    columns = self._columns(f, image, known)
                    if self.config["carry"]:
                        self._carried(f, columns, out, span, strip >= strips - 1)
                    else:
                        self._staged(f, columns, out)

    def _tops(self, f: Function, top: Expr) -> Iterator[Expr]:
        """None for an inner band. Short lines cannot pay for masks made at run time."""
        rows, w = self.config["rows"], self.down
        for inner in f.branches(f.all(top >= w.before, top + rows + w.after <= w.size)):
            if inner or self.length > 2 * self.width or w.after > rows:
                yield None if inner else top
                continue
            for edge in sorted({0, w.size - rows, w.size // rows * rows - rows}):
                with f.when(top == edge):
                    yield edge

    def _columns(self, f: Function, image: Memory, top: Expr) -> Columns:
        """`top` is None where all the band's windows lie inside the image."""
        rows, w = self.config["rows"], self.down

        def columns(at: Expr, lanes: Lanes) -> list[Expr]:
            loaded = []
            for shift in range(-w.before, rows + w.after):
                inside = top is None or f.all(top + shift >= 0, top + shift < w.size)
                own = Lanes(self.width, f.select(inside, lanes.count, 0))
                loaded.append(f.let(f.load(image, shift * self.length + at, own)))
                if shift >= w.after and self.config["carry"]:
                    self.fetch(f, image + shift * self.length + at, self.width, rows * self.length)
            return _sliding_sums(f, loaded, w.kernel)

        return columns

    def _mean(self, f: Function, taps: list[Expr]) -> Expr:
        return pairwise_sum(taps) * f.const(1 / math.prod(self.op.kernel), self.op.wide)

    def _carried(
        self, f: Function, columns: Columns, out: Memory, span: list[Expr], ends: Expr
    ) -> None:
        """The vectors in `span` and, if the line `ends` here, the rest."""
        width, zero = self.width, f.splat(0, self.width, self.op.wide)
        rows, group = self.config["rows"], self.config["group"]
        queues = [
            [_Queue(f, zero, self.behind + 1 + self.ahead) for _ in range(2)] for _ in range(rows)
        ]
        delays = [self.ahead * width - shift for shift in self.shifts]
        odd = len(delays) % group

        def step(vector: Expr, loads: int, stores: int) -> None:
            """Take in so many lanes of one vector, and put out the one `ahead` before it."""
            sums = columns(vector * width, Lanes(width, loads)) if loads else [zero] * rows
            for row, ((singles, groups), newest) in enumerate(zip(queues, sums, strict=True)):
                singles.push(newest)
                groups.push(pairwise_sum([singles.back(n * self.run_length) for n in range(group)]))
                if stores:
                    taps = [singles.back(delay) for delay in delays[:odd]]
                    taps += [groups.back(delay) for delay in delays[odd + group - 1 :: group]]
                    at = row * self.length + (vector - self.ahead) * width
                    self.fetch(f, out + at, width, rows * self.length, out=True)
                    f.store(out, at, self._mean(f, taps), Lanes(width, stores))

        whole = self.length // width
        primed, stop = (f.min(vector + self.ahead, whole) for vector in span)
        with f.loop(f.max(span[0] - self.behind, 0), primed) as vector:
            step(vector, width, 0)
        with f.loop(primed, stop, name="vector") as vector:
            step(vector, width, width)
        with f.when(ends):
            for vector in range(whole, ceil_div(self.length, width) + self.ahead):
                left = self.length - vector * width
                step(vector, max(left, 0), (vector >= self.ahead) * (left + self.ahead * width))

    def _staged(self, f: Function, columns: Columns, out: Memory) -> None:
        rows, width, sums = self.config["rows"], self.width, f.memory("sums") + self.margin
        with f.loops([rows, self.ahead]) as (row, vector):
            for edge in -self.margin, self.length:
                f.store(
                    sums, row * self.pitch + edge + vector * width, f.splat(0, width, self.op.wide)
                )
        for at, lanes in sweep(f, self.length, width):
            for row, value in enumerate(columns(at, lanes)):
                f.store(sums, row * self.pitch + at, value, lanes)
        with f.loop(rows) as row:
            for at, lanes in sweep(f, self.length, width, 2):
                taps = [f.load(sums, row * self.pitch + at + shift, width) for shift in self.shifts]
                f.store(out, row * self.length + at, self._mean(f, taps), lanes)


def _sliding_sums(f: Function, values: list[Expr], count: int) -> list[Expr]:
    """Of each `count` neighbours: the end of one run of so many, plus the start of the next."""

    def running(terms: list[Expr]) -> list[Expr]:
        return list(accumulate(terms, lambda total, term: f.let(total + term)))

    sums = []
    for at in range(0, len(values) - count + 1, count):
        rows = min(count, len(values) - count + 1 - at)
        common = f.let(pairwise_sum(values[at + rows - 1 : at + count]))
        first, *ends = running([common, *reversed(values[at : at + rows - 1])])[::-1]
        starts = running(values[at + count : at + count + rows - 1])
        sums += [first, *(f.let(a + b) for a, b in zip(ends, starts, strict=True))]
    return sums


class BlurTemplate(Streaming):
    name, step = "x86.blur", Blur
    computes, purpose = BoxBlur, "box_blur"
