"""Random convolutions of every kind, and checking one candidate in this process."""

import random
from functools import cache

from pydantic import ValidationError

from tunecli.core.records import HEADROOM, Candidate
from tunecli.measure import trial
from tunecli.ops import operators
from tunecli.targets.backend import describe
from tunecli.templates import templates

ACTIVATIONS = ["none", "none", "relu", "relu6", "leaky_relu", "sigmoid", "silu", "gelu"]


def make_op(**keys):
    return operators()[keys["op"]](**keys)


@cache
def cpu(target="x86", threads=2):
    return describe(target, threads)


def job_for(op, target=None):
    return trial.Job(op, op.key, op.default_tolerance(), target or cpu())


def spaces_for(op, target=None):
    target, allowed = target or cpu(), HEADROOM * op.default_tolerance()
    return {
        name: template.space(op, target, allowed)
        for name, template in templates("x86").items()
        if not template.declines(op, target)
    }


def checked(op, template, config, target=None):
    job, candidate = job_for(op, target), Candidate(template, config)
    built = trial.build(job, candidate)
    return trial.measure(job, candidate, 0, None) if built.status == "built" else built


def _layer(rng, rank, channels, kind, integer=False):
    groups = rng.choice([1, 1, 1, channels, *(g for g in (2, 3, 4) if channels % g == 0)])
    per_group = rng.choice([1, 2, 3, 5, 16, 17, 40, 64] if groups < 5 else [1, 1, 1, 2, 3])
    sizes = [1, 2, 3, 3, 3, 4, 5] + [7, 11] * (rank < 3)
    keys = {
        "op": f"conv{rank}d{kind}",
        "out_channels": groups * per_group,
        "groups": groups,
        "kernel": [rng.choice(sizes) for _ in range(rank)],
        "stride": [rng.choice([1, 1, 1, 2, 3]) for _ in range(rank)],
        "dilation": [rng.choice([1, 1, 1, 2, 3]) for _ in range(rank)],
        "padding": [[rng.choice([0, 1, 1, 2, 4]) for _ in range(2)] for _ in range(rank)],
    }
    if rng.random() < 0.15:
        keys |= {"kernel": 1, "stride": 1, "padding": 0}
    elif kind == "_transpose":
        keys["output_padding"] = [rng.randrange(stride) for stride in keys["stride"]]
    if rng.random() < 0.3:
        keys["weight_layout"] = "".join(rng.sample("OI" + "DHW"[3 - rank :], rank + 2))
    if "backward" not in kind:
        activations = ACTIVATIONS[:4] if integer else ACTIVATIONS
        keys |= {"bias": rng.random() < 0.5, "activation": rng.choice(activations)}
    return keys


def _keys(rng, kind, dtype):
    if kind == "matmul":
        sizes = {key: rng.choice([1, 3, 16, 33, 70]) for key in "mnk"}
        flags = {key: rng.random() < 0.5 for key in ("transpose_a", "transpose_b", "bias")}
        return {"op": kind, "batch": rng.choice([None, 3]), **sizes, **flags}
    rank = rng.choice([1, 2, 2, 3])
    channels = rng.choice([1, 3, 4, 8, 12, 16, 19, 32, 48, 80])
    size = [rng.randint(1, (150, 19, 9)[rank - 1]) for _ in range(rank)]
    letters, batch = "DHW"[3 - rank :], rng.choice([1, 1, 2, 3])
    keys = {"layout": f"N{letters}C", "input": [batch, *size, channels]}
    if rng.random() < 0.3:
        keys = {"layout": f"NC{letters}", "input": [batch, channels, *size]}
    if kind != "chain":
        return keys | _layer(rng, rank, channels, kind, "int" in dtype)
    layers = []
    for _ in range(rng.choice([2, 3])):
        layers.append(_layer(rng, rank, channels, rng.choice(["", "", "", "", "_transpose"])))
        if layers[-1]["groups"] == 1 and rng.random() < 0.7:
            layers[-1] |= {"op": f"conv{rank}d", "padding": 0}
            layers[-1].pop("output_padding", None)
        channels = layers[-1]["out_channels"]
    return keys | {"op": "conv_chain", "layers": layers}


def random_op(rng: random.Random, kind=None, dtype=None):
    """`kind` is "", "_transpose", "_backward_data", "_backward_weight", "chain" or "matmul"."""
    kinds = ["", "", "", "_transpose", "_transpose", "_backward_data", "_backward_weight"]
    dtypes = ["float32"] * 8 + ["float64", "float16", "bfloat16", "uint8", "int8"]
    while True:
        own_kind = rng.choice([*kinds, "chain", "matmul"]) if kind is None else kind
        own_dtype = dtype or rng.choice(dtypes)
        keys = _keys(rng, own_kind, own_dtype) | {"dtype": own_dtype}
        if own_kind != "_backward_weight":
            keys |= {"weight_dtype": rng.choice(["int8", "uint8"])} if "int" in own_dtype else {}
            keys["constant_weights"] = rng.random() < 0.8
        if own_kind in ("", "_transpose", "matmul"):
            keys["residual"] = rng.random() < 0.25
        try:
            op = make_op(**keys)
        except ValidationError:
            continue  # no output is left
        if op.flops() < 2e8:
            return op
