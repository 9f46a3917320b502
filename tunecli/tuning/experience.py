"""What a log's trials teach about workloads that it does not hold."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tunecli.core.errors import InputError
from tunecli.core.log import read_trials
from tunecli.core.machine import Target
from tunecli.core.records import HEADROOM, Candidate, Record
from tunecli.core.settings import Settings
from tunecli.core.space import NoValidConfig, Space
from tunecli.spec.workloads import workload_from
from tunecli.templates import templates
from tunecli.tuning.search.guessing import best_guess
from tunecli.tuning.search.model import CostModel, Features, describe, workload_features

_MOST_TRIALS = 10_000  # the latest. So many take about two seconds to learn
# A template's defaults are learned once it has so many trials, over so many workloads.
_LEAST_TRIALS, _LEAST_WORKLOADS = 40, 3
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
    def model(self) -> CostModel:
        model = CostModel(thorough=True)
        for number, records in enumerate(self._contests):
            self._teach(model, number, records)
        return model

    def _teach(self, model: CostModel, number: int, records: Sequence[Record]) -> None:
        """With today's estimates, of the configs that today's spaces hold."""
        try:
            workload = workload_from(records[0].workload)
        except InputError:  # as when its operator is a plugin's that is not loaded
            return
        target = replace(self._target, cold=records[0].cache == "cold")
        known, spaces = templates(target.kind), {}
        for name in {record.candidate.template for record in records} & known.keys():
            try:
                if not known[name].refuses(workload.op, target):
                    tolerance = HEADROOM * workload.tolerance
                    spaces[name] = known[name].space(workload.op, target, tolerance)
            except NoValidConfig:
                continue
        derived = [
            (record, space.derived(record.candidate.config))
            for record in records
            if (space := spaces.get(record.candidate.template))
            and space.holds(record.candidate.config)
        ]
        lowest_ms = min((d["estimate_ms"] for _, d in derived if "estimate_ms" in d), default=1.0)
        context = workload_features(workload.op, target.cold)
        for record, own in derived:
            row, estimate_ms = describe(record.candidate, own, context, lowest_ms)
            model.add(number, row, estimate_ms, record.outcome.median_ms)

    def knows(self, template: str) -> bool:
        own = [[r for r in rs if r.candidate.template == template] for rs in self._contests]
        keys = {records[0].key for records in own if records}
        return sum(map(len, own)) >= _LEAST_TRIALS and len(keys) >= _LEAST_WORKLOADS

    def default(
        self, usual: Candidate, spaces: Mapping[str, Space], context: Features
    ) -> Candidate:
        """What an untuned workload should run in place of the `usual` default, or else that one."""
        if not self.knows(usual.template):
            return usual
        familiar = {name: space for name, space in spaces.items() if self.knows(name)}
        return best_guess(self.model, usual, familiar, context)
