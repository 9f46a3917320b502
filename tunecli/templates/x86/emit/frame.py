"""The frame of an emitted x86 kernel: its arguments, its memory and its threads."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tunecli.core.machine import Cpu
from tunecli.core.tensors import ITEM_BYTES, Signature, Tensor
from tunecli.templates.base import Program
from tunecli.templates.tir import Expr, Memory, round_up
from tunecli.templates.x86.emit.vector import VectorEmitter

PIPELINE = "tunecli-x86"
LINE_BYTES = 64

# packed: lasts from `pack` on. shared: for one call. private: for one call, each thread its own.
Area = Literal["packed", "shared", "private"]


@dataclass(frozen=True)
class Region:
    area: Area
    start: int  # in bytes
    dtype: str


class Frame:
    """Lays out a kernel's memory, then builds its functions around the code that uses it."""

    def __init__(self, cpu: Cpu, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.cpu, self.inputs, self.outputs = cpu, tuple(inputs), tuple(outputs)
        self.regions: dict[str, Region] = {}
        self.used: dict[Area, int] = {"packed": 0, "shared": 0, "private": 0}

    def reserve(self, name: str, dtype: str, size: int, area: Area) -> str:
        """Set aside `size` elements, aligned, with a spare line that loads may run into.

        With no constants to pack ahead of time, what would be packed is shared.
        """
        if area == "packed" and not any(tensor.constant for tensor in self.inputs):
            area = "shared"
        self.regions[name] = Region(area, self.used[area], dtype)
        self.used[area] += round_up(size * ITEM_BYTES[dtype], LINE_BYTES) + LINE_BYTES
        return name

    @property
    def thread_bytes(self) -> int:
        """From one thread's private memory to the next's.

        Hardware prefetchers run several strides past the end. Without a gap they would keep
        taking lines from the next core, which can cost half the kernel's speed.
        """
        own = self.used["private"]
        return own and own + min(2 * own, 2 << 20) + (64 << 10)

    def program(
        self, run: Callable[["Function"], None], pack: Callable[["Function"], None] | None = None
    ) -> Program:
        """`pack` runs at bind if there are constants, and otherwise before `run`, in each call."""
        import tvm

        sizes = self.used["packed"], self.used["shared"], self.thread_bytes
        signature = Signature(self.inputs, self.outputs, True, *sizes)
        functions = {}
        main = Function(self, signature.variables, self.outputs)
        if pack and signature.constants:
            pack(packer := Function(self, signature.constants, ()))
            functions["pack"] = packer.function("pack")
        elif pack:
            pack(main)
        run(main)
        functions["main"] = main.function("main")
        return Program(tvm.IRModule(functions), signature, PIPELINE)


class Function(VectorEmitter):
    """`main` or `pack`. All its work stands inside `parallel` blocks."""

    def __init__(self, frame: Frame, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        super().__init__(frame.cpu)
        self.frame = frame
        self._tensors = {t.name: (t, self.parameter(t.name, t.shape, t.dtype)) for t in inputs}
        self._packed = self._bytes("packed")
        self._tensors |= {t.name: (t, self.parameter(t.name, t.shape, t.dtype)) for t in outputs}
        self._scratch = self._bytes("scratch")
        self.threads = self.scalar_parameter("threads")
        self.thread: Expr = None

    def _bytes(self, name: str) -> Any:
        size = self.tirx.Var(f"{name}_bytes", self.index_dtype)
        return self.parameter(name, [size], "uint8", LINE_BYTES)

    @contextlib.contextmanager
    def parallel(self) -> Iterator[None]:
        """Every thread runs the body, and all finish before what follows starts."""
        with self.loop(self.threads, name="thread", kind="PARALLEL") as self.thread:
            yield
        self.thread = None

    def share(self, count: Expr) -> tuple[Expr, Expr]:
        """This thread's range of `count` items."""
        first, last = (self.div((self.thread + n) * count, self.threads) for n in (0, 1))
        return self.let(first, "first"), self.let(last, "last")

    @contextlib.contextmanager
    def each(self, extents: Sequence[int]) -> Iterator[list[Expr]]:
        """This thread's share of a loop nest."""
        count = 1
        for extent in extents:
            count *= extent
        with self.loop(*self.share(count), name="item") as item:
            yield self.unravel(item, extents)

    def memory(self, name: str, dtype: str | None = None, thread: Expr = None) -> Memory:
        """A tensor or a region, as its own type or as `dtype`. Private ones default to ours."""
        if name in self._tensors:
            tensor, buffer = self._tensors[name]
            return self.view(buffer, dtype or tensor.dtype, name=name)
        region = self.frame.regions[name]
        start: Expr = region.start
        if region.area == "private":
            thread = self.thread if thread is None else thread
            start += self.frame.used["shared"] + thread * self.frame.thread_bytes
        buffer = self._packed if region.area == "packed" else self._scratch
        return self.view(buffer, dtype or region.dtype, start, name)


def cache_sweep(cpu: Cpu, size: int) -> Program:
    """A kernel that touches every line of a packed buffer of `size` bytes."""
    frame = Frame(cpu, [Tensor("lines", (size,), "uint8", constant=True)], ())
    frame.reserve("sweep", "uint8", size, "packed")

    def run(f: Function) -> None:
        with f.parallel():
            lines = f.memory("sweep")
            with f.each([size // LINE_BYTES]) as (line,):
                f.write(
                    lines, line * LINE_BYTES, f.read(lines, line * LINE_BYTES) + f.const(1, "uint8")
                )

    return frame.program(run)
