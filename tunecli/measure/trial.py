"""What a worker does with a candidate: build it, check it, time it."""

import contextlib
import math
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.core.machine import Cpu, Target, usable_memory_bytes
from tunecli.core.records import HEADROOM, Cache, Candidate, Outcome
from tunecli.core.settings import Settings
from tunecli.measure.oracle import Case, make_cases, poison
from tunecli.measure.other_sizes import SizedCase, sized_cases
from tunecli.measure.timing import take_samples
from tunecli.measure.uneven import UnevenCase, uneven_case
from tunecli.ops.base import Op
from tunecli.targets.backend import Backend, Compiled, Rejected, backend_for
from tunecli.templates import templates
from tunecli.templates.base import Program

_KEPT_KERNELS = 24
_KEPT_FIXTURE_BYTES = 128 << 20
# Past both of these, a kernel needs no warming up, and the check's own calls are its timings.
_UNCACHED_BYTES, _LONG_MS = 256 << 20, 50
_COLD_TURNS = 5
_NUMPY_OFFSET = 16
_SLOWEST_BYTES_PER_S = 2e7
_HOPELESS_CALLS = 100  # of the leader, where a trial of a slow kernel makes about ten of its own
_ROUNDING_LIMIT = 1e-3  # an error beyond this and ten tolerances is no longer rounding


@dataclass(frozen=True)
class Job:
    """A computation on a target: all that measuring its candidates depends on."""

    op: Op = field(compare=False)
    key: str
    tolerance: float
    target: Target
    cache: Cache = "warm"
    searching: bool = False  # its kernels share what code they can, and cannot be saved

    @property
    def backend(self) -> Backend:
        return backend_for(self.target.kind)

    @property
    def _handling_s(self) -> float:
        """Ample for packing, poisoning and comparing its tensors."""
        return self.op.moved_bytes() / _SLOWEST_BYTES_PER_S

    @property
    def affordable_processes(self) -> int:
        """How many may hold its test data at once, which is about 16 times its tensors."""
        return max(1, usable_memory_bytes() // (16 * self.op.moved_bytes()))

    def timeout_s(self, settings: Settings) -> float:
        """For one phase of a trial. No candidate gets most of a run that is bounded by time."""
        flops = self.op.flops()
        usual_s = max(60.0, flops / 2e8)
        share_s = max((settings.time or math.inf) / 3, 10.0 + self._handling_s + flops / 5e9)
        return settings.timeout or min(usual_s, share_s)

    def hopeless_s(self, leader_ms: float | None) -> float:
        """A candidate whose check and timing take longer is far too slow to beat the leader."""
        return 2.0 + self._handling_s + _HOPELESS_CALLS * (leader_ms or math.inf) / 1e3

    def judge(self, error: float) -> Outcome:
        if error <= HEADROOM * self.tolerance:
            return Outcome("ok", error=error)
        if not math.isfinite(error):
            return Outcome("wrong", message="an output was left unwritten, or is not finite")
        rounding = self.tolerance > 0 and error <= max(_ROUNDING_LIMIT, 10 * self.tolerance)
        message = f"error {error:.1e}, over {HEADROOM:.0%} of the tolerance {self.tolerance:.1e}"
        return Outcome("inaccurate" if rounding else "wrong", error=error, message=message)


def _placed(array: np.ndarray) -> np.ndarray:
    """Where in a cache line NumPy starts every large array. Small ones would start anywhere."""
    if array.ctypes.data % 64 == _NUMPY_OFFSET or array.nbytes > _UNCACHED_BYTES:
        return array
    spare = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, spare, (_NUMPY_OFFSET - spare.ctypes.data) % 64)
    copy[...] = array
    return copy


