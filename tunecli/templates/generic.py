"""Scheduling any operator's TE definition, for `x86.generic` and for plugins' templates.

Each stage of the definition becomes a loop nest of its own. A sum is taken in registers, inside
the nest of the stage that finishes it, and an elementwise stage with one reader is inlined.
"""

import itertools
import math
from abc import abstractmethod
from typing import Any

from tunecli.core.errors import InputError
from tunecli.core.space import Config
from tunecli.core.tensors import ITEM_BYTES, Signature
from tunecli.ops.base import Op
from tunecli.ops.loading import blaming_plugins
from tunecli.templates.base import Program, Template
from tunecli.templates.tir import round_up


def placeholders(op: Op) -> dict[str, Any]:
    from tvm import te

    return {t.name: te.placeholder(t.shape, t.dtype, t.name) for t in op.inputs()}


def defined(op: Op, tensors: dict[str, Any]) -> list[Any]:
    """The operator's outputs, as tensor expressions of its placeholders."""
    with blaming_plugins():  # here, or an error from TVM would count against each candidate
        results = list(op.define(dict(tensors)))
    found = [(tuple(map(int, result.shape)), str(result.dtype)) for result in results]
    if found != (declared := [(t.shape, t.dtype) for t in op.outputs()]):
        raise InputError(f"{type(op).__name__}.define gives {found}, but outputs() says {declared}")
    return results


def schedule_of(op: Op) -> Any:
    """A `tvm.s_tir.Schedule` of the operator's definition. A block has its stage's name."""
    from tvm import s_tir, te

    tensors = placeholders(op)
    # With 64-bit indices no offset overflows. TVM narrows those that it can prove to be small.
    function = te.create_prim_func([*tensors.values(), *defined(op, tensors)], "int64")
    return s_tir.Schedule(_element_aligned(function))


def _element_aligned(function: Any) -> Any:
    """TVM assumes, unchecked, that arguments are 64-byte aligned. Users' arrays are not."""
    import tvm_ffi
    from tvm import tirx

    def loosened(old: Any) -> Any:
        align = ITEM_BYTES[str(old.dtype)]
        return tirx.decl_buffer(old.shape, old.dtype, old.name, data_alignment=align, layout=None)

    buffers = {old: loosened(old) for old in function.params}
    return tvm_ffi.structural_map(function, (tirx.Var, lambda var: buffers.get(var, var)))


def _move_to_scratch(module: Any) -> int:
    """Put the tensors between stages into one more argument of `main`, and give its size.

    They would come from TVM's workspace, which calls on two of a GPU's streams would share.
    """
    from tvm import s_tir, tirx

    function = module["main"]
    root = function.body.block
    moved = [buffer for buffer in root.alloc_buffers if buffer.scope() == "global"]
    if not moved:
        return 0
    sizes = (math.prod(map(int, b.shape)) * ITEM_BYTES.get(str(b.dtype), 8) for b in moved)
    *starts, size = itertools.accumulate((round_up(n, 256) for n in sizes), initial=0)
    scratch = tirx.decl_buffer([size], "uint8", "scratch", layout=None)
    kept = [buffer for buffer in root.alloc_buffers if buffer.scope() != "global"]
    root = s_tir.SBlock([], [], [], "root", root.body, None, kept, [], root.annotations)
    places = [tirx.address_of(tirx.BufferLoad(scratch, [start])) for start in starts]
    views = [tirx.DeclBuffer(b, data=place) for b, place in zip(moved, places, strict=True)]
    body = tirx.SeqStmt([*views, s_tir.SBlockRealize([], True, root)])
    module["main"] = tirx.PrimFunc([*function.params, scratch], body, attrs=function.attrs)
    return size


class Scheduled(Template):
    """A template that schedules `Op.define`: give `declines`, `space` and `schedule`."""

    @abstractmethod
    def schedule(self, sch: Any, op: Any, target: Any, config: Config) -> None:
        """Transform `sch`, a `tvm.s_tir.Schedule`, in place."""

    def build(self, op: Any, target: Any, config: Config) -> Program:
        from tvm.s_tir import ScheduleError

        sch = schedule_of(op)
        with blaming_plugins(ScheduleError):  # that one may hold for this config alone
            self.schedule(sch, op, target, config)
        scratch_bytes = _move_to_scratch(sch.mod) if target.kind == "cuda" else 0
        tensors = tuple(op.inputs()), tuple(op.outputs())
        return Program(sch.mod, Signature(*tensors, shared_bytes=scratch_bytes))


class Generic(Scheduled):
    fallback = True

    def declines(self, op: Op, target: Any) -> str | None:
        return None

    def schedule(self, sch: Any, op: Op, target: Any, config: Config) -> None:
        for block, sums in _nests(sch):
            self.schedule_nest(sch, block, sums, target, config)

    @abstractmethod
    def schedule_nest(self, sch: Any, block: Any, sums: list, target: Any, config: Config) -> None:
        """Of one stage, and of the sums that it finishes."""


