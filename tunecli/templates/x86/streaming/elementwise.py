"""Elementwise operators and SSD boxes: one pass over flat memory.

for each run of this thread's elements that shares its constants, or a table of them:
    for each vector: load, apply the operator's own expression, store
"""

import math

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import sum_dtype
from tunecli.ops.tensor.elementwise import Elementwise
from tunecli.ops.vision.multibox import MultiboxDecode, MultiboxPrior, clipped
from tunecli.templates.tir import Expr, Memory, ceil_div
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import (
    Stream,
    Streaming,
    add_prefetch,
    constants,
    sweep,
)

_TABLE = 1024  # elements; a shorter period of the constants is repeated up to this
_GRAIN = 64  # elements; pieces part on a multiple of it


class Map(Stream):
    def __init__(self, op: Elementwise, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.width *= config["vectors"]
        self.size, axis = math.prod(op.input), op.channel_axis
        self.channels = 1 if axis is None else op.input[axis]
        self.inner = self.size if self.channels == 1 else math.prod(op.input[(axis or 0) + 1 :])
        # Where the channel changes within a vector, the constants are laid out like the input.
        self.tabled = self.channels > 1 and self.inner < self.width
        period = self.channels * self.inner
        self.run_length = period * ceil_div(_TABLE, period) if self.tabled else self.inner
        self.constants = [tensor for tensor in op.inputs() if tensor.constant]

    def cycles(self) -> float:
        return self.op.flops() * ITEM_BYTES[self.op.wide] / self.cpu.vector_bytes / 3

    @classmethod
    def add_knobs(cls, space: Space, op: Elementwise, cpu: Cpu) -> None:
        # Long arithmetic waits on itself unless several vectors go through it together.
        space.knob("vectors", [1, 2, 4], 2 if op.flops() > 4 * op.outputs()[0].size else 1)
        add_prefetch(space, op, cpu, "inputs")
        space.knob("align", ["output", "input", "none"])

    def reserve(self, frame: Frame) -> None:
        for tensor in self.constants:
            size = self.run_length if self.tabled else self.channels
            frame.reserve(f"{tensor.name}_table", sum_dtype(tensor.dtype), size, "packed")

    def pack(self, f: Function) -> None:
        for tensor in self.constants:
            with f.parallel(), f.each([self.run_length if self.tabled else self.channels]) as (at,):
                given, table = f.memory(tensor.name), f.memory(f"{tensor.name}_table")
                channel = f.mod(f.div(at, self.inner), self.channels) if self.tabled else at
                f.store(table, at, f.load(given, channel, 1))

    def work(self, f: Function) -> None:
        if self.channels == 1:
            first, last = (
                f.min(n * _GRAIN, self.size) for n in f.share(ceil_div(self.size, _GRAIN))
            )
            self._run(f, f.let(first), f.let(last - first), 0)
            return
        length = self.run_length
        with f.each([ceil_div(self.size, length)]) as (run,):
            count = f.min(length, self.size - run * length) if self.size % length else length
            self._run(f, f.let(run * length), f.let(count), f.mod(run, self.channels))

    def _run(self, f: Function, start: Expr, count: Expr, channel: Expr) -> None:
        m, (output,) = VectorMaths(f), self.op.outputs()
        variables = [f.memory(t.name) + start for t in self.op.inputs() if not t.constant]
        tables = [f.memory(f"{tensor.name}_table") for tensor in self.constants]
        held = (
            [] if self.tabled else [f.let(f.splat(f.read(t, channel), self.width)) for t in tables]
        )
        out = f.memory(output.name) + start
        aligned = {"output": out, "input": variables[0]}.get(self.config["align"])
        for at, lanes in sweep(f, count, self.width, 1, aligned):
            loaded = [
                f.let(f.load(memory, at, lanes)) for memory in variables + tables * self.tabled
            ]
            for memory in *variables, out:
                self.fetch(f, memory + at, self.width, out=memory is out)
            f.store(out, at, self.op.element(m, *loaded, *held), lanes)


class Decode(Stream):
    """
    for each block of anchors, which then stays in the cache, for each few `images`:
        shuffle two vectors of boxes into one of first halves and one of second halves
    """

    @classmethod
    def declines(cls, op: MultiboxDecode, cpu: Cpu) -> str | None:
        return "its exponential is for float32" if op.dtype == "float64" else None

    @classmethod
    def add_knobs(cls, space: Space, op: MultiboxDecode, cpu: Cpu) -> None:
        space.split("images", op.input[0], most=4, default=4)
        space.split("block", op.input[1], most=1 << 14, step=256, default=4096)
        add_prefetch(space, op, cpu)

    def cycles(self) -> float:
        batch, images = self.op.input[0], self.config["images"]
        return ceil_div(batch, images) * (4.5 * images + 1.2) * self.op.input[1] * 4 / self.width

    def work(self, f: Function) -> None:
        op, m, width = self.op, VectorMaths(f), self.width
        (batch, count, _), block, images = op.input, self.config["block"], self.config["images"]
        # Within 16 bytes: the cheapest shuffle there is.
        halves = [
            [i // 4 * 4 + half + i % 2 + i // 2 % 2 * width for i in range(width)]
            for half in (0, 2)
        ]
        merged = np.argsort(halves, axis=None).tolist()
        factors = [
            f.let(constants(f, op.factors[i : i + 2] * (width // 2), op.wide)) for i in (0, 2)
        ]

        def halved(memory: Memory, lanes: Lanes) -> list[Expr]:
            boxes = f.let(f.load(memory, 0, lanes))
            return [f.let(f.shuffle([boxes], half)) for half in halves]

        first, last = f.share(count)
        with f.loops([f.div(last - first + block - 1, block), ceil_div(batch, images)]) as (
            turn,
            n,
        ):
            start, n = f.let(first + turn * block), f.min(n * images, batch - images)
            x, out = (
                f.memory(name) + f.let((n * count + start) * 4) for name in ("input", "output")
            )
            length = f.let(f.min(last - start, block) * 4)
            for at, lanes in sweep(f, length, 2 * width, aligned=out, grain=4):
                anchors = halved(f.memory("anchors") + start * 4 + at, lanes)
                for place in (at + image * count * 4 for image in range(images)):
                    self.fetch(f, x + place, 2 * width)
                    self.fetch(f, out + place, 2 * width, out=True)
                    corners = op.corners(m, anchors, halved(x + place, lanes), factors)
                    f.store(out, place, f.shuffle(corners, merged), lanes)


class Prior(Stream):
    """Each cell is its centre plus constants that stay in registers."""

    @classmethod
    def add_knobs(cls, space: Space, op: MultiboxPrior, cpu: Cpu) -> None:
        space.knob("boxes", [n for n in (4, 2, 1) if 16 * n <= cpu.vector_bytes])

    def items(self) -> int:
        return self.op.grid[0]

    def work(self, f: Function) -> None:
        op, m, width = self.op, VectorMaths(f), 4 * self.config["boxes"]
        reaches, out = op.reaches(), f.memory("output")
        parts = {at: reaches[at : at + width] for at in range(0, len(reaches), width)}
        with f.each(op.grid[:1]) as (y,), f.loop(op.grid[1]) as x:
            centre = [f.splat(f.let(op.centre(m, d, cell)), width) for d, cell in ((1, x), (0, y))]
            for at, part in parts.items():
                corners = f.shuffle(centre, [0, width] * (len(part) // 2)) + constants(
                    f, part, op.wide
                )
                start = (y * op.grid[1] + x) * len(reaches) + at
                f.store(out, start, clipped(m, corners, op.clip), Lanes(len(part), len(part)))


class ElementwiseTemplate(Streaming):
    name, step = "x86.elementwise", Map
    computes, purpose = Elementwise, "elementwise operators"


class DecodeTemplate(Streaming):
    name, step = "x86.decode", Decode
    computes, purpose = MultiboxDecode, "multibox_decode"


class PriorTemplate(Streaming):
    name, step = "x86.prior", Prior
    computes, purpose = MultiboxPrior, "multibox_prior"
