"""Building an operator's kernels, and running them on tensors that end at guard pages."""

import ctypes
import mmap
import random
from functools import cache

import numpy as np
import yaml

from tunecli.core.tensors import numpy_dtype
from tunecli.measure.oracle import make_cases, poison
from tunecli.ops import operators
from tunecli.runtime.kernel import Kernel
from tunecli.targets.backend import backend_for, describe
from tunecli.templates import templates


@cache
def cpu(arch=None):
    return describe(f"x86:{arch}" if arch else "x86", 1)


def operator(keys):
    """From a mapping, or from the inside of one in YAML."""
    keys = yaml.safe_load("{" + keys + "}") if isinstance(keys, str) else keys
    return operators()[keys["op"]].model_validate(keys)


def kernels(op, target=None, samples=0, fallback=None, only=None):
    """(label, kernel) for the default and some random configs of each template that applies."""
    target, backend = target or cpu(), backend_for("x86")
    for name, template in templates("x86").items():
        if template.refuses(op, target) or fallback not in (None, template.fallback):
            continue
        if only not in (None, name.removeprefix("x86.")):
            continue
        space, rng = template.space(op, target, 0.7 * op.default_tolerance()), random.Random(op.key)
        for config in [space.default, *(space.sample(rng) for _ in range(samples))]:
            compiled = backend.compile(template.build(op, target, config), target)
            yield f"{name} {config}", backend.kernel(compiled, target)


def best_kernel(op):
    """The operator's own template where one applies, and else the generic one."""
    return (next(kernels(op, fallback=False), None) or next(kernels(op)))[1]


def guarded(array, at_end):
    """A copy that ends, or starts, right at memory that must not be touched."""
    page, size = mmap.PAGESIZE, array.nbytes
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in 0, page + inner:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, page + (inner - size) * at_end)
    copy[...] = array
    return copy


def run(kernel, inputs, at_end=True, tensors=None):
    """The outputs, as a list. `tensors` are those of a variable kernel at this size."""
    outs = [
        guarded(np.full(t.shape, poison(t.dtype), numpy_dtype(t.dtype)), at_end)
        for t in tensors or kernel.signature.outputs
    ]
    bound = kernel.bind(**{name: guarded(array, at_end) for name, array in inputs.items()})
    bound(out=outs if len(outs) > 1 else outs[0])
    return outs


def assert_correct(op, built, cases=None):
    cases = cases or make_cases(op)
    for label, kernel in built:
        for index, case in enumerate(cases):
            # Three threads part in the middle of things.
            threaded = Kernel(kernel.module, kernel.signature, 1 + 2 * index)
            error = case.error(run(threaded, case.inputs, at_end=index == 0))
            assert error <= op.default_tolerance(), label
