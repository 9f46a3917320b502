"""A benchmark's processes. Only one is awake while anything is timed.

The others are stopped by signal, so each library may spin its threads as suits it best.
"""

import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from tunecli.core.machine import usable_cores
from tunecli.measure.worker import Worker, WorkerLost

T = TypeVar("T")
Step = tuple[Any, ...]  # a function, then its arguments

SETUP_TIMEOUT_S = 600.0


class Runner:
    """A worker that repeats its set-up steps if it had to be replaced."""

    def __init__(self, worker: Worker, set_up: Sequence[Step]) -> None:
        self.worker, self._set_up, self._ready = worker, set_up, 0
        self.greeting: Any = None  # what the last set-up step gave

    def call(self, function: Callable[..., T], *args: Any, timeout_s: float) -> T:
        worker = self.worker
        worker.process.send_signal(signal.SIGCONT)
        if worker.process.poll() is not None or worker.process.pid != self._ready:
            for step in self._set_up:
                self.greeting = worker.call(*step, timeout_s=SETUP_TIMEOUT_S)
            self._ready = worker.process.pid
        return worker.call(function, *args, timeout_s=timeout_s)

    def stop(self) -> None:
        self.worker.process.send_signal(signal.SIGSTOP)


class Stage:
    def __init__(self) -> None:
        self.runners: list[Runner] = []
        self.timeout_s = SETUP_TIMEOUT_S
        self._threads = ThreadPoolExecutor(usable_cores())
        self._awake: Runner | None = None

    def add(self, worker: Worker, *set_up: Step) -> Runner:
        self.runners.append(Runner(worker, set_up))
        self._awake = None
        return self.runners[-1]

    def alone(self, runner: Runner, function: Callable[..., T], *args: Any) -> T:
        if runner is not self._awake:
            for other in self.runners:
                if other is not runner:
                    other.stop()
            self._awake = runner
        return runner.call(function, *args, timeout_s=self.timeout_s)

    def together(self, steps: Sequence[tuple[Runner, Step]]) -> list[Any]:
        """Untimed steps side by side. One whose process died gives the `WorkerLost`."""

        def take(runner: Runner, step: Step) -> Any:
            try:
                return runner.call(*step, timeout_s=self.timeout_s)
            except WorkerLost as lost:
                return lost
            finally:
                runner.stop()

        self._awake = None
        return list(self._threads.map(lambda pair: take(*pair), steps))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for runner in self.runners:
            runner.worker.kill()
        self._threads.shutdown()
        for runner in self.runners:
            runner.worker.close()
