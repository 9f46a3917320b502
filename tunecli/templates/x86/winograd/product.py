"""The middle stage of Winograd: a matrix product for each point.

    for each panel of output channels, and each chunk of the sum:      the chunk of U stays in L1
      for each tile of `rows` tiles:
        M[tile, k, point] += Σc V[tile, c, point] U[point, c, k]

Where there are few tiles, reading U takes longer than multiplying by it. With `late`, U is then
stored with its last axis untransformed, at a half to a third of the size, and the rest of G is
applied in registers, for two points of opposite sign at a time.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tunecli.templates.tir import Expr, Memory, Variable, ceil_div, ravel
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.multiply import Loader, RegisterTile, panel_widths, unrolled
from tunecli.templates.x86.winograd.plan import WinogradPlan

Operands = Callable[[Expr], list[tuple[Loader, Loader]]]  # a step's loaders, for each tile
Steps = Callable[[Expr, Sequence[RegisterTile], Operands], None]  # emits so many steps


@dataclass(frozen=True)
class _Bundle:
    """Points that are multiplied in one pass over a chunk of U."""

    places: Sequence[Expr]  # along the last axis
    weights: Callable[[Callable[[int], Expr]], Sequence[Expr]]  # from a loader of U's planes
    scales: Sequence[Expr] = ()  # of the sums


class Product:
    def __init__(self, f: Function, plan: WinogradPlan, row_tiles: Expr) -> None:
        self.f, self.plan, self.row_tiles = f, plan, row_tiles
        self.u, self.work = f.memory(plan.region("points")), f.memory(plan.region("work"))

    def run(self, point: Expr, start: Expr, stop: Expr, restart: Expr) -> None:
        """A range of one point's panels. The next point's will begin at `restart`."""
        f, plan = self.f, self.plan

        def panel_start(weight: Expr, number: Expr) -> Expr:
            group, panel = f.unravel(number, [plan.layer.groups, plan.panels])
            return f.let(plan.panel_start(weight, group, panel * plan.vectors))

        weight, following_start = (
            self._weight_of(point),
            panel_start(self._weight_of(point + 1), restart),
        )
        with f.loop(start, stop, name="panel") as number:
            group, panel = f.unravel(number, [plan.layer.groups, plan.panels])
            here = panel_start(weight, number)
            after = f.select(number + 1 < stop, panel_start(weight, number + 1), following_start)
            for vectors in panel_widths(f, panel, plan.columns, plan.vectors):
                with f.loop(plan.chunks, name="chunk") as chunk:
                    following = here + self._step((chunk + 1) * plan.depth) * self._width(vectors)
                    # While this chunk is used again and again, the next is fetched at an even pace.
                    ahead = f.variable(f.select(chunk + 1 < plan.chunks, following, after))
                    for bundle in self._bundles():
                        with f.loop(self.row_tiles, name="row_tile") as row_tile:
                            at = row_tile * plan.rows * plan.tile_size
                            work = self.work + f.let(at + point * plan.span * plan.slot_size)
                            zero = f.splat(0, plan.lanes, "float32")
                            tiles = [
                                RegisterTile(f, plan.rows, vectors, zero) for _ in bundle.places
                            ]
                            for steps in self._ways(row_tile):
                                self._sum(
                                    steps, tiles, bundle, work, self.u + here, group, chunk, ahead
                                )
                            column = group * plan.columns + panel * plan.vectors
                            self._store(bundle, tiles, work, row_tile, column, chunk)

    def _weight_of(self, point: Expr) -> Expr:
        f, grid = self.f, self.plan.weight_grid
        axes = self.plan.axes[: len(grid)]
        if grid == [axis.points for axis in axes]:
            return point
        places = zip(axes, f.unravel(point, [axis.points for axis in axes]), strict=True)
        return f.let(ravel([axis.weight_of(place, f.select) for axis, place in places], grid))

    def _width(self, vectors: int) -> int:
        """The elements of U in one step."""
        return vectors * self.plan.planes * self.plan.lanes

    def _step(self, vector: Expr) -> Expr:
        """The first step of a vector of V. Each term's last vector may be partly filled."""
        f, plan = self.f, self.plan
        if plan.layer.in_channels % plan.lanes == 0:
            return vector * plan.lanes
        term, within = f.div(vector, plan.in_vectors), f.mod(vector, plan.in_vectors)
        return term * plan.layer.in_channels + within * plan.lanes

    def _bundles(self) -> Iterator[_Bundle]:
        f, plan = self.f, self.plan
        if plan.span == 1:
            yield _Bundle([0], lambda plane: [plane(0)])
            return
        # Row i of G is [1, p, p², …] times a scale. Rows i and last − 1 − i have opposite p.
        g, last, pairs = plan.axes[-1].g, plan.span - 1, (plan.span - 1) // 2

        def table(index: Expr, values: np.ndarray) -> Expr:
            chosen = f.const(float(values[-1]), "float32")
            for at in reversed(range(len(values) - 1)):
                chosen = f.select(index < at + 1, f.const(float(values[at]), "float32"), chosen)
            return f.let(f.splat(chosen, plan.lanes))

        with f.loop(pairs, name="pair") as pair:
            powers = [table(pair, g[:pairs, t] / g[:pairs, 1]) for t in range(plan.planes)]

            def weights(plane: Callable[[int], Expr]) -> list[Expr]:
                parts = [plane(0) * powers[0], plane(1)]
                for t in range(2, plan.planes):
                    parts[t % 2] = f.fma(plane(t), powers[t], parts[t % 2])
                even, odd = map(f.let, parts)
                return [odd + even, odd - even]

            scales = [table(pair, g[:pairs, 1]), table(pair, g[last - 1 :: -1, 1][:pairs])]
            yield _Bundle([pair, last - 1 - pair], weights, scales)
        ends = {last: plan.planes - 1} | ({pairs: 0} if last % 2 else {})  # infinity, and zero
        scales = [f.splat(float(g[place, t]), plan.lanes, "float32") for place, t in ends.items()]
        yield _Bundle(list(ends), lambda plane: list(map(plane, ends.values())), scales)

    def _sum(
        self,
        steps: Steps,
        tiles: Sequence[RegisterTile],
        bundle: _Bundle,
        work: Memory,
        panel: Memory,
        group: Expr,
        chunk: Expr,
        ahead: Variable,
    ) -> None:
        f, plan, lanes, vectors = self.f, self.plan, self.plan.lanes, len(tiles[0].vectors)
        channels, fetches = plan.layer.in_channels, plan.fetches("weights")
        per_group, width = plan.terms * plan.in_vectors, self._width(vectors)
        passes = ceil_div(plan.span, 2)
        pace = f.let(f.div(width + self.row_tiles * passes - 1, self.row_tiles * passes))
        low = f.let(chunk * plan.depth)
        # Vectors that lie side by side in both V and U are one stretch of steps.
        together = math.gcd(plan.run_vectors, plan.depth, channels // lanes)
        together = 1 if channels % lanes else together
        stretches = f.div(f.min(per_group - low, plan.depth), together)
        with f.loop(stretches, name="stretch") as stretch:
            vector = f.let(low + stretch * together)
            start = plan.vector_at(group * per_group + vector) + plan.shift * plan.slot_size
            lefts = [work + f.let(start + place * plan.slot_size) for place in bundle.places]
            right = panel + f.let(self._step(vector) * width)
            count = min(channels, together * lanes)
            if channels > lanes and channels % lanes:
                count = f.let(f.min(channels - f.mod(vector, plan.in_vectors) * lanes, lanes))
            for left in lefts if fetches else ():
                for r, line in itertools.product(range(plan.rows), range(0, together * lanes, 16)):
                    f.prefetch(
                        left, r * plan.tile_size + plan.span * plan.slot_size + line, level=2
                    )

            def operands(c: Expr) -> list[tuple[Loader, Loader]]:
                if fetches:
                    for line in range(ceil_div(width, 16 * plan.usual_block * passes)):
                        f.prefetch(self.u, ahead.value + line * 16)
                    ahead.value += pace
                step = right + c * width
                weights = [
                    bundle.weights(lambda t: f.load(step, (t * vectors + j) * lanes, lanes))  # noqa: B023
                    for j in range(vectors)
                ]
                return [
                    (partial(self._broadcast, left + c), own.__getitem__)
                    for left, own in zip(lefts, zip(*weights, strict=True), strict=True)
                ]

            steps(count, tiles, operands)

    def _ways(self, row_tile: Expr) -> Iterator[Steps]:
        """The ways to take the steps, each in the branch that a row tile takes to it."""
        yield self._steps

    def _steps(self, count: Expr, tiles: Sequence[RegisterTile], operands: Operands) -> None:
        """The steps within one vector of V."""
        unroll = self.plan.unroll
        for c in unrolled(self.f, count, unroll, self.plan.layer.in_channels % unroll == 0):
            for tile, loaders in zip(tiles, operands(c), strict=True):
                tile.step(*loaders)

    def _broadcast(self, first_row: Memory, row: int) -> Expr:
        return self.f.splat(self.f.read(first_row, row * self.plan.tile_size), self.plan.lanes)

    def _complete(self, tile: RegisterTile, row_tile: Expr, column: Expr, chunk: Expr) -> None:
        """What the sums still need before they are stored."""

    def _store(
        self,
        bundle: _Bundle,
        tiles: list[RegisterTile],
        work: Memory,
        row_tile: Expr,
        column: Expr,
        chunk: Expr,
    ) -> None:
        f, plan, lanes = self.f, self.plan, self.plan.lanes
        cells, columns = [], [f.let(plan.vector_at(column + j)) for j in tiles[0].vectors]
        for index, (tile, place) in enumerate(zip(tiles, bundle.places, strict=True)):
            start = work + f.let(place * plan.slot_size)
            for (r, j), total in tile.sums.items():
                cells.append((total, start + (r * plan.tile_size + columns[j])))
                if bundle.scales:
                    total.value *= bundle.scales[index]
        with f.when(chunk > 0):
            for total, cell in cells:
                total.value += f.load(cell, 0, lanes)
        self._complete(tiles[0], row_tile, column, chunk)
        for total, cell in cells:
            f.store(cell, 0, total.value)
