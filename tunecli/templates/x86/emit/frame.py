"""The frame of an emitted x86 kernel: its arguments, its memory and its threads."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.tensors import Signature, Tensor
from tunecli.templates.base import Program
from tunecli.templates.step import Regions, Step
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit.vector import VectorEmitter

PIPELINE = "tunecli-x86"
LINE_BYTES = 64


class Frame(Regions):
    """Lays out the memory of a kernel's steps, then builds its functions from them."""

    alignment = spare = LINE_BYTES

    def __init__(
        self, cpu: Cpu, inputs: Sequence[Tensor], outputs: Sequence[Tensor], parallel: bool = True
    ) -> None:
        super().__init__(inputs, outputs)
        self.cpu, self.parallel = cpu, parallel

    @property
    def thread_bytes(self) -> int:
        """From one thread's private memory to the next's.

        Hardware prefetchers run several strides past the end. Without a gap they would keep
        taking lines from the next core, which can cost half the kernel's speed.
        """
        own = self.used["private"]
        return own and own + min(2 * own, 2 << 20) + (64 << 10)

    def program(self, steps: Sequence[Step]) -> Program:
        import tvm

        self.lay_out(steps)
        sizes = self.used["packed"], self.used["shared"], self.thread_bytes
        signature = Signature(self.inputs, self.outputs, True, *sizes)
        main = Function(self, signature.variables, self.outputs)
        packer = Function(self, signature.constants, ()) if self.binds else main
        for step in steps:
            step.pack(packer)
            step.run(main)
        functions = {"pack": packer.function("pack")} if self.binds else {}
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
        threads = self.scalar_parameter("threads")
        self.threads = threads if frame.parallel else 1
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


class _Sweep(Step):
    def __init__(self, size: int) -> None:
        self.size = size

    def reserve(self, frame: Frame) -> None:
        frame.reserve("sweep", "uint8", self.size, "packed")

    def run(self, f: Function) -> None:
        with f.parallel(), f.each([self.size // LINE_BYTES]) as (line,):
            first = f.memory("sweep") + line * LINE_BYTES
            f.write(first, 0, f.read(first) + f.const(1, "uint8"))


def cache_sweep(cpu: Cpu, size: int) -> Program:
    """A kernel that touches every line of a packed buffer of `size` bytes."""
    return Frame(cpu, [Tensor("lines", (size,), "uint8", constant=True)], ()).program(
        [_Sweep(size)]
    )
