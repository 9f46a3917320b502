"""What the CUDA tests run in a worker process, on a GPU or on the emulator."""

import itertools
import random
from dataclasses import replace
from unittest import mock

import numpy as np
from hard_data import Subject, all_faults, inexact_filters
from random_ops import checked, job_for, make_op

from tunecli.core.records import HEADROOM, Candidate
from tunecli.core.settings import Settings
from tunecli.graph.builder import Builder
from tunecli.graph.graph import Constant
from tunecli.measure import trial
from tunecli.models.compiler import Compiler
from tunecli.ops.base import widened
from tunecli.targets.backend import describe
from tunecli.templates import matches, templates


def spaces(op, gpu, globs=(), tolerance=None):
    tolerance = tolerance or op.default_tolerance()
    return {
        name: template.space(op, gpu, HEADROOM * tolerance)
        for name, template in templates("cuda").items()
        if matches(name, globs) and not template.declines(op, gpu)
        if template.least_tolerance <= tolerance
    }


def outcomes(keys, globs, samples, seed=0, with_default=True):
    """Each candidate's template, config and outcome."""
    op, gpu, rng = make_op(**keys), describe("cuda", None), random.Random(seed)
    return [
        (name, config, checked(op, name, config, gpu))
        for name, space in spaces(op, gpu, globs).items()
        for config in [space.default] * with_default + [space.sample(rng) for _ in range(samples)]
    ]


def _configured(op, gpu, template, knobs, tolerance=None):
    space = spaces(op, gpu, [template], tolerance)[template]
    rng = random.Random(0)
    others = itertools.chain([space.default], (space.sample(rng) for _ in range(1000)))
    return next(config | knobs for config in others if space.holds(config | knobs))


def _job(keys):
    """The keys may have a tolerance."""
    op = make_op(**{key: value for key, value in keys.items() if key != "tolerance"})
    job = job_for(op, describe("cuda", None))
    return replace(job, tolerance=keys.get("tolerance", job.tolerance))


def _candidate(job, template, knobs):
    return Candidate(template, _configured(job.op, job.target, template, knobs, job.tolerance))


def applies(keys, template):
    job = _job(keys)
    return bool(spaces(job.op, job.target, [template], job.tolerance))


def forget_kernels():
    trial._kernels.clear()


def outcome(keys, template, knobs):
    """Of a config with these knobs, built anew."""
    forget_kernels()
    candidate = _candidate(job := _job(keys), template, knobs)
    compiled = trial.build(job, candidate)
    return trial.measure(job, candidate, 0, None) if compiled.status == "built" else compiled


def chain_outcome(keys, algorithm):
    """With this algorithm for the first layer."""
    job = _job(keys)
    space = spaces(job.op, job.target, ["chain"])["cuda.chain"]
    configs = itertools.chain([space.default], space.neighbours(space.default))
    config = next(c for c in configs if c["layer0.algorithm"] == algorithm)
    return checked(job.op, "cuda.chain", config, job.target)


def built(keys, template, knobs):
    """The job, and the kernel of a config with these knobs."""
    candidate = _candidate(job := _job(keys), template, knobs)
    return job, job.backend.kernel(trial.compiled(job, candidate), job.target)


def hard_faults(keys, template, knobs):
    """On hard data, hard weights and hand-made filters."""
    candidate, rng = _candidate(job := _job(keys), template, knobs), np.random.default_rng(0)
    kernel = Subject(job.op, template, candidate.config, job.target, job.tolerance)
    return [*all_faults(kernel, rng), *inexact_filters(kernel, rng)]


def of_ordinary_data(keys, template, knobs):
    job, kernel = built(keys, template, knobs)
    return kernel.bind(**job.op.test_inputs(np.random.default_rng(0), signed=False))()


def bias_of_long_sums():
    """The mean relative error of `cuda.mma`, which adds everything up on the tensor cores."""
    keys = {"op": "matmul", "m": 16, "n": 16, "k": 2048, "dtype": "float16", "out_dtype": "float32"}
    job, kernel = built(keys, "cuda.mma", {"split": 1})
    rng = np.random.default_rng(0)
    arrays = {t.name: rng.uniform(0.5, 1, t.shape).astype(np.float16) for t in job.op.inputs()}
    return np.mean(kernel.bind(**arrays)() / job.op.reference(widened(arrays))[0] - 1)


