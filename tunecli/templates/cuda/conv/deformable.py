"""Deformable convolution: its samples are written out, and then multiplied as a plain layer."""

import math
from dataclasses import replace
from typing import Any

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space, part_of
from tunecli.ops.base import Op
from tunecli.ops.conv.deformable import DeformableConv
from tunecli.ops.conv.layer import Layer, View, Window, image_view
from tunecli.ops.maths import Expr, Maths
from tunecli.ops.sampling.points import define_sampler
from tunecli.templates.base import Program, Template
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import MOST_ELEMENTS
from tunecli.templates.cuda.emit.views import emit_repack
from tunecli.templates.cuda.generic.template import tile_space
from tunecli.templates.cuda.generic.tile_cost import sampling
from tunecli.templates.cuda.generic.tiles import emit_definition
from tunecli.templates.cuda.product.gemm import Gemm
from tunecli.templates.cuda.product.tensor import Mma, Wgmma
from tunecli.templates.generic import placeholders

_METHODS = Gemm(), Wgmma(), Mma()


def _shape(op: DeformableConv) -> tuple[int, ...]:
    """Of the samples."""
    return op.input[0], *op.out_size, math.prod(op.kernel), op.channels


def _task(op: DeformableConv, gpu: Gpu) -> Task:
    """A convolution over the taps and the positions, whose kernel covers all the taps."""
    weight = next(tensor for tensor in op.inputs() if tensor.name == "weight")
    w, y = op.weight_view(weight), image_view(op.outputs()[0], op.layout, op.groups)
    w, y = replace(w, spatial=(*w.spatial, 0)), replace(y, spatial=(0, 0, y.spatial[1]))
    ins, outs = op.channels // op.groups, op.out_channels // op.groups
    positions, pitch = math.prod(op.out_size), math.prod(op.kernel) * op.channels
    steps = op.kernel[1] * op.channels, op.channels, pitch
    x = View("samples", op.dtype, positions * pitch, ins, 1, steps)
    windows = *(Window(n, 1, n) for n in op.kernel), Window(positions, positions)
    bias = View("bias", y.dtype, 1, outs) if op.bias else None
    layer = Layer(op.input[0], op.groups, ins, outs, windows, x, w, y, bias)
    return Task(layer, gpu, not op.constant_weights)


def _methods(task: Task) -> list[Method]:
    """The first is the fastest."""
    return [method for method in _METHODS if not method.declines_layer(task)]


def _input_by_pixels(frame: Frame, op: DeformableConv) -> Any:
    """The channels-first input, read from a copy in which a pixel's channels are vectors."""
    from tvm import te

    x, windows = image_view(op.inputs()[0], op.layout, 1), tuple(Window(n, n) for n in op.in_size)
    copy = emit_repack(frame, Layer(op.input[0], 1, op.channels, 1, windows, x, x, x), 4)
    pixels = te.placeholder((copy.batch, *op.in_size, copy.in_channels), op.dtype, copy.x.name)
    return te.compute(op.input, lambda n, c, y, x: pixels[n, y, x, c])


def _samples(frame: Frame, op: DeformableConv) -> Any:
    from tvm import te

    copied = {} if op.channels_last else {"input": _input_by_pixels(frame, op)}
    interpolate = define_sampler(op, placeholders(op) | copied)

    def sample(n: Expr, y: Expr, x: Expr, tap: Expr, channel: Expr) -> Expr:
        point = channel // (op.channels // op.offset_groups) * math.prod(op.kernel) + tap
        return Maths().cast(interpolate(n, point, channel, (y, x)), op.dtype)

    return te.compute(_shape(op), sample, "samples")


class Deformable(Template):
    name = "cuda.deformable"
    targets = ("cuda",)

    def declines(self, op: Op, target: Gpu) -> str | None:
        if not isinstance(op, DeformableConv):
            return "it takes deformable_conv2d"
        if max(op.inputs()[0].nbytes * 4, math.prod(_shape(op))) > MOST_ELEMENTS:
            return "a tensor is too large for indices of 32 bits"
        return None if _methods(_task(op, target)) else "no product takes its type"

    def space(self, op: Any, target: Gpu, tolerance: float) -> Space:
        space, task = Space(), _task(op, target)
        work = sampling(op, _shape(op), 4, op.dtype, target.profile)
        space.include("sample.", tile_space(work, target, (True,)))
        space.include("product.", _methods(task)[0].layer_space(task, tolerance))
        return space

    def build(self, op: Any, target: Gpu, config: Config) -> Program:
        frame, task = Frame(target, op.inputs(), op.outputs()), _task(op, target)
        name = frame.reserve("samples", op.dtype, math.prod(_shape(op)))
        emit_definition(frame, {name: _samples(frame, op)}, _shape(op), part_of(config, "sample."))
        _methods(task)[0].emit(frame, task, part_of(config, "product."))
        return frame.program()
