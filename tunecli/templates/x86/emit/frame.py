"""The frame of an emitted x86 kernel: its arguments, its memory and its threads."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.sizes import Extent, symbols_in, usual
from tunecli.core.tensors import Signature, Tensor
from tunecli.templates.base import Program
from tunecli.templates.step import Regions, Step
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit.pieces import USUAL_PIECES, Cuts, PieceGrid, Side, pieces_per_home
from tunecli.templates.x86.emit.vector import VectorEmitter

PIPELINE = "tunecli-x86"
LINE_BYTES = 64
_MOST_HOMES = 128  # further threads share them
_LARGEST_PLANNED = 64  # threads; more get the same pieces, unless the kernel is tuned for them

Range = tuple[Expr, Expr]  # the first, and one past the last


class Frame(Regions):
    """Lays out the memory of a kernel's steps, then builds its functions from them."""

    alignment = spare = LINE_BYTES

    def __init__(
        self, cpu: Cpu, inputs: Sequence[Tensor], outputs: Sequence[Tensor], parallel: bool = True
    ) -> None:
        super().__init__(inputs, outputs)
        self.cpu, self.parallel = cpu, parallel
        self.parts: dict[str, Any] = {}  # see parts.py

    @property
    def thread_bytes(self) -> int:
        """From one thread's private memory to the next's.

        Hardware prefetchers run several strides past the end. Without a gap they would keep
        taking lines from the next core, which can cost half the kernel's speed.
        """
        own = self.used["private"]
        return own and own + min(2 * usual(own), 2 << 20) + (64 << 10)

    def program(self, steps: Sequence[Step]) -> Program:
        import tvm

        self.lay_out(steps)
        sizes = self.used["packed"], self.used["shared"], self.thread_bytes
        signature = Signature.of_extents(self.inputs, self.outputs, *sizes)
        main = Function(self, [t for t in self.inputs if not t.constant], self.outputs)
        packer = Function(self, signature.constants, ()) if self.binds else main
        for step in steps:
            step.pack(packer)
            step.run(main)
        functions = {"pack": packer.function("pack")} if self.binds else {}
        functions["main"] = main.function("main")
        return Program(tvm.IRModule(functions), signature, PIPELINE, self.parts)


