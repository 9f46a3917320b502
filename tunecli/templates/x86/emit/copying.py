"""Copies that put elements in another order: transpositions, slices and concatenations.

for each block, which fits the first cache:
    for each tile: load the vectors that hold its elements, shuffle them, store whole vectors

A tile that would run over an edge is moved back to end there, so that no access needs a mask.
"""

import bisect
import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Extent, parted, usual
from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.tir import Expr, Memory, ceil_div
from tunecli.templates.x86.emit.frame import Function

# Elements move as plain bits. bfloat16 is how a view of 16-bit words is asked for.
BITS = {1: "uint8", 2: "bfloat16", 4: "int32", 8: "int64"}
_WIDEST_SHUFFLE = 16  # lanes; a square of more would not fit the registers


@dataclass(frozen=True)
class CopyAxis:
    extent: Extent
    source: Extent  # the stride, in elements
    target: Extent


class CopyMove(NamedTuple):
    """Of one element."""

    source: Memory
    offset: Extent  # in the source
    place: Extent  # in the target


def power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def merged(extents: Sequence[int], strides: Sequence[int]) -> list[CopyAxis]:
    """The fewest axes that fill a dense target from a source with these strides."""
    axes: list[CopyAxis] = []
    for extent, stride in reversed([*zip(extents, strides, strict=True)]):
        inner = axes[0] if axes else CopyAxis(1, 0, 1)
        if axes and stride == inner.source * inner.extent:
            axes[0] = CopyAxis(extent * inner.extent, inner.source, inner.target)
        elif extent != 1:
            axes.insert(0, CopyAxis(extent, stride, inner.target * inner.extent))
    return axes or [CopyAxis(1, 1, 1)]


@contextlib.contextmanager
def tile_loop(f: Function, first: Expr, last: Expr, extent: Extent, tile: int) -> Iterator[Expr]:
    """Over a range of an axis's tiles. Gives where each starts."""
    with f.loop(first, last, name="tile") as index:
        yield f.let(index * tile if extent % tile == 0 else f.min(index * tile, extent - tile))


def _windows(offsets: Sequence[int], width: int) -> tuple[list[int], int]:
    """The starts and the length of vectors that cover the offsets, and go beyond none of them."""
    low, high = min(offsets), max(offsets)
    length, starts = power_of_two(min(width, high - low + 1)), [low]
    for offset in sorted(offsets):
        if offset >= starts[-1] + length:
            starts.append(min(offset, high + 1 - length))
    return starts, length


def move_tile(f: Function, target: Memory, moves: Sequence[CopyMove], width: int) -> None:
    """Elements share a vector only where the distance between them is fixed."""
    reads: dict[tuple[int, Extent], list[tuple[int, CopyMove]]] = defaultdict(list)
    for move in moves:
        base, offset = parted(move.offset)
        reads[id(move.source), base].append((offset, move))
    vectors: list[Expr] = []
    origins: dict[Extent, dict[int, tuple[int, int]]] = defaultdict(dict)  # a vector and its lane
    for (_, base), group in reads.items():
        starts, length = _windows([offset for offset, _ in group], width)
        for offset, move in group:
            at, (target_base, place) = bisect.bisect(starts, offset) - 1, parted(move.place)
            origins[target_base][place] = len(vectors) + at, offset - starts[at]
        vectors += [f.let(f.load_raw(move.source, base + start, length)) for start in starts]
    for base, own in origins.items():
        places = np.array(sorted(own))
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            starts, length = _windows(run.tolist(), width)
            for start in starts:
                picks = [own[start + lane] for lane in range(length)]
                f.store_raw(target, base + start, _gathered(f, vectors, picks))


def _gathered(f: Function, vectors: Sequence[Expr], picks: Sequence[tuple[int, int]]) -> Expr:
    """Each pick is a vector's number, and a lane of it."""
    numbers = list(dict.fromkeys(number for number, _ in picks))
    used = [vectors[number] for number in numbers]
    ends = itertools.accumulate((vector.ty.dtype.lanes for vector in used), initial=0)
    firsts = dict(zip(numbers, ends, strict=False))
    indices = [firsts[number] + lane for number, lane in picks]
    if len(used) == 1 and indices == list(range(used[0].ty.dtype.lanes)):
        return used[0]
    return f.shuffle(used, indices)


