"""Copying a block's inputs into shared memory, with zeros for the padding."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.cuda.product.walk import Borders, split_tap
from tunecli.templates.tir import Expr, Memory

if TYPE_CHECKING:
    from tunecli.templates.cuda.product.block import Block


class InputRows:
    """The rows of a block's input tiles, as one of the threads that fetch them sees them."""

    def __init__(self, block: "Block", thread: Expr) -> None:
        p, k = self.product, self.k = block.product, block.k
        self.block, self.thread, self.borders = block, thread, Borders(block.walks)
        self.offsets = k.array("int32", p.passes, name="offsets")
        self.words = k.array(self.borders.dtype, p.passes, name="borders")
        self._locate()

    def own_rows(self) -> Iterator[tuple[Expr, Expr]]:
        """Emits a loop over the rows of the input tile that this thread loads."""
        p, k = self.product, self.k
        with k.unrolled(p.passes) as turn:
            yield turn, k.div(self.thread, p.lanes) + turn * (p.fetchers // p.lanes)

    def _locate(self) -> None:
        """Each row's offset at its first tap, and its borders."""
        k, block, x = self.k, self.block, self.product.layer.x
        pairs = list(zip(block.walks, block.phases, strict=True))
        for turn, row in self.own_rows():
            flat = k.let(block.row_number(row), "row")
            if self.borders.bits:
                n, *index = k.unravel(flat, block.row_extents)
                starts = [
                    k.let(i * axis.row_step + phase.shift, "start")
                    for i, (axis, phase) in zip(index, pairs, strict=True)
                ]
                k.write(self.words, turn, self.borders.row(k, starts))
                k.write(self.offsets, turn, x.at(n, block.group, 0, starts))
            else:
                steps = [axis.row_step * s for axis, s in zip(block.walks, x.spatial, strict=True)]
                at = k.offset(flat, block.row_extents, [x.outer, *steps])
                shifts = [phase.shift for phase in block.phases]
                k.write(self.offsets, turn, at + x.at(0, block.group, 0, shifts))

    def fetch(self, step: Expr, stage: Memory) -> None:
        """Start copying a step's input tile, as much of its depth at a time as the lanes take."""
        p = self.product
        span = p.lanes * p.shape.vector
        spans = p.engine.depth // span
        for i in range(spans):
            self._fetch_span(step * spans + i, span, stage + i * span)

    def _fetch_span(self, number: Expr, span: int, stage: Memory) -> None:
        p, k, block, x = self.product, self.k, self.block, self.product.layer.x
        channels = p.layer.in_channels
        own = self._own_depth()
        if channels % span == 0:  # the whole block is at one tap
            tap = k.div(number, channels // span)
            channel = k.mod(number, channels // span) * span + own
            exists = channels % p.engine.depth == 0 or number * span < block.depth
        else:
            depth = k.let(number * span + own, "depth")
            tap, channel = k.div(depth, channels), k.mod(depth, channels)
            exists = depth < block.depth
        index = split_tap(k, k.let(tap, "tap"), block.walks, block.phases)
        moves = [u * axis.step for u, axis in zip(index, block.walks, strict=True)]
        source = k.memory(x.name) + k.let(x.at(0, 0, channel, moves), "shift")
        word = k.let(self.borders.tap(k, index), "tap_word")

        def inside(turn: Expr) -> Expr:
            if not self.borders.bits:
                return exists
            return k.all(exists, self.borders.admits(k, k.read(self.words, turn) + word))

        self.copy_rows(stage, source, index, inside)

    def _own_depth(self) -> Expr:
        return self.k.mod(self.thread, self.product.lanes) * self.product.shape.vector

    def copy_rows(
        self, to: Memory, source: Memory, taps: list[Expr], inside: Callable[[Expr], Expr]
    ) -> None:
        """The thread's vector of each of its rows, at these taps. Zeros unless it is `inside`."""
        p, k = self.product, self.k
        size = p.shape.vector * ITEM_BYTES[source.dtype]
        copy = f"copy_async<{size}, {str(p.through_l1).lower()}>"
        for turn, row in self.own_rows():
            with k.when(p.input_rows * p.lanes % p.fetchers == 0 or row < p.input_rows):
                place = p.engine.input_place(k, row, self._own_depth())
                k.invoke(copy, to + place, source + k.read(self.offsets, turn), inside(turn))
