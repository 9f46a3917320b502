"""Run the GPU tests, tune SPEC or a cut of the scoreboard, and time it beside PyTorch.

Needs a GPU, the cuda and dev extras, and torch's CUDA build. Writes into --out: the workloads,
tuning.jsonl, bench.json and table.md.
"""

import json
import statistics
import subprocess
import sys
import time
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import click
import yaml

ROOT = Path(__file__).parents[1]
DTYPES = ("float32", "float16")


def class_of(entry: dict) -> str:
    return entry["name"].rpartition(".")[0] or entry["name"]


def cut(every: int) -> list[dict]:
    """The first convolution of each class and every so many after it, in both types."""
    listed = yaml.safe_load((ROOT / "workloads" / "scoreboard.yaml").read_text())["workloads"]
    classes = [list(found) for _, found in groupby(listed, class_of)]
    chosen = [w for found in classes for w in found[::every] if w["op"].startswith("conv")]
    return [
        w | {"name": f"{dtype}.{w['name']}", "dtype": dtype} for dtype in DTYPES for w in chosen
    ]


def run(*words: object) -> int:
    started = time.monotonic()
    status = subprocess.run([sys.executable, "-m", *map(str, words)], cwd=ROOT).returncode
    print(
        f"{words[0]} {words[1]}: exit {status} after {time.monotonic() - started:.0f} s", flush=True
    )
    return status


@cache
def copy_ms(size: int) -> float:
    """To read half so many bytes and write the other half: by the driver, or a faster kernel."""
    from tunecli.core.records import Candidate
    from tunecli.measure import trial
    from tunecli.ops.tensor.movement import Pad
    from tunecli.runtime.cuda import DeviceArray
    from tunecli.runtime.cuda_driver import driver
    from tunecli.targets.backend import describe

    op = Pad(op="pad", input=(max(1, size // 8 // 1024), 1024), padding=0)
    job = trial.Job(op, op.key, 0.0, describe("cuda", None))
    x, y = (DeviceArray(op.input, op.dtype) for _ in range(2))
    calls = [partial(driver().cuMemcpyDtoDAsync, y.data_ptr(), x.data_ptr(), x.nbytes, 0)]
    for run, rows in (4, 1), (4, 2), (1, 8):
        config = {"run": run, "axis": -1, "rows": rows, "threads": 256, "unroll": 1, "fuse": True}
        kernel = job.backend.kernel(
            trial.compiled(job, Candidate("cuda.generic", config)), job.target
        )
        calls.append(partial(kernel.bind(), x, out=y))
    return min(statistics.median(trial.time_call(job, call, 3)) for call in calls)


def table(results: list[dict], copies: bool) -> str:
    def micros(timing: dict) -> str:
        return f"{timing['median_ms'] * 1e3:.1f}" if "median_ms" in timing else timing["status"]

    lines = ["| Workload | tunecli, µs | PyTorch, µs | Ratio | TF32, µs | Copy, µs | Template |"]
    lines.append("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
    for name, members in groupby(results, class_of):
        ratios = []
        for result in members:
            peers = result.get("peers", {})
            strict, tf32 = (peers.get(peer, {"status": ""}) for peer in ("torch", "torch_tf32"))
            ratios += [result["ratio"]] if "ratio" in result else []
            ratio = f"{result['ratio']:.2f}" if "ratio" in result else ""
            copy = f"{copy_ms(result['bytes']) * 1e3:.1f}" if copies else ""
            cells = (
                *map(micros, (result, strict)),
                ratio,
                micros(tf32),
                copy,
                result.get("template", ""),
            )
            lines.append(f"| {result['name']} | {' | '.join(cells)} |")
        if ratios:
            lines.append(f"| **{name}** | | | **{statistics.geometric_mean(ratios):.2f}** | | | |")
    return "\n".join(lines) + "\n"


@click.command(help=__doc__)
@click.argument("spec", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="gpu-results")
@click.option("--every", type=click.IntRange(1), default=3, help="1 takes the whole scoreboard.")
@click.option(
    "--trials", type=click.IntRange(0), default=20, help="For each workload; 0 tunes none."
)
@click.option("--tests/--no-tests", default=True)
@click.option("--copies", is_flag=True, help="Also time a copy of each workload's bytes.")
def main(spec: Path | None, out: Path, every: int, trials: int, tests: bool, copies: bool) -> None:
    out = out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    timings = out / "bench.json"
    if not spec:
        (spec := out / "workloads.yaml").write_text(yaml.safe_dump({"workloads": cut(every)}))
    timings.unlink(missing_ok=True)
    common = spec.absolute(), "--target", "cuda", "--log", out / "tuning.jsonl"
    statuses = []
    if tests:
        statuses.append(
            run("pytest", "tests/templates/cuda", "-q", "-n", "auto", "--maxprocesses", 12)
        )
    if trials:
        statuses.append(run("tunecli", "tune", *common, "--trials", trials))
    beside = "--against", "torch", "--processes", 1, "--json", timings
    statuses.append(run("tunecli", "bench", *common, *beside))
    if timings.exists():
        results = json.loads(timings.read_text())["results"]
        (out / "table.md").write_text(table(results, copies), "utf-8")
        print(f"wrote {out / 'table.md'}")
    sys.exit(max(map(bool, statuses)))


if __name__ == "__main__":
    main()
