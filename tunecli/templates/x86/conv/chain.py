"""Chains of layers: one after another, or fused so that intermediates never leave the cache.

Fused, each piece is a range of the output's rows, along the first spatial axis:

    for each of its rows:
      for each layer:
        compute the rows that this one still needs, into a ring of a few rows
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space, part_of
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.base import Op
from tunecli.ops.conv.layer import Layer, LayeredOp
from tunecli.templates.base import Program, Template
from tunecli.templates.chain import LayerByLayer, is_chain, layer_prefix
from tunecli.templates.step import Step
from tunecli.templates.tir import Expr
from tunecli.templates.x86.conv.algorithm import Algorithm, Arranged, image_bytes
from tunecli.templates.x86.conv.depthwise import Depthwise
from tunecli.templates.x86.conv.direct import Direct
from tunecli.templates.x86.conv.direct_plan import needs_staging
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.multiply import busiest, dot_for
from tunecli.templates.x86.emit.vector import lanes_of
from tunecli.templates.x86.winograd.paired import Paired
from tunecli.templates.x86.winograd.tiles import Winograd

_ALGORITHMS: dict[str, type[Algorithm]] = {
    "winograd": Winograd,
    "paired": Paired,
    "depthwise": Depthwise,
    "direct": Direct,
}


class Sequential(LayerByLayer):
    name = "x86.chain"
    variable = True

    def layer_spaces(self, op: LayeredOp, target: Cpu, tolerance: float) -> list[dict[str, Space]]:
        return [
            {
                name: algorithm.space(algorithm.prepared(layer), target, tolerance)
                for name, algorithm in _ALGORITHMS.items()
                if not algorithm.declines(algorithm.prepared(layer), target)
            }
            for layer in Arranged(op).layers
        ]

    def space(self, op: LayeredOp, target: Cpu, tolerance: float) -> Space:
        space = super().space(op, target, tolerance)
        transposes = {"estimate_ms": Arranged(op).transpose_ms(target)}
        space.model(lambda _: transposes)
        return space

    def build_layers(self, op: LayeredOp, target: Cpu, configs: Sequence[Config]) -> Program:
        arranged, steps = Arranged(op.freed()), []
        for layer, config in zip(arranged.layers, configs, strict=True):
            algorithm = _ALGORITHMS[config["algorithm"]]
            steps.append(algorithm(algorithm.prepared(layer), target, config))
        return arranged.program(target, steps)


def _by_rows(layer: Layer, cpu: Cpu) -> type[Direct] | type[Depthwise]:
    return Direct if Depthwise.declines(layer.tuned, cpu) else Depthwise


def _ringed(layers: Sequence[Layer]) -> list[Layer]:
    """With each intermediate cut down to the rows that the next layer reads at once."""
    found = list(layers)
    for index, reader in enumerate(layers[1:]):
        ring: dict[str, Any] = {"outer": 0, "ring": reader.windows[0].reach}
        found[index] = replace(found[index], y=replace(found[index].y, **ring))
        found[index + 1] = replace(reader, x=replace(reader.x, **ring))
    return found


def _surplus_cycles(layers: Sequence[Layer], cpu: Cpu) -> float:
    """What the busiest thread does beyond an even share: whole rows, and those at its edges."""
    rows, cycles = busiest(layers[-1].batch * layers[-1].windows[0].out, cpu.threads), 0.0
    for layer in reversed(layers):
        window = layer.windows[0]
        share = min(1, rows / (layer.batch * window.out))
        whole = costs.multiply_cycles(layer, lanes_of(cpu, layer.x.dtype))
        cycles += whole * max(0, share - 1 / cpu.threads)
        rows = (rows - 1) * window.stride + window.reach
    return cycles


class _Rows(Step):
    """The one step of a fused chain."""

    def __init__(self, layers: Sequence[Layer], cpu: Cpu, config: Config) -> None:
        self.layers = _ringed(layers)
        self.parts = [
            _by_rows(layer, cpu)(layer, cpu, part_of(config, layer_prefix(index)))
            for index, layer in enumerate(self.layers)
        ]

    def reserve(self, frame: Frame) -> None:
        for part in self.parts:
            part.reserve(frame)
        # For each intermediate, the first row not yet computed, numbered through the batch.
        frame.reserve(self.layers[0].region("pending"), "int64", len(self.layers), "private")

    def pack(self, f: Function) -> None:
        for part in self.parts:
            part.pack(f)

    def run(self, f: Function) -> None:
        last = self.layers[-1]
        with f.parallel(f.pieces_for(sum(part.grid.cycles for part in self.parts))):
            pending = f.memory(self.layers[0].region("pending"))
            # The rings still hold what this piece needs if the thread has just done the one before.
            goes_on = f.all(f.piece > 0, f.previous_piece == f.piece - 1)
            for index in range(len(self.layers)):
                f.write(pending, index, f.select(goes_on, f.read(pending, index), 0))

            def compute(index: int, n: Expr, row: Expr) -> None:
                layer, part = self.layers[index], self.parts[index]
                w = layer.windows[0]
                if index:
                    top, done = f.let(row * w.stride - w.before), f.read(pending, index)
                    start = f.let(f.max(done - n * w.size, f.max(top, 0)))
                    stop = f.let(f.min(top + w.reach, w.size))
                    with f.loop(start, stop, name="row") as needed:
                        compute(index - 1, n, needed)
                    f.write(pending, index, n * w.size + f.min(f.max(start, stop), w.size))
                per_row = math.prod(layer.out_size[1:-1]) * part.tiles_per_line
                first = f.let((n * w.out + row) * per_row)
                part.run_tiles(f, first, first + per_row)

            with f.each([last.batch, last.windows[0].out]) as (n, row):
                compute(len(self.layers) - 1, n, row)


class Fused(Template):
    name = "x86.fused"
    variable = True

    def declines(self, op: Op, target: Cpu) -> str | None:
        if not isinstance(op, LayeredOp) or not is_chain(op):
            return "it computes a chain of layers"
        for layer in Arranged(op.freed()).layers:
            if len(layer.windows) < 2 or layer.windows[0].transposed:
                return "it needs an image whose rows each come from a few rows of the input"
            if _by_rows(layer, target) is Direct and needs_staging(layer, dot_for(layer, target)):
                return "a dense layer needs its whole input padded or converted first"
        return None

    def space(self, op: LayeredOp, target: Cpu, tolerance: float) -> Space:
        space, arranged = Space(), Arranged(op)
        layers = arranged.layers
        for index, layer in enumerate(layers):
            part = _by_rows(layer, target).space(layer, target, tolerance)
            part.knob("parallel", ["pixels"])
            space.include(layer_prefix(index), part)

        # The parts' estimates count launches and trips to memory that fusing saves.
        inner = sum(
            2 * x.y.spatial[0] * x.windows[0].out * x.batch * ITEM_BYTES[x.y.dtype]
            for x in layers[:-1]
        )
        moved = inner / target.threads
        saved = costs.stream_cycles(target, moved, moved, inner + image_bytes(layers[0])) / 4
        saved += (len(layers) - 1) * target.profile.launch - _surplus_cycles(layers, target)
        change = {"estimate_ms": arranged.transpose_ms(target) - costs.in_ms(target, saved)}
        space.model(lambda _: change)
        return space

    def build(self, op: LayeredOp, target: Cpu, config: Config) -> Program:
        arranged = Arranged(op.freed())
        return arranged.program(target, [_Rows(arranged.layers, target, config)])
