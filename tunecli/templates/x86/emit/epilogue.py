"""From a layer's sums to its outputs: the bias, the epilogue's formula and the store."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes

_LONG = 12  # instructions of a formula
_FORMULA_REGISTERS = 8  # for each vector that it works on


class Output(NamedTuple):
    """The arguments of one `Epilogue.store`, and the condition under which it is made."""

    biased: Expr
    offset: Expr
    lanes: Lanes
    exists: Expr = True


def reserve_bias(frame: Frame, layer: Layer) -> None:
    if layer.bias:
        size = round_up(layer.groups * layer.out_channels, 16)
        frame.reserve(f"{layer.bias.name}_packed", layer.sum_dtype, size, "packed")


def pack_bias(f: Function, layer: Layer) -> None:
    if bias := layer.bias:
        given, packed = f.memory(bias.name), f.memory(f"{bias.name}_packed")
        with f.each([layer.groups, layer.out_channels]) as (g, k):
            f.store(packed, g * layer.out_channels + k, f.load(given, bias.at(k, g), 1))


class Epilogue:
    """Stores vectors along the output's last axis. The residual lies as the output does.

    With `streams`, whole vectors pass the caches by, and each piece of work must call `end`.
    """

    def __init__(self, f: Function, layer: Layer, streams: bool = False) -> None:
        self._streams = streams
        self.f, self.layer, self.y = f, layer, f.memory(layer.y.name)
        self._bias = f.memory(f"{layer.bias.name}_packed") if layer.bias else None
        self._residual = f.memory(layer.residual.name) if layer.residual else None

    def bias(self, group: Expr, channel: Expr, width: int) -> Expr:
        """The bias of `width` channels from this one on; zero if the layer has none."""
        if not self._bias:
            return self.f.splat(0, width, self.layer.sum_dtype)
        return self.f.let(self.f.load(self._bias, group * self.layer.out_channels + channel, width))

    def offset(self, n: Expr, group: Expr, channel: Expr, at: Sequence[Expr]) -> Expr:
        return self.layer.y.at(n, group, channel, at)

    def prefetch(self, offset: Expr, level: int = 1) -> None:
        """The lines that `store` will need there."""
        self.f.prefetch(self.y, offset, level, write=level == 1)
        if self._residual:
            self.f.prefetch(self._residual, offset, level)

    def store(self, biased: Expr, offset: Expr, lanes: Lanes) -> None:
        values = {"x": biased}
        if self._residual:
            values["residual"] = self.f.load(self._residual, offset, lanes)
        self._write(self.layer.epilogue.emit(VectorMaths(self.f), values), offset, lanes)

    def store_all(self, outputs: Sequence[Output]) -> None:
        """As `store` for each one that exists. All have one width."""
        f, layer = self.f, self.layer
        long = layer.epilogue.cost > _LONG and layer.sum_dtype == "float32"
        results = self._computed_apart(outputs) if long and len(outputs) > 2 else None
        for n, (biased, offset, lanes, exists) in enumerate(outputs):
            with f.when(exists):
                if results:
                    self._write(f.load(results, n * lanes.width, lanes.width), offset, lanes)
                else:
                    self.store(biased, offset, lanes)

    def _computed_apart(self, outputs: Sequence[Output]) -> Memory:
        """A long formula waits for its own latencies, unless it takes several vectors at once.

        There are registers for that only once the sums are out of them.
        """
        f, width = self.f, outputs[0].lanes.width
        together = f.cpu.registers // _FORMULA_REGISTERS
        turns = ceil_div(len(outputs), together)
        names = ["x", "residual"] if self._residual else ["x"]
        kept = {name: f.array("float32", turns * together * width) for name in names}
        for n in range(turns * together):
            biased, offset, lanes, exists = outputs[min(n, len(outputs) - 1)]
            f.store(kept["x"], n * width, biased)
            if self._residual:
                used = replace(lanes, count=f.select(exists, lanes.count, 0))
                f.store(kept["residual"], n * width, f.load(self._residual, offset, used))
        with f.loop(turns) as turn:
            at, wide = f.let(turn * together * width), together * width
            values = {name: f.let(f.load(memory, at, wide)) for name, memory in kept.items()}
            f.store(kept["x"], at, self.layer.epilogue.emit(VectorMaths(f), values))
        return kept["x"]

    def _write(self, result: Expr, offset: Expr, lanes: Lanes) -> None:
        if self._streams and lanes.whole:
            self.f.stream(self.y, offset, result)
        else:
            self.f.store(self.y, offset, result, lanes)

    def end(self) -> None:
        if self._streams:
            self.f.system("store_fence")
