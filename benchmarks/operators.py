"""Time the `move.*` workloads of operators.yaml against a copy of the same bytes.

    python benchmarks/operators.py LOG [GLOB]

The copy reads half of a workload's bytes and writes the other half. It is the fastest of NumPy's
and of a vectorised kernel on one thread and on all, and is timed in turn with the workload. The
last column leaves NumPy's out, so that both sides pay for the same call.
"""

import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would spin beside the kernels

import statistics

import numpy as np

from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.measure import trial
from tunecli.ops.tensor.movement import Pad
from tunecli.spec.workloads import load_workloads, select
from tunecli.targets.backend import describe
from tunecli.tuning.plan import make_plans

ROUNDS, TURN_MS, LINE = 5, 3, 1024


def checked_call(job, candidate):
    tests = trial.fixture(job)
    calls = tests.calls(job.backend.kernel(trial.compiled(job, candidate), job.target))
    assert tests.check(calls).status == "ok"
    return calls[0]


def copies(size, target):
    """Calls that each move `size` bytes."""
    op = Pad(op="pad", input=(max(1, round(size / 8 / LINE)), LINE), padding=0)
    job = trial.Job(op, op.key, 0.0, target)
    source, copy = (np.ones(op.input, np.float32) for _ in range(2))
    yield lambda: np.copyto(copy, source)
    for parallel in True, False:
        for align in True, False:
            config = {"unroll": 2, "align": align, "parallel": parallel}
            yield checked_call(job, Candidate("x86.movement", config))


def warm_ms(job, call):
    """The L3 cache takes many calls to give up the previous turn's tensors."""
    trial.time_call(job, call, TURN_MS)
    return statistics.median(trial.time_call(job, call, TURN_MS))


def main(log, glob="move.*"):
    target = describe("x86", None)
    workloads = select(load_workloads([Path(__file__).with_suffix(".yaml")]), (glob,))
    print("| Workload | MB | µs | Copy, µs | Share of the copy's speed | Of the kernel's |")
    print("|---|--:|--:|--:|--:|--:|")
    for plan in make_plans(workloads, target, Settings(log=Path(log))):
        size = plan.workload.op.moved_bytes()
        calls = [checked_call(plan.job, plan.choices()[0]), *copies(size, target)]
        rounds = [[warm_ms(plan.job, call) for call in calls] for _ in range(ROUNDS)]
        ours, *others = np.median(rounds, 0) * 1e3
        times = f"{size / 1e6:.2f} | {ours:.1f} | {min(others):.1f}"
        shares = f"{min(others) / ours:.0%} | {min(others[1:]) / ours:.0%}"
        print(f"| {plan.workload.name} | {times} | {shares} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
