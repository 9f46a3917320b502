"""The code of an implicit matrix product, as `plan.py` has cut it up.

each block: a part of the sum, a group, a phase, `rows` × `columns` outputs
    for step in the part's taps × channels, `depth` at a time:
        start copying a later step's inputs and weights into one of `stages` shared tiles
        multiply this step's tiles, with the engine
    finish the sums, from registers or through shared memory
if the sum was split: add up the parts, and finish
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import (
    emit_total,
    finish,
    into_parts,
    position,
    widest,
)
from tunecli.templates.cuda.product.input_rows import InputRows
from tunecli.templates.cuda.product.plan import Plan
from tunecli.templates.tir import Expr, Memory, Variable

# (block, a column of its tile) -> what the sums of a run of columns are multiplied by
Factors = Callable[["Block", Expr], Memory]
Fetch = Callable[[Expr, Memory], None]  # starts copying a step's two tiles into a stage


class Product(Plan):
    """A plan's launch, in which each block takes one tile."""

    factors: Factors | None = None  # if the weights are packed with a scale

    def emit(self, frame: Frame, packed: str, resident: int) -> None:
        """`packed` is the region that holds the weights' tiles."""
        with self.launch(frame, self.blocks, resident) as (k, written):
            block = self.block(k, written, k.block_index)
            block.emit(block.fetcher(k.memory(packed)))

    def block(self, k: Launch, written: Layer, index: Expr) -> "Block":
        return Block(self, k, written, index)

    @contextmanager
    def launch(self, frame: Frame, blocks: int, resident: int) -> Iterator[tuple[Launch, Layer]]:
        """Gives the kernel, and the layer whose output its blocks must write."""
        layer = self.layer
        written = into_parts(frame, layer, self.split) if self.split > 1 else layer
        with frame.launch(
            "product", blocks, self.threads, shared_bytes=self.shared_bytes, resident=resident
        ) as k:
            yield k, written
        if self.split > 1:
            emit_total(frame, layer, written.y, self.split)


