"""Filters: kernels of any length on one or a few channels a group, in either layout.

    for each block of the output:
      copy its inputs, padded, so that each lane has a signal of its own
      for each tile of `rows` outputs along the width:
        for each outer tap, and each few taps along the width:      their weights in registers
          for each input that they meet:                            loaded once
            sums[row] += x * w[tap]                                 for every row and tap
      copy the sums back, through the epilogue

The lanes are neighbouring groups or, for a single signal or image, neighbouring blocks of it.
Every load is aligned and serves several multiply-adds, so a long kernel runs at the peak.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunecli.templates.tir import Expr, Memory, Variable, ravel, round_up
from tunecli.templates.x86.conv.algorithm import LayerTemplate
from tunecli.templates.x86.conv.filter_plan import Comb, FilterPlan, combs, first_input
from tunecli.templates.x86.emit.epilogue import Epilogue
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.taps import tap_loop
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import sweep


@dataclass(frozen=True)
class _Block:
    """The first lane's."""

    image: Expr
    group: Expr
    outputs: list[Expr]  # the first along each axis
    inputs: list[Expr]


class Filter(FilterPlan):
    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        layer, lanes, dtype = self.layer, self.lanes, self.layer.sum_dtype
        frame.reserve(self.region("taps"), dtype, self.group_vectors * self._weights, "packed")
        frame.reserve(self.region("block"), dtype, (self.block_vectors + lanes) * lanes, "private")
        size = self.sum_vectors * lanes
        frame.reserve(self.region("sums"), dtype, layer.out_channels * size, "private")
        if self.planar:
            frame.reserve(self.region("planes"), dtype, size, "private")

    @property
    def _weight_lanes(self) -> int:
        return self.lanes if self.by_groups else 1

    @property
    def _weights(self) -> int:
        """For one vector of groups."""
        return self.layer.weights // self.layer.groups * self._weight_lanes

    def pack_weights(self, f: Function) -> None:
        """As [vector, output channel, input channel, tap, lane]. Spare lanes repeat a group."""
        layer, lanes = self.layer, self._weight_lanes
        given, packed = f.memory(layer.w.name), f.memory(self.region("taps"))
        outer = [self.group_vectors, layer.out_channels, layer.in_channels]
        inner = [*(window.kernel for window in layer.windows), lanes]
        with f.each(outer) as (vector, k, c), f.loops(inner) as (*tap, lane):
            group = f.min(vector * lanes + lane, layer.groups - 1)
            at = ravel([vector, k, c, *tap, lane], outer + inner)
            f.store(packed, at, f.load(given, layer.w.at(k, group, c, tap), 1))

    def run(self, f: Function) -> None:
        layer, cycles = self.layer, math.prod(self.tuned.grid) * sum(self.tuned.item_cycles())
        with f.parallel(f.pieces_for(cycles)), f.each(self.grid) as index:
            vector = index.pop(1 if self.planar else -1)
            image, *places, block = index
            start = f.let(block * self.span * (1 if self.by_groups else self.lanes))
            outputs = [*places, start, *[0] * (len(layer.windows) - 1 - self.axis)]
            inputs = [
                f.let(first_input(*pair)) for pair in zip(layer.windows, outputs, strict=True)
            ]
            own = _Block(image, f.let(vector * self._weight_lanes), outputs, inputs)
            self._copy_in(f, own)
            self._sum_block(f, own, f.memory(self.region("taps")) + f.let(vector * self._weights))
            (self._write_planes if self.planar else self._write_pixels)(f, own)

    def _lane_shift(self, axis: int) -> int:
        """How much further along an axis the inputs of the next lane lie."""
        if self.by_groups or axis != self.axis:
            return 0
        w = self.layer.windows[axis]
        return first_input(w, self.span) - first_input(w, 0)

    def _group(self, f: Function, block: _Block, lane: Expr) -> Expr:
        if not self.by_groups:
            return block.group
        ragged = self.layer.groups % self.lanes
        return f.min(block.group + lane, self.layer.groups - 1) if ragged else block.group + lane

    # Into the block

    def _copy_in(self, f: Function, block: _Block) -> None:
        """As [channel, places…, lane]. Nothing reads the lines outside the image."""
        layer, lanes, left = self.layer, self.lanes, block.inputs[-1]
        bounds = []
        for d, (v, first, held) in enumerate(
            zip(layer.windows, block.inputs, self.held, strict=True)
        ):
            low = 0 if self._lane_shift(d) else f.let(f.min(f.max(0 - first, 0), held))
            high = held if self._lane_shift(d) else f.let(f.max(f.min(v.size - first, held), low))
            bounds.append((low, high))
        low, high = bounds.pop()
        with contextlib.ExitStack() as nest:
            channel = nest.enter_context(f.loop(layer.in_channels if self.planar else 1))
            line = [nest.enter_context(f.loop(*pair)) for pair in bounds]
            start = ravel([channel, *line, 0], [layer.in_channels, *self.held]) * lanes
            to = f.memory(self.region("block")) + f.let(start)
            places = [first + place for first, place in zip(block.inputs, line, strict=False)]
            plane = math.prod(self.held) * lanes
            for ends in (0, low), (high, self.held[-1]):
                with f.loop(*ends) as column:
                    for c in range(1 if self.planar else layer.in_channels):
                        f.store(to, c * plane + column * lanes, f.splat(0, lanes, to.dtype))
            if self.planar:
                self._transpose_line(f, block, channel, places, (low, high), to)
                return
            x = f.memory(layer.x.name) + f.let(
                layer.x.at(block.image, block.group, 0, [*places, left])
            )
            count = layer.in_channels
            used = f.lanes(lanes * count, block.group * count, layer.groups * count)
            with f.loop(low, high) as column:
                pixel = f.let(f.load(x, column * layer.x.spatial[-1], used))
                for c in range(count):
                    own = f.shuffle([pixel], range(c, lanes * count, count))
                    f.store(to, c * plane + column * lanes, own)

    def _transpose_line(
        self,
        f: Function,
        block: _Block,
        channel: Expr,
        places: Sequence[Expr],
        columns: tuple[Expr, Expr],
        to: Memory,
    ) -> None:
        """The last square may put zeros into the next line, which is copied after this one."""
        layer, lanes, (low, high) = self.layer, self.lanes, columns
        x = f.memory(layer.x.name)
        with f.loop(f.div(high - low + lanes - 1, lanes), name="square") as square:
            column, rows = f.let(low + square * lanes), []
            for lane in range(lanes):
                at = [*places, block.inputs[-1] + column]
                at[self.axis] = at[self.axis] + lane * self._lane_shift(self.axis)
                used = Lanes(lanes, high - column)
                if not self.by_groups and self.cuts_width:
                    used = Lanes(lanes, f.min(high - column, self.width.size - at[-1]), 0 - at[-1])
                elif not self.by_groups:
                    inside = f.all(at[self.axis] >= 0, at[self.axis] < layer.in_size[self.axis])
                    used = Lanes(lanes, f.select(inside, high - column, 0))
                place = layer.x.at(block.image, self._group(f, block, lane), channel, at)
                rows.append(f.let(f.load(x, place, used)))
            for i, vector in enumerate(f.transposed(rows)):
                f.store(to, (column + i) * lanes, vector)

    # The sums

    def _sum_block(self, f: Function, block: _Block, weights: Memory) -> None:
        """As [channel, places…, lane]. A line's last tile may run on into the next line."""
        layer, lanes, zero = self.layer, self.lanes, f.splat(0, self.lanes, self.layer.sum_dtype)
        extents = list(self.spans[:-1])
        if not self.cuts_width and self.by_groups:
            left = layer.out_size[self.axis] - block.outputs[self.axis]
            extents[self.axis] = f.let(f.min(left, self.span))
        with f.loops([layer.out_channels, *extents]) as (k, *line):
            start = (k * self.sum_vectors + ravel([*line, 0], self.spans)) * lanes
            out = f.memory(self.region("sums")) + f.let(start)
            own = weights + f.let(k * (self._weights // layer.out_channels))
            if self.line_by_line:  # so that L1 need not hold a tile's whole window
                with f.loop(self.tiles * self.tile) as column:
                    f.store(out, column * lanes, zero)
                with self._lines(f, block, line, own) as (x, w):
                    for sums, places, first, taps in self._tiles(f):
                        self._add_line(f, sums, x + first, w, taps)
                        for total, at in zip(sums, places, strict=True):
                            f.store(out, at, total.value + f.load(out, at, lanes))
            else:
                for sums, places, first, taps in self._tiles(f):
                    with self._lines(f, block, line, own) as (x, w):
                        self._add_line(f, sums, x + first, w, taps)
                    for total, at in zip(sums, places, strict=True):
                        f.store(out, at, total.value)

    def _tiles(self, f: Function) -> Iterator[tuple[list[Variable], list[Expr], Expr, list[Comb]]]:
        """Each tile's sums, where they go, where its inputs start, and its taps."""
        w, lanes = self.width, self.lanes
        with f.loops([self.tiles, 1 if w.transposed else self.out_pitch]) as (tile, shift):
            first = f.let((tile * self.rows * self.in_pitch + shift * w.stride) * lanes)
            for phase in range(self.out_pitch if w.transposed else 1):
                out = f.let((tile * self.tile + shift + phase) * lanes)
                places = [out + row * self.out_pitch * lanes for row in range(self.rows)]
                sums = [f.variable(f.splat(0, lanes, self.layer.sum_dtype)) for _ in places]
                yield sums, places, first, combs(w, phase)

    @contextlib.contextmanager
    def _lines(
        self, f: Function, block: _Block, line: Sequence[Expr], weights: Memory
    ) -> Iterator[tuple[Memory, Memory]]:
        """Loops over the channels and outer taps. Gives the line of inputs, and its weights."""
        layer = self.layer
        with contextlib.ExitStack() as nest:
            taps = [nest.enter_context(f.loop(layer.in_channels))]
            places = list(taps)
            for d, w in enumerate(layer.windows[:-1]):
                loop = tap_loop(f, w, block.outputs[d] + line[d], bool(self._lane_shift(d)))
                tap, at = nest.enter_context(loop)
                taps.append(tap)
                places.append(at - block.inputs[d])
            start = ravel([*places, 0], [layer.in_channels, *self.held]) * self.lanes
            first = ravel([*taps, 0], [layer.in_channels, *(w.kernel for w in layer.windows)])
            x = f.memory(self.region("block")) + f.let(start)
            yield x, weights + f.let(first * self._weight_lanes)

    def _add_line(
        self, f: Function, sums: list[Variable], x: Memory, w: Memory, taps: Sequence[Comb]
    ) -> None:
        for comb in taps:
            held = self.taps_at_once(comb)
            whole, rest = divmod(comb.count, held)
            with f.loop(comb.copies) as copy:
                inputs = x + (comb.column + copy * self.width.dilation) * self.lanes
                weights = w + (comb.tap + copy) * self._weight_lanes
                with f.loop(whole, name="taps") as turn:
                    self._add_taps(f, sums, inputs, weights, comb.step, turn * held, held)
                if rest:
                    self._add_taps(f, sums, inputs, weights, comb.step, whole * held, rest)

    def _add_taps(
        self,
        f: Function,
        sums: list[Variable],
        x: Memory,
        w: Memory,
        step: int,
        first: Expr,
        count: int,
    ) -> None:
        lanes, pitch = self.lanes, self.in_pitch * self.lanes
        x = Memory(x.buffer, x.dtype, f.let(x.offset + first * pitch))
        w = Memory(w.buffer, w.dtype, f.let(w.offset + first * step * self._weight_lanes))
        loads = (f.load(w, i * step * self._weight_lanes, self._weight_lanes) for i in range(count))
        weights = [f.let(v if self.by_groups else f.splat(v, lanes)) for v in loads]
        for column in range(len(sums) + count - 1):
            value = f.let(f.load(x, column * pitch, lanes))
            for tap, weight in enumerate(weights):
                if 0 <= column - tap < len(sums):
                    sums[column - tap].value = f.fma(value, weight, sums[column - tap].value)

    # Out of the block

    def _run(self, f: Function, block: _Block, lane: Expr) -> tuple[list[Expr], Expr]:
        """A lane's first output, and how many pixels it has."""
        outputs, extent = list(block.outputs), self.layer.out_size[self.axis]
        outputs[self.axis] += 0 if self.by_groups else lane * self.span
        pixels = math.prod(self.spans[self.axis + 1 :])
        fixed = isinstance(extent, int)
        if self.by_groups and fixed and (extent % self.span == 0 or extent < self.span):
            return outputs, min(extent, self.span) * pixels
        return outputs, f.let(f.min(extent - outputs[self.axis], self.span) * pixels)

    def _write_pixels(self, f: Function, block: _Block) -> None:
        layer, lanes, count = self.layer, self.lanes, self.layer.out_channels
        epilogue, sums = Epilogue(f, layer), f.memory(self.region("sums"))
        outputs, pixels = self._run(f, block, 0)
        target, pitch = (
            f.let(epilogue.offset(block.image, block.group, 0, outputs)),
            layer.y.spatial[-1],
        )
        # The last vector of groups alone may be ragged, and masked stores are slow.
        for whole in f.branches(layer.groups % lanes == 0 or block.group + lanes <= layer.groups):
            channels = (lanes if whole else layer.groups % lanes) * count
            biases = {at: epilogue.bias(block.group, at, lanes) for at in range(0, channels, lanes)}
            with f.loop(pixels) as pixel:
                places = ((k * self.sum_vectors + pixel) * lanes for k in range(count))
                vectors = [f.let(f.load(sums, place, lanes)) for place in places]
                for at, bias in biases.items():
                    picks = [i % count * lanes + i // count for i in range(at, at + lanes)]
                    value, used = f.shuffle(vectors, picks) + bias, Lanes(lanes, channels - at)
                    epilogue.store(value, target + pixel * pitch + at, used)

    def _write_planes(self, f: Function, block: _Block) -> None:
        layer, lanes = self.layer, self.lanes
        epilogue, planes = Epilogue(f, layer), f.memory(self.region("planes"))
        pitch = round_up(math.prod(self.spans), lanes)
        with f.loop(layer.out_channels) as k:
            sums = f.memory(self.region("sums")) + k * self.sum_vectors * lanes
            with f.loop(pitch // lanes, name="square") as square:
                places = ((square * lanes + i) * lanes for i in range(lanes))
                rows = f.transposed([f.let(f.load(sums, place, lanes)) for place in places])
                for lane, row in enumerate(rows):
                    f.store(planes, lane * pitch + square * lanes, row)
            with f.loop(
                f.min(layer.groups - block.group, lanes) if self.by_groups else lanes
            ) as lane:
                group, (outputs, pixels) = self._group(f, block, lane), self._run(f, block, lane)
                target = f.let(epilogue.offset(block.image, group, k, outputs))
                bias = f.splat(epilogue.bias(group, k, 1), lanes)
                with f.when(pixels > 0):
                    for at, used in sweep(f, pixels, lanes):
                        value = f.load(planes, lane * pitch + at, lanes) + bias
                        epilogue.store(value, target + at, used)


class FilterTemplate(LayerTemplate):
    name = "x86.filter"
    variable = True
    algorithm = Filter
