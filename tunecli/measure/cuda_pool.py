"""Measuring on a GPU: several workers compile, while one more checks and times what they made."""

import contextlib
import pickle
import queue
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any

from tunecli.core.machine import usable_cores, usable_memory_bytes
from tunecli.core.records import Candidate, Outcome
from tunecli.core.settings import Settings
from tunecli.measure import trial
from tunecli.measure.pool import LocalPool, OutOfTime, kernel_worker
from tunecli.measure.trial import Job
from tunecli.measure.worker import Worker, WorkerLost, close_all
from tunecli.targets.backend import backend_for
from tunecli.templates import templates

_MOST_BUILDERS = 16
_BUILDER_BYTES = 1 << 30
_KEPT_IMAGES = 512  # so that the closing round compiles nothing again
_AHEAD = 2  # kernels that the GPU's worker loads while it runs another
_BUILD_TIMEOUT_S = 120.0


def _start_builder() -> None:
    backend_for("cuda")
    templates("cuda")


def _build_image(job: Job, candidate: Candidate) -> tuple[Outcome, bytes]:
    """The kernel travels as bytes, since unpacking it would load TVM into the parent."""
    from tunecli.targets.cuda.compiler import CompileError

    try:
        outcome = trial.build(job, candidate)
    except CompileError as error:
        outcome = Outcome("build_error", message=str(error)[:2000])
    return outcome, pickle.dumps(trial.compiled(job, candidate) if outcome.code else None)


def _adopt_image(job: Job, candidate: Candidate, image: bytes, following: list[bytes]) -> None:
    from tunecli.targets.cuda.image import expect

    kernels = [pickle.loads(each) for each in (image, *following)]
    trial.adopt(job, candidate, kernels[0])
    expect([kernel.module for kernel in kernels])


class CudaPool(LocalPool):
    """`LocalPool`'s one worker owns the GPU. The builders never start the driver."""

    def __init__(self, settings: Settings, workers: int | None = None) -> None:
        affordable = max(1, usable_memory_bytes() // _BUILDER_BYTES - 2)
        count = workers or settings.workers or min(usable_cores(), affordable, _MOST_BUILDERS)
        self.settings = settings
        self._builders = [kernel_worker(settings, (_start_builder,)) for _ in range(count)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._images: OrderedDict[tuple[Job, Candidate], tuple[Outcome, bytes]] = OrderedDict()
        self._following: list[bytes] = []  # the images that are ready to run next
        self._compiles = ThreadPoolExecutor(count)
        for builder in self._builders:
            self._idle.put(builder)
            self._compiles.submit(self._on_builder, int)  # they start up beside the runner
        super().__init__(settings, 1)
        self.width = count

    def close(self) -> None:
        close_all(self._builders, self._compiles)
        super().close()

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """On the builders, so `function` must not use the GPU."""

        def call(item: Any) -> Any:
            builder = self._idle.get()
            try:
                return self._call(builder, function, item)
            finally:
                self._idle.put(builder)

        return self._compiles.map(call, items)

    def build_ahead(self, kernels: Sequence[tuple[Job, Candidate]]) -> list[Outcome]:
        """Of several jobs at once, for `measure` to find. It keeps the last few hundred."""
        images = self._compiles.map(lambda pair: self._on_builder(_build_image, *pair), kernels)
        self._images.update(zip(kernels, images, strict=True))
        return [self._images[kernel][0] for kernel in kernels]

    def _on_builder(self, function: Callable[..., Any], *args: Any) -> Any:
        """In one of `width` threads, so a builder is idle. One that is lost gives an outcome."""
        builder = self._idle.get()
        try:
            return builder.call(
                function, *args, timeout_s=self.settings.timeout or _BUILD_TIMEOUT_S
            )
        except WorkerLost as lost:
            return lost.outcome, b""
        finally:
            self._idle.put(builder)

    def _built(
        self, job: Job, candidates: Sequence[Candidate], deadline: float | None
    ) -> Iterator[tuple[Candidate, Outcome]]:
        """As each is ready, so that the GPU works while the rest compile."""
        known = {c: self._images[job, c] for c in candidates if (job, c) in self._images}
        fresh = (c for c in candidates if c not in known)
        compiles = {self._compiles.submit(self._on_builder, _build_image, job, c): c for c in fresh}
        try:
            with contextlib.suppress(OutOfTime):  # the reference is computed meanwhile
                self._prepare(self._workers[0], job, deadline)
            yield from ((candidate, image[0]) for candidate, image in known.items())
            while wait(compiles, deadline and deadline - time.monotonic(), FIRST_COMPLETED).done:
                first, *others = (compiling for compiling in compiles if compiling.done())
                images = (other.result() for other in others)
                self._following = [image for built, image in images if built.code]
                self._images[job, (candidate := compiles.pop(first))] = first.result()
                yield candidate, first.result()[0]
        finally:
            self._following = []
            for compiling in compiles:
                compiling.cancel()
            while len(self._images) > _KEPT_IMAGES + len(candidates):
                self._images.popitem(last=False)

    def _build(
        self, job: Job, candidates: Sequence[Candidate], deadline: float | None
    ) -> dict[Candidate, Outcome]:
        for candidate in candidates:
            self._homes[job, candidate] = self._workers[0]
            if (job, candidate) in self._images:
                self._images.move_to_end((job, candidate))
        built = dict(self._built(job, candidates, deadline))
        self._following = [self._images[job, c][1] for c, outcome in built.items() if outcome.code]
        return built

    def _run(
        self,
        job: Job,
        candidate: Candidate,
        built: Outcome,
        budget_ms: float,
        leader_ms: float | None = None,
        keep: bool = False,
        deadline: float | None = None,
    ) -> Outcome:
        runner = self._homes[job, candidate] = self._workers[0]
        if built.status == "built" and self.target.runnable:
            image = self._images[job, candidate][1]
            self._following = [other for other in self._following if other is not image]
            ahead = self._following[:_AHEAD]
            self._attempt(runner, _adopt_image, job, candidate, image, ahead, deadline=deadline)
        outcome = super()._run(job, candidate, built, budget_ms, leader_ms, keep, deadline)
        if outcome.status == "run_error":  # after a fault, every call in that process would fail
            runner.kill()
        return outcome
