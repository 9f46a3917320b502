"""Templates that compute one layer, so that a chain can use them for each of its own."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.ops.base import Op
from tunecli.ops.conv.gradient import BackwardWeight
from tunecli.ops.conv.layer import Layer, LayeredOp, Window
from tunecli.templates.base import Program, Template
from tunecli.templates.cuda.emit.cost import tensor_bytes
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import MOST_ELEMENTS
from tunecli.templates.cuda.product.walk import Borders, walk


@dataclass(frozen=True)
class Task:
    layer: Layer
    gpu: Gpu
    packs_each_call: bool  # the weights are not constant

    @classmethod
    def all_of(cls, op: Op, gpu: Gpu) -> list["Task"]:
        varying = {tensor.name for tensor in op.inputs() if not tensor.constant}
        return [cls(layer, gpu, layer.w.name in varying) for layer in layers_of(op)]


def layers_of(op: Op) -> tuple[Layer, ...]:
    """A weight's gradient is a convolution too: of the input, with batch and channels swapped,
    by the output's gradient, with stride and dilation swapped."""
    if not isinstance(op, BackwardWeight):
        return op.lowered() if isinstance(op, LayeredOp) else ()
    f = op.forward()
    x, w, y = (replace(v, outer=v.channel, channel=v.outer) for v in (f.x, f.y, f.w))
    windows = tuple(
        Window(v.size, v.kernel, v.out, v.dilation, v.stride, v.before) for v in f.windows
    )
    return (Layer(f.in_channels, f.groups, f.batch, f.out_channels, windows, x, w, y),)


class Method(Template):
    targets = ("cuda",)
    dtypes: ClassVar[tuple[str, ...]]

    def declines_layer(self, task: Task) -> str | None:
        layer = task.layer
        if layer.x.dtype not in self.dtypes:
            return f"it takes {' or '.join(self.dtypes)}"
        if max(*tensor_bytes(layer), 4 * layer.weights) > MOST_ELEMENTS:
            return "a tensor is over 2 GB, and its indices are 32 bits wide"
        if Borders(list(map(walk, layer.windows))).bits > 62:
            return "its kernel has too many taps"
        return None

    @abstractmethod
    def layer_space(self, task: Task, tolerance: float) -> Space: ...

    @abstractmethod
    def emit_layer(self, frame: Frame, task: Task, config: Config) -> None: ...

    def emit(self, frame: Frame, task: Task, config: Config) -> None:
        if bias := task.layer.bias:
            task = replace(task, layer=replace(task.layer, bias=frame.keep(bias)))
        self.emit_layer(frame, task, config)

    def declines(self, op: Op, target: Gpu) -> str | None:
        if len(layers_of(op)) != 1:
            return "it takes one convolution, gradient of one, or matrix product"
        return self.declines_layer(*Task.all_of(op, target))

    def space(self, op: Op, target: Gpu, tolerance: float) -> Space:
        return self.layer_space(Task.all_of(op, target)[0], tolerance)

    def build(self, op: Op, target: Gpu, config: Config) -> Program:
        frame = Frame(target, op.inputs(), op.outputs())
        self.emit(frame, Task.all_of(op, target)[0], config)
        return frame.program()
