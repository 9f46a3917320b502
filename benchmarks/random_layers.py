"""Draw plausible convolutions at random, as a workload file for `survey.py`.

python benchmarks/random_layers.py --seed 1 --count 200 > build/layers.yaml
"""

import math
import random
from typing import Any

import click
from pydantic import ValidationError

from tunecli.ops import operators
from tunecli.spec.writing import workloads_yaml

CHANNELS = [1, 2, 3, 4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 64, 80, 96, 128, 128, 144, 192, 256]
CHANNELS += [256, 320, 384, 512, 512, 640, 768, 960, 1024, 1280, 2048]
SIZES = {  # of a spatial axis, by rank
    1: [16, 50, 100, 249, 500, 1000, 3000, 8000, 16000, 48000],
    2: [4, 7, 8, 13, 14, 16, 20, 28, 32, 40, 56, 64, 75, 112, 128, 224, 300, 512],
    3: [4, 6, 8, 12, 14, 16, 24, 28, 32, 48, 64, 96],
}
KERNELS = {
    1: [1, 2, 3, 3, 3, 4, 5, 7, 9, 11, 15, 16, 31, 41, 64, 129],
    2: [1, 1, 1, 2, 3, 3, 3, 3, 3, 4, 5, 5, 7, 7, 9, 11, 16],
    3: [1, 1, 2, 3, 3, 3, 3, 5, 7],
}
LEAST_FLOPS, MOST_FLOPS, MOST_BYTES = 1e6, 1e9, 48 << 20


def draw(rng: random.Random) -> dict[str, Any]:
    """The keys of a layer, which may be invalid."""
    rank, transposed = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.2
    channels, out_channels, groups = rng.choice(CHANNELS), rng.choice(CHANNELS), 1
    if (kind := rng.random()) < 0.18:
        groups, out_channels = channels, channels * rng.choice([1, 1, 1, 1, 1, 2, 4])
    elif kind < 0.3:
        groups = math.gcd(channels, out_channels, rng.choice([2, 4, 8, 16, 32]))
    elif kind < 0.5:
        out_channels = channels
    side = rng.choice(KERNELS[rank])
    kernel, size = [side] * rank, [rng.choice(SIZES[rank])] * rank
    if rank > 1 and rng.random() < 0.15:
        kernel[rng.randrange(rank)] = 1
    if rank > 1 and rng.random() < 0.3:
        size[0] = rng.choice(SIZES[rank])
    strides = [2, 2, 2, 1, max(1, side // 2), side] if transposed else [1] * 6 + [2, 2, 2, side]
    stride = rng.choice(strides)
    dilation = rng.choice([1] * 12 + [2, 2, 3, 4, 8]) if stride == 1 < side else 1
    reaches = [(k - 1) * dilation + 1 for k in kernel]
    padding = [max(0, reach - stride + (not transposed)) // 2 for reach in reaches]
    batch, letters, last = rng.choice([1] * 6 + [2, 4, 8, 32]), "DHW"[-rank:], rng.random() < 0.5
    return {
        "op": f"conv{rank}d_transpose" if transposed else f"conv{rank}d",
        "layout": f"N{letters}C" if last else f"NC{letters}",
        "input": [batch, *size, channels] if last else [batch, channels, *size],
        "out_channels": out_channels,
        "groups": groups,
        "kernel": kernel,
        "stride": [min(stride, 2) if k == 1 else stride for k in kernel],
        "dilation": dilation,
        "padding": padding if rng.random() < 0.8 else 0,
        "bias": rng.random() < 0.7,
        "activation": rng.choice(["none", "relu"]),
    }


def is_plausible(keys: dict[str, Any]) -> bool:
    try:
        op = operators()[keys["op"]](**keys)
    except ValidationError:
        return False
    (layer,) = op.lowered()
    fits = all(w.transposed or w.reach <= w.size + 2 for w in layer.windows)
    return fits and LEAST_FLOPS < op.flops() < MOST_FLOPS and op.moved_bytes() < MOST_BYTES


@click.command()
@click.option("--seed", default=0, show_default=True)
@click.option("--count", default=200, show_default=True)
def main(seed: int, count: int) -> None:
    rng, layers = random.Random(seed), []
    while len(layers) < count:
        if is_plausible(keys := draw(rng)):
            layers.append({"name": f"seed{seed}.{len(layers)}", **keys})
    click.echo(workloads_yaml(layers), nl=False)


if __name__ == "__main__":
    main()
