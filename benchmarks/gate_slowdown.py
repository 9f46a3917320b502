"""A plugin for gate.py: every call of the current kernel takes 15% longer."""

from time import perf_counter
from types import SimpleNamespace

from tunecli.bench import contenders

SLOWDOWN = 0.15
_enter = contenders._enter


def _stretched(call):
    def slower(*inputs, out):
        started = perf_counter()
        call(*inputs, out=out)
        until = started + (perf_counter() - started) * (1 + SLOWDOWN)
        while perf_counter() < until:
            pass

    return slower


def enter(role, job, kernel, shared):
    slow = SimpleNamespace(
        signature=kernel.signature, bind=lambda **c: _stretched(kernel.bind(**c))
    )
    return _enter(role, job, slow if role == contenders.OURS else kernel, shared)


contenders._enter = enter
