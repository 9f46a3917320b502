"""Tensors by shape and type, and the arguments of a compiled kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from tunecli.core.sizes import Extent, Symbol, evaluate, symbols_in, usual

ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "uint32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
}


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def numpy_dtype(dtype: str) -> Any:
    import numpy as np

    if dtype == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(dtype)


@dataclass(frozen=True)
class Tensor:
    """A dense, row-major argument of an operator. A constant is given once, at `bind`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Freed:
    """What changes with the sizes of a variable kernel. `sizes.evaluate` reads each text."""

    symbols: tuple[Symbol, ...]  # each is, alone, an extent of some input
    shapes: tuple[tuple[str, ...], ...]  # of the inputs, then of the outputs
    shared_bytes: str
    thread_bytes: str


@dataclass(frozen=True)
class Signature:
    """How a compiled module is called.

    With `managed` false the module has one function, `main(*inputs, *outputs)`. Otherwise:

        pack(*constants, packed, scratch, threads)              once, if there are constants
        main(*variables, packed, *outputs, scratch, threads)

    where `packed` and `scratch` are 64-byte aligned uint8 vectors of at least `packed_bytes`
    and `scratch_bytes(threads)` bytes. Scratch holds nothing between calls.

    With `freed`, the shapes and bytes here are those of the tuned size, which `pack` goes by.
    `main` reads its sizes from its arguments' shapes, and `at` gives what those call for.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    managed: bool = False
    packed_bytes: int = 0
    shared_bytes: int = 0
    thread_bytes: int = 0
    freed: Freed | None = None

    @classmethod
    def of_extents(
        cls,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        packed_bytes: int,
        shared_bytes: Extent,
        thread_bytes: Extent,
    ) -> Self:
        """A managed one, from shapes and sizes that may be symbolic."""
        symbols = symbols_in(extent for tensor in inputs for extent in tensor.shape)
        shapes = tuple(tuple(map(str, tensor.shape)) for tensor in (*inputs, *outputs))
        freed = Freed(tuple(symbols), shapes, str(shared_bytes), str(thread_bytes))
        ins, outs = (
            tuple(replace(tensor, shape=tuple(map(usual, tensor.shape))) for tensor in tensors)
            for tensors in (inputs, outputs)
        )
        sizes = packed_bytes, usual(shared_bytes), usual(thread_bytes)
        return cls(ins, outs, True, *sizes, freed if symbols else None)

    def at(self, sizes: Mapping[str, Extent]) -> Self:
        """The fixed signature of a call at these sizes, which may be another kernel's symbols."""
        if not (freed := self.freed):
            return self
        tensors = tuple(
            Tensor(t.name, tuple([evaluate(text, sizes) for text in shape]), t.dtype, t.constant)
            for t, shape in zip(self.inputs + self.outputs, freed.shapes, strict=True)
        )
        scratch = evaluate(freed.shared_bytes, sizes), evaluate(freed.thread_bytes, sizes)
        count = len(self.inputs)
        return type(self)(
            tensors[:count], tensors[count:], self.managed, self.packed_bytes, *scratch
        )

    def sizes_of(self, shapes: Mapping[str, Sequence[Extent]]) -> dict[str, Extent]:
        """The freed sizes, from the inputs' shapes by name. One that none gives is as tuned."""
        if not (freed := self.freed):
            return {}
        symbols = {symbol.name: symbol for symbol in freed.symbols}
        sizes: dict[str, Extent] = {}
        sources: dict[str, str] = {}  # the input that first gave each size
        for tensor, texts in zip(self.inputs, freed.shapes, strict=False):
            if (shape := shapes.get(name := tensor.name)) is None:
                continue
            pairs = list(zip(texts, shape, strict=False))
            if len(shape) != len(texts) or any(t.isdigit() and int(t) != n for t, n in pairs):
                takes = ", ".join(texts)
                raise ValueError(f"{name} has shape {tuple(shape)}, but the kernel takes ({takes})")
            for axis, size in (pair for pair in pairs if pair[0] in symbols):
                if isinstance(size, int) and size < (least := symbols[axis].least):
                    raise ValueError(
                        f"{name} has the size {size} along {axis}, where the kernel needs "
                        f"at least {least}"
                    )
                if sizes.setdefault(axis, size) != size:
                    raise ValueError(
                        f"{name} has the size {size} along {axis}, "
                        f"but {sources[axis]} has {sizes[axis]}"
                    )
                sources.setdefault(axis, name)
        return {name: symbol.usual for name, symbol in symbols.items()} | sizes

    @property
    def constants(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.inputs if tensor.constant)

    @property
    def variables(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.inputs if not tensor.constant)

    def scratch_bytes(self, threads: int) -> int:
        return self.shared_bytes + threads * self.thread_bytes

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        def tensors(key: str) -> tuple[Tensor, ...]:
            return tuple(Tensor(**{**t, "shape": tuple(t["shape"])}) for t in fields[key])

        if freed := fields.get("freed"):
            symbols = tuple(Symbol(**symbol) for symbol in freed["symbols"])
            shapes = tuple(map(tuple, freed["shapes"]))
            fields = fields | {"freed": Freed(**freed | {"symbols": symbols, "shapes": shapes})}
        return cls(**{**fields, "inputs": tensors("inputs"), "outputs": tensors("outputs")})

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}
