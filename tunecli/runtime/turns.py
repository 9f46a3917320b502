"""A model's native turns: a compiled graph for one set of sizes, or one for each that comes."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tunecli.core.errors import InputError
from tunecli.runtime.host import HostTurn, has_host
from tunecli.runtime.kernel import BoundKernel
from tunecli.runtime.model import Call

Shapes = tuple[tuple[int, ...], ...]

# So many sizes get kernels at once. After them, only a size that keeps coming back does.
_EAGER_SIZES, _CALLS_TO_EARN_KERNELS = 8, 8
_MOST_KEPT_SIZES = 24  # each has its own packed weights
_MOST_COUNTED_SIZES = 10_000


@dataclass(frozen=True)
class NativeTurn:
    bound: BoundKernel
    entry: dict[str, Any]  # of the compiled graph, as `runtime.profile` takes it
    reads: Sequence[int]  # the turn's inputs that the kernel takes. Of others, only shapes count
    shapes: Sequence[Sequence[int]]  # of the outputs

    def arguments(self, values: Sequence[Any]) -> list[np.ndarray]:
        return [values[at] if values[at].ndim else values[at].reshape(1) for at in self.reads]

    def __call__(self, values: Sequence[Any]) -> Sequence[Any]:
        results = self.bound(*self.arguments(values))
        pairs = zip(results if len(self.shapes) > 1 else [results], self.shapes, strict=True)
        return [y if shape else y.reshape(()) for y, shape in pairs]


class Workshop:
    """Compiles a model's turns for new sizes. Its workers last until the end of that run."""

    def __init__(self, threads: int) -> None:
        self.threads, self.lock = threads, threading.Lock()
        self._specialisers: dict[int, Any] = {}  # by thread, since workers end with theirs
        self._said: set[str] = set()

    def compile(self, turn: "SizedTurn", values: Sequence[Any]) -> Call:
        """Raises InputError if it cannot."""
        try:
            from tunecli.models.specialising import Specialiser
        except ImportError as error:
            raise InputError(f"{error}: pip install 'tunecli[onnx]'") from None
        if (thread := threading.get_ident()) not in self._specialisers:
            self._specialisers[thread] = Specialiser(self.threads)
        return self._specialisers[thread].compile(turn, values)

    def close(self) -> None:
        if specialiser := self._specialisers.pop(threading.get_ident(), None):
            specialiser.close()

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logging.getLogger(__name__).warning("%s", text)


class SizedTurn:
    """Keeps the turn's own ONNX model, to compile it for other sizes or to give it to the host."""

    def __init__(
        self,
        source: Callable[[], bytes],
        names: tuple[list[str], list[str]],
        workshop: Workshop,
        known: dict[Shapes, Call],
    ) -> None:
        """`names` are those of its inputs, and of its outputs."""
        self.source, (self.inputs, self.outputs) = source, names
        self._workshop, self._known = workshop, known
        self._calls: Counter[Shapes] = Counter()

    @cached_property
    def host(self) -> HostTurn:
        return HostTurn(self.source(), self.inputs, self.outputs, self._workshop.threads)

    def call_for(self, values: Sequence[Any]) -> Call:
        shapes = tuple([value.shape for value in values])
        return self._known.get(shapes) or self._first_time(shapes, values)

    def __call__(self, values: Sequence[Any]) -> Sequence[Any]:
        return self.call_for(values)(values)

    def _first_time(self, shapes: Shapes, values: Sequence[Any]) -> Call:
        with self._workshop.lock:
            if shapes in self._known:
                return self._known[shapes]
            if has_host() and not self._has_earned_kernels(shapes):
                return self.host
            try:
                call = self._workshop.compile(self, values)
            except InputError as error:
                if not has_host():
                    raise ValueError(f"tunecli cannot run these sizes: {error}") from None
                self._workshop.say_once(f"tunecli leaves new sizes to ONNX Runtime: {error}")
                call = self.host
            if len(self._known) >= _MOST_KEPT_SIZES:
                self._calls.pop(oldest := list(self._known)[1], None)  # the first is the export's
                del self._known[oldest]
            self._known[shapes] = call
            return call

    def _has_earned_kernels(self, shapes: Shapes) -> bool:
        if len(self._calls) > _MOST_COUNTED_SIZES:
            self._calls.clear()
        self._calls[shapes] += 1
        if len(self._known) < _EAGER_SIZES or self._calls[shapes] >= _CALLS_TO_EARN_KERNELS:
            return True
        self._workshop.say_once(
            f"tunecli has built this model for {_EAGER_SIZES} sizes. ONNX Runtime runs any other "
            f"until it has come {_CALLS_TO_EARN_KERNELS} times"
        )
        return False
