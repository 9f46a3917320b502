"""One workload on one target: which templates compete, and what the log knows of them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from tunecli.core.errors import InputError, suggest
from tunecli.core.log import read_records
from tunecli.core.machine import Target
from tunecli.core.records import HEADROOM, Candidate, Outcome, Record
from tunecli.core.results import Result, Results
from tunecli.core.settings import Settings
from tunecli.core.space import NoValidConfig, Space
from tunecli.measure import trial
from tunecli.measure.pool import LocalPool
from tunecli.measure.trial import Job
from tunecli.measure.worker import WorkerLost
from tunecli.ops.workload import Workload
from tunecli.targets.backend import KINDS
from tunecli.templates import matches, templates
from tunecli.tuning.experience import Experience
from tunecli.tuning.history import History, Rebuilder
from tunecli.tuning.search.model import workload_features


class Plan:
    """Whatever runs a logged config takes it from `choices`."""

    def __init__(
        self,
        workload: Workload,
        target: Target,
        settings: Settings,
        records: Sequence[Record] = (),
        rebuilder: Rebuilder | None = None,
        experience: Experience | None = None,
    ) -> None:
        self.workload, self.target, self._settings = workload, target, settings
        asked = "cache" in settings.model_fields_set
        cache = workload.cache if workload.cache and not asked else settings.cache
        self.job = Job(workload.op, workload.key, workload.tolerance, target, cache)
        self._records, self._timeout_s = records, self.job.timeout_s(settings)
        self._rebuilder, self.experience = rebuilder, experience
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
            elif reason := template.refuses(workload.op, target):
                self.declined[name] = reason
            elif workload.tolerance < template.least_tolerance:
                self.declined[name] = f"it needs a tolerance of {template.least_tolerance:g}"
            else:
                self.templates[name] = template
        self._require_a_template()

    def _require_a_template(self) -> None:
        if not self.templates:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.declined.items())
            raise InputError(f"{self.workload.name}: no template applies{reasons}")

    @cached_property
    def spaces(self) -> dict[str, Space]:
        """A template that turns out to have no valid config is declined here."""
        spaces, unmet = self._spaces_within(self.workload.tolerance)
        if not spaces:  # the check will then fail this workload, with the error that it finds
            spaces, unmet = self._spaces_within(self.workload.op.default_tolerance())
        for name, constraint in unmet.items():
            del self.templates[name]
            self.declined[name] = f"no config meets the constraint: {constraint}"
        self._require_a_template()
        return spaces

    def _spaces_within(self, tolerance: float) -> tuple[dict[str, Space], dict[str, str]]:
        """The spaces that hold a valid config, and for each of the others a constraint."""
        target = replace(self.target, cold=self.job.cache == "cold")
        spaces, unmet = {}, {}
        for name, template in self.templates.items():
            try:
                space = template.space(self.workload.op, target, HEADROOM * tolerance)
                if space.unmet:
                    raise NoValidConfig(space.unmet)
                spaces[name] = space
            except NoValidConfig as error:
                unmet[name] = str(error)
        return spaces, unmet

    @cached_property
    def learned_spaces(self) -> dict[str, Space]:
        """The same spaces, with the estimates of the profile that the log teaches."""
        if not self.experience or self.experience.target == self.target:
            return self.spaces
        learned = Plan(self.workload, self.experience.target, self._settings).spaces
        return {
            name: learned[name] if name in learned and learned[name].knobs == own.knobs else own
            for name, own in self.spaces.items()
        }

    def estimate_ms(self, candidate: Candidate) -> float | None:
        return self.spaces[candidate.template].estimate_ms(candidate.config)

    @cached_property
    def defaults(self) -> list[Candidate]:
        """Each template's default, the most promising first. That one is the workload's."""
        found = [Candidate(name, space.default) for name, space in self.spaces.items()]

        def rank(c: Candidate) -> tuple[bool, bool, float]:
            fallback = self.templates[c.template].fallback
            space = self.spaces[c.template]
            return space.untimed, fallback, space.score(c.config)

        return sorted(found, key=rank)

    @cached_property
    def cold(self) -> "Plan":
        """The same workload's plan for cold caches, without any log."""
        settings = self._settings.model_copy(update={"cache": "cold"})
        return self if self.job.cache == "cold" else Plan(self.workload, self.target, settings)

    @cached_property
    def untuned(self) -> Candidate:
        """What to run without a trial: the default, unless the log's other trials know better."""
        if not self.experience or not self.experience.knows(self.defaults[0].template):
            return self.defaults[0]
        context = workload_features(self.workload.op, self.job.cache == "cold")
        usual = self.defaults[0]
        rivals = [n for n, t in self.templates.items() if not t.fallback or n == usual.template]
        return self.experience.default(usual, {n: self.learned_spaces[n] for n in rivals}, context)

    @cached_property
    def history(self) -> History:
        spaces = self.spaces if self._records else {}
        records = [r for r in self._records if r.candidate.template not in self.declined]
        return History(self.job, self.templates, spaces, records, self._timeout_s, self._rebuilder)

    @property
    def best(self) -> Record | None:
        """By the log as it was read, with a config that is valid today."""
        return self.history.best

    def choices(self) -> list[Candidate]:
        """What to run, in order of preference: the best logged config, then the defaults."""
        first = self.best.candidate if self.best else self.untuned
        return list(dict.fromkeys([first, *self.defaults]))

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
            source=self.history.sources[candidate.template] if candidate else None,
            code=outcome.code,
            effective=template.effective if template else None,
            cache=self.job.cache,
            packed_bytes=outcome.packed_bytes,
        )


