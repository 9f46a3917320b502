"""The part of a product that differs between float32 arithmetic and the tensor cores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from tunecli.core.machine import Gpu
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.tir import Expr, Memory, round_up


@dataclass(frozen=True)
class Engine(ABC):
    """How a block multiplies a tile of inputs by a tile of weights."""

    rows: int
    columns: int
    depth: int
    threads: int
    slices: int  # sets of threads that share out each step's depth
    transposed: bool = field(default=False, kw_only=True)  # in both tiles, the depth is outermost

    @property
    def in_flight(self) -> int:
        """The steps that may still be multiplying when the next begins."""
        return 0

    @property
    def overlaps(self) -> bool:
        """Whether its threads go on while the tensor cores multiply."""
        return self.in_flight > 0

    @property
    def run(self) -> int:
        """The neighbouring columns that a thread holds."""
        return 4

    @property
    def planes(self) -> int:
        """The positions of the input that a row stands for."""
        return 1

    @property
    def outputs(self) -> int:
        """And those of the output."""
        return 1

    def halo(self, shifts: range) -> int:
        """The rows that an input tile has beyond the block's own."""
        return shifts[-1]

    @property
    @abstractmethod
    def pitch(self) -> int:
        """Between the rows of an input tile, in elements."""

    @property
    @abstractmethod
    def registers(self) -> int:
        """For its sums and operands."""

    @abstractmethod
    def cycles(self, gpu: Gpu) -> tuple[float, float]:
        """For one step: of a multiprocessor's arithmetic, and of its shared memory."""

    @property
    def instructions(self) -> float:
        """Of one warp, to prepare a step for the tensor cores and to add up what they give."""
        return 0.0

    def additions(self, depth: int) -> float:
        """A sum of `depth` products rounds as much as so many additions in float32."""
        return depth / self.slices

    def tile_sizes(self, shifts: range) -> tuple[int, int]:
        """Of a stage's inputs and its weights, in elements."""
        inputs = self.planes * (self.rows + round_up(self.halo(shifts), 8)) * self.pitch
        return inputs, len(shifts) * self.depth * self.columns

    def write_weight(self, k: Launch, tile: Memory, shift: Expr, place: Expr, value: Expr) -> None:
        """Into a packed tile. `place` is as `weight_index` takes it."""
        k.write(held := k.floats(1), 0, value)
        k.copy(tile + (shift * self.depth * self.columns + place), held, 1)

    def input_place(self, k: Launch, row: Expr, depth: Expr) -> Expr:
        return row * self.pitch + depth

    def transposed_place(self, k: Launch, depth: Expr, index: Expr, width: int) -> Expr:
        """Of a row or a column, in a transposed tile of `width` of them."""
        return depth * width + index

    @abstractmethod
    def weight_index(self, k: Launch, place: Expr) -> tuple[Expr, Expr]:
        """The depth and column that a place in a weight tile holds."""

    @abstractmethod
    def start(self, k: Launch) -> Memory:
        """A thread's sums."""

    def await_tiles(self, k: Launch) -> None:
        k.barrier()

    @abstractmethod
    def multiply(
        self, k: Launch, sums: Memory, inputs: Memory, weights: Memory, shifts: range
    ) -> None:
        """Weight tile t meets the inputs from row `shifts[t]` on."""

    def drain(self, k: Launch, sums: Memory) -> None:  # noqa: B027
        """Wait for the steps in flight."""

    @abstractmethod
    def results(self, k: Launch, sums: Memory) -> Iterator[tuple[Expr, Expr, Expr, Memory]]:
        """Emits loops over the thread's runs, and yields their slice, row, column and sums."""
