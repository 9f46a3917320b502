"""An algorithm computes one layer. Templates are made of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.base import Op
from tunecli.ops.conv.layer import Layer, LayeredOp, View, Window
from tunecli.ops.variable import Freeable
from tunecli.templates.base import Program, Template
from tunecli.templates.step import Step
from tunecli.templates.x86.conv.by_size import ALLOWED_ERROR, planned_by_size
from tunecli.templates.x86.emit import costs, staging
from tunecli.templates.x86.emit.epilogue import pack_bias, reserve_bias
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.staging import Extents
from tunecli.templates.x86.emit.taps import taps_per_output
from tunecli.templates.x86.emit.vector import lanes_of


def input_image(layer: Layer) -> Extents:
    return Extents(layer.batch, layer.groups, layer.in_channels, layer.in_size)


def output_image(layer: Layer) -> Extents:
    return Extents(layer.batch, layer.groups, layer.out_channels, layer.out_size)


def image_bytes(layer: Layer) -> int:
    """Of the layer's input, output and residual."""
    pixels = layer.batch * layer.groups * math.prod(layer.out_size)
    written = pixels * layer.out_channels * ITEM_BYTES[layer.y.dtype]
    pixels = layer.batch * layer.groups * math.prod(layer.in_size)
    read = pixels * layer.in_channels * ITEM_BYTES[layer.x.dtype]
    return read + written * (2 if layer.residual else 1)


def _rounding_doubt(layer: Layer) -> float:
    """How far an error may exceed its estimate: padding thins the signal more than the rounding."""
    padded = (w for w in layer.windows if not w.transposed)
    return math.prod(w.kernel / max(1, taps_per_output(w)) for w in padded) ** 0.3


class Algorithm(Step, ABC):
    """An instance is the algorithm planned for one config. Planning and `model` need no TVM."""

    channels_last: ClassVar[bool] = True  # false: it takes the tensors as they are
    takes_pitches: ClassVar[bool] = False  # pixels may lie further apart than their channels need

    def __init__(self, layer: Layer, cpu: Cpu, config: Config) -> None:
        self.layer, self.cpu, self.config = layer, cpu, config
        self.lanes = lanes_of(cpu, layer.x.dtype)

    @classmethod
    def declines(cls, layer: Layer, cpu: Cpu) -> str | None:
        return None

    @classmethod
    def prepared(cls, layer: Layer) -> Layer:
        """The same layer, as this algorithm would rather see it."""
        return layer

    @classmethod
    @abstractmethod
    def add_knobs(cls, space: Space, layer: Layer, cpu: Cpu, tolerance: float) -> None: ...

    @classmethod
    def space(cls, layer: Layer, cpu: Cpu, tolerance: float) -> Space:
        space = Space()
        cls.add_knobs(space, layer, cpu, tolerance)
        planned = lru_cache(1)(lambda *knobs: cls(layer, cpu, dict(knobs)))
        space.require(
            "it fits in memory, and rounds within the tolerance",
            lambda config: planned(*config.items()).sound(tolerance),
        )
        safe = tolerance / _rounding_doubt(layer)
        space.prefer(lambda config: planned(*config.items()).sound(safe))
        space.model(lambda config: planned(*config.items()).model())
        return space

    def sound(self, tolerance: float) -> bool:
        """Whether the config is worth building, by what only its plan can tell."""
        return True

    @abstractmethod
    def model(self) -> dict[str, float]:
        """`estimate_ms`, and the quantities behind it."""

    def region(self, role: str) -> str:
        """The name of a region of this layer's own."""
        return self.layer.region(role)

    @cached_property
    def tuned(self) -> Self:
        """The same plan at the tuned size, whose estimates stand for a variable layer's."""
        return type(self)(self.layer.tuned, self.cpu, self.config)

    def reserve(self, frame: Frame) -> None:
        """The bias, and the output if it is an intermediate. Each algorithm adds its own."""
        layer, y = self.layer, self.layer.y
        reserve_bias(frame, layer)
        frame.use(layer.x.name)
        if layer.residual:
            frame.use(layer.residual.name)
        if y.ring:
            frame.reserve(y.name, y.dtype, y.ring * y.spatial[0], "private")
        elif all(y.name != tensor.name for tensor in frame.outputs):
            frame.reserve(y.name, y.dtype, output_image(layer).elements, "shared")

    def pack(self, f: Function) -> None:
        with f.parallel():
            pack_bias(f, self.layer)
            self.pack_weights(f)

    @abstractmethod
    def pack_weights(self, f: Function) -> None:
        """One piece's share."""


