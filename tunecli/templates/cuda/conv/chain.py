"""A chain, layer by layer, each by the template whose default promises most."""

import math
from functools import lru_cache
from typing import Any

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space, part_of
from tunecli.ops.base import Op
from tunecli.ops.conv.layer import LayeredOp
from tunecli.templates.base import Program, Template
from tunecli.templates.cuda.conv.depthwise import Depthwise
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.product.gemm import Gemm
from tunecli.templates.cuda.product.tensor import Mma, Wgmma
from tunecli.templates.cuda.winograd.tiles import Winograd

_METHODS = {m.name: m for m in (Gemm(), Mma(), Wgmma(), Depthwise(), Winograd())}


@lru_cache(64)
def _choose(task: Task, tolerance: float) -> tuple[Method, Space]:
    usable = [method for method in _METHODS.values() if not method.declines_layer(task)]
    spaces = [(method, method.layer_space(task, tolerance)) for method in usable]
    return min(spaces, key=lambda pair: pair[1].estimate_ms(pair[1].default) or math.inf)


class Chain(Template):
    name = "cuda.chain"
    targets = ("cuda",)

    def declines(self, op: Op, target: Gpu) -> str | None:
        if not isinstance(op, LayeredOp) or len(op.lowered()) < 2:
            return "it takes a chain of two layers or more"
        for index, task in enumerate(Task.all_of(op, target)):
            if all(method.declines_layer(task) for method in _METHODS.values()):
                return f"no template takes layer {index}"
        return None

    def space(self, op: Any, target: Gpu, tolerance: float) -> Space:
        space, tasks = Space(), Task.all_of(op, target)
        for index, task in enumerate(tasks):
            method, part = _choose(task, tolerance / math.sqrt(len(tasks)))
            space.knob(f"template{index}", [method.name])
            space.include(f"layer{index}.", part)
        return space

    def build(self, op: Any, target: Gpu, config: Config) -> Program:
        frame = Frame(target, op.inputs(), op.outputs())
        for index, task in enumerate(Task.all_of(op, target)):
            layer = task.layer
            if layer.y.name not in frame.tensors:
                size = layer.batch * layer.groups * layer.out_channels * math.prod(layer.out_size)
                frame.reserve(layer.y.name, layer.y.dtype, size)
            method = _METHODS[config[f"template{index}"]]
            method.emit(frame, task, part_of(config, f"layer{index}."))
        return frame.program()
