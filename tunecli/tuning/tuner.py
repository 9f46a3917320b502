"""The search for one workload: propose, measure, log, observe; then the closing round."""

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from tunecli.core import log
from tunecli.core.records import GAIN, Candidate, Outcome, Record, Standing
from tunecli.core.results import Result
from tunecli.core.settings import Settings
from tunecli.measure.pool import Measurer
from tunecli.ops.workload import Workload
from tunecli.tuning.plan import Plan
from tunecli.tuning.search.guided import GuidedSearch
from tunecli.tuning.search.model import CostModel, workload_features
from tunecli.tuning.search.strategies import GridSearch, RandomSearch, Strategy

_FINALISTS = 5
_FINALIST_BYTES = 400 << 20  # of packed weights, all of which a closing round holds at once
_HOPELESS = 3.0  # times the best estimate, beyond which a template's default is not tried first
_TRAP, _LEAST_TRAP_MS = 1.2, 0.03  # a winner that is so far behind with cold caches is told of
_MOST_FAILURES = 16  # in a row from the start, before a workload is given up


class Tuner:
    """Over this run and those that the log holds."""

    def __init__(self, plan: Plan, settings: Settings, model: CostModel) -> None:
        self.plan, self.settings, self._model = plan, settings, model
        self._job = replace(plan.job, searching=True)
        self.aliases: list[Workload] = []  # other names for the same computation
        self.records = plan.history.records
        self.trials: dict[Candidate, Record] = {}
        self.elapsed_s = max((record.elapsed_s for record in self.records), default=0.0)
        self.best_ms, self.trials_since_gain = math.inf, 0
        self.failures: Counter[str] = Counter()
        self.new_trials, self.exhausted = 0, False
        self._standing = Standing()
        self._by_code: dict[str, Outcome] = {}
        self._clock = 0.0
        self.trial_s = 0.0  # what a trial of the last batch took
        for record in self.records:
            self._note(record)

    @property
    def weighted_ms(self) -> float:
        count = sum(workload.count for workload in (self.plan.workload, *self.aliases))
        return count * self.best_ms if math.isfinite(self.best_ms) else 0.0

    @cached_property
    def _strategy(self) -> Strategy:
        op, spaces, seed = self.plan.workload.op, self.plan.spaces, self.settings.seed
        if self.settings.search != "xgb":
            # These pick blindly, so a far slower fallback would only use up their time.
            fast = {n: s for n, s in spaces.items() if not self.plan.templates[n].fallback}
            blind = GridSearch if self.settings.search == "grid" else RandomSearch
            strategy: Strategy = blind(fast or spaces, seed)
        else:
            context = workload_features(op, self.plan.job.cache == "cold")
            strategy = GuidedSearch(self.plan.learned_spaces, seed, self._model, context)
        strategy.recall({c: self._time_of(record.outcome) for c, record in self.trials.items()})
        return strategy

    def _time_of(self, outcome: Outcome) -> float | None:
        if outcome.status == "duplicate":
            outcome = self._by_code.get(outcome.code or "", outcome)
        return outcome.median_ms

    def _note(self, record: Record) -> None:
        self._standing.add(record)
        if record.kind != "trial":
            return
        self.trials[record.candidate], outcome = record, record.outcome
        time_ms = outcome.median_ms or math.inf
        self.trials_since_gain = 0 if time_ms < self.best_ms * GAIN else self.trials_since_gain + 1
        self.best_ms = min(self.best_ms, time_ms)
        if outcome.code and outcome.status != "duplicate":
            self._by_code[outcome.code] = outcome
        if outcome.status not in ("ok", "duplicate"):
            self.failures[outcome.status] += 1

    @property
    def remaining(self) -> float:
        """How many more trials the settings allow. An outdated leader always gets its one."""
        awaited = self.plan.history.awaited
        return max(self._allowed, bool(awaited and awaited.candidate not in self.trials))

    @property
    def _allowed(self) -> float:
        if self.exhausted or (math.isinf(self.best_ms) and self.new_trials >= _MOST_FAILURES):
            return 0
        if self.settings.trials is not None:
            return max(0, self.settings.trials - len(self.trials))
        if self.settings.time or math.isinf(self.best_ms):
            return math.inf
        return max(0, self.settings.patience - self.trials_since_gain)

    @cached_property
    def _for_networks(self) -> list[Candidate]:
        """The default for cold caches, so that a warm winner is compared with it."""
        plan = self.plan
        return plan.cold.defaults[:1] if plan.target.kind == "x86" else []

    def _first_choices(self) -> list[Candidate]:
        """The defaults that stand a chance, and the leaders of an outdated log."""
        plan = self.plan
        limit_ms = _HOPELESS * (plan.estimate_ms(plan.defaults[0]) or math.inf)
        rescue = bool(self.trials) and math.isinf(self.best_ms)
        defaults = [c for c in plan.defaults[1:] if rescue or (plan.estimate_ms(c) or 0) < limit_ms]
        awaited = plan.history.awaited
        leader = [awaited.candidate] if awaited else []
        former = [record.candidate for record in plan.history.former_leaders]
        choices = dict.fromkeys(
            [*leader, plan.defaults[0], *former, *defaults, *self._for_networks]
        )
        return [candidate for candidate in choices if candidate not in self.trials]

    def step(self, measurer: Measurer, size: int, deadline: float | None, tell: Callable) -> None:
        """Measure one batch."""
        self._clock = time.monotonic()
        size = int(min(size, self.remaining))
        batch = self._first_choices()[:size]
        if not batch or len(batch) < min(size, measurer.width):  # no builder is left idle
            more = self._strategy.propose(min(size, measurer.width) if batch else size)
            batch = list(dict.fromkeys(batch + more))[:size]
        self.exhausted, built_from = not batch, time.monotonic()
        leader_ms = self.best_ms if math.isfinite(self.best_ms) else None
        for candidate, outcome in measurer.measure(
            self._job,
            batch,
            leader_ms=leader_ms,
            known_code=set(self._by_code),
            deadline=deadline,
        ):
            record = self._log("trial", candidate, outcome)
            self._strategy.observe(candidate, self._time_of(outcome))
            self.new_trials += 1
            tell(self, record)
        self.trial_s = (time.monotonic() - built_from) / max(1, len(batch))

    @property
    def finalists(self) -> list[Candidate]:
        """Those for a closing round: none if the log already ends with one."""
        standing = self._standing.fastest()
        if not standing or (len(standing) == 1 and standing[0].kind == "best"):
            return []
        close_ms = 1.15 * (standing[0].outcome.median_ms or 0)
        close = [r for r in standing[:_FINALISTS] if (r.outcome.median_ms or 0) <= close_ms]
        held = itertools.accumulate(record.outcome.packed_bytes for record in close)
        chosen = [r.candidate for r in close[: max(2, sum(n <= _FINALIST_BYTES for n in held))]]
        chosen += [r.candidate for r in standing if r.kind == "best"]
        defaults = map(self.trials.get, [self.plan.defaults[0], *self._for_networks])
        chosen += [r.candidate for r in defaults if r and r.outcome.status == "ok"]
        return list(dict.fromkeys(chosen))

    @property
    def closing_s(self) -> float:
        """About how long the closing round will take."""
        if not (finalists := self.finalists):
            return 0.0
        seconds = [self.trials[c].outcome.seconds for c in finalists if c in self.trials]
        # CUDA's pool keeps its kernels, but each turn waits behind a held stream.
        rebuilt, turns_s = (0.0, 0.22) if self.plan.target.kind == "cuda" else (0.5, 0.1)
        each = [
            s.get("check", 0) + s.get("build", 0) * rebuilt + turns_s + self.best_ms / 40
            for s in seconds
        ]
        return 0.2 + 1.2 * sum(each) * (len(each) > 1)

    def close(self, measurer: Measurer, tell: Callable) -> None:
        """Race the finalists."""
        if not (finalists := self.finalists):
            return
        self._clock = time.monotonic()
        outcomes, winner = measurer.race(self._job, finalists)
        for candidate, outcome in outcomes.items():
            self._log("retime", candidate, outcome)
        if winner:
            record = self._log("best", *winner)
            for alias in self.aliases:  # reports weigh each name by its own count
                log.append(self.settings.log, replace(record, workload=alias.to_json()).to_json())
            tell(self, record)
            self._warn_of_a_trap(record.outcome, outcomes.values())

    def _warn_of_a_trap(self, winner: Outcome, finalists: Iterable[Outcome]) -> None:
        best_ms = min((outcome.cold_ms for outcome in finalists if outcome.cold_ms), default=0.0)
        if winner.cold_ms and winner.cold_ms > _TRAP * best_ms + _LEAST_TRAP_MS:
            logging.getLogger(__name__).warning(
                "%r: the winner takes %.3g ms with cold caches, where another config takes %.3g. "
                "If this layer runs among others, tune it with --cache cold",
                *(self.plan.workload.name, winner.cold_ms, best_ms),
            )

    def _log(self, kind: Any, candidate: Candidate, outcome: Outcome) -> Record:
        plan, op = self.plan, self.plan.workload.op
        self.elapsed_s -= self._clock - (now := time.monotonic())
        self._clock = now
        record = Record(
            kind,
            plan.workload.key,
            plan.workload.to_json(),
            op.flops(),
            op.moved_bytes(),
            plan.target.machine,
            plan.job.cache,
            candidate,
            plan.history.sources[candidate.template],
            outcome,
            round(time.time(), 3),
            round(self.elapsed_s, 3),
            default=candidate == plan.defaults[0],
            estimate_ms=plan.estimate_ms(candidate),
            predicted_ms=self._strategy.predict_ms(candidate) if kind == "trial" else None,
            effective=plan.templates[candidate.template].effective,
            rivals=tuple(plan.templates) if kind == "best" else (),
            exhausted=self.exhausted,
            origin=plan.workload.origin if kind == "best" else None,
            generator=plan.history.generators[candidate.template],
        )
        log.append(self.settings.log, record.to_json())
        self.records.append(record)
        self._note(record)
        return record

    def _timings(self) -> Iterator[Record]:
        """The latest first, without the winners' fresh ones."""
        return (record for record in reversed(self.records) if record.kind != "best")

    def result(self) -> Result:
        if not (standing := self._standing.fastest()):
            failed = [
                r.outcome for r in self.records if r.outcome.status not in ("ok", "duplicate")
            ]
            if not failed:
                return self.plan.result(None, Outcome("untuned", message="no trial was run"))
            commonest = Counter(outcome.status for outcome in failed).most_common(1)[0][0]
            return self.plan.result(None, next(o for o in failed if o.status == commonest))
        best = standing[0]
        result = self.plan.result(best.candidate, best.outcome, won=True)
        # The gain is from one round, where both met the same machine.
        default = next((r for r in self._timings() if r.default), None)
        own = next((r for r in self._timings() if r.candidate == best.candidate), best)
        if default and default.outcome.median_ms and (own_ms := own.outcome.median_ms):
            result.default_ms = default.outcome.median_ms / own_ms * (result.median_ms or own_ms)
        return result.model_copy(
            update={"trials": len(self.trials), "failures": dict(self.failures)}
        )
