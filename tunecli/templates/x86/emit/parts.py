"""Parts of a kernel that a search compiles once for all its candidates.

Half of a guarded kernel's code is the same whatever its knobs. While a search builds it, that
code stands in functions of its own, which the compiler knows again by their hash. Where a region
lies depends on the knobs, so the caller lists the addresses. Outside a search, and wherever the
sizes are free, the same code is emitted in the caller itself.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit.frame import Function


class _Part(Function):
    """Its one parameter is the address of a list of int64, which the caller has worked out."""

    def __init__(self, caller: Function) -> None:
        self._caller = caller
        self.listed: list[Expr] = []
        self._starts: dict[str, tuple[Expr, str]] = {}
        super().__init__(caller.frame, (), ())

    def _take_arguments(self, *_: Any) -> Expr:
        self._list = self.scalar_parameter("list")
        self._thread_bytes = self.taken(self._caller.known(self.frame.thread_bytes))
        return self.taken(self._caller.threads)

    def taken(self, value: Expr) -> Expr:
        """Add a value of the caller's to the list. It is read once, before all the loops."""
        self.listed.append(value)
        inner, self._blocks = self._blocks, self._blocks[:1]
        value = self.system("load", self._list + 8 * (len(self.listed) - 1))
        self._blocks = inner
        return value

    def memory(self, name: str, dtype: str | None = None, thread: Expr = None) -> Memory:
        caller, region = self._caller, self.frame.regions.get(name)
        if name not in self._starts:
            first = caller.memory(name, thread=0)
            self._starts[name] = self.taken(caller.address(first)), first.dtype
        start, own_dtype = self._starts[name]
        if region and region.area == "private":
            start += (self.thread if thread is None else thread) * self._thread_bytes
        return self.view_at(start, dtype or own_dtype, name)


@contextlib.contextmanager
def apart(f: Function) -> Iterator[Function]:
    """The function in which to emit a part. Call this outside any `parallel` block.

    The part may use a value of `f` only through its `taken`.
    """
    if not f.cpu.searching or f.symbols:
        yield f
        return
    from tvm_ffi import structural_hash

    part = _Part(f)
    yield part
    function = part.function("part")
    name = f"part_{structural_hash(function) % 2**64:016x}"
    f.frame.parts[name] = function.with_attr("global_symbol", name)
    listed = f.array("int64", len(part.listed), name="list")
    for at, value in enumerate(part.listed):
        f.write(listed, at, f.cast(f.index(value), "int64"))
    f.call(f.tirx.call_packed(name, f.address(listed)))
