"""An engine that runs Winograd's algorithm along the last axis, all in registers.

    for each point:
        add up the few inputs of each row's tile that make this point
        multiply that by the point's weights, as `scaled.py` does
        add the result to each of the tile's outputs that has a share in it

A row of the product is a tile. Neighbouring tiles overlap, so shared memory holds each input once,
in *planes*. With tiles of 2 and 3 taps, plane 0 has the even inputs and plane 1 the odd ones, and
a tile's four inputs are its own row of both planes, and the next row of both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from tunecli.core.machine import Gpu
from tunecli.templates.bilinear import Axis
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.product.scaled import Scaled
from tunecli.templates.cuda.winograd.transforms import transformed
from tunecli.templates.tir import Expr, Memory, round_up


def planes_of(axis: Axis) -> int:
    return axis.inputs.tile // axis.inputs.pitch


def halo_of(axis: Axis) -> int:
    """How many rows beyond its own a tile reads. A dilated axis's residues take turns."""
    return (axis.b.shape[1] - 1) // planes_of(axis) * axis.residues


@dataclass(frozen=True)
class Fused(Scaled):
    """A step has a weight tile for each point."""

    axis: Axis = field(kw_only=True)

    @property
    def planes(self) -> int:
        return planes_of(self.axis)

    @property
    def outputs(self) -> int:
        return len(self.axis.a)

    def halo(self, shifts: range) -> int:
        return halo_of(self.axis)

    @property
    def plane_size(self) -> int:
        return (self.rows + round_up(halo_of(self.axis), 8)) * self.pitch

    @property
    def in_flight(self) -> int:
        """Only the points of one step overlap, so that two stages are enough."""
        return 0

    @property
    def overlaps(self) -> bool:
        return self.overlap

    @property
    def registers(self) -> int:
        """Its tile's inputs are added up in some, and lone warps load more of them ahead."""
        return super().registers + self.depth // 4 + (8 * (self.outputs - 2) if self.relay else 64)

    @cached_property
    def _more_per_point(self) -> tuple[float, float]:
        """Than a plain tap has: the inputs that it reads, and the outputs that it adds to."""
        reads, adds = (np.count_nonzero(m) / self.axis.points for m in (self.axis.b, self.axis.a))
        return reads - 1, adds - 1

    @property
    def instructions(self) -> float:
        reads, adds = self._more_per_point
        each_read = self.depth / 2 + self.depth / 8  # additions, and loads of four
        return super().instructions + reads * each_read + adds * self.columns / 2

    def cycles(self, gpu: Gpu) -> tuple[float, float]:
        arithmetic, shared = super().cycles(gpu)
        return arithmetic, shared + self._more_per_point[0] * self.rows * self.depth * 4 / 128

    def _point(self, k: Launch, point: int, inputs: Memory, row: Expr) -> Memory:
        """The thread's values of it, in one of its two rows."""
        factors, given = self.axis.b[point], []
        for j in np.flatnonzero(factors).tolist():
            further, plane = divmod(j, self.planes)
            at = plane * self.plane_size + (8 * row + further * self.axis.residues) * self.pitch
            given.append(self.own_values(k, inputs + at))
        return transformed(k, factors[None, factors != 0], given, self.depth // 4)

    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        inputs, shares = self.own_inputs(k, inputs), self.axis.a.T.tolist()
        for point in shifts:
            words, factors = self.operands(k, partial(self._point, k, point, inputs), weights)
            lines = self.lines_of(weights, point)
            if not self.relay:
                self.multiply_by_warps(k, sums, words, factors, lines, shares[point])
                k.invoke("keep_order")  # or the points' inputs would all be held at once
                continue
            if self.overlap and point > 0:
                k.invoke("keep_order")
                self.add_step(k, sums, shares[point - 1])
            self.start_step(k, sums, words, factors, lines)
            if not self.overlap or point == shifts[-1]:
                self.add_step(k, sums, shares[point])

    def drain(self, k: Launch, sums: Memory) -> None:
        pass

    def results(self, k: Launch, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        """In place of a slice, it yields which of the tile's outputs the sums are."""
        with k.unrolled(self.outputs) as output:
            for _, row, column, values in super().results(k, sums + output * self.count):
                yield output, row, column, values