class Fixture:
    """A job's test cases, and its tensors where the target keeps them."""

    def __init__(self, job: Job) -> None:
        self.job, self.cases = job, make_cases(job.op)

    @cached_property
    def uneven(self) -> UnevenCase | None:
        return uneven_case(self.job.op, self.cases[0].inputs, self.job.tolerance)

    @cached_property
    def other_sizes(self) -> list[SizedCase]:
        """A GPU's kernel is compiled anew for each size, so only this one's can be checked."""
        if self.job.target.kind != "x86":
            return []
        return sized_cases(self.job.op, self.cases[0].inputs)

    @cached_property
    def inputs(self) -> list[dict[str, Any]]:
        """Of each case, and last of the uneven one. What they share is placed only once."""
        given = [case.inputs for case in (*self.cases, self.uneven) if case]
        distinct = {id(array): array for arrays in given for array in arrays.values()}
        placed = {key: self.job.backend.upload(_placed(a)) for key, a in distinct.items()}
        return [{name: placed[id(array)] for name, array in arrays.items()} for arrays in given]

    @cached_property
    def outputs(self) -> list[Any]:
        """Allocated as `y = kernel(x)` does it. The inputs are NumPy's own, and so unaligned."""
        from tunecli.runtime.arrays import Slot

        return [self.job.backend.upload(Slot(t).empty(None)) for t in self.job.op.outputs()]

    def calls(self, kernel: Any) -> list[Callable[[], Any]]:
        """For each case, a call of the kernel as a user makes it."""
        signature = kernel.signature
        bound = kernel.bind(**{t.name: self.inputs[0][t.name] for t in signature.constants})
        out = self.outputs[0] if len(self.outputs) == 1 else self.outputs

        def call_with(inputs: dict[str, Any]) -> Callable[[], Any]:
            variables = [inputs[tensor.name] for tensor in signature.variables]
            return lambda: bound(*variables, out=out)

        return [*map(call_with, self.inputs), *(partial(c.error, bound) for c in self.other_sizes)]

    def check(self, calls: list[Callable[[], Any]]) -> Outcome:
        """The uneven case and the other sizes are left out if `calls` stops short of them."""
        errors = [self._error(index, case, calls[index]) for index, case in enumerate(self.cases)]
        outcome = self.job.judge(max(errors))
        if outcome.status != "ok" or len(calls) == len(self.cases):
            return outcome
        if self.uneven:
            calls[len(self.cases)]()
            if fault := self.uneven.fault(self.job.backend.download(self.outputs[0])):
                return Outcome("wrong", message=f"on uneven data, {fault}")
        for case, error_of in zip(self.other_sizes, calls[len(self.inputs) :], strict=False):
            if (sized := self.job.judge(error_of())).status != "ok":
                return replace(sized, message=f"at {case}, {sized.message}")
        return outcome

    def _error(self, index: int, case: Case, call: Callable[[], Any]) -> float:
        backend = self.job.backend
        for out, tensor in zip(self.outputs, self.job.op.outputs(), strict=True):
            backend.fill(out, poison(tensor.dtype, index))
        call()
        return case.error([backend.download(out) for out in self.outputs])


_fixtures: OrderedDict[Job, Fixture] = OrderedDict()
_kernels: OrderedDict[tuple[Job, Candidate], Compiled] = OrderedDict()
_checked: dict[tuple[Job, Candidate], Callable[[], Any]] = {}


def fixture(job: Job) -> Fixture:
    if job not in _fixtures:
        while (
            _fixtures
            and sum(j.op.moved_bytes() for j in (job, *_fixtures)) > _KEPT_FIXTURE_BYTES / 2
        ):
            _fixtures.popitem(last=False)
        _fixtures[job] = Fixture(job)
    _fixtures.move_to_end(job)
    return _fixtures[job]


def prepare(job: Job) -> None:
    """Compute the reference and touch the outputs' pages now, so that no candidate is charged."""
    tests = fixture(job)
    _ = tests.uneven, tests.other_sizes
    for out in tests.outputs:
        job.backend.fill(out, 0)


def program(job: Job, candidate: Candidate) -> Program:
    template = templates(job.target.kind)[candidate.template]
    target = job.target
    if isinstance(target, Cpu):
        target = replace(target, searching=job.searching)
    return template.build(job.op, target, candidate.config)


def adopt(job: Job, candidate: Candidate, kernel: Compiled) -> None:
    """Keep a candidate's kernel, which another worker may have built."""
    _kernels[job, candidate] = kernel
    if len(_kernels) > _KEPT_KERNELS:
        _kernels.popitem(last=False)


def compiled(job: Job, candidate: Candidate) -> Compiled:
    if (job, candidate) not in _kernels:
        adopt(job, candidate, job.backend.compile(program(job, candidate), job.target))
    _kernels.move_to_end((job, candidate))
    return _kernels[job, candidate]


def listing(job: Job, candidate: Candidate, form: str) -> str:
    """The kernel as "tir", "source" or "asm"."""
    if form == "tir":
        return program(job, candidate).module.script()
    return job.backend.listing(compiled(job, candidate), form)