class StridedCopy:
    """Fills a dense target of `extents` from a source with `strides`. Planning needs no TVM."""

    def __init__(
        self,
        cpu: Cpu,
        dtype: str,
        extents: Sequence[Extent],
        strides: Sequence[Extent],
        block_bytes: int = 8 << 10,
    ) -> None:
        self.bits, self.axes = BITS[ITEM_BYTES[dtype]], merged(extents, strides)
        self.width = cpu.vector_bytes // ITEM_BYTES[dtype]
        # A variable axis is planned for as a long one.
        self._extents = [
            a.extent if isinstance(a.extent, int) else max(usual(a.extent), 4 * self.width)
            for a in self.axes
        ]
        self._steps = [abs(usual(axis.source)) for axis in self.axes]
        # The axes from the innermost outward, as the target lies and as the source does.
        by_target = list(reversed(range(len(self.axes))))
        by_source = sorted(by_target, key=self._steps.__getitem__)
        self.tile = [1] * len(self.axes)
        if by_source[0] == by_target[0] and self._extents[-1] >= self.width:
            self.tile[-1] = power_of_two(min(self._extents[-1], 2 * self.width))
        else:
            self.width = min(self.width, _WIDEST_SHUFFLE)
            self._widen(by_target, gaps_matter=False)
            self._widen(by_source, gaps_matter=by_source[0] != by_target[0])
        tiles = block_bytes // (math.prod(self.tile) * ITEM_BYTES[dtype])
        self.block = self._block([by_target, by_source], tiles)
        # Each thread keeps to one part of the longer side, which is the image: as a layer does.
        self.order, a, b = sorted(by_target), by_source[0], by_target[0]
        if self._extents[b] > self._extents[a]:
            self.order[a], self.order[b] = b, a
        self.blocks = [
            ceil_div(self.axes[d].extent, self.tile[d] * self.block[d]) for d in self.order
        ]

    def _widen(self, order: Sequence[int], gaps_matter: bool) -> None:
        """Until the tile spans a vector along these axes: whole vectors, if that takes few."""
        run, reach = 1, 1
        for d in order:
            extent = self._extents[d]
            if gaps_matter and self._steps[d] > 2 * reach:
                return  # what lies further on in the source shares no vector with the tile
            if extent < self.width and run * extent < 2 * self.width:
                self.tile[d] = extent
            else:
                whole = self.width // math.gcd(run, self.width)
                wanted = whole if run <= 4 else ceil_div(self.width, run)
                self.tile[d] = max(self.tile[d], power_of_two(min(extent, wanted)))
            run, reach = run * self.tile[d], self._steps[d] * self.tile[d]
            if run >= self.width or self.tile[d] < extent:
                return

    def _block(self, orders: Sequence[Sequence[int]], tiles: int) -> list[int]:
        """About so many tiles. It doubles along the innermost axis of each order in turn."""
        counts, block = list(map(ceil_div, self._extents, self.tile)), [1] * len(self.axes)
        for order in itertools.cycle(orders):
            d = next((d for d in order if block[d] < counts[d]), None)
            if d is None or math.prod(block) >= tiles:
                break
            block[d] = min(2 * block[d], counts[d])
        return block

    def emit(self, f: Function, source: str, target: str, offset: Expr = 0) -> None:
        """This piece's share. `offset` is that of the first element in the source."""
        a, b = f.memory(source, self.bits) + offset, f.memory(target, self.bits)
        roomy = [axis.extent >= tile for axis, tile in zip(self.axes, self.tile, strict=True)]
        for fits in f.branches(f.all(*roomy)):
            # Where a variable axis is shorter than a tile, its elements go one by one.
            tile = [n if fits or ok is True else 1 for n, ok in zip(self.tile, roomy, strict=True)]
            block = [
                n * was // now for n, was, now in zip(self.block, self.tile, tile, strict=True)
            ]
            with f.each(self.blocks) as at, contextlib.ExitStack() as nest:
                here, there = a, b
                for d, axis in enumerate(self.axes):
                    first, count = (
                        f.let(at[self.order.index(d)] * block[d]),
                        ceil_div(axis.extent, tile[d]),
                    )
                    last = f.min(first + block[d], count) if count % block[d] else first + block[d]
                    start = nest.enter_context(tile_loop(f, first, last, axis.extent, tile[d]))
                    here, there = here + start * axis.source, there + start * axis.target
                self._move(f, tile, *(replace(m, offset=f.let(m.offset)) for m in (here, there)))

    def _move(self, f: Function, tile: Sequence[int], a: Memory, b: Memory) -> None:
        spanned, n = [axis for axis, n in zip(self.axes, tile, strict=True) if n > 1], tile[-1]
        square = len(spanned) == 2 and math.prod(tile) == n * n and n == power_of_two(n)
        if square and spanned[0].source == 1:
            across, down = spanned
            lines = [f.let(f.load_raw(a, i * down.source, n)) for i in range(n)]
            for j, line in enumerate(f.transposed(lines)):
                f.store_raw(b, j * across.target, line)
            return
        moves = [CopyMove(a, 0, 0)]
        for axis, count in zip(self.axes, tile, strict=True):
            steps = [(i * axis.source, i * axis.target) for i in range(count)]
            moves = [CopyMove(a, m.offset + s, m.place + t) for m in moves for s, t in steps]
        move_tile(f, b, moves, self.width)
