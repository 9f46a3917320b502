"""A variable layer's other configs, for calls far smaller or larger than the tuned one.

Winograd's tiles that suit 56 × 56 pixels are mostly empty on 18 × 18, and a plan for few tiles
shares out the channels where a large image should share out the pixels. So where the estimate says
that the tuned config loses much at such a size, the kernel also holds that size's default config,
and each call takes the better one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Extent
from tunecli.core.space import Config, NoValidConfig
from tunecli.ops.conv.layer import Layer
from tunecli.ops.variable import Freeable
from tunecli.templates.step import Step
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import Frame, Function

ALLOWED_ERROR = "allowed_error"  # a knob of one value: the tolerance, for the other configs

# Multiples of the tuned number of pixels. The first is planned for; the choice may change at any.
_SMALLER, _LARGER = (0.1, 0.2, 0.35, 0.6), (10, 5, 3, 1.7)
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


def planned_by_size(
    algorithm: Any, op: Freeable, layer_of: Callable[[Any], Layer], cpu: Cpu, config: Config
) -> Step:
    """`layer_of` gives an operator's layer, as the algorithm takes it."""

    def at(factor: float) -> Layer:
        return layer_of(op.tuned_for(op.scaled(factor)))

    def estimate_ms(layer: Layer, own: Config) -> float:
        launch_ms = costs.in_ms(cpu, cpu.profile.launch)
        return algorithm(layer, cpu, own).model()["estimate_ms"] - launch_ms

    tuned, others = layer_of(op.freed()), []
    tuned_ms = estimate_ms(at(1), config)
    for name, factors in ("small", _SMALLER), ("large", _LARGER):
        far = at(factors[0])
        far_ms, share = estimate_ms(far, config), _pixels(far) / _pixels(at(1))
        suspect = far_ms > _WORTHWHILE * share * tuned_ms if share < 1 else tuned_ms < _AMPLE_MS
        other = suspect and share != 1 and _default(algorithm, far, cpu, config[ALLOWED_ERROR])
        if not other or far_ms < _WORTHWHILE * estimate_ms(far, other):
            continue
        limit = _pixels(far)
        for factor, next_factor in zip(factors, [*factors[1:], 1], strict=True):
            if estimate_ms(at(factor), other) >= estimate_ms(at(factor), config):
                break
            limit = math.isqrt(_pixels(at(factor)) * _pixels(at(next_factor)))
        layer = replace(layer_of(op.tuned_for(op.scaled(factors[0])).freed()), variant=name)
        pixels = _pixels(tuned)
        others.append(
            (pixels <= limit if share < 1 else pixels > limit, algorithm(layer, cpu, other))
        )
    step = algorithm(tuned, cpu, config)
    return _Choice(others, step) if others else step


class _Choice(Step):
    """The first step whose condition holds, or else the last."""

    def __init__(self, options: Sequence[tuple[Any, Step]], otherwise: Step) -> None:
        self.options, self.otherwise = options, otherwise
        self.steps = [*(step for _, step in options), otherwise]

    def _chosen(self, f: Function, first: int = 0) -> Iterator[Step]:
        if first == len(self.options):
            yield self.otherwise
            return
        condition, step = self.options[first]
        for holds in f.branches(condition):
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
