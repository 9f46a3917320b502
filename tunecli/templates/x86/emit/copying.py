"""Copies that put elements in another order: transpositions, slices and concatenations.

for each block, which fits the first cache:
    for each tile: load the vectors that hold its elements, shuffle them, store whole vectors

A tile that would run over an edge is moved back to end there, so that no access needs a mask.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.tir import Expr, Memory, ceil_div
from tunecli.templates.x86.emit.frame import Function

# Elements move as plain bits. bfloat16 is how a view of 16-bit words is asked for.
BITS = {1: "uint8", 2: "bfloat16", 4: "int32", 8: "int64"}
_WIDEST_SHUFFLE = 16  # lanes; a square of more would not fit the registers


@dataclass(frozen=True)
class Axis:
    extent: int
    source: int  # the stride, in elements
    target: int


def power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def merged(extents: Sequence[int], strides: Sequence[int]) -> list[Axis]:
    """The fewest axes that fill a dense target from a source with these strides."""
    axes: list[Axis] = []
    for extent, stride in reversed([*zip(extents, strides, strict=True)]):
        inner = axes[0] if axes else Axis(1, 0, 1)
        if axes and stride == inner.source * inner.extent:
            axes[0] = Axis(extent * inner.extent, inner.source, inner.target)
        elif extent != 1:
            axes.insert(0, Axis(extent, stride, inner.target * inner.extent))
    return axes or [Axis(1, 1, 1)]


def tiles_from(f: Function, first: Expr, last: Expr, extent: int, tile: int) -> Iterator[Expr]:
    """Where each of these tiles starts."""
    with f.loop(first, last, name="tile") as index:
        yield f.let(index * tile if extent % tile == 0 else f.min(index * tile, extent - tile))


def _windows(offsets: np.ndarray, width: int) -> tuple[list[int], int]:
    """The starts and the length of vectors that cover the offsets, and go beyond none of them."""
    low, high = int(offsets.min()), int(offsets.max())
    length, starts = power_of_two(min(width, high - low + 1)), []
    for offset in np.unique(offsets).tolist():
        if not starts or offset >= starts[-1] + length:
            starts.append(min(offset, high + 1 - length))
    return starts, length


def move_tile(
    f: Function, target: Memory, parts: Sequence[tuple[Memory, np.ndarray, np.ndarray]], width: int
) -> None:
    """Each part is a source, offsets in it, and the offsets in the target to which those go."""
    vectors: list[Expr] = []
    origins: dict[int, tuple[int, int]] = {}  # for each target offset, its vector and lane
    for source, offsets, places in parts:
        starts, length = _windows(offsets, width)
        which = np.searchsorted(starts, offsets, "right") - 1
        for place, offset, at in zip(
            places.tolist(), offsets.tolist(), which.tolist(), strict=True
        ):
            origins[place] = len(vectors) + at, offset - starts[at]
        vectors += [f.let(f.load_raw(source, start, length)) for start in starts]
    ordered = np.array(sorted(origins))
    for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1):
        starts, length = _windows(run, width)
        for start in starts:
            picks = [origins[start + lane] for lane in range(length)]
            f.store_raw(target, start, _gathered(f, vectors, picks))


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
        extents: Sequence[int],
        strides: Sequence[int],
        block_bytes: int = 8 << 10,
    ) -> None:
        self.bits, self.axes = BITS[ITEM_BYTES[dtype]], merged(extents, strides)
        self.width = cpu.vector_bytes // ITEM_BYTES[dtype]
        # The axes from the innermost outward, as the target lies and as the source does.
        by_target = list(reversed(range(len(self.axes))))
        by_source = sorted(by_target, key=lambda d: abs(self.axes[d].source))
        self.tile = [1] * len(self.axes)
        if by_source[0] == by_target[0] and self.axes[-1].extent >= self.width:
            self.tile[-1] = power_of_two(min(self.axes[-1].extent, 2 * self.width))
        else:
            self.width = min(self.width, _WIDEST_SHUFFLE)
            self._widen(by_target)
            self._widen(by_source)
        self.counts = [ceil_div(a.extent, t) for a, t in zip(self.axes, self.tile, strict=True)]
        self.block = [1] * len(self.axes)  # in tiles
        tiles = max(1, block_bytes // (math.prod(self.tile) * ITEM_BYTES[dtype]))
        for order in itertools.cycle([by_target, by_source]):
            unfinished = [d for d in order if self.block[d] < self.counts[d]]
            if not unfinished or math.prod(self.block) >= tiles:
                break
            self.block[unfinished[0]] = min(
                2 * self.block[unfinished[0]], self.counts[unfinished[0]]
            )
        # Each thread keeps to one part of the longer side, which is the image: as a layer does.
        self.order, a, b = sorted(by_target), by_source[0], by_target[0]
        if self.axes[b].extent > self.axes[a].extent:
            self.order[a], self.order[b] = b, a
        self.blocks = [ceil_div(self.counts[d], self.block[d]) for d in self.order]

    def _widen(self, order: Sequence[int]) -> None:
        """Until the tile spans a vector along these axes: whole vectors, if that takes few."""
        run, reach = 1, 1
        for d in order:
            axis = self.axes[d]
            if order[0] != len(self.axes) - 1 and abs(axis.source) > 2 * reach:
                return  # what lies further on in the source shares no vector with the tile
            if axis.extent < self.width and run * axis.extent < 2 * self.width:
                self.tile[d] = axis.extent
            else:
                whole = self.width // math.gcd(run, self.width)
                wanted = whole if run <= 4 else ceil_div(self.width, run)
                self.tile[d] = max(self.tile[d], power_of_two(min(axis.extent, wanted)))
            run, reach = run * self.tile[d], abs(axis.source) * self.tile[d]
            if run >= self.width or self.tile[d] < axis.extent:
                return

    def emit(self, f: Function, source: str, target: str, offset: Expr = 0) -> None:
        """This thread's share. `offset` is that of the first element in the source."""
        a, b = f.memory(source, self.bits) + offset, f.memory(target, self.bits)
        with f.each(self.blocks) as at, contextlib.ExitStack() as nest:
            for d, axis in enumerate(self.axes):
                first = f.let(at[self.order.index(d)] * self.block[d])
                last = first + self.block[d]
                if self.counts[d] % self.block[d]:
                    last = f.min(last, self.counts[d])
                loop = contextlib.contextmanager(tiles_from)
                start = nest.enter_context(loop(f, first, last, axis.extent, self.tile[d]))
                a, b = a + start * axis.source, b + start * axis.target
            self._move(f, a, b)

    def _move(self, f: Function, a: Memory, b: Memory) -> None:
        a, b = (Memory(m.buffer, m.dtype, f.let(m.offset)) for m in (a, b))
        spanned = [axis for axis, tile in zip(self.axes, self.tile, strict=True) if tile > 1]
        n = self.tile[-1]
        square = len(spanned) == 2 and math.prod(self.tile) == n * n and n == power_of_two(n)
        if square and spanned[0].source == 1:
            across, down = spanned
            lines = [f.let(f.load_raw(a, i * down.source, n)) for i in range(n)]
            for j, line in enumerate(f.transposed(lines)):
                f.store_raw(b, j * across.target, line)
            return
        index = np.indices(self.tile).reshape(len(self.tile), -1).T
        offsets, places = (
            index @ [x.source for x in self.axes],
            index @ [x.target for x in self.axes],
        )
        move_tile(f, b, [(a, offsets, places)], self.width)
