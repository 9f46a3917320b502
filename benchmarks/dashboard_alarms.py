"""How often the dashboard catches a slowdown, and how often it cries wolf.

    python benchmarks/dashboard_alarms.py                       # on synthetic noise
    python benchmarks/dashboard_alarms.py FOLDER [--record 30]  # on real runs

FOLDER holds `bench --json` files of one build, so every alarm on them is false. `--record` first
adds so many runs of nightly.yaml. A slowdown is injected by scaling one workload's real times.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from synthetic_nights import false_alarms, is_caught, noisy_nights

from tunecli.report.dashboard.history import read_archive

NIGHTS = 30  # before the slowdown
MORNINGS = 5  # of each history, on which false alarms are counted
SLOWDOWNS = [(1.25, 1), (1.15, 3)]  # each factor, and the runs within which it must show
NOISES = {
    "5%, one workload alone": {"workloads": 1},
    "5%, five workloads, with witnesses": {"workloads": 5, "witnesses": True},
    "the same, but 4% of it shared": {
        "workloads": 5, "witnesses": True, "own": 0.03, "shared": 0.04
    },
    "5%, five workloads, harmless new configs on 15% of nights": {"workloads": 5, "retuned": 0.15},
}  # fmt: skip


def record(folder: Path, runs: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    bench = [sys.executable, "-m", "tunecli", "bench", Path(__file__).with_name("nightly.yaml")]
    bench += ["--processes", "1", "--against", "onnxruntime"]
    for _ in range(runs):
        subprocess.run([*bench, "--json", folder / f"{time.time_ns()}.json"], check=True)


def measure(label: str, histories: list) -> None:
    """Each history has its slowdown in another workload, and its last mornings judged without."""
    print(label)
    for factor, runs in SLOWDOWNS:
        for new_kernel in (True, False):
            caught = sum(
                is_caught(nights, number % len(nights[0]), factor, runs, new_kernel)
                for number, nights in enumerate(histories)
            )
            kernel = "another config" if new_kernel else "the same kernel"
            print(f"  {factor - 1:.0%} within {runs} runs, {kernel}: {caught} of {len(histories)}")
    mornings = [nights[: len(nights) - back] for nights in histories for back in range(MORNINGS)]
    alarms, judged = sum(map(false_alarms, mornings)), sum(len(nights[0]) for nights in mornings)
    print(f"  false alarms: {alarms} of {judged} workload-nights", flush=True)


def measure_real(folder: Path, histories: int, rng: np.random.Generator) -> None:
    tracks = read_archive(folder).tracks
    nights = list(zip(*(track.timed for track in tracks), strict=True))
    for track in tracks:
        medians, lows = np.log([point.median_ms for point in track.timed]), track.logs
        print(f"{track.name}: log medians scatter by {medians.std():.3f}, lows by {lows.std():.3f}")
    alarms = sum(false_alarms(nights[:count]) for count in range(2, len(nights) + 1))
    judged = (len(nights) - 1) * len(tracks)
    print(f"false alarms, run by run as recorded: {alarms} of {judged} workload-nights")
    # Each run is the last one once for each workload. Turning the circle keeps busy spells whole.
    turned = [nights[start:] + nights[:start] for start in range(len(nights)) for _ in tracks]
    measure("the runs in a circle, from every start", turned)
    orders = (rng.permutation(len(nights)) for _ in range(histories))
    measure("the runs shuffled", [[nights[run] for run in order] for order in orders])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--record", type=int, default=0, metavar="RUNS")
    parser.add_argument("--histories", type=int, default=300)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    if options.folder:
        if options.record:
            record(options.folder, options.record)
        measure_real(options.folder, options.histories, rng)
        return
    for label, noise in NOISES.items():
        measure(label, [noisy_nights(rng, NIGHTS + 3, **noise) for _ in range(options.histories)])


if __name__ == "__main__":
    main()
