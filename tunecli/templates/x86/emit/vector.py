"""Vectors, masks and arithmetic on x86, on top of the shared vocabulary."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.tensors import ITEM_BYTES, is_integer
from tunecli.ops.conv.layer import sum_dtype
from tunecli.templates.tir import Expr, Memory, ceil_div, lane_count, scalar_type
from tunecli.templates.x86.emit.system import SystemEmitter

# TVM cannot spell LLVM's type `bfloat`, which this one instruction takes.
_BFLOAT16_DOT = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @bfloat16_dot(<16 x float> %total, <16 x i32> %x, <16 x i32> %w) {
  %a = bitcast <16 x i32> %x to <32 x bfloat>
  %b = bitcast <16 x i32> %w to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %total, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %sum
}
"""
# Left to itself, LLVM moves a sum into the register of a factor that is no longer needed. The
# copies that bring it back fill the pipeline, and then the registers.
_FMA_IN_PLACE = """
define {0} @fma_in_place({0} %a, {0} %b, {0} %total) {{
  %sum = call {0} asm "vfmadd231ps $2, $1, $0", "=v,v,v,0"({0} %a, {0} %b, {0} %total) memory(none)
  ret {0} %sum
}}
"""
_ANY_LANE = """
define i32 @any_of_{0}(<{0} x i32> %values) {{
  %set = icmp ne <{0} x i32> %values, zeroinitializer
  %bits = bitcast <{0} x i1> %set to i{0}
  %some = icmp ne i{0} %bits, 0
  %any = zext i1 %some to i32
  ret i32 %any
}}
"""
_TABLE = """
@{0}.data = private constant [{1} x i8] c"{2}", align 64
define {4} @{0}(i64 %at) {{
  %place = getelementptr {3}, ptr @{0}.data, i64 %at
  %value = load {4}, ptr %place, align 4
  ret {4} %value
}}
"""
_STREAM = """
define i32 @stream(i64 %address, <4 x i32> %value) alwaysinline {
  %pointer = inttoptr i64 %address to ptr
  store <4 x i32> %value, ptr %pointer, align 16, !nontemporal !{i32 1}
  ret i32 0
}
"""


def lanes_of(cpu: Cpu, dtype: str) -> int:
    """How many sums of products of `dtype` fill a register."""
    return cpu.vector_bytes // ITEM_BYTES[sum_dtype(dtype)]


@dataclass(frozen=True)
class Lanes:
    """Which of a vector's `width` lanes a load or store touches: from `skip` up to `count`."""

    width: int
    count: Expr
    skip: Expr = 0

    @property
    def whole(self) -> bool:
        known = isinstance(self.count, int) and isinstance(self.skip, int)
        return known and self.count >= self.width and self.skip <= 0


