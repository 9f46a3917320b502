"""Which tensors of a graph share their memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.core.sizes import Extent, symbols_in
from tunecli.graph.graph import Graph, Node

_GRAIN = 8  # channels; narrower parts would share their cache lines and vectors


@dataclass(frozen=True)
class Ability:
    """What a node's kernel can do beyond reading and writing dense tensors of its own."""

    in_place: bool = False  # its output may be the memory of an input of the same shape
    pitched: Collection[str] = ()  # its tensors that may be some of the channels of a wider one


@dataclass(frozen=True)
class Place:
    """A tensor starts `offset` elements into the memory `name`, which has `size` elements."""

    name: str
    dtype: str
    size: Extent
    offset: int = 0
    pitch: int = 0  # from one pixel to the next, if it is a part of a concatenation


class Placement:
    """A node overwrites an input that nobody else needs, and the parts of a concatenation are
    written straight into it, wherever the kernels are able to."""

    def __init__(self, graph: Graph, abilities: Sequence[Ability]) -> None:
        self._abilities = dict(zip(graph.nodes, abilities, strict=True))
        self._readers, self._producers = graph.readers(), {n.output: n for n in graph.nodes}
        self._ends = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
        self.places = {t.name: Place(t.name, t.dtype, t.size) for t in graph.inputs + graph.outputs}
        self.views: set[Node] = set()  # the concatenations that have nothing left to do
        for node in graph.nodes:
            if node.op.op == "concat" and (parts := self._parts(node)):
                self.places |= parts
                self.views.add(node)
        for node in graph.nodes:
            y = node.result
            own = self._overwritten(node) or Place(node.output, y.dtype, y.size)
            self.places.setdefault(node.output, own)

    def pitches(self, node: Node) -> dict[str, int]:
        """By the operator's names for its tensors."""
        return {
            role: self.places[name].pitch
            for role, name in _tensors(node).items()
            if isinstance(name, str) and self.places[name].pitch
        }

    def _parts(self, concat: Any) -> dict[str, Place] | None:
        y, offset = concat.result, 0
        found: dict[str, Place] = {}
        if concat.op.axis % len(y.shape) != len(y.shape) - 1 or symbols_in(y.shape[-1:]):
            return None
        for part in concat.op.inputs():
            name, channels = concat.inputs[part.name], part.shape[-1]
            if name not in self._producers or name in {*self._ends, *found} or channels % _GRAIN:
                return None
            users = [self._producers[name], *(n for n in self._readers[name] if n is not concat)]
            if not all(user and self._can_pitch(user, name, channels) for user in users):
                return None
            found[name] = Place(concat.output, y.dtype, y.size, offset, y.shape[-1])
            offset += channels
        return found

    def _can_pitch(self, node: Node, name: str, channels: int) -> bool:
        tensors, able = _tensors(node), self._abilities[node].pitched
        own = [t for t in (*node.op.inputs(), *node.op.outputs()) if tensors[t.name] == name]
        return all(tensor.name in able and tensor.shape[-1] == channels for tensor in own)

    def _overwritten(self, node: Node) -> Place | None:
        y = node.result
        for role, name in node.inputs.items() if self._abilities[node].in_place else ():
            if not isinstance(name, str) or self._readers[name][-1] is not node:
                continue
            place = self.places[name]
            alike = (shape == y.shape for other, shape in node.operands.values() if other == name)
            free = (
                name not in self._ends and not place.pitch and not self._has_live_parts(node, name)
            )
            if all(alike) and node.tensors[role].dtype == y.dtype and free:
                return place
        return None

    def _has_live_parts(self, node: Node, name: str) -> bool:
        """Whether the tensor is a concatenation, one of whose parts is read here or later."""
        if self._producers[name] not in self.views:
            return False
        order = list(self._abilities)
        readers = (n for part in self._producers[name].reads for n in self._readers[part])
        return any(reader and order.index(reader) >= order.index(node) for reader in readers)


def _tensors(node: Node) -> Mapping[str, Any]:
    return node.inputs | {node.op.outputs()[0].name: node.output}
