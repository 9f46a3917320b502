"""A product on Hopper, whose warps either fetch or multiply, and meet at no barrier.

a block for each multiprocessor, which takes every so many tiles
    four warps:  for each step: wait until a stage is free, and start copying into it
    the others:  for each step: wait until a stage is full, multiply, and free it
                 finish the tile, while the next one's steps arrive
"""

from collections.abc import Callable
from functools import cached_property

from tunecli.core.space import Config
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.product.block import Block, Product
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.cuda.product.plan import Shape
from tunecli.templates.tir import Expr, Memory

GROUP = 128  # threads that change their registers together
_SIGNAL_BYTES = 8
_LINE_BYTES = 128  # of a row, that the fetching lanes take at a time
_OWN_REGISTERS = 24  # of a multiplying thread, besides its engine's
_FEW_REGISTERS, _MORE_REGISTERS = 56, 72  # of a fetching thread


class _Turn:
    """A thread's place in the ring of stages."""

    def __init__(self, product: "RelayedProduct", k: Launch) -> None:
        self._k, self._stages = k, product.stages
        self._size = product.input_tile + product.weight_tile
        self._memory = k.shared(product.layer.x.dtype)
        self._signal = _SIGNAL_BYTES // ITEM_BYTES[self._memory.dtype]
        self.number, self.lap = k.variable(0, "stage"), k.variable(0, "lap")

    @property
    def stage(self) -> Memory:
        return self._memory + self.number.value * self._size

    def full(self, number: Expr) -> Memory:
        return self._memory + (self._stages * self._size + number * self._signal)

    def free(self, number: Expr) -> Memory:
        return self.full(self._stages + number)

    def advance(self) -> None:
        k, at_end = self._k, self._k.let(self.number.value >= self._stages - 1, "at_end")
        self.lap.value = k.select(at_end, 1 - self.lap.value, self.lap.value)
        self.number.value = k.select(at_end, 0, self.number.value + 1)


class RelayedProduct(Product):
    """Its engine needs no barrier, and finishes from registers."""

    most_row_registers = 34  # of a fetching thread, for all its passes

    def __init__(self, layer: Layer, shape: Shape, engine: Engine, config: Config) -> None:
        super().__init__(layer, shape, engine, config)
        self.threads, self.fetchers = engine.threads + GROUP, GROUP
        self._item = ITEM_BYTES[layer.x.dtype]
        self.lanes = _LINE_BYTES // self._item // shape.vector
        self.staged, self.ahead = False, 1

    @cached_property
    def shared_bytes(self) -> int:
        return self.stages * (self._item * (self.input_tile + self.weight_tile) + 2 * _SIGNAL_BYTES)

    @property
    def registers(self) -> int:
        return 65536 // self.threads // 8 * 8

    def _left_by(self, fetching: int) -> int:
        """The registers of each multiplying thread, if each fetching one has so many."""
        left = self.registers * self.threads - fetching * GROUP
        return min(255, left // self.engine.threads // 8 * 8)

    @property
    def fetching_registers(self) -> int:
        """More if their rows need that, or if the others have plenty to spare."""
        needed = self.passes * self.row_registers > RelayedProduct.most_row_registers
        spare = self.engine.registers + 2 * _OWN_REGISTERS <= self._left_by(_MORE_REGISTERS)
        return _MORE_REGISTERS if needed or spare else _FEW_REGISTERS

    @property
    def _allowed_registers(self) -> int:
        return self._left_by(self.fetching_registers)

    @property
    def fits_registers(self) -> bool:
        fetching = self.passes * self.row_registers <= self.most_row_registers
        return fetching and self.engine.registers + _OWN_REGISTERS <= self._allowed_registers

    def emit(self, frame: Frame, packed: str, resident: int) -> None:
        self.emit_if(frame, packed, lambda k: True)

    def emit_if(self, frame: Frame, packed: str, wanted: Callable[[Launch], Expr]) -> None:
        """`wanted` may read only what was written two launches ago, or earlier."""
        with self.launch(frame, min(self.blocks, frame.gpu.multiprocessors), 1) as (k, written):
            turn, runs = _Turn(self, k), wanted(k)
            with k.when(k.thread < self.stages):
                k.invoke("make_signal", turn.full(k.thread), GROUP + 1)
                k.invoke("make_signal", turn.free(k.thread), self.engine.threads // 32)
                k.invoke("publish_shared")
            k.barrier()
            k.await_inputs()
            with k.when(runs):
                self._take_roles(k, written, turn, k.memory(packed))

    def _take_roles(self, k: Launch, written: Layer, turn: _Turn, weights: Memory) -> None:
        groups = self.engine.threads // GROUP
        for multiplies in k.branches(k.pure("int32", "uniform", k.div(k.thread, GROUP)) < groups):
            if groups > 1 and multiplies:
                k.invoke(f"grow_registers<{self._allowed_registers}>")
            elif groups > 1:
                k.invoke(f"shrink_registers<{self.fetching_registers}>")
            with k.strided(k.block_index, k.blocks, self.blocks) as index:
                if multiplies:
                    self._multiply(self.block(k, written, index), turn)
                else:
                    self._fetch(self.block(k, written, index), turn, weights)
            if not multiplies:  # a thread must outlast its copies
                k.invoke("commit_copies")
                k.invoke("await_copies<0>")

    def _fetch(self, block: Block, turn: _Turn, weights: Memory) -> None:
        k = block.k
        thread = k.mod(k.thread, GROUP)
        rows = block.input_rows(thread)
        with k.rolled(block.count_steps(), "step") as own_step:
            step, full = k.let(block.first_step + own_step, "step"), turn.full(turn.number.value)
            k.invoke("await_signal", turn.free(turn.number.value), 1 - turn.lap.value)
            with k.when(thread == 0):
                to, source = turn.stage + self.input_tile, block.weight_tile(weights, step)
                k.invoke("copy_bulk", to, source, self._item * self.weight_tile, full)
            rows.fetch(step, turn.stage)
            k.invoke("arrive_after_copies", full)
            turn.advance()

    def _multiply(self, block: Block, turn: _Turn) -> None:
        k, e, steps = block.k, self.engine, block.count_steps()
        sums, leads_warp = e.start(k), k.mod(k.thread, 32) == 0
        before = k.variable(-1, "before")  # the stage that the engine may still be reading

        def free_the_stage_before() -> None:
            k.invoke("arrive_if", turn.free(before.value), k.all(leads_warp, before.value >= 0))

        with k.rolled(steps, "step"):
            k.invoke("await_signal", turn.full(turn.number.value), turn.lap.value)
            e.multiply(k, sums, turn.stage, turn.stage + self.input_tile, self.shape.shifts)
            if e.in_flight:
                free_the_stage_before()
            before.value = turn.number.value
            if not e.in_flight:
                free_the_stage_before()
            turn.advance()
        e.drain(k, sums)
        if e.in_flight:
            free_the_stage_before()
        block.finish(sums)
