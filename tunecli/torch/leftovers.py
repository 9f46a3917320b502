"""Telling the user what PyTorch still computes, and why."""

import operator
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tunecli.torch import aten
from tunecli.torch.translation import Translation, label

_NAMES_SHOWN = 3
_GATHERING = "embedding", "index", "index_select", "gather"  # which read little of their input
_WORK_PER_ELEMENT = 5  # a pass over memory takes as long as so many multiply-adds


def _work(node: fx.Node, values: Any) -> int:
    """In floating-point operations, roughly."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if count := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        return count(*args, **kwargs, out_val=values[node])
    name, result = aten.name_of(node.target), tree_leaves(values[node])
    if "scaled_dot_product" in name:
        return 4 * args[0].numel() * args[1].shape[-2]
    read = [] if name in _GATHERING else [values[source] for source in node.all_input_nodes]
    return _WORK_PER_ELEMENT * sum(t.numel() for t in read + result if isinstance(t, torch.Tensor))


def _left(translation: Translation) -> dict[fx.Node, str]:
    return {node: why for node, why in translation.left.items() if _computes(node)}


def _computes(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _reasons(translation: Translation) -> list[str]:
    """A line for each operator and reason, the most work first."""
    nodes: dict[str, list[fx.Node]] = defaultdict(list)
    for node, why in _left(translation).items():
        nodes[f"{aten.name_of(node.target)}: {why}"].append(node)
    work = {line: sum(_work(n, translation.values) for n in own) for line, own in nodes.items()}
    lines = []
    for line in sorted(nodes, key=work.__getitem__, reverse=True):
        names = list(dict.fromkeys(map(label, nodes[line])))
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        lines.append(f"{line} ({', '.join(names[:_NAMES_SHOWN])}{more})")
    return lines


def _our_nodes(translation: Translation) -> list[Any]:
    return [node for piece in translation.pieces for node in piece.graph.nodes]


def host_share(translation: Translation) -> float:
    whole, theirs = (
        sum(_work(node, translation.values) for node in nodes)
        for nodes in (filter(_computes, translation.working), _left(translation))
    )
    return theirs / max(1, whole)


def explanation(translation: Translation) -> str:
    calls = len(translation.pieces)
    head = (
        f"tunecli runs {len(_our_nodes(translation))} kernels in {calls} native "
        f"{'call' if calls == 1 else 'calls'}; PyTorch keeps about "
        f"{host_share(translation):.0%} of the work"
    )
    return "\n  ".join([head, *_reasons(translation)])


def warn_if_mostly_left(translation: Translation) -> bool:
    if host_share(translation) <= 0.5:
        return False
    warnings.warn(
        "tunecli leaves most of this model's work to PyTorch, above all "
        f"{_reasons(translation)[0]}. options={{'verbose': True}} lists all that is left",
        stacklevel=2,
    )
    return True
