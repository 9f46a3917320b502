"""Layer and RMS norms of lines that stay in L1."""

import math
from collections.abc import Sequence

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.tensor.norms import LayerNorm, Norm
from tunecli.templates.tir import Expr, ceil_div
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.columns import (
    blocks,
    first_lanes,
    halved,
    write_lines,
)
from tunecli.templates.x86.streaming.normalising import Normalising, affine, elementwise_constants
from tunecli.templates.x86.streaming.streams import Streaming

_LONGEST_LINE = 2048  # elements, whose sums float32 still takes accurately


class Lines(Normalising):
    """Layer norm of short lines, which stay in L1. A line counts as a pixel.

    for each few `lines` at once, whose sums then do not wait for one another:
        sum x, for a centre; then d = x − centre and d²             (`statistics`)
        y = (d − the mean of d) × the inverse deviation             (`apply`)
    """

    def __init__(self, op: LayerNorm, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config, math.prod(op.parameter_shape))
        self.count = math.prod(op.input) // self.channels
        self.width = min(self.width, 1 << (self.channels - 1).bit_length())

    @classmethod
    def declines(cls, op: Norm, cpu: Cpu) -> str | None:
        short = isinstance(op, LayerNorm) and math.prod(op.parameter_shape) <= _LONGEST_LINE
        return None if short else f"it is for layer norms of up to {_LONGEST_LINE} elements"

    @classmethod
    def add_knobs(cls, space: Space, op: LayerNorm, cpu: Cpu) -> None:
        space.split("lines", cls(op, cpu, {}).count, most=4, default=4)

    def items(self) -> int:
        return ceil_div(self.count, self.config["lines"])

    def cycles(self) -> float:
        lines, vectors = self.config["lines"], ceil_div(self.channels, self.width)
        each = 2 * max(4, lines) + lines * (2 + self.op.tail.cost / 2)
        return self.items() * (vectors * each + 60 + 20 * lines)

    def work(self, f: Function) -> None:
        few = self.config["lines"]
        with f.each([self.items()]) as (item,):
            # Past the end, the last line is taken again. All are read before any is written.
            lines = [f.let(f.min(item * few + n, self.count - 1)) for n in range(few)]
            self.apply(f, lines, self.statistics(f, lines))

    def statistics(self, f: Function, lines: Sequence[Expr]) -> list[tuple[Expr, Expr, Expr]]:
        """Of each line: its centre, how far the mean is from that, and the inverse deviation."""
        xs = [f.memory("input") + line * self.in_pitch for line in lines]
        zero = f.splat(0, self.width, self.op.wide)

        def mean(total: Expr) -> Expr:
            return f.let(
                halved(f, total, lambda a, b: a + b) / f.const(self.channels, self.op.wide)
            )

        centres = shifts = [f.const(0, self.op.wide)] * len(xs)
        if self.op.centred:
            sums = [f.variable(zero) for _ in xs]
            for at, lanes in blocks(f, self.channels, self.width):
                for x, total in zip(xs, sums, strict=True):
                    total.value += f.load(x, at, lanes)
            centres = [mean(total.value) for total in sums]
        sums, squares = ([f.variable(zero) for _ in xs] for _ in range(2))
        for at, lanes in blocks(f, self.channels, self.width):
            for x, centre, total, square in zip(xs, centres, sums, squares, strict=True):
                f.prefetch(x, at + len(xs) * self.in_pitch)
                d = f.load(x, at, lanes) - f.splat(centre, self.width)
                d = f.let(first_lanes(f, d, lanes.count, zero))
                total.value += d
                square.value = f.fma(d, d, square.value)
        if self.op.centred:
            shifts = [mean(total.value) for total in sums]
        inverses = []
        for shift, square in zip(shifts, squares, strict=True):
            variance = f.let(mean(square.value) - shift * shift)
            variance = f.select(variance < f.like(0, variance), f.like(0, variance), variance)
            deviation = f.intrinsic("llvm.sqrt", variance + f.like(self.op.epsilon, variance))
            inverses.append(f.let(f.like(1, variance) / deviation))
        return list(zip(centres, shifts, inverses, strict=True))

    def apply(self, f: Function, lines: Sequence[Expr], statistics: Sequence[tuple]) -> None:
        def values(at: Expr, lanes: Lanes) -> list[Expr]:
            weight, bias, slope = elementwise_constants(self, f, at, lanes)
            found = []
            for line, scalars in zip(lines, statistics, strict=True):
                centre, shift, inverse = (f.splat(scalar, lanes.width) for scalar in scalars)
                x = f.load(f.memory("input"), line * self.in_pitch + at, lanes)
                y = affine(f, (x - centre - shift) * inverse, weight, bias)
                found.append(self.finished(f, y, slope, line * self.channels + at, lanes))
            return found

        outs = [f.memory("output") + line * self.out_pitch for line in lines]
        write_lines(f, outs, self.channels, self.width, values)


class LayerNormTemplate(Streaming):
    name, step, in_place = "x86.layer_norm", Lines, True
    computes, purpose = LayerNorm, "layer_norm and rms_norm"
    variable = True
