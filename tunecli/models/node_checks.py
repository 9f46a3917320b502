"""Checking each node of a model against its reference, on x86 in the very file that is linked."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tunecli.core.records import Candidate, Outcome
from tunecli.core.settings import Settings
from tunecli.core.tensors import Signature
from tunecli.graph.graph import Graph
from tunecli.measure import trial
from tunecli.models.cache import Cache
from tunecli.models.compiler import Compiler, with_progress
from tunecli.models.linking import Entry, Order, Wish, choose, compile_node
from tunecli.runtime.modules import open_x86_module
from tunecli.targets.backend import Compiled
from tunecli.tuning.plan import Plan


@dataclass(frozen=True)
class Failure:
    node: str
    outcome: Outcome


def check_nodes(
    compiler: Compiler, graphs: Sequence[Graph], choices: Sequence[dict[str, Candidate]]
) -> Failure | None:
    """Where a node's candidate fails and a default passes, that goes into its graph's choice."""
    wishes = [
        (chosen, Wish(workload, chosen.get(workload.key)))
        for graph, chosen in zip(graphs, choices, strict=True)
        for workload in graph.workloads()
    ]
    cache, distinct = compiler.cache, {wish.key: wish for _, wish in reversed(wishes)}
    verdicts = {key: cache.read(f"{key}_verdict") for key in distinct}
    if missing := [wish for key, wish in distinct.items() if not verdicts[key]]:
        check = partial(_verdict, cache, compiler.pool.target, compiler.settings)
        pool = compiler.pool
        if pool.target.kind == "cuda":  # only one worker may use the GPU
            results: Iterator[Any] = (pool.call(check, wish) for wish in missing)
        else:
            results = pool.map(check, missing)
        done = with_progress(results, len(missing), "building and checking")
        verdicts |= zip((wish.key for wish in missing), list(done), strict=True)
    for chosen, wish in wishes:
        verdict: Any = verdicts[wish.key]
        if isinstance(verdict, Outcome):
            return Failure(wish.workload.name, verdict)
        if stand_in := verdict["stand_in"]:
            chosen[wish.workload.key] = Candidate(**stand_in)
    return None


def _verdict(cache: Cache, target: Any, settings: Settings, wish: Wish) -> Entry | Outcome:
    """In a worker. Only a pass is kept in the cache."""
    plan = Plan(wish.workload, target, settings)
    own = Candidate(**(cache.read(wish.key) or choose(cache, target, settings, wish))["candidate"])

    def candidates() -> Iterator[Candidate]:
        yield own
        yield from (default for default in plan.defaults if default != own)

    for candidate in candidates():
        if target.kind == "x86":
            order = Order(wish.workload.op, candidate, {})
            trial.adopt(plan.job, candidate, _loaded(cache, target, order))
        elif (outcome := trial.build(plan.job, candidate)).status != "built":
            continue
        if (outcome := trial.measure(plan.job, candidate, 0, None)).status == "ok":
            stand_in = None if candidate == own else asdict(candidate)
            return cache.write(f"{wish.key}_verdict", {"stand_in": stand_in})
    return outcome


def _loaded(cache: Cache, cpu: Any, order: Order) -> Compiled:
    from tunecli.targets.x86 import link
    from tunecli.targets.x86_pool import pool_module

    entry = cache.read(order.key) or compile_node(cache, cpu, order)
    with tempfile.TemporaryDirectory() as folder:
        link(
            pool_module(),
            path := Path(folder, f"{order.key}.so"),
            str(cache.folder / entry["file"]),
        )
        module = open_x86_module(path)
    symbols = {name: f"{order.key}_{name}" for name in ("main", "pack")}
    functions = {name: module[s] for name, s in symbols.items() if module.implements_function(s)}
    return Compiled(functions, Signature.from_json(entry["signature"]), order.key)
