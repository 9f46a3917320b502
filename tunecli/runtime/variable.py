"""Calling a kernel whose sizes may differ from call to call."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tunecli.core.tensors import Signature

_REMEMBERED = 256  # sizes


class AnySize:
    """Finds the sizes from a call's inputs, and hands the call to the bound kernel for those.

    `held` are the inputs that `bind` was given, and `sized` makes that kernel.
    """

    def __init__(
        self, signature: Signature, held: dict[str, Any], sized: Callable[[dict[str, int]], Any]
    ) -> None:
        self._signature, self._held, self._sized = signature, held, sized
        self._names = [tensor.name for tensor in signature.variables]
        self._by_shapes = lru_cache(_REMEMBERED)(self._for_shapes)

    def __call__(self, *args: Any, out: Any = None, **named: Any) -> Any:
        if named or self._held:
            rest = [name for name in self._names if name not in self._held and name not in named]
            given = self._held | named | dict(zip(rest, args, strict=False))
            shapes = [getattr(given.get(name), "shape", None) for name in self._names]
        else:
            shapes = [getattr(value, "shape", None) for value in args]
        return self._by_shapes(*shapes)(*args, out=out, **named)

    def _for_shapes(self, *shapes: Any) -> Any:
        """What is missing or no array is left for the sized kernel to refuse, by name."""
        known = {n: tuple(s) for n, s in zip(self._names, shapes, strict=False) if s is not None}
        return self._sized(self._signature.sizes_of(known))