class Function(VectorEmitter):
    """`main` or `pack`. All its work stands inside `parallel` blocks."""

    def __init__(self, frame: Frame, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        super().__init__(frame.cpu)
        self.frame = frame
        threads = self._take_arguments(inputs, outputs)
        self.threads, self._shares = threads if frame.parallel else 1, frame.parallel
        self._called: set[str] = set()
        self.thread: Expr = None
        self.piece: Expr = None
        self.pieces: Expr = None
        self.previous_piece: Expr = None  # this thread's, or -1 during its first
        self._unclaimed = self.array("uint8", _MOST_HOMES * LINE_BYTES, name="unclaimed")
        self.symbols = symbols_in(extent for tensor in inputs for extent in tensor.shape)
        for symbol in self.symbols:
            message = f"the size along {symbol} must be at least {symbol.least}"
            self.require(self.index(symbol.size) >= symbol.least, message)

    def _take_arguments(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Expr:
        """Gives the number of threads."""
        self._tensors = {t.name: (t, self.parameter(t.name, t.shape, t.dtype)) for t in inputs}
        self._packed = self._bytes("packed")
        self._tensors |= {t.name: (t, self.parameter(t.name, t.shape, t.dtype)) for t in outputs}
        self._scratch = self._bytes("scratch")
        return self.scalar_parameter("threads")

    def taken(self, value: Expr) -> Expr:
        """A number from the code around a part of a kernel. See `parts.py`."""
        return value

    def require(self, condition: Expr, message: str) -> None:
        """Or else the function returns with a ValueError."""
        from tvm.ir import StringImm

        # TVM's wrapper names its first two parameters the wrong way round.
        self.emit(self.tirx.AssertStmt(condition, StringImm("ValueError"), [StringImm(message)]))

    def known(self, extent: Extent) -> Extent:
        """`pack` has no freed sizes, and finds its scratch as the tuned size lays it out."""
        return extent if self.symbols else usual(extent)

    def _bytes(self, name: str) -> Any:
        size = self.tirx.Var(f"{name}_bytes", self.index_dtype)
        return self.parameter(name, [size], "uint8", LINE_BYTES)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Within, `parallel` keeps to the calling thread."""
        before, self.threads, self._shares = (self.threads, self._shares), 1, False
        yield
        self.threads, self._shares = before

    @contextlib.contextmanager
    def parallel(self, pieces: Expr = None) -> Iterator[None]:
        """The body runs once for each piece, and all finish before what follows starts.

        Any thread may get any piece, or none. So a result must depend on `piece` alone, and
        private memory is only a place to work in.
        """
        if not self._shares:
            self.thread, self.pieces = 0, 1 if pieces is None else pieces
            with self.loop(self.pieces, name="piece") as self.piece:
                self.previous_piece = self.piece - 1
                yield
        else:
            if pieces is None:
                pieces = self.select(self.threads > 1, self.threads * USUAL_PIECES, 1)
            with self._claim(pieces):
                yield
        self.thread = self.piece = self.pieces = self.previous_piece = None

    @contextlib.contextmanager
    def _claim(self, pieces: Expr) -> Iterator[None]:
        """Each home has a word with its unclaimed range, the start low in it and the end high.

        The home's thread raises the start, and the others lower the end.
        """
        homes, words = self.min(self.threads, _MOST_HOMES), self.address(self._unclaimed)

        def ends(word: Expr) -> tuple[Expr, Expr]:
            return word & self.index(0xFFFFFFFF), word >> 32

        with self.loop(homes) as home:
            start, end = (self.div((home + n) * pieces, homes) for n in (0, 1))
            self.system("store", words + home * LINE_BYTES, start | end << 32)
        with self.loop(self.threads, name="thread", kind="PARALLEL") as self.thread:
            self.pieces = self.let(pieces, "pieces")
            home = self.variable(self.thread & (_MOST_HOMES - 1), "home")
            emptied, previous = self.variable(0, "emptied"), self.variable(-1, "previous")
            with self.repeat(lambda: emptied.value < homes):
                own, word = emptied.value < 1, self.let(words + home.value * LINE_BYTES)
                seen = self.variable(1 << 32, "seen")
                with self.when(emptied.value > 0):  # looking is cheaper than claiming in vain
                    seen.value = self.system("load", word)
                start, end = ends(seen.value)
                with self.when(start < end):
                    seen.value = self.system("fetch_add", word, self.select(own, 1, -1 << 32))
                for claimed in self.branches(start < end):
                    if claimed:
                        self.piece = self.let(self.select(own, start, end - 1), "piece")
                        self.previous_piece = previous.value
                        yield
                        previous.value = self.piece
                    else:
                        emptied.value += 1
                        home.value = self.select(home.value + 1 < homes, home.value + 1, 0)

    def pieces_for(self, cycles: float) -> Expr:
        """Enough to even out a loop that would take one core so long, and few enough to be free."""
        if not self._shares:
            return 1
        each = pieces_per_home(cycles, max(self.cpu.threads, 2))
        return self.select(self.threads > 1, self.threads * each, 1)

    @contextlib.contextmanager
    def parallel_grid(self, grid: PieceGrid) -> Iterator[tuple[Range, Range]]:
        """Like `parallel`. Gives the piece's range of pixels and its range of channels."""
        planned, cut = max(self.cpu.threads, _LARGEST_PLANNED), grid.for_threads(self.cpu.threads)
        table = self.table(np.array([cut.cuts(n + 1) for n in range(planned)]), "int64")
        row = (self.min(self.threads, planned) - 1) * len(Cuts._fields)
        cuts = Cuts(*(table(row + column) for column in range(len(Cuts._fields))))
        with self.parallel(math.prod(cuts)):
            down, across, pixel, channel = self._digits(self.piece, cuts)
            pixels: Range = 0, grid.pixels.items
            channels: Range = 0, grid.channels.items
            if cut.pixels.items != 1:
                pixels = self._part(cut.pixels, down, cuts.pixel_homes, pixel, cuts.pixel_pieces)
            if cut.channels.items > 1:
                homes, pieces = cuts.channel_homes, cuts.channel_pieces
                channels = self._part(cut.channels, across, homes, channel, pieces)
            with self.when(self.all(pixels[0] < pixels[1], channels[0] < channels[1])):
                yield pixels, channels

    def _digits(self, number: Expr, bases: Sequence[Expr]) -> list[Expr]:
        digits = []
        for base in reversed(bases[1:]):
            digits.append(self.let(self.mod(number, base)))
            number = self.let(self.div(number, base))
        return [number, *reversed(digits)]

    def _part(self, side: Side, home: Expr, homes: Expr, piece: Expr, pieces: Expr) -> Range:
        number = home * pieces + piece
        first, last = (side.start(number + n, homes, pieces, self.div) for n in (0, 1))
        return self.let(first, "first"), self.let(last, "last")

    def share(self, count: Expr) -> Range:
        """This piece's range of `count` items."""
        first, last = (self.div((self.piece + n) * count, self.pieces) for n in (0, 1))
        return self.let(first, "first"), self.let(last, "last")

    @contextlib.contextmanager
    def each(self, extents: Sequence[int]) -> Iterator[list[Expr]]:
        """This piece's share of a loop nest."""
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
        start = self.known(region.start)
        if region.area == "private":
            thread = self.thread if thread is None else thread
            start += self.known(self.frame.used["shared"])
            start += thread * self.known(self.frame.thread_bytes)
        buffer = self._packed if region.area == "packed" else self._scratch
        return self.view(buffer, dtype or region.dtype, start, name)

    def call_kernel(self, name: str, arguments: Sequence[Expr]) -> None:
        """A function of another kernel, which will be linked into the same library."""
        # TVM declares a new symbol as it is spelled, but looks for a known one with its prefix.
        symbol = name if name in self._called else f"__tvm_ffi_{name}"
        self._called.add(name)
        self.call(self.tirx.call_cpacked(symbol, *arguments))

    def scratch_from(self, start: Expr) -> Memory:
        """The bytes of the scratch from `start` on."""
        return self.view(self._scratch, "uint8", start, "scratch")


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
