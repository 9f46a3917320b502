"""Dividing an ONNX model into turns of ours and of the host, ONNX Runtime.

The division is made for one set of input sizes, and holds for all: each turn can be written as a
model of its own. Constants belong to no turn, and neither does arithmetic on shapes. Whoever
needs one computes it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from tunecli.graph.graph import Unsupported
from tunecli.graph.stages import Turn, take_turns
from tunecli.spec.importers.onnx import files, quantization
from tunecli.spec.importers.onnx.graph import MEASURES, ModelGraph
from tunecli.spec.importers.onnx.protos import fixed_shape, reads, subgraphs
from tunecli.spec.importers.onnx.sizes import FreeSizes, Samples
from tunecli.spec.importers.onnx.translation import Piece, Translator, Untranslatable, translate

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # for which a native call is worth making
_WORK_PER_ELEMENT = 20  # a pass over memory takes as long as so many operations
# Changing turns costs about as much as so many operations. A turn that has fewer goes to the
# host, unless it is such a share of the whole.
_LEAST_WORK, _LEAST_SHARE = 4e6, 0.1
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_CONTEXT = 4  # nodes
_PASSABLE = "float32 float64 float16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 object"


@dataclass(frozen=True)
class Share:
    """One turn. The host's has no piece."""

    places: list[int]  # of its nodes in the file
    inputs: list[str]
    outputs: list[str]
    piece: Piece | None


