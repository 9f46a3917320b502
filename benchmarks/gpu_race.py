"""The fastest of each workload's first trials on a GPU, which are its templates' defaults.

`tune` begins with them too, but a workload at a time. Here all are compiled at once, so that a
hundred workloads take minutes.
"""

import sys
from collections.abc import Sequence
from functools import partial

from tunecli.core.machine import Target
from tunecli.core.records import Candidate, Outcome
from tunecli.core.settings import Settings
from tunecli.core.space import Config, Space
from tunecli.measure.cuda_pool import CudaPool
from tunecli.measure.trial import Job
from tunecli.ops.workload import Workload
from tunecli.tuning.plan import make_plans

HOPELESS = 3.0  # times the least estimate


def relayed(space: Space) -> list[Config]:
    """Of a product in float16: the best config with a relay, which is no default until timed."""
    if True not in space.knobs.get("relay", ()) or "group_rows" not in space.knobs:
        return []
    start = space.default | {"relay": True, "group_rows": 64, "groups": 2, "stages": 3}
    space.knob("relay", [True])
    space.knob("group_rows", [64])  # with more, some spill
    return [space.descend(start)] if space.holds(start) else []


def entrants(target: Target, settings: Settings, workload: Workload) -> tuple[Job, list[Candidate]]:
    """The log's best config if there is one, and the defaults that stand a chance."""
    (plan,) = make_plans([workload], target, settings)
    first, *others = plan.choices()
    others += [Candidate(name, c) for name, space in plan.spaces.items() for c in relayed(space)]
    limit_ms = HOPELESS * min(map(plan.estimate_ms, plan.defaults))
    return plan.job, [first, *(c for c in others if plan.estimate_ms(c) < limit_ms)]


class Race:
    """Compiles the entrants, which needs no GPU."""

    def __init__(self, pool: CudaPool, workloads: Sequence[Workload]) -> None:
        self.pool, self.workloads = pool, list({w.key: w for w in workloads}.values())
        found = pool.map(partial(entrants, pool.target, pool.settings), self.workloads)
        self.entrants = {w.key: own for w, own in zip(self.workloads, found, strict=True)}
        kernels = [(job, c) for job, candidates in self.entrants.values() for c in candidates]
        self.built = pool.build_ahead(kernels)

    def winner(self, workload: Workload) -> tuple[Candidate, Outcome]:
        """Each entrant is checked against the reference, and timed. Those that fail are named."""
        outcomes = dict(self.pool.measure(*self.entrants[workload.key]))
        for candidate, outcome in outcomes.items():
            if outcome.status not in ("ok", "duplicate"):
                text = f"{workload.name}: {candidate.template} is {outcome.status}"
                print(f"{text}: {outcome.message}", file=sys.stderr)
        timed = [pair for pair in outcomes.items() if pair[1].median_ms]
        if not timed:
            raise RuntimeError(f"{workload.name}: no kernel works")
        return min(timed, key=lambda pair: pair[1].median_ms)
