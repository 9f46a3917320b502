"""Convolution as an implicit matrix product in strict float32.

for each four terms of the thread's slice of a step:
    load them for `thread_rows` rows of the inputs
    for each of the four: load `thread_columns` weights, and add all the products
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.conv.method import Task
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.cuda.product.implicit import Implicit
from tunecli.templates.tir import Expr, Memory


@dataclass(frozen=True)
class Scalar(Engine):
    thread_rows: int
    thread_columns: int

    @classmethod
    def of(cls, c: Config) -> "Scalar":
        down, across, slices = c["threads_down"], c["threads_across"], c["slices"]
        tile = c["thread_rows"], c["thread_columns"]
        depth, threads = c["slice_depth"] * slices, down * across * slices
        return cls(down * tile[0], across * tile[1], depth, threads, slices, *tile)

    @property
    def pitch(self) -> int:
        return self.depth + 4  # neighbouring rows start in different banks

    @property
    def registers(self) -> int:
        return self.thread_rows * (self.thread_columns + 4) + 2 * self.thread_columns

    def cycles(self, gpu: Gpu) -> tuple[float, float]:
        terms = self.threads / 32 * self.depth / self.slices
        loads = terms * (self.thread_rows + self.thread_columns) / 4
        products = (
            terms * self.thread_rows * self.thread_columns * (2 if gpu.capability == 80 else 1)
        )
        return (
            products * gpu.profile.gemm_stalls + loads
        ) / 4, loads * gpu.profile.gemm_load_cycles

    def weight_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr]:
        return k.div(place, self.columns), k.mod(place, self.columns)

    def start(self, k: Launch) -> Memory:
        return k.zeros(self.thread_rows * self.thread_columns)

    @property
    def _grid(self) -> tuple[int, int]:
        return self.rows // self.thread_rows, self.columns // self.thread_columns

    def _seat(self, k: Launch) -> tuple[Expr, Expr, Expr]:
        """The thread's slice, first row and first column.

        Each four lanes form a square: shared memory serves a 16-byte load twice as fast when
        they ask for only two addresses.
        """
        down, across = self._grid
        part, y, x, odd_y, odd_x = k.unravel(k.thread, [self.slices, down // 2, across // 2, 2, 2])
        return part, 2 * y + odd_y, 4 * (2 * x + odd_x)

    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        assert len(shifts) == 1  # its loads are hidden already, so it does not slide
        (down, across), (part, row, column) = self._grid, self._seat(k)
        depth = self.depth // self.slices
        first = (
            part * depth * self.rows + 4 * row
            if self.transposed
            else row * self.pitch + part * depth
        )
        inputs += k.let(first, "inputs")
        weights += k.let(part * depth * self.columns + column, "weights")
        with k.unrolled(depth // 4) as four:
            a = k.floats(4 * self.thread_rows, "a")
            with k.unrolled(self.thread_rows) as i:
                at = i * down * self.pitch + 4 * four
                if self.transposed:  # a load has one term of four rows
                    at = (4 * four + i % 4) * self.rows + i // 4 * 4 * down
                k.copy(a + 4 * i, inputs + at, 4)
            with k.unrolled(4) as term:
                b = k.floats(self.thread_columns, "b")
                with k.unrolled(self.thread_columns // 4) as j:
                    k.copy(
                        b + 4 * j, weights + ((4 * four + term) * self.columns + 4 * across * j), 4
                    )
                with k.unrolled(self.thread_rows) as i, k.unrolled(self.thread_columns) as j:
                    at = i * self.thread_columns + j
                    own = (i // 4 * 4 + term) * 4 + i % 4 if self.transposed else 4 * i + term
                    k.add_product(sums, at, k.read(a, own), k.read(b, j))

    def results(self, k: Launch, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        (down, across), (part, row, column) = self._grid, self._seat(k)
        with k.unrolled(self.thread_rows) as i, k.unrolled(self.thread_columns // 4) as j:
            own = sums + (i * self.thread_columns + 4 * j)
            y = 4 * (row + i // 4 * down) + i % 4 if self.transposed else row + i * down
            yield part, y, column + 4 * across * j, own


def add_scalar_knobs(space: Space) -> None:
    space.knob("thread_rows", [2, 3, 4, 5, 6, 7, 8], 4)
    space.knob("thread_columns", [4, 8, 12], 4)
    space.knob("threads_down", [2, 4, 8, 16, 32, 64], 8)
    space.knob("threads_across", [2, 4, 8, 16, 32], 8)
    space.knob("slices", [1, 2, 4, 8])
    space.knob("slice_depth", [8, 16, 32], 16)
    space.knob("stages", [2, 3, 4])
    space.couple("thread_rows", "threads_down")
    space.couple("thread_columns", "threads_across")
    space.couple("threads_down", "threads_across", "slices")
    space.couple("slices", "slice_depth")
    space.also_start(thread_rows=8, thread_columns=8, threads_down=16)
    space.require(
        "a slice has half a warp or more", lambda c: c["threads_down"] * c["threads_across"] >= 16
    )


class Gemm(Implicit):
    name = "cuda.gemm"
    dtypes = ("float32",)

    def add_engine_knobs(self, space: Space, task: Task) -> None:
        add_scalar_knobs(space)

    def engine(self, layer: Layer, config: Config) -> Engine:
        return Scalar.of(config)
