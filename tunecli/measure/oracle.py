"""Test inputs, their float64 reference, and how far an output is from it."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.core.tensors import is_integer, numpy_dtype
from tunecli.ops.base import Arrays, Op, Picks, widened
from tunecli.ops.formula_doubts import CUTTING

# Signed inputs show wrong indexing, which may hit few outputs: all are compared if that is
# affordable. Inputs with a mean show rounding, for which a sample does as well as the whole.
_FLOPS = {True: 1.2e10, False: 3e8}
_WHOLE_OUTPUT_BYTES = 64 << 20
_SAMPLE_FLOPS = 2e9
_FEW = 64
_CHUNK = 1 << 16  # elements compared at a time, so that the differences stay in cache
_PEAK_FACTOR = 10  # one element may be this many tolerances off, relative to the largest
_NUDGE, _NUDGES = 2.0**-30, 4


class Expected:
    """Reference values: the whole output, or that at the crossings of `picks`.

    Where they are masked, rounding alone decides the output, and any value is right.
    """

    def __init__(self, values: np.ndarray, picks: Picks | None = None) -> None:
        self.values, self.picks = np.asarray(values), picks
        self.open = np.ma.getmask(values).reshape(-1) if np.ma.is_masked(values) else None
        finite = self.values.reshape(-1)
        finite = finite if self.open is None else finite[~self.open]
        self.all_finite = self.open is None
        if not np.isfinite(finite).all():
            self.all_finite = False
            finite = finite[np.isfinite(finite)]
        self.norm = math.sqrt(float(np.einsum("i,i", finite, finite, dtype=np.float64)))
        self.peak = max(float(finite.max(initial=0)), -float(finite.min(initial=0)))

    @property
    def may_be_remnant(self) -> bool:
        """Whether the values are few, or mostly next to zero, as when a ReLU cuts most off."""
        large = int(np.count_nonzero(np.abs(self.values) > self.peak / 100))
        return self.values.size < _FEW or large < self.values.size / 4

    def error(self, out: np.ndarray) -> float:
        """The least tolerance that `out` meets: infinite where an element is wrongly not finite."""
        if self.picks is not None:
            if self.all_finite and _holds_poison(out):
                return math.inf
            out = out[np.ix_(*self.picks)]
        got, wanted = out.reshape(-1), self.values.reshape(-1)
        if self.open is not None:
            got, wanted = got[~self.open], wanted[~self.open]
        wide = np.float64 if wanted.dtype.kind in "iu" else wanted.dtype
        squares = worst = 0.0
        for start in range(0, wanted.size, _CHUNK):
            a, b = (
                got[start : start + _CHUNK].astype(wide, copy=False),
                wanted[start : start + _CHUNK],
            )
            with np.errstate(invalid="ignore", over="ignore"):
                difference = a - b
                if not math.isfinite(total := float(difference @ difference)):
                    difference = difference.astype(np.float64)  # its squares may have overflowed
                    difference[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
                    if not math.isfinite(total := float(difference @ difference)):
                        return math.inf
            squares += total
            worst = max(worst, float(difference.max()), -float(difference.min()))
        norm, peak = self.norm or 1.0, self.peak or 1.0
        return max(math.sqrt(squares) / norm, worst / peak / _PEAK_FACTOR)


@dataclass(frozen=True)
class Case:
    inputs: Arrays
    expected: Sequence[Expected]

    def error(self, outputs: Sequence[np.ndarray]) -> float:
        return max(e.error(out) for e, out in zip(self.expected, outputs, strict=True))


def poison(dtype: str, case: int = 0) -> float:
    """What an output holds before the kernel runs. Integers have no NaN, so the cases differ."""
    if not is_integer(dtype):
        return math.nan
    return int(np.iinfo(dtype).max) // 3 * 2 - case


def _holds_poison(out: np.ndarray) -> bool:
    if out.dtype.kind in "iu":
        return any(bool((out == poison(out.dtype.name, case)).any()) for case in (0, 1))
    return not np.isfinite(out.max())


def make_cases(op: Op, seed: int = 0) -> list[Case]:
    """Two sets of inputs with the same constants: of either sign, and as after a ReLU."""
    rng = np.random.default_rng(seed)
    cases: list[Case] = []

    def draw(signed: bool) -> Case:
        inputs = op.test_inputs(rng, signed)
        if cases:
            inputs |= {t.name: cases[0].inputs[t.name] for t in op.inputs() if t.constant}
        return Case(inputs, expect(op, inputs, rng, _FLOPS[signed]))

    # A few outputs may all be near zero by chance, which no kernel could match in relative terms.
    draws = 8 if op.outputs()[0].size < _FEW and op.moved_bytes() < _WHOLE_OUTPUT_BYTES else 1
    for signed in True, False:
        cases.append(max((draw(signed) for _ in range(draws)), key=lambda c: c.expected[0].norm))
    return cases


def expect(op: Op, inputs: Arrays, rng: np.random.Generator, flops: float) -> list[Expected]:
    """The reference: whole if that takes at most `flops`, else sampled if the operator can be."""
    unused_rng = copy.deepcopy(rng)  # with it, a sampled reference picks the same outputs again
    picks, results = _reference(op, inputs, rng, flops)
    pairs = zip(results, op.outputs(), strict=True)
    expected = [Expected(_stored(values, tensor.dtype), picks) for values, tensor in pairs]
    first = expected[0]
    if _cuts_off(op) and first.may_be_remnant:

        def again(others: Arrays) -> np.ndarray:
            return _reference(op, others, copy.deepcopy(unused_rng), flops)[1][0]

        sizes = _sizes_of_terms(again, inputs, results[0])
        first.norm = max(first.norm, float(np.linalg.norm(sizes)))
        first.peak = max(first.peak, float(sizes.max(initial=0)))
    return expected


def _cuts_off(op: Op) -> bool:
    kinds = {part.kind for formula in op.formulas() for part in formula.parts}
    return bool(kinds & CUTTING) and not is_integer(op.outputs()[0].dtype)


def _reference(
    op: Op, inputs: Arrays, rng: np.random.Generator, flops: float
) -> tuple[Picks | None, Sequence[np.ndarray]]:
    first = op.outputs()[0]
    if op.flops() > flops or first.nbytes > _WHOLE_OUTPUT_BYTES:
        share = _WHOLE_OUTPUT_BYTES / 16 / first.nbytes
        if sample := op.sample_reference(
            inputs, rng, min(flops, _SAMPLE_FLOPS, op.flops() * share)
        ):
            return sample[0], [sample[1]]
    return None, op.reference(widened(inputs))


def _sizes_of_terms(
    reference: Callable[[Arrays], np.ndarray], inputs: Arrays, values: np.ndarray
) -> np.ndarray:
    """For each output, the size of the terms that it is made of. 0 where a ReLU has cut it off.

    A sum rounds relative to its terms, however little of it a ReLU leaves. Their size shows in
    how far the output moves when every input is nudged at random. A jump, as of floor(x), lies on
    one side only, so the lesser of two opposite moves counts.
    """
    rng, squares, wide = np.random.default_rng(0), np.zeros(values.shape), widened(inputs)
    for _ in range(_NUDGES):
        nudges = {name: a * rng.uniform(-_NUDGE, _NUDGE, a.shape) for name, a in wide.items()}
        moved = [
            reference({name: a + sign * nudges[name] for name, a in wide.items()})
            for sign in (1, -1)
        ]
        with np.errstate(invalid="ignore"):
            lesser = np.ma.filled(np.minimum(*(abs(each - values) for each in moved)), 0)
        squares += np.square(np.nan_to_num(lesser, posinf=0) / _NUDGE)
    return np.sqrt(squares / _NUDGES).reshape(-1)


def _stored(values: np.ndarray, dtype: str) -> np.ndarray:
    """Rounding a reference to float32 moves it by 3e-8, and halves the cost of every comparison."""
    kept = dtype if is_integer(dtype) or dtype == "float64" else "float32"
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(values, numpy_dtype(kept))
    return np.ma.array(stored, mask=np.ma.getmask(values)) if np.ma.is_masked(values) else stored
