"""A small vocabulary for writing TIR statement by statement, on any target.

Expressions are TVM's own, with Python's operators. Nothing here imports TVM until it is used.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, ClassVar

from tunecli.core import sizes
from tunecli.core.sizes import Symbolic, is_extent
from tunecli.core.tensors import ITEM_BYTES

Expr = Any  # a TVM expression, or a Python number where one is known while emitting


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def ravel(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    flat: Expr = 0
    for i, extent in zip(index, shape, strict=True):
        flat = flat * extent + i
    return flat


def scalar_type(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def lane_count(value: Expr) -> int:
    return value.ty.dtype.lanes


@cache
def _size_variable(name: str) -> Expr:
    """A kernel's arguments give it its value, by their shapes."""
    from tvm import tirx

    return tirx.Var(name, "int64")


@lru_cache(4096)
def _lowered(size: Symbolic) -> Expr:
    from tvm import tirx

    return size.compute(lambda symbol: _size_variable(symbol.name), tirx.truncdiv, tirx.max)


Symbolic.lowered = _lowered


@dataclass(frozen=True)
class Memory:
    """A flat array of one type, starting `offset` elements into a TVM buffer."""

    buffer: Any
    dtype: str
    offset: Expr = 0

    def __add__(self, elements: Expr) -> "Memory":
        return replace(self, offset=self.offset + elements)


class Variable:
    """A value that changes, such as an accumulator. The compiler keeps it in a register."""

    def __init__(self, emitter: "Emitter", buffer: Any) -> None:
        self._emitter, self._buffer = emitter, buffer
        self._load = emitter.tirx.BufferLoad(buffer, [emitter.index(0)])

    @property
    def value(self) -> Expr:
        return self._load

    @value.setter
    def value(self, value: Expr) -> None:
        e = self._emitter
        e.emit(e.tirx.BufferStore(self._buffer, e.expr(value), [e.index(0)]))


