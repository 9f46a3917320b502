"""Transposed convolution as one matrix product, then overlap and add.

    products[pixel, tap, k] = Σ x[pixel, c] * w[c, tap, k]          by `Direct`
    for each line of the output, and each cell of `stride` pixels along it:
      add up the runs of products that the input pixels put there

The taps fill the vectors where the output channels do not, as in an inverse STFT, and a stride
longer than the kernel wastes no arithmetic. Along the width, a pixel's products lie as the output
does. With the channels first, each output channel is an image of its own: a plane.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, View, Window
from tunecli.ops.formula import X
from tunecli.templates.tir import Expr, ceil_div, ravel, round_up
from tunecli.templates.x86.conv.algorithm import Algorithm, LayerTemplate, output_image
from tunecli.templates.x86.conv.direct import Direct
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.epilogue import Epilogue
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.taps import tap_loops, taps_per_output
from tunecli.templates.x86.emit.vector import Lanes, lanes_of
from tunecli.templates.x86.streaming.streams import sweep

_MOST_PRODUCT_BYTES = 256 << 20
_SEGMENT = 4096  # elements of a line that are summed at a time
_BAND = 1 << 16  # elements of the output in one item of work, where it has many lines


def _product(layer: Layer, cpu: Cpu) -> Layer:
    columns = round_up(layer.taps * layer.out_channels, lanes_of(cpu, layer.x.dtype))
    pixels, pitch, dtype = math.prod(layer.in_size), layer.groups * columns, layer.sum_dtype
    return replace(
        layer,
        out_channels=columns,
        windows=(Window(pixels, pixels),),
        x=replace(layer.x, spatial=layer.x.spatial[-1:]),
        w=View(layer.region("matrix"), dtype, 1, layer.in_channels * columns, columns, (0,)),
        y=View(layer.region("products"), dtype, pixels * pitch, columns, 1, (pitch,)),
        bias=None,
        residual=None,
        epilogue=X,
    )


def _product_bytes(product: Layer) -> int:
    return output_image(product).elements * ITEM_BYTES[product.sum_dtype]


class Overlap(Algorithm):
    channels_last = False

    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        super().__init__(layer, cpu, config)
        self.product = Direct(_product(layer, cpu), cpu, config)
        *self.outer, self.width = layer.windows
        w = self.width
        self.channels = 1 if layer.y.spatial[-1] == 1 else layer.out_channels  # of a plane
        self.planes = layer.out_channels // self.channels  # of a group
        self.cell = w.stride * self.channels
        self.cells = min(max(1, _SEGMENT // self.cell), ceil_div(usual(w.out), w.stride) + 1)
        # Cells are counted from the start of the padding.
        self.first_cell = w.before // w.stride
        cells = ceil_div(w.out + w.before, w.stride) - self.first_cell
        self.segments = ceil_div(cells, self.cells)
        self.lines = math.prod(layer.out_size[:-1])
        lines = usual(self.lines)
        self.band = ceil_div(lines, ceil_div(lines * usual(w.out) * self.channels, _BAND))
        self.reached = math.prod(min(1, taps_per_output(v)) for v in self.outer)  # of the lines
        self.fills = self.reached < 0.5  # the bias goes everywhere first
        self.grid = [layer.batch, layer.groups, self.planes, ceil_div(self.lines, self.band)]
        self.grid.append(1 if self.fills else self.segments)

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        width = layer.windows[-1]
        if not width.transposed or width.dilation > 1 or layer.taps == width.stride == 1:
            return "it is for transposed kernels, without dilation along the width"
        if layer.x.dtype != layer.sum_dtype:
            return "it is for float32 and float64"
        if layer.y.spatial[-1] != 1 and (layer.groups, layer.y.spatial[-1]) != (
            1,
            layer.out_channels,
        ):
            return "with the channels last, it needs one group, and adjoining pixels"
        if layer.in_channels < 4:
            return "its matrix product would be too small"
        too_large = _product_bytes(_product(layer, cpu)) > _MOST_PRODUCT_BYTES
        return "its products would take too much memory" if too_large else None

    @classmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None:
        Direct.add_knobs(space, _product(layer, cpu), cpu, tolerance)

    def _adding_cycles(self) -> float:
        """On one core."""
        layer, w = self.layer, self.width
        terms = math.prod(max(1, taps_per_output(v)) for v in self.outer)
        vectors = ceil_div(min(w.kernel, w.stride) * self.channels, self.lanes)
        cell = vectors * (4 + terms * (3 + 1.5 * ceil_div(w.kernel, w.stride))) + 4
        line = self.segments * (self.cells * (cell + 2 * self.cell / self.lanes) + 40)
        lines = layer.batch * layer.groups * self.planes * self.lines
        return lines * (line * (self.reached if self.fills else 1) + 8)

    def model(self) -> dict[str, float]:
        cpu, found = self.cpu, self.product.model()
        written = output_image(self.layer).elements * ITEM_BYTES[self.layer.y.dtype]
        moved = (written + _product_bytes(self.product.layer)) / cpu.threads
        memory = costs.stream_cycles(cpu, moved, moved, moved * cpu.threads)
        items = math.prod(self.grid)
        compute = (
            cpu.profile.overlap_add * self._adding_cycles() * ceil_div(items, cpu.threads) / items
        )
        adding = costs.estimate(cpu, compute, memory)
        return found | {name: found[name] + value for name, value in adding.items()}

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        layer, product, dtype = self.layer, self.product.layer, self.layer.sum_dtype
        frame.reserve(product.w.name, dtype, product.weights, "shared")  # only while packing
        self.product.reserve(frame)
        frame.reserve(self.region("line"), dtype, self.cells * self.cell + self.lanes, "private")
        frame.reserve(self.region("runs"), "int64", layer.taps // self.width.kernel, "private")
        if self.channels > 1:
            frame.reserve(self.region("biases"), dtype, self.channels + self.lanes, "packed")

    def pack(self, f: Function) -> None:
        super().pack(f)
        self.product.pack(f)
        if self.channels > 1:  # they go round, so that a vector may start at any channel
            with f.parallel(), f.each([self.channels + self.lanes]) as (at,):
                bias, given = f.const(0, self.layer.sum_dtype), self.layer.bias
                if given:
                    bias = f.load(f.memory(given.name), given.at(f.mod(at, self.channels), 0), 1)
                f.store(f.memory(self.region("biases")), at, bias)

    def pack_weights(self, f: Function) -> None:
        """As [group, input channel, plane, tap, channel of the plane]."""
        layer, product = self.layer, self.product.layer
        given, matrix = f.memory(layer.w.name), f.memory(product.w.name)
        inner = [self.planes, *(window.kernel for window in layer.windows), self.channels]
        with f.each([layer.groups, layer.in_channels]) as (g, c):
            row = matrix + f.let(product.w.at(0, g, c))
            f.store(row, product.out_channels - self.lanes, f.splat(0, self.lanes, matrix.dtype))
            with f.loops(inner) as (plane, *tap, k):
                weight = f.load(given, layer.w.at(plane + k, g, c, tap), 1)
                f.store(row, ravel([plane, *tap, k], inner), weight)

    def run(self, f: Function) -> None:
        self.product.run(f)
        layer, length = self.layer, self.width.out * self.channels
        with f.parallel(f.pieces_for(self.tuned._adding_cycles())):
            epilogue = Epilogue(f, layer, streams=costs.streams(self.cpu, layer))
            with f.each(self.grid) as (n, g, plane, band, segment):
                first = f.let(band * self.band)
                last = f.let(f.min(first + self.band, self.lines))
                target = f.let(epilogue.offset(n, g, plane, []))
                if self.fills:
                    count = f.let((last - first) * length)
                    self._write(f, epilogue, (g, plane), target + first * length, count, None)
                with f.loop(first, last, name="line") as line:
                    runs = self._find_runs(f, n, g, plane, f.unravel(line, layer.out_size[:-1]))
                    segments = (0, self.segments) if self.fills else (segment, segment + 1)
                    with f.when(not self.fills or runs > 0), f.loop(*segments) as own:
                        self._segment(f, epilogue, (g, plane), target + line * length, runs, own)
            epilogue.end()

    def _find_runs(self, f: Function, n: Expr, g: Expr, plane: Expr, line: Sequence[Expr]) -> Expr:
        """List, for each outer tap that reaches a line, the products of its first input pixel."""
        layer, count = self.layer, f.variable(0)
        kernel = [window.kernel for window in layer.windows]
        with tap_loops(f, self.outer, line) as (taps, ins):
            column = ravel([plane, *taps, 0], [self.planes, *kernel]) * self.channels
            place = self.product.layer.y.at(n, g, column, [ravel([*ins, 0], layer.in_size)])
            f.write(f.memory(self.region("runs")), count.value, place)
            count.value += 1
        return count.value

    def _segment(
        self,
        f: Function,
        epilogue: Epilogue,
        plane: tuple[Expr, Expr],
        target: Expr,
        runs: Expr,
        segment: Expr,
    ) -> None:
        """A cell's last vector runs over into the next cell, which is written after it."""
        w, lanes, products = self.width, self.lanes, self.product.layer.y
        zero, length = f.splat(0, lanes, self.layer.sum_dtype), w.kernel * self.channels
        first = f.let(self.first_cell + segment * self.cells)
        summed = ceil_div(min(length, self.cell), lanes)
        with f.loop(self.cells, name="cell") as number:
            cell, to = f.let(first + number), f.memory(self.region("line")) + number * self.cell
            pixels = f.max(cell - ceil_div(w.kernel, w.stride) + 1, 0), f.min(cell + 1, w.size)
            with f.loop(summed) as vector:
                total = f.variable(zero)
                with f.loop(runs if self.outer else 1) as run, f.loop(*pixels) as pixel:
                    at = f.let((cell - pixel) * self.cell + vector * lanes)
                    start = f.read(f.memory(self.region("runs")), run) + pixel * products.spatial[0]
                    used = Lanes(lanes, length - at if w.kernel % w.stride else lanes)
                    total.value += f.load(f.memory(products.name), start + at, used)
                f.store(to, vector * lanes, total.value)
            with f.loop(summed, ceil_div(self.cell, lanes)) as vector:
                f.store(to, vector * lanes, zero)
        left = f.let(first * w.stride - w.before)
        start, stop = f.let(f.max(left, 0)), f.min(left + self.cells * w.stride, w.out)
        place, count = target + start * self.channels, f.let((stop - start) * self.channels)
        self._write(f, epilogue, plane, place, count, (start - left) * self.channels)

    def _write(
        self,
        f: Function,
        epilogue: Epilogue,
        plane: tuple[Expr, Expr],
        target: Expr,
        count: Expr,
        source: Expr,
    ) -> None:
        """Whole pixels, from `source` on in the summed line. None stands for sums of zero."""
        target, lanes = f.let(target), self.lanes
        lone = f.let(f.splat(epilogue.bias(*plane, 1), lanes))
        for at, used in sweep(f, count, lanes, aligned=epilogue.y + target):
            value = lone
            if self.channels > 1:
                value = f.load(f.memory(self.region("biases")), f.mod(at, self.channels), lanes)
            if source is not None:
                value += f.load(f.memory(self.region("line")), source + at, lanes)
            epilogue.store(value, target + at, used)


class OverlapTemplate(LayerTemplate):
    name = "x86.overlap"
    variable = True
    algorithm = Overlap
