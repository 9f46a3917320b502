"""The register tile at the heart of every matrix product, and the instruction that feeds it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tunecli.core.machine import Cpu
from tunecli.core.space import Space
from tunecli.core.tensors import ITEM_BYTES, is_integer
from tunecli.ops.conv.layer import Layer
from tunecli.templates.tir import Expr, Variable, ceil_div
from tunecli.templates.x86.emit.costs import step_cycles
from tunecli.templates.x86.emit.vector import VectorEmitter

Loader = Callable[[int], Expr]  # of the operand for one row, or for one vector


@dataclass(frozen=True)
class Dot:
    """A multiply-add in which each lane takes `width` consecutive input channels at once."""

    operand: str  # the type to which inputs are converted
    width: int = 1
    instruction: str | None = None

    @property
    def word(self) -> str:
        """The type in which one lane's operands are loaded together."""
        return self.operand if self.width == 1 else "int32"

    def add(self, f: VectorEmitter, total: Expr, x: Expr, w: Expr) -> Expr:
        if self.operand == "bfloat16":
            return f.bfloat16_dot(total, x, w)
        if self.instruction is None:
            return f.fma(x, w, total)
        x, w = (f.bits_as(v, "int8" if self.width == 4 else "int16") for v in (x, w))
        if self.width == 4:
            return f.intrinsic(self.instruction, total, x, w)
        return total + f.intrinsic(self.instruction, x, w, returns=total.ty)


def dot_for(layer: Layer, cpu: Cpu) -> Dot:
    """The fastest instruction that is exact for the layer's types."""
    bits, types = cpu.vector_bytes * 8, (layer.x.dtype, layer.w.dtype)
    if types == ("uint8", "int8") and ("avx512vnni" if bits == 512 else "avxvnni") in cpu.features:
        return Dot("uint8", 4, f"llvm.x86.avx512.vpdpbusd.{bits}")
    if is_integer(types[0]) and all(ITEM_BYTES[dtype] == 1 for dtype in types):
        pairs = {512: ("avx512bw", "avx512.pmaddw.d.512"), 256: ("avx2", "avx2.pmadd.wd")}
        if bits in pairs and pairs[bits][0] in cpu.features:
            return Dot("int16", 2, f"llvm.x86.{pairs[bits][1]}")
    if types[0] == "bfloat16" and "avx512bf16" in cpu.features:
        return Dot("bfloat16", 2)
    return Dot(layer.sum_dtype)


class RegisterTile:
    """rows × vectors sums, each step adding the product of a value per row and one per vector."""

    def __init__(
        self, f: VectorEmitter, rows: int, vectors: int, zero: Expr, dot: Dot | None = None
    ) -> None:
        self.f, self.rows, self.vectors = f, range(rows), range(vectors)
        self._dot = dot or Dot("float32")
        self.sums = {(r, v): f.variable(zero) for r in self.rows for v in self.vectors}

    def step(self, row: Loader, vector: Loader) -> None:
        for total, (x,), (w,) in self._meetings([row], [vector]):
            total.value = self._dot.add(self.f, total.value, x, w)

    def paired_step(self, row0: Loader, vector0: Loader, row1: Loader, vector1: Loader) -> None:
        """Two steps in one multiply-add, which also adds x₀x₁ + w₀w₁."""
        for total, (x0, x1), (w0, w1) in self._meetings([row0, row1], [vector0, vector1]):
            total.value = self.f.fma_in_place(x0 + w1, x1 + w0, total.value)

    def _meetings(
        self, rows: Sequence[Loader], vectors: Sequence[Loader]
    ) -> Iterator[tuple[Variable, list[Expr], list[Expr]]]:
        """Each sum with its operands. The fewer are held in registers while the others pass by."""

        def loaded(loaders: Sequence[Loader], index: int) -> list[Expr]:
            return [self.f.let(load(index)) for load in loaders]

        if len(self.vectors) <= len(self.rows):
            held = [loaded(vectors, v) for v in self.vectors]
            for r in self.rows:
                xs = loaded(rows, r)
                yield from ((self.sums[r, v], xs, ws) for v, ws in enumerate(held))
        else:
            held = [loaded(rows, r) for r in self.rows]
            for v in self.vectors:
                ws = loaded(vectors, v)
                yield from ((self.sums[r, v], xs, ws) for r, xs in enumerate(held))

    def __iter__(self) -> Iterator[tuple[int, int, Expr]]:
        return ((r, v, total.value) for (r, v), total in self.sums.items())


def add_register_tile(
    space: Space, cpu: Cpu, most_rows: int, columns: int, spare: int = 1, held: int = 1
) -> None:
    """The knobs `rows` and `vectors`, for a product with so many vectors of `columns`.

    Beside the sums, the registers hold the shorter side's operands `held` times over, and `spare`.
    """
    most_rows = min(most_rows, cpu.registers // 2 if columns == 1 else cpu.registers // 2 - 2)
    space.knob("rows", range(1, most_rows + 1), min(4, most_rows))
    space.knob("vectors", range(1, min(columns, cpu.registers // 4) + 1), 2)
    space.couple("rows", "vectors")
    space.require(
        "the register tile fits in the registers",
        lambda c: (
            c["rows"] * c["vectors"] + held * min(c["rows"], c["vectors"]) + spare <= cpu.registers
        ),
    )
    busy = min(4, most_rows * min(columns, 2) // 2)
    space.require(
        "the register tile fills the pipelines", lambda c: c["rows"] * c["vectors"] >= busy
    )


def panel_widths(f: VectorEmitter, panel: Expr, columns: int, vectors: int) -> Iterator[int]:
    """The vectors in `panel`. Where the last is narrower, the body is emitted for both widths."""
    whole, rest = divmod(columns, vectors)
    for full in f.branches(panel < whole if rest else True):
        yield vectors if full else rest


def panel_cycles(rows: int, columns: int, vectors: int) -> float:
    """One step of a row tile across all its panels."""
    whole, rest = divmod(columns, vectors)
    return whole * step_cycles(rows, vectors) + (step_cycles(rows, rest) if rest else 0)


def busiest(items: int, threads: int) -> int:
    """The most items that one thread gets."""
    return ceil_div(items, threads)


def unrolled(f: VectorEmitter, count: Expr, factor: int, whole: bool = False) -> Iterator[Expr]:
    """The indices below `count`, `factor` of them to each turn of a loop.

    `whole` promises that a `count` not known until run time is a multiple of `factor`.
    """
    if isinstance(count, int) and count < 2 * factor:
        yield from range(count)
        return
    turns = f.div(count, factor)
    with f.loop(turns, name="step") as turn:
        start = f.let(turn * factor)
        for index in range(factor):
            yield start + index
    if isinstance(count, int):
        yield from range(turns * factor, count)
    elif factor > 1 and not whole:
        with f.loop(turns * factor, count, name="step") as index:
            yield index
