"""What the guard costs on x86: on ordinary data, on masked data and on the worst.

    python benchmarks/guard_cost.py workloads/scoreboard.yaml

Each workload's default config runs with and without the guard, in turns. Times are the least
processor time of one thread, which other work on the machine disturbs little.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from tunecli.core.records import HEADROOM
from tunecli.ops.base import Op
from tunecli.ops.conv.forward import AnyConv
from tunecli.spec.workloads import load_workloads
from tunecli.targets.backend import backend_for, describe
from tunecli.templates import templates
from tunecli.templates.x86.winograd.tiles import Winograd

NAN_SHARES = 0.003, 0.01, 1  # of the pixels
MEASURE_S = 0.15


def least_ms(*calls: Callable[[], Any]) -> list[float]:
    best, turns, end = [math.inf] * len(calls), 0, time.thread_time() + MEASURE_S
    while (turns := turns + 1) <= 3 or time.thread_time() < end:
        for index, call in enumerate(calls):
            started = time.thread_time()
            call()
            best[index] = min(best[index], (time.thread_time() - started) * 1e3)
    return best


def both_kernels(op: Op) -> tuple[Any, Any] | None:
    """The default with its guard and without. None if it has none."""
    cpu, backend = describe("x86", 1), backend_for("x86")
    spaces = {
        template: template.space(op, cpu, HEADROOM * op.default_tolerance())
        for template in templates("x86").values()
        if not template.fallback and not template.declines(op, cpu)
    }
    template, space = min(spaces.items(), key=lambda pair: pair[1].estimate_ms(pair[1].default))
    guarded = template.build(op, cpu, space.default)
    with patch.object(Winograd, "guard", None):
        bare = template.build(op, cpu, space.default)
    if guarded.signature == bare.signature:
        return None
    return tuple(backend.kernel(backend.compile(program, cpu), cpu) for program in (guarded, bare))


def pytorch_call(op: AnyConv, x: np.ndarray) -> Callable[[], Any]:
    """The same layer on the same memory, without its bias and activation."""
    kind = getattr(torch.nn, f"Conv{'Transpose' * op.transposed}{op.rank}d")
    groups, out_channels = op.grouping()
    keys = {"dilation": op.dilation, "groups": groups, "bias": False}
    padding = [window.before for window in op.windows]
    layer = kind(op.channels, out_channels, op.kernel, op.stride, padding, **keys)
    if op.layout.endswith("C"):
        layer.weight.data = layer.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
    return partial(
        layer.requires_grad_(False), torch.from_numpy(x).movedim(op.layout.index("C"), 1)
    )


def measure(op: Op, kernels: tuple[Any, Any]) -> dict[str, float]:
    rng = np.random.default_rng(0)
    arrays, (output,) = op.test_inputs(rng, signed=True), op.outputs()
    x, out = arrays.pop(op.inputs()[0].name), np.empty(output.shape, output.dtype)
    guarded, bare = (partial(kernel.bind(**arrays), out=out) for kernel in kernels)
    masked = x * (np.arange(x.shape[-2]) < x.shape[-2] // 2)[:, None]
    ours, without, on_mask = least_ms(
        partial(guarded, x), partial(bare, x), partial(guarded, masked)
    )
    found = {"guarded / bare": ours / without, "half masked / whole": on_mask / ours}
    if isinstance(op, AnyConv):
        pixels = rng.random([1 if c == "C" else n for c, n in zip(op.layout, x.shape, strict=True)])
        spoiled = [np.where(pixels < share, np.nan, x) for share in NAN_SHARES]
        theirs, *times = least_ms(pytorch_call(op, x), *(partial(guarded, y) for y in spoiled))
        found["worst NaN / PyTorch"] = max(times) / theirs
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("specs", nargs="+", type=Path)
    workloads, costs = load_workloads(parser.parse_args().specs), []
    torch.set_num_threads(1)
    for workload in workloads:
        if kernels := both_kernels(workload.op):
            found = measure(workload.op, kernels)
            costs.append(found["guarded / bare"])
            print(f"{workload.name:32}", *(f"{k} {v:.3f} " for k, v in found.items()), flush=True)
    overall = statistics.geometric_mean(costs + [1] * (len(workloads) - len(costs)))
    print(f"{len(costs)} of {len(workloads)} are guarded; geometric mean of all: {overall:.3f}")


if __name__ == "__main__":
    main()
