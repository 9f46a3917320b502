"""A benchmark's processes. Only one is awake while anything is timed.

The others are stopped by signal, so each library may spin its threads as suits it best.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from tunecli.core.machine import usable_cores
from tunecli.measure.worker import SETUP_TIMEOUT_S, Call, Worker, WorkerLost, close_all

T = TypeVar("T")


class Arena:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.timeout_s = SETUP_TIMEOUT_S
        self._threads = ThreadPoolExecutor(usable_cores())
        self._awake: Worker | None = None

    def add(self, worker: Worker) -> Worker:
        self.workers.append(worker)
        self._awake = None
        return worker

    def alone(self, worker: Worker, function: Callable[..., T], *args: Any) -> T:
        if worker is not self._awake:
            for other in self.workers:
                if other is not worker:
                    other.pause()
            self._awake = worker
        return worker.call(function, *args, timeout_s=self.timeout_s)

    def together(self, calls: Sequence[tuple[Worker, Call]]) -> list[Any]:
        """Untimed calls side by side. One whose process died gives the `WorkerLost`."""

        def make(worker: Worker, call: Call) -> Any:
            try:
                return worker.call(*call, timeout_s=self.timeout_s)
            except WorkerLost as lost:
                return lost
            finally:
                worker.pause()

        self._awake = None
        return list(self._threads.map(lambda pair: make(*pair), calls))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        close_all(self.workers, self._threads)
