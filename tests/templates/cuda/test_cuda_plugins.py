"""Users' own operators and schedules on CUDA."""

import cuda_checks
import pytest

from tunecli.ops.loading import load_plugins

PLUGIN = """
import numpy as np
from tunecli.core.space import Space
from tunecli.core.tensors import Tensor
from tunecli.ops.base import Op
from tunecli.templates.generic import Scheduled

class Softmax(Op):
    names = ("softmax_and_argmax",)
    rows: int
    columns: int

    def inputs(self):
        return [Tensor("x", (self.rows, self.columns), "float32")]

    def outputs(self):
        y = Tensor("y", (self.rows, self.columns), "float32")
        return [y, Tensor("at", (self.rows,), "int32")]

    def reference(self, arrays):
        powers = np.exp(arrays["x"])
        return [powers / powers.sum(1, keepdims=True), arrays["x"].argmax(1)]

    def define(self, tensors):
        from tvm import te, tirx

        def larger(a, b):
            return [tirx.Select(b[1] > a[1], new, old) for old, new in zip(a, b)]

        first = te.comm_reducer(larger, lambda i, v: [tirx.const(-1, i), te.min_value(v)])
        x, j, k = tensors["x"], te.reduce_axis((0, self.columns)), te.reduce_axis((0, self.columns))
        at, top = te.compute((self.rows,), lambda i: first((j.var, x[i, j]), axis=j), "top")
        total = te.compute((self.rows,), lambda i: te.sum(te.exp(x[i, k] - top[i]), k), "total")
        return [te.compute(x.shape, lambda i, c: te.exp(x[i, c] - top[i]) / total[i], "y"), at]

class ByRows(Scheduled):
    name = "cuda.by_rows"
    targets = ("cuda",)
    computes = Softmax

    def space(self, op, target, tolerance):
        return Space()

    def schedule(self, sch, op, target, config):
        for block in sch.get_child_blocks(sch.get_sblock("root")):
            sch.bind(sch.get_loops(block)[0], "threadIdx.x")
"""
KEYS = {"op": "softmax_and_argmax", "rows": 6}


@pytest.fixture(scope="module")
def extended(device, tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugin") / "softmax.py").write_text(PLUGIN)
    device.call(load_plugins, [path])
    return device


@pytest.mark.parametrize("columns", [5, 200])
def test_the_generic_template_takes_several_stages_and_a_reduction_of_pairs(extended, columns):
    outcomes = extended.call(cuda_checks.outcomes, KEYS | {"columns": columns}, ["generic"], 1)
    assert [outcome.status for *_, outcome in outcomes] == ["ok", "ok"]


@pytest.mark.parametrize("template", ["cuda.generic", "cuda.by_rows"])
def test_intermediates_lie_in_the_calls_own_scratch(extended, template):
    """Calls on two streams would share TVM's workspace."""
    keys = KEYS | {"columns": 200}
    assert extended.call(cuda_checks.outcome, keys, template, {}).status == "ok"
    scratch_bytes, host = extended.call(cuda_checks.scratch_and_host, keys, template)
    assert scratch_bytes > 0
    assert "Workspace" not in host