class Emitter:
    """Collects the statements of one function."""

    index_dtype: ClassVar[str] = "int64"

    def __init__(self) -> None:
        from tvm import tirx

        self.tirx = tirx
        self._blocks: list[list[Any]] = [[]]
        self._parameters: list[Any] = []

    # Values

    def index(self, value: Expr) -> Expr:
        if isinstance(value, Symbolic):
            return _lowered(value)
        return self.const(value, self.index_dtype) if isinstance(value, int) else value

    def expr(self, value: Expr) -> Expr:
        return self.const(value, "bool") if isinstance(value, bool) else self.index(value)

    @staticmethod
    @cache
    def const(value: float, dtype: str) -> Expr:
        from tvm import tirx

        return (tirx.FloatImm if "float" in dtype else tirx.IntImm)(dtype, value)

    def splat(self, value: Expr, width: int, dtype: str | None = None) -> Expr:
        """A scalar expression, or a number of `dtype`, in every lane."""
        scalar = self.const(value, dtype) if dtype else value
        return self.tirx.Broadcast(scalar, width) if width > 1 else scalar

    def like(self, number: float, vector: Expr, dtype: str | None = None) -> Expr:
        """The number in as many lanes as `vector` has, and by default of its type."""
        return self.splat(number, lane_count(vector), dtype or scalar_type(vector))

    def cast(self, value: Expr, dtype: str) -> Expr:
        width = lane_count(value)
        typed = f"{dtype}x{width}" if width > 1 else dtype
        return value if scalar_type(value) == dtype else self.tirx.Cast(typed, value)

    def bits_as(self, value: Expr, dtype: str) -> Expr:
        width = lane_count(value) * value.ty.dtype.bits // (8 * ITEM_BYTES[dtype])
        typed = f"{dtype}x{width}" if width > 1 else dtype
        return self.tirx.call_intrin(typed, "tirx.reinterpret", value)

    def let(self, value: Expr, name: str = "v") -> Expr:
        """Name a value, so that it is computed here, once.

        A `Bind` would send it through TVM's analyser, which is slow and fails on vector masks.
        """
        return value if is_extent(value) else self.variable(value, name).value

    def variable(self, initial: Expr, name: str = "sum") -> Variable:
        initial = self.expr(initial)
        variable = Variable(self, self._allocate(name, str(initial.ty.dtype), 1, "local"))
        variable.value = initial
        return variable

    def div(self, a: Expr, b: Expr) -> Expr:
        """Of numbers that are not negative, for which it is cheaper than `//`."""
        return a // b if is_extent(a) and isinstance(b, int) else self.tirx.truncdiv(a, b)

    def mod(self, a: Expr, b: Expr) -> Expr:
        return a % b if is_extent(a) and isinstance(b, int) else self.tirx.truncmod(a, b)

    def min(self, a: Expr, b: Expr) -> Expr:
        return sizes.smaller(a, b) if is_extent(a) and is_extent(b) else self.tirx.min(a, b)

    def max(self, a: Expr, b: Expr) -> Expr:
        return sizes.larger(a, b) if is_extent(a) and is_extent(b) else self.tirx.max(a, b)

    def larger(self, a: Expr, b: Expr) -> Expr:
        """Of floats: `b` if either is NaN. That is one instruction on x86."""
        a, b = self.let(a), self.let(b)
        return self.select(a > b, a, b)

    def larger_size(self, a: Expr, b: Expr) -> Expr:
        """Of float32 that are not negative. A NaN may be kept or dropped."""
        return self.larger(a, b)

    def smaller(self, a: Expr, b: Expr) -> Expr:
        a, b = self.let(a), self.let(b)
        return self.select(a < b, a, b)

    def abs(self, value: Expr) -> Expr:
        return self.tirx.abs(value)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return a * b + c

    def within(self, at: Expr, extent: int) -> Expr:
        """0 ≤ at < extent, as one comparison."""
        if is_extent(at):
            return self.all(at >= 0, at < extent)
        unsigned = f"u{self.index_dtype}"
        return at.astype(unsigned) < self.index(extent).astype(unsigned)

    def all(self, *conditions: Expr) -> Expr:
        if any(condition is False for condition in conditions):
            return False
        unknown = [self._condition(c) for c in conditions if c is not True]
        return self.tirx.all(*unknown) if unknown else True

    def select(self, condition: Expr, yes: Expr, no: Expr) -> Expr:
        """Both values are computed."""
        if isinstance(condition, bool):
            return yes if condition else no
        return self.tirx.Select(self._condition(condition), self.expr(yes), self.expr(no))

    @staticmethod
    def _condition(condition: Expr) -> Expr:
        return (
            condition.asobject() if hasattr(condition, "asobject") else condition
        )  # TVM defers ==

    def unravel(self, flat: Expr, shape: Sequence[int]) -> list[Expr]:
        index: list[Expr] = []
        if not all(isinstance(extent, int) for extent in shape[1:]):  # these divisions are slow
            for extent in reversed(shape[1:]):
                rest = self.let(self.div(flat, extent))
                index.insert(0, 0 if extent == 1 else self.let(flat - rest * extent, "i"))
                flat = rest
            return [0 if shape[0] == 1 else flat, *index]
        for d, extent in enumerate(shape):
            quotient = self.div(flat, math.prod(shape[d + 1 :])) if extent != 1 else 0
            index.append(self.let(self.mod(quotient, extent) if d else quotient, "i"))
        return index

    # Memory

    def parameter(self, name: str, shape: Sequence[Expr], dtype: str, align: int = 0) -> Any:
        """The function's next argument. TVM would otherwise assume 64-byte alignment."""
        buffer = self._buffer(name, dtype, shape, "global", align or ITEM_BYTES[dtype])
        self._parameters.append(buffer)
        return buffer

    def scalar_parameter(self, name: str) -> Expr:
        self._parameters.append(self.tirx.Var(name, self.index_dtype))
        return self._parameters[-1]

    def view(self, buffer: Any, dtype: str, byte_offset: Expr = 0, name: str = "view") -> Memory:
        """The bytes of a parameter from `byte_offset` on, as a flat array of `dtype`."""
        flat = self._flat(buffer.data, dtype, name)
        return Memory(flat, dtype, self.let(self.div(byte_offset, ITEM_BYTES[dtype])))

    def view_at(self, address: Expr, dtype: str, name: str = "view") -> Memory:
        """The same, from an address that is given as an int64."""
        return Memory(self._flat(self.tirx.reinterpret("handle", address), dtype, name), dtype)

    def _flat(self, data: Expr, dtype: str, name: str) -> Any:
        stored = "uint16" if dtype == "bfloat16" else dtype  # LLVM's back end has no bfloat16
        flat = self._buffer(name, stored, [1 << 30], "global", ITEM_BYTES[dtype])
        self.emit(self.tirx.DeclBuffer(flat, data=data))
        return flat

    def array(self, dtype: str, size: int, scope: str = "local", name: str = "array") -> Memory:
        return Memory(self._allocate(name, dtype, size, scope), dtype)

    def read(self, memory: Memory, at: Expr = 0) -> Expr:
        return self.tirx.BufferLoad(memory.buffer, [self.index(memory.offset + at)])

    def write(self, memory: Memory, at: Expr, value: Expr) -> None:
        at = self.index(memory.offset + at)
        self.emit(self.tirx.BufferStore(memory.buffer, self.expr(value), [at]))

    def _buffer(self, name: str, dtype: str, shape: Sequence[Expr], scope: str, align: int) -> Any:
        extents = [self.index(extent) for extent in shape]
        return self.tirx.decl_buffer(
            extents, dtype, name, scope=scope, data_alignment=align, layout=None
        )

    def _allocate(self, name: str, dtype: str, size: int, scope: str) -> Any:
        buffer = self._buffer(name, dtype, [size], scope, 64)
        # Without the annotation, TVM turns even one register into a call to its allocator.
        self.emit(self.tirx.AllocBuffer(buffer, {"disable_lower_builtin": self.const(1, "bool")}))
        return buffer

    # Statements

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def call(self, effect: Expr) -> None:
        self.emit(self.tirx.Evaluate(effect))

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Collect statements apart. Afterwards, the yielded list holds them as one."""
        collected: list[Any] = []
        self._blocks.append([])
        yield collected
        collected.append(self._sequence(self._blocks.pop()))

    def _sequence(self, statements: list[Any]) -> Any:
        if len(statements) > 1:
            return self.tirx.SeqStmt(statements)
        return statements[0] if statements else self.tirx.Evaluate(0)

    @contextlib.contextmanager
    def loop(self, *bounds: Expr, name: str = "i", kind: str = "SERIAL") -> Iterator[Expr]:
        """Over `range(*bounds)`, without a step. A loop of one turn is not emitted."""
        start, stop = bounds if len(bounds) == 2 else (0, bounds[0])
        if isinstance(start, int) and isinstance(stop, int) and stop - start == 1:
            yield start
            return
        counter = self.tirx.Var(name, self.index_dtype)
        with self.block() as body:
            yield counter + start
        extent, how = self.index(stop - start), self.tirx.ForKind[kind]
        self.emit(self.tirx.For(counter, self.index(0), extent, how, *body))

    @contextlib.contextmanager
    def loops(self, extents: Sequence[Expr]) -> Iterator[list[Expr]]:
        """Nested loops, the last innermost."""
        with contextlib.ExitStack() as nest:
            yield [nest.enter_context(self.loop(extent)) for extent in extents]

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        if condition is True:
            self.emit(*body)
        elif condition is not False:
            self.emit(self.tirx.IfThenElse(self._condition(condition), *body, None))

    def branches(self, condition: Expr) -> Iterator[bool]:
        """`for holds in branches(c)` emits its body for each value that c can have."""
        if isinstance(condition, bool):
            yield condition
            return
        bodies = []
        for holds in True, False:
            with self.block() as body:
                yield holds
            bodies += body
        self.emit(self.tirx.IfThenElse(self._condition(condition), *bodies))

    def function(self, name: str) -> Any:
        """All that was emitted, as a PrimFunc."""
        function = self.tirx.PrimFunc(self._parameters, self._sequence(self._blocks[0]))
        return function.with_attr({"global_symbol": name})
