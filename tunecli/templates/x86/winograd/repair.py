"""The plain sum for the outputs that the guard doubts, and the bias for its empty windows.

for each stretch of outputs:                 of one phase, if the layer is transposed
  list the doubted ones
  for each panel of output channels, and each `rows` outputs of the list:
    for each tap:                            each row has a pixel of its own, or zeros
      for each channel:
        sums[row, vector] += x[row's pixel, channel] * w[tap, channel, vector]
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunecli.core.machine import Cpu
from tunecli.core.sizes import usual
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, View
from tunecli.templates import guard
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel
from tunecli.templates.x86.emit.costs import FMAS_PER_CYCLE
from tunecli.templates.x86.emit.epilogue import Epilogue
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import RegisterTile, unrolled
from tunecli.templates.x86.emit.taps import tap_loop
from tunecli.templates.x86.emit.vector import lanes_of

_ROWS = 6
_STRETCH = 32 * _ROWS
_ENOUGH_ITEMS = 256  # to keep many cores busy, though the doubted outputs lie close together
_LONG_SUM = 64  # channels, from which each tap is summed apart and so rounds less
_LONG_KERNEL, _RUN = 12, 128  # taps; and the steps of such a kernel that are summed apart
_OUTSIDE = -(1 << 40)  # a place that no tap brings back into the image


class Repair:
    def __init__(self, layer: Layer, cpu: Cpu) -> None:
        self.layer, self.lanes = layer, lanes_of(cpu, "float32")
        self.columns = ceil_div(layer.out_channels, self.lanes)
        self.panels = ceil_div(self.columns, cpu.registers // 8)
        self.vectors = ceil_div(self.columns, self.panels)
        # Output `phase + phases * turn` along an axis starts at the input `turn * step`.
        self.phases = [w.stride if w.transposed else 1 for w in layer.windows]
        self.steps = [1 if w.transposed else w.stride for w in layer.windows]
        # Its inputs are read again for each panel, so they should stay in the cache.
        self.stretch = _STRETCH // 4 if math.prod(self.steps) > 4 else _STRETCH
        self._zeros = layer.in_channels * layer.windows[-1].kernel  # for a line outside the image
        self.turns = [layer.batch, *map(ceil_div, layer.out_size, self.phases)]

    def reserve(self, frame: Frame) -> None:
        layer, width, region = self.layer, self.vectors * self.lanes, self.layer.region
        size = layer.groups * self.panels * layer.taps * layer.in_channels * width
        frame.reserve(region("plain"), "float32", size, "packed")
        frame.reserve(region("zeros"), layer.x.dtype, self._zeros, "packed")
        frame.reserve(region("list"), "int64", self.stretch * (2 + len(layer.windows)), "private")
        frame.reserve(region("totals"), "float32", _ROWS * width, "private")

    def weights(self, f: Function, group: Expr, column: Expr, tap: Expr, c: Expr) -> Memory:
        layer = self.layer
        panel, vector = f.div(column, self.vectors), f.mod(column, self.vectors)
        extents = [layer.groups, self.panels, layer.taps, layer.in_channels, self.vectors]
        at = ravel([group, panel, tap, c, vector], extents) * self.lanes
        return f.memory(layer.region("plain")) + f.let(at)

    @property
    def weight_view(self) -> View:
        """The strides from one vector of `weights` to its other lanes and taps."""
        kernel, tap = [window.kernel for window in self.layer.windows], self.vectors * self.lanes
        tap *= self.layer.in_channels
        spatial = tuple(tap * math.prod(kernel[d + 1 :]) for d in range(len(kernel)))
        return View(self.layer.region("plain"), "float32", 1, 0, spatial=spatial)

    def pack_vector(self, f: Function, group: Expr, column: Expr, c: Expr) -> None:
        layer, w, lanes = self.layer, self.layer.w, self.lanes
        kernel = [window.kernel for window in layer.windows]
        with f.loops(kernel) as taps:
            used = f.lanes(lanes, column * lanes, layer.out_channels, column < self.columns)
            value = f.load(f.memory(w.name), w.at(column * lanes, group, c, taps), used, w.outer)
            f.store(self.weights(f, group, column, ravel(taps, kernel), c), 0, value)
        with f.when(group + column < 1), f.loop(kernel[-1]) as tap:
            f.store(f.memory(layer.region("zeros")), c * kernel[-1] + tap, f.const(0, "float32"))

    def run(self, f: Function, everything: Expr) -> None:
        """With `everything`, the fast kernel has not run, and the trusted outputs are due too."""
        layer = self.layer
        stretches = ceil_div(math.prod(self.turns), self.stretch)
        extents = [layer.groups, stretches, *self.phases]
        slices = min(self.panels, ceil_div(_ENOUGH_ITEMS, usual(math.prod(extents))))
        pieces = f.pieces_for(layer.flops / (2 * FMAS_PER_CYCLE * self.lanes))
        with f.parallel(pieces), f.each([slices, *extents]) as (part, group, stretch, *phase):
            panels = [f.let(f.div((part + n) * self.panels, slices)) for n in (0, 1)]
            count = self._list(f, group, stretch, phase, panels, everything)
            with f.loop(*panels) as panel, f.loop(f.div(count + _ROWS - 1, _ROWS)) as band:
                # The last output is repeated to fill the tile.
                entries = [self._entry(f, f.min(band * _ROWS + r, count - 1)) for r in range(_ROWS)]
                self._sum(f, group, panel, phase, entries)
                with f.loop(f.min(count - band * _ROWS, _ROWS)) as row:
                    totals = f.memory(layer.region("totals")) + row * self.vectors * self.lanes
                    target = f.read(self._entry(f, band * _ROWS + row), 0)
                    self._finish(f, group, (panel, panel + 1), f.let(target), totals)

    def _entry(self, f: Function, number: Expr) -> Memory:
        """The offsets of an output and of its first input, then that input's place on each axis."""
        return f.memory(self.layer.region("list")) + f.let(number * (2 + len(self.steps)))

    def _list(
        self,
        f: Function,
        group: Expr,
        stretch: Expr,
        phase: Sequence[Expr],
        panels: Sequence[Expr],
        everything: Expr,
    ) -> Expr:
        """List a stretch's doubted outputs, and give their count. Finish its empty ones."""
        layer, count, length = self.layer, f.variable(0, "count"), self.turns[-1]
        grid = [layer.batch, layer.groups, *layer.out_size]
        first = f.let(stretch * self.stretch)
        last = f.let(f.min(first + self.stretch, math.prod(self.turns)))
        with f.loop(f.div(first, length), f.div(last + length - 1, length)) as line:
            n, *outer = f.unravel(line, self.turns[:-1])
            with f.loop(f.max(first - line * length, 0), f.min(last - line * length, length)) as w:
                turns = [*outer, w]
                outs = [p + t * n_p for p, t, n_p in zip(phase, turns, self.phases, strict=True)]
                exists = [out < size for out, size in zip(outs, layer.out_size, strict=True)]
                with f.when(f.all(*exists)):
                    at = ravel([n, group, *outs], grid)
                    verdict = f.let(f.cast(f.read(f.memory(layer.region("verdicts")), at), "int64"))
                    with f.when(f.tirx.Or(verdict > guard.TRUSTED, everything)):
                        target = f.let(layer.y.at(n, group, 0, outs))
                        for empty in f.branches(verdict == guard.EMPTY):
                            if empty:
                                self._finish(f, group, panels, target, None)
                                continue
                            ins = [t * step for t, step in zip(turns, self.steps, strict=True)]
                            entry = self._entry(f, count.value)
                            for i, value in enumerate([target, layer.x.at(n, group, 0, ins), *ins]):
                                f.write(entry, i, value)
                            count.value += 1
        return count.value

    def _sum(
        self, f: Function, group: Expr, panel: Expr, phase: Sequence[Expr], entries: list[Memory]
    ) -> None:
        layer, lanes, x = self.layer, self.lanes, f.memory(self.layer.x.name)
        totals, zero = f.memory(layer.region("totals")), f.splat(0, lanes, "float32")
        # The zeros are addressed as if they were a pixel of the input.
        distance = f.address(f.memory(layer.region("zeros"))) - f.address(x)
        zeros = f.let(f.div(distance, ITEM_BYTES[x.dtype]))
        tile = RegisterTile(f, _ROWS, self.vectors, zero)

        def flush() -> None:
            for index, total in enumerate(tile.sums.values()):
                f.store(totals, index * lanes, f.load(totals, index * lanes, lanes) + total.value)
                total.value = zero

        with f.loop(_ROWS * self.vectors) as index:
            f.store(totals, index * lanes, zero)
        for runs_on in f.branches(self._runs_on(f, entries)):
            steps = layer.in_channels * (layer.windows[-1].kernel if runs_on else 1)
            with self._taps(f, phase, entries, zeros, runs_on) as (tap, pixels):
                weights = self.weights(f, group, panel * self.vectors, tap, 0)
                with f.loop(ceil_div(steps, _RUN) if runs_on else 1) as part:
                    first = f.let(part * _RUN)
                    count = f.let(f.min(steps - first, _RUN)) if runs_on else steps
                    for step in unrolled(f, count, 2):
                        c = first + step
                        tile.step(
                            lambda r: f.splat(f.load(x, pixels[r] + c, 1), lanes),  # noqa: B023
                            lambda v: f.load(weights, (c * self.vectors + v) * lanes, lanes),  # noqa: B023
                        )
                    if steps >= _LONG_SUM:
                        flush()
            if steps < _LONG_SUM:
                flush()

    def _runs_on(self, f: Function, entries: list[Memory]) -> Expr:
        """Whether each entry's taps along the width and their channels are one run of the input.

        That is asked only of a long kernel on few channels, whose taps would set the pace.
        """
        layer, width = self.layer, self.layer.windows[-1]
        adjoining = layer.x.spatial[-1] == layer.in_channels and width.dilation == 1
        if (
            width.transposed
            or not adjoining
            or width.kernel <= max(_LONG_KERNEL, layer.in_channels)
        ):
            return False
        starts = [f.let(f.read(entry, 1 + len(self.steps)) - width.before) for entry in entries]
        return f.all(*(f.all(start >= 0, start + width.kernel <= width.size) for start in starts))

    @contextlib.contextmanager
    def _taps(
        self, f: Function, phase: Sequence[Expr], entries: list[Memory], zeros: Expr, runs_on: bool
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """Loops over the phase's taps. Gives each one's number, and its pixel for each entry.

        With `runs_on`, the width has only its first tap.
        """
        layer, taps, shifts = self.layer, [], []
        *outer, width = layer.windows
        with contextlib.ExitStack() as nest:
            for window, own_phase in zip(outer, phase, strict=False):
                tap, shift = nest.enter_context(tap_loop(f, window, own_phase, padded=True))
                taps.append(tap)
                shifts.append(shift)
            columns = []
            for entry in entries:
                places = [f.read(entry, 2 + d) + shift for d, shift in enumerate(shifts)]
                inside = f.all(*map(f.within, places, layer.in_size))
                columns.append(f.let(f.select(inside, f.read(entry, 2 + len(outer)), _OUTSIDE)))
            along = replace(width, kernel=1) if runs_on else width
            tap, shift = nest.enter_context(tap_loop(f, along, phase[-1], padded=True))
            move = f.let(layer.x.at(0, 0, 0, [*shifts, shift]))
            pixels = [
                f.let(
                    f.select(f.within(column + shift, width.size), f.read(entry, 1) + move, zeros)
                )
                for entry, column in zip(entries, columns, strict=True)
            ]
            yield ravel([*taps, tap], [window.kernel for window in layer.windows]), pixels

    def _finish(
        self, f: Function, group: Expr, panels: Sequence[Expr], target: Expr, sums: Memory | None
    ) -> None:
        """Store one output's channels in a range of panels. Without `sums`, they are zero."""
        epilogue, lanes = Epilogue(f, self.layer), self.lanes
        first, last = (f.let(f.min(panel * self.vectors, self.columns)) for panel in panels)
        with f.loop(first, last) as column:
            k = f.let(column * lanes)
            total = epilogue.bias(group, k, lanes)
            if sums:
                total = total + f.load(sums, (column - first) * lanes, lanes)
            epilogue.store(total, target + k, f.lanes(lanes, k, self.layer.out_channels))
