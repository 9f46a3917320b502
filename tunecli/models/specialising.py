"""Compiling a turn of an exported model for sizes that it has not met."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from tunecli.core.errors import InputError
from tunecli.core.machine import c_compiler
from tunecli.core.settings import Settings
from tunecli.graph.graph import Unsupported
from tunecli.measure.worker import WorkerLost
from tunecli.models.agreement import AGREEMENT, distance
from tunecli.models.compiler import Compiler
from tunecli.runtime.host import has_host
from tunecli.runtime.model import Call
from tunecli.runtime.turns import Fit, NativeTurn, SizedTurn
from tunecli.spec.importers.onnx.graph import ModelGraph
from tunecli.spec.importers.onnx.translation import translate


def specialised(turn: SizedTurn, values: Sequence[Any]) -> Call:
    """The host takes what our operators cannot, such as an empty batch or a wrong size."""
    if not c_compiler():
        raise InputError("compiling needs cc, gcc or clang on PATH")
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(turn.inputs, values, strict=True)
    }
    graph = ModelGraph(onnx.load_from_string(turn.source()), types)
    try:
        piece = translate(graph, graph.nodes, turn.outputs)
        constants = piece.graph.constant_arrays(piece.sources)
    except Unsupported as reason:
        if not has_host():
            raise InputError(str(reason)) from None
        return turn.host
    try:
        with Compiler(Settings(target=turn.target, threads=turn.threads)) as compiler:
            built = compiler.build(piece.graph)
    except WorkerLost as lost:
        raise InputError(f"the compiler was lost: {lost}") from None
    fit = Fit(**piece.fit(turn.inputs))
    native = NativeTurn(built.open().bind(**constants), built.entry, fit)
    cache, key = compiler.cache, f"{built.key}_checked"
    if has_host() and not cache.read(key):  # new code must first give the host's own result
        if not distance(native(values), turn.host(values)) <= AGREEMENT:
            raise InputError(f"their result differs from its by more than {AGREEMENT:g}")
        cache.write(key, {"agreed": True})
    return native
