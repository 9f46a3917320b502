"""A weight's gradient as one product, straight from two tensors with their channels last.

Its rows are the taps × input channels, its columns the output channels, and its sum runs over the
positions. In memory these are outermost, so the engine reads both tiles transposed.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.base import Op
from tunecli.ops.conv.gradient import BackwardWeight
from tunecli.ops.conv.layer import Layer, View, Window
from tunecli.templates.base import Program, Template
from tunecli.templates.cuda.conv.method import Task
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import MOST_ELEMENTS
from tunecli.templates.cuda.emit.views import emit_repack, position, repacked, vector_width, widest
from tunecli.templates.cuda.product.block import Block, Fetch, Product
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.cuda.product.estimate import product_model, resident
from tunecli.templates.cuda.product.gemm import Gemm
from tunecli.templates.cuda.product.implicit import Implicit, constrain, remembered
from tunecli.templates.cuda.product.plan import Shape
from tunecli.templates.cuda.product.tensor import Mma, Wgmma
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up

_SPLITS = (*range(1, 9), 10, 12, 14, 16, 18, 22, 26, 28, 33, 44, 52, 66, 88, 132, 264, 528)
_LANES = 8  # that load one line of 128 bytes


def _operands(op: BackwardWeight) -> tuple[Layer, Layer]:
    """The input and the output's gradient, each as the input of a layer."""
    f = op.forward()
    windows = tuple(Window(size, size) for size in f.out_size)
    return f, replace(f, x=f.y, in_channels=f.out_channels, windows=windows)


def _needs_copy(operand: Layer) -> bool:
    return vector_width(operand.x, operand.in_channels) < widest(operand.x.dtype)


def _readable(operand: Layer) -> Layer:
    return repacked(operand, widest(operand.x.dtype)) if _needs_copy(operand) else operand


def _matrices(f: Layer) -> Layer:
    """The product as a pointwise layer, whose positions are the taps and input channels."""
    taps = (Window(1, window.kernel, stride=0) for window in f.windows)
    y = View(f.w.name, f.w.dtype, 0, f.w.group, f.w.outer, (*f.w.spatial, f.w.channel))
    x = View(f.x.name, f.x.dtype, 0, 0, 1)
    windows = *taps, Window(f.in_channels, f.in_channels)
    return Layer(1, f.groups, f.batch * math.prod(f.out_size), f.out_channels, windows, x, f.y, y)


