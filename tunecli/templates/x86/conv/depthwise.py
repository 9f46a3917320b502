"""Depthwise and narrow grouped convolution: several groups side by side in one vector.

for each tile of `rows` neighbours along the width, and each vector of groups:
  for each tap along the outer axes:
    for each input column that the tile reads:        loaded once
      for each channel of a group:                    a shuffle gives each lane its own group's
        sums[row] += x * w[tap, channel]              for every row and tap that meet it
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates.tir import Expr, ceil_div, ravel
from tunecli.templates.x86.conv.algorithm import Algorithm, LayerTemplate, image_bytes
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.epilogue import Epilogue
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.pieces import PieceGrid, Side
from tunecli.templates.x86.emit.taps import tap_loops, taps_per_output
from tunecli.templates.x86.emit.vector import Lanes, lanes_of

_MOST_UNROLLED = 600  # multiply-adds
_LONGEST_SHORT = 12  # taps; a longer unrolled line keeps too few loads in flight
_OVERLAPPED = 48  # multiply-adds that a core holds while they wait


@cache
def _columns(w: Window, rows: int) -> dict[int, list[tuple[int, int]]]:
    """For each input column of the first tile, the rows and taps that meet it."""
    found = defaultdict(list)
    for row in range(rows):
        for tap in range(w.kernel):
            shift = tap * w.dilation - w.before
            if not w.transposed:
                found[row * w.stride + shift].append((row, tap))
            elif (row - shift) % w.stride == 0:
                found[(row - shift) // w.stride].append((row, tap))
    return dict(sorted(found.items()))


def _row_choices(layer: Layer, cpu: Cpu) -> list[int]:
    width = layer.windows[-1]
    step = width.stride if width.transposed else 1  # every tile starts at the same phase
    work = width.kernel / step * layer.in_channels
    most = min(cpu.registers - 4, int(_MOST_UNROLLED / work), width.out + step - 1)
    return list(range(step, most + 1, step))


class Depthwise(Algorithm):
    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        super().__init__(layer, cpu, config)
        self.rows, self.width = config["rows"], layer.windows[-1]
        self.wide = config["vectors"]  # registers that count as one vector
        self.lanes *= self.wide
        self.together = self.lanes // max(layer.in_channels, layer.out_channels)  # groups
        self.vectors = ceil_div(layer.groups, self.together)
        self.tiles_per_line = ceil_div(self.width.out, self.rows)
        self.tiles = layer.batch * math.prod(layer.out_size[:-1]) * self.tiles_per_line
        cycles = 3 * costs.multiply_cycles(layer, self.lanes)  # loads and stores set the pace
        self.grid = PieceGrid(Side(self.tiles), Side(self.vectors, self.vectors), cycles)

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        widest = max(layer.in_channels, layer.out_channels)
        if layer.groups == 1 or 2 * widest > lanes_of(cpu, layer.x.dtype):
            return "it is for groups so narrow that two fit in a vector"
        if (layer.x.group, layer.y.group) != (layer.in_channels, layer.out_channels):
            return "its groups must lie side by side"
        return None if _row_choices(layer, cpu) else "the kernel is too wide to unroll"

    @classmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None:
        space.knob("rows", _row_choices(layer, cpu))
        # A vector that fills a cache line fetches it once, however soon it is pushed out.
        plain = layer.in_channels == layer.out_channels == 1 and cpu.vector_bytes == 32
        space.knob("vectors", [1, 2] if plain and layer.groups > 8 else [1])
        space.couple("rows", "vectors")
        space.require("the sums fit", lambda c: c["rows"] * c["vectors"] <= cpu.registers - 4)
        # A wide vector that the groups do not fill has every load masked.
        space.prefer(lambda c: c["vectors"] == 1 or layer.groups % 16 == 0)
        space.knob("order", ["channels", "width"])  # which of the two changes fastest
        space.knob("prefetch", [False, True])

    def model(self) -> dict[str, float]:
        layer, cpu, channels = self.layer, self.cpu, self.layer.in_channels
        columns = _columns(self.width, self.rows)
        multiplies = sum(map(len, columns.values())) * channels
        held = self.width.kernel * channels
        live = min(held, self.rows * self.width.stride * channels)
        spilled = max(0, (self.rows + live + 1) * self.wide + 1 - cpu.registers)
        shuffles = len(columns) * channels * (max(channels, layer.out_channels) > 1)
        lines = math.prod(map(taps_per_output, layer.windows[:-1]))
        line = self.wide * max((multiplies + shuffles / 2) / 2, len(columns) + held / 2)
        # A short tile overlaps with the next, which hides its latency.
        line = max(line, multiplies / self.rows * 4 * min(1, lines * multiplies / _OVERLAPPED))
        price = cpu.profile
        line = price.depthwise_line * line + price.depthwise_turn
        if spilled:
            line += (
                price.depthwise_spill * spilled * multiplies / live
                + price.depthwise_full * multiplies
            )
        line *= 1 + price.depthwise_long * (self.width.kernel > _LONGEST_SHORT)
        tile = lines * line + price.depthwise_row * self.rows * self.wide + price.depthwise_tile
        tile += price.depthwise_strips * self.rows * (self.config["order"] == "width")
        touched = lines * len(columns) + self.rows
        pitch = layer.x.spatial[-1] * ITEM_BYTES[layer.x.dtype]
        tile += touched * costs.crowding(touched, pitch) * price.crowded_load
        compute = math.prod(self.grid.busiest(cpu.threads)) * tile
        moved = image_bytes(layer) / cpu.threads
        memory = costs.stream_cycles(cpu, moved, moved, image_bytes(layer))
        waiting = price.depthwise_cold * costs.cold_cycles(cpu, moved)
        # A tile takes one line of each pixel, and the hardware foresees only so many such streams.
        streams = max(0, len(columns) - 16 * self.width.dilation) * (self.vectors > 2)
        return costs.estimate(
            cpu, compute, memory * (1 + price.depthwise_streams * streams), waiting
        )

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        size = self.vectors * self.layer.taps * self.layer.in_channels * self.lanes
        frame.reserve(self.region("lanes"), self.layer.sum_dtype, size, "packed")

    def pack_weights(self, f: Function) -> None:
        """As [vector, tap, channel, lane], where lanes run through the groups' output channels."""
        layer, kernel = self.layer, [window.kernel for window in self.layer.windows]
        given, packed = f.memory(layer.w.name), f.memory(self.region("lanes"))
        extents = [self.vectors, *kernel, layer.in_channels]
        with f.each(extents) as index:
            vector, *tap, c = index
            to = packed + f.let(ravel(index, extents) * self.lanes)
            f.store(to, 0, f.splat(0, self.lanes, layer.sum_dtype))
            first = vector * self.together
            with f.loop(f.min(layer.groups - first, self.together)) as g:
                with f.loop(layer.out_channels) as k:
                    weight = f.load(given, layer.w.at(k, first + g, c, tap), 1)
                    f.store(to, g * layer.out_channels + k, weight)

    def run(self, f: Function) -> None:
        with f.parallel_grid(self.grid) as (tiles, vectors):
            self.run_tiles(f, *tiles, vectors)

    def run_tiles(self, f: Function, first: Expr, last: Expr, vectors: Sequence[Expr] = ()) -> None:
        """A range of the tiles, which are numbered through the batch, the lines and the width."""
        layer, across, vectors = self.layer, self.tiles_per_line, vectors or [self.vectors]
        with f.loop(f.div(first, across), f.div(last + across - 1, across), name="line") as number:
            n, *line = f.unravel(number, [layer.batch, *layer.out_size[:-1]])
            tiles = (
                f.let(f.max(first - number * across, 0)),
                f.let(f.min(last - number * across, across)),
            )
            if self.config["order"] == "channels":
                with f.loop(*tiles) as tile:
                    for room in self._rooms(f, tile):
                        with f.loop(*vectors) as vector:
                            self._tile(f, n, line, tile, vector, *room)
            else:
                with f.loop(*vectors) as vector, f.loop(*tiles) as tile:
                    for room in self._rooms(f, tile):
                        self._tile(f, n, line, tile, vector, *room)

    def _lanes(self, f: Function, group: Expr, channels: int, inside: Expr = True) -> Lanes:
        count = self.together * channels
        if self.layer.groups % self.together:
            count = f.min((self.layer.groups - group) * channels, count)
        return Lanes(self.lanes, f.select(inside, count, 0))

    def _rooms(self, f: Function, tile: Expr) -> Iterator[tuple[float, float]]:
        """How many inputs and outputs the line surely has from a tile's start on.

        Only what lies beyond those is masked. On a variable width that could be everything. So a
        tile inside the line has a branch of its own, as has one like the tuned width's last.
        """
        w, before_last = self.width, ceil_div(usual(self.width.out), self.rows) - 1
        last = usual(w.size) - before_last * self._advance, usual(w.out) - before_last * self.rows
        whole = max(_columns(w, self.rows), default=0) + 1, self.rows

        def among(rooms: list[tuple[int, int]]) -> Iterator[tuple[float, float]]:
            (inputs, outputs), *rest = rooms
            left = w.size - tile * self._advance, w.out - tile * self.rows
            for known in f.branches(f.all(left[0] >= inputs, left[1] >= outputs)):
                if known:
                    yield inputs, outputs
                else:
                    yield from among(rest) if rest else [(-math.inf, 1)]

        yield from [last] if isinstance(w.size, int) else among(list(dict.fromkeys([whole, last])))

    @property
    def _advance(self) -> int:
        """From one tile's inputs to the next's."""
        w = self.width
        return self.rows // w.stride if w.transposed else self.rows * w.stride

    def _tile(
        self,
        f: Function,
        n: Expr,
        line: Sequence[Expr],
        tile: Expr,
        vector: Expr,
        inputs_left: float,
        outputs_left: float,
    ) -> None:
        layer, w = self.layer, self.width
        cin, cout = layer.in_channels, layer.out_channels
        epilogue, x = Epilogue(f, layer), f.memory(layer.x.name)
        group = f.let(vector * self.together)
        packed = f.memory(self.region("lanes")) + vector * layer.taps * cin * self.lanes
        start = f.let(tile * self._advance)
        sums = [f.variable(epilogue.bias(group, 0, self.lanes)) for _ in range(self.rows)]
        kernel, pixel = [window.kernel for window in layer.windows], layer.x.spatial[-1]
        spreads = [
            [min(lane // cout, self.together - 1) * cin + c for lane in range(self.lanes)]
            for c in range(cin)
        ]
        with tap_loops(f, layer.windows[:-1], line) as (taps, ins):
            source = x + f.let(layer.x.at(n, group, 0, [*ins, start]))
            own = packed + f.let(ravel([*taps, 0], kernel) * cin * self.lanes)
            weights: dict[int, Expr] = {}  # each is loaded when first met, or they would spill
            for column, meetings in _columns(w, self.rows).items():
                inside = [start + column >= 0] if column < 0 else []
                inside += [start + column < w.size] if column >= inputs_left else []
                value = f.let(
                    f.load(source, column * pixel, self._lanes(f, group, cin, f.all(*inside)))
                )
                for c, spread in enumerate(spreads):
                    operand = value if cin == cout == 1 else f.let(f.shuffle([value], spread))
                    for row, tap in meetings:
                        if (i := tap * cin + c) not in weights:
                            weights[i] = f.let(f.load(own, i * self.lanes, self.lanes))
                        sums[row].value = f.fma(operand, weights[i], sums[row].value)
        out = f.let(tile * self.rows)
        target, pitch = f.let(epilogue.offset(n, group, 0, [*line, out])), layer.y.spatial[-1]
        for row, total in enumerate(sums):
            with f.when(out + row < w.out if row >= outputs_left else True):
                epilogue.store(total.value, target + row * pitch, self._lanes(f, group, cout))
            if self.config["prefetch"]:
                f.prefetch(epilogue.y, target + (row + self.rows) * pitch, write=True)


class DepthwiseTemplate(LayerTemplate):
    name = "x86.depthwise"
    variable = True
    algorithm = Depthwise
