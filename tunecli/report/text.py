"""Users' text as each kind of output needs it, so that it stays text."""

import math
import re
from collections.abc import Mapping
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$@#:]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LEAVE_IT_OUT = "`tunecli check` shows which templates work, and --template keeps to those"
_REMEDIES = {
    "timeout": "raise --timeout",
    "inaccurate": "raise the workload's tolerance, or pick a more exact --template",
    "out_of_memory": "lower the setting `workers`, or tune a smaller workload",
    "untuned": "raise --time or --trials",
    **dict.fromkeys(("wrong", "rejected", "build_error", "run_error", "crash"), _LEAVE_IT_OUT),
}

EFFECTIVE = "the direct algorithm's FLOPs over the time of one that does fewer, such as Winograd"


def printable(text: str) -> str:
    """One line, with control characters spelled out, so that none can steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def markdown(text: str) -> str:
    """For a table cell or a sentence: no markup, HTML or column break."""
    return _MARKDOWN.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def spreadsheet(text: str) -> str:
    """For a CSV cell: an apostrophe goes before what a spreadsheet would run as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def machine_label(machine: Mapping[str, Any], cache: str) -> str:
    """Such as "AMD EPYC 9B45, znver5, 2 threads, TVM 0.27.0, warm cache". Any field may lack."""
    fields = dict(machine)
    target, threads, tvm = (fields.pop(name, None) for name in ("target", "threads", "tvm"))
    parts = [fields.pop("model", None) or target, fields.pop("arch", None)]
    parts += [f"{name} {value}" for name, value in sorted(fields.items())]
    if threads and target != "cuda":
        parts.append(f"{threads} thread{'s' * (threads != 1)}")
    parts += [tvm and f"TVM {tvm}", cache and f"{cache} cache"]
    return ", ".join(str(part) for part in parts if part)


def failure(status: str, *causes: str | None) -> str:
    """Why a workload failed, and the flag or key that may help."""
    return ": ".join(filter(None, [status, *causes, _REMEDIES.get(status)]))


def figure(value: float) -> str:
    """Three significant digits, or all those before the point, and never an exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"
