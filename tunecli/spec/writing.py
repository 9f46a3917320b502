"""Workloads as a file that a person would have written: a line each, with only the needed keys."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from tunecli.core.errors import InputError
from tunecli.ops.workload import Workload
from tunecli.spec.workloads import MAX_NAME, workload_from

_FIRST = (
    "name",
    "op",
    "layout",
    "input",
    "inputs",
    "batch",
    "m",
    "n",
    "k",
    "out_channels",
    "kernel",
)
_LAST = ("dtype", "weight_dtype", "out_dtype", "count")
_SHAPES = ("input", "inputs", "size")  # clearer in full, even where all sizes are equal


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text).strip()


def merged(workloads: Iterable[Workload]) -> list[Workload]:
    """Equal computations as one, under the first one's name, with their counts added up."""
    found: dict[str, Workload] = {}
    names: set[str] = set()
    for workload in workloads:
        if first := found.get(workload.key):
            found[workload.key] = replace(first, count=first.count + workload.count)
            continue
        name = workload.name
        if name in names:
            name = f"{name[: MAX_NAME - 7]}.{workload.key[:6]}"
        names.add(name)
        found[workload.key] = replace(workload, name=name)
    return list(found.values())


def _collapsed(value: Any) -> Any:
    """[[1, 1], [1, 1]] as 1, and [[0, 0], [1, 1]] as [0, 1]."""
    if not isinstance(value, list) or not value:
        return value
    entries = [_collapsed(entry) for entry in value]
    same = not isinstance(entries[0], list | dict) and entries.count(entries[0]) == len(entries)
    return entries[0] if same else entries


def _position(key: str) -> int:
    order = (*_FIRST, None, *_LAST)
    return order.index(key if key in order else None)


def shortest(workload: Workload) -> dict[str, Any]:
    """The workload's mapping, less each key and repetition that it reads back the same without."""
    mapping = copy.deepcopy(workload.to_json())

    def unchanged() -> bool:
        try:
            return workload_from(mapping).to_json() == workload.to_json()
        except InputError:
            return False

    for part in mapping, *mapping.get("layers", ()):
        for key in sorted(part, key=_position):
            value = part.pop(key)
            if key not in _FIRST and unchanged():
                continue
            part[key] = value if key in _SHAPES else _collapsed(value)
            if part[key] != value and not unchanged():
                part[key] = value
    return mapping


def _flow(value: Any) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 2**30}
    return yaml.safe_dump([value], default_flow_style=True, **options).strip()[1:-1]


def workloads_yaml(
    mappings: Iterable[dict[str, Any]],
    header: Sequence[str] = (),
    comments: Mapping[str, str] | None = None,
) -> str:
    """A workload file, with equal mappings merged. `comments` are by the workloads' `key`."""
    lines = [f"# {one_line(line)}".rstrip() for line in header]
    workloads = merged(map(workload_from, mappings))
    if {workload.cache for workload in workloads} == {"cold"}:
        lines.append("defaults: {cache: cold} # in a model, the weights come from memory")
        workloads = [replace(workload, cache=None) for workload in workloads]
    lines.append("workloads:")
    for workload in workloads:
        if comment := (comments or {}).get(workload.key):
            lines.append(f"  # {one_line(comment)}")
        mapping = shortest(workload)
        if layers := mapping.pop("layers", None):
            pairs = [f"{key}: {_flow(value)}" for key, value in mapping.items()]
            rows = [*pairs, "layers:", *(f"  - {_flow(layer)}" for layer in layers)]
            lines.append("  - " + "\n    ".join(rows))
        else:
            lines.append(f"  - {_flow(mapping)}")
    return "\n".join(lines) + "\n"
