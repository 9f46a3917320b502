"""What one trial costs the coordinator and the scheduler, beside what it costs a host.

Start `dask scheduler` and `dask worker`, then: python benchmarks/cluster_cost.py ADDRESS
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the command line

from distributed import Client

from tunecli.core.settings import Settings
from tunecli.spec.workloads import load_workloads, select
from tunecli.tuning.run import tune

TRIALS, WARM_UP = 100, 10


def main(address: str) -> None:
    workloads = select(load_workloads(["workloads/scoreboard.yaml"]), ["dense.resnet_128"])
    marks, trials = [], []
    with Client(address) as client, tempfile.TemporaryDirectory() as folder:

        def observe(_everyone, _tuner, record) -> None:
            trials.extend([record] * (record.kind == "trial"))
            if record.kind == "trial" and len(trials) in (WARM_UP, TRIALS):
                scheduler_s = client.run_on_scheduler(time.process_time)
                marks.append(
                    (time.monotonic(), time.process_time(), time.thread_time(), scheduler_s)
                )

        settings = Settings(cluster=address, trials=TRIALS, log=Path(folder, "log.jsonl"))
        tune(workloads, settings, observe, time.monotonic())
    wall, coordinator, search, scheduler = (
        (last - first) * 1e3 / (TRIALS - WARM_UP) for first, last in zip(*marks, strict=True)
    )
    host = wall - search
    print(f"per trial, in ms: a host {host:.0f}, scheduler CPU {scheduler:.1f},")
    print(f"coordinator CPU {coordinator:.1f}, of which search and log {search:.1f}")
    print(f"hosts whose trials use up the coordinator's core: {host / coordinator:.0f}")
    print(f"hosts that are 80% busy, as they wait for the search: {host / search / 4:.0f}")


if __name__ == "__main__":
    main(sys.argv[1])