@contextlib.contextmanager
def _stopwatch(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        seconds[phase] = round(time.perf_counter() - started, 4)


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[-2000:]


def build(job: Job, candidate: Candidate) -> Outcome:
    """An error from inside TVM is the candidate's. One from a template's own Python is a bug."""
    seconds: dict[str, float] = {}
    try:
        with _stopwatch(seconds, "build"):
            kernel = compiled(job, candidate)
    except Rejected as error:
        return Outcome("rejected", message=str(error), seconds=seconds)
    except MemoryError as error:
        return Outcome("out_of_memory", message=_text(error), seconds=seconds)
    except Exception as error:
        if not _raised_by_tvm(error):
            raise
        return Outcome("build_error", message=_text(error), seconds=seconds)
    return Outcome(
        "built",
        seconds=seconds,
        code=kernel.code,
        packed_bytes=kernel.signature.packed_bytes,
        resources=kernel.resources,
    )


def code_of(job: Job, candidate: Candidate) -> str | None:
    """The hash of the candidate's code in a search, if it builds."""
    return build(replace(job, searching=True), candidate).code


def _raised_by_tvm(error: Exception) -> bool:
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    path = Path(frame.tb_frame.f_code.co_filename if frame else "")
    return path.suffix != ".py" or "tvm" in path.parts[-5:]


def measure(
    job: Job, candidate: Candidate, budget_ms: float, leader_ms: float | None, keep: bool = False
) -> Outcome:
    """Check the candidate, then time it unless `budget_ms` is 0. `keep` holds it for `sample`."""
    tests, kernel = fixture(job), job.backend.kernel(compiled(job, candidate), job.target)
    seconds: dict[str, float] = {}
    times_ms: list[float] = []

    def clocked(call: Callable[[], Any]) -> None:
        times_ms.append(float(f"{job.backend.time_ms(call, 1, 'warm', job.target):.5g}"))

    try:
        with _stopwatch(seconds, "check"):
            calls = tests.calls(kernel)
            long = budget_ms and job.op.moved_bytes() > _UNCACHED_BYTES
            timed = [partial(clocked, call) for call in calls[: len(tests.cases)] if long]
            outcome = tests.check([*timed, *calls[len(timed) :]])
        if outcome.status == "ok" and min(times_ms, default=0) > _LONG_MS:
            seconds["time"] = round(sum(times_ms) / 1e3, 4)
            seconds["check"] = round(seconds["check"] - seconds["time"], 4)
            outcome = replace(outcome, samples_ms=tuple(times_ms))
        elif outcome.status == "ok" and budget_ms:
            with _stopwatch(seconds, "time"):
                outcome = replace(
                    outcome, samples_ms=time_call(job, calls[0], budget_ms, leader_ms)
                )
        if outcome.status == "ok" and keep:
            _checked[job, candidate] = calls[0]
    except MemoryError as error:
        outcome = Outcome("out_of_memory", message=_text(error))
    except RuntimeError as error:
        outcome = Outcome("run_error", message=_text(error))
    return replace(outcome, seconds=seconds)


def time_call(
    job: Job, call: Callable[[], Any], budget_ms: float, leader_ms: float | None = None
) -> tuple[float, ...]:
    if job.cache == "cold":  # evicting costs far more than a short kernel, so take few calls
        count = 3 if budget_ms < 20 else 7
        return tuple(job.backend.time_ms(call, 1, "cold", job.target) for _ in range(count))

    def clock(calls: int) -> float:
        return job.backend.time_ms(call, calls, "warm", job.target)

    return tuple(take_samples(clock, budget_ms, leader_ms))


def sample(job: Job, candidate: Candidate, budget_ms: float) -> tuple[float, ...]:
    """More timings of a candidate that `measure` kept."""
    if (job, candidate) not in _checked:  # this worker replaces one that died
        return measure(job, candidate, budget_ms, None, keep=True).samples_ms
    return time_call(job, _checked[job, candidate], budget_ms)


def sample_cold(job: Job, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
    """The times with cold caches of those candidates that `measure` kept, taken in turns."""
    calls = {c: _checked[job, c] for c in candidates if (job, c) in _checked}
    times_ms: dict[Candidate, list[float]] = {candidate: [] for candidate in calls}
    for _ in range(_COLD_TURNS):
        for candidate, call in calls.items():
            times_ms[candidate].append(job.backend.time_ms(call, 1, "cold", job.target))
    return {candidate: statistics.median(own) for candidate, own in times_ms.items()}


def release() -> None:
    _checked.clear()
