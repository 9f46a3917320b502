"""A model's native turns: the exported graph, and others for sizes that it does not take."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from tunecli.core.errors import InputError
from tunecli.core.sizes import evaluate
from tunecli.runtime.admission import Admission, refusal
from tunecli.runtime.host import HostTurn, has_host
from tunecli.runtime.model import Call

Shapes = tuple[tuple[int, ...], ...]

_MOST_KEPT_SIZES = 24  # each has its own packed weights
_REMEMBERED_SIZES = 1024


@dataclass(frozen=True)
class Fit:
    """How a turn calls its compiled graph. Sizes are texts, as core/sizes.py writes them."""

    reads: Sequence[int]  # the turn's inputs that the graph takes. Of others, only shapes count
    shapes: Sequence[Sequence[str] | None]  # of the turn's inputs, where they matter
    least: Sequence[tuple[str, int]]  # sizes within the graph, and the least that each may be
    telling: Sequence[str]  # the lengths of the graph's further inputs, which only tell a size
    ranks: Sequence[int]  # of the outputs

    def sizes(self, shapes: Shapes) -> dict[str, int] | None:
        """The symbols' values, if the graph takes inputs of these shapes."""
        sizes: dict[str, int] = {}
        for texts, shape in zip(self.shapes, shapes, strict=True):
            if texts is not None and len(texts) != len(shape):
                return None
            for text, size in zip(texts or (), shape, strict=False):
                multiple, _, name = text.rpartition(" * ")
                if not name.isdigit():
                    sizes.setdefault(name, size // int(multiple or 1))
                if not size or evaluate(text, sizes) != size:
                    return None
        return sizes if all(evaluate(text, sizes) >= n for text, n in self.least) else None


class NativeTurn:
    """`entry` is that of the compiled graph, as `runtime.profile` takes it."""

    def __init__(self, bound: Any, entry: dict[str, Any], fit: Fit) -> None:
        self.bound, self.entry, self._fit = bound, entry, fit
        self.sizes = lru_cache(_REMEMBERED_SIZES)(fit.sizes)

    def arguments(self, values: Sequence[Any]) -> list[np.ndarray]:
        arrays = [
            values[at] if values[at].ndim else values[at].reshape(1) for at in self._fit.reads
        ]
        if self._fit.telling:
            sizes: Any = self.sizes(tuple([value.shape for value in values]))
            arrays += [np.empty(evaluate(text, sizes), np.uint8) for text in self._fit.telling]
        return arrays

    def __call__(self, values: Sequence[Any]) -> Sequence[Any]:
        results, ranks = self.bound(*self.arguments(values)), self._fit.ranks
        pairs = zip(results if len(ranks) > 1 else [results], ranks, strict=True)
        return [y if rank else y.reshape(()) for y, rank in pairs]


@cache
def _say_once(text: str) -> None:
    logging.getLogger(__name__).warning("%s", text)


class SizedTurn:
    """Keeps the turn's own ONNX model, to compile it for other sizes or to give it to the host."""

    def __init__(
        self,
        source: Callable[[], bytes],
        names: tuple[list[str], list[str]],
        threads: int,
        exported: NativeTurn,
        target: str,
    ) -> None:
        """`names` are those of its inputs, and of its outputs."""
        self.source, (self.inputs, self.outputs), self.target = source, names, target
        self.threads, self._exported, self._compiling = threads, exported, threading.Lock()
        self._known: dict[Shapes, Call] = {}
        self._admission = Admission()

    @cached_property
    def host(self) -> HostTurn:
        return HostTurn(self.source(), self.inputs, self.outputs, self.threads)

    def call_for(self, values: Sequence[Any]) -> Call:
        shapes = tuple([value.shape for value in values])
        if self._exported.sizes(shapes) is not None:
            return self._exported
        return self._known.get(shapes) or self._first_time(shapes, values)

    def __call__(self, values: Sequence[Any]) -> Sequence[Any]:
        return self.call_for(values)(values)

    def _first_time(self, shapes: Shapes, values: Sequence[Any]) -> Call:
        with self._compiling:
            if shapes in self._known:
                return self._known[shapes]
            if has_host() and not self._admission.admits(shapes):
                _say_once(refusal("ONNX Runtime"))
                return self.host
            try:
                call = self._compiled(values)
            except InputError as error:
                if not has_host():
                    raise ValueError(f"tunecli cannot run these sizes: {error}") from None
                _say_once(f"tunecli leaves new sizes to ONNX Runtime: {error}")
                call = self.host
            if len(self._known) >= _MOST_KEPT_SIZES:
                del self._known[next(iter(self._known))]
            self._known[shapes] = call
            return call

    def _compiled(self, values: Sequence[Any]) -> Call:
        try:
            from tunecli.models.specialising import specialised
        except ImportError as error:
            raise InputError(f"{error}: pip install 'tunecli[onnx]'") from None
        return specialised(self, values)
