"""One workload on one target: which templates compete, and what the log knows of them."""

import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

from tunecli.core.errors import InputError, suggest
from tunecli.core.log import read_records
from tunecli.core.machine import Target
from tunecli.core.records import HEADROOM, Candidate, Outcome, Record, Standing
from tunecli.core.results import Result, Results
from tunecli.core.settings import Settings
from tunecli.core.space import Space
from tunecli.measure.trial import Job
from tunecli.ops.workload import Workload
from tunecli.targets.backend import KINDS
from tunecli.templates import matches, templates
from tunecli.templates.base import source_hash

_FORMER_LEADERS = 3


@dataclass(frozen=True)
class History:
    """A workload's records, sorted by whether they hold for this run."""

    records: list[Record]  # those that do
    outdated: list[Record]  # from this machine, but of another template source or TVM
    foreign: Counter[str]  # the rest, counted by the reason


class Plan:
    def __init__(
        self, workload: Workload, target: Target, settings: Settings, records: Sequence[Record] = ()
    ) -> None:
        self.workload, self.target = workload, target
        asked = "cache" in settings.model_fields_set
        cache = workload.cache if workload.cache and not asked else settings.cache
        self.job = Job(workload.op, workload.key, workload.tolerance, target, cache)
        self._records, self._timeout_s = records, self.job.timeout_s(settings)
        self.templates, self.declined = {}, {}
        available = templates(target.kind)
        for glob in (*settings.templates, *workload.templates):
            # A workload file may name the templates of both targets.
            kinds = KINDS if glob in workload.templates else [target.kind]
            if not any(matches(name, [glob]) for kind in kinds for name in templates(kind)):
                raise InputError(f"no template matches {glob!r}: {suggest(glob, available)}")
        for name, template in available.items():
            if not matches(name, workload.templates) or not matches(name, settings.templates):
                self.declined[name] = "not among the templates asked for"
            elif reason := template.declines(workload.op, target):
                self.declined[name] = reason
            else:
                self.templates[name] = template
        if not self.templates:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.declined.items())
            raise InputError(f"{workload.name}: no template applies{reasons}")

    @cached_property
    def spaces(self) -> dict[str, Space]:
        op, allowed = self.workload.op, HEADROOM * self.workload.tolerance
        target = replace(self.target, cold=self.job.cache == "cold")
        return {name: t.space(op, target, allowed) for name, t in self.templates.items()}

    @cached_property
    def sources(self) -> dict[str, str]:
        """Built-in rivals share one, so that a change to any starts their contest afresh."""
        op, every = self.workload.op, templates(self.target.kind).values()
        shared = source_hash(
            op, *(t for t in every if t.built_in and not t.declines(op, self.target))
        )
        return {n: shared if t.built_in else source_hash(op, t) for n, t in self.templates.items()}

    def estimate_ms(self, candidate: Candidate) -> float | None:
        return self.spaces[candidate.template].estimate_ms(candidate.config)

    @cached_property
    def defaults(self) -> list[Candidate]:
        """Each template's default, the most promising first. That one is the workload's."""
        found = [Candidate(name, space.default) for name, space in self.spaces.items()]
        return sorted(
            found,
            key=lambda c: (self.templates[c.template].fallback, self.estimate_ms(c) or math.inf),
        )

    @cached_property
    def history(self) -> History:
        history, machine = History([], [], Counter()), None
        for record in self._records:
            if record.machine is not machine:
                machine, ours = record.machine, vars(self.target.machine)
                other = {key: value for key, value in vars(machine).items() if value != ours[key]}
            name, config = record.candidate.template, record.candidate.config
            alike = record.workload.get("tolerance") == self.job.tolerance
            if name in self.declined or "target" in other:
                continue
            if record.kind == "best" and not alike:
                continue  # it won among other candidates
            if other.keys() - {"tvm"}:
                theirs = ", ".join(f"{key} {value}" for key, value in other.items())
                history.foreign[f"from another machine ({theirs})"] += 1
            elif record.cache != self.job.cache:
                history.foreign[f"timed with --cache {record.cache}"] += 1
            elif not (space := self.spaces.get(name)):
                history.foreign[f"of the unknown template {name}"] += 1
            # Constraints are slow to test, and under the same source and tolerance they held.
            elif not (space.has_values(config) if alike else space.holds(config)):
                history.foreign["with knobs that no longer fit the template or the tolerance"] += 1
            elif other or record.source != self.sources[name]:
                history.outdated.append(record)
            elif why := self._why_not_final(record.outcome, alike):
                history.foreign[why] += 1
            else:
                history.records.append(record)
        if not any(record.outcome.status == "ok" for record in history.records):
            # Memory may be free by now, and there is nothing else to run.
            history.records[:] = (r for r in history.records if r.outcome.status != "out_of_memory")
        return history

    def _why_not_final(self, outcome: Outcome, same_tolerance: bool) -> str | None:
        """Why a candidate deserves another trial under this run's settings."""
        error = None if same_tolerance else outcome.error
        if error is not None and self.job.judge(error).status != outcome.status:
            return "judged by another tolerance"
        if outcome.seconds.get("timeout", math.inf) < self._timeout_s:
            return "that ran out of a shorter --timeout"
        return None

    def _leaders(self, records: Sequence[Record], count: int) -> list[Record]:
        fastest = Standing(records).fastest()
        valid = (r for r in fastest if self.spaces[r.candidate.template].holds(r.candidate.config))
        return list(itertools.islice(valid, count))

    @cached_property
    def former_leaders(self) -> list[Record]:
        """The best under other versions of their templates."""
        return self._leaders(self.history.outdated, _FORMER_LEADERS)

    @cached_property
    def best(self) -> Record | None:
        """By the log as it was read."""
        return next(iter(self._leaders(self.history.records, 1) or self.former_leaders), None)

    def choices(self) -> list[Candidate]:
        """What to run, in order of preference: the best logged config, then the defaults."""
        return list(dict.fromkeys([*([self.best.candidate] if self.best else []), *self.defaults]))

    def result(self, candidate: Candidate | None, outcome: Outcome, won: bool = False) -> Result:
        """The workload's entry in a `--json` file. `won`: the caller knows that it is the best."""
        workload = self.workload
        template = self.templates[candidate.template] if candidate else None
        return Result(
            name=workload.name,
            op=workload.spelling,
            status=outcome.status,
            median_ms=outcome.median_ms,
            samples_ms=list(outcome.samples_ms) or None,
            error=outcome.error,
            message=outcome.message,
            key=workload.key,
            count=workload.count,
            flops=workload.op.flops(),
            bytes=workload.op.moved_bytes(),
            tuned=won or bool(self.best and self.best.candidate == candidate),
            template=candidate.template if candidate else None,
            config=candidate.config if candidate else None,
            source=self.sources[candidate.template] if candidate else None,
            code=outcome.code,
            effective=template.effective if template else None,
            cache=self.job.cache,
            packed_bytes=outcome.packed_bytes,
        )


