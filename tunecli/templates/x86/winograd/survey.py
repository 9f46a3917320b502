"""The guard's first half on x86: weighing the channels, and the energies of the input's pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

from tunecli.core.machine import Cpu
from tunecli.core.sizes import larger
from tunecli.ops.conv.layer import Layer
from tunecli.templates import guard
from tunecli.templates.guard import ChannelWeights, PixelSums, Reach
from tunecli.templates.tir import Expr, Memory, Variable, ceil_div, round_up
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import unrolled
from tunecli.templates.x86.emit.vector import Lanes, lanes_of
from tunecli.templates.x86.winograd.repair import Repair
from tunecli.templates.x86.winograd.scales import Balance, ratio

BURST = 4  # vectors of a map that are summed at once, so up to three are read past its end
_LEAST_TYPICAL = 1e-37  # whose reciprocal is finite
_TOGETHER = 2  # pixels, which share the loads of the weights
_MOST_INTERLEAVED = 4  # channels that are cheaper to pull apart than to add across lanes

_VECTOR_CYCLES, _PIXEL_CYCLES = 2.5, 10  # to add a vector of channels, and to add up its lanes


def _interleaved(layer: Layer) -> bool:
    return layer.x.spatial[-1] == layer.in_channels <= _MOST_INTERLEAVED


def survey_cycles(layer: Layer, cpu: Cpu) -> float:
    """For one core."""
    lanes, pixels = lanes_of(cpu, "float32"), layer.batch * layer.groups * math.prod(layer.in_size)
    if _interleaved(layer):
        return pixels / lanes * _PIXEL_CYCLES * (1 + layer.in_channels)
    return pixels * (_PIXEL_CYCLES + _VECTOR_CYCLES * ceil_div(layer.in_channels, lanes))


class Survey:
    """Its maps, `lower` and `upper`, are [image, group, line, place along the width].

    Each line has zeros at both ends, as far as any tile reaches.
    """

    def __init__(self, layer: Layer, lanes: int, width: Reach) -> None:
        self.layer, self.lanes = layer, lanes
        self.margin = round_up(max(0, -width.inputs[0]), lanes)
        self.pitch = self.margin + round_up(larger(width.last_input + 1, layer.in_size[-1]), lanes)
        self.map_size = math.prod(layer.in_size[:-1]) * self.pitch  # of one image and group
        self._padded_channels = round_up(layer.in_channels, lanes)
        self._columns = ceil_div(layer.out_channels, lanes)

    def memory(self, f: Function, role: str) -> Memory:
        return f.memory(self.layer.region(role))

    def reserve(self, frame: Frame) -> None:
        layer, lanes, region = self.layer, self.lanes, self.layer.region
        channels = layer.groups * layer.in_channels
        frame.reserve(region("energies"), "float64", channels * self._columns * lanes, "shared")
        frame.reserve(region("kinds"), "int32", layer.groups * self._columns, "shared")
        factors = Balance.size(layer.in_channels, self._columns, lanes)
        frame.reserve(region("factors"), "float64", factors, "shared")
        size = layer.groups * len(ChannelWeights._fields) * self._padded_channels
        frame.reserve(region("channel_weights"), "float32", size, "packed")
        frame.reserve(region("coherences"), "float32", layer.groups, "packed")
        frame.reserve(region("panel_coherences"), "float32", layer.groups * self._columns, "shared")
        frame.reserve(region("evening"), "float32", channels, "shared")  # 1 over `typical`
        frame.reserve(region("pixel_sums"), "float32", len(PixelSums._fields) * lanes**2, "private")
        for role in "lower", "upper":
            size = layer.batch * layer.groups * self.map_size + BURST * lanes
            frame.reserve(region(role), "float32", size, "shared")

    def pack_weights(self, f: Function, repair: Repair) -> None:
        """This piece's share of the weights, for `repair` too."""
        with f.each([self.layer.groups, repair.panels]) as (group, panel):
            kind = f.variable(f.splat(0, self.lanes, "int32"))
            with f.loops([self.layer.in_channels, repair.vectors]) as (c, vector):
                column = f.let(panel * repair.vectors + vector)
                repair.pack_vector(f, group, column, c)
                with f.when(column < self._columns):
                    self._sum_taps(f, repair, group, column, c, kind)
            highest = f.shuffle([f.across(kind.value, f.max)], [0])
            f.write(self.memory(f, "kinds"), group * repair.panels + panel, highest)

    def weigh_channels(self, f: Function, repair: Repair) -> None:
        """Once all the weights are packed."""
        groups, own = self.layer.groups, self.memory(f, "panel_coherences")
        with f.loop(groups) as group:  # too little work to share out
            self._weigh_channels(f, group, repair.panels)
        with f.parallel(), f.each([groups, repair.panels]) as (group, panel):
            f.write(own, group * repair.panels + panel, self._coherence(f, repair, group, panel))
        with f.loop(groups) as group:
            most = f.variable(f.const(0, "float32"))
            with f.loop(repair.panels) as panel:
                most.value = f.larger(f.read(own, group * repair.panels + panel), most.value)
            f.write(self.memory(f, "coherences"), group, most.value)

    def _coherence(self, f: Function, repair: Repair, group: Expr, panel: Expr) -> Expr:
        """See `guard.lower_for_coherence`."""
        lanes = repair.vectors * self.lanes  # the whole panel is one wide vector
        zero = f.splat(0, lanes, "float32")
        evening = self.memory(f, "evening") + group * self.layer.in_channels
        by_tap, whole, apart = (f.variable(zero) for _ in range(3))
        with f.loop(self.layer.taps) as tap:
            total, weights = (
                f.variable(zero),
                repair.weights(f, group, panel * repair.vectors, tap, 0),
            )
            with f.loop(self.layer.in_channels) as c:
                w = f.let(f.load(weights, c * lanes, lanes) * f.splat(f.read(evening, c), lanes))
                total.value += w
                apart.value = f.fma(w, w, apart.value)
            by_tap.value = f.fma(total.value, total.value, by_tap.value)
            whole.value += total.value
        each = f.let(ratio(f, guard.coherent_energy(f, by_tap.value, whole.value), apart.value))
        vectors = (
            f.shuffle([each], range(at, at + self.lanes)) for at in range(0, lanes, self.lanes)
        )
        return f.shuffle([f.across(reduce(f.larger, vectors), f.larger)], [0])

    def _energies(self, f: Function, group: Expr, c: Expr, column: Expr) -> Memory:
        at = ((group * self.layer.in_channels + c) * self._columns + column) * self.lanes
        return self.memory(f, "energies") + at

    def _sum_taps(
        self, f: Function, repair: Repair, group: Expr, column: Expr, c: Expr, kind: Variable
    ) -> None:
        """One vector's energies. `kind` becomes 1 if it is learned, and 2 or 3 if it is extreme."""
        no, learned, extreme = (f.splat(n, self.lanes, "int32") for n in (0, 1, 2))

        def taps() -> Iterator[Expr]:
            with f.loop(self.layer.taps) as tap:
                yield f.let(f.load(repair.weights(f, group, column, tap, c), 0, self.lanes))

        total = f.variable(f.splat(0, self.lanes, "float64"))
        for w in taps():
            wide = f.let(f.cast(w, "float64"))
            total.value = f.fma(wide, wide, total.value)
        f.store(self._energies(f, group, c, column), 0, total.value)
        size = f.intrinsic("llvm.sqrt", f.cast(total.value, "float32"))
        kind.value |= f.select(guard.is_moderate(f, size), no, extreme)
        with f.when(f.tirx.Not(f.any_lane(kind.value))):
            for w in taps():
                kind.value |= f.select(guard.is_hand_made(f, w), no, learned)

    def _channel_weights(self, f: Function, group: Expr) -> list[Memory]:
        """The rows of `least`, `typical` and `most`."""
        rows = range(len(ChannelWeights._fields))
        first = self.memory(f, "channel_weights") + f.let(group * len(rows) * self._padded_channels)
        return [first + row * self._padded_channels for row in rows]

    def _weigh_channels(self, f: Function, group: Expr, panels: int) -> None:
        channels, lanes = self.layer.in_channels, self.lanes

        def energy(c: Expr, column: Expr) -> Expr:
            return f.load(self._energies(f, group, c, column), 0, lanes)

        balance = Balance(f, energy, channels, self._columns, lanes, self.memory(f, "factors"))
        balance.find(rounds=2)
        kind = f.variable(f.const(0, "int32"))
        with f.loop(panels) as panel:
            kind.value = f.max(kind.value, f.read(self.memory(f, "kinds"), group * panels + panel))
        rows, zero = self._channel_weights(f, group), f.splat(0, lanes, "float64")
        for row in rows:
            f.store(row, self._padded_channels - lanes, zero)
        with f.loop(channels) as c:
            least, most = f.variable(f.like(math.inf, zero)), f.variable(zero)
            with f.loop(self._columns) as column:
                factor = f.let(balance.of_column(column))
                own = f.let(energy(c, column) * factor)
                least.value = f.smaller(f.select(factor > zero, own, least.value), least.value)
                most.value = f.larger(own, most.value)
            factor = f.let(balance.of_step(c))
            typical = f.let(f.select(factor > zero, f.like(1, zero) / factor, zero))
            least.value = f.smaller(f.across(least.value, f.smaller), typical)
            least.value = f.select(kind.value == 1, least.value, zero)
            # An extreme weight makes every energy NaN, so that not even an empty window is spared.
            typical = f.select(kind.value < 2, typical, f.like(math.nan, zero))
            found = least.value, typical, f.across(most.value, f.larger)
            for row, value in zip(rows, found, strict=True):
                f.store(row, c, f.intrinsic("llvm.sqrt", f.shuffle([value], [0])))
            size = f.larger(f.read(rows[1], c), f.const(_LEAST_TYPICAL, "float32"))
            f.write(self.memory(f, "evening"), group * channels + c, f.const(1, "float32") / size)

    def run(self, f: Function) -> None:
        """This piece's share of the maps."""
        layer, lanes = self.layer, self.lanes
        sum_pixels = self._across_pixels if _interleaved(layer) else self._across_channels
        extents = [layer.batch, layer.groups, *layer.in_size[:-1], self.pitch // lanes]
        vectors = math.prod(extents)
        with f.loop(*f.share(vectors)) as number:
            n, group, *line, vector = f.unravel(number, extents)
            first = f.let(vector * lanes - self.margin)
            count = f.let(f.select(first < 0, 0, f.min(layer.in_size[-1] - first, lanes)))
            energies = [f.variable(f.splat(0, lanes, "float32")) for _ in range(2)]
            with f.when(count > 0):
                x = f.memory(layer.x.name) + f.let(layer.x.at(n, group, 0, [*line, first]))
                sums = sum_pixels(f, x, count, self._channel_weights(f, group))
                peak = f.let(guard.marked_peak(f, sums))
                lower, upper = guard.pixel_energies(f, sums.floor, sums.energy, peak)
                coherence = f.splat(f.read(self.memory(f, "coherences"), group), lanes)
                energies[0].value = guard.lower_for_coherence(f, lower, upper, coherence)
                energies[1].value = upper
            for role, energy in zip(("lower", "upper"), energies, strict=True):
                f.store(self.memory(f, role), number * lanes, energy.value)

    def _across_pixels(self, f: Function, x: Memory, count: Expr, rows: list[Memory]) -> PixelSums:
        """The sums of `count` pixels, with one channel in a vector."""
        channels, lanes = self.layer.in_channels, self.lanes
        starts = range(0, channels * lanes, lanes)
        loaded = [f.let(f.load(x, at, Lanes(lanes, count * channels - at))) for at in starts]
        sums = PixelSums(*[f.splat(0, lanes, "float32")] * 4)
        for c in range(channels):
            weights = ChannelWeights(*(f.splat(f.read(row, c), lanes) for row in rows))
            channel = f.shuffle(loaded, range(c, channels * lanes, channels))
            sums = PixelSums(*map(f.let, guard.add_channel(f, sums, channel, weights)))
        return sums

    def _across_channels(
        self, f: Function, x: Memory, count: Expr, rows: list[Memory]
    ) -> PixelSums:
        """The same, with one pixel in a vector. The lanes of all are added up together."""
        layer, lanes, kept = self.layer, self.lanes, self.memory(f, "pixel_sums")
        zero = f.splat(0, lanes, "float32")
        with f.loop(lanes // _TOGETHER) as turn:
            pixels = [turn * _TOGETHER + n for n in range(_TOGETHER)]
            totals = [[f.variable(zero) for _ in PixelSums._fields] for _ in pixels]
            starts = [x + f.let(f.min(p, count - 1) * layer.x.spatial[-1]) for p in pixels]
            with f.when(pixels[0] < count):
                for vector in unrolled(f, self._padded_channels // lanes, 2):
                    c = f.let(vector * lanes)
                    weights = ChannelWeights(*(f.let(f.load(row, c, lanes)) for row in rows))
                    for start, own in zip(starts, totals, strict=True):
                        value = f.load(start, c, f.lanes(lanes, c, layer.in_channels))
                        sums = PixelSums(*(total.value for total in own))
                        for total, new in zip(
                            own, guard.add_channel(f, sums, value, weights), strict=True
                        ):
                            total.value = new
            for pixel, own in zip(pixels, totals, strict=True):
                for row, total in enumerate(own):
                    f.store(kept, (row * lanes + pixel) * lanes, total.value)
        found = []
        for row, how in enumerate([add, add, f.larger_size, f.larger_size]):
            vectors = [f.load(kept, (row * lanes + p) * lanes, lanes) for p in range(lanes)]
            total = f.let(_each_across(f, vectors, how))
            found.append(f.let(f.select(f.mask(Lanes(lanes, count)), total, zero)))
        return PixelSums(*found)


def _each_across(f: Function, vectors: Sequence[Expr], how: Callable[[Expr, Expr], Expr]) -> Expr:
    """Lane i is the combination of all the lanes of vector i. Each round halves the vectors."""
    lanes, span = len(vectors), 1
    while len(vectors) > 1:
        # Where bit `span` of a lane is clear, it goes on with the first of a pair.
        own = [lane + lanes * bool(lane & span) for lane in range(lanes)]
        partner = [lane ^ span for lane in own]
        pairs = [[f.let(v) for v in vectors[at : at + 2]] for at in range(0, len(vectors), 2)]
        vectors = [how(f.shuffle(pair, own), f.shuffle(pair, partner)) for pair in pairs]
        span *= 2
    return vectors[0]