class VectorEmitter(SystemEmitter):
    def __init__(self, cpu: Cpu) -> None:
        super().__init__()
        self.cpu = cpu

    # Values

    def intrinsic(self, name: str, *args: Expr, returns: str | None = None) -> Expr:
        """A pure LLVM intrinsic, by default of its first argument's type."""
        return self._call("tirx.call_llvm_pure_intrin", returns or args[0].ty, name, args)

    def _call(self, op: str, returns: Any, name: str, args: Sequence[Expr]) -> Expr:
        return self.tirx.call_intrin(returns, op, self.const(_intrinsic_id(name), "uint32"), *args)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return a * b + c if is_integer(scalar_type(c)) else self.intrinsic("llvm.fmuladd", a, b, c)

    def abs(self, value: Expr) -> Expr:
        return self.intrinsic("llvm.fabs", value)

    def larger_size(self, a: Expr, b: Expr) -> Expr:
        """As integers, which AMD's cores compare without holding up a multiplier."""
        return self.bits_as(self.max(self.bits_as(a, "int32"), self.bits_as(b, "int32")), "float32")

    def any_lane(self, values: Expr) -> Expr:
        """Whether any lane of an int32 vector is not zero."""
        width = lane_count(values)
        self.imported.add(_ANY_LANE.format(width))
        return self.tirx.call_pure_extern("int32", f"any_of_{width}", values) > 0

    def table(self, values: np.ndarray, dtype: str, width: int = 1) -> Callable[[Expr], Expr]:
        """Constants in the kernel's code, int64 or float32. Gives their loader, by flat index."""
        data = np.ascontiguousarray(values, dtype).tobytes()
        name = f"table_{hashlib.sha256(data).hexdigest()[:16]}_{dtype}_{width}"
        item = {"int64": "i64", "float32": "float"}[dtype]
        loaded, returns = (
            (f"<{width} x {item}>", f"{dtype}x{width}") if width > 1 else (item, dtype)
        )
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        self.imported.add(_TABLE.format(name, len(data), escaped, item, loaded))
        return lambda at: self.tirx.call_pure_extern(returns, name, self.index(at))

    def fma_in_place(self, a: Expr, b: Expr, total: Expr) -> Expr:
        """Of whole float32 vectors, with the result in the register of `total`."""
        self.imported.add(_FMA_IN_PLACE.format(f"<{lane_count(total)} x float>"))
        return self.tirx.call_pure_extern(total.ty, "fma_in_place", a, b, total)

    def bfloat16_dot(self, total: Expr, x: Expr, w: Expr) -> Expr:
        """`total` plus the products of the two bfloat16 in each 32-bit lane."""
        self.imported.add(_BFLOAT16_DOT)
        return self.tirx.call_pure_extern(total.ty, "bfloat16_dot", total, x, w)

    def shuffle(self, vectors: Sequence[Expr], indices: Sequence[int]) -> Expr:
        """Lanes picked from the vectors laid end to end."""
        # TVM refuses to pick more lanes than it is given.
        copies = ceil_div(len(indices), sum(map(lane_count, vectors)))
        return self.tirx.Shuffle(list(vectors) * copies, [self.const(i, "int32") for i in indices])

    def across(self, vector: Expr, combine: Callable[[Expr, Expr], Expr], run: int = 0) -> Expr:
        """In every lane, the combination of its `run` neighbouring lanes; by default, of all."""
        lanes = range(lane_count(vector))
        for bit in range((run or len(lanes)).bit_length() - 1):
            vector = self.let(vector)
            vector = combine(vector, self.shuffle([vector], [lane ^ (1 << bit) for lane in lanes]))
        return vector

    def lane_sum(self, vector: Expr, run: int = 0) -> Expr:
        """The sums of each `run` neighbouring lanes; by default, of all.

        Plain additions would become `vhaddps`, which confines their operands to 16 registers
        wherever they live. So the lanes that are not needed subtract instead.
        """
        width, bits = lane_count(vector), itertools.count()

        def combine(own: Expr, partner: Expr) -> Expr:
            bit, signs = next(bits), [self.like(sign, own) for sign in (1, -1)]
            picks = [(lane >> bit & 1) * width for lane in range(width)]
            return self.fma(partner, self.shuffle(signs, picks), own)

        if (run := run or width) == 1:
            return vector
        return self.shuffle([self.across(vector, combine, run)], range(0, width, run))

    def widen(self, stored: Expr, dtype: str) -> Expr:
        """From a tensor's type to the type of its sums."""
        if dtype == "bfloat16":
            bits = self.cast(stored, "uint32")
            return self.bits_as(bits << self.like(16, bits), "float32")
        return self.cast(stored, sum_dtype(dtype))

    def narrow(self, value: Expr, dtype: str) -> Expr:
        """To a tensor's type, rounding to nearest even."""
        if dtype != "bfloat16":
            return self.cast(value, dtype)
        value = self.let(self.cast(value, "float32"))
        bits = self.bits_as(value, "uint32")
        odd = (bits >> self.like(16, bits)) & self.like(1, bits)
        rounded = self.select(
            value == value, bits + odd + self.like(0x7FFF, bits), self.like(0x7FC00000, bits)
        )
        return self.cast(rounded >> self.like(16, bits), "uint16")

    # Memory

    def lanes(self, width: int, start: Expr, total: int, inside: Expr = True) -> Lanes:
        """The lanes from `start`, a multiple of `width`, that lie below `total`, if `inside`."""
        count = width if total % width == 0 else total if (total < width) is True else total - start
        return Lanes(width, self.select(inside, count, 0))

    def mask(self, lanes: Lanes) -> Expr:
        def bound(lane: Expr) -> Expr:
            clipped = self.min(self.index(lane), self.index(lanes.width))
            return self.splat(self.cast(clipped, "int32"), lanes.width)

        numbers = self.tirx.Ramp(self.const(0, "int32"), self.const(1, "int32"), lanes.width)
        if isinstance(lanes.skip, int) and lanes.skip <= 0:
            return numbers < bound(lanes.count)
        return self.tirx.And(numbers >= bound(lanes.skip), numbers < bound(lanes.count))

    def _ramp(self, memory: Memory, at: Expr, width: int) -> Expr:
        start = self.index(memory.offset + at)
        return self.tirx.Ramp(start, self.index(1), width) if width > 1 else start

    def load_raw(self, memory: Memory, at: Expr, lanes: Lanes | int, stride: int = 1) -> Expr:
        """In the memory's own type. Other lanes are zero, and their memory is not touched."""
        lanes = Lanes(lanes, lanes) if isinstance(lanes, int) else lanes
        stored = str(memory.buffer.dtype)
        if stride != 1 or (lanes.width == 1 and not lanes.whole):
            gathered = self.array(stored, lanes.width)
            self.store_raw(gathered, 0, self.splat(0, lanes.width, stored))
            with self.loop(self.min(lanes.count, lanes.width)) as lane:
                self.write(gathered, lane, self.read(memory, at + lane * stride))
            return self.load_raw(gathered, 0, lanes.width)
        ramp = self._ramp(memory, at, lanes.width)
        if lanes.whole:
            return self.tirx.BufferLoad(memory.buffer, [ramp])
        typed = f"{stored}x{lanes.width}"
        loaded = self.tirx.op.masked_load(typed, memory.buffer, ramp, self.mask(lanes))
        # TVM leaves the other lanes undefined. LLVM folds this into a zeroing load.
        return self.select(self.mask(lanes), loaded, self.splat(0, lanes.width, stored))

    def store_raw(
        self, memory: Memory, at: Expr, value: Expr, lanes: Lanes | None = None, stride: int = 1
    ) -> None:
        width = lane_count(value)
        if lanes and (stride != 1 or (width == 1 and not lanes.whole)):
            scattered = self.array(scalar_type(value), width)
            self.store_raw(scattered, 0, value)
            with self.loop(self.min(lanes.count, width)) as lane:
                self.write(memory, at + lane * stride, self.read(scattered, lane))
            return
        ramp = self._ramp(memory, at, width)
        if lanes is None or lanes.whole:
            self.emit(self.tirx.BufferStore(memory.buffer, value, [ramp]))
        elif self.cpu.vector_bytes == 64:
            self.call(self.tirx.op.masked_store(memory.buffer, value, ramp, self.mask(lanes)))
        else:
            self._store_part(memory, at, self.let(value), lanes)

    def _store_part(self, memory: Memory, at: Expr, value: Expr, lanes: Lanes) -> None:
        """Before AVX-512, a masked store takes AMD's cores a dozen cycles or more."""
        if isinstance(lanes.count, int) and isinstance(lanes.skip, int):
            start, stop = max(lanes.skip, 0), min(lanes.count, lanes.width)
            while start < stop:
                part = range(start, start + (1 << (stop - start).bit_length() - 1))
                self.store_raw(memory, at + start, self.shuffle([value], part))
                start = part.stop
            return
        for whole in self.branches(self.all(lanes.count >= lanes.width, lanes.skip <= 0)):
            if whole:
                self.store_raw(memory, at, value)
                continue
            with self.when(lanes.count > 0):
                ramp = self._ramp(memory, at, lanes.width)
                self.call(self.tirx.op.masked_store(memory.buffer, value, ramp, self.mask(lanes)))

    def stream(self, memory: Memory, at: Expr, value: Expr) -> None:
        """A store that passes the caches by, and so need not read the line first.

        It pays only where whole lines are written in one go. `system("store_fence")` must follow,
        before another thread reads them.
        """
        value, address = self.let(self.narrow(value, memory.dtype)), self.address(memory + at)
        parts = lane_count(value) * ITEM_BYTES[memory.dtype] // 16
        for aligned in self.branches(parts > 0 and (address & 15) < 1):
            if not aligned:
                self.store_raw(memory, at, value)
                continue
            self.imported.add(_STREAM)
            words = self.bits_as(value, "int32")
            for part in range(parts):  # NumPy aligns its arrays to no more than 16 bytes
                piece = self.shuffle([words], range(4 * part, 4 * part + 4))
                self.call(self.tirx.call_extern("int32", "stream", address + 16 * part, piece))

    def load(self, memory: Memory, at: Expr, lanes: Lanes | int, stride: int = 1) -> Expr:
        """In the type of its sums."""
        return self.widen(self.load_raw(memory, at, lanes, stride), memory.dtype)

    def store(
        self, memory: Memory, at: Expr, value: Expr, lanes: Lanes | None = None, stride: int = 1
    ) -> None:
        self.store_raw(memory, at, self.narrow(value, memory.dtype), lanes, stride)

    def prefetch(self, memory: Memory, at: Expr, level: int = 1, write: bool = False) -> None:
        """Into the cache of `level`. Any address will do: a prefetch never faults."""
        flags = [self.const(flag, "int32") for flag in (int(write), 4 - level, 1)]
        address = self.tirx.address_of(self.read(memory, at))
        self.call(self._call("tirx.call_llvm_intrin", "void", "llvm.prefetch", [address, *flags]))

    def cycle_counter(self) -> Expr:
        return self._call("tirx.call_llvm_intrin", "int64", "llvm.readcyclecounter", [])

    def transposed(self, rows: Sequence[Expr]) -> list[Expr]:
        """A square of vectors, mirrored on its diagonal.

        Shuffles within 16 bytes are the cheapest, so they mirror the small squares first. Then
        those change places.
        """
        rows, n = list(rows), len(rows)
        small = min(n, 128 // rows[0].ty.dtype.bits)
        low = [i - i % small + i % small // 2 + i % 2 * n for i in range(n)]
        halves = low, [lane + small // 2 for lane in low]
        for _ in range(small.bit_length() - 1):
            firsts = [i for i in range(n) if i % small < small // 2]
            pairs = [(rows[i], rows[i + small // 2]) for i in firsts]
            rows = [self.let(self.shuffle(pair, half)) for pair in pairs for half in halves]
        for bit in (1 << b for b in range(small.bit_length() - 1, n.bit_length() - 1)):
            first = [i + (n - bit) * bool(i & bit) for i in range(n)]
            for i in (i for i in range(n) if not i & bit):
                pair = rows[i], rows[i + bit]
                rows[i] = self.let(self.shuffle(pair, first))
                rows[i + bit] = self.let(self.shuffle(pair, [lane + bit for lane in first]))
        return rows


@cache
def _intrinsic_id(name: str) -> int:
    from tvm.target import codegen

    return codegen.llvm_lookup_intrinsic_id(name)
