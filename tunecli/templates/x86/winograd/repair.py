"""The slow path behind Winograd, whose transforms would spread one NaN or Inf over a tile.

Each sum that is not finite leaves a NaN in its output, past any ReLU, and raises its thread's
flag. If a flag is up at the end, those outputs are computed again by the plain sum.
"""

import contextlib
from collections.abc import Iterator

from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import Expr, Variable
from tunecli.templates.x86.emit import staging
from tunecli.templates.x86.emit.epilogue import Epilogue
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.taps import tap_loops
from tunecli.templates.x86.emit.vector import Lanes, lanes_of


class Repair:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self._flag, self._kept = f"{layer.w.name}_flag", f"{layer.w.name}_kept"

    def reserve(self, frame: Frame) -> None:
        frame.reserve(self._flag, self.layer.sum_dtype, 1, "private")
        if self.layer.constant_weights:
            frame.reserve(self._kept, self.layer.w.dtype, self.layer.weights, "packed")

    def pack(self, f: Function) -> None:
        if self.layer.constant_weights:
            staging.copy(f, self.layer.w.name, self._kept, self.layer.weights)

    def clear(self, f: Function, thread: Expr) -> None:
        f.write(f.memory(self._flag, thread=thread), 0, f.const(0, "float32"))

    @contextlib.contextmanager
    def watching(self, f: Function) -> Iterator[Variable]:
        """A vector to which to add each `sum - sum`. A NaN in it raises this thread's flag."""
        taints = f.variable(f.splat(0, lanes_of(f.cpu, "float32"), "float32"))
        yield taints
        flag = f.memory(self._flag)
        f.write(flag, 0, f.read(flag) + f.lane_sum(taints.value))

    def run(self, f: Function) -> None:
        flags = f.variable(f.const(0, self.layer.sum_dtype))
        with f.loop(f.threads) as thread:
            flags.value += f.read(f.memory(self._flag, thread=thread))
        with f.when(f.tirx.isnan(flags.value)), f.parallel():
            self._recompute(f)

    def _recompute(self, f: Function) -> None:
        layer, epilogue = self.layer, Epilogue(f, self.layer)
        x = f.memory(layer.x.name)
        w = f.memory(self._kept if layer.constant_weights else layer.w.name)
        extents = [layer.batch, *layer.out_size, layer.groups, layer.out_channels]
        with f.each(extents) as (n, *outs, g, k):
            offset = f.let(epilogue.offset(n, g, k, outs))
            with f.when(f.tirx.isnan(f.load(epilogue.y, offset, 1))):
                total = f.variable(f.cast(epilogue.bias(g, k, 1), "float64"))
                with tap_loops(f, layer.windows, outs) as (taps, ins):
                    with (
                        f.when(f.tirx.Not(f.tirx.isnan(total.value))),
                        f.loop(layer.in_channels) as c,
                    ):
                        a = f.load(x, layer.x.at(n, g, c, ins), 1)
                        b = f.load(w, layer.w.at(k, g, c, taps), 1)
                        total.value += f.cast(a, "float64") * f.cast(b, "float64")
                epilogue.store(f.cast(total.value, layer.sum_dtype), offset, Lanes(1, 1))
