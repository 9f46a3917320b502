"""The test that a variable kernel is right at sizes other than the tuned one.

The least sizes and small primes leave every tile partly empty, and the larger primes end on a
ragged one. Each output lies between margins, which show a write beyond its ends.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.core.tensors import numpy_dtype
from tunecli.measure.oracle import Case, expect, poison
from tunecli.ops.base import Arrays, Op
from tunecli.ops.variable import Freeable

_STEPS = (0, 1, 2, 4, 6, 12, 36, 130)  # above an axis's least size, which is mostly 1
_MOST_FLOPS, _MOST_BYTES = 3e8, 16 << 20  # of one case, unless that is the smallest
_FEW = 64  # outputs; so few may all be near zero by chance, and are judged by a larger case's size
_MARGIN = 256  # elements


@dataclass(frozen=True)
class SizedCase:
    op: Op
    sizes: dict[str, int]
    case: Case

    def __str__(self) -> str:
        return ", ".join(f"{name} = {size}" for name, size in self.sizes.items())

    def error(self, bound: Any) -> float:
        """Of a kernel that has its constants."""
        tensors = self.op.outputs()
        rooms = [
            np.full(t.size + 2 * _MARGIN, poison(t.dtype), numpy_dtype(t.dtype)) for t in tensors
        ]
        untouched = [room[:_MARGIN].tobytes() for room in rooms]
        outs = [r[_MARGIN:-_MARGIN].reshape(t.shape) for r, t in zip(rooms, tensors, strict=True)]
        inputs = [self.case.inputs[t.name] for t in self.op.inputs() if not t.constant]
        bound(*inputs, out=outs if len(outs) > 1 else outs[0])
        for room, margin in zip(rooms, untouched, strict=True):
            if not room[:_MARGIN].tobytes() == room[-_MARGIN:].tobytes() == margin:
                return math.inf
        return self.case.error(outs)


def trial_sizes(op: Freeable) -> list[dict[str, int]]:
    """First the least sizes. After those, no two axes are alike, so that a swap would show."""
    found = [{symbol.name: symbol.least for symbol in op.symbols}]
    for turn in range(1, len(_STEPS)):
        sizes = {}
        for index, symbol in enumerate(reversed(op.symbols)):
            step = _STEPS[turn - index] if turn > index else _STEPS[3]
            sizes[symbol.name] = symbol.least + (turn % 3 if symbol.name == "N" else step)
        found.append(sizes)
    # Each axis long in turn, beyond its tuned size.
    found += [found[1] | {symbol.name: symbol.usual + 3} for symbol in op.symbols]
    return list({tuple(sizes.items()): sizes for sizes in found}.values())


def sized_cases(op: Op, tuned_inputs: Arrays) -> list[SizedCase]:
    """With the constants of `tuned_inputs`."""
    if not isinstance(op, Freeable) or not op.symbols:
        return []
    rng = np.random.default_rng(1)
    cases: list[SizedCase] = []
    constants = {t.name: tuned_inputs[t.name] for t in op.inputs() if t.constant}
    for sizes in trial_sizes(op):
        sized = op.at(sizes)
        if cases and (sized.flops() > _MOST_FLOPS or sized.moved_bytes() > _MOST_BYTES):
            continue
        inputs = sized.test_inputs(rng, signed=True) | constants
        cases.append(SizedCase(sized, sizes, Case(inputs, expect(sized, inputs, rng, math.inf))))
    _judge_few_by_many(cases)
    return cases


def _judge_few_by_many(cases: list[SizedCase]) -> None:
    for outputs in zip(*(sized.case.expected for sized in cases), strict=True):
        many = max(outputs, key=lambda expected: expected.values.size)
        for few in (expected for expected in outputs if expected.values.size < _FEW):
            few.norm = max(few.norm, many.norm * math.sqrt(few.values.size / many.values.size))
            few.peak = max(few.peak, many.peak)
