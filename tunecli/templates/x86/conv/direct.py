"""Direct convolution: the plain sum, with the output channels across a vector's lanes.

    for each span of tiles:                      a tile is `rows` neighbours along the width
      for each panel of output channels:         `vectors` wide
        for each block of input channels:        `depth` of them, so that the weights stay in cache
          for each tile of the span:
            for each tap, and each channel of the block:
              sums[row, vector] += x[row's pixel, channel] * w[tap, channel, vector]

Where the output channels would leave lanes empty, `fold` input channels share a vector, whose
lanes are added up at the end: 24 channels then fill three vectors of two, and 3 fill three of 16.

Taps that fall outside the image along an outer axis are skipped. Padding along the width, and any
conversion of the input's type, is done by a copy beforehand.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunecli.core.sizes import larger, maybe
from tunecli.ops.conv.layer import View, Window
from tunecli.templates.tir import Expr, Memory, ravel
from tunecli.templates.x86.conv.algorithm import LayerTemplate, input_image
from tunecli.templates.x86.conv.direct_plan import DirectPlan
from tunecli.templates.x86.emit import staging
from tunecli.templates.x86.emit.epilogue import Epilogue, Output
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import RegisterTile, panel_widths, unrolled
from tunecli.templates.x86.emit.taps import tap_loop, tap_loops
from tunecli.templates.x86.emit.vector import Lanes

_MOST_THIN_STEPS = 54
_FEW_CHANNELS = 8  # with which one row's inputs are soon another's


class Direct(DirectPlan):
    takes_pitches = True

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        size = self.layer.groups * self.panels * self._panel_size
        frame.reserve(self.region("panels"), self.dot.word, size, "packed")
        if self.staged:
            frame.reserve(self.region("input"), self.dot.operand, self._padded().elements, "shared")
        if self.blocks > 1:
            size = self.span * self.rows * self.vectors * self.lanes
            frame.reserve(self.region("partial"), self.layer.sum_dtype, size, "private")

    def pack_weights(self, f: Function) -> None:
        """As [group, panel, tap, step, vector, lane]. The last panel may be narrower."""
        layer = self.layer
        given, panels = f.memory(layer.w.name), f.memory(self.region("panels"))
        kernel = [window.kernel for window in layer.windows]
        with f.each([layer.groups, self.panels, *kernel]) as (g, panel, *tap):
            first = f.let(panel * self.vectors)
            vectors = f.let(f.min(self.columns - first, self.vectors))
            to = panels + f.let((g * self.panels + panel) * self._panel_size)
            with f.loop(self.steps) as step, f.loop(vectors) as v:
                at = ((ravel(tap, kernel) * self.steps + step) * vectors + v) * self.lanes
                f.store_raw(
                    to, at, self._weights(f, given + layer.w.at(0, g, 0, tap), step, first + v)
                )

    def _weights(self, f: Function, tap: Memory, step: Expr, column: Expr) -> Expr:
        layer, w, dot = self.layer, self.layer.w, self.dot
        word, k = None, column * self.stored
        if self.fold > 1:
            used = f.lanes(self.stored, k, layer.out_channels)
            channels = (step * self.fold + part for part in range(self.fold))
            parts = [f.load(tap, w.at(k, 0, c), used, w.outer) for c in channels]
            order = [
                lane % self.fold * self.stored + lane // self.fold for lane in range(self.lanes)
            ]
            return f.shuffle(parts, order)
        for part in range(dot.width):
            c = step * dot.width + part
            exists = c < layer.in_channels if layer.in_channels % dot.width else True
            lanes = f.lanes(self.lanes, k, layer.out_channels, exists)
            raw = f.load_raw(tap, w.at(k, 0, c), lanes, w.outer)
            if dot.width == 1:
                return f.widen(raw, w.dtype)
            bits, raw = 32 // dot.width, f.cast(raw, "int32")
            raw = (raw & f.like((1 << bits) - 1, raw)) << f.like(bits * part, raw)
            word = raw if word is None else word | raw
        return word

    def run(self, f: Function) -> None:
        layer = self.layer
        if self.staged:
            images = input_image(layer), self._source(), self._padded()
            stop = larger(self.unread.start, self.before + self.width.size - self.extent)
            unread = (self.unread.start, stop) if self.unread else None
            staging.pad(f, layer.x, *images, self.before, unread)
        with f.parallel_grid(self.grid) as (tiles, panels):
            self.run_tiles(f, *tiles, panels)

    def run_tiles(self, f: Function, first: Expr, last: Expr, panels: Sequence[Expr] = ()) -> None:
        """A range of the tiles, which are numbered through the batch, the lines and the width."""
        layer, epilogue = self.layer, Epilogue(f, self.layer, self.streams)
        weights = f.memory(self.region("panels"))
        with f.loop(f.div(last - first + self.span - 1, self.span), name="span") as span:
            start = f.let(first + span * self.span)
            count = f.let(f.min(last - start, self.span)) if self.span > 1 else 1
            with f.loop(*(panels or [layer.groups * self.panels]), name="panel") as number:
                group, panel = f.unravel(number, [layer.groups, self.panels])
                own = weights + f.let(number * self._panel_size)
                for vectors in panel_widths(f, panel, self.columns, self.vectors):
                    with f.loop(self.blocks, name="block") as block, f.loop(count) as slot:
                        place = (start + slot, slot, group, f.let(panel * self.vectors), block)
                        self._tile(f, epilogue, own, vectors, *place)
        epilogue.end()

    def _tile(
        self,
        f: Function,
        epilogue: Epilogue,
        weights: Memory,
        vectors: int,
        number: Expr,
        slot: Expr,
        group: Expr,
        column: Expr,
        block: Expr,
    ) -> None:
        layer, width = self.layer, self.width
        grid = [layer.batch, *layer.out_size[:-1], self.tiles_per_line // self.phases, self.phases]
        n, *line, across, phase = f.unravel(number, grid)
        # The last tile of a line overlaps the one before it, so that all are whole.
        out = f.let(
            f.min(across * self.rows, larger(self.length - self.rows, 0)) * self.phases + phase
        )
        tile = RegisterTile(
            f, self.rows, vectors, f.splat(0, self.lanes, layer.sum_dtype), self.dot
        )

        def load_biases() -> list[Expr]:
            return [
                epilogue.bias(group, (column + v) * self.stored, self.stored) for v in tile.vectors
            ]

        if biased := self.blocks == self.fold == 1:  # starting from the bias saves an addition
            biases = load_biases()
            for (_, v), total in tile.sums.items():
                total.value = biases[v]
        target = f.let(epilogue.offset(n, group, 0, [*line, out]))
        pitch = self.phases * layer.y.spatial[-1]
        if self.config["prefetch"] != "none" and not self.streams:
            for r, v, _ in tile:
                epilogue.prefetch(target + r * pitch + (column + v) * self.stored)

        left = out * width.stride - width.before
        inside = f.all(left >= 0, left + self.extent <= width.size) if self.unread else False
        for usual_way in f.branches(inside if self.staged else self.length >= self.rows):
            padded = self.staged and not usual_way
            source, shift = (self._source(), self.before) if padded else (layer.x, 0)
            rows: Sequence[Expr] = range(self.rows)
            if not usual_way and not padded:  # a variable line that is shorter than a tile
                rows = [f.let(f.index(f.min(r, self.length - 1))) for r in rows]
            x = f.memory(source.name, self.dot.word)
            for tap, ins in self._taps(f, line, out, usual_way or not self.unread):
                pixel = source.at(n, group, 0, [*ins[:-1], ins[-1] + shift])
                own = weights + f.let(tap * self.steps * vectors * self.lanes)
                first = x + f.let(f.div(pixel, self.dot.width))
                self._sum(f, tile, first, rows, source, own, block)

        for last in self._carry(f, tile, slot, block):
            biases, outputs = load_biases(), []
            for r, v, total in last:
                k, lanes = (column + v) * self.stored, Lanes(self.stored, self.stored)
                if v == vectors - 1:
                    lanes = f.lanes(self.stored, k, layer.out_channels)
                total = f.lane_sum(total, self.fold)
                total = total + biases[v] if layer.bias and not biased else total
                ragged = r == self.rows - 1 and width.out % self.phases
                ragged = ragged or maybe(self.length <= r + (self.phases > 1))
                exists = out + r * self.phases < width.out if ragged else True
                outputs.append(Output(total, target + r * pitch + k, lanes, exists))
            epilogue.store_all(outputs)

    def _taps(
        self, f: Function, line: Sequence[Expr], out: Expr, unrolls: bool
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """Each tap's number, and the input that it joins to the tile's first output."""
        windows = self.layer.windows
        width = replace(self.width, kernel=1) if self._merges_taps else self.width
        if not (unrolls and self._thin):
            yield from self._looped_taps(f, width, line, out)
            return
        outer, kernel = windows[:-1], [window.kernel for window in windows]
        corner = [f.let(o * w.stride - w.before) for w, o in zip(outer, line, strict=True)]
        tests = (f.all(c >= 0, c + w.reach <= w.size) for w, c in zip(outer, corner, strict=True))
        for inside in f.branches(f.all(*tests)):
            if not inside:
                yield from self._looped_taps(f, width, line, out)
                continue
            for taps in itertools.product(*map(range, kernel[:-1])):
                ins = [c + t * w.dilation for c, t, w in zip(corner, taps, outer, strict=True)]
                yield ravel([*taps, 0], kernel), [*ins, out * width.stride - width.before]

    @property
    def _thin(self) -> bool:
        """Whether an outer tap has so few steps that a loop over the taps would set the pace."""
        plain = self._merges_taps and not any(w.transposed for w in self.layer.windows)
        return plain and self.width.kernel < self.layer.taps * self.steps <= _MOST_THIN_STEPS

    def _looped_taps(
        self, f: Function, width: Window, line: Sequence[Expr], out: Expr
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        windows = self.layer.windows
        with (
            tap_loops(f, windows[:-1], line) as (taps, ins),
            tap_loop(f, width, out, True) as (tap, at),
        ):
            yield ravel([*taps, tap], [window.kernel for window in windows]), [*ins, at]

    def _sum(
        self,
        f: Function,
        tile: RegisterTile,
        x: Memory,
        rows: Sequence[Expr],
        source: View,
        weights: Memory,
        block: Expr,
    ) -> None:
        """Add one tap's products over a block of channels."""
        pitch = (
            source.spatial[-1]
            // self.dot.width
            * (1 if self.width.transposed else self.width.stride)
        )
        first, vectors, unroll = f.let(block * self.depth), len(tile.vectors), self.config["unroll"]
        count = (
            f.let(f.min(self.steps - first, self.depth)) if self.steps % self.depth else self.depth
        )
        steps = unrolled(f, count * (self.width.kernel if self._merges_taps else 1), unroll)
        overlapping = self._merges_taps and self.width.kernel > self.width.stride
        overlapping = overlapping and self.layer.in_channels <= _FEW_CHANNELS
        for index, step in enumerate(steps):
            i = f.let(first + step)
            if self.config["prefetch"] == "all" and not self._thin:
                # the next tile's pixels, at the pace of these
                pace = self.rows * self.fold
                for line in range(0, pace * unroll, 16) if index % unroll == 0 else ():
                    f.prefetch(x, self.rows * pitch + i * pace + line)
            if overlapping:  # or LLVM keeps an input for the next row, and spills the sums
                f.system("forget")
            tile.step(
                lambda r: self._operand(f, x + rows[r] * pitch, i),  # noqa: B023
                lambda v: f.load_raw(weights, (i * vectors + v) * self.lanes, self.lanes),  # noqa: B023
            )

    def _operand(self, f: Function, pixel: Memory, step: Expr) -> Expr:
        if self.fold == 1:
            return f.splat(
                f.read(pixel, step * (self.layer.x.channel if self.planar else 1)), self.lanes
            )
        channels = f.load(pixel, step * self.fold, self.fold)
        return f.shuffle([channels], [lane % self.fold for lane in range(self.lanes)])

    def _carry(
        self, f: Function, tile: RegisterTile, slot: Expr, block: Expr
    ) -> Iterator[RegisterTile]:
        """Add the earlier blocks' sums. Yields after the last block, and stores them before it."""
        if self.blocks == 1:
            yield tile
            return
        partial = f.memory(self.region("partial")) + slot * self.rows * self.vectors * self.lanes
        with f.when(block > 0):
            for index, total in enumerate(tile.sums.values()):
                total.value += f.load(partial, index * self.lanes, self.lanes)
        for last in f.branches(block >= self.blocks - 1):
            if last:
                yield tile
            else:
                for index, total in enumerate(tile.sums.values()):
                    f.store(partial, index * self.lanes, total.value)


class DirectTemplate(LayerTemplate):
    name = "x86.direct"
    variable = True
    algorithm = Direct
