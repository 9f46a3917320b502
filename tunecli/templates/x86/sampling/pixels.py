"""Kernels that read whole pixels from places that the data chooses.

Their vectors run along the channels, so one set of taps serves them all and nothing is gathered.
With channels first, the input is transposed beforehand and each tile of outputs afterwards,
unless `lanes` is 1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up
from tunecli.templates.x86.emit import costs, staging
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import Stream

Block = Sequence[tuple[Expr, Lanes]]  # vectors of channels: the first of each, and its lanes
Compute = Callable[[Expr, Block], Sequence[Expr]]  # their values at a position within the tile


class PixelStream(Stream):
    def __init__(self, op: Any, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.lanes, self.vectors = config["lanes"], config["block"]
        self.positions, self.out_channels = math.prod(op.out_size), op.parts(op.out_shape)[1]
        self.tile = config.get("tile", self.positions)
        self.turned = not op.channels_last and self.lanes > 1
        pixels = math.prod(op.in_size)
        last = op.channels_last or self.turned
        self.pixel_stride: int = op.channels if last else 1
        self.channel_stride: int = 1 if last else pixels
        self.image_stride = pixels * op.channels

    @classmethod
    def add_knobs(cls, space: Space, op: Any, cpu: Cpu) -> None:
        width = cpu.vector_bytes // ITEM_BYTES[op.wide]
        most = max(op.channels, op.parts(op.out_shape)[1])
        full = min(width, 1 << (most - 1).bit_length())
        narrower = [n for n in (full // 2, full // 4) if n >= 4 and most < 2 * width]
        space.knob("lanes", [full, *narrower, *([1] if not op.channels_last or most <= 4 else [])])
        space.knob(
            "block", [n for n in (1, 2, 3, 4, 6, 8) if n <= most], min(4, ceil_div(most, full))
        )
        space.couple("lanes", "block")
        space.require(
            "a block is no wider than the channels",
            lambda c: c["block"] <= ceil_div(most, c["lanes"]),
        )

    def pixel_cycles(self, reads: float) -> float:
        """For all outputs, where each reads so many pixels; the transposes included."""
        op, vectors = self.op, ceil_div(self.op.channels, self.lanes)
        each = reads * (0.6 * vectors + 1.5 * ceil_div(vectors, self.vectors)) + vectors
        turns = self.turned * (math.prod(op.input) / op.channels * round_up(op.channels, 16) * 0.7)
        if self.turned and self.config["parallel"]:  # threads then read what others wrote
            turns += 4 * costs.LAUNCH_CYCLES + min(math.prod(op.input), 1 << 18)
        return op.out_shape[0] * self.positions * (each + 4 * vectors * self.turned) + turns

    def items(self) -> int:
        return self.op.out_shape[0] * ceil_div(self.positions, self.tile)

    def reserve(self, frame: Frame) -> None:
        if self.turned:
            size = round_up(self.tile, self.lanes) * self.vectors * self.lanes
            self._turning.reserve(frame)
            frame.reserve("tile", self.op.wide, size, "private")

    def run(self, f: Function) -> None:
        if self.turned:
            self._turning.run(f)
        super().run(f)

    @property
    def _turning(self) -> staging.ToChannelsLast:
        op = self.op
        image = staging.Extents(op.input[0], 1, op.channels, op.in_size)
        return staging.ToChannelsLast("input", op.dtype, image)

    def source(self, f: Function) -> Memory:
        return f.memory("input_last" if self.turned else "input")

    def read(self, f: Function, pixel: Memory, block: Block) -> list[Expr]:
        """Our own copy has room to load whole vectors from."""
        return [
            f.load(pixel, channel * self.channel_stride, self.lanes if self.turned else lanes)
            for channel, lanes in block
        ]

    def blocks(self, f: Function, channels: int, first: Expr = 0) -> Iterator[Block]:
        size = self.lanes * self.vectors

        def block(start: Expr, count: int) -> Block:
            return [
                (start + at, Lanes(self.lanes, count - at)) for at in range(0, count, self.lanes)
            ]

        if channels >= size:
            with f.loop(channels // size, name="block") as turn:
                yield block(first + turn * size, size)
        if channels % size:
            yield block(first + channels // size * size, channels % size)

    def write(self, f: Function, outer: Expr, first: Expr, count: Expr, compute: Compute) -> None:
        """All channels of `count` positions of one output image."""
        channels, lanes = self.out_channels, self.lanes
        out = f.memory("output") + f.let(outer * channels * self.positions)
        if self.op.channels_last:
            with f.loop(count) as p:
                for block in self.blocks(f, channels):
                    for (channel, own), value in zip(block, compute(p, block), strict=True):
                        f.store(out, (first + p) * channels + channel, value, own)
            return
        for block in self.blocks(f, channels):
            with f.loop(count) as p:
                for v, value in enumerate(compute(p, block)):
                    if self.turned:
                        f.store(f.memory("tile"), (p * self.vectors + v) * lanes, value)
                    else:
                        f.store(out, block[v][0] * self.positions + first + p, value)
            if self.turned:
                self._turn(f, out + f.let(block[0][0] * self.positions + first), block, count)

    def _turn(self, f: Function, out: Memory, block: Block, count: Expr) -> None:
        n, tile = self.lanes, f.memory("tile")
        whole = sum(lanes.whole for _, lanes in block)
        for start, stop, channels in (0, whole, n), (whole, len(block), block[-1][1].count):
            if start == stop:
                continue
            with f.loops([stop - start, f.div(count + n - 1, n)]) as (v, square):
                at, v = f.let(square * n), start + v
                rows = [f.let(f.load(tile, ((at + p) * self.vectors + v) * n, n)) for p in range(n)]
                even = self.positions % n == 0 and self.tile % n == 0
                lanes = Lanes(n, n if even else f.let(count - at))
                for c, line in enumerate(f.transposed(rows)[:channels]):
                    f.store(out, (v * n + c) * self.positions + at, line, lanes)