def untuned_choices(
    target: Target, settings: Settings, workloads: Sequence[Workload]
) -> list[tuple[Candidate, bool]]:
    """What each runs without a trial, and whether the log taught that. For a worker to compute."""
    experience = Experience(target, settings)
    plans = (Plan(workload, target, settings, experience=experience) for workload in workloads)
    return [(plan.untuned, plan.untuned != plan.defaults[0]) for plan in plans]


def untuned_in_workers(
    pool: LocalPool, settings: Settings, workloads: Sequence[Workload]
) -> list[tuple[Candidate, bool]]:
    """The same, shared out. Each worker takes one run of them, as it must first read the log."""
    size = max(1, -(-len(workloads) // pool.width))
    shares = [workloads[start : start + size] for start in range(0, len(workloads), size)]
    done = pool.map(partial(untuned_choices, pool.target, settings), shares)
    return [choice for share in done for choice in share]


def make_plans(
    workloads: Sequence[Workload],
    target: Target,
    settings: Settings,
    call: Callable[..., Any] | None = None,
    witnesses: int = 1,
) -> list[Plan]:
    """Each workload's plan, with what the log holds of it.

    `call` runs a function in a worker, as a pool's does. After an upgrade it builds so many
    `witnesses` of each workload, to see if its times still hold. The best config does not need it.
    """

    def code_of(job: Job, candidate: Candidate) -> str | None:
        try:
            return call(trial.code_of, job, candidate) if call else None
        except WorkerLost:
            return None

    records = read_records(settings.log, {workload.key for workload in workloads})
    shared = Rebuilder(code_of, witnesses), Experience(target, settings)
    plans = [Plan(w, target, settings, records.get(w.key, ()), *shared) for w in workloads]
    warn_of_unused_records(plans, rebuilt=call is not None)
    return plans


def warn_of_unused_records(plans: Sequence[Plan], rebuilt: bool = True) -> None:
    """One warning for each cause. Leaders that were not `rebuilt` may have the same code."""
    names: dict[str, list[str]] = defaultdict(list)
    for plan in plans:
        notes = [f"logged records {why} are not used" for why in plan.history.foreign]
        if rebuilt and plan.history.awaited:
            notes.append(
                "the logged times are of other code or knobs than today's; "
                "the best config, or the nearest valid one, is checked and timed anew"
            )
        for note in notes:
            names[note].append(plan.workload.name)
    for note, (first, *others) in names.items():
        who = f"{first!r} and {len(others)} more" if others else repr(first)
        logging.getLogger(__name__).warning("%s: %s", who, note)


def new_results(target: Target, settings: Settings, results: list[Result]) -> Results:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Results(machine=vars(target.machine), cache=settings.cache, time=now, results=results)
