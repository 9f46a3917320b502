"""Winograd's inner product, for a float32 matrix product with constant weights.

    x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) − x₀x₁ − w₀w₁

The last two terms belong to one row or one column, so they cost next to nothing. That trades a
multiply-add for two additions, which AMD's cores run in pipes of their own. Of every four steps
two are paired, and that keeps all four pipes about equally busy.

Adding an x to a w loses the smaller one's digits, so both are first brought to the same size, by
powers of two: each column's weights, each step's, and at run time each row of inputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tunecli.core.machine import Cpu
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.multiply import Loader, RegisterTile, panel_cycles, unrolled

RUN = 4  # steps, of which the first two are paired
REGISTERS = {"spare": 4, "held": 2}  # beside the sums, as `add_register_tile` counts them
_ONE = 1 << 23  # in a float32's exponent


def pays(cpu: Cpu) -> bool:
    """Whether two vector additions can start in the same cycle as two multiply-adds."""
    return cpu.machine.arch.startswith("znver") and cpu.machine.arch not in ("znver1", "znver2")


def step_cycles(rows: int, columns: int, vectors: int) -> float:
    """One step of a row tile across all its panels, on average."""
    loads = ceil_div(columns, vectors) * (rows + vectors)
    return 0.8 * panel_cycles(rows, columns, vectors) + 0.03 * loads


def add_steps(
    f: Function, tile: RegisterTile, count: Expr, operands: Callable[[Expr], tuple[Loader, Loader]]
) -> None:
    """`count` steps, a multiple of RUN. `operands` gives a step's loaders of rows and vectors."""
    with f.loop(f.div(count, RUN), name="run") as run:
        tile.paired_step(*operands(run * RUN), *operands(run * RUN + 1))
        for step in range(2, RUN):
            tile.step(*operands(run * RUN + step))


