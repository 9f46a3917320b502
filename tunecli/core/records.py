"""Candidates, what measuring one gives, and the line that the log keeps of it."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from tunecli.core.machine import Machine
from tunecli.core.space import Config

LOG_VERSION = 1
RESULTS_VERSION = 1

Cache = Literal["warm", "cold"]
Status = Literal[
    "ok",
    "built",  # compiled for a machine that this one is not
    "wrong",  # far from the reference, or an output left unwritten
    "inaccurate",  # right, but rounds too close to the tolerance or beyond it
    "rejected",  # over a limit of the hardware, as when registers spill
    "duplicate",  # the same code as an earlier candidate
    "build_error",
    "run_error",
    "crash",
    "timeout",
    "out_of_memory",
    "untuned",  # of a workload: the run ended before its first trial
]

# A candidate may use this share of the tolerance. The rest is kept for inputs unlike the tested.
HEADROOM = 0.7
# An output may be off by this many tolerances of the size that its own window gives it.
WINDOW_FACTOR = 200
# A trial is a gain if it takes under this share of the best time. Less is within the noise.
GAIN = 0.98
# Times within this factor of the best are nearly level, so other merits decide between them.
LEVEL = 1.04
# Between such times, so many bytes of packed weights count as much as a doubling.
_DOUBLING_PACKED_BYTES = 400 << 20


@dataclass(frozen=True)
class Candidate:
    template: str
    config: Config

    def __hash__(self) -> int:
        return hash((self.template, frozenset(self.config.items())))


@dataclass(frozen=True)
class Outcome:
    """What building, checking and timing one candidate gave."""

    status: Status
    samples_ms: tuple[float, ...] = ()
    error: float | None = None  # against the reference, in the tolerance's terms
    message: str | None = None  # why it failed
    seconds: dict[str, float] = field(default_factory=dict)  # by phase: build, check, time
    code: str | None = None  # a hash of the generated code
    packed_bytes: int = 0
    resources: dict[str, int] = field(
        default_factory=dict
    )  # CUDA: registers, shared memory, spills
    cold_ms: float | None = None  # of a finalist that was timed warm: its time with cold caches

    @property
    def median_ms(self) -> float | None:
        return statistics.median(self.samples_ms) if self.samples_ms else None


def winner_of(finalists: Mapping[Candidate, Outcome]) -> Candidate:
    """The fastest, unless one that is nearly level would clearly do better within a network.

    There the caches are cold, and packed weights take memory.
    """
    times_ms = {c: outcome.median_ms or math.inf for c, outcome in finalists.items()}
    fastest = min(times_ms, key=times_ms.__getitem__)
    level = [c for c in finalists if times_ms[c] <= LEVEL * times_ms[fastest]]
    all_cold = all(finalists[c].cold_ms for c in level)

    def in_network(candidate: Candidate) -> float:
        outcome = finalists[candidate]
        time_ms = outcome.cold_ms if all_cold and outcome.cold_ms else times_ms[candidate]
        return time_ms * (1 + outcome.packed_bytes / _DOUBLING_PACKED_BYTES)

    best = min(level, key=in_network)
    return best if in_network(best) * LEVEL < in_network(fastest) else fastest


@dataclass(frozen=True)
class Record:
    """One line of the log. The outcome's fields and its `median_ms` stand beside the others.

    A `trial` is a candidate's first measurement. A `retime` is a finalist's turn in the closing
    round, and a `best` is a fresh timing of that round's winner.
    """

    kind: Literal["trial", "retime", "best"]
    key: str  # the workload's identity
    workload: dict[str, Any]  # as in a workload file, with every key spelled out
    flops: int  # of the direct algorithm
    bytes: int  # of the inputs and outputs
    machine: Machine
    cache: Cache
    candidate: Candidate
    source: str  # shared by the records whose times compare: it changes when their code does
    outcome: Outcome
    time: float  # seconds since 1970
    elapsed_s: float  # spent on this workload so far, over all runs
    default: bool = False  # the config that the workload runs when untuned
    estimate_ms: float | None = None  # the template's analytic estimate
    predicted_ms: float | None = None  # the cost model's, before this trial
    effective: bool = False  # does less arithmetic than `flops`, as Winograd does
    rivals: tuple[str, ...] = ()  # of a `best`: the templates that competed
    exhausted: bool = False  # of a `best`: the search had no config left to try
    generator: str | None = None  # a hash of the text that made the code, to save building it again
    origin: dict[str, list[str]] | None = None  # of a `best`, as `Workload` has it

    def to_json(self) -> dict[str, Any]:
        line = {"version": LOG_VERSION, **vars(self), "machine": vars(self.machine)}
        del line["candidate"], line["outcome"]
        line |= {"template": self.candidate.template, "config": self.candidate.config}
        return line | vars(self.outcome) | {"median_ms": self.outcome.median_ms}

    @classmethod
    def from_json(cls, line: dict[str, Any], like: "Record | None" = None) -> "Record":
        """Raises ValueError for a line with a field missing or of the wrong type.

        What it has in common with `like` is kept only once, which halves a long log's memory.
        """
        record = _reader().validate_python(line | {"candidate": line, "outcome": line})
        for name in ("workload", "machine") if like else ():
            if vars(record)[name] == vars(like)[name]:
                vars(record)[name] = vars(like)[name]
        return record


@cache
def _reader() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Record)


class Standing:
    """The candidates that have not failed, and that no closing round has beaten."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._records: dict[Candidate, Record] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if record.outcome.status != "ok":
            self._records.pop(record.candidate, None)
        elif record.kind != "retime":
            if record.kind == "best":
                unbeaten = (
                    r for r in self._records.values() if r.candidate.template not in record.rivals
                )
                self._records = {r.candidate: r for r in unbeaten}
            self._records[record.candidate] = record

    def fastest(self) -> list[Record]:
        return sorted(self._records.values(), key=lambda r: r.outcome.median_ms or math.inf)
