"""A chain whose layers run one after another, on either target."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tunecli.core.alternatives import Alternatives
from tunecli.core.space import Config, Space, part_of
from tunecli.ops.base import Op
from tunecli.ops.conv.layer import LayeredOp
from tunecli.templates.base import Program, Template


def layer_prefix(index: int) -> str:
    """What stands before the names of one layer's knobs."""
    return f"layer{index}."


def is_chain(op: Op) -> bool:
    return isinstance(op, LayeredOp) and len(op.lowered()) > 1


class LayerByLayer(Template):
    """Each layer's algorithm is a knob, beside that algorithm's own knobs."""

    effective = True

    @abstractmethod
    def layer_spaces(self, op: Any, target: Any, tolerance: float) -> Sequence[Mapping[str, Space]]:
        """For each layer, the spaces of the algorithms that apply, by name."""

    @abstractmethod
    def build_layers(self, op: Any, target: Any, configs: Sequence[Config]) -> Program:
        """Each config has its layer's `algorithm`."""

    def declines(self, op: Op, target: Any) -> str | None:
        return None if is_chain(op) else "it computes a chain of layers"

    def space(self, op: LayeredOp, target: Any, tolerance: float) -> Space:
        space = Space()
        each = tolerance / math.sqrt(len(op.lowered()))  # independent errors add as squares
        for index, spaces in enumerate(self.layer_spaces(op, target, each)):
            space.include(layer_prefix(index), Alternatives("algorithm", spaces))
        return space

    def build(self, op: LayeredOp, target: Any, config: Config) -> Program:
        configs = [part_of(config, layer_prefix(index)) for index in range(len(op.lowered()))]
        return self.build_layers(op, target, configs)
