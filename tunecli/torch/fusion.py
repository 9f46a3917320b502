"""Replacing each convolution in a traced graph, and what follows it, by a `Layer`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from tunecli.torch.layer import CONVOLUTIONS, Layer, obstacle

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_SUMS = (operator.add, torch.add, "add", "add_")
# Each activation's function, and the other ways to call it: modules, functions and methods.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": (F.relu, nn.ReLU, torch.relu, torch.relu_, "relu", "relu_"),
    "relu6": (F.relu6, nn.ReLU6),
    "leaky_relu": (F.leaky_relu, nn.LeakyReLU),
    "sigmoid": (torch.sigmoid, nn.Sigmoid, "sigmoid", "sigmoid_"),
    "silu": (F.silu, nn.SiLU),
    "gelu": (F.gelu, nn.GELU),
}
_SEE_STRIDES = ("view", "view_as", "as_strided", "stride", "is_contiguous", torch.as_strided)


def hooked(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class _Fuser:
    def __init__(self, traced: fx.GraphModule, values: dict[fx.Node, Any]) -> None:
        self.traced, self.values = traced, values

    def module(self, node: fx.Node) -> Any:
        return self.traced.get_submodule(node.target) if node.op == "call_module" else None

    def callee(self, node: fx.Node | None) -> Any:
        """A function, a method's name or a module's class. None where hooks must run."""
        if node is None or not node.op.startswith("call_"):
            return None
        module = self.module(node)
        return node.target if module is None else None if hooked(module) else type(module)

    def follower(self, node: fx.Node) -> fx.Node | None:
        """The only user, if it comes straight after: then nothing can be changed in between."""
        return node.next if list(node.users) == [node.next] else None

    def norm(self, node: fx.Node) -> Any:
        norm = self.module(node) if self.callee(node) in _NORMS else None
        return norm if norm is not None and norm.running_var is not None else None

    def addend(self, node: fx.Node, y: fx.Node) -> fx.Node | None:
        if self.callee(node) not in _SUMS or node.kwargs or len(node.args) != 2:
            return None
        other = node.args[node.args[0] is y]
        if other is y or (node.target == "add_" and other is node.args[0]):
            return None
        a, b = self.values[other] if isinstance(other, fx.Node) else other, self.values[y]
        return other if torch.is_tensor(a) and (a.shape, a.dtype) == (b.shape, b.dtype) else None

    def activation(self, node: fx.Node) -> tuple[dict[str, Any], Callable[[Any], Any]] | None:
        name = next((n for n, ways in _ACTIVATIONS.items() if self.callee(node) in ways), None)
        module = self.module(node)
        given = node.kwargs if module is None else vars(module)
        if not name or len(node.args) != 1 or given.get("approximate", "none") != "none":
            return None
        slope = {"negative_slope": given["negative_slope"]} if "negative_slope" in given else {}
        if "out" in given or len(node.all_input_nodes) > 1:
            return None
        return {"activation": name, **slope}, partial(_ACTIVATIONS[name][0], **slope)

    def fuse(self, node: fx.Node, name: str) -> Layer:
        run = [node]

        def take(match: Callable[[fx.Node], Any]) -> Any:
            follower = self.follower(run[-1])
            found = match(follower) if follower else None
            run.extend([follower] * (found is not None))
            return found

        norm = take(self.norm)
        addend = take(lambda follower: self.addend(follower, run[-1]))
        activation = take(self.activation)
        shape = tuple(self.values[node.args[0]].shape)
        layer = Layer(name, self.module(node), shape, norm, addend is not None, activation)
        with self.traced.graph.inserting_before(node):
            inputs = node.args[0], *filter(None, [addend])
            fused = self.traced.graph.call_function(_runner(layer), inputs)
        self.values[fused] = self.values[run[-1]]
        run[-1].replace_all_uses_with(fused)
        for absorbed in reversed(run):
            self.traced.graph.erase_node(absorbed)
        return layer

    def restore_strides(self, node: fx.Node) -> None:
        """Code that can tell gets tensors laid out as they were."""
        module = self.module(node)
        opaque = module is not None and (hooked(module) or "torch.nn" not in module.__module__)
        if node.op == "output" or opaque or self.callee(node) in _SEE_STRIDES:
            for source in node.all_input_nodes:
                if torch.is_tensor(value := self.values[source]) and value.is_contiguous():
                    with self.traced.graph.inserting_before(node):
                        dense = self.traced.graph.call_method("contiguous", (source,))
                    node.replace_input_with(source, dense)


def _runner(layer: Layer) -> Callable[..., Any]:
    def tuned_layer(*inputs: Any) -> Any:
        return layer.run(*inputs)

    return tuned_layer


def fuse(
    traced: fx.GraphModule, values: dict[fx.Node, Any], name_of: Callable[[str], str]
) -> tuple[list[Layer], dict[str, str]]:
    """Rewrite the graph, whose nodes gave `values`. Gives its layers, and why others are not."""
    fuser, layers, left_out = _Fuser(traced, values), [], {}
    for node in [node for node in traced.graph.nodes if fuser.callee(node) in CONVOLUTIONS]:
        name = name_of(node.target)
        if len(node.args) != 1 or node.kwargs:
            left_out[name] = "it is called with more than its input"
        elif reason := obstacle(fuser.module(node), values[node.args[0]]):
            left_out[name] = reason
        else:
            layers.append(fuser.fuse(node, name))
    for node in list(traced.graph.nodes):
        fuser.restore_strides(node)
    traced.recompile()
    return layers, left_out
