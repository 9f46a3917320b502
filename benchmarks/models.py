"""Whole networks, untuned, beside OpenVINO, ONNX Runtime and Inductor with freezing.

    python benchmarks/models.py [NETWORK…] [--without inductor] [--json models.json]

Each contender runs in a process of its own, in turns, and only one is awake at a time. Every output
is compared with eager PyTorch's. The ratios are over the fastest rival that computes in float32.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np

from tunecli.bench import contenders
from tunecli.bench.arena import Arena
from tunecli.core.tensors import Tensor
from tunecli.measure.worker import Worker
from tunecli.peers import PEERS
from tunecli.peers.base import aligned
from tunecli.targets.backend import describe

OURS = "torch.compile", "export"
RIVALS = "openvino", "onnxruntime", "inductor"
OWN_PRECISION = "openvino default"  # bfloat16, where the CPU has it
TOLERANCE = 1e-4
TURN_MS, SECONDS_EACH, LEAST_ROUNDS, MOST_ROUNDS = 100, 2, 3, 9

_call = None  # in a worker: runs the network, and gives its output


def _logits(output):
    return getattr(output, "logits", output)


def prepare(name, folder):
    """Write the ONNX model, the input and the expected output."""
    import torch
    from models_networks import network

    model, x = network(name)
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(model, (x,), folder / "model.onnx", dynamo=False, **names)
        np.savez(folder / "case.npz", x=x, y=_logits(model(x)))


def _compiled(who, name):
    import torch
    from models_networks import network

    model, x = network(name)
    if who == "inductor":
        fast = torch.compile(model, options={"freezing": True})
    else:
        fast = torch.compile(model, backend="tunecli")
    torch.set_grad_enabled(False)
    return lambda: _logits(fast(x))


def _exported(folder, x):
    import tunecli

    command = "export", folder / "model.onnx", "--out", folder / "fast"
    subprocess.run([sys.executable, "-m", "tunecli", *command], check=True)
    model = tunecli.load(folder / "fast")["model"]
    return lambda: model.run(None, {"x": x})[0]


def _peer(who, folder, case, target):
    x, y = (aligned(Tensor(key, case[key].shape, "float32")) for key in "xy")
    x[...] = case["x"]
    library, model = PEERS[who.split()[0]].library(), (folder / "model.onnx").read_bytes()
    if who == OWN_PRECISION:
        compiled = library.openvino.Core().compile_model(folder / "model.onnx", "CPU")
        return lambda: compiled(x, share_inputs=True, share_outputs=True)[0]
    run = library.compile_model(model, {"x": x}, {"y": y}, target)
    return lambda: (run(), y)[1]


def enter(who, name, folder, target):
    """Gives the seconds until the first result, and the error."""
    global _call
    case = dict(np.load(folder / "case.npz"))
    if who in ("torch.compile", "inductor"):
        _call = _compiled(who, name)
    else:
        _call = (
            _exported(folder, case["x"]) if who == "export" else _peer(who, folder, case, target)
        )
    started = time.perf_counter()
    _call()
    first_s = time.perf_counter() - started
    error = np.linalg.norm(np.asarray(_call()) - case["y"]) / np.linalg.norm(case["y"])
    return first_s, float(error)


def turn():
    """Milliseconds of some calls. A short first call only warms the caches."""
    samples = []
    while sum(samples) < TURN_MS or (len(samples) < 2 and samples[0] < 5 * TURN_MS):
        samples.append(timeit.timeit(_call, number=1) * 1e3)
    return samples[1:] or samples


def _worker(who, target):
    if not (peer := PEERS.get(who.split()[0])):
        return Worker()
    return Worker(peer.blocked, peer.environment(target), [(contenders.start_peer, peer, target)])


def measure(name, folder, names, target):
    """By contender: its median time, its error and its first call."""
    with Arena() as arena:
        if not (folder / "case.npz").exists():
            arena.alone(arena.add(Worker()), prepare, name, folder)
        workers = {who: arena.add(_worker(who, target)) for who in names}
        entered = {w: arena.alone(workers[w], enter, w, name, folder, target) for w in names}
        if wrong := [w for w in names if w != OWN_PRECISION and not entered[w][1] < TOLERANCE]:
            sys.exit(f"{name}: the output of {', '.join(wrong)} is wrong: {entered}")
        samples = {who: [] for who in names}
        end = time.monotonic() + SECONDS_EACH * len(names)
        for finished in range(MOST_ROUNDS):
            if finished >= LEAST_ROUNDS and time.monotonic() > end:
                break
            for who, worker in workers.items():
                samples[who] += arena.alone(worker, turn)
    return {
        who: {"ms": statistics.median(samples[who]), "first_s": first_s, "error": error}
        for who, (first_s, error) in entered.items()
    }


def main():
    from models_networks import NETWORKS

    everyone = [*OURS, *RIVALS, OWN_PRECISION]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help="or any of timm's")
    parser.add_argument("--without", action="append", default=[], choices=everyone)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    with Arena() as arena:
        target = arena.alone(arena.add(Worker(["torch"])), describe, "x86", None)
    if "avx512bf16" not in target.features:
        options.without.append(OWN_PRECISION)
    names = [who for who in everyone if who not in options.without]
    print(f"| network | {' | '.join(names)} |\n| --- |" + " ---: |" * len(names), flush=True)
    results = {}
    for name in options.networks:
        results[name] = found = measure(name, options.folder / name, names, target)
        best_ms = min(found[who]["ms"] for who in RIVALS if who in found)
        cells = {who: f"{own['ms']:.4g} ms" for who, own in found.items()}
        cells |= {w: f"{cells[w]}, {best_ms / found[w]['ms']:.2f}×" for w in OURS if w in found}
        if OWN_PRECISION in found:
            cells[OWN_PRECISION] += f", error {found[OWN_PRECISION]['error']:.0e}"
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)
        if options.json:
            options.json.write_text(json.dumps({"cpu": target.machine.arch, "networks": results}))


if __name__ == "__main__":
    import models  # workers find its functions by this name

    models.main()
