"""Winograd's inner product, for a float32 matrix product with constant weights.

    x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) − x₀x₁ − w₀w₁

The last two terms belong to one row or one column, so they cost next to nothing. That trades a
multiply-add for two additions, which AMD's cores run in pipes of their own. Of every four steps
two are paired, and that keeps all four pipes about equally busy.

Adding an x to a w loses the smaller one's digits, so both are first brought to a root mean square
of about 1, by powers of two: each step's weights, each column's, and at run time each row.

A sum then rounds as if every x had met a weight of 1. That is too much where a row's large inputs
all meet tiny weights, as with sparse inputs, dead channels or pruning. So a row is paired only if
it is *spread* over more steps than a column has such weights. The spread is Σ min(x², 1), in which
no step counts for more than one. A register tile with any other row takes the plain steps, on the
same scaled numbers, and so do all for hand-made weights.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

from tunecli.core.machine import Cpu
from tunecli.templates import guard
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up
from tunecli.templates.x86.emit.frame import Function
from tunecli.templates.x86.emit.multiply import Loader, RegisterTile, panel_cycles
from tunecli.templates.x86.winograd.scales import Balance, ratio

Weights = Callable[[Expr, Expr], Memory]  # the vector of a step and a column
# A row's vectors: each one's number, its values, and how to keep them once they are scaled.
Row = Iterator[tuple[Expr, Expr, Callable[[Expr], None]]]

RUN = 4  # steps, of which the first two are paired
UNROLLED = 2  # vectors of a `Row`, in each turn of its loop
REGISTERS = {"spare": 4, "held": 2}  # beside the sums, as `add_register_tile` counts them
# Paired sums round a little more than plain ones, and more again where the numbers are uneven.
USUAL_ROUNDING, MOST_ROUNDING = 1.5, 3

_NEGLIGIBLE = 1e-4  # a weight's square, over its column's mean
_SMALL = 0.3  # the same, times the slack: a sum may not consist of such weights alone
_MOST_SMALL = 0.5  # of the weights, or else no row is paired
_SPARE_SPREAD = 0.01  # of the steps: so much of a row surely meets weights that count
_CROSSING_PENALTY = 0.15  # on a row's Σ(x₀x₁)², times the slack
_MOST_EXPONENT = 60  # of a row's scale


def pays(cpu: Cpu) -> bool:
    """Whether two vector additions can start in the same cycle as two multiply-adds."""
    return cpu.machine.arch.startswith("znver") and cpu.machine.arch not in ("znver1", "znver2")


def step_cycles(rows: int, columns: int, vectors: int) -> float:
    """One step of a row tile across all its panels, on average."""
    panels = ceil_div(columns, vectors)
    loads = panels * (rows + vectors)
    # A run's three multiply-adds wait for one another, and its loads keep both ports busy.
    least = max(3 * panels, loads / 2) * 1.15
    return max(0.8 * panel_cycles(rows, columns, vectors) + 0.03 * loads, least)


def row_cycles(vectors: float) -> float:
    """To scale and judge a row of so many vectors."""
    return 25 + 3 * vectors


def add_run(
    tile: RegisterTile, operands: Callable[[int], tuple[Loader, Loader]], paired: bool
) -> None:
    """RUN steps. `operands` gives a step's loaders of rows and vectors."""
    if paired:
        tile.paired_step(*operands(0), *operands(1))
    for step in range(2 * paired, RUN):
        tile.step(*operands(step))


