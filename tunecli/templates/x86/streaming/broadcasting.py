"""A formula of broadcast tensors, in one pass.

Neighbouring axes that every input treats alike are merged. The short ones at the end, such as a few
channels, make up a pixel, and the axis before them is a line.

    for each line: load the inputs that do not change along it
        for each tile of pixels: load the others, shuffle them into the output's order, compute

The last tile of a line is simply shorter. So each output is written once, after its own inputs are
read, and the output may be the very memory of an input.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Extent, usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.tensor.expression import Expression
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel
from tunecli.templates.x86.emit.copying import power_of_two
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import Stream, Streaming, add_prefetch, planes

_MOST_VECTORS = 4  # in a tile
_LONG_LINE = 4096  # elements; threads may part within a longer one


def _merged_shapes(op: Expression) -> dict[str, list[int]]:
    """Of the output and the inputs in use. All have one rank, as small as it can be."""
    used = [t for t in (*op.outputs(), *op.inputs()) if t.name in ("output", *op.expression.names)]
    padded = [(1,) * (len(op.out_shape) - len(t.shape)) + t.shape for t in used]
    axes = [sizes for sizes in zip(*padded, strict=True) if sizes[0] != 1] or [(1,) * len(used)]
    groups = [list(g) for _, g in itertools.groupby(axes, lambda sizes: [n == 1 for n in sizes])]
    return {
        t.name: [math.prod(sizes[at] for sizes in group) for group in groups]
        for at, t in enumerate(used)
    }


class Broadcast(Stream):
    def __init__(self, op: Expression, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.shapes = _merged_shapes(op)
        shape, most = self.shapes["output"], _MOST_VECTORS * self.width
        self.axis = len(shape) - 1  # of the lines
        while self.axis and (math.prod(shape[self.axis :]) <= most) is True:
            self.axis -= 1
        self.outer, self.length = shape[: self.axis], shape[self.axis]
        self.pixel = math.prod(shape[self.axis + 1 :])
        whole = self.width // math.gcd(self.width, self.pixel)  # pixels that fill whole vectors
        wanted = max(whole, config["vectors"] * self.width // self.pixel)
        self.tile = power_of_two(min(wanted, most // self.pixel))

    @classmethod
    def add_knobs(cls, space: Space, op: Expression, cpu: Cpu) -> None:
        space.knob("vectors", [4, 2, 1])
        add_prefetch(space, op, cpu, "none")

    def cycles(self) -> float:
        vectors = self.op.outputs()[0].size * ITEM_BYTES[self.op.wide] / self.cpu.vector_bytes
        return vectors * (len(self.shapes) + self.op.expression.cost) / 2.5

    def items(self) -> int:
        pieces = ceil_div(self.length, self.tile) if self._long else 1
        return math.prod(self.outer) * pieces

    @property
    def _long(self) -> bool:
        return not self.outer or usual(self.length) * self.pixel > _LONG_LINE

    def _lines(self, f: Function) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        """This thread's lines, each with the range of its tiles."""
        tiles = ceil_div(self.length, self.tile)
        if self._long:
            with planes(f, self.outer, tiles) as share:
                yield share
            return
        with planes(f, self.outer[:-1], self.outer[-1]) as (plane, first, last):
            with f.loop(first, last, name="line") as line:
                yield [*plane, line], 0, tiles

    def work(self, f: Function) -> None:
        whole, rest = self.length // self.tile, self.length % self.tile
        memories = {name: f.memory(name) for name in self.shapes}
        for at, first, last in self._lines(f):
            lines = {name: self._line(f, memories[name], name, at) for name in self.shapes}
            if whole:
                self._tiles(f, lines, first, f.min(last, whole), self.tile)
            if rest:
                with f.when(f.all(first <= whole, last > whole)):
                    self._last_tile(f, self._moved(lines, whole * self.tile), rest)

    def _last_tile(self, f: Function, lines: dict[str, Memory], pixels: Extent) -> None:
        """Of a variable line, it goes a pixel at a time, or as masked vectors."""
        if isinstance(pixels, int):
            self._tiles(f, lines, 0, 1, pixels)
        elif self.pixel > 1:
            self._tiles(f, lines, 0, pixels, 1)
        else:
            self._tiles(f, lines, 0, ceil_div(pixels, self.width), self.width, pixels)

    def _moved(self, lines: dict[str, Memory], pixels: Expr) -> dict[str, Memory]:
        return {name: line + pixels * self._pitch(name) for name, line in lines.items()}

    def _pitch(self, name: str) -> int:
        """From one pixel of a line to the next."""
        line, *pixel = self.shapes[name][self.axis :]
        return 0 if line == 1 else math.prod(pixel)

    def _line(self, f: Function, memory: Memory, name: str, at: Sequence[Expr]) -> Memory:
        shape = self.shapes[name]
        own = [0 if size == 1 else i for i, size in zip(at, shape, strict=False)]
        return memory + f.let(ravel(own, shape[: self.axis]) * math.prod(shape[self.axis :]))

    def _tiles(
        self,
        f: Function,
        lines: dict[str, Memory],
        first: Expr,
        last: Expr,
        pixels: int,
        end: Expr = None,
    ) -> None:
        """A range of tiles of so many pixels. What lies from `end` on is masked."""
        m, names = VectorMaths(f), self.op.expression.names
        values = {n: self._read(f, lines[n], n, pixels) for n in names if not self._pitch(n)}
        with f.loop(first, last, name="tile") as tile:
            here = self._moved(lines, tile * pixels)
            lanes = None if end is None else Lanes(pixels, end - tile * pixels)
            for name in filter(self._pitch, lines):
                self.fetch(f, here[name], pixels * self._pitch(name), out=name == "output")
            values |= {n: self._read(f, here[n], n, pixels, lanes) for n in names if self._pitch(n)}
            result = self.op.expression.emit(m, values or {"x0": m.number(0, self.op.wide)})
            f.store(here["output"], 0, m.spread(result, lanes=pixels * self.pixel)[0], lanes)

    def _read(
        self, f: Function, memory: Memory, name: str, pixels: int, masked: Lanes | None = None
    ) -> Expr:
        """An input's values for a tile, in the output's order. A lone one stays a scalar."""
        line, *pixel = self.shapes[name][self.axis :]
        own = [1 if line == 1 else pixels, *pixel]
        count = math.prod(own)
        value = f.let(f.load(memory, 0, masked or count))
        if count in (1, pixels * self.pixel):
            return value
        tile = [pixels, *self.shapes["output"][self.axis + 1 :]]
        lanes = np.broadcast_to(np.arange(count).reshape(own), tile)
        return f.let(f.shuffle([value], lanes.ravel().tolist()))


class BroadcastTemplate(Streaming):
    name, step = "x86.formula", Broadcast
    computes, purpose = Expression, "elementwise"
    variable = True
    in_place = True
