"""What a log's trials teach about workloads that it does not hold."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tunecli.core.errors import InputError
from tunecli.core.log import read_trials
from tunecli.core.machine import Cpu, Target
from tunecli.core.records import HEADROOM, Candidate, Record
from tunecli.core.settings import Settings
from tunecli.core.space import NoValidConfig, Space
from tunecli.ops.workload import Workload
from tunecli.spec.workloads import workload_from
from tunecli.templates import templates
from tunecli.tuning.refitting import PRICED, Contest, refitted
from tunecli.tuning.search.guessing import best_guess
from tunecli.tuning.search.model import CostModel, Features, describe, workload_features

_MOST_TRIALS = 10_000  # the latest. So many take about two seconds to learn
# A template's defaults are learned once it has so many trials, over so many workloads.
_LEAST_TRIALS, _LEAST_WORKLOADS = 40, 3
_MOST_REFITTED_WORKLOADS, _REFITTED_TRIALS = 30, 40  # the latest, and of each: about a second
_TELLING = "ok", "inaccurate", "wrong", "rejected"  # statuses that are the config's own doing


class Experience:
    """Every trial of this kind of machine, in either cache mode. The log is read on first use."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self._target, self._log = target, settings.log

    @cached_property
    def _contests(self) -> list[list[Record]]:
        """The trials, in groups whose times compare."""
        found = defaultdict(list)
        for record in read_trials(self._log, self._target.machine, _MOST_TRIALS):
            if record.outcome.status in _TELLING:
                found[record.key, record.cache, record.source].append(record)
        return [records for records in found.values() if len(records) > 1]

    @cached_property
    def _lessons(self) -> list[tuple[Workload, bool, list[Record]]]:
        """Each contest's workload, whether it was cold, and the trials that today's spaces hold."""
        found = []
        for records in self._contests:
            try:
                workload = workload_from(records[0].workload)
            except InputError:  # as when its operator is a plugin's that is not loaded
                continue
            cold = records[0].cache == "cold"
            spaces = _spaces_of(records, workload, replace(self._target, cold=cold))
            candidates = ((record, record.candidate) for record in records)
            held = [
                r
                for r, c in candidates
                if c.template in spaces and spaces[c.template].holds(c.config)
            ]
            found.append((workload, cold, held))
        return found

    @cached_property
    def target(self) -> Target:
        """With its profile refitted to the log, if that tells enough."""
        if not isinstance(self._target, Cpu):
            return self._target
        contests = []
        for workload, cold, records in self._lessons[-_MOST_REFITTED_WORKLOADS:]:
            timed = [r for r in records if r.candidate.template in PRICED and r.outcome.median_ms]
            # A long search's last trials are much alike, so take them at even steps.
            timed = timed[:: len(timed) // _REFITTED_TRIALS + 1]
            if times_ms := {r.candidate: r.outcome.median_ms or 0.0 for r in timed}:
                contests.append(Contest(workload, cold, times_ms))
        trials, keys = sum(len(c.times_ms) for c in contests), {c.workload.key for c in contests}
        if trials < _LEAST_TRIALS or len(keys) < _LEAST_WORKLOADS:
            return self._target
        return replace(self._target, own_profile=refitted(contests, self._target))

    @cached_property
    def model(self) -> CostModel:
        """Of what the estimates for `target` still miss."""
        model = CostModel(thorough=True, refitted=self.target != self._target)
        for number, (workload, cold, records) in enumerate(self._lessons):
            spaces = _spaces_of(records, workload, replace(self.target, cold=cold))
            derived = [spaces[r.candidate.template].derived(r.candidate.config) for r in records]
            lowest_ms = min((d["estimate_ms"] for d in derived if "estimate_ms" in d), default=1.0)
            context = workload_features(workload.op, cold)
            for record, own in zip(records, derived, strict=True):
                row, estimate_ms = describe(record.candidate, own, context, lowest_ms)
                model.add(number, row, estimate_ms, record.outcome.median_ms)
        return model

    def knows(self, template: str) -> bool:
        if template in PRICED and self.target != self._target:
            return True  # what one of them tells of the caches holds for the others
        own = [[r for r in rs if r.candidate.template == template] for rs in self._contests]
        keys = {records[0].key for records in own if records}
        return sum(map(len, own)) >= _LEAST_TRIALS and len(keys) >= _LEAST_WORKLOADS

    def default(
        self, usual: Candidate, spaces: Mapping[str, Space], context: Features
    ) -> Candidate:
        """What an untuned workload should run in place of the `usual` default, or else that one."""
        familiar = {name: space for name, space in spaces.items() if self.knows(name)}
        return best_guess(self.model, usual, familiar, context)


def _spaces_of(records: Sequence[Record], workload: Workload, target: Target) -> dict[str, Space]:
    """Of the records' templates, where those still apply."""
    known, spaces = templates(target.kind), {}
    for name in {record.candidate.template for record in records} & known.keys():
        with contextlib.suppress(NoValidConfig):
            if not known[name].refuses(workload.op, target):
                spaces[name] = known[name].space(workload.op, target, HEADROOM * workload.tolerance)
    return spaces
