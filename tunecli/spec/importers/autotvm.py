"""AutoTVM's tuning logs, versions 0.1 and 0.2: their tasks, and the best time of each."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tunecli.spec.importers.reading import Reading, Unsupported, layout_name


def _tensor(argument: Any) -> tuple[list[int], str]:
    match argument:
        case ["TENSOR", [*shape], str(dtype)] | [*shape, str(dtype)] if all(
            type(size) is int and size > 0 for size in shape
        ):
            return shape, dtype
    raise Unsupported(f"malformed tensor {json.dumps(argument)[:60]}")


def _is_dtype(argument: Any) -> bool:
    return isinstance(argument, str) and bool(re.match("b?float|u?int", argument))


def _types(args: list[Any]) -> dict[str, str]:
    """The output's type stands among the later arguments, at a place that varies by task."""
    types = [_tensor(args[0])[1], _tensor(args[1])[1], *filter(_is_dtype, args[2:])]
    return dict(zip(("dtype", "weight_dtype", "out_dtype"), types, strict=False))


def _refuse_further(arguments: Sequence[Any]) -> None:
    for argument in arguments:
        raise Unsupported(f"its argument {json.dumps(argument)[:60]} is not understood")


def _layout(task: str, rank: int, words: list[str]) -> str:
    """From the words among the arguments, or else from the task's name."""
    first, last = layout_name(rank), layout_name(rank, channels_last=True)
    in_name = re.findall("(?<![A-Z])(?:[NCDHW]{3,5}|[OIDHW]{4,5})(?![A-Z])", task.upper())
    named = [first if word == "NCHW" else word for word in (*words, *in_name)]  # 1-D tasks too
    layout = named[0] if named else first
    weights = f"OI{first[2:]}" if layout == first else f"{first[2:]}IO"
    if layout not in (first, last) or "transform" in task:
        raise Unsupported("its tensors are blocked, transformed or in an unsupported layout")
    _refuse_further([word for word in words if word not in (layout, "NCHW", weights)])
    _refuse_further([word for word in in_name if "O" in word and word != weights])
    return layout


