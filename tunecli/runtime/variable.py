"""Calling a kernel whose sizes may differ from call to call."""

from collections.abc import Callable, Sequence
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
        # For a quicker call: by the first input's shape, where that alone gives every size.
        self._by_first: dict[Any, Any] = {}
        freed, first = signature.freed, signature.inputs.index(signature.variables[0])
        self._first_tells = freed and all(s.name in freed.shapes[first] for s in freed.symbols)

    def __call__(self, *args: Any, out: Any = None, **named: Any) -> Any:
        if not named:
            try:
                return self._by_first[args[0].shape](*args, out=out)
            except (KeyError, IndexError, AttributeError, ValueError):
                pass  # a new size, or a mistake whose axis is named below. Nothing was written
        rest = [name for name in self._names if name not in self._held and name not in named]
        given = self._held | named | dict(zip(rest, args, strict=False))
        shapes = [getattr(given.get(name), "shape", None) for name in self._names]
        bound = self._by_shapes(*shapes)
        if self._first_tells and not self._held and shapes[0] is not None:
            if len(self._by_first) >= _REMEMBERED:
                self._by_first.clear()
            self._by_first[shapes[0]] = bound.__call__
        return bound(*args, out=out, **named)

    def at(self, shapes: Sequence[Any]) -> tuple[dict[str, int], Any]:
        """The sizes that the inputs' shapes give, and the bound kernel for them."""
        sizes = self._signature.sizes_of(dict(zip(self._names, shapes, strict=True)))
        return sizes, self._sized(sizes)

    def _for_shapes(self, *shapes: Any) -> Any:
        """What is missing or no array is left for the sized kernel to refuse, by name."""
        known = {n: tuple(s) for n, s in zip(self._names, shapes, strict=False) if s is not None}
        return self._sized(self._signature.sizes_of(known))
