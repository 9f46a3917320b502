"""One launch of an emitted CUDA kernel, and the vocabulary in which its device code is written."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tunecli.core.tensors import ITEM_BYTES
from tunecli.templates.cuda.emit import ptx
from tunecli.templates.step import Step
from tunecli.templates.tir import Emitter, Expr, Memory, ceil_div, scalar_type

if TYPE_CHECKING:
    from tunecli.templates.cuda.emit.frame import Frame, Queue

VECTOR_BYTES = 16  # the widest load, and the alignment of every tensor
MOST_ELEMENTS = 2**31 - 2**20  # indices are 32 bits wide, and padding reaches a little outside


def stored_type(dtype: str) -> str:
    """16-bit floats are kept as their bits, which spares compiling CUDA's headers for them."""
    return "uint16" if "float16" in dtype else dtype


class Launch(Emitter, Step):
    """One kernel. Arithmetic is on float32 scalars; vectors are only moved."""

    index_dtype = "int32"

    def __init__(
        self, frame: "Frame", name: str, blocks: int, threads: int, shared_bytes: int
    ) -> None:
        super().__init__()
        self.frame, self.name, self.blocks, self.threads = frame, name, blocks, threads
        self.shared_bytes, self.resident, self.packing = shared_bytes, 0, False
        self.block_index = self.tirx.Var("block", "int32")
        self.thread = self.tirx.Var("thread", "int32")
        self.memories: dict[str, Memory] = {}
        self._overlaps = frame.gpu.capability >= 90
        if shared_bytes:
            self._shared = self._buffer("shared", "uint8", [shared_bytes], "shared.dyn", 1024)
            self.emit(self.tirx.AllocBuffer(self._shared))

    # As a step

    def reserve(self, frame: "Frame") -> None:
        frame.use(*self.memories)

    def pack(self, f: "Queue") -> None:
        if self.packing:
            self._start(f)

    def run(self, f: "Queue") -> None:
        if not self.packing:
            self._start(f)

    def _start(self, f: "Queue") -> None:
        shared = [self.shared_bytes] if self.shared_bytes else []
        f.start(
            self.name, [(name, 0) for name in self.memories], [self.blocks, self.threads, *shared]
        )

    # Memory

    def memory(self, name: str) -> Memory:
        """A tensor or a region, which becomes an argument of the kernel."""
        if name not in self.memories:
            from tvm import ir

            dtype = (self.frame.regions.get(name) or self.frame.tensors[name]).dtype
            stored = stored_type(dtype)
            pointer = self.tirx.Var(name, ir.PointerType(ir.PrimType(stored), "global"))
            buffer = self._buffer(name, stored, [MOST_ELEMENTS], "global", VECTOR_BYTES)
            self._parameters.append(pointer)
            self._blocks[0].insert(0, self.tirx.DeclBuffer(buffer, data=pointer))
            self.memories[name] = Memory(buffer, dtype)
        return self.memories[name]

    def shared(self, dtype: str) -> Memory:
        """All the block's shared memory, as `dtype`."""
        size = self.shared_bytes // ITEM_BYTES[dtype]
        buffer = self._buffer("tile", stored_type(dtype), [size], "shared.dyn", VECTOR_BYTES)
        self.emit(self.tirx.DeclBuffer(buffer, data=self._shared.data))
        return Memory(buffer, dtype)

    def table(self, values: np.ndarray) -> Callable[[Expr], Expr]:
        """Looks up a flat index. The compiler does that itself where it knows the index."""
        dtype = "int32" if values.dtype.kind == "i" else "float32"
        name, source = ptx.table(values.astype(dtype))
        self.frame.prelude[source] = None
        return lambda at: self.pure(dtype, name, self.index(at))

    def floats(self, count: int, name: str = "values") -> Memory:
        return self.array("float32", count, name=name)

    def zeros(self, count: int, name: str = "sums") -> Memory:
        values = self.floats(count, name)
        with self.unrolled(count) as i:
            self.write(values, i, self.number(0))
        return values

    def copy(self, to: Memory, source: Memory, count: int, inside: Expr = True) -> None:
        """`count` elements, a power of two and aligned to that, converted to the type of `to`.

        From global memory into registers, it reads nothing and gives zeros unless `inside`.
        """
        if to.dtype == source.dtype:
            step = min(count, VECTOR_BYTES // ITEM_BYTES[to.dtype])
            for at in range(0, count, step):
                if inside is not True:
                    size = step * ITEM_BYTES[to.dtype]
                    self.invoke(f"load_if<{size}>", to + at, source + at, inside)
                elif self._is_constant(source):
                    self.invoke(f"load_packed<{step * ITEM_BYTES[to.dtype]}>", to + at, source + at)
                elif step == 1:
                    self.write(to, at, self.read(source, at))
                else:
                    self.invoke(f"copy<{step * ITEM_BYTES[to.dtype]}>", to + at, source + at)
            return
        widening = to.dtype == "float32"
        narrow = source.dtype if widening else to.dtype
        bits = Memory(self._allocate("bits", "uint16", count, "local"), narrow)
        if widening:
            self.copy(bits, source, count, inside)
        with self.unrolled(count) as i:
            if widening:
                self.write(to, i, self.pure("float32", f"from_{narrow}", self.read(bits, i)))
            else:
                self.write(bits, i, self.pure("uint16", f"to_{narrow}", self.read(source, i)))
        if not widening:
            self.copy(to, bits, count)

    def _is_constant(self, memory: Memory) -> bool:
        return not self.packing and any(
            memory.buffer.same_as(own.buffer) and self.frame.regions[name].area == "packed"
            for name, own in self.memories.items()
            if name in self.frame.regions
        )

    def load(self, source: Memory, count: int = 1, inside: Expr = True) -> Memory:
        """Into new registers, as float32."""
        self.copy(values := self.floats(count), source, count, inside)
        return values

    # Values

    def div(self, a: Expr, b: int) -> Expr:
        """Unsigned, which spares the instructions that would round a negative number."""
        return a // b if isinstance(a, int) else self._unsigned(self.tirx.truncdiv, a, b)

    def mod(self, a: Expr, b: int) -> Expr:
        return a % b if isinstance(a, int) else self._unsigned(self.tirx.truncmod, a, b)

    def _unsigned(self, operation: Any, a: Expr, b: int) -> Expr:
        return operation(a.astype("uint32"), self.const(b, "uint32")).astype("int32")

    def number(self, value: float) -> Expr:
        return self.const(float(value), "float32")

    def pure(self, dtype: str, function: str, *args: Expr) -> Expr:
        return self.tirx.call_pure_extern(dtype, function, *args)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return self.pure("float32", "fmaf", a, b, c)

    def abs(self, value: Expr) -> Expr:
        return self.pure("float32", "fabsf", value)

    def bits_as(self, value: Expr, dtype: str) -> Expr:
        """From float32 to a 32-bit integer type, or back."""
        if dtype == "float32":
            return self.pure(dtype, "__uint_as_float", value.astype("uint32"))
        return self.pure("uint32", "__float_as_uint", value).astype(dtype)

    def scaled(self, index: Expr, numerator: int, denominator: int) -> Expr:
        """index × numerator / denominator, rounded up. The product may need 64 bits."""
        top, bottom = (self.const(n, "uint64") for n in (numerator, denominator))
        product = index.astype("uint64") * top + self.const(denominator - 1, "uint64")
        return self.let(self.tirx.truncdiv(product, bottom).astype("int32"))

    def take_number(self, counter: Memory) -> Expr:
        """Adds one to a counter that other threads use too, and gives what it held before."""
        address = self.tirx.address_of(self.read(counter))
        return self.let(self.tirx.call_extern("int32", "atomicAdd", address, self.index(1)))

    def add_product(self, sums: Memory, at: Expr, a: Expr, b: Expr) -> None:
        self.write(sums, at, self.fma(a, b, self.read(sums, at)))

    def across_lanes(self, value: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """The values of each so many neighbouring lanes, combined. The whole warp takes part."""
        for bit in range(lanes.bit_length() - 1):
            value = self.let(value)
            other = self.tirx.call_extern(scalar_type(value), "exchange", value, 1 << bit)
            value = combine(value, self.let(other))
        return self.let(value)

    def offset(self, flat: Expr, extents: Sequence[int], strides: Sequence[int]) -> Expr:
        """Of point `flat` of a loop nest. Axes that follow on in memory need no division."""
        merged: list[tuple[int, int]] = []
        for extent, stride in zip(extents, strides, strict=True):
            if merged and merged[-1][1] == extent * stride:
                merged[-1] = (merged[-1][0] * extent, stride)
            elif extent > 1:
                merged.append((extent, stride))
        index = self.unravel(flat, [extent for extent, _ in merged])
        return sum(i * stride for i, (_, stride) in zip(index, merged, strict=True))

    # Statements

    def invoke(self, primitive: str, *args: Expr | Memory) -> None:
        """One of the device functions of ptx.py. A `Memory` is passed as its address."""
        values = [
            self.tirx.address_of(self.read(a)) if isinstance(a, Memory) else self.expr(a)
            for a in args
        ]
        self.call(self.tirx.call_extern("void", primitive, *values))

    def barrier(self) -> None:
        self.invoke("__syncthreads")

    def await_inputs(self) -> None:
        """What stands before this may run while the stream's previous kernel is finishing."""
        if self._overlaps:
            self.invoke("await_previous")

    def unrolled(self, count: int) -> contextlib.AbstractContextManager[Expr]:
        return self.loop(count, kind="UNROLLED")

    @contextlib.contextmanager
    def rolled(self, count: Expr, name: str = "i") -> Iterator[Expr]:
        """A loop that the compiler may not unroll."""
        if isinstance(count, int) and count == 1:
            yield 0
            return
        counter, serial = self.tirx.Var(name, "int32"), self.tirx.ForKind.SERIAL
        with self.block() as body:
            yield counter
        bounds = self.index(0), self.index(count)
        self.emit(self.tirx.For(counter, *bounds, serial, *body, None, {"disable_unroll": True}))

    @contextlib.contextmanager
    def strided(self, first: Expr, step: int, stop: Expr) -> Iterator[Expr]:
        """Over `range(first, stop, step)`, where `first` is less than `step`."""
        with self.rolled(self.let(self.div(stop - first + step - 1, step), "turns")) as turn:
            yield self.let(first + turn * step, "item")

    @contextlib.contextmanager
    def shared_out(self, count: int, unroll: bool = True) -> Iterator[tuple[Expr, Expr]]:
        """`count` items dealt to the block's threads in turns. Gives the turn and the item."""
        turns = ceil_div(count, self.threads)
        with self.unrolled(turns) if unroll else self.rolled(turns) as turn:
            item = self.let(turn * self.threads + self.thread, "item")
            with self.when(count % self.threads == 0 or item < count):
                yield turn, item

    def kernel(self) -> Any:
        """All that was emitted, as a device function."""
        from tvm import ir, target

        tirx, body = self.tirx, self._sequence(self._blocks[0])
        axes = {
            "blockIdx.x": (self.block_index, self.blocks),
            "threadIdx.x": (self.thread, self.threads),
        }
        for tag, (variable, extent) in reversed(axes.items()):
            axis = tirx.IterVar(ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", self.index(extent), body)
        options = []
        if self._overlaps:
            options.append("tirx.use_programtic_dependent_launch")  # TVM's spelling
        if self.shared_bytes:
            options.append("tirx.use_dyn_shared_memory")
        attributes = {
            "global_symbol": self.name,
            "calling_conv": 2,  # launched from the host
            "target": target.Target({"kind": "cuda", "arch": self.frame.gpu.machine.arch}),
            "tirx.is_global_func": True,
            "tirx.kernel_launch_params": [*axes, *options],
        }
        if self.resident:
            attributes["tirx.launch_bounds_min_blocks_per_sm"] = self.resident
        return tirx.PrimFunc(self._parameters, body).with_attr(attributes)
