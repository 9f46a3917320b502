"""A whole graph as one kernel, whose steps each call a node's kernel that was compiled apart.

Its scratch holds the tensors between the nodes, then the scratch of whichever node is running.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.sizes import ample
from tunecli.core.tensors import ITEM_BYTES, Signature, Tensor
from tunecli.graph.graph import Constant, Graph, constant_name
from tunecli.graph.placement import Place, Placement
from tunecli.templates.base import Program
from tunecli.templates.step import Step
from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit.frame import Frame, Function

_CLOCK = "clock"  # the cycle counter before the first node and after each


@dataclass(frozen=True)
class Callee:
    """A node's kernel. Its functions are named `symbol`_main and `symbol`_pack."""

    symbol: str
    signature: Signature  # at the graph's sizes


class _DriverFrame(Frame):
    callees: Sequence[Signature] = ()
    arena_bytes = 0

    def lay_out(self, steps: Sequence[Step]) -> None:
        super().lay_out(steps)
        self.arena_bytes = self.used["shared"]
        self.used["shared"] += ample(callee.shared_bytes for callee in self.callees)

    @property
    def thread_bytes(self) -> int:
        return ample(callee.thread_bytes for callee in self.callees)


@dataclass(frozen=True)
class _Clock(Step):
    slot: int
    slots: int

    def reserve(self, frame: Frame) -> None:
        if not self.slot:
            frame.reserve(_CLOCK, "int64", self.slots, "shared")
        frame.use(_CLOCK)

    def run(self, f: Function) -> None:
        f.write(f.memory(_CLOCK), self.slot, f.cycle_counter())


class _Call(Step):
    def __init__(
        self, index: int, callee: Callee, tensors: Mapping[str, Place | None], output: Place
    ) -> None:
        """`tensors` has the place of each of the callee's inputs, and None for a constant."""
        self.index, self.callee, self.tensors, self.output = index, callee, tensors, output
        signature = callee.signature
        # The constants that the callee takes at every call, and that must therefore be kept.
        self._packed = signature.constants if signature.managed else ()
        self._kept = [t for t in signature.inputs if not tensors[t.name] and t not in self._packed]

    def _own(self, role: str) -> str:
        return constant_name(self.index, role)

    def reserve(self, frame: Frame) -> None:
        output = self.output
        if output.name not in (*frame.regions, *(tensor.name for tensor in frame.outputs)):
            frame.reserve(output.name, output.dtype, output.size, "shared")
        frame.use(output.name, *(place.name for place in self.tensors.values() if place))
        frame.reserve(self._own("packed"), "uint8", self.callee.signature.packed_bytes, "packed")
        for tensor in self._kept:
            frame.reserve(self._own(f"{tensor.name}_kept"), tensor.dtype, tensor.size, "packed")

    def pack(self, f: Function) -> None:
        for tensor in self._kept:
            name = self._own(tensor.name)
            target, source = (f.address(f.memory(each)) for each in (f"{name}_kept", name))
            f.call(f.tirx.call_extern("int64", "memcpy", target, source, f.index(tensor.nbytes)))
        if self._packed:
            constants = [_array(f, f.memory(self._own(t.name)), t) for t in self._packed]
            self._call(f, "pack", constants, [])

    def run(self, f: Function) -> None:
        inputs = [
            _array(f, self._memory(f, tensor), tensor)
            for tensor in self.callee.signature.inputs
            if tensor not in self._packed
        ]
        y = f.memory(self.output.name) + self.output.offset
        self._call(f, "main", inputs, [_array(f, y, self.callee.signature.outputs[0])])

    def _memory(self, f: Function, tensor: Tensor) -> Memory:
        place = self.tensors[tensor.name]
        if not place:
            return f.memory(self._own(f"{tensor.name}_kept"))
        return f.memory(place.name) + place.offset

    def _call(self, f: Any, function: str, inputs: list[Expr], outputs: list[Expr]) -> None:
        signature, arguments = self.callee.signature, inputs + outputs
        if signature.managed:
            packed = _bytes(f, f.memory(self._own("packed")), signature.packed_bytes)
            shared, private = map(f.known, (signature.shared_bytes, signature.thread_bytes))
            start = f.scratch_from(f.known(f.frame.arena_bytes))
            scratch = _bytes(f, start, f.threads * f.index(private) + f.index(shared))
            arguments = [*inputs, packed, *outputs, scratch, f.threads]
        f.call_kernel(f"{self.callee.symbol}_{function}", arguments)


def _bytes(f: Function, memory: Memory, size: Expr) -> Expr:
    return _described(f, memory, [size], "uint8")


def _array(f: Function, memory: Memory, tensor: Tensor) -> Expr:
    return _described(f, memory, tensor.shape, tensor.dtype)


def _described(f: Function, memory: Memory, shape: Sequence[Expr], dtype: str) -> Expr:
    """A DLTensor on the stack."""
    extents = f.tirx.tvm_stack_make_shape(*map(f.index, shape))
    data, rank = f.tirx.address_of(f.read(memory)), f.const(len(shape), "uint32")
    none = f.const(0, "int32")
    return f.tirx.tvm_stack_make_array(data, extents, none, rank, f.const(0, dtype), f.index(0))


def driver(
    cpu: Cpu, graph: Graph, placement: Placement, callees: Sequence[Callee | None]
) -> tuple[Program, str]:
    """Also gives where in its scratch, in int64s, a call leaves its `len(callees) + 1` clocks."""
    constants = [tensor for tensor, _ in graph.constants().values()]
    frame = _DriverFrame(cpu, [*graph.inputs, *constants], graph.outputs)
    frame.callees = [callee.signature for callee in callees if callee]
    steps: list[Step] = [_Clock(0, len(callees) + 1)]
    for index, (node, callee) in enumerate(zip(graph.nodes, callees, strict=True)):
        if callee:
            places = {
                role: None if isinstance(x, Constant) else placement.places[x]
                for role, x in node.inputs.items()
            }
            steps.append(_Call(index, callee, places, placement.places[node.output]))
        steps.append(_Clock(index + 1, len(callees) + 1))
    return frame.program(steps), str(frame.regions[_CLOCK].start // ITEM_BYTES["int64"])