def outline(op: Op) -> tuple[int, int, int, float]:
    """The first output's last two axes longer than 1, its size, and the terms of each element."""
    shape = op.outputs()[0].shape
    *_, height, width = 1, 1, *(extent for extent in shape if extent > 1)
    return height, width, math.prod(shape), max(1, op.flops() / 2 / math.prod(shape))


def reduces(sch: Any, block: Any) -> bool:
    return any(axis.iter_type == axis.CommReduce for axis in sch.get(block).iter_vars)


def names_values(sch: Any, block: Any) -> bool:
    """Whether it holds a `Let`, on which TVM's vectoriser may fail."""
    import tvm_ffi
    from tvm import tirx

    found: list[Any] = []
    tvm_ffi.structural_walk(sch.get(block).body, (tirx.Let, found.append))
    return bool(found)


def is_nested(sch: Any, block: Any) -> bool:
    """A sum whose length depends on the data stands in an inner block, which is left as it is."""
    return bool(sch.get_child_blocks(block))


def _nests(sch: Any) -> list[tuple[Any, list[Any]]]:
    """Each stage that keeps a loop nest, with the sums to compute inside it."""
    arguments = sch.mod["main"].params
    nests: list[tuple[Any, list[Any]]] = []
    waiting: list[Any] = []  # sums that their one reader will finish
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        written = [region.source for region in sch.get(block).writes]
        internal = not any(buffer.same_as(given) for buffer in written for given in arguments)
        if is_nested(sch, block):
            nests.append((block, []))
        elif internal and _read_in_place(sch, block):
            if reduces(sch, block):
                waiting.append(block)
            else:
                sch.compute_inline(block)
        elif reduces(sch, block) and len(written) == 1:
            nests.append((sch.cache_write(block, 0, "local"), [block]))
        else:
            mine = [s for s in waiting if sch.get(sch.get_consumers(s)[0]).same_as(sch.get(block))]
            nests.append((block, mine))
    return nests


def _read_in_place(sch: Any, block: Any) -> bool:
    """Whether the stage has one reader, an elementwise stage that takes each element once."""
    readers, written = sch.get_consumers(block), sch.get(block).writes
    if len(readers) != 1 or len(written) != 1:
        return False
    if reduces(sch, readers[0]) or is_nested(sch, readers[0]):
        return False
    reader = sch.get(readers[0])
    own = [axis.var for axis in reader.iter_vars if int(axis.dom.extent) > 1]
    for read in reader.reads:
        if read.source.same_as(written[0].source):
            spans = [r for r, n in zip(read.region, read.source.shape, strict=True) if int(n) > 1]
            if len(spans) != len(own) or not all(map(_is_point, spans, own)):
                return False
    return True


def _is_point(span: Any, index: Any) -> bool:
    return span.min.same_as(index) and getattr(span.extent, "value", None) == 1


def _loops_by_kind(sch: Any, block: Any, depth: int = 0) -> tuple[list[Any], list[Any]]:
    """The block's spatial and reduction loops, of those from `depth` in: one for each axis."""
    loops = sch.get_loops(block)[depth:]
    terms = sum(axis.iter_type == axis.CommReduce for axis in sch.get(block).iter_vars)
    return loops[: len(loops) - terms], loops[len(loops) - terms :]


def spatial_loops(sch: Any, block: Any, least: int) -> list[Any]:
    """At least so many, with the loops of one turn outermost."""
    while len(loops := _loops_by_kind(sch, block)[0]) < least:
        present = sch.get_loops(block)
        sch.add_unit_loop(present[0] if present else block)
    loops.sort(key=lambda loop: int(sch.get(loop).extent) > 1)
    sch.reorder(*loops)
    return loops


def split_loop(sch: Any, loop: Any, inner: int) -> list[Any]:
    return sch.split(loop, [None, min(inner, int(sch.get(loop).extent))])


def sum_inside(sch: Any, block: Any, tile: Any, unroll: int) -> tuple[list[Any], list[Any]]:
    """Move a sum into the loop over tiles, its terms outermost. Gives the tile's own loops."""
    sch.compute_at(block, tile, preserve_unit_loops=True)
    sch.set_scope(block, 0, "local")
    loops = sch.get_loops(block)
    depth = next(d for d, loop in enumerate(loops) if sch.get(loop).same_as(sch.get(tile))) + 1
    spatial, terms = _loops_by_kind(sch, block, depth)
    sch.reorder(*terms, *spatial)
    last = next((loop for loop in reversed(terms) if int(sch.get(loop).extent) > 1), None)
    if last is not None and unroll > 1:
        sch.unroll(split_loop(sch, last, unroll)[1])
    spatial = [loop for loop in spatial if getattr(sch.get(loop).extent, "value", 1) > 1]
    return spatial[:-1], spatial[-1:]
