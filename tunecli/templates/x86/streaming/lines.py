"""Lines whose every output pixel reads source pixels that are known when the kernel is built.

Such a gather becomes plain loads and constant shuffles. Blocks of pixels that read alike share a
loop, so a line is a few stretches: its edges and its middle.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit.vector import Lanes, VectorEmitter
from tunecli.templates.x86.streaming.streams import constants, sweep

NOTHING = -1  # in a map: this output reads no pixel
MOST_PIXELS = 1 << 22
_MOST_VECTORS = 96  # of straight-line code; more take too long to compile

Part = tuple[Sequence[int | None], Expr]  # the offset in each lane of a vector, and that vector


@dataclass(frozen=True)
class Source:
    """What one vector reads through one map: the elements `start + offset`, where there is one."""

    start: Expr
    offsets: Sequence[int | None]
    pixel: Expr  # and the pixels `pixel + shift` that hold them
    shifts: Sequence[int]

    @property
    def empty(self) -> bool:
        return all(offset is None for offset in self.offsets)

    def load(self, f: VectorEmitter, memory: Memory, fill: Expr = None) -> Expr:
        """In the memory's own type. Lanes without an element keep `fill`, if it is given."""
        return self.pick(f, load_parts(f, memory, [self]), fill)

    def pick(self, f: VectorEmitter, parts: Sequence[Part], fill: Expr = None) -> Expr:
        """From as few of the vectors at hand as a greedy choice finds."""
        width, result, wanted = len(self.offsets), fill, set(self.offsets) - {None}
        while wanted:
            held, part = max(parts, key=lambda p: len(wanted.intersection(p[0])))
            taken = wanted.intersection(held)
            order = [width + held.index(o) if o in taken else n for n, o in enumerate(self.offsets)]
            result = f.let(f.shuffle([part if result is None else result, part], order))
            wanted -= taken
        return result

    def pixels(self, f: VectorEmitter, first: Expr) -> Expr:
        """Each lane's source pixel as int32, in a line that starts with the pixel `first`."""
        return constants(f, self.shifts, "int32") + f.cast(f.index(first + self.pixel), "int32")


def cover(sources: Sequence[Source]) -> Iterator[range]:
    """Runs of up to a vector that hold all that sources of one `start` read, and end with that."""
    width = len(sources[0].offsets)
    wanted = sorted({o for source in sources for o in source.offsets if o is not None})
    low = wanted[0] if wanted else 0
    while wanted:
        first = max(low, min(wanted[0], wanted[-1] + 1 - width))
        yield range(first, min(first + width, wanted[-1] + 1))
        wanted = [offset for offset in wanted if offset >= first + width]


def load_parts(f: VectorEmitter, memory: Memory, sources: Sequence[Source]) -> list[Part]:
    start, width = sources[0].start, len(sources[0].offsets)
    return [
        (held, f.let(f.load_raw(memory, start + held.start, Lanes(width, len(held)))))
        for held in cover(sources)
    ]


