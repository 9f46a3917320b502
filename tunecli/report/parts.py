"""Where a whole model's time goes, as `bench`, the report and the dashboard all show it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tunecli.core.results import Part
from tunecli.report.table import Table, milliseconds, share
from tunecli.report.text import counted

_HOST = "the host"  # ONNX Runtime or PyTorch
_SLOWEST_NODES = 12  # the frame `parts` has them all


def _ms(parts: Iterable[Part]) -> float:
    return sum(part.ms for part in parts)


def _runner(part: Part) -> str:
    return _HOST if part.host else part.template or "tunecli"


def part_findings(model: str, parts: Sequence[Part]) -> list[str]:
    """The operator that takes the most time, and the share of the nodes that are not ours."""
    if not (total_ms := _ms(parts)):
        return []
    by_operator: dict[str, float] = defaultdict(float)
    for part in parts:
        by_operator[part.op] += part.ms
    op, ms = max(by_operator.items(), key=lambda item: item[1])
    text = f"{model} spends {share(ms / total_ms)} of its time in {op}"
    if left := [part for part in parts if part.host]:
        text += f", and {share(_ms(left) / total_ms)} in {counted(len(left), 'node')} on {_HOST}"
    return [text + "."]


def part_tables(model: str, parts: Sequence[Part]) -> list[Table]:
    """By operator, then by node. Shares are of the nodes' sum, and the largest comes first."""
    total_ms = _ms(parts)

    def times(group: Sequence[Part]) -> list[object]:
        ms = _ms(group)
        return [share(ms / total_ms) if total_ms else None, milliseconds(ms)]

    groups: dict[tuple[str, bool, str | None], list[Part]] = defaultdict(list)
    for part in parts:
        groups[part.op, part.host, part.why].append(part)
    ranked = sorted(groups.items(), key=lambda item: -_ms(item[1]))
    by_operator = Table(
        ["Operator", ">Share", ">ms", ">Nodes", "Run by", "Why"],
        [
            [op, *times(group), len(group), _HOST if host else "tunecli", why]
            for (op, host, why), group in ranked
        ],
        total=["Total", *times(parts), len(parts)],
        title=f"{model}: time by operator",
    )
    slowest = sorted(enumerate(parts, 1), key=lambda item: -item[1].ms)[:_SLOWEST_NODES]
    which = "time by node"
    if len(slowest) < len(parts):
        which = f"the slowest {len(slowest)} of {counted(len(parts), 'node')}"
    by_node = Table(
        ["Node", ">Share", ">ms", ">Order", "Operator", "Run by"],
        [[part.name, *times([part]), order, part.op, _runner(part)] for order, part in slowest],
        title=f"{model}: {which}",
    )
    return [by_operator.without_empty_columns(), by_node.without_empty_columns()]
