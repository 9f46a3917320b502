"""What a log's records are worth to this run, after whatever has changed since they were made.

A time holds for as long as its config builds to the same code. Records whose times compare with
one another share a `source`. Where the code has changed, the leaders' configs are kept: each is
moved to the nearest valid one, and is checked and timed again.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tunecli.core.records import Candidate, Outcome, Record, Standing
from tunecli.core.space import Space
from tunecli.measure.trial import Job
from tunecli.templates.base import Template, generator_hash, is_built_in

_FORMER_LEADERS = 3


@dataclass(frozen=True)
class Rebuilder:
    """Finds out whether logged candidates still build to the code that was timed."""

    code_of: Callable[[Job, Candidate], str | None]  # the hash of a candidate's code today
    witnesses: int = 1  # how many of a workload's leaders are built


class History:
    """One workload's records, sorted by whether they hold for this run."""

    def __init__(
        self,
        job: Job,
        templates: Mapping[str, Template],
        spaces: Mapping[str, Space],
        records: Iterable[Record],
        timeout_s: float,
        rebuilder: Rebuilder | None,
    ) -> None:
        self._job, self._templates, self._spaces = job, templates, spaces
        self._timeout_s, self._rebuilder = timeout_s, rebuilder
        self.records: list[Record] = []  # those that hold
        self.outdated: list[Record] = []  # of this machine, but of other code or knobs
        self.foreign: Counter[str] = Counter()  # the rest, counted by the reason
        self.generators = {name: generator_hash(job.op, t) for name, t in templates.items()}
        self._usable = self._of_this_machine(records)
        self.sources = self._sources()  # by template: of the records that hold, and of new ones
        for record in self._usable:
            name, config = record.candidate.template, record.candidate.config
            # Constraints are slow to test, so only the leaders' are.
            holds = self._same_tvm(record) and spaces[name].has_values(config)
            if holds and record.source == self.sources[name]:
                self.records.append(record)
            else:
                self.outdated.append(record)
        if not any(record.outcome.status == "ok" for record in self.records):
            # Memory may be free by now, and there is nothing else to run.
            self.records = [r for r in self.records if r.outcome.status != "out_of_memory"]

    @cached_property
    def former_leaders(self) -> list[Record]:
        """The best of the outdated records, each with the nearest config that is valid today."""
        trials = [r for r in self.outdated if r.source == self.outdated[-1].source]
        leaders = Standing(self.outdated).fastest() + _fastest_trials(trials)
        return [self._carried_over(record) for record in leaders[:_FORMER_LEADERS]]

    @cached_property
    def awaited(self) -> Record | None:
        """The log's leader, if its time no longer holds and its config has had no new trial."""
        leader = next(iter(Standing(self._usable).fastest()), None) if self.outdated else None
        if leader is None or not any(record is leader for record in self.outdated):
            return None
        leader = self._carried_over(leader)
        return None if any(r.candidate == leader.candidate for r in self.records) else leader

    @cached_property
    def best(self) -> Record | None:
        """The record of the config to run. Its time holds unless it is `awaited`."""
        return self.awaited or next(filter(self._is_valid, Standing(self.records).fastest()), None)

    def _carried_over(self, record: Record) -> Record:
        name = record.candidate.template
        config = self._spaces[name].nearest(record.candidate.config)
        return replace(record, candidate=Candidate(name, config))

    def _is_valid(self, record: Record) -> bool:
        return self._spaces[record.candidate.template].holds(record.candidate.config)

    def _same_tvm(self, record: Record) -> bool:
        """Code is hashed before LLVM's last passes, which come with TVM."""
        return record.machine.tvm == self._job.target.machine.tvm

    def _of_this_machine(self, records: Iterable[Record]) -> list[Record]:
        """Those made under this run's conditions. The others are counted in `foreign`."""
        job, usable, machine = self._job, [], None
        for record in records:
            if record.machine is not machine:
                machine, ours = record.machine, vars(job.target.machine)
                other = {key: value for key, value in vars(machine).items() if value != ours[key]}
            name = record.candidate.template
            same_tolerance = record.workload.get("tolerance") == job.tolerance
            if "target" in other:
                continue
            if record.kind == "best" and not same_tolerance:
                continue  # it won among other candidates
            if other.keys() - {"tvm"}:
                theirs = ", ".join(f"{key} {value}" for key, value in other.items())
                self.foreign[f"from another machine ({theirs})"] += 1
            elif record.cache != job.cache:
                self.foreign[f"timed with --cache {record.cache}"] += 1
            elif name not in self._templates:
                self.foreign[f"of the unknown template {name}"] += 1
            elif not same_tolerance and not self._is_valid(record):
                self.foreign["with knobs that do not fit this tolerance"] += 1
            elif why := self._why_not_final(record.outcome, same_tolerance):
                self.foreign[why] += 1
            else:
                usable.append(record)
        return usable

    def _why_not_final(self, outcome: Outcome, same_tolerance: bool) -> str | None:
        """Why a candidate deserves another trial under this run's settings."""
        error = None if same_tolerance else outcome.error
        if error is not None and self._job.judge(error).status != outcome.status:
            return "judged by another tolerance"
        if outcome.seconds.get("timeout", math.inf) < self._timeout_s:
            return "that ran out of a shorter --timeout"
        return None

    def _sources(self) -> dict[str, str]:
        """Built-in rivals share one, so that a change to any starts their contest afresh."""
        rivals: dict[str, list[Record]] = defaultdict(list)  # by today's generator
        for record in filter(self._same_tvm, self._usable):
            rivals[self.generators[record.candidate.template]].append(record)
        found = {g: self._source(g, rivals[g]) for g in dict.fromkeys(self.generators.values())}
        return {name: found[generator] for name, generator in self.generators.items()}

    def _source(self, generator: str, records: Sequence[Record]) -> str:
        """The latest of the log's that still holds, or else a new one."""
        logged = {record.source for record in records}
        # A log may go back and forth between two versions, as it does in CI.
        familiar = [r.source for r in reversed(records) if r.generator == generator]
        for source in dict.fromkeys([*familiar, *(r.source for r in records[-1:])]):
            if self._still_holds(generator, [r for r in records if r.source == source]):
                return source
        source = generator
        while source in logged:
            source = hashlib.sha256(source.encode()).hexdigest()[: len(generator)]
        return source

    def _still_holds(self, generator: str, records: Sequence[Record]) -> bool:
        """Whether the leaders build to the code that was timed. They speak for the others."""
        leaders = Standing(records).fastest()[:1]
        if not leaders:  # failures alone are tried again after any change
            last = records[-1]
            built = last.outcome.code
            return last.generator == generator and (not built or self._same_code(generator, last))
        count = self._rebuilder.witnesses if self._rebuilder else 1
        witnesses = {leaders[0].candidate.template: leaders[0]}
        if count > 1 and any(record.generator != generator for record in records):
            for record in _fastest_trials(records):
                witnesses.setdefault(record.candidate.template, record)
        return all(self._same_code(generator, r) for r in list(witnesses.values())[:count])

    def _same_code(self, generator: str, record: Record) -> bool:
        template = self._templates[record.candidate.template]
        # A plugin may draw on any file, so only tunecli's own text can vouch for its code.
        if record.generator == generator and is_built_in(template) and is_built_in(self._job.op):
            return True
        if not (self._rebuilder and record.outcome.code and self._is_valid(record)):
            return False
        return self._rebuilder.code_of(self._job, record.candidate) == record.outcome.code


def _fastest_trials(records: Iterable[Record]) -> list[Record]:
    """Also those that a closing round has beaten."""
    return Standing(record for record in records if record.kind != "best").fastest()
