"""From a layer's sums to its outputs: the bias, the epilogue's formula and the store."""

from collections.abc import Sequence

from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import Expr, round_up
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes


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

    def prefetch(self, offset: Expr) -> None:
        """The lines that `store` will need there."""
        self.f.prefetch(self.y, offset, write=True)
        if self._residual:
            self.f.prefetch(self._residual, offset)

    def store(self, biased: Expr, offset: Expr, lanes: Lanes) -> None:
        f, values = self.f, {"x": biased}
        if self._residual:
            values["residual"] = f.load(self._residual, offset, lanes)
        result = self.layer.epilogue.emit(VectorMaths(f), values)
        if self._streams and lanes.whole:
            f.stream(self.y, offset, result)
        else:
            f.store(self.y, offset, result, lanes)

    def end(self) -> None:
        if self._streams:
            self.f.system("store_fence")
