"""One variable kernel beside fixed ones, from a tenth to ten times the size that it is made for.

    python benchmarks/variable.py [WORKLOADS.yaml] [--only GLOB] [--factors 0.1 1 10]

Each figure is the variable kernel's time over that of a kernel fixed at that size. The two are
timed in turns. Each has the default config for its own size.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.core.machine import Target
from tunecli.core.settings import Settings
from tunecli.measure import trial
from tunecli.ops.workload import Workload
from tunecli.spec.workloads import load_workloads
from tunecli.targets.backend import describe
from tunecli.tuning.plan import Plan

FACTORS = 0.1, 0.3, 1, 10  # of the input's elements
ROUNDS, ROUND_S = 9, 0.003


def default_kernel(workload: Workload, cpu: Target) -> tuple[str, Any]:
    plan = Plan(workload, cpu, Settings())
    candidate = plan.defaults[0]
    return candidate.template, plan.job.backend.kernel(trial.compiled(plan.job, candidate), cpu)


def call_of(kernel: Any, arrays: dict[str, np.ndarray]) -> Callable[[], Any]:
    bound = kernel.bind(**{t.name: arrays[t.name] for t in kernel.signature.constants})
    inputs = [arrays[t.name] for t in kernel.signature.variables]
    out = bound(*inputs)
    return lambda: bound(*inputs, out=out)


def seconds(call: Callable[[], Any], count: int) -> float:
    call()
    started = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - started) / count


def ratio(variable: Callable[[], Any], fixed: Callable[[], Any]) -> float:
    count = max(1, int(ROUND_S / seconds(fixed, 1)))
    return statistics.median(
        seconds(variable, count) / seconds(fixed, count) for _ in range(ROUNDS)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--only", default="*")
    parser.add_argument("--factors", nargs="+", type=float, default=FACTORS)
    options, cpu = parser.parse_args(), describe("x86", None)
    print(f"{'workload':24}{'template':16}" + "".join(f"{n:>7g}" for n in options.factors))
    for workload in load_workloads([options.file]):
        if not fnmatch(workload.name, options.only):
            continue
        (template, variable), ratios = default_kernel(workload, cpu), []
        for factor in options.factors:
            op = workload.op.at(workload.op.scaled(factor))
            arrays = op.test_inputs(np.random.default_rng(0), signed=True)
            _, fixed = default_kernel(replace(workload, op=op), cpu)
            ratios.append(ratio(call_of(variable, arrays), call_of(fixed, arrays)))
        print(f"{workload.name:24}{template:16}" + "".join(f"{r:7.2f}" for r in ratios), flush=True)


if __name__ == "__main__":
    main()
