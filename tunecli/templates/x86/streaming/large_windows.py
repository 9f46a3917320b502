"""Pooling one window at a time, for windows too large or too few to run vectors across."""

import math
from collections.abc import Callable

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import is_integer
from tunecli.ops.tensor.pooling import MaxPool, MaxPoolBackward
from tunecli.templates.tir import Expr, ceil_div, lane_count, ravel
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.streaming.streams import Streaming, counting, sweep
from tunecli.templates.x86.streaming.windows import Windowed

Binary = Callable[[Expr, Expr], Expr]


class Scan(Windowed):
    """Vectors run along a window's lines: once for its maximum, and once more for the index."""

    def __init__(self, op: MaxPool, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.lines, self.length = self.down.kernel, self.across.kernel
        if self.length == self.across.size and self.down.dilation == 1:  # its lines adjoin
            self.lines, self.length = 1, self.lines * self.length
        self.width = min(self.width * config.get("vectors", 1), 1 << (self.length.bit_length() - 1))

    @classmethod
    def declines(cls, op: MaxPool, cpu: Cpu) -> str | None:
        if op.rank == 3:
            return "it is for one or two spatial axes"
        plan = cls(op, cpu, {})
        padded = any(w.before or w.after > 0 for w in op.windows)
        if plan.run_length > 1 or plan.across.dilation > 1 or plan.length < 4 or padded:
            return "it is for unpadded windows whose lines are at least 4 neighbouring elements"
        return "the image is too large" if math.prod(op.in_size) >= 2**31 else None

    @classmethod
    def add_knobs(cls, space: Space, op: MaxPool, cpu: Cpu) -> None:
        space.knob("vectors", [2, 1, 4])

    def items(self) -> int:
        return math.prod(self.op.out_shape)

    def cycles(self) -> float:
        registers = ceil_div(self.width * 4, self.cpu.vector_bytes)
        each = self.lines * ceil_div(self.length, self.width) * (1 + registers) + 12
        return self.items() * each * len(self.op.outputs())

    def work(self, f: Function) -> None:
        op, m, down, across = self.op, VectorMaths(f), self.down, self.across
        outputs = [self.images, down.out, across.out]
        with f.each(outputs) as (n, y, x):
            image = f.memory("input") + f.let(n * math.prod(op.in_size))
            corner = f.let(y * down.stride * across.size + x * across.stride)

            def fold(term: Binary, join: Binary) -> Expr:
                """Of the window's vectors and their first indices. A pixel may be taken twice."""
                total = f.variable(term(f.let(f.load(image, corner, self.width)), corner))
                with f.loop(self.lines) as line:
                    for at, lanes in sweep(f, self.length, self.width):
                        at = f.let(corner + line * down.dilation * across.size + at)
                        total.value = join(total.value, term(f.let(f.load(image, at, lanes)), at))
                value = total.value
                while half := lane_count(value) // 2:  # the work halves too, unlike in `across`
                    halves = (f.shuffle([value], range(i, i + half)) for i in (0, half))
                    value = f.let(join(*halves))
                return value

            def key(value: Expr, at: Expr) -> Expr:
                """The least is the first maximum's index, or the complement of the last NaN's."""
                flat = counting(f, at, self.width)
                found = m.select(m.equal(value, f.splat(best, self.width)), flat, 2**31 - 1)
                if is_integer(op.dtype):
                    return found
                return m.select(f.tirx.isnan(value), -1 - flat, found)

            best = fold(lambda v, _: v, lambda a, b: m.select(m.beats(b, a, True), b, a))
            place = ravel([n, y, x], outputs)
            f.store(f.memory("output"), place, best)
            if op.return_indices:
                least = fold(key, f.min)
                f.store(f.memory("indices"), place, f.max(least, -1 - least))


class Scatter(Windowed):
    """Clears a few channels of an image, then adds each window's gradient to its pixel."""

    @classmethod
    def declines(cls, op: MaxPoolBackward, cpu: Cpu) -> str | None:
        overlaps = any(w.reach > w.stride and w.out > 1 for w in op.windows)
        return "it would add in 16 bits" if overlaps and op.dtype != op.wide else None

    @classmethod
    def add_knobs(cls, space: Space, op: MaxPoolBackward, cpu: Cpu) -> None:
        space.split("channels", cls(op, cpu, {}).run_length, most=256, step=16, default=32)

    def items(self) -> int:
        return self.images * ceil_div(self.run_length, self.config["channels"])

    def cycles(self) -> float:
        return 5 * math.prod(self.op.out_shape) + 2 * math.prod(self.op.input) / self.width

    def work(self, f: Function) -> None:
        op, m, run = self.op, VectorMaths(f), self.run_length
        pixels, block = math.prod(op.in_size), min(self.config["channels"], run)
        with f.each([self.images, ceil_div(run, block)]) as (n, turn):
            count = f.let(f.min(block, run - turn * block)) if run % block else block
            out = f.memory("grad_input") + f.let(n * pixels * run + turn * block)
            with f.loop(1 if block == run else pixels) as pixel:
                for at, lanes in sweep(f, pixels * run if block == run else count, self.width):
                    f.store(out, pixel * run + at, f.splat(0, self.width, op.wide), lanes)
            with f.loops([*op.out_size, count]) as (*window, channel):
                at = ravel([n, *window], [self.images, *op.out_size]) * run + turn * block + channel
                index = f.let(f.read(f.memory("indices"), at))
                with f.when(m.within(index, pixels)):
                    tests, places = [], f.unravel(index, op.in_size)
                    for w, own, place in zip(op.windows, window, places, strict=True):
                        shift = f.index(place + w.before - own * w.stride)
                        tests += [m.within(shift, w.reach), f.mod(shift, w.dilation) < 1]
                    with f.when(f.all(*tests)):
                        to = out + index * run + channel
                        f.store(to, 0, f.load(to, 0, 1) + f.load(f.memory("grad_output"), at, 1))


class ScanTemplate(Streaming):
    name, step = "x86.scan", Scan
    computes, purpose = MaxPool, "max pools"


class ScatterTemplate(Streaming):
    name, step = "x86.scatter", Scatter
    computes, purpose = MaxPoolBackward, "max_pool2d_backward"
