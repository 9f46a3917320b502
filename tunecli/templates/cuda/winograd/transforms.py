"""Winograd's transforms of a tile, an axis at a time, handed on through shared memory.

A block takes `width` columns: vectors of four channels, of one tile or of several. Each thread
transforms one line of one column, so that even a small layer has threads for the whole GPU.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tunecli.core.machine import Gpu
from tunecli.templates.bilinear import apply_matrix
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.side import SideJob
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel

VECTOR = 4

Index = list[Expr]  # within a tile
Read = Callable[[Index], Memory]
Write = Callable[[Callable[[Expr], Index], Memory], None]  # the last line's places, and its vectors


@dataclass(frozen=True, eq=False)
class Transform:
    matrices: Sequence[np.ndarray]
    extents: Sequence[int]  # of the columns
    width: int

    @cached_property
    def _lines(self) -> list[list[int]]:
        """For each stage, the extents of the other axes."""
        outs, ins = zip(*(matrix.shape for matrix in self.matrices), strict=True)
        return [[*outs[:d], *ins[d + 1 :]] for d in range(len(outs))]

    @cached_property
    def threads(self) -> int:
        return self.width * max(map(math.prod, self._lines))

    @cached_property
    def _box(self) -> list[int]:
        """Holds the tile between any two stages, so that each line is replaced where it lies."""
        shapes = [matrix.shape for matrix in self.matrices]
        return [shapes[0][0], *map(max, shapes[1:])]

    @cached_property
    def shared_bytes(self) -> int:
        return (len(self.matrices) > 1) * math.prod(self._box) * self.width * VECTOR * 4

    @property
    def blocks(self) -> int:
        return ceil_div(math.prod(self.extents), self.width)

    @cached_property
    def _registers(self) -> int:
        return 32 + 8 * ceil_div(VECTOR * max(sum(matrix.shape) for matrix in self.matrices), 12)

    def resident(self, gpu: Gpu) -> int:
        if not 32 <= self.threads <= 1024:
            return 0
        return cost.resident_blocks(gpu, self.threads, self._registers, self.shared_bytes)

    def cycles(self, gpu: Gpu, moved_bytes: float, live_bytes: float) -> float:
        costs = gpu.profile
        lengths = [
            sum(matrix.shape) * costs.transform_line_instructions for matrix in self.matrices
        ]
        warps = [ceil_div(math.prod(lines) * self.width, 32) for lines in self._lines]
        issued = sum(n * length for n, length in zip(warps, lengths, strict=True))
        issued += costs.transform_thread_instructions * max(warps)
        alone = costs.transform_lone_cycles * sum(lengths) + costs.transform_stage_cycles * len(
            lengths
        )
        partial_lines = 1 + costs.transform_narrow_columns / self.width
        memory = cost.memory_cycles(gpu, moved_bytes * partial_lines, live_bytes)
        return cost.grid_cycles(gpu, self.blocks, self.resident(gpu), issued / 4, alone, memory)

    @contextmanager
    def launch(
        self, frame: Frame, name: str, side: SideJob
    ) -> Iterator[tuple[Launch, list[Expr], Expr]]:
        """Gives the thread's column, and whether it is wanted. Spare threads repeat the last."""
        count = math.prod(self.extents)
        with side.beside(frame, name, self.blocks, self.threads, self.shared_bytes) as (k, block):
            column = k.let(block * self.width + k.mod(k.thread, self.width), "column")
            wanted = count % self.width == 0 or column < count
            yield k, k.unravel(k.let(k.min(column, count - 1)), self.extents), wanted

    def emit(self, k: Launch, read: Read, write: Write, wanted: Expr) -> None:
        tile = k.shared("float32") if self.shared_bytes else None
        line, lane = k.unravel(k.thread, [self.threads // self.width, self.width])
        k.await_inputs()
        for d, (matrix, others) in enumerate(zip(self.matrices, self._lines, strict=True)):
            last = d == len(self.matrices) - 1
            if d:
                k.barrier()
            busy = math.prod(others) * self.width == self.threads or line < math.prod(others)
            with k.when(k.all(busy, not last or wanted)):
                around = k.unravel(line, others)

                def index(j: Expr, around: Index = around, d: int = d) -> Index:
                    return [*around[:d], j, *around[d:]]

                def place(j: Expr, index: Callable[[Expr], Index] = index) -> Memory:
                    assert tile is not None
                    return tile + (ravel(index(j), self._box) * self.width + lane) * VECTOR

                outs, ins = matrix.shape
                given = [k.load(place(j), VECTOR) if d else read(index(j)) for j in range(ins)]
                results = transformed(k, matrix, given, VECTOR)
                if last:
                    write(index, results)
                else:
                    with k.unrolled(outs) as j:
                        k.copy(place(j), results + j * VECTOR, VECTOR)


def transformed(k: Launch, matrix: np.ndarray, given: Sequence[Memory], width: int) -> Memory:
    """The matrix times these vectors of `width` values."""

    def scale_add(factor: float, value: Expr, total: Expr) -> Expr:
        return k.number(factor) * value if total is None else k.fma(k.number(factor), value, total)

    results = k.floats(len(matrix) * width, "results")
    with k.unrolled(width) as v:
        for j, value in enumerate(
            apply_matrix(matrix, [k.read(g, v) for g in given], k.let, scale_add)
        ):
            k.write(results, j * width + v, k.number(0) if value is None else value)
    return results
