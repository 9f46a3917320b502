"""An ATen graph as turns of the host and graphs of ours."""

import contextlib
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tunecli.core.sizes import Extent
from tunecli.graph.builder import Builder
from tunecli.graph.graph import Constant, Graph, Unsupported
from tunecli.graph.stages import take_turns
from tunecli.graph.values import dense_strides, order_of
from tunecli.torch import aten
from tunecli.torch.dynamic import Dynamic

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Piece:
    """A graph of ours, and the ATen nodes that its ends stand for."""

    graph: Graph
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    sources: list[fx.Node]  # of its constants, by the nodes' names
    layouts: list[tuple[tuple[Extent, ...], ...]]  # the shape and the strides of each output


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def memory_order(tensor: Any) -> tuple[int, ...]:
    return order_of(_strides(tensor))


def _strides(tensor: Any) -> tuple[int, ...]:
    return tuple(s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def label(node: fx.Node) -> str:
    """The name of the module that the node belongs to, as `named_modules` gives it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    inner = paths[-1].partition("]")[2] if paths else ""  # after L['self']
    words = [word for word in re.findall(r"\w+", inner) if word != "_modules"]
    return ".".join(words) or aten.name_of(node.target).replace("convolution", "conv")


def has_effects(node: fx.Node) -> bool:
    """Whether it writes to its arguments or draws random numbers, so that its place matters."""
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.op == "call_function" and (random or node.is_impure())


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False) or aten.name_of(node.target) == "_unsafe_view"


class Translation:
    """`turns` holds, in running order, the host's nodes and our `Piece`s.

    Views and constants belong to no turn: whoever needs one makes it from what it derives from.
    So the host's tensors alias one another, and have the strides, that they would have had.
    """

    def __init__(
        self,
        graph: fx.Graph,
        values: Mapping[fx.Node, Any],
        weights: Collection[fx.Node],
        trained: Collection[fx.Node],
        dynamic: Dynamic | None = None,
    ) -> None:
        """`values` are the fake tensors of one call, whose sizes are fixed without `dynamic`.

        Of the placeholders, the `trained` ones need gradients.
        """
        self.dynamic, self.size_nodes = dynamic, dynamic.nodes if dynamic else {}
        self.numbers: dict[fx.Node, Extent] = {}  # the nodes that are whole numbers, such as sizes
        self.values, self.left = values, dict[fx.Node, str]()  # why the host computes a node
        self.device = _device_of(values[node] for node in graph.find_nodes(op="placeholder"))
        self._constants = set(weights) - _written(graph)
        self._trained, self._views = set(trained), set[fx.Node]()
        self.working: list[fx.Node] = []  # all that is neither a view, a constant nor a number
        for node in graph.nodes:
            if node.op != "output" and isinstance(values[node], int):
                with contextlib.suppress(Unsupported):  # then the host computes it at each call
                    self.numbers[node] = self._number(node)
            if node.op == "get_attr" or isinstance(self.numbers.get(node), int):
                self._constants.add(node)
            elif node in self.numbers:
                continue
            elif node.op == "call_function" and not self._classify(node):
                self.working.append(node)
        turns = take_turns(
            self.working,
            lambda node: map(self._root, node.all_input_nodes),
            ours=lambda node: node not in self.left,
            heavy=lambda node: aten.name_of(node.target) in aten.HEAVY,
            ordered=has_effects,
        )
        self.turns: list[list[fx.Node] | Piece] = []
        for turn in turns:
            try:
                if not (
                    turn.ours and any(aten.name_of(n.target) in aten.HEAVY for n in turn.nodes)
                ):
                    raise Unsupported("no convolution or linear layer runs beside it")
                self.turns.append(self._piece(turn.nodes))
            except Unsupported as reason:
                self.turns.append(turn.nodes)
                self.left = dict.fromkeys(turn.nodes, str(reason)) | self.left

    @property
    def pieces(self) -> list[Piece]:
        return [turn for turn in self.turns if isinstance(turn, Piece)]

    def _number(self, node: fx.Node) -> Extent:
        if not self.dynamic:
            return self.values[node]
        if not isinstance(node.meta["val"], int | torch.SymInt):
            raise Unsupported("it compares sizes at each call")
        return self.dynamic.extents([node.meta["val"]])[0]

    def _shape(self, node: fx.Node) -> tuple[Extent, ...]:
        """Of its first result."""
        if self.dynamic:
            return self.dynamic.extents(_first(node.meta["val"]).shape)
        return tuple(_first(self.values[node]).shape)

    def _layout(self, node: fx.Node) -> tuple[tuple[Extent, ...], ...]:
        if self.dynamic:
            return self._shape(node), self.dynamic.extents(node.meta["val"].stride())
        return self._shape(node), self.values[node].stride()

    def _classify(self, node: fx.Node) -> bool:
        """Note what the node is. True for a constant or a view."""
        sources, known = node.all_input_nodes, isinstance(node.target, torch._ops.OpOverload)
        if self._trained.intersection(sources):
            self._trained.add(node)
            self.left[node] = "it needs gradients"
            return False
        pure = (
            known and node.target.namespace in ("aten", "tunecli")
        ) or node.target is operator.getitem
        if pure and self._constants.issuperset(sources) and not has_effects(node):
            self._constants.add(node)
            return True
        try:
            self._try(node)
        except Unsupported as reason:
            self.left[node] = str(reason)
            return False
        if _is_view(node):
            self._views.add(node)
        return _is_view(node)

    def _root(self, node: fx.Node) -> fx.Node:
        while node in self._views:
            node = node.args[0]
        return node

    def _try(self, node: fx.Node) -> None:
        """Translate the node alone, to see whether that works."""
        if node.target is operator.getitem:
            if node.args[0] in self.left or node.args[0] in self._constants:
                raise Unsupported(self.left.get(node.args[0], "it is constant"))
            return
        if aten.name_of(node.target) not in aten.RULES and not self._restrides(node):
            raise Unsupported("there is no such operator here")
        result = self.values[node]
        several = isinstance(result, list | tuple) and not _is_view(node)
        if several and any(user.args[1:] != (0,) and user.users for user in node.users):
            raise Unsupported("more than its first result is needed")
        sources = [source for source in node.all_input_nodes if source not in self.numbers]
        for each in [_first(result), *map(self.values.__getitem__, sources)]:
            if not isinstance(each, torch.Tensor):
                raise Unsupported("it works on a number that changes from call to call")
            _check(each, self.device)
        dense = dense_strides(_first(result).shape, memory_order(_first(result)))
        if not _is_view(node) and _strides(_first(result)) != dense:
            raise Unsupported("its result is not dense")
        builder = Builder()
        items = {source: self._given(builder, source) for source in node.all_input_nodes}
        self._translate(builder, node, items)

    def _restrides(self, node: fx.Node) -> bool:
        """Whether it is an `as_strided` that changes only the strides of axes of one element."""
        if aten.name_of(node.target) != "as_strided":
            return False
        ends = self.values[node.args[0]], self.values[node]
        before, after = ((t.shape, _strides(t), t.storage_offset()) for t in ends)
        return before == after

    def _given(self, builder: Builder, node: fx.Node) -> Any:
        value = self.values[node]
        if node in self.numbers:
            return self.numbers[node]
        if node in self._constants:
            return Constant.source(node.name, value.shape, dtype_name(value))
        return builder.input(self._shape(node), dtype_name(value), memory_order(value))

    def _translate(self, builder: Builder, node: fx.Node, items: Mapping[fx.Node, Any]) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), items.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]] if isinstance(args[0], list) else args[0]
        if self._restrides(node):
            return args[0]
        builder.label, shape = label(node), self._shape(node)
        result = aten.apply(builder, node.target, args, kwargs, shape)
        wanted = shape, dtype_name(_first(self.values[node]))
        if (_first(result).shape, _first(result).dtype) != wanted:
            raise Unsupported("it changes the type, or gives another shape than ours does")
        return result

    def _piece(self, nodes: Sequence[fx.Node]) -> Piece:
        builder, items, own = Builder(), dict[fx.Node, Any](), set(nodes)
        given: list[fx.Node] = []

        def provide(node: fx.Node) -> None:
            if node in items:
                return
            if node in own or node in self._views:
                for source in node.all_input_nodes:
                    provide(source)
                items[node] = self._translate(builder, node, items)
            else:
                items[node] = self._given(builder, node)
                given.extend([] if node in self.numbers else [node])

        for node in nodes:
            provide(node)
        outputs = [node for node in nodes if not own.issuperset(self._final_users(node))]
        for node in outputs:
            builder.label = label(node)
            builder.output(items[node], memory_order(self.values[node]))
        inputs = [node for node in given if node not in self._constants]
        sources = [node for node in given if node in self._constants]
        return Piece(builder.graph(), inputs, outputs, sources, list(map(self._layout, outputs)))

    def _final_users(self, node: fx.Node) -> Iterable[fx.Node]:
        for user in node.users:
            if user in self._views:
                yield from self._final_users(user)
            elif user not in self.numbers:  # such as its size
                yield user


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, list | tuple) else result


def _device_of(arguments: Iterable[Any]) -> Any:
    """Where our kernels run: on the first GPU that an argument lies on, or else on the CPU."""
    on_gpus = (x.device for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda)
    return next(on_gpus, torch.device("cpu"))


def _check(tensor: Any, device: Any) -> None:
    if tensor.device != device or tensor.dtype not in _DTYPES:
        raise Unsupported(f"it has {dtype_name(tensor)} on {tensor.device}")
    if tensor.layout != torch.strided or not tensor.numel():
        raise Unsupported("it has a sparse or empty tensor")


def _written(graph: fx.Graph) -> set[fx.Node]:
    """The placeholders that the graph changes."""
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {node.args[0] for node in copies}
