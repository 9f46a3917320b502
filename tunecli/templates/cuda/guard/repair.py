"""The launch that follows the fast kernel, and mends the outputs that the judge has listed.

    for each empty window:                  write the bias
    for each tile of doubted outputs:       the plain sum, as an implicit product in float32

The lists fill in any order, but an output's sum does not depend on its place in them.
"""

import math
from functools import lru_cache

from tunecli.core.machine import Gpu
from tunecli.core.space import Config
from tunecli.ops.conv.layer import Layer
from tunecli.templates import guard
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import finish, position
from tunecli.templates.cuda.guard.weights import VECTOR
from tunecli.templates.cuda.product.block import Block, Product
from tunecli.templates.cuda.product.estimate import product_model, resident, within_limits
from tunecli.templates.cuda.product.gemm import Scalar
from tunecli.templates.cuda.product.packing import Weight, pack
from tunecli.templates.cuda.product.plan import Shape
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel

_KNOBS = "thread_rows", "thread_columns", "threads_down", "threads_across", "slices", "slice_depth"
# Blocks of few rows, since a handful of doubted outputs takes as long as one block does.
_BLOCKS: list[Config] = [
    dict(zip(_KNOBS, values, strict=True))
    for values in [
        (8, 8, 4, 8, 4, 8),
        (8, 8, 8, 4, 4, 8),
        (4, 4, 16, 4, 2, 16),
        (4, 4, 4, 8, 8, 8),
    ]
]


@lru_cache(64)
def _plain_product(layer: Layer, gpu: Gpu) -> Product:
    products = [Product(layer, Shape.of(layer), Scalar.of(c), {"stages": 3}) for c in _BLOCKS]
    fitting = (product for product in products if within_limits(product, gpu))
    return min(fitting, key=lambda product: product_model(product, gpu, False)["estimate_ms"])


class _ListedBlock(Block):
    """Its rows are those on the list of its group and phase."""

    rows: Memory
    count: Expr

    def row_number(self, row: Expr) -> Expr:
        return self.k.read(self.rows, self.k.min(self.first_row + row, self.count - 1))

    def has_row(self, row: Expr) -> Expr:
        return self.first_row + row < self.count


class Repair:
    """The layer's input has its channels last, in whole vectors."""

    def __init__(self, frame: Frame, layer: Layer) -> None:
        self.frame, self.layer = frame, layer
        self.product = _plain_product(layer, frame.gpu)
        self._positions = layer.batch * math.prod(layer.out_size)
        self._lists = layer.groups * self.product.shape.phases  # of doubted outputs
        self.counters = self._lists + 1  # the last is for the empty windows
        self._counts = frame.reserve("counts", "int32", self.counters)
        self._doubted = frame.reserve("doubted", "int32", self._lists * self.product.shape.rows)
        self._empty = frame.reserve("empty", "int32", layer.groups * self._positions)

    def clear(self, k: Launch, first: Expr, step: int) -> None:
        """Empty every so many of the lists."""
        with k.strided(first, step, self.counters) as number:
            k.write(k.memory(self._counts), number, 0)

    def note(self, k: Launch, verdict: Expr, group: Expr, n: Expr, place: list[Expr]) -> None:
        """Put an output that is not trusted on its list."""
        layer, shape, counts = self.layer, self.product.shape, k.memory(self._counts)
        for is_empty in k.branches(verdict == guard.EMPTY):
            if is_empty:
                output = ravel([group, n, *place], [layer.groups, layer.batch, *layer.out_size])
                k.write(k.memory(self._empty), k.take_number(counts + self._lists), output)
                continue
            phases, rows = ([getattr(w, name) for w in shape.walks] for name in ("phases", "rows"))
            number = k.let(ravel([group, *map(k.mod, place, phases)], [layer.groups, *phases]))
            row = ravel([n, *map(k.div, place, phases)], [layer.batch, *rows])
            at = number * shape.rows + k.take_number(counts + number)
            k.write(k.memory(self._doubted), at, row)

    def emit(self, weight: Weight) -> None:
        p, gpu = self.product, self.frame.gpu
        packed, held = pack(self.frame, p, weight), resident(p, gpu)
        blocks = min(p.blocks, held * gpu.multiprocessors)
        with self.frame.launch(
            "repair", blocks, p.threads, shared_bytes=p.shared_bytes, resident=held
        ) as k:
            k.await_inputs()
            counts, each_list = k.memory(self._counts), p.row_tiles * p.column_tiles
            self._fill_empty(k, k.let(k.read(counts, self._lists), "empty"))
            tiles = p.blocks
            if self._lists == 1:  # then the tiles beyond its end need not even be visited
                tiles = k.let(
                    k.div(k.read(counts) + p.engine.rows - 1, p.engine.rows) * p.column_tiles
                )
            with k.strided(k.block_index, blocks, tiles) as index:
                block, number = _ListedBlock(p, k, self.layer, index), k.div(index, each_list)
                block.rows = k.memory(self._doubted) + number * p.shape.rows
                block.count = k.let(k.read(counts, number), "count")
                with k.when(block.first_row < block.count):
                    block.emit(block.fetcher(k.memory(packed)))
                    k.barrier()

    def _fill_empty(self, k: Launch, count: Expr) -> None:
        layer, vectors = self.layer, ceil_div(self.layer.out_channels, VECTOR)
        thread = k.block_index * k.threads + k.thread
        with k.strided(thread, k.blocks * k.threads, count * vectors) as item:
            output = k.let(k.read(k.memory(self._empty), k.div(item, vectors)), "output")
            group, flat = k.unravel(output, [layer.groups, self._positions])
            at = position(k, layer.y, flat, layer.batch, layer.out_size)
            finish(k, layer, at, group, k.mod(item, vectors) * VECTOR, k.zeros(VECTOR), VECTOR)
