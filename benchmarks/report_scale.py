"""Time `report` on 100,000 trials and `dashboard` on 1,000 runs of 50 workloads, all synthetic.

    python benchmarks/report_scale.py [FOLDER]

The inputs are kept in FOLDER for the next time. With chromium on PATH, the site is timed too.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from synthetic_runs import search, write_history, write_log

NAMES = [f"layer{number}" for number in range(50)]
TRIALS, RUNS, SAMPLES = 100_000, 1000, 150  # samples of each timing, as `bench --json` takes
# Runs an action in the page, and gives the milliseconds until the frame after its effects.
UNTIL_PAINTED = """async (action) => {
  const started = performance.now();
  new Function(action)();
  await new Promise((done) => setTimeout(() => requestAnimationFrame(() => setTimeout(done))));
  return performance.now() - started;
}"""


def make_inputs(folder: Path) -> None:
    if not (folder / "tuning.jsonl").exists():
        rng = random.Random(0)
        for name in NAMES:
            write_log(folder / "tuning.jsonl", *search(name, TRIALS // len(NAMES), rng))
    if not (folder / "history").exists():
        write_history(folder / "history", RUNS, NAMES, SAMPLES)


def time_command(folder: Path, arguments: str) -> None:
    started, command = time.perf_counter(), [sys.executable, "-m", "tunecli", *arguments.split()]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tunecli {arguments} failed")
    seconds = time.perf_counter() - started
    cost = f"{usage.ru_utime + usage.ru_stime:5.2f} s of CPU, {usage.ru_maxrss / 1024:5.0f} MiB"
    print(f"tunecli {arguments:36} {seconds:5.2f} s, {cost}", flush=True)


def time_site(page_file: Path, chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        started = time.perf_counter()
        page.goto(page_file.as_uri())
        page.wait_for_selector("#trend .point")
        print(f"first plot: {time.perf_counter() - started:.2f} s")
        actions = {
            "opening a workload": "document.querySelectorAll('summary')[%d].click()",
            "filtering": "go({search: 'layer%d'})",
        }
        for label, action in actions.items():
            times = [page.evaluate(UNTIL_PAINTED, action % number) for number in range(1, 10)]
            print(f"{label}: {statistics.median(times):.0f} ms, at most {max(times):.0f} ms")


def main(folder: Path) -> None:
    make_inputs(folder)
    for form in ("table", "csv", "markdown", "json", "html"):
        time_command(folder, f"report --format {form}")
    time_command(folder, "dashboard history --out site")
    if chromium := shutil.which("chromium"):
        time_site(folder / "site" / "index.html", chromium)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch).resolve())
