"""Winograd's algorithms, one spatial axis at a time, for any stride, dilation and direction.

Along an axis, a tile of outputs is  A [(G w) * (B x)]:  B turns a window of inputs into *points*,
G does the same to the taps, and A turns their products into outputs. Axes combine by applying
each one's matrices in turn, and the products, summed over input channels, are a matrix
multiplication for each point.

For example, a tile of 2 outputs and 3 taps has 4 points, and so 4 products where the plain sum
has 6. With the matrices of `toom_cook(2, 3)`:

    inputs    x = [1, 2, 3, 4]        B x = [x2 - x1, x2 - x0, x1 + x2, x3 - x1] = [1, 2, 5, 2]
    taps      w = [1, 0, 2]           G w = [1.5, -1, 1.5, 2]
    products  m = [1.5, -2, 7.5, 4]   A m = [m0 + m1 + m2, m2 + m3 - m0] = [7, 10]

The plain sum gives 1·1 + 2·0 + 3·2 = 7 and 2·1 + 3·0 + 4·2 = 10. The next tile starts at x2.

A dilated axis is several dense ones, one per *residue*. A stride splits the taps into phases, and
a long phase may be cut into pieces. These are handled in one of two ways:

- apart (`piece` 0): each phase has points of its own, and the matrices are made of blocks;
- folded: every piece has `piece` taps, padded with zeros, and all share one set of points. Pieces
  that add into the same outputs are *terms* of the matrix product's sum. The phases of a
  transposed axis read the same inputs and give different outputs: they are *fans*, side by side
  in the product's columns.

Give the example a stride of 2. Its outputs then read x0 x1 x2 and x2 x3 x4, so the taps w0 and w2
meet only even inputs, and w1 only odd ones: two phases. Apart, the first has 3 points and the
second 2, which makes 5. Folded with `piece` 2, the second is padded to [w1, 0]. Then there are 3
points, and each is a sum of 2 terms.

A tile of 1 with pieces of 1 leaves the axis untransformed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from tunecli.core.sizes import larger, maybe, smaller
from tunecli.ops.conv.layer import Window

MAX_POINTS = 12  # of one Toom-Cook algorithm; beyond it float32 rounds too badly even in 1-D


def _finite_points(count: int) -> list[float]:
    """The interpolation points of an algorithm with `count` of them, the last being infinity.

    Evenly spaced angles, drawn a little toward ±1, round least. Pairs of opposite sign let the
    transforms share sums, and sixteenths keep the coefficients short.
    """
    angles = [math.pi * (j / count - 0.5) for j in range(1, count)]
    return [math.copysign(round(abs(math.tan(a)) ** 0.8 * 16) / 16, a) + 0.0 for a in angles]


@cache
def toom_cook(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B of the correlation F(outputs, taps)."""
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    if outputs == 1:
        return np.ones((1, taps)), np.eye(taps), np.eye(taps)
    points = _finite_points(outputs + taps - 1)
    others = [points[:j] + points[j + 1 :] for j in range(len(points))]

    def powers(n: int) -> np.ndarray:
        return np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]])

    scale = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    b = [[*polyfromroots(rest), 0.0] for rest in others] + [list(polyfromroots(points))]
    return powers(outputs).T, powers(taps) / np.array([*scale, 1.0])[:, None], np.array(b)


@dataclass(frozen=True)
class Grid:
    """An index that is linear in the parts of a tile's, a term's and a fan's numbers."""

    first: int
    pitch: int  # between the elements that a matrix takes or gives
    tile: int = 0
    residue: int = 0
    phase: int = 0
    piece: int = 0
    fan: int = 0