def default_of(target: Target, settings: Settings, workload: Workload) -> Candidate:
    """For a worker to compute: it takes some tens of milliseconds."""
    return Plan(workload, target, settings).defaults[0]


def make_plans(workloads: Sequence[Workload], target: Target, settings: Settings) -> list[Plan]:
    records = read_records(settings.log, {workload.key for workload in workloads})
    plans = [Plan(w, target, settings, records.get(w.key, ())) for w in workloads]
    warn_of_unused_records(plans)
    return plans


def warn_of_unused_records(plans: Sequence[Plan]) -> None:
    """One warning for each cause, however many workloads share it."""
    names: dict[str, list[str]] = defaultdict(list)
    for plan in plans:
        notes = [f"logged records {why} are not used" for why in plan.history.foreign]
        if plan.history.outdated and not plan.history.records:
            notes.append(
                "the logged times are from another version of the templates or of TVM; "
                "the best config is checked and timed anew"
            )
        for note in notes:
            names[note].append(plan.workload.name)
    for note, (first, *others) in names.items():
        who = f"{first!r} and {len(others)} more" if others else repr(first)
        logging.getLogger(__name__).warning("%s: %s", who, note)


def new_results(target: Target, settings: Settings, results: list[Result]) -> Results:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Results(machine=vars(target.machine), cache=settings.cache, time=now, results=results)
