"""Whole networks through the PyTorch bridge, beside PyTorch, ONNX Runtime and OpenVINO.

    python benchmarks/models.py --time 60s

For each network: write its workloads, tune, export, then time all four in turns, each in its own
process. The log is kept in --folder, so a second run goes on from the first; `--time 0` only times.
"""

import argparse
import statistics
import subprocess
import sys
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

NAMES = ("r3d_18", "unet3d", "resnet18")
TOLERANCE = 1e-4  # of a whole network, against PyTorch's plain layers
ROUNDS = 7
TURN_MS = 100

_calls = []  # in a worker: the ways in which it runs the network


def prepare(name, folder):
    """Write the workloads, the ONNX model, the input and the expected output."""
    import torch
    from models_networks import network

    import tunecli.torch

    model, x = network(name)
    tunecli.torch.workloads(model, x, folder / "workloads.yaml")
    with torch.no_grad():
        np.savez(folder / "case.npz", x=x, y=model(x))
    torch.onnx.export(
        model, (x,), folder / "model.onnx", input_names=["x"], output_names=["y"], dynamo=False
    )


def _bridged(name, folder):
    import torch
    from models_networks import network

    import tunecli.torch

    model, x = network(name)
    fast = tunecli.torch.accelerate(model, x, folder / "kernels")
    assert not fast.untuned, fast.untuned
    return [torch.inference_mode()(lambda: fast(x))]


def _pytorch(name):
    """Channels last with batch norm folded; and frozen, which packs the weights for oneDNN."""
    import torch
    from models_networks import network
    from torch.fx.experimental.optimization import fuse

    model, x = network(name)
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    folded, x_last = fuse(model).to(memory_format=last), x.contiguous(memory_format=last)
    frozen = torch.jit.optimize_for_inference(torch.jit.trace(model, x))
    return [lambda: folded(x_last), lambda: frozen(x)]


def _onnx(peer, folder, case, target):
    x, y = (aligned(Tensor(key, case[key].shape, "float32")) for key in "xy")
    x[...] = case["x"]
    model = (folder / "model.onnx").read_bytes()
    run = peer.library().compile_model(model, {"x": x}, {"y": y}, target)
    return [lambda: (run(), y)[1]]


def enter(who, name, folder, target):
    """Keep the fastest way, and give the largest error."""
    case = np.load(folder / "case.npz")
    if who == "tunecli":
        _calls[:] = _bridged(name, folder)
    else:
        _calls[:] = _pytorch(name) if who == "torch" else _onnx(PEERS[who], folder, case, target)
    errors = [np.linalg.norm(np.asarray(call()) - case["y"]) for call in _calls]
    _calls[:] = [min(_calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=3)))]
    return float(max(errors) / np.linalg.norm(case["y"]))


def turn():
    """Milliseconds of each call but the first."""
    samples = []
    while len(samples) < 2 or sum(samples) < TURN_MS:
        samples.append(timeit.timeit(_calls[0], number=1) * 1e3)
    return samples[1:]


def tunecli_command(*arguments):
    subprocess.run([sys.executable, "-m", "tunecli", *arguments], check=True, stdout=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--time", default="60s", help="of tuning, for each network")
    parser.add_argument("--cache", choices=["warm", "cold"], help="default: as the bridge says")
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    options = parser.parse_args()
    flags = [
        "--log",
        options.folder / "tuning.jsonl",
        *["--cache", options.cache] * bool(options.cache),
    ]
    print(f"| network | tunecli | {' | '.join(PEERS)} | ratio | error |")
    print("| --- |" + " ---: |" * (len(PEERS) + 3), flush=True)
    with Arena() as arena:
        target = arena.alone(arena.add(Worker(["torch"])), describe, "x86", None)
        runners = {"tunecli": arena.add(Worker())}
        for who, peer in PEERS.items():
            set_up = [(contenders.start_peer, peer, target)]
            runners[who] = arena.add(Worker(peer.blocked, peer.environment(target), set_up))
        for name in options.networks:
            folder = options.folder / name
            arena.alone(runners["torch"], prepare, name, folder)
            spec = folder / "workloads.yaml"
            if options.time != "0":
                tunecli_command("tune", spec, "--time", options.time, *flags)
            tunecli_command("export", spec, "--out", folder / "kernels", *flags)
            errors = {w: arena.alone(r, enter, w, name, folder, target) for w, r in runners.items()}
            if max(errors.values()) > TOLERANCE:
                sys.exit(f"{name}: an output is wrong: {errors}")
            samples = {who: [] for who in runners}
            for _ in range(ROUNDS):
                for who, runner in runners.items():
                    samples[who] += arena.alone(runner, turn)
            ours, *theirs = times = list(map(statistics.median, samples.values()))
            cells = [name, *(f"{ms:.3g} ms" for ms in times), f"{min(theirs) / ours:.2f}×"]
            print(f"| {' | '.join(cells)} | {errors['tunecli']:.0e} |", flush=True)


if __name__ == "__main__":
    import models  # workers find its functions by this name

    models.main()