@dataclass(frozen=True)
class Pairing:
    """Of one matrix of weights. Its sum is `terms` runs of `channels`, each padded to vectors.

    Its `scales` hold one for each step; for each column, its scale and its sum of w₀w₁; and last
    the spread that a row needs. A register tile's `notes` hold 1 if it is paired, or else 0; then
    for each row, its scale and its sum of x₀x₁.
    """

    terms: int
    channels: int
    columns: int  # of vectors
    lanes: int
    rows: int  # of a register tile
    slack: float  # how many times a plain sum's squared error the tolerance has room for

    @property
    def steps(self) -> int:
        return self.terms * self.channels

    @property
    def vectors(self) -> int:
        return self.terms * ceil_div(self.channels, self.lanes)

    @property
    def scales_size(self) -> int:
        return (self.vectors + 2 * self.columns + 1) * self.lanes

    @property
    def notes_size(self) -> int:
        return 1 + 2 * self.rows

    @property
    def factors_size(self) -> int:
        """Of the float64 memory that `pack` works in."""
        return Balance.size(self.steps, self.columns, self.lanes)

    def _of_column(self, scales: Memory, column: Expr) -> Memory:
        return scales + (self.vectors + 2 * column) * self.lanes

    def _needed_spread(self, scales: Memory) -> Memory:
        return self._of_column(scales, self.columns)

    # At bind

    def pack(self, f: Function, weights: Weights, scales: Memory, factors: Memory) -> None:
        """Scale the weights in place, and find how spread a row must be for them."""
        lanes, zero = self.lanes, f.splat(0, self.lanes, "float32")

        def size(step: Expr, column: Expr) -> Expr:
            """A NaN or Inf counts as 1, so that it stays what it is, and where."""
            w = f.abs(f.load(weights(step, column), 0, lanes))
            return f.cast(f.select(w < f.like(math.inf, w), w, f.like(1, w)), "float64")

        # By sizes rather than energies, so that a few large weights do not decide for all.
        balance = Balance(f, size, self.steps, self.columns, lanes, factors)
        balance.find(rounds=2)
        live = self._scale_steps(f, balance, scales)
        wide_zero = f.like(0, zero, "float64")
        negligible, learned = f.variable(zero), f.variable(f.like(0, zero, "int32"))
        small, total = f.variable(wide_zero), f.variable(wide_zero)
        with f.loop(self.columns) as column:
            energy = f.variable(wide_zero)
            with f.loop(self.steps) as step:
                w = f.let(size(step, column) * balance.of_step(step))
                energy.value = f.fma(w, w, energy.value)
                given = f.let(f.load(weights(step, column), 0, lanes))
                learned.value |= f.cast(f.tirx.Not(guard.is_hand_made(f, given)), "int32")
            mean = f.let(ratio(f, energy.value, f.cast(live, "float64")))
            counts = self._scale_column(f, weights, column, balance, mean, live, scales)
            negligible.value = f.larger(counts[0], negligible.value)
            # Small weights matter to the error of the whole output, so large columns count more.
            small.value = f.fma(f.cast(counts[1], "float64"), mean, small.value)
            total.value += mean
        usual_small = ratio(f, *(f.let(f.across(each.value, add)) for each in (small, total)))
        most_negligible = f.across(negligible.value, f.larger)
        needed = self._spread_for(f, most_negligible, f.cast(usual_small, "float32"), live)
        never = f.const(math.inf, "float32")
        needed = f.select(f.any_lane(learned.value), f.shuffle([needed], [0]), never)
        f.write(self._needed_spread(scales), 0, needed)

    def _spread_for(self, f: Function, negligible: Expr, small: Expr, live: Expr) -> Expr:
        """What a row needs, where a column has so many such weights among its `live` steps."""
        chance = math.erf(math.sqrt(_SMALL / self.slack / 2))  # that a normal weight is small
        beyond_chance = (small - live * f.like(chance, live)) * f.like(1 / (1 - chance), live)
        needed = f.larger(beyond_chance, negligible) + f.like(_SPARE_SPREAD * self.steps, live)
        even = small < live * f.like(_MOST_SMALL, live)
        return f.select(even, needed, f.like(math.inf, live))

    def _scale_steps(self, f: Function, balance: Balance, scales: Memory) -> Expr:
        """Make the steps' factors powers of two. Gives the count of steps that have weights."""
        zero = f.splat(0, self.lanes, "float32")
        live = f.variable(zero)
        with f.loop(self.vectors) as vector:
            f.store(scales, vector * self.lanes, zero)
        with f.loops([self.terms, self.channels]) as (term, c):
            step = f.let(term * self.channels + c)
            factor = f.let(_nearest_power(f, balance.of_step(step), _MOST_EXPONENT))
            sign = f.splat(_sign(f, step), self.lanes)
            balance.set_step(step, factor * sign)
            scale = f.let(f.cast(ratio(f, sign, factor), "float32"))
            f.store(scales, term * round_up(self.channels, self.lanes) + c, f.shuffle([scale], [0]))
            live.value += f.select(f.abs(scale) > zero, f.like(1, zero), zero)
        return live.value

    def _scale_column(
        self,
        f: Function,
        weights: Weights,
        column: Expr,
        balance: Balance,
        mean: Expr,
        live: Expr,
        scales: Memory,
    ) -> tuple[Expr, Expr]:
        """Gives its counts of negligible and of small weights. `mean` is its mean square."""
        lanes, zero, one = self.lanes, f.like(0, live), f.like(1, live)
        scale = f.let(_nearest_power(f, f.intrinsic("llvm.sqrt", mean), 2 * _MOST_EXPONENT))
        inverse = f.let(ratio(f, f.like(1, scale), scale))
        scaled_mean = f.let(f.cast(mean * inverse * inverse, "float32"))
        levels = _NEGLIGIBLE, _SMALL / self.slack
        below = [f.variable(live - f.like(self.steps, live)) for _ in levels]  # not the dead steps
        with f.loop(self.steps) as step:
            place = weights(step, column)
            w = f.cast(f.load(place, 0, lanes), "float64") * balance.of_step(step) * inverse
            f.store(place, 0, w := f.let(f.cast(w, "float32")))
            for count, level in zip(below, levels, strict=True):
                count.value += f.select(w * w < scaled_mean * f.like(level, w), one, zero)
        products, crossing = f.variable(f.like(0, scale)), f.variable(zero)
        with f.loop(self.steps // RUN) as run:
            a, b = (f.let(f.load(weights(run * RUN + n, column), 0, lanes)) for n in (0, 1))
            products.value += f.cast(a, "float64") * f.cast(b, "float64")
            crossing.value = f.fma(a * b, a * b, crossing.value)
        own, infinity = self._of_column(scales, column), f.like(math.inf, zero)
        finite = crossing.value < infinity
        f.store(own, 0, scale)
        f.store(own, lanes, f.select(finite, f.cast(products.value, "float32"), zero))
        # A large w₀w₁ drowns the column's other weights.
        drowned = crossing.value > live * f.like(self.slack / 2, live)
        return f.select(finite, below[0].value, infinity), f.select(drowned, live, below[1].value)

    # In each call

    def balance(
        self, f: Function, row: Callable[[Expr], Row], count: Expr, scales: Memory, notes: Memory
    ) -> None:
        """Scale a register tile's first `count` rows. Each is read twice, and kept once."""
        zero, one = f.const(0, "float32"), f.const(1, "float32")

        def vectors(r: Expr) -> Row:
            for number, x, keep in row(r):
                yield number, f.let(x * f.load(scales, number * self.lanes, self.lanes)), keep

        # In two loops, so that the rows' long chains of latencies overlap.
        with f.loop(count, name="row") as r:
            f.write(notes, 1 + 2 * r, self._mean_energy(f, vectors(r)))
        paired, needed = f.variable(one), f.let(f.read(self._needed_spread(scales)))
        with f.loop(count, name="row") as r:
            spread = self._scale_row(f, vectors(r), notes + 1 + 2 * r)
            paired.value = f.select(spread > needed, paired.value, zero)
        f.write(notes, 0, paired.value)
        with f.when(paired.value < one), f.loop(count) as r:
            f.write(notes, 2 + 2 * r, zero)

    def _mean_energy(self, f: Function, vectors: Row) -> Expr:
        zero = f.splat(0, self.lanes, "float32")
        energies = [f.variable(zero) for _ in range(UNROLLED)]  # in turns, to hide their latency
        for (_, x, _), energy in zip(vectors, itertools.cycle(energies)):
            energy.value = f.fma(x, x, energy.value)
        total = f.lane_sum(reduce(add, (energy.value for energy in energies)))
        return total * f.like(1 / self.steps, total)

    def _scale_row(self, f: Function, vectors: Row, notes: Memory) -> Expr:
        """Gives its spread, less a penalty for large x₀x₁, whose sum would round too much.

        The row's notes begin with its mean energy.
        """
        lanes, zero = self.lanes, f.splat(0, self.lanes, "float32")
        mean = f.let(f.read(notes))
        scale, inverse = _root_and_inverse(f, f.splat(mean, lanes))
        products, spread, crossing = (f.variable(zero) for _ in range(3))
        for _, given, keep in vectors:
            keep(x := f.let(given * inverse))
            product = f.let(x * f.shuffle([x], [lane ^ 1 for lane in range(lanes)]))
            products.value += product
            crossing.value = f.fma(product, product, crossing.value)
            capped = f.min(f.bits_as(f.abs(x), "int32"), f.bits_as(f.like(1, x), "int32"))
            capped = f.let(f.bits_as(capped, "float32"))
            spread.value = f.fma(capped, capped, spread.value)
        penalty = f.like(-_CROSSING_PENALTY / self.slack, zero)
        found = f.variable(f.lane_sum(f.fma(crossing.value, penalty, spread.value)))
        f.store(notes, 0, f.shuffle([scale], [0]))
        f.store(notes, 1, f.lane_sum(f.shuffle([products.value], range(0, lanes, RUN))))
        in_range = f.all(mean > f.like(0, mean), mean < f.like(4.0**_MOST_EXPONENT, mean))
        with f.when(f.tirx.Not(in_range)):
            # A row of zeros is exact with a scale of zero, so it need not hold up its tile.
            blank = f.abs(found.value) + mean <= f.like(0, mean)
            f.store(notes, 0, f.select(blank, f.like(0, mean), f.read(notes)))
            found.value = f.select(blank, f.like(2 * self.steps, mean), f.like(0, mean))
        return found.value

    def branches(self, f: Function, notes: Memory) -> Iterator[bool]:
        """Whether the register tile with these notes is paired."""
        return f.branches(f.read(notes) > f.const(0, "float32"))

    def complete(
        self, f: Function, tile: RegisterTile, notes: Memory, scales: Memory, column: Expr
    ) -> None:
        """Turn whole sums into the products. `column` is the tile's first."""
        own, lanes = self._of_column(scales, f.let(column)), self.lanes
        paired = f.splat(f.read(notes), lanes)
        for j in tile.vectors:
            w_scale = f.let(f.load(own, 2 * j * lanes, lanes))
            ww = f.let(f.load(own, (2 * j + 1) * lanes, lanes) * paired)
            for r in tile.rows:
                x_scale, xx = (f.splat(f.read(notes, 2 * r + n), lanes) for n in (1, 2))
                total = tile.sums[r, j]
                total.value = (total.value - ww - xx) * (x_scale * w_scale)


def _nearest_power(f: Function, value: Expr, most_exponent: int) -> Expr:
    """Of two, to a float64 that is not negative. Zero stays zero."""
    least, most = (f.like(2.0**exponent, value) for exponent in (-most_exponent, most_exponent))
    value = f.let(value)
    bits = f.bits_as(f.smaller(f.larger(value * f.like(math.sqrt(2), value), least), most), "int64")
    power = f.bits_as(bits & f.like(0x7FF << 52, bits), "float64")
    return f.select(value > f.like(0, value), power, value)


def _root_and_inverse(f: Function, energy: Expr) -> tuple[Expr, Expr]:
    """The power of two that is nearest to a float32's root, and its reciprocal."""
    least, most = (f.like(4.0**exponent, energy) for exponent in (-_MOST_EXPONENT, _MOST_EXPONENT))
    bits = f.let(f.bits_as(f.smaller(f.larger(energy, least), most), "int32"))
    # The exponent e is stored as e + 127 from bit 23 on, and the root's is (e + 1) // 2.
    root = f.let(((bits >> f.like(24, bits)) + f.like(64, bits)) << f.like(23, bits))
    inverse = f.like(254 << 23, bits) - root
    return f.let(f.bits_as(root, "float32")), f.let(f.bits_as(inverse, "float32"))


def _sign(f: Function, step: Expr) -> Expr:
    """Negating both x₀ and w₀ changes no product, but keeps x₀x₁ from adding up if x has a mean.

    The parity of the step's bits alternates along the sum, and also within each lane of a vector.
    """
    odd = f.mod(f.intrinsic("llvm.ctpop", f.index(step)), 2)
    return f.cast(1 - 2 * f.select(f.mod(step, RUN) < 1, odd, 0), "float64")
