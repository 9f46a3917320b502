"""The frame of an emitted CUDA kernel: its arguments, its memory and its launches."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunecli.core.machine import Gpu
from tunecli.core.tensors import ITEM_BYTES, Signature, Tensor
from tunecli.ops.conv.layer import View
from tunecli.templates.base import Program
from tunecli.templates.cuda.emit import ptx
from tunecli.templates.tir import Emitter, Expr, Memory, ceil_div, round_up

PIPELINE = "tunecli-cuda"
VECTOR_BYTES = 16  # the widest load, and the alignment of every tensor
MOST_ELEMENTS = 2**31 - 2**20  # indices are 32 bits wide, and padding reaches a little outside
_ITEM_THREADS = 128


@dataclass(frozen=True)
class EmittedProgram(Program):
    prelude: str = ""  # the device functions that its kernels call
    shared_bytes: int = 0  # the most that one of them asks for at launch
    may_spill: bool = False  # as the last resort for its operator, it is never rejected


@dataclass(frozen=True)
class Region:
    packed: bool  # lasts from `pack` on; otherwise it is scratch, for one call
    start: int  # in bytes
    dtype: str


def stored_type(dtype: str) -> str:
    """16-bit floats are kept as their bits, which spares compiling CUDA's headers for them."""
    return "uint16" if "float16" in dtype else dtype


class Frame:
    """Lays out a kernel's memory, collects its launches, and builds the host code for them."""

    def __init__(self, gpu: Gpu, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.gpu, self.inputs, self.outputs = gpu, tuple(inputs), tuple(outputs)
        self.tensors = {tensor.name: tensor for tensor in (*inputs, *outputs)}
        self.regions: dict[str, Region] = {}
        self.prelude = {ptx.COMMON: None}  # an ordered set
        self._binds = any(tensor.constant for tensor in inputs)
        self._used = {True: 0, False: 0}
        self._launches: dict[str, list[Launch]] = {"pack": [], "main": []}

    def reserve(self, name: str, dtype: str, size: int, packed: bool = False) -> str:
        """Set aside `size` elements. With no constants, what would be packed is scratch."""
        packed = packed and self._binds
        name += str(len(self.regions)) * (name in self.regions)
        self.regions[name] = Region(packed, self._used[packed], dtype)
        self._used[packed] += round_up(size * ITEM_BYTES[dtype], 256)
        return name

    def keep(self, view: View) -> View:
        """The tensor as `main` can read it: of a constant, only `pack` sees the original."""
        tensor = self.tensors.get(view.name)
        if tensor is None or not tensor.constant:
            return view
        name = self.reserve(f"kept_{view.name}", tensor.dtype, tensor.size, packed=True)
        with self.each("keep", [tensor.size], packing=True) as (k, (at,)):
            k.write(k.memory(name), at, k.read(k.memory(view.name), at))
        return replace(view, name=name)

    @contextlib.contextmanager
    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        *,
        shared_bytes: int = 0,
        resident: int = 0,
        packing: bool = False,
    ) -> Iterator["Launch"]:
        """A kernel that leaves registers for `resident` blocks on a multiprocessor, if given.

        One that is `packing` runs at bind if there are constants, and otherwise in each call.
        It must call `await_inputs` before it touches global memory.
        """
        number = sum(map(len, self._launches.values()))
        kernel = Launch(self, f"{name}_{number}", blocks, threads, shared_bytes, resident)
        yield kernel
        self._launches["pack" if packing and self._binds else "main"].append(kernel)

    @contextlib.contextmanager
    def each(
        self, name: str, extents: Sequence[int], threads: int = _ITEM_THREADS, packing: bool = False
    ) -> Iterator[tuple["Launch", list[Expr]]]:
        """A kernel with a thread for each point of a loop nest, the last axis along the lanes."""
        count = math.prod(extents)
        with self.launch(name, ceil_div(count, threads), threads, packing=packing) as k:
            item = k.let(k.block_index * threads + k.thread, "item")
            index = k.unravel(item, extents)
            k.await_inputs()
            with k.when(count % threads == 0 or item < count):
                yield k, index

    def program(self, may_spill: bool = False) -> Program:
        import tvm

        signature = Signature(self.inputs, self.outputs, True, self._used[True], self._used[False])
        functions = {"main": self._host("main", signature.variables, self.outputs)}
        if self._binds:
            functions["pack"] = self._host("pack", signature.constants, ())
        launches = [*self._launches["pack"], *self._launches["main"]]
        module = tvm.IRModule(functions | {k.name: k.kernel() for k in launches})
        shared_bytes = max(k.shared_bytes for k in launches)
        prelude = "".join(self.prelude)
        return EmittedProgram(module, signature, PIPELINE, prelude, shared_bytes, may_spill)

    def _host(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        e = Emitter()

        def tensors(listed: Sequence[Tensor]) -> dict[str, Any]:
            return {t.name: e.parameter(t.name, t.shape, t.dtype) for t in listed}

        def area(label: str) -> Any:
            return e.parameter(label, [e.tirx.Var(f"{label}_bytes", "int64")], "uint8")

        buffers, packed = tensors(inputs), area("packed")
        buffers |= tensors(outputs)
        scratch = area("scratch")
        e.scalar_parameter("threads")

        def pointer(memory: str) -> Expr:
            if region := self.regions.get(memory):
                start = e.view(packed if region.packed else scratch, "uint8")
                return e.tirx.address_of(e.read(start, region.start))
            return buffers[memory].data

        for k in self._launches[name]:
            sizes = [k.blocks, k.threads, *[k.shared_bytes] * bool(k.shared_bytes)]
            e.call(e.tirx.call_packed(k.name, *map(pointer, k.memories), *sizes))
        return e.function(name)


class Launch(Emitter):
    """One kernel. Arithmetic is on float32 scalars; vectors are only moved."""

    index_dtype = "int32"

    def __init__(
        self, frame: Frame, name: str, blocks: int, threads: int, shared_bytes: int, resident: int
    ) -> None:
        super().__init__()
        self.frame, self.name, self.blocks, self.threads = frame, name, blocks, threads
        self.shared_bytes, self._resident = shared_bytes, resident
        self.block_index = self.tirx.Var("block", "int32")
        self.thread = self.tirx.Var("thread", "int32")
        self.memories: dict[str, Memory] = {}
        self._overlaps = frame.gpu.capability >= 90
        if shared_bytes:
            self._shared = self._buffer("shared", "uint8", [shared_bytes], "shared.dyn", 1024)
            self.emit(self.tirx.AllocBuffer(self._shared))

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

    def add_product(self, sums: Memory, at: Expr, a: Expr, b: Expr) -> None:
        self.write(sums, at, self.fma(a, b, self.read(sums, at)))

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
        options = ["tirx.use_programtic_dependent_launch"] * self._overlaps  # TVM's spelling
        options += ["tirx.use_dyn_shared_memory"] * bool(self.shared_bytes)
        attributes = {
            "global_symbol": self.name,
            "calling_conv": 2,  # launched from the host
            "target": target.Target({"kind": "cuda", "arch": self.frame.gpu.machine.arch}),
            "tirx.is_global_func": True,
            "tirx.kernel_launch_params": [*axes, *options],
        }
        if self._resident:
            attributes["tirx.launch_bounds_min_blocks_per_sm"] = self._resident
        return tirx.PrimFunc(self._parameters, body).with_attr(attributes)
