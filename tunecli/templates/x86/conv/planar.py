"""Direct convolution with the channels first and no transposing: the lanes run along the width.

for each strip of `vectors` along a line, and each group:
  gather what each tap and input channel gives the strip       if it is used more than once
  for each tile of `rows` output channels:
    for each tap and input channel:
      sums[k, vector] += w[k, tap, channel] * x[channel, the vector's pixels]
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel
from tunecli.templates.x86.conv.algorithm import Algorithm, LayerTemplate, flattened, image_bytes
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.epilogue import Epilogue
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import RegisterTile, add_register_tile, busiest
from tunecli.templates.x86.emit.taps import tap_loops
from tunecli.templates.x86.emit.vector import Lanes, lanes_of

_MOST_STRIDE, _MOST_TAPS = 4, 11  # along the width, where both are unrolled
_MOST_STEPS = 16384  # of one sum, whose gathered inputs should stay in cache


class Planar(Algorithm):
    channels_last = False

    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        super().__init__(layer, cpu, config)
        self.rows, self.vectors, self.width = config["rows"], config["vectors"], layer.windows[-1]
        self.kernel = [window.kernel for window in layer.windows]
        self.strips = ceil_div(self.width.out, self.vectors * self.lanes)
        self.row_tiles = ceil_div(layer.out_channels, self.rows)
        self.steps = layer.taps * layer.in_channels
        self.grid = [layer.batch, layer.groups, *layer.out_size[:-1], self.strips]

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        width = layer.windows[-1]
        if layer.x.spatial[-1] != 1 or layer.y.spatial[-1] != 1:
            return "it is for tensors with their channels first"
        if width.transposed or width.stride > _MOST_STRIDE or width.kernel > _MOST_TAPS:
            return "the width is transposed, or has too long a stride or kernel"
        return "its sums are too long" if layer.taps * layer.in_channels > _MOST_STEPS else None

    @classmethod
    def prepared(cls, layer: Layer) -> Layer:
        return flattened(layer)

    @classmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None:
        columns = ceil_div(layer.out_size[-1], lanes_of(cpu, layer.x.dtype))
        add_register_tile(space, cpu, layer.out_channels, columns)
        space.knob("prefetch", [False, True])

    def model(self) -> dict[str, float]:
        layer, cpu = self.layer, self.cpu
        loads = self.steps * self.vectors * self.width.stride * 1.1  # most span two cache lines
        multiplies = self.steps * costs.step_cycles(self.rows, self.vectors)
        strip = max(loads, multiplies / 2)
        if self.row_tiles > 1:
            strip = 1.5 * loads + self.row_tiles * multiplies
        strip += self.row_tiles * (1.5 * self.rows * self.vectors + 20) + 30
        strips = busiest(math.prod(self.grid), cpu.threads)
        moved, weights = image_bytes(layer) / cpu.threads, 4 * layer.weights / layer.groups
        gathered = self.steps * self.vectors * cpu.vector_bytes
        memory = costs.stream_cycles(cpu, moved, moved, image_bytes(layer))
        memory += costs.stream_cycles(cpu, strips * weights, weights, weights)
        memory += costs.stream_cycles(cpu, strips * self.row_tiles * gathered, gathered, gathered)
        return costs.estimate(strips * strip, memory)

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        layer = self.layer
        size = layer.groups * self.row_tiles * self.steps * self.rows
        frame.reserve(self.region("rows"), layer.sum_dtype, size, "packed")
        size = self.steps * self.vectors * self.lanes
        frame.reserve(self.region("strip"), layer.sum_dtype, size, "private")

    def _first_channel(self, f: Function, row_tile: Expr) -> Expr:
        """The last tile overlaps the one before it, so that all are whole."""
        return f.let(f.min(row_tile * self.rows, self.layer.out_channels - self.rows))

    def pack_weights(self, f: Function) -> None:
        """As [group, tile, outer taps, channel, tap along the width, row]."""
        layer = self.layer
        given, packed = f.memory(layer.w.name), f.memory(self.region("rows"))
        outer = [layer.groups, self.row_tiles, *self.kernel[:-1]]
        inner = [layer.in_channels, self.width.kernel, self.rows]
        with f.each(outer) as (g, row_tile, *taps), f.loops(inner) as (c, tap, row):
            k = self._first_channel(f, row_tile) + row
            at = ravel([g, row_tile, *taps, c, tap, row], outer + inner)
            f.store(packed, at, f.load(given, layer.w.at(k, g, c, [*taps, tap]), 1))

    def run(self, f: Function) -> None:
        layer, lanes = self.layer, self.lanes
        pieces = f.pieces_for(costs.multiply_cycles(layer, lanes))
        with f.parallel(pieces), f.each(self.grid) as (n, g, *line, strip):
            epilogue, gathered = Epilogue(f, layer), f.memory(self.region("strip"))
            start = f.let(strip * self.vectors * lanes)
            inputs = partial(self._inputs, f, n, g, line, start)
            if self.row_tiles > 1:
                with inputs() as steps:
                    for step, load in steps:
                        for v in range(self.vectors):
                            f.store(gathered, (step * self.vectors + v) * lanes, load(v))
            with f.loop(self.row_tiles, name="row_tile") as row_tile:
                k, size = self._first_channel(f, row_tile), self.steps * self.rows
                weights = f.memory(self.region("rows")) + f.let(
                    (g * self.row_tiles + row_tile) * size
                )
                target = f.let(epilogue.offset(n, g, k, [*line, start]))
                tile = RegisterTile(f, self.rows, self.vectors, f.splat(0, lanes, layer.sum_dtype))
                for r, v, _ in tile if self.config["prefetch"] else ():
                    f.prefetch(epilogue.y, target + r * layer.y.channel + v * lanes, write=True)
                with inputs() as steps:
                    for step, load in steps:
                        if self.row_tiles > 1:
                            load = partial(
                                self._gathered, f, gathered + step * self.vectors * lanes
                            )
                        row = weights + f.let(step * self.rows)
                        tile.step(lambda r: f.splat(f.read(row, r), lanes), load)  # noqa: B023
                for r, v, total in tile:
                    if layer.bias:
                        total = total + f.splat(epilogue.bias(g, k + r, 1), lanes)
                    used = self._within(start, v * lanes, 1, self.width.out)
                    epilogue.store(total, target + r * layer.y.channel + v * lanes, used)

    def _gathered(self, f: Function, step: Memory, vector: int) -> Expr:
        return f.load(step, vector * self.lanes, self.lanes)

    def _within(self, start: Expr, offset: int, scale: int, size: int) -> Lanes:
        """The lanes at `start * scale + offset` that lie in a line, in any strip."""
        final = (self.strips - 1) * self.vectors * self.lanes * scale + offset
        at = start * scale + offset
        count = size - at if final + self.lanes > size else self.lanes
        return Lanes(self.lanes, count, 0 - at if offset < 0 else 0)

    @contextlib.contextmanager
    def _inputs(
        self, f: Function, n: Expr, g: Expr, line: Sequence[Expr], start: Expr
    ) -> Iterator[list[tuple[Expr, Callable[[int], Expr]]]]:
        """Loops over the outer taps and channels. Gives the width's steps and their loaders."""
        layer, w, lanes = self.layer, self.width, self.lanes
        with tap_loops(f, layer.windows[:-1], line) as (taps, ins), f.loop(layer.in_channels) as c:
            x = f.memory(layer.x.name) + f.let(layer.x.at(n, g, c, [*ins, start * w.stride]))

            def load(tap: int, vector: int) -> Expr:
                first = vector * lanes * w.stride + tap * w.dilation - w.before
                offsets = range(first, first + w.stride * lanes, lanes)
                parts = [f.load(x, o, self._within(start, o, w.stride, w.size)) for o in offsets]
                picked = range(0, lanes * w.stride, w.stride)
                return f.shuffle(parts, picked) if w.stride > 1 else parts[0]

            first = ravel([*taps, c], [*self.kernel[:-1], layer.in_channels]) * w.kernel
            yield [(first + tap, partial(load, tap)) for tap in range(w.kernel)]


class PlanarTemplate(LayerTemplate):
    name = "x86.planar"
    algorithm = Planar
