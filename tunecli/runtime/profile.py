"""Where the time of a compiled graph goes."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunecli.core.sizes import evaluate
from tunecli.runtime.memory import allocate
from tunecli.runtime.threads import run
from tunecli.runtime.variable import AnySize


class Profile:
    """Calls a bound graph, which reads the cycle counter between its nodes.

    `entry` is the graph's in the cache or in a manifest, and `inputs` are dense arrays.
    """

    def __init__(self, bound: Any, entry: dict[str, Any], inputs: Sequence[Any]) -> None:
        sizes: dict[str, int] = {}
        if isinstance(bound, AnySize):
            sizes, bound = bound.at([x.shape for x in inputs])
        kernel, signature = bound.kernel, bound.kernel.signature
        scratch = allocate(signature.scratch_bytes(kernel.threads))
        tensors = (*signature.variables, *signature.outputs)
        slots = [kernel.slot(tensor) for tensor in tensors]
        arrays = [*inputs, *(slot.empty(None) for slot in slots[len(inputs) :])]
        arguments = [slot.argument(array) for slot, array in zip(slots, arrays, strict=True)]
        arguments.insert(len(inputs), bound.packed)
        self._call = kernel.module["main"], [*arguments, scratch, kernel.threads], kernel.threads
        first, count = evaluate(str(entry["clock"]), sizes), len(entry["nodes"]) + 1
        self._clocks = np.from_dlpack(scratch)[8 * first : 8 * (first + count)].view(np.int64)

    def node_ms(self) -> np.ndarray:
        """Of one more call."""
        started = time.perf_counter()
        run(*self._call)
        total_ms = (time.perf_counter() - started) * 1e3
        cycles = np.maximum(np.diff(self._clocks), 1)
        return total_ms * cycles / cycles.sum()
