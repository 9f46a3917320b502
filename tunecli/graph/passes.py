"""Fusing nodes wherever that saves a pass over memory.

Every rule joins a node with the one elementwise node that reads it:

    fold     a constant scale and shift of each channel go into the weights
    merge    two formulas become one
    absorb   a formula becomes the epilogue of a layer or a norm
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tunecli.graph.folding import channel_vector, folded
from tunecli.graph.graph import Graph, Node, Shaped, Unsupported
from tunecli.ops.formula import Formula

Rule = Callable[[Node, Node], Node | None]  # of a node and its reader

_MOST_OPERANDS = 8
_MOST_COST = 150  # vector instructions; a longer formula spills, and is slow to compile


def fused(graph: Graph) -> Graph:
    # At first formulas gain no operands, so that each can still become an epilogue.
    for rule in _fold, partial(_merge, may_grow=False), _absorb, partial(_merge, may_grow=True):
        graph = _applied(rule, graph)
    return graph


def without_dead_nodes(graph: Graph) -> Graph:
    needed, kept = {tensor.name for tensor in graph.outputs}, []
    for node in reversed(graph.nodes):
        if node.output in needed:
            needed.update(node.reads)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def _applied(rule: Rule, graph: Graph) -> Graph:
    """The joined node runs where the reader did, since all its inputs are ready there."""
    while True:
        readers, producers = graph.readers(), dict[str, Node]()
        places: dict[str, int] = {}
        for place, node in enumerate(graph.nodes):
            sole = [name for name in dict.fromkeys(node.reads) if readers[name] == [node]]
            # Of two layers that meet in a sum, the later takes it.
            for name in sorted(filter(producers.__contains__, sole), key=places.__getitem__)[::-1]:
                if node.op.op == "elementwise" and (joined := _tried(rule, producers[name], node)):
                    first = producers.pop(name)
                    node = replace(joined, parts=(*first.parts, node.name, *node.parts))
                    break
            producers[node.output], places[node.output] = node, place
        if len(producers) == len(graph.nodes):
            return graph
        graph = replace(graph, nodes=tuple(producers.values()))


def _tried(rule: Rule, node: Node, reader: Node) -> Node | None:
    """Only where the reader takes each element once, and in the same place as it writes."""
    shapes = {shape for operand, shape in reader.operands.values() if operand == node.output}
    if shapes != {reader.result.shape}:
        return None
    try:
        return rule(node, reader)
    except (Unsupported, ValueError):  # the operator takes no such formula
        return None


def elementwise_node(
    name: str, formula: Formula, operands: Mapping[str, Shaped], dtype: str, output: str
) -> Node:
    """`operands` are by their names in the formula. One that is given twice is read once."""
    distinct = list(dict.fromkeys(operands.values()))
    names = {old: Formula.name(f"x{distinct.index(each)}") for old, each in operands.items()}
    keys = {
        "op": "elementwise",
        "inputs": [shape for _, shape in distinct],
        "expression": str(formula.substitute(names).simplified()),
        "dtype": dtype,
    }
    return Node.of_keys(name, keys, {f"x{at}": each for at, each in enumerate(distinct)}, output)


def _split(node: Node, reader: Any) -> tuple[Formula, dict[str, Shaped]]:
    """The reader's formula with the node's output as `x`, and its other operands."""
    operands = reader.operands
    own = {name: Formula.name("x") for name, each in operands.items() if each[0] == node.output}
    others = {name: each for name, each in operands.items() if name not in own}
    return reader.op.expression.substitute(own), others


def _fold(node: Node, reader: Node) -> Node | None:
    formula, others = _split(node, reader)
    shape = reader.result.shape
    vectors = {name: channel_vector(node, *each, shape) for name, each in others.items()}
    joined = None if None in vectors.values() else folded(node, formula, vectors)
    return joined and replace(joined, output=reader.output)


def _merge(node: Any, reader: Any, may_grow: bool) -> Node | None:
    if node.op.op != "elementwise":
        return None
    formula, others = _split(node, reader)
    whole, shape = node.result.shape, reader.result.shape
    inner: dict[str, Shaped] = {}
    for name, (operand, own) in node.operands.items():
        if whole != shape:  # a reshape lies between the two
            if own != whole and math.prod(own) != 1:
                return None
            own = shape if own == whole else (1,) * len(shape)
        inner[f"inner_{name}"] = operand, own
    renamed = {name: Formula.name(f"inner_{name}") for name in node.inputs}
    formula = formula.substitute({"x": node.op.expression.substitute(renamed)})
    most = _MOST_OPERANDS if may_grow else max(len(node.inputs), len(reader.inputs))
    if len({*inner.values(), *others.values()}) > most or formula.cost > _MOST_COST:
        return None
    return elementwise_node(node.name, formula, inner | others, node.op.dtype, reader.output)


def _absorb(node: Any, reader: Node) -> Node | None:
    if not hasattr(node.op, "with_epilogue"):
        return None
    formula, others = _split(node, reader)
    shape, inputs, names = reader.result.shape, dict(node.inputs), {"x": node.op.tail}
    for name, (operand, own) in others.items():
        role = "residual"
        if own != shape:
            role, operand = "slope", channel_vector(node, operand, own, shape)
        if operand is None or role in inputs:
            return None
        inputs[role], names[name] = operand, Formula.name(role)
    formula = formula.substitute(names).simplified()
    if formula.cost > _MOST_COST:
        return None
    op = node.op.with_epilogue(formula)
    if inputs.keys() != {tensor.name for tensor in op.inputs()}:
        return None
    return replace(node, op=op, inputs=inputs, output=reader.output)
