"""From a graph to one shared library, which is called like any other kernel."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.progress import track

from tunecli.core.machine import usable_cores
from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.core.tensors import Signature
from tunecli.graph.graph import Constant, Graph
from tunecli.graph.placement import Ability, Placement
from tunecli.measure.pool import LocalPool
from tunecli.models import cuda_linking, linking
from tunecli.models.cache import digest, open_cache
from tunecli.models.linking import Entry, Order, Wish, choose
from tunecli.models.workers import borrowed_pool
from tunecli.runtime.kernel import Kernel
from tunecli.runtime.library import open_x86_module


@dataclass(frozen=True)
class Built:
    """A compiled graph. It takes the graph's inputs, and binds `graph.constant_arrays(…)`."""

    key: str  # in the cache
    library: Path
    # `signature`, `machine` and `features`, as in an export's manifest; each node's `op`,
    # `template` and `config` under `nodes`; and the `clock` that `runtime.profile` takes.
    entry: dict[str, Any]

    def open(self) -> Kernel:
        machine, signature = self.entry["machine"], Signature.from_json(self.entry["signature"])
        if machine["target"] == "cuda":
            from tunecli.runtime.cuda import open_kernel

            return open_kernel("model", self.library, machine["arch"], signature)
        threads = min(machine["threads"], usable_cores())
        return Kernel(open_x86_module(self.library), signature, threads)


class Compiler:
    """Workers start only if something is missing from the cache."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.cache = settings, open_cache(settings)
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._closing.__exit__(*error)

    @cached_property
    def pool(self) -> LocalPool:
        return self._closing.enter_context(borrowed_pool(self.settings))

    def build(self, graph: Graph, chosen: Mapping[str, Candidate] | None = None) -> Built:
        """`chosen` has candidates by their workloads' keys. Other nodes get their defaults."""
        wishes = [Wish(each, (chosen or {}).get(each.key)) for each in graph.workloads()]
        key = "model_" + digest(graph.outline(), [wish.key for wish in wishes])
        if not (entry := self.cache.read(key)):
            with self.cache.locked(key):
                entry = self.cache.read(key) or self._link(key, graph, wishes)
        return Built(key, self.cache.folder / entry["file"], entry)

    def _link(self, key: str, graph: Graph, wishes: Sequence[Wish]) -> Entry:
        cache, target = self.cache, self.pool.target
        linker: Any = cuda_linking if target.kind == "cuda" else linking
        choices = self._entries(partial(choose, cache, target, self.settings), wishes)
        abilities = [Ability(**choices[wish.key]["ability"]) for wish in wishes]
        placement = Placement(graph, abilities)
        orders = {
            node: Order(
                node.op, Candidate(**choices[wish.key]["candidate"]), placement.pitches(node)
            )
            for node, wish in zip(graph.nodes, wishes, strict=True)
            if node not in placement.views
        }
        # The slowest to compile go first, so that no worker is left with one at the end.
        queue = sorted(orders.values(), key=lambda order: -sum(getattr(order.op, "kernel", ())))
        objects = self._entries(partial(linker.compile_node, cache, target), queue, with_progress)
        kernels = [o and (o, objects[o.key]) for o in map(orders.get, graph.nodes)]
        return self.pool.call(
            linker.link_model, cache, key, target, _bare(graph), abilities, kernels
        )

    def _entries(
        self, work: Callable[[Any], Entry], tasks: Sequence[Any], show: Any = None
    ) -> dict[str, Entry]:
        """By the tasks' keys: from the cache, or else from the workers."""
        entries: dict[str, Any] = {task.key: self.cache.read(task.key) for task in tasks}
        if missing := {task.key: task for task in tasks if not entries[task.key]}:
            done = self.pool.map(work, missing.values())
            entries |= zip(missing, list(show(done, len(missing)) if show else done), strict=True)
        return entries


def with_progress(results: Any, count: int, doing: str = "building") -> Any:
    text = f"tunecli: {doing} {count} kernels, which are then kept for later runs"
    if sys.stderr.isatty():
        return track(results, text, count, console=Console(stderr=True))
    print(text, file=sys.stderr, flush=True)
    return results


def _bare(graph: Graph) -> Graph:
    """Without the constants' recipes, which a worker neither needs nor can be sent."""

    def bare(operand: Any) -> Any:
        return (
            Constant(operand.shape, operand.dtype, np.asarray)
            if isinstance(operand, Constant)
            else operand
        )

    nodes = (replace(n, inputs={k: bare(x) for k, x in n.inputs.items()}) for n in graph.nodes)
    return replace(graph, nodes=tuple(nodes))
