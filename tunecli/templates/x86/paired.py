"""Winograd's convolution, with Winograd's inner product in its matrix products.

    x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) − x₀x₁ − w₀w₁

The last two terms belong to one row or one column, so they cost next to nothing. That trades a
multiply-add for two additions, which AMD's cores run in pipes of their own. Of every four steps
two are paired, and that keeps all four pipes about equally busy.

Adding an x to a w loses the smaller one's digits, so both are first brought to the same size, by
powers of two: each input channel's weights, each output channel's, and at run time each row of V.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tunecli.core.machine import Cpu
from tunecli.ops.layer import Layer
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86 import costs, winograd_space
from tunecli.templates.x86.algorithm import LayerTemplate, flattened
from tunecli.templates.x86.frame import Frame, Function
from tunecli.templates.x86.multiply import RegisterTile, unrolled
from tunecli.templates.x86.winograd import Winograd
from tunecli.templates.x86.winograd_product import Product

_RUN = 4  # steps, of which the first two are paired
_LEAST_PRODUCT = 32 * 128  # steps × output channels, to pay for scaling a row
_ONE = 1 << 23  # in a float32's exponent


def _magnitude(f: Function, values: Expr) -> Expr:
    """As integers, which order like the floats, with NaN on top."""
    bits = f.bits_as(values, "int32")
    return bits & f.like(0x7FFFFFFF, bits)


def _scales(f: Function, magnitude: Expr) -> tuple[Expr, Expr]:
    """The power of two just below a magnitude, or zero for zero, and its reciprocal."""
    number = partial(f.like, vector=magnitude)
    power = f.let(f.min(f.max(magnitude & number(255 * _ONE), number(_ONE)), number(253 * _ONE)))
    scale = f.select(magnitude > number(0), power, number(0))
    return f.let(f.bits_as(scale, "float32")), f.let(
        f.bits_as(number(254 * _ONE) - power, "float32")
    )


def _sign(f: Function, step: Expr) -> Expr:
    """Negating both x₀ and w₀ changes no product, but keeps x₀x₁ from adding up if x has a mean.

    The parity of the step's bits alternates along the sum, and also within each lane of a vector.
    """
    odd = f.mod(f.intrinsic("llvm.ctpop", f.index(step)), 2)
    return f.cast(1 - 2 * f.select(f.mod(step, _RUN) < 1, odd, 0), "float32")


class _PairedProduct(Product):
    plan: "Paired"

    def run(self, point: Expr, start: Expr, stop: Expr, restart: Expr) -> None:
        f, plan = self.f, self.plan
        self._own = plan.scales(f, self._weight_of(point))
        self._rows = f.memory(plan.region("rows"))
        with f.loop(self.row_tiles * plan.rows, name="slot") as slot:
            at = slot * plan.tile_size + (point + plan.shift) * plan.lanes
            self._balance(self.work + f.let(at), self._rows + 2 * slot)
        super().run(point, start, stop, restart)

    def _balance(self, row: Memory, notes: Memory) -> None:
        """Scale a row of V in place. Note the scale, and its sum of x₀x₁."""
        f, plan, lanes = self.f, self.plan, self.plan.lanes

        def vectors() -> Iterator[tuple[Expr, Expr]]:
            for vector in unrolled(f, plan.terms * plan.in_vectors, 4):
                at = f.let(vector * plan.slots * lanes)
                yield at, f.load(row, at, lanes) * f.load(self._own, vector * lanes, lanes)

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
        f.store(notes, 1, f.lane_sum(f.shuffle([products.value], range(0, lanes, _RUN))))

    def _steps(
        self,
        count: Expr,
        tiles: Sequence[RegisterTile],
        operands: Callable[[Expr], list[tuple[Callable, Callable]]],
    ) -> None:
        with self.f.loop(self.f.div(count, _RUN), name="run") as run:
            tiles[0].paired_step(*operands(run * _RUN)[0], *operands(run * _RUN + 1)[0])
            for step in range(2, _RUN):
                tiles[0].step(*operands(run * _RUN + step)[0])

    def _complete(self, tile: RegisterTile, row_tile: Expr, column: Expr, chunk: Expr) -> None:
        f, plan, lanes = self.f, self.plan, self.plan.lanes
        rows = self._rows + f.let(2 * row_tile * plan.rows)
        columns = self._own + f.let((plan.terms * plan.in_vectors + 2 * column) * lanes)
        with f.when(chunk >= plan.chunks - 1):
            for (r, j), total in tile.sums.items():
                scale, products = (f.splat(f.read(rows, 2 * r + n), lanes) for n in (0, 1))
                own_scale, own_products = (
                    f.load(columns, (2 * j + n) * lanes, lanes) for n in (0, 1)
                )
                total.value = (total.value - own_products - products) * own_scale * scale


class Paired(Winograd):
    paired = True
    product = _PairedProduct

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        if not costs.has_adders(cpu):
            return "this CPU adds in the pipes that multiply"
        if layer.groups > 1 or layer.in_channels % _RUN or not layer.constant_weights:
            return f"it needs constant weights, one group, and input channels in {_RUN}s"
        if layer.in_channels < 16 or layer.weights < _LEAST_PRODUCT:
            return "its matrix products would be too small"
        return winograd_space.declines(cls, layer, cpu)

    @classmethod
    def prepared(cls, layer: Layer) -> Layer:
        return flattened(layer)

    @property
    def _scale_vectors(self) -> int:
        return self.terms * self.in_vectors + 2 * self.columns

    def scales(self, f: Function, point: Expr) -> Memory:
        """A point's scale for each step; then for each column, its scale and its sum of w₀w₁."""
        return f.memory(self.region("scales")) + f.let(point * self._scale_vectors * self.lanes)

    def reserve(self, frame: Frame) -> None:
        super().reserve(frame)
        size = self.distinct_points * self._scale_vectors * self.lanes
        frame.reserve(self.region("scales"), "float32", size, "packed")
        frame.reserve(self.region("rows"), "float32", 2 * self.block * self.rows, "private")

    def finish_packing(self, f: Function) -> None:
        with f.parallel(), f.each([self.distinct_points]) as (point,):
            scales, in_vectors = self.scales(f, point), self.terms * self.in_vectors
            with f.loop(in_vectors) as vector:
                f.store(scales, vector * self.lanes, f.splat(0, self.lanes, "float32"))
            with f.loops([self.terms, self.layer.in_channels]) as (term, c):
                weights = partial(self._weights, f, point, term * self.layer.in_channels + c)
                sign = _sign(f, term * self.layer.in_channels + c)
                scale = self._shrink(f, weights, self.columns, sign)
                f.store(scales, term * self.in_vectors * self.lanes + c, f.shuffle([scale], [0]))
            with f.loop(self.columns) as column:
                weights = partial(self._weights, f, point, column=column)
                own = scales + f.let((in_vectors + 2 * column) * self.lanes)
                f.store(own, 0, self._shrink(f, weights, self.steps))
                products = f.variable(f.splat(0, self.lanes, "float64"))
                with f.loop(self.steps // _RUN) as run:
                    a, b = (f.load(weights(run * _RUN + n), 0, self.lanes) for n in (0, 1))
                    products.value += f.cast(a, "float64") * f.cast(b, "float64")
                f.store(own, self.lanes, products.value)

    def _weights(self, f: Function, point: Expr, step: Expr, column: Expr) -> Memory:
        within = f.mod(column, self.vectors)
        width = f.min(self.columns - (column - within), self.vectors)
        at = self.panel_start(point, 0, column - within) + (step * width + within) * self.lanes
        return f.memory(self.region("points")) + f.let(at)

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
            f.store(place := weights(i), 0, f.load(place, 0, self.lanes) * inverse)
        return scale


class PairedTemplate(LayerTemplate):
    name = "x86.paired"
    algorithm = Paired
    effective = True
