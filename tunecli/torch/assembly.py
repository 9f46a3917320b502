"""Putting fx graphs together from the nodes of a translated one."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from tunecli.core.sizes import Extent
from tunecli.torch import slabs
from tunecli.torch.dynamic import value_at
from tunecli.torch.translation import Piece, Translation

_GROUP_NORM = torch.ops.aten.native_group_norm.default


class _Copy:
    """A new graph. A node is copied when it is first needed, after all that it derives from."""

    def __init__(self, module: fx.GraphModule, translation: Translation) -> None:
        self.graph, self.known = fx.Graph(), dict[fx.Node, Any]()
        self._module, self._translation = module, translation

    def take(self, placeholders: Sequence[fx.Node]) -> None:
        for node in placeholders:
            self.known[node] = self.graph.placeholder(node.name)

    def need(self, wanted: fx.Node) -> Any:
        waiting = [wanted]  # a model is deeper than Python's stack
        while waiting:
            node = waiting[-1]
            if node in self.known:
                waiting.pop()
            elif node in self._translation.numbers:  # which must not make us compute its tensor
                self.known[node] = self._number(self._translation.numbers[node])
            elif missing := [each for each in node.all_input_nodes if each not in self.known]:
                waiting += reversed(missing)
            else:
                self.known[node] = self.graph.node_copy(node, self.known.__getitem__)
        return self.known[wanted]

    def _number(self, extent: Extent) -> Any:
        if isinstance(extent, int):
            return extent
        sizes = {name: self.known[node] for name, node in self._translation.size_nodes.items()}
        return self.graph.call_function(_named(partial(value_at, extent)), (sizes,))

    def function(self, results: Any) -> Callable[..., Any]:
        self.graph.output(fx.map_arg(results, self.need))
        return _runnable(self._module, self.graph)


def _runnable(module: fx.GraphModule, graph: fx.Graph) -> Callable[..., Any]:
    for node in graph.find_nodes(op="call_function", target=_GROUP_NORM):
        node.target = _group_norm
    return fx.GraphModule(module, graph).forward


def _group_norm(x: Any, *args: Any) -> tuple[Any, ...]:
    """With channels last, PyTorch's own is inaccurate on a constant background. It also refuses
    some strides of a batch of one that its tracing accepts, as in a diffusers decoder."""
    y, *statistics = _GROUP_NORM(x.contiguous(), *args)
    return y if x.is_contiguous() else torch.empty_like(x).copy_(y), *statistics


def untouched(module: fx.GraphModule) -> Callable[..., Any]:
    """The whole graph, for PyTorch to compute."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return _runnable(module, graph)


def weights_of(piece: Piece, translation: Translation) -> list[fx.Node]:
    """The placeholders from which the piece's constants are computed."""
    seen, waiting = dict[fx.Node, None](), list(piece.sources)
    while waiting:
        node = waiting.pop()
        if node not in seen and node not in translation.numbers:
            seen[node] = None
            waiting += node.all_input_nodes
    return [node for node in seen if node.op == "placeholder"]


def part(
    module: fx.GraphModule, translation: Translation, given: Sequence[fx.Node], results: Any
) -> Callable[..., Any]:
    """A function that takes the `given` nodes' values, and lets PyTorch compute the results."""
    copy = _Copy(module, translation)
    copy.take(given)
    fx.map_arg(results, copy.need)
    for node in copy.graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution.default
    ):
        node.target = slabs.convolution
    return copy.function(results)


def assembled(
    module: fx.GraphModule, translation: Translation, runner: Callable[[Piece], Callable[..., Any]]
) -> Callable[..., Any]:
    """The whole graph, which calls `runner(piece)(weights, inputs, sizes)` for each piece."""
    copy = _Copy(module, translation)
    copy.take(module.graph.find_nodes(op="placeholder"))
    for turn in translation.turns:
        if not isinstance(turn, Piece):
            for node in turn:
                copy.need(node)
            continue
        given = weights_of(turn, translation), turn.inputs, translation.size_nodes.values()
        arguments = [tuple(map(copy.need, nodes)) for nodes in given]
        results = copy.graph.call_function(_named(runner(turn)), tuple(arguments))
        for place, node in enumerate(turn.outputs):
            copy.known[node] = copy.graph.call_function(operator.getitem, (results, place))
    (output,) = module.graph.find_nodes(op="output")
    return copy.function(output.args[0])


def _named(call: Callable[..., Any]) -> Callable[..., Any]:
    """fx writes Python source, in which every callee needs a name."""

    def tunecli_call(*args: Any) -> Any:
        return call(*args)

    return tunecli_call
