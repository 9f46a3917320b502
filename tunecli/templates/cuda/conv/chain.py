"""A chain, layer by layer, each by any of the templates that compute one."""

import math
from collections.abc import Sequence
from typing import Any

from tunecli.core.alternatives import UNUSED
from tunecli.core.machine import Gpu
from tunecli.core.records import HEADROOM
from tunecli.core.space import Config, Space
from tunecli.ops.base import Op
from tunecli.templates.base import Program
from tunecli.templates.chain import LayerByLayer
from tunecli.templates.cuda.conv.depthwise import Depthwise
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.product.gemm import Gemm
from tunecli.templates.cuda.product.halves import Halved
from tunecli.templates.cuda.product.rounded import Rounded
from tunecli.templates.cuda.product.tensor import Mma, Wgmma
from tunecli.templates.cuda.winograd.fused import FusedWinograd
from tunecli.templates.cuda.winograd.template import HalvedWinograd, Winograd

_METHODS = {
    method.name.removeprefix("cuda."): method
    for method in (
        Gemm(),
        Halved(),
        Rounded(),
        Mma(),
        Wgmma(),
        Depthwise(),
        Winograd(),
        HalvedWinograd(),
        FusedWinograd(),
    )
}


def _usable(task: Task) -> dict[str, Method]:
    return {name: method for name, method in _METHODS.items() if not method.declines_layer(task)}


class Chain(LayerByLayer):
    name = "cuda.chain"
    targets = ("cuda",)

    def declines(self, op: Op, target: Gpu) -> str | None:
        if reason := super().declines(op, target):
            return reason
        for index, task in enumerate(Task.all_of(op, target)):
            if not _usable(task):
                return f"no template takes layer {index}"
        return None

    def layer_spaces(self, op: Any, target: Gpu, tolerance: float) -> list[dict[str, Space]]:
        return [
            {
                name: method.layer_space(task, tolerance)
                for name, method in _usable(task).items()
                if HEADROOM * method.least_tolerance <= tolerance
            }
            for task in Task.all_of(op, target)
        ]

    def build_layers(self, op: Any, target: Gpu, configs: Sequence[Config]) -> Program:
        frame = Frame(target, op.inputs(), op.outputs())
        for task, config in zip(Task.all_of(op, target), configs, strict=True):
            layer = task.layer
            if layer.y.name not in frame.tensors:
                size = layer.batch * layer.groups * layer.out_channels * math.prod(layer.out_size)
                frame.reserve(layer.y.name, layer.y.dtype, size)
            own = {knob: value for knob, value in config.items() if value != UNUSED}
            _METHODS[config["algorithm"]].emit(frame, task, own)
        return frame.program()
