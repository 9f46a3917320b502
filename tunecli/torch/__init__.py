"""PyTorch. `torch.compile(model, backend="tunecli")` needs none of these functions.

They are for seeing what runs where, and for tuning a model's convolutions on the command line:

    tunecli.torch.workloads(model, example, "model.yaml")
    # tunecli tune model.yaml --time 3m && tunecli export model.yaml --out kernels
    fast = tunecli.torch.accelerate(model, example, "kernels")
"""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

if not importlib.util.find_spec("torch"):
    raise ImportError("tunecli.torch needs PyTorch: pip install torch")

from tunecli.core.errors import InputError
from tunecli.core.outputs import write_whole
from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.graph.graph import Graph
from tunecli.models.compiler import Compiler
from tunecli.ops.workload import Workload
from tunecli.runtime.manifest import read_manifest
from tunecli.spec.workloads import MAX_NAME
from tunecli.spec.writing import merged, one_line, workloads_yaml
from tunecli.torch.accelerated import Accelerated
from tunecli.torch.aten import name_of
from tunecli.torch.leftovers import explanation
from tunecli.torch.survey import survey
from tunecli.torch.translation import Translation, label

__all__ = ["Accelerated", "accelerate", "explain", "workloads"]


def explain(module: Any, example: Any) -> str:
    """What tunecli would run of the module, what it would leave to PyTorch, and why."""
    return "\n".join(map(explanation, survey(module, example)))


def workloads(
    module: Any, example: Any, out: str | os.PathLike[str] | None = None
) -> list[Workload]:
    """The module's convolutions, each with what folds into it; equal ones are one, with a count.

    `example` is an input, or a tuple of arguments. `out` names a workload file to write.
    """
    translations = survey(module, example)
    left_out = [f"Left out: {name}: {why}" for name, why in _left_out(translations).items()]
    if not (found := merged(_convolutions(translations))):
        raise InputError("\n".join(["the module has no convolution to tune", *left_out]))
    if out is not None:
        header = [f"The convolutions of a {type(module).__name__}.", *left_out]
        write_whole(Path(out), workloads_yaml((w.to_json() for w in found), header), "workloads")
    return found


def accelerate(module: Any, example: Any, kernels: str | os.PathLike[str]) -> Accelerated:
    """A module that shares this one's weights, and runs the kernels exported to that folder."""
    translations = survey(module, example)
    entries = read_manifest(Path(kernels)).values()
    chosen = {
        entry["key"]: Candidate(entry["template"], entry["config"])
        for entry in entries
        if entry["machine"]["target"] == "x86" and "config" in entry
    }
    layers = _convolutions(translations)
    tuned = list(dict.fromkeys(layer.name for layer in layers if layer.key in chosen))
    if not tuned:
        raise InputError(
            f"{kernels} has no x86 kernel for this module and input: tune and export the file "
            "that tunecli.torch.workloads writes for them"
        )
    with Compiler(Settings()) as compiler:
        for graph in _graphs(translations):
            compiler.build(graph, chosen)
    missing = (layer.name for layer in layers if layer.key not in chosen)
    untuned = dict.fromkeys(missing, "the folder has no kernel for it") | _left_out(translations)
    return Accelerated(module, chosen, tuned, untuned)


def _graphs(translations: Sequence[Translation]) -> list[Graph]:
    return [piece.graph for each in translations for piece in each.pieces]


def _convolutions(translations: Sequence[Translation]) -> list[Workload]:
    return [
        replace(workload, name=one_line(workload.name)[-MAX_NAME:])
        for graph in _graphs(translations)
        for workload in graph.workloads()
        if workload.op.op.startswith("conv")
    ]


def _left_out(translations: Sequence[Translation]) -> dict[str, str]:
    left = (pair for translation in translations for pair in translation.left.items())
    return {label(node): why for node, why in left if name_of(node.target) == "convolution"}
