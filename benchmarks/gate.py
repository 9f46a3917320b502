"""How often the regression gate cries wolf, and how often it catches a 15% slowdown.

    python benchmarks/gate.py [--busy] [--slowdown] [--runs 5]

Each run is one `bench --baseline` of 20 workloads in fresh processes, against an export of the
same build. Without a slowdown, every two runs are also put through `compare`. A false alarm is
judged as if its workload were the only one, where the gate is quickest to raise it.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from tunecli.bench.baseline import Baseline
from tunecli.bench.run import bench
from tunecli.commands.export import export
from tunecli.core.results import write_results
from tunecli.core.settings import Settings
from tunecli.report.regression.verdicts import judge
from tunecli.spec.workloads import workload_from

LAYER = {"op": "conv2d", "layout": "NHWC", "kernel": 3, "padding": 1}
KERNELS = [
    LAYER | {"name": "dense", "input": [1, 28, 28, 64], "out_channels": 128},
    LAYER | {"name": "strided", "input": [1, 56, 56, 32], "out_channels": 64, "stride": 2},
    LAYER | {"name": "depthwise", "input": [1, 56, 56, 128], "out_channels": 128, "groups": 128},
    {"name": "matmul", "op": "matmul", "m": 256, "n": 256, "k": 256},
]
COPIES = 5
PROCESSES = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--busy", action="store_true", help="beside a process that only spins")
    parser.add_argument("--slowdown", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for each run's results")
    options = parser.parse_args()
    kernels = list(map(workload_from, KERNELS))
    workloads = [replace(w, name=f"{w.name}.{copy}") for copy in range(COPIES) for w in kernels]
    runs, paired = [], Counter()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = Settings(threads=options.threads, log=folder / "none.jsonl")
        export(kernels, settings, folder)
        baseline = Baseline(folder, settings.threshold)
        if options.slowdown:
            plugin = Path(__file__).with_name("gate_slowdown.py")
            settings = settings.model_copy(update={"plugins": (plugin,)})
        if options.busy:
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        for _ in range(options.runs):
            runs.append(run := bench(workloads, settings, baseline=baseline, processes=PROCESSES))
            alone = [run.model_copy(update={"results": [result]}) for result in run.results]
            for part in [run] if options.slowdown else alone:
                baseline.compare(part)
            paired.update(result.verdict for result in run.results)
            if options.keep:
                write_results(options.keep / f"{run.time}.json", run)
    print("bench --baseline:", dict(paired))
    if not options.slowdown:
        both = (zip(a.results, b.results, strict=True) for a, b in permutations(runs, 2))
        verdicts = (judge(*pair, settings.threshold, 1).verdict for pairs in both for pair in pairs)
        print("compare:", dict(Counter(verdicts)))


if __name__ == "__main__":
    main()
