"""The verdicts on a line of a tile's outputs, along the last axis.

for each line of the tile's inputs, shared out among a few lanes:
    add its energies to one line, by the other axes' factors
apply the last axis's two matrices to that line
"""

import math
from collections.abc import Iterator, Sequence
from operator import add

import numpy as np

from tunecli.ops.conv.layer import Layer
from tunecli.templates import guard
from tunecli.templates.bilinear import Axis
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel

_MOST_AT_ONCE = 10  # inputs or outputs along the last axis that a thread holds
_MOST_TURNS = 6  # of a lane, through the lines of inputs


def _even_part(count: int) -> int:
    return ceil_div(count, ceil_div(count, _MOST_AT_ONCE))


class Judge:
    """There is an axis for each of the layer's, also for those that are not transformed."""

    def __init__(self, layer: Layer, axes: Sequence[Axis]) -> None:
        self.layer, self.limit = layer, guard.most_leak(axes)
        *self.outer, self.last = map(guard.reach, layer.windows, axes)
        self.ins, self.outs = _even_part(len(self.last.inputs)), _even_part(len(self.last.outputs))
        self._lines = [len(reach.inputs) for reach in self.outer]
        least = math.prod(self._lines) / _MOST_TURNS
        self.lanes = next((n for n in (1, 2, 4, 8, 16) if n >= least), 32)
        self._extents = [layer.groups, layer.batch]
        for reach in self.outer:
            self._extents += reach.axis.tiles, len(reach.outputs)
        self._extents += self.last.axis.tiles, ceil_div(len(self.last.outputs), self.outs)
        self.items = math.prod(self._extents)

    def distrusted(
        self, k: Launch, energies: Memory, item: Expr, lane: Expr, exists: Expr
    ) -> Iterator[tuple[Expr, Expr, Expr, list[Expr]]]:
        """Emits a loop over the outputs that are not trusted: verdict, group, image and place."""
        layer = self.layer
        group, n, *index = k.unravel(item, self._extents)
        tiles, outputs = index[0::2], index[1::2]
        image = k.let((group * layer.batch + n) * math.prod(layer.in_size), "image")
        sums = self._sum_tile(k, energies + 2 * image, tiles, outputs, lane)
        verdicts = k.variable(0, "verdicts")  # two bits for each
        with k.unrolled(self.outs) as j:
            own, leak = (k.across_lanes(k.read(sums, 2 * j + i), self.lanes, add) for i in (0, 1))
            verdicts.value |= guard.verdict(k, own, leak, self.limit) << 2 * j
        with k.when(k.all(exists, lane == 0, verdicts.value != 0)), k.rolled(self.outs) as j:
            verdict, last = k.let(verdicts.value >> 2 * j & 3), outputs[-1] * self.outs + j
            with k.when(k.all(verdict != guard.TRUSTED, last < len(self.last.outputs))):
                triples = zip([*self.outer, self.last], tiles, [*outputs[:-1], last], strict=True)
                place = [
                    k.let(reach.output_shift(tile) + k.table(np.array(reach.outputs))(output))
                    for reach, tile, output in triples
                ]
                with k.when(k.all(*map(k.within, place, layer.out_size))):
                    yield verdict, group, n, place

    def _sum_tile(
        self, k: Launch, image: Memory, tiles: list[Expr], outputs: list[Expr], lane: Expr
    ) -> Memory:
        """This lane's share of each output's own energy and its leak, side by side."""
        last, sums = self.last, k.zeros(2 * self.outs)
        spare = [(0, -len(last.outputs) % self.outs), (0, -len(last.inputs) % self.ins)]
        matrices = [np.pad(matrix, spare) for matrix in (last.window, last.leak)]
        places = k.table(np.pad(last.inputs, spare[1], "edge"))
        shift, pitch = k.let(last.input_shift(tiles[-1]), "shift"), matrices[0].shape[1]
        with k.rolled(pitch // self.ins) as part:
            line = k.zeros(2 * self.ins, "line")
            for start, inside, factors in self._own_lines(k, tiles, outputs, lane):
                with k.unrolled(self.ins) as i:
                    at = k.let(shift + places(part * self.ins + i))
                    exists = k.all(inside, k.within(at, self.layer.in_size[-1]))
                    both = k.load(image + 2 * (start + at), 2, exists)
                    for side, factor in enumerate(factors):
                        k.add_product(line, 2 * i + side, factor, k.read(both, side))
            with k.unrolled(self.outs) as j, k.unrolled(self.ins) as i:
                cell = (outputs[-1] * self.outs + j) * pitch + part * self.ins + i
                for side, matrix in enumerate(matrices):
                    k.add_product(
                        sums, 2 * j + side, k.table(matrix)(cell), k.read(line, 2 * i + side)
                    )
        return sums

    def _own_lines(
        self, k: Launch, tiles: list[Expr], outputs: list[Expr], lane: Expr
    ) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """Emits a loop over the lane's lines: the first pixel, whether it exists, two factors."""
        count, size = math.prod(self._lines), self.layer.in_size
        with k.rolled(ceil_div(count, self.lanes)) as turn:
            number = k.let(turn * self.lanes + lane, "number")
            index = k.unravel(k.min(number, count - 1), self._lines)
            place, factors = [], [k.number(1), k.number(1)]
            for reach, tile, output, i in zip(self.outer, tiles, outputs, index, strict=False):
                place.append(k.let(reach.input_shift(tile) + k.table(np.array(reach.inputs))(i)))
                for side, matrix in enumerate((reach.window, reach.leak)):
                    factors[side] *= k.table(matrix)(output * len(reach.inputs) + i)
            inside = k.let(k.all(number < count, *map(k.within, place, size)), "inside")
            yield k.let(ravel([*place, 0], size), "start"), inside, list(map(k.let, factors))
