"""Pooling regions of interest.

for each box:
    for each axis and bin: list the pixels that it reads, each once, with their weights
    for each bin and block of channels, for each listed row and column: take in the pixel
"""

from abc import abstractmethod
from collections.abc import Sequence

from tunecli.core.machine import Cpu
from tunecli.core.space import Config
from tunecli.ops.sampling.roi import RoiAlign, RoiPool, RoiPooling
from tunecli.templates.tir import Expr, Memory, ceil_div
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.sampling.pixels import Block, PixelStream
from tunecli.templates.x86.streaming.streams import Streaming


class _Pooler(PixelStream):
    def __init__(self, op: RoiPooling, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.strides = (op.in_size[1] * self.pixel_stride, self.pixel_stride)

    @abstractmethod
    def capacity(self, axis: int) -> int:
        """Of one bin's list."""

    @abstractmethod
    def fill(self, f: Function, axis: int, numbers: list[Expr], lists: Sequence[Memory]) -> Expr:
        """List one bin's offsets and weights, and give how many there are."""

    @abstractmethod
    def take(self, f: Function, total: Expr, value: Expr, weight: Expr) -> Expr: ...

    def start(self, m: VectorMaths, filled: Expr) -> Expr:
        return m.number(0, self.op.wide)

    def cycles(self) -> float:
        reads = self.op.flops() / 2 / self.op.outputs()[0].size
        blocks = self.positions * ceil_div(self.op.channels, self.lanes * self.vectors)
        return self.pixel_cycles(reads) + self.op.boxes * (2000 + 12 * blocks)

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        for axis, bins in enumerate(self.op.size):
            frame.reserve(f"counts{axis}", "int64", bins, "private")
            frame.reserve(f"offsets{axis}", "int64", bins * self.capacity(axis), "private")
            frame.reserve(f"weights{axis}", self.op.wide, bins * self.capacity(axis), "private")

    def _lists(self, f: Function, axis: int, index: Expr) -> list[Memory]:
        start = f.let(index * self.capacity(axis))
        return [f.memory(f"{name}{axis}") + start for name in ("offsets", "weights")]

    def work(self, f: Function) -> None:
        op, m = self.op, VectorMaths(f)
        with f.each([op.boxes]) as (box,):
            rois = f.memory("rois") + box * 5
            row = [f.let(f.cast(f.load(rois, column, 1), "float64")) for column in range(5)]
            image = f.let(f.cast(op.image_of(m, row), "int64"))
            for axis, bins in enumerate(op.size):
                with f.loop(bins, name="bin") as index:
                    numbers = [f.let(number) for number in op.bin(m, row, axis, index)]
                    count = self.fill(f, axis, numbers, self._lists(f, axis, index))
                    f.write(f.memory(f"counts{axis}"), index, f.select(image >= 0, count, 0))
            pixels = self.source(f) + f.let(image * self.image_stride)
            self.write(f, box, 0, self.positions, lambda p, block: self._pool(f, pixels, p, block))

    def _pool(self, f: Function, pixels: Memory, position: Expr, block: Block) -> list[Expr]:
        index = f.unravel(position, self.op.size)
        height, width = (f.let(f.read(f.memory(f"counts{d}"), index[d])) for d in (0, 1))
        (rows, row_weights), (columns, weights) = (self._lists(f, d, index[d]) for d in (0, 1))
        start = f.splat(self.start(VectorMaths(f), height * width > 0), self.lanes)
        totals = [f.variable(start) for _ in block]
        with f.loop(height) as y:
            line, share = pixels + f.let(f.read(rows, y)), f.let(f.read(row_weights, y))
            with f.loop(width) as x:
                weight = f.let(f.splat(share * f.read(weights, x), self.lanes))
                values = self.read(f, line + f.let(f.read(columns, x)), block)
                for total, value in zip(totals, values, strict=True):
                    total.value = self.take(f, total.value, f.let(value), weight)
        return [total.value for total in totals]


class Largest(_Pooler):
    def capacity(self, axis: int) -> int:
        return self.op.in_size[axis]

    def fill(self, f: Function, axis: int, numbers: list[Expr], lists: Sequence[Memory]) -> Expr:
        count, first = (f.let(f.cast(number, "int64")) for number in numbers)
        with f.loop(count) as n:
            f.write(lists[0], n, (first + n) * self.strides[axis])
        return f.max(count, 0)

    def start(self, m: VectorMaths, filled: Expr) -> Expr:
        return m.select(filled, m.lowest(self.op.wide), 0)

    def take(self, f: Function, total: Expr, value: Expr, weight: Expr) -> Expr:
        return f.select(value > total, value, total)


class Mean(_Pooler):
    """Neighbouring samples share pixels, whose weights are added up beforehand."""

    def capacity(self, axis: int) -> int:
        return 2 * self.op.most_samples(axis)

    def fill(self, f: Function, axis: int, numbers: list[Expr], lists: Sequence[Memory]) -> Expr:
        (offsets, weights), count = lists, f.variable(0, "count")
        with f.loop(f.cast(numbers[0], "int64")) as term:
            taps, inside = self.op.sample(VectorMaths(f), numbers, axis, term)
            with f.when(inside):
                for tap in taps:
                    offset, at = (
                        f.let(f.cast(tap.index, "int64") * self.strides[axis]),
                        f.variable(count.value),
                    )
                    f.write(offsets, at.value, offset)
                    f.write(weights, at.value, f.const(0, self.op.wide))
                    for back in 1, 2:
                        earlier = f.let(f.max(count.value - back, 0))
                        at.value = f.select(f.read(offsets, earlier) == offset, earlier, at.value)
                    f.write(weights, at.value, f.read(weights, at.value) + tap.weight)
                    count.value = f.max(count.value, at.value + 1)
        return count.value

    def take(self, f: Function, total: Expr, value: Expr, weight: Expr) -> Expr:
        return f.fma(value, weight, total)


class RoiPoolTemplate(Streaming):
    name, step = "x86.roi_pool", Largest
    computes, purpose = RoiPool, "roi_pool"


class RoiAlignTemplate(Streaming):
    name, step = "x86.roi_align", Mean
    computes, purpose = RoiAlign, "roi_align"
