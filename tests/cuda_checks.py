"""What the CUDA tests run in a worker process, on a GPU or on the emulator."""

import itertools
import os
import random
from unittest import mock

import numpy as np
from random_ops import checked, job_for, make_op

from tunecli.core.records import HEADROOM, Candidate
from tunecli.measure import trial
from tunecli.ops.base import widened
from tunecli.targets.backend import describe
from tunecli.templates import matches, templates


def spaces(op, gpu, globs=()):
    allowed = HEADROOM * op.default_tolerance()
    return {
        name: template.space(op, gpu, allowed)
        for name, template in templates("cuda").items()
        if matches(name, globs) and not template.declines(op, gpu)
    }


def outcomes(keys, globs, samples, seed=0, with_default=True):
    """Each candidate's template, config and outcome."""
    op, gpu, rng = make_op(**keys), describe("cuda", None), random.Random(seed)
    return [
        (name, config, checked(op, name, config, gpu))
        for name, space in spaces(op, gpu, globs).items()
        for config in [space.default] * with_default + [space.sample(rng) for _ in range(samples)]
    ]


def _configured(op, gpu, template, knobs):
    space = spaces(op, gpu, [template])[template]
    rng = random.Random(0)
    others = itertools.chain([space.default], (space.sample(rng) for _ in range(1000)))
    return next(config | knobs for config in others if space.holds(config | knobs))


def outcome(keys, template, knobs):
    """Of a config with these knobs, built anew."""
    op, gpu = make_op(**keys), describe("cuda", None)
    trial._kernels.clear()
    return checked(op, template, _configured(op, gpu, template, knobs), gpu)


def spoilt(keys, template, knobs, value):
    """Two runs' outputs and the reference, where some inputs are `value`."""
    op, gpu, rng = make_op(**keys), describe("cuda", None), np.random.default_rng(1)
    job, candidate = job_for(op, gpu), Candidate(template, _configured(op, gpu, template, knobs))
    arrays = op.test_inputs(rng, signed=True)
    flat = arrays["input"].reshape(-1)
    flat[[0, flat.size // 2, flat.size - 3]] = value
    with np.errstate(invalid="ignore"):
        (wanted,) = op.reference(widened(arrays))
    x = arrays.pop("input")
    with mock.patch.dict(os.environ, EMULATOR_EXPECTS_NAN="1"):
        compiled = job.backend.compile(trial.program(job, candidate), gpu)
    call = job.backend.kernel(compiled, gpu).bind(**arrays)
    return call(x), call(x), wanted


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