class Line:
    """`maps[m][p]` is the source pixel of output pixel p. A pixel is `run` elements.

    The maps repeat with `period`. A `block` of pixels is emitted at a time. Where a vector holds
    several pixels, all its sources have the same `start`, so that they can share loads.
    """

    def __init__(
        self, maps: Sequence[np.ndarray], run: int, width: int, period: int = 1, block: int = 0
    ) -> None:
        self.run, self.width, self.pixels = run, width, len(maps[0])
        self.block = block or period
        if run < width and not block:  # whole vectors if that takes few of them
            self.block = math.lcm(period, width // math.gcd(width, run))
            if self.block * run > 6 * width:
                self.block = max(1, 4 * width // run // period) * period
        self.block = min(self.block, self.pixels)
        padded = np.pad(maps, ((0, 0), (0, -self.pixels % self.block)), constant_values=NOTHING - 1)
        blocks = padded.reshape(len(maps), -1, self.block).swapaxes(0, 1)
        axes = (1, 2) if run < width else 2
        lowest = np.where(blocks < 0, blocks.max(axes, keepdims=True).clip(0), blocks).min(axes)
        self._firsts = np.broadcast_to(lowest.reshape(len(blocks), -1), blocks.shape[:2])
        self._shifts = np.where(blocks < 0, blocks, blocks - self._firsts[..., None])
        alike = (self._shifts[1:] == self._shifts[:-1]).all((1, 2))
        steps = np.diff(self._firsts, axis=0)
        alike[1:] &= ~alike[:-1] | (steps[1:] == steps[:-1]).all(1)
        self._starts = [0, *(np.flatnonzero(~alike) + 1).tolist(), len(blocks)]

    @property
    def too_irregular(self) -> bool:
        vectors = math.ceil(self.block * min(1, self.run / self.width))
        return (len(self._starts) - 1) * vectors > _MOST_VECTORS

    def vectors(
        self, f: VectorEmitter, unroll: int = 1, aligned: Memory | None = None, merge: bool = False
    ) -> Iterator[tuple[Expr, Lanes, list[Source]]]:
        """Each vector's place in the output line, its lanes, and what it reads through each map.

        With `merge`, a plain copy is swept across its pixels, and `Source.pixels` means nothing.
        """
        for begin, end in itertools.pairwise(self._starts):
            firsts = self._firsts[begin].tolist()
            steps = (self._firsts[min(begin + 1, end - 1)] - self._firsts[begin]).tolist()
            count = min(self.block, self.pixels - begin * self.block)
            shifts = self._shifts[begin, :, :count].tolist()
            straight = all(
                (s == list(range(count)) and step == count) or max(s) < 0
                for s, step in zip(shifts, steps, strict=True)
            )
            if straight and (end - begin) * count * self.run >= self.width and merge:
                places = [
                    first if s[0] == 0 else None for first, s in zip(firsts, shifts, strict=True)
                ]
                yield from self._swept(
                    f, begin * self.block, (end - begin) * count, places, unroll, aligned
                )
                continue
            with f.loop(end - begin, name="block") as turn:
                out = (begin + turn) * self.block
                bases = [first + turn * step for first, step in zip(firsts, steps, strict=True)]
                if self.run < self.width:
                    yield from self._shuffled(out, bases, shifts)
                    continue
                for p in range(count):
                    places = [
                        b + s[p] if s[p] >= 0 else None for b, s in zip(bases, shifts, strict=True)
                    ]
                    yield from self._swept(f, out + p, 1, places, unroll, aligned)

    def _swept(
        self,
        f: VectorEmitter,
        out: Expr,
        pixels: int,
        places: list,
        unroll: int,
        aligned: Memory | None,
    ) -> Iterator[tuple[Expr, Lanes, list[Source]]]:
        start, width = out * self.run, self.width
        nothing = Source(0, [None] * width, 0, [0] * width)
        for at, lanes in sweep(f, pixels * self.run, width, unroll, aligned and aligned + start):
            yield (
                start + at,
                lanes,
                [
                    nothing
                    if p is None
                    else Source(p * self.run + at, range(width), p, [0] * width)
                    for p in places
                ],
            )

    def _shuffled(
        self, out: Expr, bases: list[Expr], shifts: list[list[int]]
    ) -> Iterator[tuple[Expr, Lanes, list[Source]]]:
        run, size = self.run, len(shifts[0]) * self.run
        for at in range(0, size, self.width):
            elements, sources = range(at, at + self.width), []
            for base, shift in zip(bases, shifts, strict=True):
                own = [shift[e // run] if e < size else NOTHING for e in elements]
                offsets = [
                    s * run + e % run if s >= 0 else None
                    for s, e in zip(own, elements, strict=True)
                ]
                sources.append(Source(base * run, offsets, base, own))
            yield out * run + at, Lanes(self.width, size - at), sources