class Division:
    """`shares` are in running order, and `left` says why the host has a node, by its place."""

    def __init__(self, graph: ModelGraph, samples: Samples | None = None) -> None:
        """With `samples`, each turn of ours takes every size."""
        self._samples = samples
        self.graph, self.nodes = graph, list(graph.model.graph.node)
        self._makers = {name: at for at, n in enumerate(self.nodes) for name in n.output if name}
        self._parts: dict[int, list[Any]] = {}  # the standard nodes of each that runs
        for part in graph.nodes:
            self._parts.setdefault(self._makers[graph.origin(part).output[0]], []).append(part)
        self._drop_unused()
        self._declared = files.declared_inputs(graph.model)
        self.varying = {name for name, kind in self._declared.items() if fixed_shape(kind) is None}
        self._measured: dict[str, list[str]] = {}  # by constant: the tensors whose shapes it needs
        self._follow_sizes()
        self.left: dict[int, str] = {}
        for at in self._parts:
            if (why := self._why_not_ours([at])) and not self._holds_in_context(at):
                self.left[at] = why
        self.shares: list[Share] = []
        while not self._divide():
            pass

    def _drop_unused(self) -> None:
        needed = set(self.graph.outputs)
        for at, node in reversed(list(enumerate(self.nodes))):
            if needed.isdisjoint(node.output):
                self._parts.pop(at, None)
            else:
                needed.update(reads(node))

    def _follow_sizes(self) -> None:
        """A tensor is `varying` if its shape, or a constant's value, may differ between calls."""
        constants = self.graph.constants
        for node in self.nodes:
            varying = self.varying.intersection(reads(node))
            if varying or self.graph.uninferred.intersection(node.output):
                self.varying.update(filter(None, node.output))
            if varying and node.output and node.output[0] in constants:
                self._measured |= dict.fromkeys(node.output, self._tensors_behind(sorted(varying)))

    def _tensors_behind(self, names: Sequence[str]) -> list[str]:
        """Those that are not constants, and those from whose shapes the constants follow."""
        found = []
        for name in names:
            if name in self.graph.constants:
                found += self._measured.get(name, [])
            elif name in self._makers or name in self._declared:
                found.append(name)
        return list(dict.fromkeys(found))

    def _needs(self, at: int) -> list[str]:
        return self._tensors_behind(reads(self.nodes[at]))

    def _free(self, multiple: int = 1) -> FreeSizes | None:
        if not self._samples:
            return None
        return FreeSizes(self.graph, self._samples, self.varying, multiple)

    def _translated(self, places: Sequence[int], inputs: list[str], outputs: list[str]) -> Piece:
        """A U-Net holds together only where its sizes are multiples of its strides."""
        parts = [part for at in places for part in self._parts[at]]
        order, failures = {part.output[0]: n for n, part in enumerate(parts)}, []
        for multiple in _MULTIPLES if self._samples else [1]:
            try:
                piece = translate(self.graph, parts, outputs, self._free(multiple))
            except Untranslatable as reason:
                failures.append(reason)
                continue
            fixed = {name: self.graph.shape(name) for name in inputs}
            return piece if self._samples else replace(piece, shapes=fixed)
        raise max(failures, key=lambda reason: order[reason.node.output[0]])

    def _holds_in_context(self, at: int) -> bool:
        """A Reshape may hold for every size only because of how its input's sizes came about."""
        if not self._samples or self.nodes[at].op_type != "Reshape":
            return False
        places = [at]
        for _ in range(_CONTEXT):
            before = self._makers.get(next(iter(self.nodes[places[0]].input), ""))
            if before not in self._parts or before in self.left:
                break
            places.insert(0, before)
        return not self._why_not_ours(places)

    def _why_not_ours(self, places: Sequence[int]) -> str | None:
        """Translates the last node after only the others, to see whether that works."""
        graph, translator, at = self.graph, Translator(self.graph, self._free()), places[-1]
        if subgraphs(self.nodes[at]):
            return "it has graphs inside it"
        if quantization.reads_integers(graph, self.nodes[at]):
            return "it is quantised"
        try:
            for part in (part for place in places for part in self._parts[place]):
                translator.add(part)
                if graph.uninferred.intersection(translator.items.keys() & set(part.output)):
                    raise Unsupported("its shape depends on the data")
            for name in translator.items.keys() - set(translator.inputs):
                if name in graph.constants and name not in graph.initializers:
                    graph.array(name)
        except Unsupported as reason:
            return str(reason)
        return None

    def work(self, at: int) -> float:
        """In operations, roughly."""
        node, shape_of = self.nodes[at], self.graph.static_shape
        x, *others = [shape_of(name) or [1] for name in reads(node)] or [[1]]
        y, kind = shape_of(node.output[0]) or [1], node.op_type
        weight = max(others, key=len, default=[1])
        if "Conv" in kind:
            return 2 * math.prod(weight) * y[0] * math.prod((x if "Transpose" in kind else y)[2:])
        if "MatMul" in kind or "Gemm" in kind:
            return 2 * math.prod(y) * x[-1]
        if kind in ("LSTM", "GRU", "RNN") or "Attention" in kind:
            weights = (shape_of(name) or [1] for name in node.input if name in self.graph.constants)
            return 2 * math.prod(x[:-1]) * sum(map(math.prod, weights))
        return _WORK_PER_ELEMENT * math.prod(y)

    @property
    def host_share(self) -> float:
        """Of the work, roughly."""
        return sum(map(self.work, self.left)) / max(sum(map(self.work, self._parts)), 1)

    def _is_layer(self, at: int) -> bool:
        layers = [part for part in self._parts[at] if part.op_type in _LAYERS]
        constants = self.graph.constants
        return any("Conv" in n.op_type or constants.intersection(n.input) for n in layers)

    def _divide(self) -> bool:
        """False if it has left more to the host, and must start again."""
        turns = take_turns(
            list(self._parts),
            lambda at: [self._makers[name] for name in self._needs(at) if name in self._makers],
            ours=lambda at: at not in self.left,
            heavy=self._is_layer,
        )
        made = {name for at in self._parts for name in self.nodes[at].output} | {*self._declared}
        constant = [v.name for v in self.graph.model.graph.output if v.name not in made]
        if constant and (not turns or turns[-1].ours):
            turns.append(Turn(False, []))
        least = min(_LEAST_WORK, _LEAST_SHARE * sum(map(self.work, self._parts)))
        small = [t for t in turns if t.ours and sum(map(self.work, t.nodes)) < least]
        if small and len(turns) > 1:
            places = [at for turn in small for at in turn.nodes]
            return self._leave(places, "too little work lies between two turns of the host")
        wanted, shares = set(self.graph.outputs), []
        for turn in reversed(turns):
            places, extra = sorted(turn.nodes), constant if turn is turns[-1] else []
            own = [name for at in places for name in self.nodes[at].output if name]
            needs = [name for at in places for name in self._needs(at)]
            needs += self._tensors_behind(extra)
            inputs = list(dict.fromkeys(name for name in needs if name not in set(own)))
            outputs = [name for name in own if name in wanted] + extra
            wanted.update(inputs)
            if any(turn.ours for turn in turns) and not all(map(self._can_pass, inputs)):
                return self._leave(list(self._parts), "a value of an unknown kind passes it")
            try:
                piece = self._translated(places, inputs, outputs) if turn.ours else None
            except Untranslatable as reason:
                at = self._makers[self.graph.origin(reason.node).output[0]]
                return self._leave([at], str(reason))
            shares.append(Share(places, inputs, outputs, piece))
        self.shares = shares[::-1]
        for at in (at for share in shares if not share.piece for at in share.places):
            self.left.setdefault(at, "no convolution or linear layer runs beside it")
        return True

    def _leave(self, places: Collection[int], why: str) -> bool:
        self.left = dict.fromkeys(places, why) | self.left
        return False

    def _can_pass(self, name: str) -> bool:
        """From one turn to another, as NumPy's."""
        kind = self.graph.types.get(name)
        if name in self._declared or (kind and kind.HasField("sequence_type")):
            return True
        code = kind.tensor_type.elem_type if kind else 0
        known = code in helper.get_all_tensor_dtypes()
        return known and str(helper.tensor_dtype_to_np_dtype(code)) in _PASSABLE.split()

    def model_of(self, share: Share) -> Any:
        """The turn as a model of its own, made of the file's own nodes."""
        graph, whole = self.graph, self.graph.model
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import
        )
        model.graph.name = "turn"
        sparse = {tensor.values.name: tensor for tensor in whole.graph.sparse_initializer}
        places, seen, wanted = set(), set(share.inputs), list(share.outputs)
        while wanted:
            if (name := wanted.pop()) in seen:
                continue
            seen.add(name)
            if name in graph.initializers:
                model.graph.initializer.append(graph.initializers[name])
            elif name in sparse:
                model.graph.sparse_initializer.append(sparse[name])
            elif self._is_fixed_measure(name):
                model.graph.initializer.append(numpy_helper.from_array(graph.array(name), name))
            elif name in self._makers:
                places.add(self._makers[name])
                wanted += reads(self.nodes[self._makers[name]])
        model.graph.node.extend(self.nodes[at] for at in sorted(places))
        for name in share.inputs:
            model.graph.input.add(name=name, type=self._type_for_any_size(name))
        for name in share.outputs:
            model.graph.output.add(name=name)
        return model

    def _is_fixed_measure(self, name: str) -> bool:
        fixed = name in self.graph.constants and name not in self.varying
        return fixed and self.graph.producers[name].op_type in MEASURES

    def _type_for_any_size(self, name: str) -> Any:
        if name in self._declared:
            return self._declared[name]
        kind = onnx.TypeProto.FromString(self.graph.types[name].SerializeToString())
        tensor = kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind
        if name in self.varying and tensor.HasField("tensor_type"):
            tensor.tensor_type.ClearField("shape")
        return kind
