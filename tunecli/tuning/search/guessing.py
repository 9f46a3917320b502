"""Choosing a config without any trial, by what XGBoost learned from other workloads."""

from collections.abc import Iterable, Mapping

from tunecli.core.records import GAIN, Candidate
from tunecli.core.space import Space
from tunecli.tuning.search.model import CostModel, Features, describe

_STEPS = 4  # of each descent. Further from the estimate's minimum, the model knows too little
_STARTS = 3  # templates, by their defaults' predictions


def best_guess(
    model: CostModel, usual: Candidate, spaces: Mapping[str, Space], context: Features
) -> Candidate:
    """A descent on the predictions, from the defaults. `usual` stays unless clearly behind."""
    lowest_ms = spaces[usual.template].estimate_ms(usual.config) or 1.0
    scores: dict[Candidate, float] = {}

    def best_of(candidates: Iterable[Candidate]) -> Candidate:
        candidates = list(candidates)
        if new := [c for c in candidates if c not in scores]:
            derived = [spaces[c.template].derived(c.config) for c in new]
            pairs = zip(new, derived, strict=True)
            rows, estimates = zip(*(describe(*p, context, lowest_ms) for p in pairs), strict=True)
            predicted = model.predict_ms(None, rows, estimates)
            for candidate, own, ms in zip(new, derived, predicted, strict=True):
                scores[candidate] = ms + own.get("surcharge_ms", 0.0)
        return min(candidates, key=scores.__getitem__)

    def descended(candidate: Candidate) -> Candidate:
        name, space = candidate.template, spaces[candidate.template]
        for _ in range(_STEPS):
            configs = filter(space.is_preferred, space.neighbours(candidate.config))
            better = best_of([candidate, *(Candidate(name, config) for config in configs)])
            if better == candidate:
                break
            candidate = better
        return candidate

    starts = [Candidate(name, space.default) for name, space in spaces.items()]
    best_of([usual, *starts])
    best = best_of(map(descended, sorted(starts, key=scores.__getitem__)[:_STARTS]))
    return best if scores[best] < GAIN * scores[usual] else usual
