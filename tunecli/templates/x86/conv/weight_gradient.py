"""The gradient of a weight: for each tap, a matrix product whose sum runs over the whole image.

    for each strip of output lines:               short, so that it stays in cache and rounds little
      for each panel of output channels, tap, and tile of `rows` input channels:
        for each pixel of the strip:
          sums[c, k] += x[the pixel's input, c] * grad[pixel, k]
        add the sums to the totals

`parallel` shares out the products, or the strips. Those go in fixed sets, whichever threads run
them, and the sets' totals are then added up. In a depthwise layer the lanes are groups, and there
is one row for each tap along the width.
"""

import math
from dataclasses import replace

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.base import Op
from tunecli.ops.conv.gradient import BackwardWeight
from tunecli.ops.conv.layer import Layer
from tunecli.templates.base import Program, Template
from tunecli.templates.step import Step
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel
from tunecli.templates.x86.conv.algorithm import (
    channels_last,
    image_bytes,
    input_image,
    output_image,
)
from tunecli.templates.x86.emit import costs, staging
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import (
    RegisterTile,
    add_register_tile,
    busiest,
    panel_cycles,
    panel_widths,
)
from tunecli.templates.x86.emit.pieces import PieceGrid, Side
from tunecli.templates.x86.emit.vector import lanes_of

_GAP = 16 << 10  # elements after a set's totals, or prefetchers would take the next set's lines
_ENOUGH_REUSE = 512  # multiplications for each element of the input


def _is_depthwise(layer: Layer) -> bool:
    return layer.groups > 1 and layer.in_channels == layer.out_channels == 1


