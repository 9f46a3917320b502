"""A whole graph as one kernel, whose steps start the launches of nodes that were compiled apart.

Its scratch holds the tensors between the nodes, and beside them that of the node that is running.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunecli.core.machine import Gpu
from tunecli.core.tensors import Signature
from tunecli.graph.graph import Constant, Graph, constant_name
from tunecli.graph.placement import Place, Placement
from tunecli.ops.conv.layer import View
from tunecli.templates.cuda.emit.frame import EmittedProgram, Frame, Queue
from tunecli.templates.cuda.emit.host import PACKED, SCRATCH, Start
from tunecli.templates.step import Step


@dataclass(frozen=True)
class Callee:
    """A node's kernel."""

    signature: Signature
    starts: Mapping[str, Sequence[Start]]


@dataclass(frozen=True)
class _Call(Step):
    callee: Callee
    names: Mapping[str, str]  # the graph's, for the callee's tensors and its two areas
    output: Place

    def reserve(self, frame: Frame) -> None:
        output, signature = self.output, self.callee.signature
        if output.name not in frame.tensors:
            frame.reserve(output.name, output.dtype, output.size)
        frame.reserve(self.names[PACKED], "uint8", signature.packed_bytes, "packed")
        frame.reserve(self.names[SCRATCH], "uint8", signature.shared_bytes)
        frame.use(*self.names.values())

    def pack(self, f: Queue) -> None:
        self._start(f, "pack")

    def run(self, f: Queue) -> None:
        self._start(f, "main")

    def _start(self, f: Queue, function: str) -> None:
        for start in self.callee.starts.get(function, ()):
            addresses = [(self.names[memory], offset) for memory, offset in start.addresses]
            f.start(start.name, addresses, start.sizes)


def driver(
    gpu: Gpu, graph: Graph, placement: Placement, callees: Sequence[Callee]
) -> EmittedProgram:
    constants = [tensor for tensor, _ in graph.constants().values()]
    frame = Frame(gpu, [*graph.inputs, *constants], graph.outputs)
    for index, (node, callee) in enumerate(zip(graph.nodes, callees, strict=True)):
        names = {area: constant_name(index, area) for area in (PACKED, SCRATCH)}
        for tensor in callee.signature.inputs:
            operand, own = node.inputs[tensor.name], constant_name(index, tensor.name)
            if not isinstance(operand, Constant):
                names[tensor.name] = placement.places[operand].name
            elif tensor.constant:
                names[tensor.name] = own
            else:  # the callee reads it at every call
                names[tensor.name] = frame.keep(View(own, tensor.dtype, 0, 0)).name
        output = placement.places[node.output]
        frame.add(_Call(callee, names | {callee.signature.outputs[0].name: output.name}, output))
    return frame.program()
