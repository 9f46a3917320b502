"""Tune each workload of a file for the same time, then time it beside the peers.

    python benchmarks/scoreboard.py workloads/scoreboard.yaml --time 30s

Prints a Markdown table. The log and the results stay in --out, and a workload that the log
already holds is not tuned again, so a run that was cut short goes on.
"""

import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import click

from tunecli.core.log import read_records
from tunecli.spec.workloads import load_workloads, select

PEERS = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "ncnn": "ncnn"}


def tunecli(*args: object) -> None:
    subprocess.run([sys.executable, "-m", "tunecli", *map(str, args)], stdout=sys.stderr)


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(results: list[dict]) -> str:
    def ms(timing: dict) -> str:
        return f"{timing['median_ms']:.3g}" if timing.get("median_ms") else "–"

    lines = [row("Workload", "tunecli", *PEERS.values(), "Ratio", "Template")]
    lines.append(row("---", *["---:"] * (len(PEERS) + 2), "---"))
    for name, members in itertools.groupby(results, lambda r: r["name"].partition(".")[0]):
        group = list(members)
        ratios = [result["ratio"] for result in group if "ratio" in result]
        mean = f"**{statistics.geometric_mean(ratios):.2f}×**" if ratios else ""
        lines.append(row(f"**{name}**", *[""] * (len(PEERS) + 1), mean, ""))
        for r in group:
            peers = [ms(r.get("peers", {}).get(peer, {})) for peer in PEERS]
            ratio = f"{r['ratio']:.2f}×" if "ratio" in r else "–"
            template = r.get("template", "").partition(".")[2]
            lines.append(row(r["name"].partition(".")[2], ms(r), *peers, ratio, template))
    return "\n".join(lines)


@click.command()
@click.argument("spec", type=Path)
@click.option("--time", default="30s", show_default=True, help="Of tuning, for each workload.")
@click.option("--only", multiple=True)
@click.option("--target", default="x86")
@click.option("--out", type=Path, default="build/scoreboard", show_default=True)
def main(spec: Path, time: str, only: tuple[str, ...], target: str, out: Path) -> None:
    stem = f"{spec.stem}-{target.replace(':', '-')}"
    log, results = out / f"{stem}.jsonl", out / f"{stem}.json"
    common = spec, "--log", log, "--target", target
    workloads, logged = select(load_workloads([spec]), only), read_records(log)
    for workload in workloads:
        if not any(record.kind == "best" for record in logged.get(workload.key, ())):
            tunecli("tune", *common, "--only", workload.name, "--time", time)
    names = [word for workload in workloads for word in ("--only", workload.name)]
    tunecli(
        "bench", *common, *names, "--against", ",".join(PEERS), "--processes", 1, "--json", results
    )
    click.echo(table(json.loads(results.read_text())["results"]))


if __name__ == "__main__":
    main()
