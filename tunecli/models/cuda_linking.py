"""As `linking.py`, for a GPU: each node is a cubin, and one host function starts them all."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tunecli.core.errors import InputError
from tunecli.core.machine import Gpu
from tunecli.core.tensors import Signature
from tunecli.graph.graph import Graph
from tunecli.graph.placement import Ability, Placement
from tunecli.models.cache import Cache
from tunecli.models.linking import Entry, Order
from tunecli.templates import templates
from tunecli.templates.cuda.driver import Callee, driver
from tunecli.templates.cuda.emit.frame import EmittedProgram
from tunecli.templates.cuda.emit.host import Start


def compile_node(cache: Cache, gpu: Gpu, order: Order) -> Entry:
    from tunecli.targets.cuda.image import DeviceImage

    name = order.candidate.template
    program = templates(gpu.kind)[name].build(order.op, gpu, order.candidate.config)
    if not isinstance(program, EmittedProgram):
        raise InputError(f"a model cannot use the scheduled template {name}: leave it out")
    program = program.renamed(f"{order.key}_")
    starts = {function: list(map(asdict, own)) for function, own in program.starts.items()}
    with tempfile.NamedTemporaryFile(suffix=".module") as file:
        (path := Path(file.name)).write_bytes(DeviceImage.build(program, gpu)[0].device)
        return cache.write(
            order.key, {"signature": program.signature.to_json(), "starts": starts}, path
        )


def _callee(entry: Entry) -> Callee:
    starts = {name: [Start(**keys) for keys in own] for name, own in entry["starts"].items()}
    return Callee(Signature.from_json(entry["signature"]), starts)


def link_model(
    cache: Cache,
    key: str,
    gpu: Gpu,
    graph: Graph,
    abilities: Sequence[Ability],
    kernels: Sequence[tuple[Order, Entry]],
) -> Entry:
    from tunecli.targets.cuda.image import save_with_modules

    program = driver(gpu, graph, Placement(graph, abilities), [_callee(e) for _, e in kernels])
    files = dict.fromkeys(cache.folder / entry["file"] for _, entry in kernels)
    parts = [{"op": order.op.op} | asdict(order.candidate) for order, _ in kernels]
    entry = {"machine": vars(gpu.machine), "signature": program.signature.to_json(), "nodes": parts}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        save_with_modules(program, gpu, [file.read_bytes() for file in files], path)
        return cache.write(key, entry, path)