def spoilt(keys, template, knobs, value):
    """Two runs' outputs and the reference, where some inputs are `value`."""
    job, kernel = built(keys, template, knobs)
    arrays = job.op.test_inputs(np.random.default_rng(1), signed=True)
    flat = arrays["input"].reshape(-1)
    flat[[0, flat.size // 2, flat.size - 3]] = value
    with np.errstate(invalid="ignore"):
        (wanted,) = job.op.reference(widened(arrays))
    x = arrays.pop("input")
    call = kernel.bind(**arrays)
    return call(x), call(x), wanted


def timed_as_a_graph(keys, template):
    """Of a second timing: its milliseconds, the calls that Python made, and the output's error."""
    from tunecli.targets.cuda import graphs

    job, kernel = built(keys, template, {})
    tests = trial.Fixture(job)
    call = mock.Mock(wraps=tests.calls(kernel)[0])
    clock = graphs.clock(graphs.capture, call, job.target)
    clock(2)
    call.reset_mock()
    job.backend.fill(*tests.outputs, np.nan)
    return clock(2), call.call_count, tests.cases[0].error([tests.outputs[0].numpy()])


def shifted(keys, template, mean):
    """The output and the reference, for an input with this mean."""
    job, kernel = built(keys, template, {})
    arrays = job.op.test_inputs(np.random.default_rng(0), signed=True)
    arrays["input"] = arrays["input"] + np.float32(mean)
    return kernel.bind(**arrays)(), job.op.reference(widened(arrays))[0]


def of_a_graph(plugins):
    """A small model's output, and that of its nodes' references. Two of its nodes are alike."""
    b, rng = Builder(), np.random.default_rng(0)
    shapes = {"first": (8, 8, 3, 3), "second": (8, 8, 3, 3), "shift": (6, 1)}
    sources = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    first, second, shift = (Constant.source(*pair, "float32") for pair in shapes.items())
    keys = {"groups": 1, "stride": [1, 1], "dilation": [1, 1], "padding": [[1, 1], [1, 1]]}
    skip = b.conv(keys, b.input((1, 8, 6, 5), "float32"), first, None, transposed=False)
    deep = b.conv(keys, skip, second, None, transposed=False)
    b.output(b.elementwise("x + shift", x=b.concat([deep, skip], 1), shift=shift))
    graph, x = b.graph(), rng.normal(size=(1, 8, 6, 5)).astype(np.float32)
    with Compiler(Settings(target="cuda", plugins=plugins, workers=1)) as compiler:
        model = compiler.build(graph).open().bind(**graph.constant_arrays(sources))
    values = {graph.inputs[0].name: x}
    for node in graph.nodes:
        arrays = {}
        for tensor in node.op.inputs():
            operand = node.inputs[tensor.name]
            array = values[operand] if isinstance(operand, str) else operand.array(sources)
            arrays[tensor.name] = array.reshape(tensor.shape)
        (values[node.output],) = node.op.reference(widened(arrays))
    return (y := model(x)), values[graph.outputs[0].name].reshape(y.shape)


def with_strays(keys, tensor, strays):
    """Each template's outputs, and the reference, where every seventh of a tensor is a stray."""
    op, gpu, rng = make_op(**keys), describe("cuda", None), np.random.default_rng(0)
    job, arrays = job_for(op, gpu), op.test_inputs(rng, signed=True)
    chosen = arrays[tensor].reshape(-1)[::7]
    with np.errstate(all="ignore"):
        chosen[:] = rng.choice(strays, chosen.size).astype(chosen.dtype)
        wanted = op.reference(widened(arrays))
    found = [
        job.backend.kernel(trial.compiled(job, Candidate(name, space.default)), gpu).bind(
            **arrays
        )()
        for name, space in spaces(op, gpu).items()
    ]
    return [outputs if len(wanted) > 1 else [outputs] for outputs in found], wanted


def scratch_and_host(keys, template):
    """Of the default config: its scratch bytes, and the code that launches it."""
    op, gpu = make_op(**keys), describe("cuda", None)
    kernel = trial.compiled(
        job_for(op, gpu), Candidate(template, _configured(op, gpu, template, {}))
    )
    return kernel.signature.scratch_bytes(1), kernel.module.host