def _convolution(task: str, rank: int, args: list[Any]) -> dict[str, Any]:
    """Which arguments follow the padding varies by task and version, so they go by their kinds."""
    (data, _), (weight, _), (stride, padding, *rest) = *map(_tensor, args[:2]), args[2:]
    rest = [a for a in rest if a not in (None, "") and not _is_dtype(a)]
    layout = _layout(task, rank, [a for a in rest if isinstance(a, str)])
    if {len(data), len(weight)} != {rank + 2}:
        raise Unsupported("its tensors are blocked, transformed or in an unsupported layout")
    numbers = [a for a in rest if not isinstance(a, str)]
    channels_first, channels = layout[1] == "C", data[layout.index("C")]
    kernel = weight[2:] if channels_first else weight[:-2]
    outer, inner = weight[:2] if channels_first else weight[:-3:-1]
    keys: dict[str, Any] = {"op": f"conv{rank}d", "layout": layout, "input": data, "kernel": kernel}
    if numbers:  # the oldest logs have neither
        keys["output_padding" if "transpose" in task else "dilation"] = numbers.pop(0)
    if "depthwise" in task:
        fits = channels == (outer if channels_first else inner)
        keys |= {"groups": channels, "out_channels": outer * inner}
    elif "transpose" in task:
        if not channels_first:
            raise Unsupported("transposed tasks are read with their channels first only")
        fits, groups = channels == outer, numbers.pop(0) if numbers else 1
        keys |= {"op": f"conv{rank}d_transpose", "groups": groups, "out_channels": inner * groups}
    else:
        groups = numbers.pop(0) if numbers else 1
        fits = channels == inner * groups
        keys |= {"groups": groups, "out_channels": outer}
    _refuse_further(numbers)
    if not fits:
        raise Unsupported("the weight does not fit the input's channels")
    if padding == "SAME":  # TVM's own rule, which ignores the stride and puts the odd one before
        dilation = keys.get("dilation", 1)
        dilations = dilation if isinstance(dilation, list) else [dilation] * rank
        totals = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
        padding = [[total - total // 2, total // 2] for total in totals]
    return keys | {"stride": stride, "padding": padding}


def _product(task: str, args: list[Any]) -> dict[str, Any]:
    (a, _), (b, _) = map(_tensor, args[:2])
    if "dense" in task:
        keys: dict[str, Any] = {"bias": args[2:3] not in ([], [None])}
        flip_a, flip_b = False, True
        _refuse_further(args[4:])
    else:
        keys = {"batch": a.pop(0), "constant_weights": False}
        if b.pop(0) != keys["batch"]:
            raise Unsupported("the batch is broadcast")
        flip_a, flip_b = map(bool, args[4:6] or (False, True))
        _refuse_further(args[6:])
    (m, k), (depth, n) = a[:: -1 if flip_a else 1], b[:: -1 if flip_b else 1]
    if depth != k:
        raise Unsupported("the matrices' sizes do not fit")
    sizes = {"m": m, "n": n, "k": k, "transpose_a": flip_a, "transpose_b": flip_b}
    return keys | sizes | {"op": "matmul"}


def _keys(task: str, args: list[Any]) -> dict[str, Any]:
    try:
        if conv := re.match(r"(?:depthwise_|group_)?conv([123])d(?!_backward)", task):
            return _convolution(task, int(conv[1]), args) | _types(args)
        if task.startswith(("dense", "batch_matmul")):
            return _product(task, args) | _types(args)
    except (IndexError, TypeError, ValueError):
        raise Unsupported("its arguments are malformed") from None
    raise Unsupported("there is no such operator here")


def _trial(line: str) -> tuple[str, str, list[Any], float | None]:
    """The target, the task, its arguments, and the seconds unless it failed."""
    try:
        match record := json.loads(line):
            case {"input": [str(target), str(task), [*args], *more], "result": [costs, error, *_]}:
                _refuse_further([keywords for keywords in more if keywords])
            case {"i": [str(target), _, _, _, [str(task), *args], *_], "r": [costs, error, *_]}:
                pass
            case _:
                raise Unsupported("not an AutoTVM record of version 0.1 or 0.2")
        if (version := record.get("version", record.get("v"))) not in (None, 0.1, 0.2):
            raise Unsupported(f"a record of version {version}, and not 0.1 or 0.2")
        return target, task, args, None if error else statistics.fmean(costs)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise Unsupported("a malformed line") from None


def _machine(target: str) -> str:
    kind, *options = target.split() or [""]
    return " ".join([kind, *(o for o in options if o.startswith(("-mcpu=", "-model=", "-arch=")))])


def read(lines: Sequence[str], reading: Reading) -> None:
    """A log holds many trials of a task and no counts, so each workload has the count 1."""
    keys: dict[str, str] = {}  # the workload's, by task and arguments
    best_s: dict[str, dict[str, float]] = defaultdict(dict)  # by workload, then by machine
    for number, line in enumerate(lines, 1):
        if line.strip()[:1] in ("", "#"):
            continue
        with reading.entry(f"line {number}"):
            target, task, args, seconds = _trial(line)
            with reading.entry(f"line {number}", task):
                if (spelt := repr((task, args))) not in keys:
                    workload = reading.validated(_keys(task, args))
                    keys[spelt] = workload.key
                    if workload.key not in best_s:
                        reading.workloads.append(workload)
                times, machine = best_s[keys[spelt]], _machine(target)
                if seconds is not None and 0 < seconds < 1e9:
                    times[machine] = min(seconds, times.get(machine, seconds))
    for key, times in best_s.items():
        bests = "; ".join(f"{s * 1e3:.4g} ms on {machine}" for machine, s in times.items())
        reading.comments[key] = f"AutoTVM's best: {bests or 'none, since every trial failed'}"
