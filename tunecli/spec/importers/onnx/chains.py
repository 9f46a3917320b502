"""Convolutions that feed only one another, as chains."""

from typing import Any

from tunecli.graph.graph import Graph, Node

_LONGEST_CHAIN = 3  # a longer one recomputes more of its borders than fusing saves
_OF_THE_CHAIN = "layout input dtype weight_dtype out_dtype constant_weights residual".split()


def chained(graph: Graph) -> list[tuple[str, dict[str, Any]]]:
    """Names and keys: residual blocks as chains, then other runs, and the other nodes alone."""
    readers = graph.readers()
    runs: dict[Any, list[Node]] = {}  # by the tensor that each ends in
    for node in graph.nodes:
        x = node.inputs.get("input")
        if x in runs and readers[runs[x][-1].output] == [node] and _follows(node, runs[x][-1]):
            runs[node.output] = [*runs.pop(x), node]
        else:
            runs[node.output] = [node]
    return [(block[0].name, _keys(block)) for run in runs.values() for block in _blocks(run)]


def _follows(node: Node, last: Node) -> bool:
    alone = "residual" not in last.inputs and node.reads.count(last.output) == 1
    reshaped = last.result.shape != node.tensors["input"].shape
    return alone and not reshaped and _joins(last) and _joins(node)


def _joins(node: Any) -> bool:
    return node.op.op.startswith("conv") and "float" in node.op.dtype and node.op.constant_weights


def _blocks(run: list[Node]) -> list[list[Node]]:
    if skip := run[-1].inputs.get("residual"):  # a chain can add only its own input
        whole = skip == run[0].inputs["input"] and len(run) <= _LONGEST_CHAIN
        return [run] if whole or len(run) == 1 else [*_blocks(run[:-1]), run[-1:]]
    blocks: list[list[Any]] = [[]]
    for layer in run:
        last = blocks[-1]
        separable = len(last) > 1 and last[-2].op.groups > 1  # depthwise, then pointwise
        if separable or len(last) == _LONGEST_CHAIN:
            blocks.append([])
        blocks[-1].append(layer)
    return blocks


def _keys(block: list[Node]) -> dict[str, Any]:
    layers = [node.op.spelled_out() for node in block]
    if len(layers) == 1:
        return layers[0]
    keys = {key: value for key, value in layers[0].items() if key in _OF_THE_CHAIN}
    own = [{k: v for k, v in layer.items() if k not in _OF_THE_CHAIN} for layer in layers]
    return keys | {"op": "conv_chain", "residual": layers[-1].get("residual", False), "layers": own}
