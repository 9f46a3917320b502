"""A variable layer's other configs, for calls far smaller or larger than the tuned one.

Winograd's tiles that suit 56 × 56 pixels are mostly empty on 18 × 18, and a plan for few tiles
shares out the channels where a large image should share out the pixels. So where the estimate says
that the tuned config loses much at such a size, the kernel also holds that size's default config,
and each call takes the one whose busiest thread should finish first.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Extent, evaluate, usual
from tunecli.core.space import Config, NoValidConfig
from tunecli.ops.conv.layer import Layer
from tunecli.ops.variable import Freeable
from tunecli.templates.step import Step
from tunecli.templates.tir import ceil_div
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.pieces import PieceGrid

ALLOWED_ERROR = "allowed_error"  # a knob of one value: the tolerance, for the other configs

_FAR = {"small": 0.1, "large": 10}  # multiples of the tuned number of pixels
_WORTHWHILE = 1.15  # the tuned config's estimate over the other's
_AMPLE_MS = 0.25  # a config tuned for a longer call suits any larger one


def _pixels(layer: Layer) -> Extent:
    return layer.batch * math.prod(layer.out_size)


@lru_cache(256)
def _default(algorithm: Any, layer: Layer, cpu: Cpu, tolerance: float) -> Config | None:
    try:
        space = None if algorithm.declines(layer, cpu) else algorithm.space(layer, cpu, tolerance)
    except NoValidConfig:
        return None
    return space.default if space and not space.unmet else None


def _rounds(step: Any) -> Extent:
    """The items of work for the busiest thread, which grow in steps as the size does."""
    threads, grid = step.cpu.threads, step.grid
    if isinstance(grid, PieceGrid):
        return ceil_div(grid.pixels.items, grid.cuts(threads).pixel_homes)
    return ceil_div(math.prod(grid), threads)


def _idling(planned: Any, running: Any) -> float:
    """A plan for few pixels shares out the channels instead. One made for more pixels does not."""
    if not isinstance(planned.grid, PieceGrid):
        return 1
    own, other = (step.grid.cuts(step.cpu.threads) for step in (planned, running))
    busy = min(other.pixel_homes, usual(planned.grid.pixels.items)) * other.channel_homes
    return max(1, own.pixel_homes * own.channel_homes / busy)


def planned_by_size(
    algorithm: Any, op: Freeable, layer_of: Callable[[Any], Layer], cpu: Cpu, config: Config
) -> Step:
    """`layer_of` gives an operator's layer, as the algorithm takes it."""

    def at(factor: float) -> Layer:
        return layer_of(op.tuned_for(op.scaled(factor)))

    def estimate_ms(own: Config, factor: float) -> float:
        launch_ms = costs.in_ms(cpu, cpu.profile.launch)
        step = algorithm(at(factor), cpu, own)
        idling = _idling(step, tuned) if own is config else 1
        return (step.model()["estimate_ms"] - launch_ms) * idling

    def time_ns(step: Any, factor: float) -> Extent:
        """A straight line in its rounds, through the estimates at this size and the tuned one."""
        rounds = _rounds(step)
        near, far = (evaluate(str(rounds), op.scaled(n)) for n in (1, factor))
        near_ns, far_ns = (1e6 * estimate_ms(step.config, n) for n in (1, factor))
        each_ns = (far_ns - near_ns) / (far - near) if far != near else near_ns / near
        return (rounds - near) * round(each_ns) + round(near_ns)

    tuned, others = algorithm(layer_of(op.freed()), cpu, config), []
    tuned_ms, pixels = estimate_ms(config, 1), _pixels(tuned.layer)
    for name, factor in _FAR.items():
        far_ms, share = estimate_ms(config, factor), _pixels(at(factor)) / usual(pixels)
        suspect = far_ms > _WORTHWHILE * share * tuned_ms if share < 1 else tuned_ms < _AMPLE_MS
        if share == 1 or not suspect:
            continue
        other = _default(algorithm, at(factor), cpu, config[ALLOWED_ERROR])
        if other and far_ms > _WORTHWHILE * estimate_ms(other, factor):
            layer = layer_of(op.tuned_for(op.scaled(factor)).freed())
            step = algorithm(replace(layer, variant=name), cpu, other)
            side = pixels < usual(pixels) if share < 1 else pixels > usual(pixels)
            others.append(((side, time_ns(step, factor) < time_ns(tuned, factor)), step))
    return _Choice(others, tuned) if others else tuned


class _Choice(Step):
    """The first step whose conditions hold, or else the last."""

    def __init__(self, options: Sequence[tuple[Any, Step]], otherwise: Step) -> None:
        self.options, self.otherwise = options, otherwise
        self.steps = [*(step for _, step in options), otherwise]

    def _chosen(self, f: Function, first: int = 0) -> Iterator[Step]:
        if first == len(self.options):
            yield self.otherwise
            return
        conditions, step = self.options[first]
        for holds in f.branches(f.all(*conditions)):
            yield from [step] if holds else self._chosen(f, first + 1)

    def reserve(self, frame: Frame) -> None:
        for step in self.steps:
            step.reserve(frame)

    def pack(self, f: Function) -> None:
        for step in self.steps if f.frame.binds else self._chosen(f):
            step.pack(f)

    def run(self, f: Function) -> None:
        for step in self._chosen(f):
            step.run(f)
