"""A tuning run: a tuner for each workload, and the time shared among them."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from tunecli.core import log
from tunecli.core.errors import InputError
from tunecli.core.records import LOG_VERSION, Record
from tunecli.core.results import Results
from tunecli.core.settings import Settings
from tunecli.measure.local import open_pool
from tunecli.measure.pool import Measurer
from tunecli.ops.workload import Workload
from tunecli.tuning.experience import Experience
from tunecli.tuning.plan import make_plans, new_results
from tunecli.tuning.search.budget import next_workload
from tunecli.tuning.search.model import CostModel
from tunecli.tuning.tuner import Tuner

_EXIT_S = 0.4  # for Python to start, and to exit
_WITNESSES = 3  # templates whose leaders are built again, before a search goes on from old times

Observer = Callable[[Sequence[Tuner], Tuner, Record], None]


def tune(
    workloads: Sequence[Workload], settings: Settings, observer: Observer, started: float
) -> Results:
    """`started` is when the run began, on the monotonic clock: `--time` counts from there."""
    with _open_measurer(settings) as measurer:
        target = measurer.target
        if not target.runnable:
            lacking = "such a GPU" if target.kind == "cuda" else "its instructions"
            raise InputError(
                f"--target {settings.target} cannot be timed here, as this machine lacks "
                f"{lacking}; `tunecli check` can still compile for it"
            )
        experience = Experience(target, settings)
        model = CostModel(prior=lambda: experience.model)
        tuners: dict[tuple[Any, ...], Tuner] = {}  # two names for one computation are tuned once
        by_workload = []
        end = started + (settings.time or math.inf) - _EXIT_S

        def call(*call: Any) -> Any:
            return measurer.call(*call) if time.monotonic() < end else None

        for plan in make_plans(workloads, target, settings, call, _WITNESSES):
            same = plan.job, tuple(plan.templates)
            if same in tuners:
                tuners[same].aliases.append(plan.workload)
            else:
                tuners[same] = Tuner(plan, settings, model)
            by_workload.append(tuners[same])
        log.append(settings.log)
        everyone = list(tuners.values())

        def tell(tuner: Tuner, record: Record) -> None:
            observer(everyone, tuner, record)

        if any(tuner.remaining for tuner in everyone) and (roofline := measurer.roofline()):
            head = {"version": LOG_VERSION, "kind": "roofline", "machine": vars(target.machine)}
            log.append(settings.log, head | roofline)
        if settings.time:
            _tune_until(everyone, measurer, end, tell)
        else:
            for tuner in everyone:
                while tuner.remaining:
                    tuner.step(measurer, _batch_size(measurer), None, tell)
                tuner.close(measurer, tell)
    named = [
        tuner.result().model_copy(update={"name": w.name, "op": w.spelling, "count": w.count})
        for w, tuner in zip(workloads, by_workload, strict=True)
    ]
    return new_results(target, settings, named)


def _batch_size(measurer: Measurer) -> int:
    return max(6, 2 * measurer.width)


def _tune_until(tuners: list[Tuner], measurer: Measurer, end: float, tell: Callable) -> None:
    """Every workload's default first, then batches where they promise most, then closing rounds."""
    for tuner in tuners:
        if not tuner.trials and tuner.remaining and time.monotonic() < end:
            tuner.step(measurer, measurer.width, end, tell)
    current, closing_s = None, {tuner: tuner.closing_s for tuner in tuners}
    while open_ones := [tuner for tuner in tuners if tuner.remaining]:
        deadline = end - sum(closing_s.values())
        if time.monotonic() > deadline - 0.2:
            break
        unsolved = [tuner for tuner in open_ones if math.isinf(tuner.best_ms)]
        current = unsolved[0] if unsolved else next_workload(open_ones, current)
        # A batch is built before any of it is timed, so one that the deadline cuts is all lost.
        affordable = (deadline - time.monotonic()) / max(current.trial_s, 0.01)
        size = min(_batch_size(measurer), max(1, int(affordable)))
        current.step(measurer, size, deadline, tell)
        closing_s[current] = current.closing_s
    for tuner in sorted(tuners, key=lambda tuner: -tuner.weighted_ms):
        if time.monotonic() + closing_s[tuner] / 2 < end:  # or else the best trial stands
            tuner.close(measurer, tell)


def _open_measurer(settings: Settings) -> Measurer:
    if not settings.cluster:
        with ThreadPoolExecutor(1) as meanwhile:  # it takes as long as the workers take to start
            if settings.search == "xgb":
                meanwhile.submit(import_module, "xgboost")
            return open_pool(settings)
    from tunecli.measure.cluster.pool import open_cluster

    return open_cluster(settings)