class Block:
    """The code for tile `index` of a product. It writes the output of `written`."""

    def __init__(self, product: Product, k: Launch, written: Layer, index: Expr) -> None:
        self.product, self.k, self.written = product, k, written
        p, self.walks = product, product.shape.walks
        extents = [p.split, p.layer.groups, p.shape.phases, p.row_tiles, p.column_tiles]
        self.part, self.group, phase, row_tile, tile = k.unravel(index, extents)
        self.first_row, self.first_column = row_tile * p.engine.rows, tile * p.engine.columns
        self.phase_index, self.phases, self.depth = p.phases_of(k, phase)
        self.first_step = self.part * p.steps
        self.weight_column = (self.group * p.shape.phases + phase) * p.column_tiles + tile
        self.row_extents = [p.layer.batch, *(axis.rows for axis in self.walks)]

    def row_number(self, row: Expr) -> Expr:
        """Of a row of the tile, among the product's. Spare rows repeat the last."""
        return self.k.min(self.first_row + row, self.product.shape.rows - 1)

    def has_row(self, row: Expr) -> Expr:
        rows = self.product.shape.rows
        return rows % self.product.engine.rows == 0 or self.first_row + row < rows

    def count_steps(self) -> Expr:
        p, k, depth = self.product, self.k, self.product.engine.depth
        if isinstance(self.depth, int) and p.all_steps % p.split == 0:
            return p.steps
        return k.let(
            k.min(k.div(self.depth + depth - 1, depth) - self.first_step, p.steps), "steps"
        )

    def emit(self, fetch_tiles: Fetch) -> None:
        """All threads fetch and multiply, and meet at a barrier in each step."""
        p, k, e, steps = self.product, self.k, self.product.engine, self.count_steps()
        tiles, stage_size = k.shared(p.layer.x.dtype), p.input_tile + p.weight_tile
        filling, reading = k.variable(0, "filling"), k.variable(0, "reading")

        def next_stage(cursor: Variable) -> Memory:
            at = k.let(cursor.value, "stage")
            cursor.value = k.select(at == (p.stages - 1) * stage_size, 0, at + stage_size)
            return tiles + at

        def fetch(step: Expr) -> None:
            stage = next_stage(filling)
            with k.when(step < steps):
                fetch_tiles(k.let(self.first_step + step, "step"), stage)
            k.invoke("commit_copies")

        sums = e.start(k)
        k.await_inputs()
        with k.rolled(p.ahead) as step:
            fetch(step)
        with k.rolled(steps, "step") as step:
            k.invoke(f"await_copies<{p.ahead - 1}>")
            e.await_tiles(k)
            stage = next_stage(reading)
            if not e.in_flight:
                fetch(step + p.ahead)
            e.multiply(k, sums, stage, stage + p.input_tile, p.shape.shifts)
            if e.in_flight:
                fetch(step + p.ahead)
                k.invoke(f"await_products<{e.in_flight}>")
        e.drain(k, sums)
        self.finish(sums)

    def input_rows(self, thread: Expr) -> InputRows:
        return InputRows(self, thread)

    def fetcher(self, weights: Memory) -> Fetch:
        """Of the layer's input, and of its packed weights."""
        p, k, vector = self.product, self.k, widest(weights.dtype)
        rows = self.input_rows(k.thread)

        def fetch(step: Expr, stage: Memory) -> None:
            rows.fetch(step, stage)
            source = self.weight_tile(weights, step)
            with k.shared_out(p.weight_tile // vector) as (_, item):
                to = stage + (p.input_tile + item * vector)
                k.invoke("copy_async<16, false>", to, source + item * vector, True)

        return fetch

    def weight_tile(self, weights: Memory, step: Expr) -> Memory:
        p = self.product
        return weights + self.k.let((self.weight_column * p.all_steps + step) * p.weight_tile)

    def finish(self, sums: Memory) -> None:
        if self.product.staged:
            self._finish_staged(sums)
            return
        run = self.product.engine.run
        for _, row, column, values in self.results(sums):
            with self._output(row) as at:
                column = self.first_column + column
                finish(self.k, self.written, at, self.group, column, values, run)

    def results(self, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        """The engine's, with the weights' scale undone."""
        p, k = self.product, self.k
        if p.factors:  # before any store, which the compiler would not move these loads across
            for _, _, column, values in p.engine.results(k, sums):
                factors = p.factors(self, column)
                with k.unrolled(p.engine.run) as i:
                    k.write(values, i, k.read(values, i) * k.read(factors, i))
        yield from p.engine.results(k, sums)

    @contextmanager
    def _output(self, row: Expr) -> Iterator[Expr]:
        """Where a row of the tile goes. The body is skipped if it goes nowhere."""
        p, k, y = self.product, self.k, self.written.y
        flat, inside = k.let(self.row_number(row), "row"), [self.has_row(row)]
        if p.shape.phases == 1 and self.row_extents[1:] == list(p.layer.out_size):
            at = position(k, y, flat, p.layer.batch, p.layer.out_size)
        else:
            n, *index = k.unravel(flat, self.row_extents)
            outs = []
            for d, (axis, size) in enumerate(zip(self.walks, p.layer.out_size, strict=True)):
                outs.append(index[d] * axis.phases + self.phase_index[d])
                inside.append(axis.rows * axis.phases == size or outs[d] < size)
            at = y.at(n, 0, 0, outs)
        with k.when(k.all(*inside)):
            yield at + self.part * (p.layer.groups * y.group)

    def _finish_staged(self, sums: Memory) -> None:
        """Through shared memory, which adds up the slices and lets a warp write whole lines."""
        p, k, e, y = self.product, self.k, self.product.engine, self.written.y
        tile = k.shared("float32")
        k.barrier()
        for part, row, column, values in self.results(sums):
            k.copy(tile + ((part * e.rows + row) * p.sums_pitch + column), values, e.run)
        k.barrier()
        width = widest(y.dtype) if y.channel == 1 else 4
        count = e.rows * e.columns // width
        with k.shared_out(count, unroll=count <= 4 * e.threads) as (_, item):
            if y.channel == 1:
                row, vector = k.unravel(item, [e.rows, e.columns // width])
            else:
                vector, row = k.unravel(item, [e.columns // width, e.rows])
            source = tile + (row * p.sums_pitch + vector * width)
            total = k.load(source, width)
            for part in range(1, e.slices):
                more = k.load(source + part * e.rows * p.sums_pitch, width)
                with k.unrolled(width) as i:
                    k.write(total, i, k.read(total, i) + k.read(more, i))
            with self._output(row) as at:
                column = self.first_column + vector * width
                finish(k, self.written, at, self.group, column, total, width)
