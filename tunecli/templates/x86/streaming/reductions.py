"""Reductions and softmax."""

import itertools
import math
from collections.abc import Callable
from functools import reduce

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.space import Config, Space
from tunecli.ops.tensor.reduction import Reduction, Softmax
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.columns import (
    Columns,
    first_lanes,
    halved,
    reciprocal,
    write_lines,
)
from tunecli.templates.x86.streaming.streams import Stream, Streaming, pairwise_sum

_WIDEST = 1024  # columns whose totals one thread keeps at a time
_MOST_KEPT = 1 << 18  # powers of one line; those of a longer one are computed twice
_LONGEST_NARROW_SUM = 64  # vectors; more are added in float64


class Reducing(Stream):
    """The input is seen as images of `pixels` × `inner`, whose pixels are reduced.

    for each output image, each `chunk` of its channels and each piece of the pixels:
        for each input image that goes into it: add its rows to the totals
    combine the pieces, in a launch of their own if the pixels are `split`
    """

    def __init__(self, op: Reduction, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        axes = [(d in op.reduced, extent) for d, extent in enumerate(op.input) if extent != 1]
        runs = itertools.groupby(axes, key=lambda axis: axis[0])
        self.outer = [(reduced, math.prod(n for _, n in run)) for reduced, run in runs]
        # A variable batch before nothing but sizes of 1 stays outside.
        ends_kept = self.outer and not self.outer[-1][0] and isinstance(self.outer[-1][1], int)
        self.inner = self.outer.pop()[1] if ends_kept else 1
        self.pixels = self.outer.pop()[1] if self.outer and self.outer[-1][0] else 1
        self.images = math.prod(op.out_shape) // self.inner
        self.chunks = ceil_div(self.inner, _WIDEST)
        self.chunk = ceil_div(self.inner, self.chunks)
        self.adds = op.how in ("mean", "sum")
        # No more columns than a short line has.
        width = min(2 * self.width, 1 << usual(self.pixels * self.inner).bit_length() - 1)
        self.columns = Columns(self.pixels, self.chunk, width, self.chunks == 1)
        self.split = config.get("split", False)
        self.pieces = self.columns.pieces(cpu.threads) if self.split else 1

    @classmethod
    def add_knobs(cls, space: Space, op: Reduction, cpu: Cpu) -> None:
        space.knob("split", [False, True] if cpu.threads > 1 else [False])
        space.couple("split", "parallel")

    def items(self) -> int:
        return self.images * self.chunks * self.pieces

    def cycles(self) -> float:
        cycles = 2 * math.prod(self.op.input) / self.width + 30 * self.items()
        return cycles + self.split * costs.LAUNCH_CYCLES * self.cpu.threads

    def reserve(self, frame: Frame) -> None:
        size = self.columns.room * (self.items() if self.split else 1)
        dtype = "float64" if self.adds else self.op.wide
        frame.reserve("totals", dtype, size, "shared" if self.split else "private")

    def run(self, f: Function) -> None:
        super().run(f)
        if self.split:
            with f.parallel(), f.each([self.images, self.chunks]) as (image, chunk):
                self._conclude(f, image, chunk)

    def work(self, f: Function) -> None:
        with f.each([self.images, self.chunks, self.pieces]) as (image, chunk, piece):
            totals = self._totals(f, image, chunk) + piece * self.columns.room
            start = {"max": -math.inf, "min": math.inf}.get(self.op.how, 0.0)
            self.columns.clear(f, totals, start)

            def add(held: list[Expr], x: Expr) -> list[Expr]:
                return [self._join(f, held[0], f.let(f.cast(x, totals.dtype)))]

            kept = iter(f.unravel(image, [n for reduced, n in self.outer if not reduced]))
            with f.loops([n if reduced else 1 for reduced, n in self.outer]) as terms:
                pairs = zip(terms, self.outer, strict=True)
                index = [term if reduced else next(kept) for term, (reduced, _) in pairs]
                own = ravel(index, [n for _, n in self.outer])
                x = f.memory("input") + f.let(
                    own * self.pixels * self.inner + self._first(f, chunk)
                )
                part = piece, self.pieces
                self.columns.accumulate(f, x, self.inner, part, [totals], lambda *_: add)
            if not self.split:
                self._conclude(f, image, chunk)

    def _first(self, f: Function, chunk: Expr) -> Expr:
        """A chunk's first channel. The last chunk overlaps the one before."""
        return f.min(chunk * self.chunk, self.inner - self.chunk)

    def _totals(self, f: Function, image: Expr, chunk: Expr) -> Memory:
        slot = (image * self.chunks + chunk) * self.pieces if self.split else 0
        return f.memory("totals") + f.let(slot * self.columns.room)

    def _join(self, f: Function, total: Expr, x: Expr) -> Expr:
        if self.adds:
            return total + x
        better = f.select(x > total if self.op.how == "max" else x < total, x, total)
        return f.select(f.tirx.isnan(x), x, better)

    def _conclude(self, f: Function, image: Expr, chunk: Expr) -> None:
        totals, room = self._totals(f, image, chunk), self.columns.room
        self.columns.gather(f, totals, self.pieces, room, lambda a, b: self._join(f, a, b))

        def value(at: Expr, lanes: Lanes) -> list[Expr]:
            total = f.load(totals, at, lanes)
            if self.op.how == "mean":
                total *= reciprocal(f, self.op.terms, totals.dtype)
            return [total]

        out = f.memory("output") + f.let(image * self.inner + self._first(f, chunk))
        write_lines(f, [out], self.chunk, self.width, value)


class Exponentials(Stream):
    """
    for each line: find its maximum; keep and sum the exponentials; scale them

    Along the last axis, vectors run along a line. Along another, each lane has its own line. So it
    has where the lines are shorter than a vector, once they are shuffled into place.
    """

    def __init__(self, op: Softmax, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.length, self.inner = op.input[op.axis], math.prod(op.input[op.axis :][1:])
        self.outer = math.prod(op.input[: op.axis])
        self.shuffled = self.inner == 1 and self.length < min(self.width, 8) and not op.variable
        # Several vectors go through the exponential together, or it would wait on itself.
        lanes = self.outer if self.shuffled else self.length if self.inner == 1 else self.inner
        most = self.width * (1 if self.shuffled else config.get("vectors", 1))
        self.width = min(most, 1 << lanes.bit_length() - 1)
        self.kept = self.length * (1 if self.inner == 1 else self.width)
        self.keeps = self.kept <= _MOST_KEPT and not self.shuffled

    @classmethod
    def add_knobs(cls, space: Space, op: Softmax, cpu: Cpu) -> None:
        plan = cls(op, cpu, {})
        short = plan.inner == 1 and plan.length < 8 * plan.width
        space.knob("vectors", [1] if plan.shuffled else [1, 2, 4], 1 if short else 2)

    def items(self) -> int:
        if self.shuffled:
            return ceil_div(self.outer, self.width)
        return self.outer * ceil_div(self.inner, self.width)

    def cycles(self) -> float:
        return 12 * math.prod(self.op.input) * 4 / self.cpu.vector_bytes + 40 * self.items()

    def reserve(self, frame: Frame) -> None:
        if self.keeps:
            frame.reserve("powers", self.op.wide, self.kept, "private")

    def work(self, f: Function) -> None:
        with f.each([self.items()]) as (item,):
            if self.shuffled:  # the last vector overlaps the one before, here and below
                start = f.min(item * self.width, self.outer - self.width) * self.length
            else:
                line, block = f.unravel(item, [self.outer, ceil_div(self.inner, self.width)])
                start = line * self.length * self.inner
                start += f.min(block * self.width, self.inner - self.width) if self.inner > 1 else 0
            x, out = (f.memory(name) + f.let(start) for name in ("input", "output"))
            way = (
                self._shuffled if self.shuffled else self._across if self.inner > 1 else self._along
            )
            way(f, x, out)

    def _total(self, f: Function, vectors: int) -> tuple[Expr, Callable[[Expr], None]]:
        """A sum of so many vectors, and the function that adds one to it."""
        dtype = self.op.wide if vectors <= _LONGEST_NARROW_SUM else "float64"
        total = f.variable(f.splat(0, self.width, dtype))

        def add(vector: Expr) -> None:
            total.value += f.cast(vector, dtype)

        return total.value, add

    def _factor(self, f: Function, total: Expr) -> Expr:
        """What a line's powers are multiplied by or, with `log`, what is subtracted."""
        total = f.let(f.cast(total, self.op.wide))
        return f.let(VectorMaths(f).log(total) if self.op.log else f.like(1, total) / total)

    def _result(self, f: Function, x: Expr, power: Expr, factor: Expr) -> Expr:
        """`x` is less its line's maximum. `power` is its exponential, or None."""
        if self.op.log:
            return x - factor
        return (VectorMaths(f).exp(x) if power is None else power) * factor

    def _along(self, f: Function, x: Memory, out: Memory) -> None:
        width, (whole, rest) = self.width, divmod(self.length, self.width)
        best = f.variable(f.load(x, self.length - width, width))
        with f.loop(whole) as block:
            best.value = _larger(f, best.value, f.let(f.load(x, block * width, width)))
        largest = halved(f, best.value, lambda a, b: _larger(f, a, b))
        powers = f.memory("powers") if self.keeps and not self.op.log else None

        def power(at: Expr) -> Expr:
            for line in range(0, width, 16):
                f.prefetch(x, at + line + max(self.length, 256))
            value = f.let(VectorMaths(f).exp(f.load(x, at, width) - f.splat(largest, width)))
            if powers:
                f.store(powers, at, value)
            return value

        total, add = self._total(f, whole)
        with f.loop(whole) as block:
            add(power(block * width))
        if rest:
            last = power(self.length - width)
            add(first_lanes(f, f.like(0, last), width - rest, last))
        factor = self._factor(f, halved(f, total, lambda a, b: a + b))

        def write(at: Expr) -> None:
            shifted = f.load(x, at, width) - f.splat(largest, width)
            kept = f.load(powers, at, width) if powers else None
            f.store(out, at, self._result(f, shifted, kept, f.splat(factor, width)))

        with f.loop(whole) as block:
            write(block * width)
        if rest:
            write(self.length - width)

    def _across(self, f: Function, x: Memory, out: Memory) -> None:
        """A line's elements may fall into one set of the cache, so they are read only once."""
        width, kept = self.width, f.memory("powers") if self.keeps else None
        best = f.variable(f.load(x, 0, width))
        with f.loop(self.length) as i:
            f.prefetch(x, i * self.inner + 2 * max(width, 16), level=2)
            value = f.let(f.load(x, i * self.inner, width))
            best.value = _larger(f, best.value, value)
            if kept:
                f.store(kept, i * width, value)

        def shifted(i: Expr) -> Expr:
            given = f.load(kept, i * width, width) if kept else f.load(x, i * self.inner, width)
            return given - best.value

        total, add = self._total(f, self.length)
        with f.loop(self.length) as i:
            f.prefetch(out, i * self.inner + 2 * max(width, 16), level=2)
            add(power := f.let(VectorMaths(f).exp(shifted(i))))
            if kept and not self.op.log:
                f.store(kept, i * width, power)
        factor = self._factor(f, total)
        with f.loop(self.length) as i:
            power = f.load(kept, i * width, width) if kept else None
            f.store(out, i * self.inner, self._result(f, shifted(i), power, factor))

    def _shuffled(self, f: Function, x: Memory, out: Memory) -> None:
        width, length = self.width, self.length
        loaded = [f.let(f.load(x, n * width, width)) for n in range(length)]
        xs = [f.let(f.shuffle(loaded, range(i, length * width, length))) for i in range(length)]
        largest = f.let(reduce(lambda a, b: _larger(f, f.let(a), b), xs))
        powers = [f.let(VectorMaths(f).exp(value - largest)) for value in xs]
        factor = self._factor(f, pairwise_sum(powers))
        pairs = zip(xs, powers, strict=True)
        results = [f.let(self._result(f, v - largest, power, factor)) for v, power in pairs]
        for at in range(0, length * width, width):
            picks = [i % length * width + i // length for i in range(at, at + width)]
            f.store(out, at, f.shuffle(results, picks))


def _larger(f: Function, a: Expr, b: Expr) -> Expr:
    """A NaN may be lost here. It comes back in the sum of the exponentials."""
    return f.select(b > a, b, a)


class ReduceTemplate(Streaming):
    name, step = "x86.reduce", Reducing
    computes, purpose = Reduction, "reductions"
    variable = True


class SoftmaxTemplate(Streaming):
    name, step = "x86.softmax", Exponentials
    computes, purpose = Softmax, "softmax"
    variable = True
