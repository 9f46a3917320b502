"""What kernels that stream through memory share: their knobs, their loops and their arithmetic."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Symbolic, usual
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.base import Op
from tunecli.templates.base import Program, Template
from tunecli.templates.step import Step
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import LINE_BYTES, Frame, Function
from tunecli.templates.x86.emit.multiply import unrolled
from tunecli.templates.x86.emit.vector import Lanes, VectorEmitter


class Stream(Step):
    """A streaming step, planned for one config. Planning and `cycles` need no TVM."""

    def __init__(self, op: Any, cpu: Cpu, config: Config) -> None:
        self.op, self.cpu, self.config = op, cpu, config
        self.width = cpu.vector_bytes // ITEM_BYTES[op.wide]

    @classmethod
    def declines(cls, op: Any, cpu: Cpu) -> str | None:
        return None

    @classmethod
    def add_knobs(cls, space: Space, op: Any, cpu: Cpu) -> None:
        space.knob("unroll", [2, 1, 4])

    def cycles(self) -> float:
        """Of arithmetic, on one core."""
        return self.op.flops() / self.width

    def fetch(
        self, f: Function, memory: Memory, count: int, ahead: int = 0, out: bool = False
    ) -> None:
        """Ask for `count` elements that lie so many `ahead`: by default, 16 cache lines.

        A long loop body fills the core's window, so it would not reach the next misses in time.
        """
        line = LINE_BYTES // ITEM_BYTES[memory.dtype]
        if self.config["prefetch"] == "all" or (self.config["prefetch"] == "inputs" and not out):
            for at in range(0, count, line):
                f.prefetch(memory, at + (ahead or 16 * line))

    def items(self) -> int:
        """How many items of work there are to share."""
        return 1 << 20

    def work_cycles(self) -> float:
        """Of arithmetic and memory, on one core."""
        return self.cycles() + self.op.moved_bytes() / costs.L2_BYTES_PER_CYCLE

    def run(self, f: Function) -> None:
        with f.parallel(f.pieces_for(self.work_cycles())):
            self.work(f)

    @abstractmethod
    def work(self, f: Function) -> None:
        """One piece."""


class Streaming(Template):
    """The template that runs the operators of one class by one `Stream`."""

    purpose: ClassVar[str]
    step: ClassVar[type[Stream]]

    def declines(self, op: Op, target: Cpu) -> str | None:
        if not isinstance(op, self.computes):
            return f"it computes {self.purpose}"
        return self.step.declines(op, target)

    def space(self, op: Op, target: Cpu, tolerance: float) -> Space:
        space, moved = Space(), op.moved_bytes()
        self.step.add_knobs(space, op, target)
        choices = [True] if op.symbols else [True, False]  # a variable kernel decides at each call
        space.knob("parallel", choices if target.threads > 1 else [False])

        def model(config: Config) -> dict[str, float]:
            step = self.step(op, target, config)
            threads = target.threads if config["parallel"] else 1
            share = math.ceil(step.items() / threads) / step.items()
            compute = step.cycles() * share
            memory = costs.stream_cycles(target, moved * share, moved * share, moved)
            cycles = costs.overlapped(target, compute, memory)
            cycles += target.profile.launch * (1 + (threads > 1))
            if target.cold:  # in a network, every core holds its share of what the last layer wrote
                foreign = 2 * moved * max(0, share - 1 / target.threads)
                cycles += target.profile.foreign_line * foreign / LINE_BYTES
            return {"estimate_ms": costs.in_ms(target, cycles), "compute_cycles": compute}

        space.model(model)
        return space

    def build(self, op: Op, target: Cpu, config: Config) -> Program:
        return self.program(self.step(op.freed(), target, config))

    def program(self, step: Stream) -> Program:
        op, parallel = step.op, step.config["parallel"]
        frame = Frame(step.cpu, op.inputs(), op.outputs(), parallel)
        return frame.program(
            [_AloneIfBrief(step) if isinstance(op.moved_bytes(), Symbolic) and parallel else step]
        )


class _AloneIfBrief(Step):
    """A variable step, on one thread at the sizes where more would cost more than they gain."""

    def __init__(self, step: Stream) -> None:
        self.step = step

    def reserve(self, frame: Frame) -> None:
        self.step.reserve(frame)

    def pack(self, f: Function) -> None:
        self.step.pack(f)

    def run(self, f: Function) -> None:
        moved = self.step.op.moved_bytes()
        most = int(usual(moved) * 2 * costs.LAUNCH_CYCLES / usual(self.step.work_cycles()))
        for brief in f.branches(moved < most):
            with f.alone() if brief else contextlib.nullcontext():
                self.step.run(f)


def add_prefetch(space: Space, op: Op, cpu: Cpu, default: str = "all") -> None:
    """The knob for `Stream.fetch`."""
    beyond_l2 = op.moved_bytes() > cpu.l2_bytes
    space.knob("prefetch", ["none", "inputs", "all"] if beyond_l2 else ["none"], default)


def sweep(
    f: VectorEmitter,
    count: Expr,
    width: int,
    unroll: int = 1,
    aligned: Memory | None = None,
    grain: int = 1,
) -> Iterator[tuple[Expr, Lanes]]:
    """Vectors that cover `count` elements. They may overlap, so the body must bear repeating.

    With `aligned`, all but the first and the last start on a multiple of their size in it: users'
    arrays lie anywhere, and an access across two cache lines costs double. They keep to multiples
    of `grain` elements all the same.
    """
    for long in f.branches(count >= width):
        if not long:
            yield 0, Lanes(width, count)
            continue
        whole, start = Lanes(width, width), 0
        if aligned and not (isinstance(count, int) and count < 4 * width):
            yield 0, whole
            element = f.address(aligned) >> (ITEM_BYTES[aligned.dtype].bit_length() - 1)
            start = f.let(width - (element & (width - grain)))
        for turn in unrolled(f, f.let(f.div(count - start - 1, width)), unroll):
            yield start + turn * width, whole
        yield count - width, whole


@contextlib.contextmanager
def planes(
    f: Function, outer: Sequence[int], height: int
) -> Iterator[tuple[list[Expr], Expr, Expr]]:
    """This piece's lines: each plane's index, and the range of its lines to compute."""
    first, last = f.share(math.prod(outer) * height)
    with f.loop(f.div(first, height), f.div(last + height - 1, height), name="plane") as plane:
        top = f.let(plane * height)
        yield (
            f.unravel(plane, outer),
            f.let(f.max(first - top, 0)),
            f.let(f.min(last - top, height)),
        )


def constants(f: VectorEmitter, values: Sequence[float], dtype: str) -> Expr:
    """A vector of these numbers."""
    return f.shuffle([f.const(value, dtype) for value in values], range(len(values)))


def counting(f: VectorEmitter, start: Expr, width: int) -> Expr:
    """The int32 vector start, start + 1 and so on. TVM would build a `Ramp` lane by lane."""
    return constants(f, range(width), "int32") + f.cast(f.index(start), "int32")


def pairwise_sum(values: Sequence[Expr]) -> Expr:
    """Its additions do not wait for one another."""
    half = len(values) // 2
    return pairwise_sum(values[:half]) + pairwise_sum(values[half:]) if half else values[0]


def weighted(f: VectorEmitter, terms: Sequence[tuple[Expr, Expr]]) -> Expr:
    """The sum of vectors times their weights. A lone term has the weight 1, and keeps its bits."""
    (total, weight), *rest = terms
    if rest:
        total = total * weight
    for value, weight in rest:
        width = value.ty.dtype.lanes
        total = f.fma(
            value, weight if weight.ty.dtype.lanes == width else f.splat(weight, width), total
        )
    return total
