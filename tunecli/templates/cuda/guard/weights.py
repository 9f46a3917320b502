"""From a layer's weights, the guard's three `ChannelWeights` for each input channel.

    for each output and input channel:   the energy of its taps
    twice:  for each output channel:     the factor that brings its energies to a mean of 1
            for each input channel:      the least, mean and greatest energy, with those factors

Weights that are an output channel's size times an input channel's then come out even, as with
inputs in mixed units and a folded batch norm. Energies are in float64.
"""

import math
from operator import add

from tunecli.ops.conv.layer import Layer
from tunecli.templates import guard
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.guard import ChannelWeights
from tunecli.templates.tir import Expr, Memory, ravel, round_up

VECTOR = 4
_LEAST_NORMAL = 2.0**-126
_HAND_MADE, _LEARNED, _EXTREME = 0, 1, 2  # the kinds of weight; a group has its highest


class Weighing:
    """Emits the launches that pack the channel weights."""

    def __init__(self, frame: Frame, layer: Layer) -> None:
        self.frame, self.layer = frame, layer
        self.channels = round_up(layer.in_channels, VECTOR)
        self._pairs = [layer.groups, layer.out_channels, layer.in_channels]
        pairs, columns = math.prod(self._pairs), layer.groups * layer.out_channels
        self._energies = frame.reserve("energies", "float64", pairs)
        self._kinds = frame.reserve("kinds", "int32", pairs)
        self._factors = frame.reserve("factors", "float64", columns)
        self._column_kinds = frame.reserve("column_kinds", "int32", columns)
        size = layer.groups * len(ChannelWeights._fields) * self.channels
        self._found = frame.reserve("channel_weights", "float32", size, "packed")
        self._outs = round_up(layer.out_channels, 8)
        self._sizes = frame.reserve("output_sizes", "float32", layer.groups * self._outs, "packed")
        self._sum_taps()
        for again in False, True:
            self._weigh_outputs(again)
            self._weigh_inputs()
        self._coherences = frame.reserve("coherences", "float32", columns)
        self._most_coherent = frame.reserve("most_coherent", "float32", layer.groups, "packed")
        self._find_coherences()

    def coherence(self, k: Launch, group: Expr) -> Expr:
        """See `guard.lower_for_coherence`."""
        return k.read(k.memory(self._most_coherent), group)

    def rows(self, k: Launch, group: Expr) -> ChannelWeights:
        """Where the group's are. Each row is padded with zeros to whole vectors."""
        count = len(ChannelWeights._fields)
        first = k.memory(self._found) + group * count * self.channels
        return ChannelWeights(*(first + row * self.channels for row in range(count)))

    def output_sizes(self, k: Launch, group: Expr) -> Memory:
        """The root mean square of each output channel's weights, over the typical ones."""
        return k.memory(self._sizes) + group * self._outs

    def _sum_taps(self) -> None:
        layer = self.layer
        with self.frame.each("energies", self._pairs, packing=True) as (k, (group, out, c)):
            energy, kind = k.variable(_wide(k, 0)), k.variable(_HAND_MADE, "kind")
            with k.loop(layer.taps) as tap:
                taps = k.unravel(tap, [window.kernel for window in layer.windows])
                w = k.let(k.read(k.memory(layer.w.name), layer.w.at(out, group, c, taps)))
                energy.value += w.astype("float64") * w.astype("float64")
                own = k.select(guard.is_hand_made(k, w), _HAND_MADE, _LEARNED)
                kind.value = k.max(kind.value, k.select(guard.is_moderate(k, w), own, _EXTREME))
            at = ravel([group, out, c], self._pairs)
            k.write(k.memory(self._energies), at, energy.value)
            k.write(k.memory(self._kinds), at, kind.value)

    def _weigh_outputs(self, again: bool) -> None:
        """A warp for each output channel. The factor of one without weights is 0."""
        groups, outs, ins = self._pairs
        with self.frame.each("factors", [groups, outs, 32], packing=True) as (k, at):
            group, out, lane = at
            total, kind = k.variable(_wide(k, 0)), k.variable(_HAND_MADE, "kind")
            with k.strided(lane, 32, ins) as c:
                pair = k.let(ravel([group, out, c], self._pairs))
                energy = k.read(k.memory(self._energies), pair)
                if again:
                    typical = k.let(k.read(self.rows(k, group).typical, c).astype("float64"))
                    energy = _ratio(k, energy, typical * typical)
                total.value += energy
                kind.value = k.max(kind.value, k.read(k.memory(self._kinds), pair))
            factor = _ratio(k, _wide(k, ins), k.across_lanes(total.value, 32, add))
            highest, column = k.across_lanes(kind.value, 32, k.max), group * outs + out
            k.write(k.memory(self._factors), column, factor)
            k.write(k.memory(self._column_kinds), column, highest)
            size = k.pure("float64", "sqrt", _ratio(k, _wide(k, 1), factor)).astype("float32")
            k.write(self.output_sizes(k, group), out, k.max(size, k.number(_LEAST_NORMAL)))

    def _weigh_inputs(self) -> None:
        """A warp for each input channel."""
        groups, outs, ins = self._pairs
        with self.frame.each("weights", [groups, self.channels, 32], packing=True) as (k, at):
            group, c, lane = at
            zero = _wide(k, 0)
            total, most, used = (k.variable(zero) for _ in range(3))
            least, kind = k.variable(_wide(k, math.inf)), k.variable(_HAND_MADE, "kind")
            with k.strided(lane, 32, outs) as out:
                column = k.let(group * outs + out)
                factor = k.let(k.read(k.memory(self._factors), column))
                kind.value = k.max(kind.value, k.read(k.memory(self._column_kinds), column))
                with k.when(k.all(factor > zero, c < ins)):
                    energy = k.let(k.read(k.memory(self._energies), column * ins + c) * factor)
                    total.value += energy
                    used.value += _wide(k, 1)
                    least.value, most.value = k.min(least.value, energy), k.max(most.value, energy)
            mean = _ratio(k, *(k.across_lanes(v.value, 32, add) for v in (total, used)))
            lowest = k.min(k.across_lanes(least.value, 32, k.min), mean)
            highest = k.across_lanes(kind.value, 32, k.max)
            found = (
                k.select(highest == _LEARNED, lowest, zero),
                # An extreme weight makes every energy NaN, so not even an empty window is spared.
                k.select(highest == _EXTREME, _wide(k, math.nan), mean),
                k.across_lanes(most.value, 32, k.max),
            )
            for row, energy in zip(self.rows(k, group), found, strict=True):
                k.write(row, c, k.pure("float64", "sqrt", energy).astype("float32"))

    def _find_coherences(self) -> None:
        """A warp for each output channel's coherence, then one for each group's greatest."""
        layer, (groups, outs, ins) = self.layer, self._pairs
        with self.frame.each("coherences", [groups, outs, 32], packing=True) as (k, at):
            group, out, lane = at
            by_tap, whole, apart = (k.variable(_wide(k, 0)) for _ in range(3))
            with k.loop(layer.taps) as tap:
                taps = k.unravel(tap, [window.kernel for window in layer.windows])
                total = k.variable(_wide(k, 0))
                with k.strided(lane, 32, ins) as c:
                    w = k.read(k.memory(layer.w.name), layer.w.at(out, group, c, taps))
                    typical = k.read(self.rows(k, group).typical, c)
                    w = _ratio(k, w.astype("float64"), typical.astype("float64"))
                    total.value += w
                    apart.value += w * w
                own = k.let(k.across_lanes(total.value, 32, add))
                by_tap.value += own * own
                whole.value += own
            together = guard.coherent_energy(k, by_tap.value, whole.value)
            coherence = _ratio(k, together, k.across_lanes(apart.value, 32, add))
            k.write(k.memory(self._coherences), group * outs + out, coherence.astype("float32"))
        with self.frame.each("most_coherent", [groups, 32], packing=True) as (k, (group, lane)):
            most = k.variable(k.number(0))
            with k.strided(lane, 32, outs) as out:
                most.value = k.max(
                    most.value, k.read(k.memory(self._coherences), group * outs + out)
                )
            k.write(k.memory(self._most_coherent), group, k.across_lanes(most.value, 32, k.max))


def _wide(k: Launch, value: float) -> Expr:
    return k.const(float(value), "float64")


def _ratio(k: Launch, a: Expr, b: Expr) -> Expr:
    """a / b, or 0 unless b is positive."""
    return k.let(k.select(b > _wide(k, 0), a / b, _wide(k, 0)))
