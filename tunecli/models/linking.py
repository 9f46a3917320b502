"""What workers do for a model: choose each node's kernel, compile it, then link them all."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tunecli.core.machine import Cpu, Target
from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.core.tensors import Signature
from tunecli.graph.graph import Graph
from tunecli.graph.placement import Ability, Placement
from tunecli.models.cache import Cache, digest
from tunecli.ops.base import Op
from tunecli.ops.workload import Workload
from tunecli.templates import templates
from tunecli.templates.x86.driver import Callee, driver
from tunecli.tuning.plan import Plan

Entry = dict[str, Any]  # of the cache


@dataclass(frozen=True)
class Wish:
    """A workload, and the candidate that it should have if that still exists."""

    workload: Workload
    candidate: Candidate | None

    @property
    def key(self) -> str:
        return "wish_" + digest(self.workload.key, self.candidate and asdict(self.candidate))


@dataclass(frozen=True)
class Order:
    """One kernel to compile. `pitches` are as `Template.build_pitched` takes them."""

    op: Op
    candidate: Candidate
    pitches: dict[str, int]

    @property
    def key(self) -> str:
        return "node_" + digest(self.op.key, asdict(self.candidate), self.pitches)


def choose(cache: Cache, target: Target, settings: Settings, wish: Wish) -> Entry:
    """The `candidate`, and its kernel's `ability`."""
    plan, wanted = Plan(wish.workload, target, settings), wish.candidate
    if wanted and wanted.template in plan.templates:
        candidate = replace(wanted, config=plan.spaces[wanted.template].nearest(wanted.config))
    else:
        candidate = plan.defaults[0]
    template = plan.templates[candidate.template]
    ability = Ability(template.in_place, template.pitched(wish.workload.op))
    return cache.write(wish.key, {"candidate": asdict(candidate), "ability": asdict(ability)})


def compile_node(cache: Cache, cpu: Cpu, order: Order) -> Entry:
    import tvm

    from tunecli.targets.x86 import lower

    template, config = templates(cpu.kind)[order.candidate.template], order.candidate.config
    program = template.build_pitched(order.op, cpu, config, order.pitches)
    functions = {}
    for variable, function in program.module.functions.items():
        symbol = f"{order.key}_{variable.name_hint}"
        functions[symbol] = function.with_attr("global_symbol", symbol)
    module = lower(replace(program, module=tvm.IRModule(functions)), cpu)
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name)
        return cache.write(order.key, {"signature": program.signature.to_json()}, Path(file.name))


def link_model(
    cache: Cache,
    key: str,
    cpu: Cpu,
    graph: Graph,
    abilities: Sequence[Ability],
    kernels: Sequence[tuple[Order, Entry] | None],
) -> Entry:
    """A node that is only a view has no kernel. The result is like an entry of a manifest."""
    from tunecli.targets.x86 import link_with_pool, lower

    callees = [
        k and Callee(k[0].key, Signature.from_json(k[1]["signature"]).at(node.sizes))
        for node, k in zip(graph.nodes, kernels, strict=True)
    ]
    program, clock = driver(cpu, graph, Placement(graph, abilities), callees)
    objects = dict.fromkeys(str(cache.folder / k[1]["file"]) for k in kernels if k)
    parts = [
        {"op": node.op.op} | asdict(k[0].candidate if k else Candidate("view", {}))
        for node, k in zip(graph.nodes, kernels, strict=True)
    ]
    needs = {"features": sorted(cpu.features), "machine": vars(cpu.machine)}
    entry = needs | {"signature": program.signature.to_json(), "clock": clock, "nodes": parts}
    with tempfile.TemporaryDirectory() as folder:
        link_with_pool(lower(program, cpu), Path(folder, "model.so"), *objects)
        return cache.write(key, entry, Path(folder, "model.so"))