@dataclass(frozen=True, eq=False)
class Axis:
    a: np.ndarray  # outputs × points
    g: np.ndarray  # points × taps
    b: np.ndarray  # points × inputs
    tiles_per_residue: int
    residues: int
    phases: int  # folded into terms
    pieces: int
    fans: int
    inputs: Grid
    taps: Grid
    outputs: Grid

    @cached_property
    def points(self) -> int:
        return len(self.g)

    @cached_property
    def tiles(self) -> int:
        return self.tiles_per_residue * self.residues

    @cached_property
    def terms(self) -> int:
        return self.phases * self.pieces

    def origin(self, grid: Grid, tile: Any = 0, term: Any = 0, fan: Any = 0) -> Any:
        """The index of element 0 of `grid`. Element j is `j * grid.pitch` further on.

        Indices outside the tensor stand for zeros, or for outputs to drop.
        """
        at = grid.first + fan * grid.fan
        at += tile // self.residues * grid.tile + tile % self.residues * grid.residue
        return at + term // self.phases * grid.piece + term % self.phases * grid.phase

    def origin_bounds(self, role: str) -> tuple[int, int]:
        """The least and the greatest origin of the grid "inputs", "taps" or "outputs"."""
        grid = getattr(self, role)
        steps = grid.tile, grid.residue, grid.phase, grid.piece, grid.fan
        counts = self.tiles_per_residue, self.residues, self.phases, self.pieces, self.fans
        reach = [step * (count - 1) for step, count in zip(steps, counts, strict=True)]
        lowest = grid.first + sum(smaller(r, 0) for r in reach)
        return lowest, grid.first + sum(larger(r, 0) for r in reach)

    @cached_property
    def _repeats(self) -> tuple[int, int]:
        """A phase of one tap has that weight at all its points, and such phases come last.

        Gives the first such point, and how many are in each phase.
        """
        same = np.flatnonzero((self.g[1:] == self.g[:-1]).all(1))
        if not len(same):
            return self.points, 1
        return int(same[0]), int((self.g[same[0] :] == self.g[same[0]]).all(1).sum())

    @cached_property
    def distinct(self) -> "Axis":
        """For packing each different weight once. `weight_of` finds a point's."""
        first, count = self._repeats
        return replace(self, g=np.vstack([self.g[:first], self.g[first::count]]))

    def weight_of(self, point: Any, select: Callable[[Any, Any, Any], Any]) -> Any:
        first, count = self._repeats
        return (
            point if count == 1 else select(point < first, point, first + (point - first) // count)
        )

    @cached_property
    def without_g(self) -> "Axis":
        """For packing weights that a kernel will transform along this axis itself."""
        return replace(self, g=np.eye(self.g.shape[1]))

    @cached_property
    def amplification(self) -> float:
        """How much larger the products' rounding errors come out than the direct algorithm's."""
        energy = (self.a**2) @ ((self.g**2).sum(1) * (self.b**2).sum(1))
        exact = np.einsum("op,pt,pi->oti", self.a, self.g, self.b)
        return math.sqrt(energy.sum() / (exact**2).sum())


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _residues(spread: int, window: Window) -> int:
    """A short axis has outputs in only some of them."""
    return spread if maybe(window.out >= spread) else window.out


def supports(window: Window) -> bool:
    return not window.transposed or 1 in (window.stride, window.dilation)


def phase_taps(window: Window) -> int:
    """The taps of the longest phase."""
    return _ceil(window.kernel, window.stride // math.gcd(window.stride, window.dilation))


@cache
def plan_axis(window: Window, tile: int, piece: int) -> Axis:
    """The algorithm for `tile` outputs of each phase. The top of the file explains `piece`."""
    if window.transposed and window.stride > 1:
        return _transposed(window, tile, piece)
    k, d = window.kernel, window.dilation
    # With stride 1, a transposed axis is a plain one with its taps reversed.
    first_tap, way = (k - 1, -1) if window.transposed else (0, 1)
    before = window.reach - 1 - window.before if window.transposed else window.before
    common = math.gcd(window.stride, d)
    s, spread = window.stride // common, d // common  # spread: between outputs of one residue
    phases, pieces = min(s, k), _ceil(_ceil(k, s), piece or k)
    if piece:
        matrices, pitch = toom_cook(tile, piece), s
    else:
        parts = [
            (range(phase, k, s), range(phase, phase + s * (tile + _ceil(k - phase, s) - 1), s))
            for phase in range(phases)
        ]
        matrices, pitch, phases = _blocks([(*p, range(tile)) for p in parts], tile, k), 1, 1
    return Axis(
        *matrices,
        _ceil(_ceil(window.out, spread), tile),
        _residues(spread, window),
        phases,
        pieces,
        1,
        Grid(-before, pitch * d, tile * s * d, window.stride, phase=d, piece=piece * s * d),
        Grid(first_tap, pitch * way, phase=way, piece=piece * s * way),
        Grid(0, spread, tile * spread, 1),
    )


@cache
def nested_axes(window: Window, tile: int, block: int) -> tuple[Axis, Axis]:
    """A long kernel of stride 1 as a 2-D one, over blocks of `block` and within them.

    The indices of the two axes add up. `tile` blocks of outputs then take far fewer
    multiplications than any one algorithm that rounds as little.
    """
    d, step = window.dilation, block * window.dilation
    grids = (
        Grid(-window.before, step, tile * step, 1),
        Grid(0, block),
        Grid(0, step, tile * step, 1),
    )
    tiles, residues = _ceil(_ceil(window.out, d), tile * block), _residues(d, window)
    outer = Axis(*toom_cook(tile, _ceil(window.kernel, block)), tiles, residues, 1, 1, 1, *grids)
    return outer, Axis(*toom_cook(block, block), 1, 1, 1, 1, 1, Grid(0, d), Grid(0, 1), Grid(0, d))


def _transposed(window: Window, tile: int, piece: int) -> Axis:
    """Before cropping, output s·q + f is the sum over u of input q − u times tap f + s·u."""
    k, s, p = window.kernel, window.stride, window.before
    if piece:
        pieces = _ceil(_ceil(k, s), piece)
        first, last, back = p // s, (window.out - 1 + p) // s, pieces * piece - 1
        return Axis(
            *toom_cook(tile, piece),
            _ceil(last - first + 1, tile),
            1,
            1,
            pieces,
            s,
            Grid(first - back, 1, tile, piece=piece),
            Grid(s * back, -s, piece=-s * piece, fan=1),
            Grid(first * s - p, s, tile * s, fan=1),
        )
    parts = []
    for phase in range(s):
        if taps := range((phase + p) % s, k, s)[::-1]:
            start = (phase + p - taps[0]) // s
            parts.append(
                (taps, range(start, start + tile + len(taps) - 1), range(phase, tile * s, s))
            )
    lowest = min(inputs[0] for _, inputs, _ in parts)
    shifted = [(taps, [i - lowest for i in inputs], outs) for taps, inputs, outs in parts]
    grids = Grid(lowest, 1, tile), Grid(0, 1), Grid(0, 1, tile * s)
    return Axis(*_blocks(shifted, tile * s, k), _ceil(window.out, tile * s), 1, 1, 1, 1, *grids)


def _blocks(
    parts: Sequence[tuple[Sequence[int], Sequence[int], Sequence[int]]], outputs: int, taps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B that run one algorithm for each part: its taps, inputs and outputs."""
    points = sum(len(inputs) for _, inputs, _ in parts)
    a, g = np.zeros((outputs, points)), np.zeros((points, taps))
    b = np.zeros((points, max(inputs[-1] for _, inputs, _ in parts) + 1))
    start = 0
    for own_taps, own_inputs, own_outputs in sorted(parts, key=lambda part: len(part[0]) == 1):
        rows = range(start, start := start + len(own_inputs))
        places = np.ix_(own_outputs, rows), np.ix_(rows, own_taps), np.ix_(rows, own_inputs)
        a[places[0]], g[places[1]], b[places[2]] = toom_cook(len(own_outputs), len(own_taps))
    return a, g, b


def piece_choices(window: Window) -> list[int]:
    """The values of `piece` worth trying, the plainest first."""
    taps = phase_taps(window)
    lengths = sorted({_ceil(taps, n) for n in range(1, taps + 1)}, reverse=True)
    folded = [n for n in lengths if n < MAX_POINTS and (n > 2 or n == taps)] or [1]
    uneven = window.stride > 1 and window.kernel % window.stride
    shifted = window.transposed and window.before % window.stride
    apart = (uneven or shifted) and taps < MAX_POINTS and max(window.kernel, window.stride) <= 12
    return ([0] if apart else []) + folded


def rounding_error(axes: Sequence[Axis], additions: float) -> float:
    """The expected relative error in float32, where a sum passes through so many `additions`."""
    return 1.9e-8 * math.prod(axis.amplification for axis in axes) * math.sqrt(additions + 14)


def apply_matrix(
    matrix: np.ndarray,
    values: Sequence[Any],
    let: Callable[[Any], Any],
    scale_add: Callable[[float, Any, Any], Any],
) -> list[Any]:
    """`matrix @ values` as expressions, sharing sums between points of opposite sign.

    `let` names a value so that it is computed once. `scale_add(c, v, total)` is c·v + total, with
    None for no total. A row of zeros gives None.
    """
    matrix, values = matrix.copy(), list(values)
    for i, j in _mirrored(matrix.T):
        differs = matrix[:, i] != matrix[:, j]
        values[i], values[j] = let(values[i] + values[j]), let(values[i] - values[j])
        matrix[:, i], matrix[:, j] = matrix[:, i] * ~differs, matrix[:, i] * differs

    def combine(row: np.ndarray) -> Any:
        total = None
        for at in sorted(np.flatnonzero(row), key=lambda at: row[at] != 1):
            c, v = float(row[at]), values[at]
            if c == 1:
                total = v if total is None else total + v
            else:
                total = total - v if c == -1 and total is not None else scale_add(c, v, total)
        return total

    rows: dict[int, Any] = {}
    for i, j in _mirrored(matrix):
        same = matrix[i] == matrix[j]
        even, odd = matrix[i] * same, matrix[i] * ~same
        # The odd part's first coefficient is left for the last step, which has room for it.
        scale = 1.0 if 1 in odd else float(odd[np.flatnonzero(odd)[0]])
        even, odd = let(combine(even)), let(combine(odd / scale))
        if scale == 1:
            rows[i], rows[j] = even + odd, even - odd
        else:
            rows[i], rows[j] = scale_add(scale, odd, even), scale_add(-scale, odd, even)
    return [rows[i] if i in rows else combine(row) for i, row in enumerate(matrix)]


def _mirrored(matrix: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows that differ in the signs of some entries, and in nothing else."""
    pairs = []
    waiting: dict[bytes, int] = {}
    for j, row in enumerate(matrix):
        i = waiting.pop(key := np.abs(row).tobytes(), None)
        if i is not None and 0 < np.count_nonzero(matrix[i] != row) < np.count_nonzero(row):
            pairs.append((i, j))
        else:
            waiting[key] = j
    return pairs


@cache
def matrix_operations(axis: Axis, name: str) -> int:
    """Arithmetic instructions in one application of the axis's matrix "a", "g" or "b"."""
    count = 0

    class Counted:
        def __add__(self, *_: Any) -> "Counted":
            nonlocal count
            count += 1
            return self

        __sub__ = __add__

    matrix = getattr(axis, name)
    apply_matrix(matrix, [Counted()] * matrix.shape[1], lambda v: v, lambda c, v, t: v + t)
    return count
