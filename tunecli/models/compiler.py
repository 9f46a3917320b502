"""From a graph to one shared library, which is called like any other kernel."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import track

from tunecli.core.machine import usable_cores
from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.core.tensors import Signature
from tunecli.graph.graph import Constant, Graph
from tunecli.measure.local import open_pool
from tunecli.measure.pool import LocalPool
from tunecli.models.cache import digest, open_cache
from tunecli.models.linking import Order, compile_node, link_model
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
        threads = min(self.entry["machine"]["threads"], usable_cores())
        signature = Signature.from_json(self.entry["signature"])
        return Kernel(open_x86_module(self.library), signature, threads)


class Compiler:
    """Workers start only if something is missing from the cache."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.cache = settings, open_cache(settings)
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    @cached_property
    def pool(self) -> LocalPool:
        return self._closing.enter_context(open_pool(self.settings))

    def build(self, graph: Graph, chosen: Mapping[str, Candidate] | None = None) -> Built:
        """`chosen` has candidates by their workloads' keys. Other nodes get their defaults."""
        orders = [Order(each, (chosen or {}).get(each.key)) for each in graph.workloads()]
        key = "model_" + digest(graph.outline(), [order.key for order in orders])
        if not (entry := self.cache.read(key)):
            with self.cache.locked(key):
                entry = self.cache.read(key) or self._link(key, graph, orders)
        return Built(key, self.cache.folder / entry["file"], entry)

    def _link(self, key: str, graph: Graph, orders: Sequence[Order]) -> dict[str, Any]:
        entries = {order.key: self.cache.read(order.key) for order in orders}
        missing = {order.key: order for order in orders if not entries[order.key]}
        # The slowest to compile go first, so that no worker is left with one at the end.
        queue = sorted(missing.values(), key=lambda order: -_taps(order))
        if queue:
            work = partial(compile_node, self.cache, self.pool.target, self.settings)
            done = _with_progress(self.pool.map(work, queue), len(queue))
            entries |= zip((order.key for order in queue), list(done), strict=True)
        nodes = [(order.key, entries[order.key]) for order in orders]
        return self.pool.call(link_model, self.cache, key, self.pool.target, _bare(graph), nodes)


def _taps(order: Order) -> int:
    return sum(getattr(order.workload.op, "kernel", ()))


def _with_progress(results: Any, count: int) -> Any:
    text = f"tunecli: building {count} kernels, which are then kept for later runs"
    if sys.stderr.isatty():
        return track(results, text, count, console=Console(stderr=True))
    print(text, file=sys.stderr, flush=True)
    return results


def _bare(graph: Graph) -> Graph:
    """Without the constants' recipes, which a worker neither needs nor can be sent."""

    def bare(operand: Any) -> Any:
        return replace(operand, compute=dict) if isinstance(operand, Constant) else operand

    nodes = (replace(n, inputs={k: bare(x) for k, x in n.inputs.items()}) for n in graph.nodes)
    return replace(graph, nodes=tuple(nodes))
