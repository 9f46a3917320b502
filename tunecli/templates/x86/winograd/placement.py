"""Where one Winograd tile's inputs, taps or outputs lie in their tensor."""

from collections.abc import Callable, Sequence

from tunecli.core.sizes import maybe
from tunecli.templates.bilinear import Axis, Grid
from tunecli.templates.tir import Emitter, Expr

Index = list[Expr]


class TilePlacement:
    """`extents` has one entry per spatial axis. A nested width has two of `axes`, the last two."""

    def __init__(
        self,
        f: Emitter,
        axes: Sequence[Axis],
        role: str,
        extents: Sequence[int],
        tile: Sequence[Expr],
        term: Expr = 0,
        fan: Expr = 0,
    ) -> None:
        self.f, self.extents, last = f, extents, len(extents) - 1
        self._members = [[d] for d in range(last)] + [list(range(last, len(axes)))]
        self._grids: list[Grid] = [getattr(axis, role) for axis in axes]
        terms = f.unravel(term, [axis.terms for axis in axes])
        fans = f.unravel(fan, [axis.fans for axis in axes])
        places = zip(axes, self._grids, tile, terms, fans, strict=True)
        self._origin = [f.let(axis.origin(grid, *place)) for axis, grid, *place in places]
        self._bounds = [axis.origin_bounds(role) for axis in axes]
        matrix, side = {"inputs": ("b", 1), "taps": ("g", 1), "outputs": ("a", 0)}[role]
        self._counts = [getattr(axis, matrix).shape[side] for axis in axes]

    def line_exists(self, line: dict[int, Expr]) -> Expr:
        """Whether a line, given by its place along the other axes, meets the tensor."""
        return self._inside(line, lambda members: line.keys() >= set(members))

    def element_exists(self, index: Index, along: int) -> Expr:
        """Whether an element of a line that exists does."""
        return self._inside(dict(enumerate(index)), lambda members: along in members)

    def _inside(self, index: dict[int, Expr], tested: Callable[[list[int]], bool]) -> Expr:
        """What holds for every tile is not tested."""
        tests = []
        for members, extent in zip(self._members, self.extents, strict=True):
            if not tested(members):
                continue
            at = lowest = highest = 0
            for d in members:
                j, pitch = index[d], self._grids[d].pitch
                ends = [j * pitch] if isinstance(j, int) else [0, (self._counts[d] - 1) * pitch]
                at += self._origin[d] + j * pitch
                lowest += self._bounds[d][0] + min(ends)
                highest += self._bounds[d][1] + max(ends)
            if maybe(lowest < 0):
                tests.append(at >= 0)
            if maybe(highest >= extent):
                tests.append(at < extent)
        return self.f.all(*tests)

    def offsets(self, spatial: Sequence[int]) -> Callable[[Index], Expr]:
        """From an index in the tile to an offset in a tensor with these strides."""
        strides = [s for s, members in zip(spatial, self._members, strict=True) for _ in members]
        start = self.f.let(sum(o * s for o, s in zip(self._origin, strides, strict=True)))
        steps = [grid.pitch * s for grid, s in zip(self._grids, strides, strict=True)]
        return lambda index: start + sum(j * step for j, step in zip(index, steps, strict=True))