class TransposedProduct(Product):
    def __init__(self, layer: Layer, shape: Shape, engine: Engine, c: Config) -> None:
        super().__init__(layer, shape, engine, c)
        self.line = _LANES * widest(layer.x.dtype)
        self.widths = round_up(engine.rows, self.line), round_up(engine.columns, self.line)
        self.input_tile, self.weight_tile = (engine.depth * width for width in self.widths)
        self.lanes = _LANES

    @property
    def passes(self) -> int:
        return ceil_div(self.input_tile, self.threads * self.line // _LANES)


def _fills_lines(engine: Engine) -> bool:
    """Of float32, whose tiles have no room between their rows."""
    return math.gcd(engine.rows, engine.columns) % (4 * _LANES) == 0


def _fetcher(p: TransposedProduct, f: Layer, grad: Layer, block: Block) -> Fetch:
    """A thread loads one vector of each of a position's lines, so it locates few positions."""
    k, e, vector = block.k, p.engine, widest(f.x.dtype)
    own = k.let(k.mod(k.thread, _LANES) * vector, "own")
    lines = []
    for start in range(0, p.widths[0], p.line):  # spare rows repeat the last
        row = k.let(k.min(block.first_row + start + own, p.shape.rows - vector), "row")
        *taps, channel = k.unravel(row, [*(w.kernel for w in f.windows), f.in_channels])
        moves = [k.let(t * w.dilation - w.before) for t, w in zip(taps, f.windows, strict=True)]
        lines.append((start, moves, k.let(f.x.at(0, block.group, channel, moves), "shift")))
    columns = {
        start: k.let(k.min(block.first_column + start + own, grad.in_channels - vector), "column")
        for start in range(0, p.widths[1], p.line)
    }

    def fetch(step: Expr, stage: Memory) -> None:
        with k.shared_out(e.depth * _LANES) as (_, item):
            depth = k.let(k.div(item, _LANES), "depth")
            flat = k.let(step * e.depth + depth, "position")
            exists = p.shape.depth % e.depth == 0 or flat < p.shape.depth
            n, *outs = k.unravel(flat, [f.batch, *f.out_size])
            starts = [k.let(o * w.stride) for o, w in zip(outs, f.windows, strict=True)]
            source = k.memory(f.x.name) + k.let(f.x.at(n, 0, 0, starts), "source")
            for start, moves, shift in lines:
                triples = zip(starts, moves, f.windows, strict=True)
                inside = [
                    k.within(s + m, w.size) for s, m, w in triples if max(w.before, w.after) > 0
                ]
                to = stage + e.transposed_place(k, depth, start + own, p.widths[0])
                k.invoke("copy_async<16, false>", to, source + shift, k.all(exists, *inside))
            at = position(k, grad.x, flat, f.batch, f.out_size) + grad.x.at(0, block.group)
            source = k.memory(grad.x.name) + k.let(at, "source")
            for start, column in columns.items():
                to = stage + (p.input_tile + e.transposed_place(k, depth, start + own, p.widths[1]))
                k.invoke("copy_async<16, false>", to, source + column, exists)

    return fetch


class Gradient(Template):
    name = "cuda.gradient"
    targets = ("cuda",)
    method: ClassVar[Implicit] = Gemm()

    def declines(self, op: Op, target: Gpu) -> str | None:
        if not isinstance(op, BackwardWeight):
            return "it takes the gradient of a convolution's weight"
        if any(cost.tensor_bytes(_readable(side))[0] > MOST_ELEMENTS for side in _operands(op)):
            return "a tensor is over 2 GB, and its indices are 32 bits wide"
        return self.method.declines_layer(Task(op.forward(), target, True))

    def _products(self, op: BackwardWeight) -> Any:
        layer, shape = _matrices(op.forward()), Shape.of(_matrices(_readable(op.forward())))
        shape = replace(shape, vector=widest(op.dtype))
        return lambda c: TransposedProduct(
            layer, shape, replace(self.method.engine(layer, c), transposed=True), c
        )

    def space(self, op: Any, target: Gpu, tolerance: float) -> Space:
        space, layer, product = Space(), _matrices(op.forward()), remembered(self._products(op))
        self.method.add_engine_knobs(space, Task(layer, target, False))
        space.knob("split", [n for n in _SPLITS if n == 1 or 16 * n <= layer.in_channels])
        space.couple("split", "stages")
        space.also_start(split=14)
        if ITEM_BYTES[op.dtype] == 4:
            space.require(
                "a thread's rows are vectors, and a tile's are lines",
                lambda c: c["thread_rows"] % 4 == 0 and _fills_lines(product(c).engine),
            )
        constrain(space, target, product)
        copied = [side for side in _operands(op) if _needs_copy(side)]
        moved = [sum(cost.tensor_bytes(each)[0] for each in (s, _readable(s))) for s in copied]
        copies_ms = (
            sum(cost.copy_cycles(target, n, n) for n in moved) / target.profile.cycles_per_ms
        )
        space.model(lambda c: product_model(product(c), target, False))
        space.model(lambda c: {"estimate_ms": copies_ms})
        return space

    def build(self, op: Any, target: Gpu, config: Config) -> Program:
        frame, p = Frame(target, op.inputs(), op.outputs()), self._products(op)(config)
        f, grad = [
            emit_repack(frame, side, widest(op.dtype)) if _needs_copy(side) else side
            for side in _operands(op)
        ]
        with p.launch(frame, p.blocks, resident(p, target)) as (k, written):
            block = Block(p, k, written, k.block_index)
            block.emit(_fetcher(p, f, grad, block))
        return frame.program()


class MmaGradient(Gradient):
    name = "cuda.gradient_mma"
    method = Mma()


class WgmmaGradient(Gradient):
    name = "cuda.gradient_wgmma"
    method = Wgmma()
