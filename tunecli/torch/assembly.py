"""Putting fx graphs together from the nodes of a translated one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from tunecli.torch.translation import Piece, Translation


class _Copy:
    """A new graph. A node is copied when it is first needed, after all that it derives from."""

    def __init__(self, module: fx.GraphModule, translation: Translation) -> None:
        self.graph, self.known = fx.Graph(), dict[fx.Node, Any]()
        self._module, self._values = module, translation.values

    def take(self, placeholders: Sequence[fx.Node]) -> None:
        for node in placeholders:
            self.known[node] = self.graph.placeholder(node.name)

    def need(self, wanted: fx.Node) -> Any:
        waiting = [wanted]  # a model is deeper than Python's stack
        while waiting:
            node = waiting[-1]
            if node in self.known:
                waiting.pop()
            elif isinstance(self._values.get(node), int):  # a size, which is fixed here
                self.known[node] = self._values[node]
            elif missing := [each for each in node.all_input_nodes if each not in self.known]:
                waiting += reversed(missing)
            else:
                self.known[node] = self.graph.node_copy(node, self.known.__getitem__)
        return self.known[wanted]

    def function(self, results: Any) -> Callable[..., Any]:
        self.graph.output(fx.map_arg(results, self.need))
        return fx.GraphModule(self._module, self.graph).forward


def weights_of(piece: Piece, translation: Translation) -> list[fx.Node]:
    """The placeholders from which the piece's constants are computed."""
    seen, waiting = dict[fx.Node, None](), list(piece.sources)
    while waiting:
        node = waiting.pop()
        if node not in seen and not isinstance(translation.values[node], int):
            seen[node] = None
            waiting += node.all_input_nodes
    return [node for node in seen if node.op == "placeholder"]


def part(
    module: fx.GraphModule, translation: Translation, given: Sequence[fx.Node], results: Any
) -> Callable[..., Any]:
    """A function that takes the `given` nodes' values, and lets PyTorch compute the results."""
    copy = _Copy(module, translation)
    copy.take(given)
    return copy.function(results)


def assembled(
    module: fx.GraphModule, translation: Translation, runner: Callable[[Piece], Callable[..., Any]]
) -> Callable[..., Any]:
    """The whole graph, which calls `runner(piece)(weights, inputs)` for each piece."""
    copy = _Copy(module, translation)
    copy.take(module.graph.find_nodes(op="placeholder"))
    for turn in translation.turns:
        if not isinstance(turn, Piece):
            for node in turn:
                copy.need(node)
            continue
        arguments = [list(map(copy.need, n)) for n in (weights_of(turn, translation), turn.inputs)]
        results = copy.graph.call_function(_named(runner(turn)), tuple(arguments))
        for place, node in enumerate(turn.outputs):
            copy.known[node] = copy.graph.call_function(operator.getitem, (results, place))
    (output,) = module.graph.find_nodes(op="output")
    return copy.function(output.args[0])


def _named(call: Callable[..., Any]) -> Callable[..., Any]:
    """fx writes Python source, in which every callee needs a name."""

    def tunecli_piece(weights: Any, inputs: Any) -> Any:
        return call(weights, inputs)

    return tunecli_piece
