"""Made-up logs and histories, for the tests and benchmarks of `report` and `dashboard`."""

import math
import random
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from pydantic_core import to_json

from tunecli.core.log import append
from tunecli.core.machine import Machine
from tunecli.core.records import Candidate, Outcome, Record

MACHINE = Machine("x86", "znver5", "Example CPU", 2, "0.27.0")
START = 1_790_000_000
PEERS = {"torch": 5.0, "onnxruntime": 7.0, "openvino": 5.5}
PARTS = [  # of a whole model
    {"name": "stem", "op": "conv2d", "ms": 3.0, "template": "x86.direct"},
    {"name": "body", "op": "conv2d", "ms": 5.0, "template": "x86.winograd"},
    {"name": "pick", "op": "TopK", "ms": 2.0, "host": True, "why": "no such operator"},
]
_CONV = {
    "op": "conv3d", "input": [1, 8, 28, 28, 128], "layout": "NDHWC", "out_channels": 128,
    "kernel": [3, 3, 3], "stride": [1, 1, 1], "dilation": [1, 1, 1], "groups": 1,
    "padding": [[1, 1], [1, 1], [1, 1]], "weight_layout": "DHWIO", "bias": True,
    "residual": False, "dtype": "float32", "weight_dtype": "float32", "out_dtype": "float32",
    "constant_weights": True, "tolerance": 1e-5,
}  # fmt: skip
_KNOBS = ("tile_d", "tile_h", "tile_w", "rows", "vectors", "block", "unroll", "order", "prefetch")


def record(
    ms=1.0, kind="trial", name="conv", template="x86.direct", config=None, count=1, status="ok",
    **fields,
):  # fmt: skip
    """One record of 2 GFLOP and 20 MB. Its config follows from `ms` unless given."""
    if status == "ok":
        seconds = {"build": 0.21, "check": 0.02, "time": 0.04}
        samples = tuple(round(ms * factor, 6) for factor in (0.98, 0.99, 1, 1.01, 1.02))
        outcome = Outcome("ok", samples, 2e-6, None, seconds, "5f1c09d2e7ab", 3 << 20)
    else:
        outcome = Outcome(status, message=f"Traceback:\nwhy it was {status}")
    candidate = Candidate(template, config or {"tile": ms})
    workload = {"name": name, **_CONV, "count": count}
    made = Record(
        kind, name, workload, 2 * 10**9, 2 * 10**7, MACHINE, "warm", candidate, "s1", outcome,
        START, 1.0,
    )  # fmt: skip
    return replace(made, **fields)


def write_log(path, *lines):
    append(path, *(line.to_json() if isinstance(line, Record) else line for line in lines))
    return path


def bench_line(result, time=START + 10**6):
    line = {"version": 1, "kind": "bench", "key": result["name"], "machine": vars(MACHINE)}
    roofline = {"gflops": 500, "gbytes_per_s": 50}
    result = {"key": result["name"]} | result
    return line | {"cache": "warm", "time": time, "roofline": roofline, "result": result}


def timing(ms, samples=3):
    spread = (ms * (0.98 + 0.04 / (samples - 1) * np.arange(samples))).round(4).tolist()
    return {"status": "ok", "median_ms": round(ms, 6), "samples_ms": spread}


def result(name, ms, samples=3, **fields):
    """With no time, a workload that failed."""
    return {
        "name": name,
        "op": "conv3d",
        **(timing(ms, samples) if ms else {"status": "wrong"}),
    } | fields


def write_run(path, results, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    run = {"version": 1, "machine": vars(MACHINE), "results": results} | fields
    path.write_bytes(to_json(run, indent=1))
    return path


def search(name, trials, rng):
    """The lines of a whole search, in which `rows` matters most, and `tile_w` next."""
    scale, found = rng.uniform(2, 9), []
    shared = {"name": name, "count": rng.randint(1, 4), "bytes": rng.randint(4, 200) * 10**6}
    for n in range(trials):
        template = rng.choice(["x86.direct", "x86.winograd", "x86.winograd"])
        config = {knob: rng.choice([1, 2, 4, 6]) for knob in _KNOBS}
        ms = scale * (1 + 3 / config["rows"]) * (1 + 1 / config["tile_w"]) * rng.uniform(1, 1.1)
        ms *= 0.4 if template == "x86.winograd" else 1
        status = rng.choices(["ok", "inaccurate", "timeout"], [30, 2, 1])[0] if n else "ok"
        found.append(
            record(
                ms, template=template, config=config, status=status, default=not n,
                time=START + n, elapsed_s=0.3 * (n + 1), effective=template == "x86.winograd",
                estimate_ms=ms * rng.uniform(0.5, 1), predicted_ms=ms * rng.uniform(0.9, 1.1),
                **shared,
            )
        )  # fmt: skip
    best = min(found, key=lambda trial: trial.outcome.median_ms or math.inf)
    ended = {"time": START + trials, "elapsed_s": 0.3 * trials + 1}
    ms = best.outcome.median_ms
    peers = {peer: timing(factor * ms * rng.uniform(0.7, 1)) for peer, factor in PEERS.items()}
    chosen = vars(best.candidate) | {"count": shared["count"]}
    return [
        *found,
        replace(found[0], kind="retime", **ended),
        replace(best, kind="best", rivals=("x86.direct", "x86.winograd"), **ended),
        bench_line(result(name, ms, peers=peers, **chosen)),
    ]


def write_history(folder, runs, names, samples=3, seed=0):
    """Runs with 3% noise, in which every third workload takes a step."""
    rng = random.Random(seed)
    scales = [rng.uniform(0.5, 9) for _ in names]
    steps = {i: rng.randrange(runs // 2, runs - runs // 8) for i in range(0, len(names), 3)}
    for run in range(runs):
        results = []
        for i, (name, scale) in enumerate(zip(names, scales, strict=True)):
            stepped, drift = run >= steps.get(i, runs), rng.lognormvariate(0, 0.03)
            ms = scale * drift * ((1.35, 0.75, 1.18)[i // 3 % 3] if stepped else 1)
            peers = {
                p: timing(f * scale * drift * rng.uniform(0.97, 1.03), samples)
                for p, f in PEERS.items()
            }
            config = dict.fromkeys(_KNOBS, 4) | {"rows": 6 if stepped else 4}
            chosen = {"template": "x86.winograd", "config": config, "source": "s1"}
            chosen |= dict.fromkeys(
                ["calibration_ms", "memory_calibration_ms"], [round(drift, 4)] * 15
            )
            results.append(result(name, ms, samples, peers=peers, **chosen))
        time = datetime.fromtimestamp(START + run * 86400, UTC).isoformat()
        write_run(folder / f"{run}.json", results, time=time, commit=f"{rng.getrandbits(160):040x}")
    return folder