@dataclass(frozen=True)
class Pairing:
    """Of one matrix of weights. Its sum is `terms` runs of `channels`, each padded to vectors.

    Its `scales` hold one for each step; then for each column, its scale and its sum of w₀w₁.
    A row's `notes` hold its scale and its sum of x₀x₁.
    """

    terms: int
    channels: int
    columns: int  # of vectors
    lanes: int

    @property
    def vectors(self) -> int:
        return self.terms * ceil_div(self.channels, self.lanes)

    @property
    def size(self) -> int:
        """Of the scales."""
        return (self.vectors + 2 * self.columns) * self.lanes

    def _of_column(self, scales: Memory, column: Expr) -> Memory:
        return scales + (self.vectors + 2 * column) * self.lanes

    def pack(self, f: Function, weights: Callable[[Expr, Expr], Memory], scales: Memory) -> None:
        """Scale the vectors `weights(step, column)` in place. Columns go first, so that one huge
        weight costs no other column its digits."""
        lanes, steps = self.lanes, self.terms * self.channels
        with f.loop(self.columns) as column:
            scale = self._shrink(f, lambda step: weights(step, column), steps)
            f.store(self._of_column(scales, column), 0, scale)
        with f.loop(self.vectors) as vector:
            f.store(scales, vector * lanes, f.splat(0, lanes, "float32"))
        with f.loops([self.terms, self.channels]) as (term, c):
            step = f.let(term * self.channels + c)
            scale = self._shrink(f, partial(weights, step), self.columns, _sign(f, step))
            f.store(scales, term * round_up(self.channels, lanes) + c, f.shuffle([scale], [0]))
        with f.loop(self.columns) as column:
            products = f.variable(f.splat(0, lanes, "float64"))
            with f.loop(steps // RUN) as run:
                a, b = (f.load(weights(run * RUN + n, column), 0, lanes) for n in (0, 1))
                products.value += f.cast(a, "float64") * f.cast(b, "float64")
            f.store(self._of_column(scales, column), lanes, products.value)

    def _shrink(
        self, f: Function, weights: Callable[[Expr], Memory], count: int, sign: Expr = None
    ) -> Expr:
        """Divide these vectors by their scale, and give it. With a `sign`, all lanes share one."""
        largest = f.variable(f.splat(0, self.lanes, "int32"))
        with f.loop(count) as i:
            largest.value = f.max(largest.value, _magnitude(f, f.load(weights(i), 0, self.lanes)))
        if sign is None:
            scale, inverse = _scales(f, largest.value)
        else:
            both = _scales(f, f.let(f.across(largest.value, f.max)))
            scale, inverse = (f.let(each * f.splat(sign, self.lanes)) for each in both)
        with f.loop(count) as i:
            place = weights(i)
            scaled = f.let(f.load(place, 0, self.lanes) * inverse)
            if sign is None:  # the scale carries a NaN or Inf, so that it stays in its column
                finite = _magnitude(f, scale) < f.like(255 * _ONE, largest.value)
                scaled = f.select(finite, scaled, f.like(0, scaled))
            f.store(place, 0, scaled)
        return scale

    def balance(self, f: Function, row: Memory, pitch: int, scales: Memory, notes: Memory) -> None:
        """Scale a row of inputs in place. Its vectors lie `pitch` apart."""
        lanes = self.lanes

        def vectors() -> Iterator[tuple[Expr, Expr]]:
            for vector in unrolled(f, self.vectors, 4):
                at = f.let(vector * pitch)
                yield at, f.load(row, at, lanes) * f.load(scales, vector * lanes, lanes)

        largest = f.variable(f.splat(0, lanes, "int32"))
        for _, x in vectors():
            largest.value = f.max(largest.value, _magnitude(f, x))
        scale, inverse = _scales(f, f.let(f.across(largest.value, f.max)))
        products = f.variable(f.splat(0, lanes, "float32"))
        for at, x in vectors():
            f.store(row, at, x := f.let(x * inverse))
            partners = f.shuffle([x], [lane ^ 1 for lane in range(lanes)])
            products.value = f.fma(x, partners, products.value)
        f.store(notes, 0, f.shuffle([scale], [0]))
        f.store(notes, 1, f.lane_sum(f.shuffle([products.value], range(0, lanes, RUN))))

    def complete(
        self, f: Function, tile: RegisterTile, notes: Memory, scales: Memory, column: Expr
    ) -> None:
        """Turn whole sums into the products. `notes` and `column` are the tile's first."""
        own, lanes = self._of_column(scales, f.let(column)), self.lanes
        for (r, j), total in tile.sums.items():
            x_scale, xx = (f.splat(f.read(notes, 2 * r + n), lanes) for n in (0, 1))
            w_scale, ww = (f.load(own, (2 * j + n) * lanes, lanes) for n in (0, 1))
            total.value = (total.value - ww - xx) * x_scale * w_scale


def _magnitude(f: Function, values: Expr) -> Expr:
    """As integers, which order like the floats, with NaN on top."""
    bits = f.bits_as(values, "int32")
    return bits & f.like(0x7FFFFFFF, bits)


def _scales(f: Function, magnitude: Expr) -> tuple[Expr, Expr]:
    """The power of two just below a magnitude, and its reciprocal. 0, Inf and NaN stay."""
    number = partial(f.like, vector=magnitude)
    power = f.let(f.min(f.max(magnitude & number(255 * _ONE), number(_ONE)), number(253 * _ONE)))
    ordinary = f.tirx.And(magnitude > number(0), magnitude < number(255 * _ONE))
    scale, inverse = f.select(ordinary, power, magnitude), number(254 * _ONE) - power
    return f.let(f.bits_as(scale, "float32")), f.let(f.bits_as(inverse, "float32"))


def _sign(f: Function, step: Expr) -> Expr:
    """Negating both x₀ and w₀ changes no product, but keeps x₀x₁ from adding up if x has a mean.

    The parity of the step's bits alternates along the sum, and also within each lane of a vector.
    """
    odd = f.mod(f.intrinsic("llvm.ctpop", f.index(step)), 2)
    return f.cast(1 - 2 * f.select(f.mod(step, RUN) < 1, odd, 0), "float32")
