"""Direct convolution with the channels first and no transposing: the lanes run along the width.

for each strip of `vectors` along a line, and each group:
  gather what each tap and input channel gives the strip       if it is used many times
  for each tile of `rows` output channels:
    for each tap and input channel:
      sums[k, vector] += w[k, tap, channel] * x[channel, the vector's pixels]
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel
from tunecli.templates.x86.conv.algorithm import Algorithm, LayerTemplate, flattened, image_bytes
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.epilogue import Epilogue
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import RegisterTile, busiest
from tunecli.templates.x86.emit.taps import tap_loops, taps_per_output
from tunecli.templates.x86.emit.vector import Lanes, lanes_of

_MOST_STRIDE, _MOST_TAPS = 4, 11  # along the width, where both are unrolled
_MOST_RELOADS = 3  # tiles that load their inputs for themselves
_MOST_STREAMS = 64
_MOST_STEPS = 16384  # of one sum, whose gathered inputs should stay in cache


def _phases_and_stride(w: Window) -> tuple[int, int]:
    """How far apart the outputs of two lanes lie, and how far their inputs."""
    return (w.stride, 1) if w.transposed else (1, w.stride)


class Planar(Algorithm):
    channels_last = False
    _roomy = True  # whether the strip that is being emitted `_has_room`

    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        super().__init__(layer, cpu, config)
        self.rows, self.vectors, self.width = config["rows"], config["vectors"], layer.windows[-1]
        self.kernel = [window.kernel for window in layer.windows]
        self.phases, self.stride = _phases_and_stride(self.width)
        self.strips = ceil_div(self.width.out, self.vectors * self.lanes * self.phases)
        self.row_tiles = ceil_div(layer.out_channels, self.rows)
        # A plain load costs little more than one of what was gathered.
        self.gathers = self.row_tiles > (1 if self.stride > 1 else _MOST_RELOADS)
        self.steps = layer.taps * layer.in_channels
        self.grid = [layer.batch, layer.groups, *layer.out_size[:-1], self.strips]

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        width = layer.windows[-1]
        if layer.x.spatial[-1] != 1 or layer.y.spatial[-1] != 1:
            return "it is for tensors with their channels first"
        if width.stride > _MOST_STRIDE or width.kernel > _MOST_TAPS:
            return "the width has too long a stride or kernel"
        return "its sums are too long" if layer.taps * layer.in_channels > _MOST_STEPS else None

    @classmethod
    def prepared(cls, layer: Layer) -> Layer:
        return flattened(layer)

    @classmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None:
        phases, _ = _phases_and_stride(layer.windows[-1])
        columns = ceil_div(layer.out_size[-1], lanes_of(cpu, layer.x.dtype) * phases)
        space.knob("rows", range(1, min(layer.out_channels, cpu.registers // 2) + 1))
        space.knob("vectors", range(1, min(columns, cpu.registers // 2 + 2) + 1))
        space.couple("rows", "vectors")

        def registers(c: Config) -> int:
            return c["rows"] * c["vectors"] * phases + min(c["rows"], c["vectors"]) + 1

        space.require("the tile fits in the registers", lambda c: registers(c) <= cpu.registers)
        space.knob("prefetch", [False, True])

    def model(self) -> dict[str, float]:
        layer, cpu, price = self.layer, self.cpu, self.cpu.profile
        split = cpu.vector_bytes / costs.LINE_BYTES  # the share of loads that span two lines
        lines = math.prod(map(taps_per_output, layer.windows[:-1]))
        steps = lines * self.width.kernel * layer.in_channels
        loads = (
            steps * self.vectors * (self.stride * price.planar_load * (1 + split) + self.stride - 1)
        )
        multiplies = (
            price.planar_step * steps * costs.step_cycles(self.rows, self.vectors, self.phases)
        )
        shorter, longer = sorted([loads, multiplies])
        strip = self.row_tiles * (longer + price.planar_unhidden * shorter)
        if self.gathers:
            strip = price.planar_gather * loads + self.row_tiles * multiplies
        sums = self.rows * self.vectors * self.phases**2
        strip += self.row_tiles * (price.planar_sum * sums + price.planar_tile) + price.planar_strip
        strips = busiest(math.prod(self.grid), cpu.threads)
        moved, weights = image_bytes(layer) / cpu.threads, 4 * layer.weights / layer.groups
        gathered = self.steps * self.vectors * cpu.vector_bytes
        if not self.gathers:  # the taps along the width then read the same lines
            gathered = ceil_div(gathered * self.stride, self.width.kernel)
        images = costs.stream_cycles(cpu, moved, moved, image_bytes(layer))
        memory = images + costs.stream_cycles(cpu, strips * weights, weights, weights)
        memory += costs.stream_cycles(cpu, strips * self.row_tiles * gathered, gathered, gathered)
        # With a stride, lines are skipped, and the hardware foresees that for only a few planes.
        unforeseen = self.stride > 1 and layer.in_channels > _MOST_STREAMS
        return costs.estimate(cpu, strips * strip, memory, price.planar_skips * unforeseen * images)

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
            start = f.let(strip * self.vectors * lanes)
            for roomy in f.branches(self._has_room(f, start)):
                self._roomy = roomy
                self._strip(f, n, g, line, start)

    @property
    def _final_start(self) -> int:
        """Of a line's last strip, at the tuned size."""
        return (usual(self.strips) - 1) * self.vectors * self.lanes

    def _has_room(self, f: Function, start: Expr) -> Expr:
        """Whether a strip is no nearer to its line's end than the last is at the tuned size.

        Such a strip needs only that one's masks. On a variable width, any other masks everything.
        """
        w = self.width
        return isinstance(w.size, int) or f.all(
            *(
                size - start * scale >= usual(size) - self._final_start * scale
                for size, scale in ((w.size, self.stride), (w.out, self.phases))
            )
        )

    def _strip(self, f: Function, n: Expr, g: Expr, line: Sequence[Expr], start: Expr) -> None:
        layer, lanes = self.layer, self.lanes
        epilogue, gathered = Epilogue(f, layer), f.memory(self.region("strip"))
        inputs = partial(self._inputs, f, n, g, line, start)
        if self.gathers:
            with inputs() as steps:
                for step, load in steps:
                    for v in range(self.vectors):
                        f.store(gathered, (step * self.vectors + v) * lanes, load(v))
        with f.loop(self.row_tiles, name="row_tile") as row_tile:
            k, size = self._first_channel(f, row_tile), self.steps * self.rows
            weights = f.memory(self.region("rows")) + f.let((g * self.row_tiles + row_tile) * size)
            target = f.let(epilogue.offset(n, g, k, [*line, start * self.phases]))
            zero = f.splat(0, lanes, layer.sum_dtype)
            tiles = [RegisterTile(f, self.rows, self.vectors, zero) for _ in range(self.phases)]
            for r, v, _ in tiles[0] if self.config["prefetch"] else ():
                place = target + r * layer.y.channel + v * lanes * self.phases
                f.prefetch(epilogue.y, place, write=True)
            with inputs() as steps:
                for tap, (step, load) in enumerate(steps):
                    if self.gathers:
                        load = partial(self._gathered, f, gathered + step * self.vectors * lanes)
                    row, tile = weights + f.let(step * self.rows), tiles[self._meeting(tap)[0]]
                    tile.step(lambda r: f.splat(f.read(row, r), lanes), load)  # noqa: B023
            self._store(f, epilogue, tiles, (g, k), start, target)

    def _store(
        self,
        f: Function,
        epilogue: Epilogue,
        tiles: Sequence[RegisterTile],
        channel: tuple[Expr, Expr],
        start: Expr,
        target: Expr,
    ) -> None:
        """The tiles hold the phases of a transposed width, which are interleaved here."""
        lanes, phases, (g, k) = self.lanes, self.phases, channel
        for r, v, _ in tiles[0]:
            sums = [tile.sums[r, v].value for tile in tiles]
            for first in range(0, phases * lanes, lanes):
                picks = [i % phases * lanes + i // phases for i in range(first, first + lanes)]
                total, at = f.shuffle(sums, picks), v * lanes * phases + first
                if self.layer.bias:
                    total = total + f.splat(epilogue.bias(g, k + r, 1), lanes)
                used = self._within(start, at, phases, self.width.out)
                epilogue.store(total, target + r * self.layer.y.channel + at, used)

    def _meeting(self, tap: int) -> tuple[int, int]:
        """The phase of the outputs that a tap reaches, and the input that it gives the first."""
        shift = tap * self.width.dilation - self.width.before
        return (
            (shift % self.phases, -(shift // self.phases)) if self.width.transposed else (0, shift)
        )

    def _gathered(self, f: Function, step: Memory, vector: int) -> Expr:
        return f.load(step, vector * self.lanes, self.lanes)

    def _within(self, start: Expr, offset: int, scale: int, size: int) -> Lanes:
        """The lanes at `start * scale + offset` that lie in a line, in any strip."""
        inside = self._roomy and self._final_start * scale + offset + self.lanes <= usual(size)
        at = start * scale + offset
        count = self.lanes if inside else size - at
        return Lanes(self.lanes, count, 0 - at if offset < 0 else 0)

    @contextlib.contextmanager
    def _inputs(
        self, f: Function, n: Expr, g: Expr, line: Sequence[Expr], start: Expr
    ) -> Iterator[list[tuple[Expr, Callable[[int], Expr]]]]:
        """Loops over the outer taps and channels. Gives the width's steps and their loaders."""
        layer, w, lanes, stride = self.layer, self.width, self.lanes, self.stride
        with tap_loops(f, layer.windows[:-1], line) as (taps, ins), f.loop(layer.in_channels) as c:
            x = f.memory(layer.x.name) + f.let(layer.x.at(n, g, c, [*ins, start * stride]))

            def load(tap: int, vector: int) -> Expr:
                first = vector * lanes * stride + self._meeting(tap)[1]
                offsets = range(first, first + stride * lanes, lanes)
                parts = [f.load(x, o, self._within(start, o, stride, w.size)) for o in offsets]
                picked = range(0, lanes * stride, stride)
                return f.shuffle(parts, picked) if stride > 1 else parts[0]

            first = ravel([*taps, c], [*self.kernel[:-1], layer.in_channels]) * w.kernel
            yield [(first + tap, partial(load, tap)) for tap in range(w.kernel)]


class PlanarTemplate(LayerTemplate):
    name = "x86.planar"
    variable = True
    algorithm = Planar
