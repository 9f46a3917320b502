"""Cutting a parallel loop into pieces, which threads claim one by one. None of it needs TVM.

Each thread has a home: the range of pieces that it takes first, whose data then stay in its cache
from call to call. A thread that has finished its home takes pieces from the others' far ends.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import floordiv
from typing import NamedTuple

from tunecli.core.sizes import usual
from tunecli.templates.tir import Expr, ceil_div

Divide = Callable[[Expr, Expr], Expr]  # of numbers, or of a kernel's expressions

USUAL_PIECES = 4  # in a home, where nothing is known of the work
_MOST_PIECES = 16
_LEAST_PIECE_CYCLES = 2500  # a claim waits for the core's pending stores: some hundreds
_REPEATED_WORK = 0.1  # roughly, for each further thread along the side that was not preferred
_UNEVEN_CORES = 0.25  # of a piece: how long the others wait for the last of many cores


def pieces_per_home(cycles: float, threads: int) -> int:
    """For a loop that would take one core so many cycles.

    The more cores wait for the last piece, the more it pays to have many small ones.
    """
    if threads == 1:
        return 1
    most = min(2 * threads, _MOST_PIECES)
    least_cycles = _LEAST_PIECE_CYCLES * max(1, _MOST_PIECES / threads)
    return max(1, min(int(cycles / threads / least_cycles), most))


class Side(NamedTuple):
    items: int
    block: int = 1  # so many items share work, and are parted only to give every thread a home

    def blocks(self, homes: Expr, div: Divide = floordiv) -> Expr:
        """In each of so many homes."""
        return div(self.items + homes * self.block - 1, homes * self.block)

    def start(self, piece: Expr, homes: Expr, pieces: Expr, div: Divide = floordiv) -> Expr:
        """The first item of a piece, which is numbered through the homes. No block is parted."""
        blocks = self.blocks(homes, div)
        return div(div(piece * blocks, pieces) * self.items, homes * blocks)


class Cuts(NamedTuple):
    """Into how many homes each side is cut, and each home again into how many pieces."""

    pixel_homes: int
    channel_homes: int
    pixel_pieces: int
    channel_pieces: int


@dataclass(frozen=True)
class PieceGrid:
    """Work that can be cut along its pixels and along its channels."""

    pixels: Side
    channels: Side
    cycles: float  # for one core
    by_channels: bool = False  # which side the threads would rather share out

    def cuts(self, threads: int) -> Cuts:
        pixels, channels = (Side(*map(usual, side)) for side in (self.pixels, self.channels))
        if self.by_channels:
            across, down = _homes(channels.items, pixels.items, threads)
        else:
            down, across = _homes(pixels.items, channels.items, threads)
        wanted = pieces_per_home(self.cycles, threads)
        pixel_pieces = min(pixels.blocks(down), wanted)
        channel_pieces = min(channels.blocks(across), wanted // pixel_pieces)
        return Cuts(down, across, pixel_pieces, channel_pieces)

    def for_threads(self, threads: int) -> "PieceGrid":
        """With the side that is not preferred as one item, unless so many threads would cut it.

        Its bounds are then constants, which makes some kernels 5% faster.
        """
        plans = [self.cuts(count) for count in range(2, max(threads, 2) + 1)]
        if self.by_channels and all(c.pixel_homes * c.pixel_pieces == 1 for c in plans):
            return replace(self, pixels=Side(1))
        if not self.by_channels and all(c.channel_homes * c.channel_pieces == 1 for c in plans):
            return replace(self, channels=Side(1))
        return self

    def busiest(self, threads: int) -> tuple[int, int]:
        """The pixels and the channels of the largest home."""
        down, across, *_ = self.cuts(threads)
        pixels, channels = usual(self.pixels.items), usual(self.channels.items)
        return ceil_div(pixels, down), ceil_div(channels, across)

    def waiting(self, threads: int) -> float:
        """A factor on the time. Of many cores some are always slower, and large pieces show it."""
        cuts = self.cuts(threads)
        many = max(0, 1 - 2 / threads)
        return 1 + _UNEVEN_CORES * many / (cuts.pixel_pieces * cuts.channel_pieces)


@lru_cache(4096)
def _homes(preferred: int, other: int, threads: int) -> tuple[int, int]:
    """Cut both sides so that the largest home is small, but the preferred one in two at least."""

    def time(cuts: tuple[int, int]) -> float:
        largest = ceil_div(preferred, cuts[0]) * ceil_div(other, cuts[1])
        return largest * (1 + _REPEATED_WORK * (cuts[1] - 1))

    most = max(1, min(other, threads // min(preferred, 2)))
    return min(((min(preferred, threads // n), n) for n in range(1, most + 1)), key=time)
