"""Fit the constants of the CUDA estimates to a GPU's tuning logs. It needs no GPU itself.

\b
python benchmarks/gpu_fit.py gpu-results/tuning.jsonl --out mine.json
export TUNECLI_GPU_PROFILE=$PWD/mine.json
"""

import json
import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import click
import numpy as np
from scipy.optimize import least_squares

from tunecli.core.gpu_profiles import H100, GpuProfile
from tunecli.core.log import read_records
from tunecli.core.machine import Gpu
from tunecli.core.records import HEADROOM, Record
from tunecli.core.space import Config, Space
from tunecli.ops import operators
from tunecli.ops.base import Op
from tunecli.targets.backend import describe
from tunecli.templates import templates

PULL = 0.1  # towards the shipped values, which holds those that the timings leave open
STEP = 1e-3  # of a constant's logarithm, over which a slope is taken


@dataclass(frozen=True)
class Trials:
    """Of one template on one workload."""

    op: Op
    gpu: Gpu
    tolerance: float
    template: str
    timed: Sequence[tuple[Config, float]] = ()  # configs and their milliseconds

    def space(self, profile: GpuProfile) -> Space:
        gpu = replace(self.gpu, profile=profile)
        return templates("cuda")[self.template].space(self.op, gpu, HEADROOM * self.tolerance)


def read_trials(log: Path) -> Iterator[Trials]:
    """A chain is left out: its space is slow to build, and adds no constant of its own."""
    known = templates("cuda").keys() - {"cuda.chain"}

    def kind(record: Record) -> tuple[str, str, str]:
        return record.machine.arch, record.cache, record.candidate.template

    for records in read_records(log).values():
        timed = [r for r in records if r.outcome.median_ms and r.candidate.template in known]
        for (arch, cache, template), found in groupby(sorted(timed, key=kind), kind):
            keys = dict(records[0].workload)
            own = operators()[keys["op"]]
            op = own.model_validate({key: keys[key] for key in keys.keys() & own.model_fields})
            gpu = replace(describe(f"cuda:{arch}", None), cold=cache == "cold")
            space = (trials := Trials(op, gpu, keys["tolerance"], template)).space(H100)
            pairs = ((r.candidate.config, r.outcome.median_ms) for r in found)
            yield replace(trials, timed=[pair for pair in pairs if space.holds(pair[0])])


def misses(samples: Sequence[Trials], profile: GpuProfile) -> np.ndarray:
    """The logarithm of each estimate over its time."""
    ratios = []
    for trials in samples:
        space = trials.space(profile)
        ratios += [space.estimate_ms(config) / ms for config, ms in trials.timed]
    return np.log(ratios)


def fit(samples: Sequence[Trials]) -> GpuProfile:
    def scaled(names: Sequence[str], logarithms: np.ndarray) -> GpuProfile:
        pairs = zip(names, np.exp(logarithms), strict=True)
        return H100._replace(**{name: getattr(H100, name) * float(by) for name, by in pairs})

    with multiprocessing.get_context("fork").Pool() as pool:

        def slopes(names: Sequence[str], at: np.ndarray) -> np.ndarray:
            profiles = [scaled(names, x) for x in (at, *(at + STEP * np.eye(len(at))))]
            here, *beside = pool.map(partial(misses, samples), profiles)
            return (np.array(beside) - here).T / STEP

        matters = slopes(H100._fields, np.zeros(len(H100))).any(0)
        names = [name for name, used in zip(H100._fields, matters, strict=True) if used]
        best = least_squares(
            lambda at: np.concatenate([misses(samples, scaled(names, at)), PULL * at]),
            np.zeros(len(names)),
            lambda at: np.vstack([slopes(names, at), PULL * np.eye(len(at))]),
            loss="soft_l1",
            f_scale=0.1,
            max_nfev=20,
        )
    return GpuProfile(*(float(f"{value:.3g}") for value in scaled(names, best.x)))


@click.command(help=__doc__)
@click.argument("logs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="A file of JSON.")
def main(logs: Sequence[Path], out: Path | None) -> None:
    samples = [trials for log in logs for trials in read_trials(log) if trials.timed]
    if not samples:
        raise click.UsageError("the logs hold no timed trial of a CUDA template")
    fitted = fit(samples)
    changed = {name: v for name, v in fitted._asdict().items() if v != getattr(H100, name)}
    if out:
        out.write_text(json.dumps(changed, indent=1) + "\n")
    for label, profile in ("before", H100), ("after", fitted):
        factors = np.exp(np.abs(misses(samples, profile)))
        print(f"{label}: the median of {len(factors)} estimates is {np.median(factors):.2f}× off")
    for name, value in changed.items():
        print(f"{name}: {getattr(H100, name):g} -> {value:g}")


if __name__ == "__main__":
    main()