class _Product(Step):
    """Each set's totals are [group, panel, tap, channel, vector, lane]."""

    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        self.layer, self.cpu, self.config = layer, cpu, config
        self.lanes, self.rows, self.vectors = (
            lanes_of(cpu, layer.x.dtype),
            config["rows"],
            config["vectors"],
        )
        self.depthwise = _is_depthwise(layer)
        self.groups, self.width = (
            (1, layer.groups) if self.depthwise else (layer.groups, layer.out_channels)
        )
        self.columns = ceil_div(self.width, self.lanes)
        self.panels, self.row_tiles = (
            ceil_div(self.columns, self.vectors),
            ceil_div(layer.in_channels, self.rows),
        )
        self.kernel = [window.kernel for window in layer.windows]
        self.products = [self.groups, self.panels, *self.kernel, self.row_tiles]
        self.tile_size = self.rows * self.vectors * self.lanes
        # A strip is some whole lines, or a piece of one long line.
        line, pixels = layer.out_size[-1], config["strip"]
        self.lines = layer.batch * math.prod(layer.out_size[:-1])
        self.strip_lines = min(self.lines, max(1, pixels // line))
        self.piece = ceil_div(line, ceil_div(line, pixels))
        self.strips = [ceil_div(self.lines, self.strip_lines), ceil_div(line, self.piece)]
        self.by_strips = config["parallel"] == "strips"
        self.sets = min(cpu.threads, math.prod(self.strips)) if self.by_strips else 1
        count = math.prod(self.products)
        self.per_panel = count // (self.groups * self.panels)
        self.set_size = count * self.tile_size + _GAP * (self.sets > 1)
        cycles = costs.multiply_cycles(layer, self.lanes)
        # Each piece reads the whole input again, so it should have much to do with it.
        block = self.per_panel * ceil_div(_ENOUGH_REUSE, self.vectors * self.lanes * layer.taps)
        self.grid = PieceGrid(Side(self.sets), Side(count, block), cycles)

    def model(self) -> dict[str, float]:
        layer, cpu = self.layer, self.cpu
        strips, products = math.prod(self.strips), math.prod(self.products)
        totals = products * self.tile_size * 4
        sets, products = self.grid.busiest(cpu.threads)
        strips = sets * busiest(strips, self.sets)
        pixels = self.strip_lines * self.piece
        step = (
            panel_cycles(self.rows, self.columns, self.vectors) / self.panels
            + self.depthwise * self.vectors
        )
        compute = (
            strips
            * products
            * (pixels * step + 12 * self.strip_lines + 2 * self.rows * self.vectors + 30)
        )
        own_totals, panel = products * self.tile_size * 4, pixels * self.vectors * cpu.vector_bytes
        strip = pixels * (layer.groups * layer.in_channels * 4 + self.vectors * cpu.vector_bytes)
        memory = costs.stream_cycles(
            cpu, 2 * strips * own_totals, own_totals + strip, totals * cpu.threads
        )
        memory += costs.stream_cycles(cpu, strips * products * panel, panel, panel)
        memory += costs.stream_cycles(
            cpu, image_bytes(layer), image_bytes(layer), image_bytes(layer)
        )
        finish = totals / 8 / cpu.threads * (1 + self.by_strips * cpu.threads) / 4
        return costs.estimate(cpu, compute, memory, finish + cpu.profile.launch)

    def reserve(self, frame: Frame) -> None:
        frame.use(self.layer.x.name, self.layer.y.name)
        frame.reserve("totals", self.layer.sum_dtype, self.sets * self.set_size, "shared")
        frame.reserve(
            "panel",
            self.layer.sum_dtype,
            self.strip_lines * self.piece * self.vectors * self.lanes,
            "private",
        )

    def run(self, f: Function) -> None:
        strips, per_panel = math.prod(self.strips), self.per_panel
        with f.parallel_grid(self.grid) as (sets, (first, last)), f.loop(*sets) as own_set:
            totals = f.memory("totals") + f.let(own_set * self.set_size)
            with f.loop(first * self.rows * self.vectors, last * self.rows * self.vectors) as i:
                f.store(totals, i * self.lanes, f.splat(0, self.lanes, self.layer.sum_dtype))
            own_strips = (f.div((own_set + n) * strips, self.sets) for n in (0, 1))
            with f.loop(*own_strips, name="strip") as strip:
                with f.loop(
                    f.div(first, per_panel), f.div(last + per_panel - 1, per_panel)
                ) as number:
                    group, panel = f.unravel(number, [self.groups, self.panels])
                    own = f.max(first, number * per_panel), f.min(last, (number + 1) * per_panel)
                    for vectors in panel_widths(f, panel, self.columns, self.vectors):
                        self._strip(f, totals, strip, group, panel, vectors, *own)
        with f.parallel():
            self._finish(f)

    def _strip(
        self,
        f: Function,
        totals: Memory,
        strip: Expr,
        group: Expr,
        panel: Expr,
        vectors: int,
        first: Expr,
        last: Expr,
    ) -> None:
        layer, lanes, w = self.layer, self.lanes, self.layer.windows[-1]
        x, grad, copied = f.memory(layer.x.name), f.memory(layer.y.name), f.memory("panel")
        down, across = f.unravel(strip, self.strips)
        top, left = f.let(down * self.strip_lines), f.let(across * self.piece)
        lines, right = (
            f.let(f.min(self.lines - top, self.strip_lines)),
            f.let(f.min(left + self.piece, w.out)),
        )
        channels = [f.let((panel * self.vectors + v) * lanes) for v in range(vectors)]
        used = [f.lanes(lanes, k, self.width) for k in channels]
        # The panel's gradients, aligned and side by side, are read once for every product.
        with f.loop(lines) as line, f.loop(left, right) as out:
            source = grad + f.let(
                layer.y.at(0, group) + ((top + line) * w.out + out) * layer.y.spatial[-1]
            )
            at = (line * self.piece + out - left) * vectors
            for v, k in enumerate(channels):
                f.store(copied, (at + v) * lanes, f.load(source, k, used[v]))

        with f.loop(first, last, name="product") as product:
            _, _, *tap, row_tile = f.unravel(product, self.products)
            # The last tile overlaps the one before it, so that all are whole.
            c = f.let(f.min(row_tile * self.rows, layer.in_channels - self.rows))
            shift = f.let(tap[-1] * w.dilation - w.before)
            low = f.let(f.max(left, (w.stride - 1 - shift) // w.stride))
            high = f.let(f.min(right, (w.size - 1 - shift) // w.stride + 1))
            tile = RegisterTile(f, self.rows, vectors, f.splat(0, lanes, layer.sum_dtype))
            with f.loop(lines, name="line") as line:
                n, *outs = f.unravel(f.let(top + line), [layer.batch, *layer.out_size[:-1]])
                outer = list(zip(layer.windows, outs, tap, strict=False))
                ins = [f.let(o * a.stride + t * a.dilation - a.before) for a, o, t in outer]
                inside = [
                    test
                    for i, (a, *_) in zip(ins, outer, strict=True)
                    for test in (i >= 0, i < a.size)
                ]
                with f.when(f.all(*inside)):
                    start = x + f.let(layer.x.at(n, group, c, [*ins, shift]))
                    with f.loop(low, high, name="pixel") as out:
                        pixel = start + out * w.stride * layer.x.spatial[-1]
                        g = copied + (line * self.piece + out - left) * vectors * lanes
                        if self.depthwise:
                            for (_, v), total in tile.sums.items():
                                a, b = (
                                    f.load(pixel, channels[v], used[v]),
                                    f.load(g, v * lanes, lanes),
                                )
                                total.value = f.fma(a, b, total.value)
                        else:
                            tile.step(
                                lambda r: f.splat(f.load(pixel, r, 1), lanes),
                                lambda v: f.load(g, v * lanes, lanes),
                            )
            own = totals + f.let(product * self.tile_size)
            for r, v, total in tile:
                at = (r * self.vectors + v) * lanes
                f.store(own, at, total + f.load(own, at, lanes))

    def _finish(self, f: Function) -> None:
        layer, lanes, w = self.layer, self.lanes, self.layer.w
        result, stride = f.memory(w.name), w.group if self.depthwise else w.outer
        with f.each([self.groups, self.columns, layer.in_channels, *self.kernel]) as (
            g,
            column,
            c,
            *tap,
        ):
            panel, v = f.unravel(column, [self.panels, self.vectors])
            row_tile = f.let(f.div(c, self.rows))
            r = c - f.min(row_tile * self.rows, layer.in_channels - self.rows)
            at = (
                ravel([g, panel, *tap, row_tile], self.products) * self.tile_size
                + (r * self.vectors + v) * lanes
            )
            total = f.variable(f.splat(0, lanes, layer.sum_dtype))
            with f.loop(self.sets) as each:
                total.value += f.load(f.memory("totals"), each * self.set_size + at, lanes)
            k = column * lanes
            f.store(
                result,
                w.at(0, g, c, tap) + k * stride,
                total.value,
                f.lanes(lanes, k, self.width),
                stride,
            )


def _arranged(op: BackwardWeight) -> tuple[Layer, dict[str, staging.Extents]]:
    """The forward layer with its channels last, and the tensors to transpose for that."""
    layer = op.forward()
    moves: dict[str, staging.Extents] = {}
    x, y = (
        channels_last(v, i(layer), moves)
        for v, i in ((layer.x, input_image), (layer.y, output_image))
    )
    return replace(layer, x=x, y=y), moves


class WeightGradient(Template):
    name = "x86.weight_gradient"

    def declines(self, op: Op, target: Cpu) -> str | None:
        return None if isinstance(op, BackwardWeight) else "it computes the gradient of a weight"

    def space(self, op: BackwardWeight, target: Cpu, tolerance: float) -> Space:
        space, (layer, _) = Space(), _arranged(op)
        width = layer.groups if _is_depthwise(layer) else layer.out_channels
        add_register_tile(
            space, target, layer.in_channels, ceil_div(width, lanes_of(target, op.dtype))
        )
        space.knob("strip", [64, 128, 256, 512, 1024, 4096], 256)
        space.knob("parallel", ["strips", "products"])
        # A wide tile pays only with a short strip, so no single change leads to it.
        space.also_start(strip=128, vectors=space.knobs["vectors"][-1], rows=2, parallel="products")
        space.model(lambda config: _Product(layer, target, config).model())
        return space

    def build(self, op: BackwardWeight, target: Cpu, config: Config) -> Program:
        layer, moves = _arranged(op)
        steps = [staging.ToChannelsLast(name, op.dtype, image) for name, image in moves.items()]
        frame = Frame(target, op.inputs(), op.outputs())
        return frame.program([*steps, _Product(layer, target, config)])