def flattened(layer: Layer) -> Layer:
    """With trailing pointwise axes merged into one, so that tiles run on across lines."""
    while len(layer.windows) > 1 and all(window.pointwise for window in layer.windows[-2:]):
        size = math.prod(layer.out_size[-2:])
        views: dict[str, Any] = {
            role: replace(view, spatial=(*view.spatial[:-2], view.spatial[-1]))
            for role, view in vars(layer).items()
            if isinstance(view, View) and view.spatial
        }
        layer = replace(layer, windows=(*layer.windows[:-2], Window(size, size)), **views)
    return layer


def channels_last(view: View, image: Extents, moves: dict[str, Extents] | None) -> View:
    """The view to compute on. A tensor that must be transposed for it is added to `moves`.

    `moves` is None for an intermediate, which may lie however it likes.
    """
    if moves is None or 1 in (image.groups * image.channels, math.prod(image.size)):
        return image.channels_last(view.name, view.dtype)
    if view.channel == 1:
        return view
    moves[view.name] = image
    return image.channels_last(f"{view.name}_last", view.dtype)


class Arranged:
    """An operator's layers with their channels last, and the transposes that this takes."""

    def __init__(self, op: LayeredOp, transposing: bool = True) -> None:
        given = op.lowered()
        self.layers: list[Layer] = [] if transposing else list(given)
        self.before: dict[str, Extents] = {}  # tensors to transpose, by name
        self.after: dict[str, Extents] = {}
        for layer in given if transposing else ():
            x, y, first, last = (
                input_image(layer),
                output_image(layer),
                layer is given[0],
                layer is given[-1],
            )
            self.layers.append(
                replace(
                    layer,
                    x=channels_last(layer.x, x, self.before if first else None),
                    y=channels_last(layer.y, y, self.after if last else None),
                    residual=layer.residual and channels_last(layer.residual, y, self.before),
                )
            )
        self._op = op

    def transpose_ms(self, cpu: Cpu) -> float:
        images = [*self.before.values(), *self.after.values()]
        moved = sum(8 * image.elements for image in images) / cpu.threads
        cycles = moved / 30 + costs.stream_cycles(cpu, moved, moved, moved * cpu.threads)
        return costs.in_ms(cpu, cycles + len(images) * cpu.profile.launch)

    def program(self, cpu: Cpu, steps: Sequence[Step]) -> Program:
        """Of the steps that compute the layers, with the transposes around them."""
        inputs = self._op.inputs()
        dtypes = {tensor.name: tensor.dtype for tensor in inputs}
        before = [staging.ToChannelsLast(n, dtypes[n], image) for n, image in self.before.items()]
        after = [staging.ToChannelsFirst(name, image) for name, image in self.after.items()]
        return Frame(cpu, inputs, self._op.outputs()).program([*before, *steps, *after])


class LayerTemplate(Template):
    """The template that runs a single layer by one algorithm."""

    algorithm: ClassVar[type[Algorithm]]

    def declines(self, op: Op, target: Cpu) -> str | None:
        if not isinstance(op, LayeredOp) or len(op.lowered()) > 1:
            return "it computes a single convolution or matrix product"
        return self.algorithm.declines(
            self._layer(Arranged(op, self.algorithm.channels_last)), target
        )

    def _layer(self, arranged: Arranged) -> Layer:
        return self.algorithm.prepared(arranged.layers[0])

    def space(self, op: LayeredOp, target: Cpu, tolerance: float) -> Space:
        arranged = Arranged(op, self.algorithm.channels_last)
        space = self.algorithm.space(self._layer(arranged), target, tolerance)
        cold_ms = costs.in_ms(target, target.profile.cold_call * target.cold)
        around = {"estimate_ms": arranged.transpose_ms(target) + cold_ms}
        space.model(lambda _: around)
        if op.symbols:
            space.knob(ALLOWED_ERROR, [tolerance])
        return space

    def build(self, op: LayeredOp, target: Cpu, config: Config) -> Program:
        return self.build_pitched(op, target, config, {})

    def pitched(self, op: LayeredOp) -> tuple[str, ...]:
        (layer,) = op.freed().lowered()
        last = getattr(op, "layout", "").endswith("C") and math.prod(layer.out_size) != 1
        if not (self.algorithm.takes_pitches and last and math.prod(layer.in_size) != 1):
            return ()
        return ("input",) if layer.residual else ("input", "output")  # it lies as the output does

    def build_pitched(
        self, op: LayeredOp, target: Cpu, config: Config, pitches: Mapping[str, int]
    ) -> Program:
        def layer_of(op: LayeredOp) -> Layer:
            (layer,) = Arranged(op, self.algorithm.channels_last).layers
            x, y = (view.pitched(pitches.get(view.name)) for view in (layer.x, layer.y))
            return self.algorithm.prepared(replace(layer, x=x, y=y))

        if isinstance(op, Freeable) and op.symbols:
            step = planned_by_size(self.algorithm, op, layer_of, target, config)
        else:
            step = self.algorithm(layer_of(op), target, config)
        return Arranged(op.freed(), self.algorithm.channels_last).program(target, [step])
