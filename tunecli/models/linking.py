"""What workers do for a model: compile each node to an object file, then link them all."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.core.tensors import Signature
from tunecli.graph.graph import Graph
from tunecli.models.cache import Cache, digest
from tunecli.ops.workload import Workload
from tunecli.templates.x86.driver import Callee, driver
from tunecli.tuning.plan import Plan


@dataclass(frozen=True)
class Order:
    """One kernel to compile. Without a candidate, it is the workload's default."""

    workload: Workload
    candidate: Candidate | None

    @property
    def key(self) -> str:
        return "node_" + digest(self.workload.key, self.candidate and asdict(self.candidate))


def compile_node(cache: Cache, cpu: Cpu, settings: Settings, order: Order) -> dict[str, Any]:
    import tvm

    from tunecli.targets.x86 import lower

    plan, wanted = Plan(order.workload, cpu, settings), order.candidate
    if wanted and wanted.template in plan.templates:
        candidate = replace(wanted, config=plan.spaces[wanted.template].nearest(wanted.config))
    else:
        candidate = plan.defaults[0]
    template = plan.templates[candidate.template]
    program = template.build(order.workload.op, cpu, candidate.config)
    functions = {}
    for variable, function in program.module.functions.items():
        symbol = f"{order.key}_{variable.name_hint}"
        functions[symbol] = function.with_attr("global_symbol", symbol)
    module = lower(replace(program, module=tvm.IRModule(functions)), cpu)
    entry = asdict(candidate) | {"signature": asdict(program.signature)}
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name)
        return cache.write(order.key, entry | {"in_place": template.in_place}, Path(file.name))


def link_model(
    cache: Cache, key: str, cpu: Cpu, graph: Graph, nodes: Sequence[tuple[str, dict[str, Any]]]
) -> dict[str, Any]:
    """`nodes` has each node's key and entry. The result is an entry of an export's manifest."""
    from tunecli.targets.x86 import link_with_pool, lower

    callees = [
        Callee(symbol, Signature.from_json(entry["signature"]), entry["in_place"])
        for symbol, entry in nodes
    ]
    program, clock = driver(cpu, graph, callees)
    objects = dict.fromkeys(str(cache.folder / entry["file"]) for _, entry in nodes)
    parts = [
        {"op": node.op.op, "template": entry["template"], "config": entry["config"]}
        for node, (_, entry) in zip(graph.nodes, nodes, strict=True)
    ]
    needs = {"features": sorted(cpu.features), "machine": vars(cpu.machine)}
    entry = needs | {"signature": asdict(program.signature), "clock": clock, "nodes": parts}
    with tempfile.TemporaryDirectory() as folder:
        link_with_pool(lower(program, cpu), Path(folder, "model.so"), *objects)
        return cache.write(key, entry, Path(folder, "model.so"))
