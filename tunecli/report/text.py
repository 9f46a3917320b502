"""Users' text as each kind of output needs it, so that it stays text."""

import math
import re
from collections.abc import Mapping
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$@#:]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_GIST_LENGTH = 240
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
        parts.append("1 thread" if threads == 1 else f"{threads} threads")
    parts += [tvm and f"TVM {tvm}", cache and f"{cache} cache"]
    return ", ".join(str(part) for part in parts if part)


def remedy(status: str) -> str | None:
    """The flag or key that may help a workload that failed so."""
    return _REMEDIES.get(status)


def failure(status: str, *causes: str | None) -> str:
    """Why a workload failed, with the remedy."""
    return ": ".join(filter(None, [status, *causes, remedy(status)]))


def gist(message: object) -> str:
    """A message's last line, which in a traceback names the cause."""
    line = str(message).strip().rpartition("\n")[2]
    return line if len(line) <= _GIST_LENGTH else line[: _GIST_LENGTH - 1] + "…"


def knob_values(config: Mapping[str, Any] | None) -> str:
    return " ".join(f"{knob}={value}" for knob, value in (config or {}).items())


def counted(count: int, noun: str) -> str:
    """Such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def figure(value: float) -> str:
    """Three significant digits, or all those before the point, and never an exponent."""
    value = float(f"{value:.3g}") if abs(value) < 100 else value  # 0.9999 has the digits of 1
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"


def percent(ratio: float) -> str:
    """A ratio of times as a change, such as "+25%"."""
    change = round(100 * (ratio - 1))
    return f"{change:+,}%".replace("-", "−") if change else "0%"
