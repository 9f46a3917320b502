"""Which tensors of a graph share their memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunecli.graph.graph import Graph


@dataclass(frozen=True)
class Place:
    """A tensor starts `offset` elements into the memory `name`, which has `size` elements."""

    name: str
    dtype: str
    size: int
    offset: int = 0


def places(graph: Graph, in_place: Sequence[bool]) -> dict[str, Place]:
    """By tensor. A node that can work `in_place` overwrites an input that nobody else needs."""
    ends = {t.name: Place(t.name, t.dtype, t.size) for t in (*graph.inputs, *graph.outputs)}
    found, readers = dict(ends), graph.readers()
    for node, overwrites in zip(graph.nodes, in_place, strict=True):
        (y,) = node.op.outputs()
        for x in node.op.inputs() if overwrites else ():
            name = node.inputs[x.name]
            if not isinstance(name, str) or name in ends or readers[name][-1] is not node:
                continue
            alike = (t.shape == y.shape for t in node.op.inputs() if node.inputs[t.name] == name)
            if all(alike) and x.dtype == y.dtype:
                found.setdefault(node.output, found[name])
        found.setdefault(node.output, Place(node.output, y.dtype, y.size))
    return found
