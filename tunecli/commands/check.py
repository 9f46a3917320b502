"""Building and checking candidates of every template, without timing them."""

import random
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tunecli.commands.export import export_models
from tunecli.core.records import Candidate, Outcome
from tunecli.core.results import Result, Results
from tunecli.core.settings import Settings
from tunecli.measure.local import open_pool
from tunecli.measure.pool import Measurer
from tunecli.ops.workload import Workload
from tunecli.tuning.plan import Plan, new_results

if TYPE_CHECKING:
    from tunecli.models.onnx_model import OnnxModel

_PASSED = ("ok", "built")
_REJECTED = ("rejected", "inaccurate")  # sound code that this hardware or tolerance rules out


def check(
    workloads: Sequence[Workload],
    settings: Settings,
    trials: int,
    tell: Callable[[Result], None],
    models: Sequence["OnnxModel"] = (),
) -> Results:
    """The default and `trials` random candidates of each template that applies.

    Then each model as `export` would write it.
    """
    with open_pool(settings) as pool:
        plans = [Plan(workload, pool.target, settings) for workload in workloads]
        results = []
        for plan in plans:
            results.append(_check_one(plan, pool, trials, settings.seed))
            tell(results[-1])
    if models:
        with tempfile.TemporaryDirectory(prefix="tunecli-") as folder:
            for result in export_models(models, settings, Path(folder)).results:
                results.append(result)
                tell(result)
    return new_results(pool.target, settings, results)


def _check_one(plan: Plan, measurer: Measurer, trials: int, seed: int) -> Result:
    rng = random.Random(seed)
    drawn = [
        Candidate(n, space.sample(rng)) for n, space in plan.spaces.items() for _ in range(trials)
    ]
    candidates = list(dict.fromkeys(plan.defaults + drawn))
    measured = dict(measurer.measure(plan.job, candidates, timed=False))
    outcomes = {c: measured[c] for c in candidates if measured[c].status != "duplicate"}

    def severity(candidate: Candidate) -> int:
        status = outcomes[candidate].status
        return 0 if status in _REJECTED else 1 if status in _PASSED else 2 + (status == "wrong")

    def entry(candidate: Candidate, outcome: Outcome) -> dict[str, object]:
        told = {k: v for k in ("error", "message") if (v := getattr(outcome, k)) is not None}
        return {**vars(outcome)["resources"], **told, "status": outcome.status} | {
            "template": candidate.template,
            "config": candidate.config,
        }

    decisive = max(outcomes, key=severity)
    counts = Counter("rejected" if o.status in _REJECTED else o.status for o in outcomes.values())
    extra = {
        "counts": dict(counts),
        "resources": outcomes[decisive].resources or None,
        "candidates": [entry(*pair) for pair in outcomes.items()],
        "tuned": None,
    }
    return plan.result(decisive, outcomes[decisive]).model_copy(update=extra)
