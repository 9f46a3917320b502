"""Writing the best kernels as a folder that `tunecli.load` opens."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunecli.core.errors import InputError
from tunecli.core.outputs import MANIFEST
from tunecli.core.records import Candidate, Outcome
from tunecli.core.results import Result, Results
from tunecli.core.settings import Settings
from tunecli.measure import trial
from tunecli.measure.local import open_pool
from tunecli.measure.pool import LocalPool
from tunecli.models.compiler import Compiler
from tunecli.ops.workload import Workload
from tunecli.runtime.manifest import add_to_manifest, store_library, unchecked_entries
from tunecli.tuning.plan import Plan, make_plans, new_results

if TYPE_CHECKING:
    from tunecli.models.onnx_model import OnnxModel

_PASSED = ("ok", "built")
_TOLD = {"template", "config", "source", "tuned", "error"}  # of a result, in the manifest


def export(
    workloads: Sequence[Workload],
    settings: Settings,
    folder: Path,
    models: Sequence["OnnxModel"] = (),
) -> Results:
    """Each kernel is checked once more first. Others that the folder holds stay."""
    if (folder / MANIFEST).exists():
        unchecked_entries(folder)  # one that is not ours is refused before any work
    whole = export_models(models, settings, folder) if models else None
    if whole and not workloads:
        return whole
    results: list[Result] = []
    entries: dict[str, dict[str, Any]] = {}
    with open_pool(settings, workers=1) as pool:
        for plan in make_plans(workloads, pool.target, settings, pool.call):
            candidate, outcome = _first_that_works(pool, plan)
            results.append(result := plan.result(candidate, outcome))
            if outcome.status in _PASSED:
                entry = pool.call(write_library, plan.job, candidate, folder)
                told = result.model_dump(include=_TOLD)
                entries[result.name] = entry | told | {"workload": plan.workload.to_json()}
    if entries:
        add_to_manifest(folder, entries)
    return new_results(pool.target, settings, results + (whole.results if whole else []))


def export_models(models: Sequence["OnnxModel"], settings: Settings, folder: Path) -> Results:
    """Each is checked first. Of one that fails, nothing stays in the folder."""
    from tunecli.models.exporting import export_model

    with Compiler(settings) as compiler:
        results = [export_model(model, compiler, folder) for model in models]
        return new_results(compiler.pool.target, settings, results)


def _first_that_works(pool: LocalPool, plan: Plan) -> tuple[Candidate, Outcome]:
    for candidate in plan.choices():
        ((_, outcome),) = pool.measure(plan.job, [candidate], timed=False)
        if outcome.status in _PASSED:
            break
        if plan.best and candidate == plan.best.candidate:
            logging.getLogger(__name__).warning(
                "%r: its best logged config failed (%s: %s), so the defaults are tried instead",
                *(plan.workload.name, outcome.status, outcome.message),
            )
    return candidate, outcome


def write_library(job: trial.Job, candidate: Candidate, folder: Path) -> dict[str, Any]:
    """In a worker. Gives what the manifest must say for the kernel to be loaded."""
    compiled = trial.compiled(job, candidate)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernel.so")
        try:
            needs = job.backend.save(compiled, job.target, path)
        except RuntimeError as error:
            raise InputError(f"the C compiler could not link the kernel: {error}") from error
        library = path.read_bytes()
    entry = needs | {
        "key": job.key,
        "signature": compiled.signature.to_json(),
        "machine": vars(job.target.machine),
        "workload": {"op": job.op.op},
    }
    return store_library(folder, library, entry)
