"""Compiling an ONNX model's turns, checking them, and writing them into a folder."""

import logging
import math
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.outputs import write_whole
from tunecli.core.records import Candidate
from tunecli.core.results import Result
from tunecli.models.agreement import AGREEMENT, distance
from tunecli.models.cache import digest
from tunecli.models.choice import best_choice
from tunecli.models.compiler import Compiler
from tunecli.models.example import serialised
from tunecli.models.node_checks import check_nodes
from tunecli.models.onnx_model import OnnxModel
from tunecli.runtime import model_files
from tunecli.runtime.host import HostTurn, has_host
from tunecli.runtime.manifest import MODEL, Entry, add_to_manifest, files_of
from tunecli.runtime.model import Model
from tunecli.spec.importers.onnx.division import Share
from tunecli.spec.importers.onnx.protos import subgraphs

PASSED = ("ok", "built")
# In operations: below these, the host's threads, and their spinning, cost more than they save.
_WORK_FOR_THREADS, _WORK_FOR_SPINNING = 2e6, 1e9


def export_model(model: OnnxModel, compiler: Compiler, folder: Path) -> Result:
    """Its files are written elsewhere, and come into the folder once they are checked."""
    with tempfile.TemporaryDirectory(prefix="tunecli-") as draft:
        result, entry = _written(model, compiler, Path(draft))
        if entry:
            for file in files_of(entry):
                write_whole(folder / file, Path(draft, file).read_bytes(), "export")
            add_to_manifest(folder, {model.name: entry})
    return result


def _written(model: OnnxModel, compiler: Compiler, folder: Path) -> tuple[Result, Entry | None]:
    """No entry unless it passed."""
    model.warn_if_mostly_left()
    target, pieces = compiler.pool.target, model.pieces
    nodes = [node for piece in pieces for node in piece.graph.nodes]
    choices = [best_choice(compiler, piece.graph, piece.sources) for piece in pieces]
    result = Result(name=model.name, op=MODEL, status="built", key=model.key, cache="warm")
    result.flops, result.tuned = sum(node.op.flops() for node in nodes), any(choices)
    if target.runnable and (failure := check_nodes(compiler, [p.graph for p in pieces], choices)):
        result.status, result.error = failure.outcome.status, failure.outcome.error
        result.message = f"its node {failure.node!r}: {failure.outcome.message}"
        return result, None
    chosen = iter(choices)
    plan: dict[str, Any] = {
        "inputs": [asdict(port) for port in model.input_ports],
        "outputs": [asdict(port) for port in model.output_ports],
        "about": model.about(),
        "turns": [
            _native_turn(model, share, compiler, next(chosen), folder)
            if share.piece
            else _host_turn(model, share, folder)
            for share in model.division.shares
        ],
    }
    result.code = digest([turn.get("library") for turn in plan["turns"]])[:16]
    features = sorted(target.features) if isinstance(target, Cpu) else []
    entry = {"key": model.key, "machine": vars(target.machine), "features": features}
    entry = model_files.store_plan(folder, plan, entry | {"workload": {"op": MODEL}})
    if target.runnable and (has_host() or not model.division.left):
        opened = model_files.open_model(folder, model.name, entry, target.machine.threads)
        result = result.model_copy(update=_check_whole(model, opened, target.machine.threads))
    elif target.runnable:
        logging.getLogger(__name__).warning(
            "%s needs ONNX Runtime to run, so only its nodes were checked", model.path
        )
    told = {"tuned": result.tuned, "error": result.error}
    return result, entry | told if result.status in PASSED else None


def _source(model: OnnxModel, share: Share, folder: Path) -> dict[str, Any]:
    source = serialised(model.division.model_of(share))
    return {"source": model_files.store(folder, source, ".turn")}


def _host_turn(model: OnnxModel, share: Share, folder: Path) -> dict[str, Any]:
    division = model.division
    work = sum(map(division.work, share.places))
    if any(subgraphs(division.nodes[at]) for at in share.places):  # whose work is not counted
        work = math.inf
    waiting = "spin within a run" if work > _WORK_FOR_SPINNING else "sleep"
    alone = not model.pieces
    parallel = (
        alone or work > _WORK_FOR_THREADS or bool(division.varying.intersection(share.inputs))
    )
    threads = {"parallel": parallel, "waiting": "spin" if alone else waiting}
    return (
        {"inputs": share.inputs, "outputs": share.outputs} | threads | _source(model, share, folder)
    )


def _native_turn(
    model: OnnxModel,
    share: Share,
    compiler: Compiler,
    chosen: Mapping[str, Candidate],
    folder: Path,
) -> dict[str, Any]:
    piece: Any = share.piece
    built, constants = compiler.build(piece.graph, chosen), piece.graph.constants().values()
    arrays = (constant.array(piece.sources) for _, constant in constants)
    weights = model_files.weights_file((tensor for tensor, _ in constants), arrays)
    named = zip(built.entry["nodes"], piece.graph.nodes, strict=True)
    turn = {
        "inputs": share.inputs,
        "outputs": share.outputs,
        "fit": piece.fit(share.inputs),
        "library": model_files.store(folder, built.library.read_bytes(), ".so"),
        "weights": model_files.store(folder, weights, ".weights"),
        "signature": built.entry["signature"],
        "clock": built.entry.get("clock"),
        "nodes": [{"name": node.name} | part for part, node in named],
    }
    varies = model.division.varying.intersection(share.inputs)
    return turn | (_source(model, share, folder) if varies else {})


def _check_whole(model: OnnxModel, opened: Model, threads: int) -> dict[str, Any]:
    """Against ONNX Runtime. Where chance, or a choice such as a top k, makes the outputs differ,
    each turn of ours is compared instead."""
    errors = []
    for example in model.examples_to_check():
        expected, outputs = example.expected, opened.run(None, example.feeds)
        if expected is None:
            continue
        error = math.inf if example.is_random else distance(outputs, expected)
        if error > AGREEMENT and model.division.left:
            error = _worst_turn(model, opened, example.feeds, threads)
        if error > AGREEMENT:
            message = f"its outputs differ from ONNX Runtime's by {error:.1e}, on {example}"
            told = error if error < math.inf else None
            return {"status": "wrong", "message": message, "error": told}
        errors.append(error)
    return {"status": "ok", "error": max(errors, default=None)}


def _worst_turn(model: OnnxModel, opened: Model, feeds: dict[str, Any], threads: int) -> float:
    values, errors = opened.checked(feeds), [0.0]
    for share, turn in zip(model.division.shares, opened.turns, strict=True):
        given = [values[name] for name in turn.inputs]
        values |= zip(turn.outputs, results := turn.call(given), strict=True)
        if share.piece:
            source = serialised(model.division.model_of(share))
            theirs = HostTurn(source, turn.inputs, turn.outputs, threads)(given)
            errors.append(distance(results, theirs))
    return max(errors)
