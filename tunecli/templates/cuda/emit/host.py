"""`main` and `pack`: the functions on the CPU that start a kernel's launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.core.tensors import Signature, Tensor
from tunecli.templates.tir import Emitter, Expr

PACKED, SCRATCH = "packed", "scratch"
Address = tuple[str, int]  # a tensor's name, PACKED or SCRATCH; and so many bytes into that


@dataclass(frozen=True)
class Start:
    """One launch, as plain data."""

    name: str
    addresses: Sequence[Address]
    sizes: Sequence[int]  # blocks, threads and, if it has any, bytes of shared memory


def host_functions(signature: Signature, starts: Mapping[str, Sequence[Start]]) -> dict[str, Any]:
    """`starts` has those of "main" and, if there are constants, of "pack"."""
    tensors = {"main": (signature.variables, signature.outputs), "pack": (signature.constants, ())}
    return {name: _function(name, *tensors[name], own) for name, own in starts.items()}


def _function(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], starts: Sequence[Start]
) -> Any:
    e = Emitter()

    def area(label: str) -> Any:
        return e.parameter(label, [e.tirx.Var(f"{label}_bytes", "int64")], "uint8")

    buffers = {t.name: e.parameter(t.name, t.shape, t.dtype) for t in inputs}
    buffers[PACKED] = area(PACKED)
    buffers |= {t.name: e.parameter(t.name, t.shape, t.dtype) for t in outputs}
    buffers[SCRATCH] = area(SCRATCH)
    e.scalar_parameter("threads")

    def pointer(memory: str, offset: int) -> Expr:
        if not offset:
            return buffers[memory].data
        return e.tirx.address_of(e.read(e.view(buffers[memory], "uint8"), offset))

    for start in starts:
        pointers = (pointer(*address) for address in start.addresses)
        e.call(e.tirx.call_packed(start.name, *pointers, *start.sizes))
    return e.function(name)
