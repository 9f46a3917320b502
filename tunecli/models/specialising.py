"""Compiling a turn of an exported model for sizes that it has not met."""

import contextlib
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from tunecli.core.errors import InputError
from tunecli.core.settings import Settings
from tunecli.graph.graph import Unsupported
from tunecli.measure.worker import WorkerLost
from tunecli.models.agreement import AGREEMENT, distance
from tunecli.models.compiler import Compiler
from tunecli.runtime.host import has_host
from tunecli.runtime.model import Call
from tunecli.runtime.turns import NativeTurn, SizedTurn
from tunecli.spec.importers.onnx.graph import Graph
from tunecli.spec.importers.onnx.translation import translate


class Specialiser:
    def __init__(self, threads: int) -> None:
        self._closing = contextlib.ExitStack()
        self._compiler = self._closing.enter_context(Compiler(Settings(threads=threads)))

    def close(self) -> None:
        self._closing.close()

    def compile(self, turn: SizedTurn, values: Sequence[Any]) -> Call:
        """The host takes what our operators cannot, such as an empty batch or a wrong size."""
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in zip(turn.inputs, values, strict=True)
        }
        graph = Graph(onnx.load_from_string(turn.source()), types)
        try:
            piece = translate(graph, graph.nodes, turn.outputs)
            constants = piece.graph.constant_arrays(piece.sources)
        except Unsupported as reason:
            if not has_host():
                raise InputError(str(reason)) from None
            return turn.host
        try:
            built = self._compiler.build(piece.graph)
        except WorkerLost as lost:
            raise InputError(f"the compiler was lost: {lost}") from None
        reads, shapes = [*map(turn.inputs.index, piece.inputs)], [*piece.outputs.values()]
        native = NativeTurn(built.open().bind(**constants), built.entry, reads, shapes)
        cache, key = self._compiler.cache, f"{built.key}_checked"
        if has_host() and not cache.read(key):  # new code must first give the host's own result
            if not distance(native(values), turn.host(values)) <= AGREEMENT:
                raise InputError(f"their result differs from its by more than {AGREEMENT:g}")
            cache.write(key, {"agreed": True})
        return native
