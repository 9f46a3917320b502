"""Fit the constants of the relayed products' and the guard's estimates to a GPU's tuning log.

    python benchmarks/gpu_fit.py gpu-results/tuning.jsonl

Prints new values for the constants in tunecli/templates/cuda.
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from tunecli.core.log import read_records
from tunecli.core.records import HEADROOM
from tunecli.ops import operators
from tunecli.targets.backend import describe
from tunecli.templates import templates
from tunecli.templates.cuda.product import relay_estimate, rounded
from tunecli.templates.cuda.winograd import template

PREFIXES = {relay_estimate: "RELAY_", template: "GUARD_", rounded: "ROUNDING_"}
CONSTANTS = [
    (m, name) for m, start in PREFIXES.items() for name in vars(m) if name.startswith(start)
]
PULL = 0.1  # towards today's values, which holds those that the timings leave open

samples = []  # a space, a config and its milliseconds; forked workers inherit them


def misses(logarithms: np.ndarray) -> np.ndarray:
    for (module, name), value in zip(CONSTANTS, np.exp(logarithms), strict=True):
        setattr(module, name, float(value))
    return np.log([space.estimate_ms(config) / ms for space, config, ms in samples])


def fit() -> dict[str, float]:
    start, step = np.log([getattr(*constant) for constant in CONSTANTS]), 1e-3
    nudges = np.eye(len(start))
    with multiprocessing.get_context("fork").Pool() as pool:

        def slopes(at: np.ndarray) -> np.ndarray:
            here, *beside = pool.map(misses, [at, *(at + step * nudges)])
            return np.vstack([(np.array(beside) - here).T / step, PULL * nudges])

        def residuals(at: np.ndarray) -> np.ndarray:
            return np.concatenate([misses(at), PULL * (at - start)])

        best = least_squares(residuals, start, slopes, loss="soft_l1", f_scale=0.1, max_nfev=20).x
    for label, at in ("before", start), ("after", best):
        print(f"{label}: the median miss of {len(samples)} is {np.median(abs(misses(at))):.1%}")
    return {name: float(f"{v:.3g}") for (_, name), v in zip(CONSTANTS, np.exp(best), strict=True)}


def main(log: Path) -> None:
    for records in read_records(log).values():
        keys, gpu = dict(records[0].workload), describe(f"cuda:{records[0].machine.arch}", None)
        tolerance, spaces = keys.pop("tolerance"), {}
        own = operators()[keys["op"]]
        op = own.model_validate({key: keys[key] for key in keys.keys() & own.model_fields})
        for record in records:
            name, config = record.candidate.template, record.candidate.config
            if record.outcome.median_ms and name != "cuda.generic":
                if name not in spaces:
                    spaces[name] = templates("cuda")[name].space(op, gpu, HEADROOM * tolerance)
                if spaces[name].holds(config):
                    samples.append((spaces[name], config, record.outcome.median_ms))
    for name, value in fit().items():
        print(f"{name} = {value}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
