"""Formulas, slices, transpositions and concatenations as ONNX nodes."""

from collections.abc import Sequence

import numpy as np

from tunecli.ops.tensor.expression import Expression
from tunecli.ops.tensor.rearranging import Concat, Slice, Transpose
from tunecli.peers.onnx_graph import PeerGraph, Value, build, formula_nodes


@build.register
def _expression(op: Expression, g: PeerGraph) -> Sequence[Value]:
    y = formula_nodes(g, op.expression, g.values, op.dtype)
    used = [t.shape for t in op.inputs() if t.name in op.expression.names]
    if op.expression.args and np.broadcast_shapes(*used) == op.out_shape:
        return [y]
    return [g.node("Expand", y, np.array(op.out_shape, "int64"))]


@build.register
def _concat(op: Concat, g: PeerGraph) -> Sequence[Value]:
    return [g.node("Concat", *(g.values[t.name] for t in op.inputs()), axis=op.axis)]


@build.register
def _slice(op: Slice, g: PeerGraph) -> Sequence[Value]:
    before_all = np.iinfo("int64").min
    ranges = enumerate(walk.indices for walk in op.walks())
    rows = [(r.start, before_all if r.stop < 0 else r.stop, d, r.step) for d, r in ranges]
    return [g.node("Slice", g.values["input"], *np.array(rows, "int64").T.copy())]


@build.register
def _transpose(op: Transpose, g: PeerGraph) -> Sequence[Value]:
    return [g.node("Transpose", g.values["input"], perm=op.order)]
