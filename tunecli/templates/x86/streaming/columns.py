"""Totals for each channel of an image, whatever the number of channels.

The image is read as rows, with vectors along them and totals down the columns. A row is one
pixel or, where the channels would not fill the vectors, several: 16 pixels of 3 channels are three
whole vectors of 16. With channels first, each channel is an image of one channel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tunecli.core.sizes import larger, maybe, usual
from tunecli.templates.tir import Expr, Memory, ceil_div, lane_count, round_up
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.vector import Lanes

_LONGEST_FOLDED = 1024  # elements in a row of several pixels
_STRIP = 2048  # elements, whose rows are taken one block of columns after another
_AHEAD = 1024  # elements, at least, from a load to its prefetch
_LEAST_PIECE = 8192  # elements
_PIECES_A_THREAD = 16

Adder = Callable[[list[Expr], Expr], list[Expr]]  # from totals and a vector to the new totals
Rule = Callable[[Expr, Lanes], Adder]  # for the block of columns at a place


@dataclass(frozen=True)
class Columns:
    pixels: int
    channels: int
    width: int  # of a block of columns, which stays in registers
    dense: bool = True  # whether the pixels adjoin

    @property
    def fold(self) -> int:
        """The pixels in a row."""
        fold = self.width // math.gcd(self.width, self.channels)
        pays = fold * self.channels <= _LONGEST_FOLDED and usual(self.pixels) >= 4 * fold
        return fold if self.dense and (pays or self.channels == 1) else 1

    @property
    def length(self) -> int:
        """Of a row."""
        return self.fold * self.channels

    @property
    def room(self) -> int:
        """For a total of each column."""
        return round_up(self.length, self.width)

    @property
    def rows(self) -> int:
        return self.pixels // self.fold

    @property
    def rest(self) -> int:
        """The elements after the last whole row."""
        return self.pixels % self.fold * self.channels

    def pieces(self, threads: int) -> int:
        """Into how many the rows are best cut for threads to share. Each has its own totals."""
        most = min(usual(self.rows) // 16, usual(self.rows) * self.length // _LEAST_PIECE)
        return max(1, min(most - most % threads, _PIECES_A_THREAD * threads))

    def piece(self, f: Function, piece: Expr, pieces: int) -> tuple[Expr, Expr]:
        """Its range of rows. The last piece also has the `rest`."""
        first, last = (f.let(f.div((piece + n) * self.rows, pieces)) for n in (0, 1))
        return first, last

    def clear(self, f: Function, totals: Memory, start: float = 0.0) -> None:
        with f.loop(self.room // self.width) as block:
            f.store(totals, block * self.width, f.splat(start, self.width, totals.dtype))

    def accumulate(
        self,
        f: Function,
        x: Memory,
        pitch: int,
        part: tuple[Expr, int],
        totals: Sequence[Memory],
        rule: Rule,
    ) -> None:
        """Add to each column's totals the rows of a `part`: one piece of so many.

        `pitch` is the distance between two pixels.
        """
        step, (first, last) = self.fold * pitch, self.piece(f, *part)
        strip = max(4, _STRIP // self.length) if self.length > self.width else larger(self.rows, 1)
        ahead = step * (strip if self.length > self.width else ceil_div(_AHEAD, step))

        def add(count: int, top: Expr, bottom: Expr) -> None:
            for at, lanes in blocks(f, count, self.width):
                join = rule(at, lanes)
                before = [f.let(f.load(memory, at, self.width)) for memory in totals]
                held = [f.variable(total) for total in before]
                with f.loop(top, bottom, name="row") as row:
                    for line in range(0, self.width, 16):
                        f.prefetch(x, row * step + at + ahead + line)
                    value = f.let(f.load(x, row * step + at, lanes))
                    for total, new in zip(held, join([t.value for t in held], value), strict=True):
                        total.value = new
                for memory, old, total in zip(totals, before, held, strict=True):
                    f.store(memory, at, first_lanes(f, total.value, lanes.count, old))

        if self.rows:
            with f.loop(f.div(last - first + strip - 1, strip), name="strip") as turn:
                top = f.let(first + turn * strip)
                add(self.length, top, f.let(f.min(top + strip, last)))
        if self.rest:
            with f.when(part[0] >= part[1] - 1):
                add(self.rest, self.rows, self.rows + 1)

    def gather(
        self,
        f: Function,
        totals: Memory,
        pieces: int,
        apart: int,
        join: Callable[[Expr, Expr], Expr],
    ) -> None:
        """Leave each channel's total at the start of the first of the pieces' totals."""
        with f.loop(self.room // self.width) as block:
            own = totals + block * self.width
            total = f.variable(f.load(own, 0, self.width))
            if pieces > 1:
                with f.loop(1, pieces, name="piece") as piece:
                    total.value = join(total.value, f.let(f.load(own, piece * apart, self.width)))
            lone = self.channels == 1 < self.fold
            f.store(own, 0, halved(f, total.value, join) if lone else total.value)
        if self.channels > 1 < self.fold:
            with f.loop(1, self.fold) as pixel, f.loop(self.channels) as c:
                other = f.let(f.read(totals, pixel * self.channels + c))
                f.write(totals, c, join(f.let(f.read(totals, c)), other))


def reciprocal(f: Function, count: Expr, dtype: str) -> Expr:
    """Of a size, which may be variable."""
    if isinstance(count, int):
        return f.const(1 / count, dtype)
    return f.let(f.const(1, dtype) / f.cast(f.index(count), dtype))


def blocks(f: Function, count: int, width: int) -> Iterator[tuple[Expr, Lanes]]:
    """Vectors that cover `count` elements once each. The last may be partly filled."""
    if maybe(count >= width):
        with f.loop(count // width, name="block") as block:
            yield block * width, Lanes(width, width)
    if count % width:
        with f.when(count % width > 0):
            yield count - count % width, Lanes(width, count % width)


def first_lanes(f: Function, vector: Expr, count: int, others: Expr) -> Expr:
    """So many lanes of `vector`, and then those of `others`."""
    width = lane_count(vector)
    if not isinstance(count, int):
        return f.select(f.mask(Lanes(width, count)), vector, others)
    if count >= width:
        return vector
    return f.shuffle([vector, others], [i + width * (i >= count) for i in range(width)])


def halved(f: Function, vector: Expr, join: Callable[[Expr, Expr], Expr]) -> Expr:
    """The combination of all its lanes, as a scalar. The work halves at each step."""
    while half := lane_count(vector) // 2:
        vector = f.let(vector)
        vector = join(*(f.let(f.shuffle([vector], range(i, i + half))) for i in (0, half)))
    return f.let(vector)


def write_lines(
    f: Function,
    outs: Sequence[Memory],
    count: int,
    width: int,
    values: Callable[[Expr, Lanes], Sequence[Expr]],
) -> None:
    """Fill lines of `count` elements, which may be the very memory that `values` reads.

    A masked store is slow, so the last vector overlaps the one before. It is computed first.
    """

    def computed(at: Expr, lanes: Lanes) -> list[Expr]:
        return [f.let(value) for value in values(at, lanes)]

    def store(at: Expr, vectors: Sequence[Expr]) -> None:
        for out, vector in zip(outs, vectors, strict=True):
            f.store(out, at, vector)

    if not isinstance(count, int):  # it may be shorter than a vector
        for at, lanes in blocks(f, count, width):
            for out, vector in zip(outs, computed(at, lanes), strict=True):
                f.store(out, at, vector, lanes)
        return
    width = min(width, 1 << count.bit_length() - 1)
    narrow = 1 << max(count % width - 1, 0).bit_length()
    last = computed(count - narrow, Lanes(narrow, narrow)) if count % width else None
    with f.loop(count // width, name="block") as block:
        store(block * width, computed(block * width, Lanes(width, width)))
    if last:
        store(count - narrow, last)
