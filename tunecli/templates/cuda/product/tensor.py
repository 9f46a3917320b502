"""Convolution on tensor cores: float16 and bfloat16 products, added up in float32.

Both operands lie in shared memory in rows of 64 values, whose eight 16-byte pieces are permuted
by the row's number. Eight rows of one piece then cover all the banks, as both instructions need.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.ops.conv.layer import Layer
from tunecli.templates.cuda.conv.method import Task
from tunecli.templates.cuda.emit import ptx
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import widest
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.cuda.product.implicit import Implicit
from tunecli.templates.tir import Expr, Memory, round_up

DEPTH = 64


@dataclass(frozen=True)
class TensorCores(Engine):
    """Each warp holds `down` × `across` fragments of 16 rows and 8 columns."""

    dtype: str
    down: int
    across: int

    @property
    def run(self) -> int:
        return 2

    @property
    def pitch(self) -> int:
        return DEPTH

    def input_place(self, k: Launch, row: Expr, depth: Expr) -> Expr:
        return row * DEPTH + (k.index(depth) ^ (k.index(row) & 7) * 8)

    def transposed_place(self, k: Launch, depth: Expr, index: Expr, width: int = 0) -> Expr:
        return self.input_place(k, k.div(index, 64) * DEPTH + depth, k.mod(index, 64))

    def weight_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr]:
        column = k.div(place, DEPTH)
        return k.mod(place, DEPTH) ^ (column & 7) * 8, column

    def start(self, k: Launch) -> Memory:
        return k.zeros(4 * self.down * self.across)

    def corner(self, k: Launch, i: Expr) -> tuple[Expr, Expr]:
        """The row and column at which the warp's i-th row of fragments begins."""
        beside = self.columns // (8 * self.across)
        y, x, _ = k.unravel(k.thread, [self.threads // 32 // beside, beside, 32])
        return (i * (self.rows // 16 // self.down) + y) * 16, x * self.across * 8

    def results(self, k: Launch, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        y, x = k.unravel(k.mod(k.thread, 32), [8, 4])
        with k.unrolled(self.down) as i:
            row, column = self.corner(k, i)
            with k.unrolled(self.across) as j, k.unrolled(2) as half:
                own = sums + ((i * self.across + j) * 4 + 2 * half)
                yield 0, row + 8 * half + y, column + 8 * j + 2 * x, own


class WarpProducts(TensorCores):
    """`mma`: each warp loads its operands into registers."""

    @property
    def registers(self) -> int:
        return 4 * self.down * self.across + 8 * self.down + 4 * self.across + 8

    def cycles(self, gpu: Gpu) -> tuple[float, float]:
        loaded = self.threads / 32 * (16 * self.down + 8 * self.across) * DEPTH * 2
        return self.rows * self.columns * DEPTH / gpu.profile.mma_per_cycle, loaded / 128

    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        high, middle, low = k.unravel(k.mod(k.thread, 32), [2, 2, 8])

        def load(to: Memory, tile: Memory, index: Expr, depth: Expr) -> None:
            """The lane's matrix starts at that row or column, and depth."""
            if self.transposed:
                place = self.transposed_place(k, depth + low, index)
            else:
                place = self.input_place(k, index + low, depth)
            k.invoke(f"load_matrices<{self.transposed:d}>", to, tile + place)

        with k.unrolled(len(shifts)) as t, k.unrolled(DEPTH // 16) as part:
            a = k.array("uint32", 4 * self.down, name="a")
            b = k.array("uint32", 2 * self.across, name="b")
            with k.unrolled(self.down) as i:
                row = self.corner(k, i)[0] + t * shifts.step + 8 * middle
                load(a + 4 * i, inputs, row, 16 * part + 8 * high)
            with k.unrolled(self.across // 2) as j:
                column = self.corner(k, 0)[1] + 16 * j + 8 * high
                load(b + 4 * j, weights + t * self.columns * DEPTH, column, 16 * part + 8 * middle)
            with k.unrolled(self.down) as i, k.unrolled(self.across) as j:
                own = sums + 4 * (i * self.across + j)
                k.invoke(f"mma_{self.dtype}", own, a + 4 * i, b + 2 * j)


class GroupProducts(TensorCores):
    """`wgmma`: four warps multiply 64 rows straight from shared memory, in the background."""

    @property
    def in_flight(self) -> int:
        return 1

    @property
    def registers(self) -> int:
        return 4 * self.down * self.across + 16

    def cycles(self, gpu: Gpu) -> tuple[float, float]:
        loaded = self.rows / 64 * (64 + self.columns) * DEPTH * 2
        return self.rows * self.columns * DEPTH / gpu.profile.wgmma_per_cycle, loaded / 128

    def start(self, k: Launch) -> Memory:
        k.frame.prelude[ptx.wgmma(self.dtype, self.columns, self.transposed)] = None
        sums = super().start(k)
        self._pin(k, sums)
        return sums

    def _pin(self, k: Launch, sums: Memory) -> None:
        with k.unrolled(4 * self.down * self.across) as i:
            k.invoke("pin", sums + i)

    def await_tiles(self, k: Launch) -> None:
        k.invoke("publish_shared")
        k.barrier()

    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        inputs += k.let(k.pure("int32", "uniform", k.div(k.thread, 128)) * 64 * DEPTH, "inputs")
        product = f"wgmma_{self.dtype}<{self.columns}, {self.transposed:d}>"
        deeper = 16 * (64 if self.transposed else 1)
        k.invoke("begin_products")
        with k.unrolled(len(shifts)) as t, k.unrolled(DEPTH // 16) as part:
            with k.unrolled(self.down) as i:
                # The swizzle goes by address, so a tile may begin at any row.
                a_on = (i * (self.rows // self.down) + t * shifts.step) * DEPTH + deeper * part
                b_on = t * self.columns * DEPTH + deeper * part
                own = sums + 4 * self.across * i
                k.invoke(product, own, inputs, a_on, weights, b_on)
        k.invoke("commit_products")

    def drain(self, k: Launch, sums: Memory) -> None:
        k.invoke("await_products<0>")
        self._pin(k, sums)


@dataclass(frozen=True)
class RelayedGroupProducts(GroupProducts):
    """Packing permutes the columns, so that a thread's sums are whole vectors of the output."""

    vector: int

    @property
    def run(self) -> int:
        return self.vector

    def weight_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr]:
        depth, column = super().weight_index(k, place)
        outer, pair, lane, odd = k.unravel(column, [self.across, self.run // 2, 4, 2])
        return depth, (4 * outer + lane) * self.run + 2 * pair + odd

    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        k.invoke("publish_shared")
        super().multiply(k, sums, inputs, weights, shifts)
        k.invoke(f"await_products<{self.in_flight}>")

    def results(self, k: Launch, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        y, lane = k.unravel(k.mod(k.thread, 32), [8, 4])
        with k.unrolled(self.down) as i, k.unrolled(2) as half:
            row, values = self.corner(k, i)[0] + 8 * half + y, k.floats(self.run)
            with k.unrolled(self.columns // (4 * self.run)) as outer:
                first = sums + (4 * i * self.across + 2 * self.run * outer + 2 * half)
                with k.unrolled(self.run) as v:
                    k.write(values, v, k.read(first, v // 2 * 4 + v % 2))
                yield 0, row, (4 * outer + lane) * self.run, values
                with k.unrolled(self.run) as v:  # the caller may have scaled them
                    k.write(first, v // 2 * 4 + v % 2, k.read(values, v))


class Mma(Implicit):
    name = "cuda.mma"
    dtypes = ("float16", "bfloat16")
    slides = True

    def add_engine_knobs(self, space: Space, task: Task) -> None:
        space.knob("warp_rows", [16, 32, 48, 64], 32)
        space.knob("warp_columns", [16, 32, 48, 64], 32)
        space.knob("warps_down", [1, 2, 4, 8], 2)
        space.knob("warps_across", [1, 2, 4], 2)
        space.knob("stages", [2, 3, 4, 6])
        space.couple("warp_rows", "warps_down")
        space.couple("warp_columns", "warps_across")
        space.also_start(warp_rows=64, warp_columns=64)

    def engine(self, layer: Layer, c: Config) -> Engine:
        rows, columns = c["warp_rows"] * c["warps_down"], c["warp_columns"] * c["warps_across"]
        threads = 32 * c["warps_down"] * c["warps_across"]
        fragments = c["warp_rows"] // 16, c["warp_columns"] // 8
        return WarpProducts(rows, columns, DEPTH, threads, 1, layer.x.dtype, *fragments)


class Wgmma(Implicit):
    name = "cuda.wgmma"
    dtypes = ("float16", "bfloat16")
    slides = True

    def declines_layer(self, task: Task) -> str | None:
        return super().declines_layer(task) if task.gpu.capability == 90 else "it needs sm_90"

    def add_engine_knobs(self, space: Space, task: Task) -> None:
        channels = task.layer.out_channels
        even = [round_up(-(-channels // n), 8) for n in (1, 2, 3, 4)]
        widths = {n for n in (16, 32, 64, 96, 128, 256, *even) if n <= min(256, even[0])}
        space.knob("columns", sorted(widths), 64)
        space.knob("groups", [1, 2, 3, 4])
        space.knob("group_rows", [64, 128])
        space.knob("stages", [3, 4, 5, 6, 8])
        space.couple("columns", "groups", "group_rows")

    def engine(self, layer: Layer, c: Config) -> Engine:
        rows, threads = c["groups"] * c["group_rows"], 128 * c["groups"]
        fragments = c["group_rows"] // 64, c["columns"] // 8
        block = rows, c["columns"], DEPTH, threads, 1, layer.x.dtype
        if c.get("relay"):
            vector = math.gcd(widest(layer.y.dtype), c["columns"] // 4)
            return RelayedGroupProducts(*block, *fragments, vector)
        return GroupProducts(*block, *fragments)

    def add_layer_knobs(self, space: Space, task: Task, tolerance: float) -> None:
        space.knob("relay", [False, True])
        space.knob("stages", [2, 3, 4, 5, 6, 8], 3)
        space.require("a stage is left to fill", lambda c: c["relay"] or c["stages"] > 2)
        space.require("a relay has up to three groups", lambda c: not c["relay"] or c["groups"] < 4)
        space.prefer(lambda c: not c["relay"])  # it has not been timed
        space.also_start(relay=True, groups=2, slide=True)
