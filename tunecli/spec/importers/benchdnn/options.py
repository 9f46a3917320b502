"""The workloads that a descriptor is under benchdnn's options. Each option is a list of values."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tunecli.spec.importers.benchdnn.descriptor import Descriptor
from tunecli.spec.importers.reading import Unsupported, laid_out, layout_name

Keys = dict[str, Any]

DEFAULTS = {  # of the options that are applied
    "mb": "0",
    "dir": "FWD_B",
    "dt": "f32",
    "bia-dt": "undef",
    "stag": "any",
    "attr-post-ops": "",
}
_DIRECTIONS = {
    **dict.fromkeys(("FWD_B", "FWD_D", "FWD_I"), ""),
    **dict.fromkeys(("BWD_W", "BWD_WB"), "_backward_weight"),
    "BWD_D": "_backward_data",
}
_DTYPES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_DTYPES |= {"u8": "uint8", "s8": "int8", "s32": "int32"}
_CHANNELS_FIRST = "abx abc abcd abcde ncw nchw ncdhw".split()
_CHANNELS_LAST = "any axb acb acdb acdeb nwc nhwc ndhwc".split()
_ACTIVATIONS = {
    **dict.fromkeys(("relu", "relu:0"), "relu"),
    **dict.fromkeys(("clip:0:6", "clip_v2:0:6"), "relu6"),
    "logistic": "sigmoid",
    "swish:1": "silu",
    "gelu_erf": "gelu",
}


def combinations(options: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """An empty value in a list stands for the default."""
    lists = [[value or DEFAULTS[key] for value in options[key].split(",")] for key in DEFAULTS]
    for values in itertools.product(*map(dict.fromkeys, lists)):
        yield dict(zip(DEFAULTS, values, strict=True))


def dt_from_cfg(cfg: str) -> str:
    """u8s8f32, of the older option, as u8:s8:f32."""
    return re.sub(r"(?<=[0-9])(?=[a-z])", ":", cfg)


def _types(dt: str, direction: str, lacking: list[str]) -> Keys:
    names = dt.split(":")
    if len(names) not in (1, 3) or not _DTYPES.keys() >= set(names):
        raise Unsupported(f"--dt={dt} is not supported")
    source, weight, result = (_DTYPES[name] for name in names * (3 // len(names)))
    if direction == "BWD_D":  # --dt names the tensors of the forward pass
        source, result = result, source
    elif direction.startswith("BWD_W"):
        weight, result = result, weight
    if "int" in source and result != "int32":
        lacking.append(f"the conversion of --dt={dt}; the int32 sums are imported")
        result = "int32"
    return {"dtype": source, "weight_dtype": weight, "out_dtype": result}


def _post_ops(chain: str, integer: bool, lacking: list[str]) -> Keys:
    """A sum, then an activation. The rest of the chain is lacking."""
    keys: Keys = {}
    steps = [step for step in chain.split("+") if step]
    if steps[:1] in (["sum"], ["sum:1"]):
        keys["residual"] = bool(steps.pop(0))
    step = steps[0].removeprefix("eltwise_") if steps else ""
    slope = re.fullmatch(r"relu:(-?[0-9]*\.?[0-9]+)", step)
    activation = _ACTIVATIONS.get(step, "leaky_relu" if slope else None)
    if activation and (activation in ("relu", "relu6") or not integer):
        keys["activation"] = activation
        if slope and activation == "leaky_relu":
            keys["negative_slope"] = float(slope[1])
        steps.pop(0)
    if steps:
        lacking.append(f"the post-ops {'+'.join(steps)} are not applied")
    return keys


def layer(problem: Descriptor, transposed: bool, chosen: Keys) -> tuple[Keys, str, list[str]]:
    """The workload's keys for one value of each option, a comment on it, and what it lacks."""
    direction, tag, lacking = chosen["dir"].upper(), chosen["stag"], list[str]()
    if not re.fullmatch("[0-9]{1,10}", chosen["mb"]):
        raise Unsupported(f"--mb={chosen['mb']} is not a number")
    if direction not in _DIRECTIONS:
        raise Unsupported(f"--dir={chosen['dir']} is unknown")
    if chosen["bia-dt"] not in ("undef", *_DTYPES):
        raise Unsupported(f"--bia-dt={chosen['bia-dt']} is not supported")
    keys, suffix = _types(chosen["dt"], direction, lacking), _DIRECTIONS[direction]
    bias = direction in ("FWD_B", "BWD_WB") or chosen["bia-dt"] != "undef"
    if not suffix:
        keys |= {"bias": bias} | _post_ops(chosen["attr-post-ops"], "int" in keys["dtype"], lacking)
    elif chosen["attr-post-ops"]:
        lacking.append("post-ops are not applied to gradients")
    if bias and direction.startswith("BWD_W"):
        lacking.append("the gradient of the bias; that of the weight is imported")
    if transposed and suffix:  # its gradients are a convolution, and that one's weight gradient
        problem, transposed, suffix = (
            problem.reversed(),
            False,
            suffix.replace("_backward_data", ""),
        )
    layout = layout_name(len(problem.axes), channels_last=True)
    windows = [axis.keys(transposed) for axis in problem.axes]
    keys |= {key: [window[key] for window in windows] for key in windows[0]}
    sizes, given = keys["input"], [axis.size for axis in problem.axes]
    keys |= {
        "op": f"conv{len(windows)}d{('_transpose' if transposed else '')}{suffix}",
        "layout": layout,
        "input": [int(chosen["mb"]) or problem.batch, *sizes, problem.channels],
        "out_channels": problem.out_channels,
        "groups": problem.groups,
        "count": problem.count,
    }
    if tag not in _CHANNELS_FIRST + _CHANNELS_LAST:
        lacking.append(f"the layout --stag={tag} is not applied")
    comment = f"The input {given} is cut to the part that is read." if sizes != given else ""
    return laid_out(keys, channels_last=tag not in _CHANNELS_FIRST), comment, lacking
