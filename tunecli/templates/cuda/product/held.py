"""What the engines share that multiply float32 on tensor cores.

    for each step:
        load the inputs into registers, and turn them into operands for the tensor cores
        multiply those by the weights' lines in shared memory, starting from zero
        add the result to the sums in ordinary float32

The tensor cores cut their sums short instead of rounding them, and that bias would grow with the
length of the sum. So each step starts from zero, and ends with its largest terms.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.templates.cuda.conv.method import Task
from tunecli.templates.cuda.emit import ptx
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.tir import Expr, Memory, ceil_div, round_up

LINE = 32  # words that a column has in a line of weights: 128 bytes, which is what wgmma swizzles
_MOST_COLUMNS = 192  # a thread holds two sums for every other one

Shares = Sequence[float]  # of a step's sums, that each of a row's outputs gets
_WHOLE = (1.0,)


class Term(NamedTuple):
    """One instruction of the tensor cores. Its operands are counted in quarters of a line."""

    dtype: str
    inputs: int
    weights: int


@dataclass(frozen=True)
class HeldRows(Engine):
    """A thread has two rows. Of these it holds eight inputs in every 32, and the sums of four
    neighbouring columns in every sixteen.

    Its array of sums goes on with those of the step in flight, and that step's two factors.
    """

    halves: int  # of each operand
    relay: bool  # on Hopper, four warps multiply together and in the background
    overlap: bool

    @property
    def in_flight(self) -> int:
        return int(self.overlap)

    @property
    @abstractmethod
    def terms(self) -> Sequence[Term]: ...

    @abstractmethod
    def convert(self, k: Launch, inputs: Memory, row: Expr, words: Memory, header: Memory) -> Expr:
        """Write a row's operands to every other of the words. Gives the factor for its sums."""

    @property
    def header(self) -> int:
        """Words in a weight tile before its lines."""
        return 0

    @property
    def lines(self) -> int:
        """Of weights, for one step and tap."""
        return ceil_div(max(term.weights for term in self.terms) + 1, 4)

    @property
    def pitch(self) -> int:
        return self.depth + 4  # neighbouring rows start in different banks

    @property
    def registers(self) -> int:
        operands = (16 * self.lines + 8) * self.overlap + max(16 * self.lines, self.depth // 2)
        return operands + self.outputs * self.count + (self.count if self.relay else 24)

    @property
    def count(self) -> int:
        """A thread's sums, for each of a row's outputs."""
        return self.columns // 2

    def cycles(self, gpu: Gpu) -> tuple[float, float]:
        products = len(self.terms) * self.rows * self.columns * 16
        loaded = products * 2 / (64 if self.relay else 16) + self.rows * self.depth * 4
        if self.relay:
            return products / gpu.profile.wgmma_per_cycle, loaded / 128
        return (
            products / gpu.profile.mma_per_cycle + self.threads / 128 * self.instructions,
            loaded / 128,
        )

    def tile_sizes(self, shifts: range) -> tuple[int, int]:
        """The weights' lines start where the swizzle does, which repeats after eight of them."""
        inputs = round_up(super().tile_sizes(shifts)[0] + self.header, 8 * LINE) - self.header
        return inputs, self.header + len(shifts) * self.lines * self.columns * LINE

    def word_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr, Expr]:
        """A word of a line meets word j of one of the four lanes that share a row.

        Gives that lane, j and the column.
        """
        extents = [self.columns // 16, 2, 4, 2, 8, 4]
        sixteen, pair, owner, odd, piece, lane = k.unravel(place, extents)
        j = k.let(k.index(piece) ^ (2 * owner + odd))
        return lane, j, k.let(16 * sixteen + 4 * owner + 2 * pair + odd, "column")

    def start(self, k: Launch) -> Memory:
        for term in self.terms if self.relay else ():
            k.frame.prelude[ptx.wgmma_from_registers(term.dtype, self.columns)] = None
        sums = k.zeros((self.outputs + 1) * self.count + 2)
        if self.relay:
            self._pin(k, sums)
        return sums

    def _pin(self, k: Launch, sums: Memory) -> None:
        with k.unrolled(self.count) as i:
            k.invoke("pin", self._step_sums(sums) + i)

    def _seat(self, k: Launch) -> tuple[Expr, Expr]:
        """The first of the thread's rows, and its place among the four lanes that share them."""
        warp, row, lane = k.unravel(k.thread, [self.threads // 32, 8, 4])
        return 16 * warp + row, lane

    def own_values(self, k: Launch, first: Memory) -> Memory:
        """The thread's eight in every 32 of a step."""
        values = k.floats(self.depth // 4)
        with k.unrolled(self.depth // LINE) as i:
            k.copy(values + 8 * i, first + LINE * i, 8)
        return values

    def own_inputs(self, k: Launch, inputs: Memory) -> Memory:
        """Where the thread's first row begins. Its second is eight rows further on."""
        first_row, lane = self._seat(k)
        return inputs + k.let(first_row * self.pitch + 8 * lane, "inputs")

    def operands(
        self, k: Launch, values: Callable[[Expr], Memory], weights: Memory
    ) -> tuple[Memory, Memory]:
        """From the `values` of each of the two rows: their words, and their sums' factors."""
        words, factors = k.array("uint32", 16 * self.lines, name="words"), k.floats(2, "factors")
        header = weights + 8 * k.mod(k.thread, 4)
        with k.unrolled(2) as row:
            k.write(factors, row, self.convert(k, values(row), row, words + row, header))
        return words, factors

    def lines_of(self, weights: Memory, tap: Expr) -> Memory:
        return weights + (self.header + tap * self.lines * self.columns * LINE)

    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        inputs = self.own_inputs(k, inputs)
        with k.unrolled(len(shifts)) as t:

            def values(row: Expr) -> Memory:
                return self.own_values(k, inputs + (t * shifts.step + 8 * row) * self.pitch)

            words, factors = self.operands(k, values, weights)
            if not self.relay:
                self.multiply_by_warps(k, sums, words, factors, self.lines_of(weights, t))
                return
            if self.overlap:
                k.invoke("keep_order")
                self.add_step(k, sums)
            self.start_step(k, sums, words, factors, self.lines_of(weights, t))
            if not self.overlap:
                self.add_step(k, sums)

    def _step_sums(self, sums: Memory) -> Memory:
        return sums + self.outputs * self.count

    def start_step(
        self, k: Launch, sums: Memory, words: Memory, factors: Memory, lines: Memory
    ) -> None:
        """Four warps multiply, in the background until `add_step`."""
        step_sums = self._step_sums(sums)
        step_factors, count = step_sums + self.count, 16 * self.lines
        # The last step read its words until now.
        read = k.array("uint32", count, name="read")
        with k.unrolled(count) as i:
            k.invoke("hand_over", read + i, k.read(words, i))
        with k.unrolled(2) as i:
            k.write(step_factors, i, k.read(factors, i))
        self._pin(k, sums)
        k.invoke("begin_products")
        for n, term in enumerate(self.terms):
            line, quarter = divmod(term.weights, 4)
            b_on = line * self.columns * 2 * LINE + 16 * quarter
            operands = read + 4 * term.inputs, lines, b_on, int(n > 0)
            k.invoke(f"wgmma_held_{term.dtype}<{self.columns}>", step_sums, *operands)
        k.invoke("commit_products")

    def multiply_by_warps(
        self,
        k: Launch,
        sums: Memory,
        words: Memory,
        factors: Memory,
        lines: Memory,
        shares: Shares = _WHOLE,
    ) -> None:
        """Sixteen columns at a time, which each warp loads for itself."""
        octet, upper, low = k.unravel(k.mod(k.thread, 32), [2, 2, 8])
        with k.unrolled(self.columns // 16) as sixteen:
            step_sums, column = k.zeros(8, "step_sums"), 16 * sixteen + 8 * octet + low
            for term in self.terms:
                line, quarter = divmod(term.weights, 4)
                at = (line * self.columns + column) * LINE + ((2 * quarter + upper) ^ low) * 4
                k.invoke("load_matrices<0>", b := k.array("uint32", 4, name="b"), lines + at)
                for pair in 0, 1:
                    operands = step_sums + 4 * pair, words + 4 * term.inputs, b + 2 * pair
                    k.invoke(f"mma_{term.dtype}", *operands)
            with k.unrolled(8) as i:
                self._add(k, sums, 8 * sixteen + i, k.read(step_sums, i), factors, shares)

    def _add(
        self, k: Launch, sums: Memory, i: Expr, value: Expr, factors: Memory, shares: Shares
    ) -> None:
        """The i-th of a step's sums, in the tensor cores' order."""
        sixteen, pair, row, odd = i // 8, i // 4 % 2, i // 2 % 2, i % 2
        at = row * (self.count // 2) + 4 * sixteen + 2 * pair + odd
        for output, share in enumerate(shares):
            if share:
                factor = k.read(factors, row) * k.number(share)
                k.add_product(sums, output * self.count + at, value, factor)

    def drain(self, k: Launch, sums: Memory) -> None:
        if self.overlap:
            self.add_step(k, sums)

    def add_step(self, k: Launch, sums: Memory, shares: Shares = _WHOLE) -> None:
        k.invoke("await_products<0>")
        self._pin(k, sums)
        step_sums = self._step_sums(sums)
        with k.unrolled(self.count) as i:
            self._add(k, sums, i, k.read(step_sums, i), step_sums + self.count, shares)

    def results(self, k: Launch, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        first_row, lane = self._seat(k)
        with k.unrolled(2) as row, k.unrolled(self.columns // 16) as j:
            own = sums + (row * (self.count // 2) + 4 * j)
            yield 0, first_row + 8 * row, 16 * j + 4 * lane, own


def add_held_knobs(space: Space, task: Task) -> None:
    even = [round_up(ceil_div(task.layer.out_channels, n), 16) for n in (1, 2, 3, 4)]
    widths = {n for n in (16, 32, 64, 96, 128, *even) if n <= min(_MOST_COLUMNS, even[0])}
    space.untimed = True
    space.knob("columns", sorted(widths), 64)
    space.knob("groups", [1, 2, 3], 2)
    space.knob("halves", [2, 1])
    space.knob("stages", [2, 3, 4, 5, 6, 8], 3)
    space.knob("relay", [True, False] if task.gpu.capability == 90 else [False])
    space.knob("overlap", [False, True] if task.gpu.capability == 90 else [False])
    space.require("only a relay overlaps", lambda c: c["relay"] or not c["overlap"])
    space.prefer(lambda c: c["relay"] == (task.gpu.capability == 90))
    space.couple("columns", "groups", "stages")


def block_of(c: Config, depth: int) -> tuple:
    """The fields of `HeldRows`."""
    return (
        64 * c["groups"],
        c["columns"],
        depth,
        128 * c["groups"],
        1,
        c["halves"],
        c["relay"],
        c["overlap"],
    )
