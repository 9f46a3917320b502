"""Dividing a model between tunecli and its host, in as few turns as its data flow allows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Turn(Generic[T]):
    """Nodes of the model that run one after another: as one native call, or in the host."""

    ours: bool
    nodes: list[T]


def take_turns(
    nodes: Sequence[T],
    sources: Callable[[T], Iterable[T]],
    ours: Callable[[T], bool],
    heavy: Callable[[T], bool],
    ordered: Callable[[T], bool] = lambda node: False,
) -> list[Turn[T]]:
    """`nodes` are in running order, and `sources` gives those whose results a node reads.

    A turn of ours without a `heavy` node would not pay for its call, and goes to the host, unless
    the host would otherwise not be needed. An `ordered` node has side effects: nothing passes it.
    """
    numbers: dict[T, int] = {}  # the host has the even turns, and we the odd ones
    earliest = latest = 0
    for node in nodes:
        number = max([earliest, *(numbers.get(source, 0) for source in sources(node))])
        if ordered(node):
            number = latest
        numbers[node] = number + (number % 2 != ours(node))
        latest = max(latest, numbers[node])
        if ordered(node):
            earliest = latest
    members: dict[int, list[T]] = defaultdict(list)
    for node in nodes:
        members[numbers[node]].append(node)
    turns: list[Turn[T]] = []
    for number, own in sorted(members.items()):
        kept = number % 2 == 1 and (len(members) == 1 or any(map(heavy, own)))
        if turns and not kept and not turns[-1].ours:
            turns[-1].nodes.extend(own)
        else:
            turns.append(Turn(kept, own))
    return turns
