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
from tunecli.templates.x86.emit.multiply import RegisterTile, panel_widths, unrolled
from tunecli.templates.x86.winograd.plan import WinogradPlan


@dataclass(frozen=True)
class _Bundle:
    """Points that are multiplied in one pass over a chunk of U."""

    places: Sequence[Expr]  # along the last axis
    weights: Callable[[Callable[[int], Expr]], Sequence[Expr]]  # from a loader of U's planes
    scales: Sequence[Expr] = ()  # of the sums


@dataclass(frozen=True)
class Chunk:
    """A part of one panel of U, which the block's row tiles all meet in turn."""

    point: Expr
    group: Expr
    column: Expr  # the panel's first, counted through the groups
    vectors: int
    number: Expr
    panel: Memory
    ahead: Variable  # in U: how far the next chunk has been fetched


class Product:
    def __init__(self, f: Function, plan: WinogradPlan, row_tiles: Expr) -> None:
        self.f, self.plan, self.row_tiles = f, plan, row_tiles
        self.u, self.work = f.memory(plan.region("points")), f.memory(plan.region("work"))
        self._uses = ceil_div(plan.span, 2)  # of a chunk, by each row tile
        self._pace = f.let(
            f.div(self._width(plan.vectors) + row_tiles * self._uses - 1, row_tiles * self._uses)
        )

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
            here, column = panel_start(weight, number), group * plan.columns + panel * plan.vectors
            after = f.select(number + 1 < stop, panel_start(weight, number + 1), following_start)
            for vectors in panel_widths(f, panel, plan.columns, plan.vectors):
                with f.loop(plan.chunks, name="chunk") as chunk:
                    following = here + self._step((chunk + 1) * plan.depth) * self._width(vectors)
                    ahead = f.variable(f.select(chunk + 1 < plan.chunks, following, after))
                    self._multiply(
                        Chunk(point, group, column, vectors, chunk, self.u + here, ahead)
                    )

    def _multiply(self, chunk: Chunk) -> None:
        f, plan = self.f, self.plan
        for bundle in self._bundles():
            with f.loop(self.row_tiles, name="row_tile") as row_tile:
                tiles = [self._new_tile(chunk) for _ in bundle.places]
                self._sum(tiles, bundle, self._rows(chunk, row_tile), chunk)
                for _ in self._carry(tiles, bundle.places, row_tile, chunk):
                    for tile, scale in zip(tiles, bundle.scales, strict=False):
                        for total in tile.sums.values():
                            total.value *= scale
                    for tile, place in zip(tiles, bundle.places, strict=True):
                        self._store(
                            tile, self._rows(chunk, row_tile) + place * plan.slot_size, chunk
                        )

    def _new_tile(self, chunk: Chunk) -> RegisterTile:
        zero = self.f.splat(0, self.plan.lanes, "float32")
        return RegisterTile(self.f, self.plan.rows, chunk.vectors, zero)

    def _rows(self, chunk: Chunk, row_tile: Expr) -> Memory:
        """In the workspace: the slot of a row tile's first sums."""
        plan = self.plan
        at = row_tile * plan.rows * plan.tile_size + chunk.point * plan.span * plan.slot_size
        return self.work + self.f.let(at)

    def _fetch(self, chunk: Chunk, steps: int) -> None:
        """While a chunk is used again and again, the next is fetched at an even pace."""
        if self.plan.fetches("weights"):
            due = ceil_div(steps * self._width(chunk.vectors), self.plan.usual_block * self._uses)
            for line in range(0, due, 16):
                self.f.prefetch(self.u, chunk.ahead.value + line)
            chunk.ahead.value += steps * self._pace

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
        self, tiles: Sequence[RegisterTile], bundle: _Bundle, work: Memory, chunk: Chunk
    ) -> None:
        f, plan, lanes = self.f, self.plan, self.plan.lanes
        channels, per_group = plan.layer.in_channels, plan.terms * plan.in_vectors
        low, width = f.let(chunk.number * plan.depth), self._width(chunk.vectors)
        # Vectors that lie side by side in both V and U are one stretch of steps.
        together = math.gcd(plan.run_vectors, plan.depth, channels // lanes)
        together = 1 if channels % lanes else together
        stretches = f.div(f.min(per_group - low, plan.depth), together)
        with f.loop(stretches, name="stretch") as stretch:
            vector = f.let(low + stretch * together)
            start = plan.vector_at(chunk.group * per_group + vector) + plan.shift * plan.slot_size
            lefts = [work + f.let(start + place * plan.slot_size) for place in bundle.places]
            right = chunk.panel + f.let(self._step(vector) * width)
            count = min(channels, together * lanes)
            if channels > lanes and channels % lanes:
                count = f.let(f.min(channels - f.mod(vector, plan.in_vectors) * lanes, lanes))
            for left in lefts if plan.fetches("weights") else ():
                for r, line in itertools.product(range(plan.rows), range(0, together * lanes, 16)):
                    f.prefetch(
                        left, r * plan.tile_size + plan.span * plan.slot_size + line, level=2
                    )
            steps = unrolled(f, count, plan.unroll, channels % plan.unroll == 0)
            for index, c in enumerate(steps):
                if index % plan.unroll == 0:
                    self._fetch(chunk, plan.unroll)
                self._add_step(tiles, bundle, [left + c for left in lefts], right + c * width)

    def _add_step(
        self, tiles: Sequence[RegisterTile], bundle: _Bundle, lefts: list[Memory], right: Memory
    ) -> None:
        lanes, vectors = self.plan.lanes, len(tiles[0].vectors)
        weights = [
            bundle.weights(lambda t: self.f.load(right, (t * vectors + j) * lanes, lanes))  # noqa: B023
            for j in range(vectors)
        ]
        for tile, left, own in zip(tiles, lefts, zip(*weights, strict=True), strict=True):
            tile.step(partial(self._broadcast, left), own.__getitem__)

    def _broadcast(self, first_row: Memory, row: int) -> Expr:
        return self.f.splat(self.f.read(first_row, row * self.plan.tile_size), self.plan.lanes)

    def _carry(
        self, tiles: Sequence[RegisterTile], places: Sequence[Expr], row_tile: Expr, chunk: Chunk
    ) -> Iterator[None]:
        """Add the earlier chunks' sums. Yields after the last chunk, and keeps them before it."""
        f, plan, lanes = self.f, self.plan, self.plan.lanes
        if plan.chunks == 1:
            yield
            return
        cells = []
        for tile, place in zip(tiles, places, strict=True):
            at = f.let((row_tile * plan.span + place) * len(tile.sums) * lanes)
            kept = f.memory(plan.region("partial")) + at
            cells += [(total, kept + n * lanes) for n, total in enumerate(tile.sums.values())]
        with f.when(chunk.number > 0):
            for total, cell in cells:
                total.value += f.load(cell, 0, lanes)
        for last in f.branches(chunk.number >= plan.chunks - 1):
            if last:
                yield
                continue
            for total, cell in cells:
                f.store(cell, 0, total.value)

    def _store(self, tile: RegisterTile, first_row: Memory, chunk: Chunk) -> None:
        f, plan = self.f, self.plan
        columns = [f.let(plan.vector_at(chunk.column + j)) for j in tile.vectors]
        for r, j, total in tile:
            f.store(first_row, r * plan.tile_size + columns[j], total)
