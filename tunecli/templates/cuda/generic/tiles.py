"""Kernels in which each thread computes a tile of outputs, straight from a graph of values."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.core.space import Config
from tunecli.core.tensors import Tensor
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.generic.stages import Element, Loop, Thread, alignment, kernels_of
from tunecli.templates.cuda.generic.values import ScalarValue, post_order
from tunecli.templates.tir import Expr, Memory, ceil_div


@dataclass(frozen=True)
class Tile:
    """A thread takes `run` neighbours in memory, from each of `rows` rows that are `pitch` apart.

    The tensor is seen as [outer, height, pitch]. Where `rows` does not divide the height, the
    last tile moves back and overlaps the one before.
    """

    outer: int
    height: int
    pitch: int
    rows: int
    run: int

    @classmethod
    def of(cls, shape: Sequence[int], axis: int, rows: int, run: int) -> "Tile":
        """`axis` counts from the end. The last axis is cut into `rows` equal parts."""
        size, height, pitch = math.prod(shape), 1, math.prod(shape)
        if rows > 1 and axis == -1 and shape:
            height = math.gcd(rows, shape[-1])
            pitch = shape[-1] // height
        elif rows > 1 and -axis <= len(shape):
            height, pitch = shape[axis], math.prod(shape[axis + 1 :])
        return cls(size // height // pitch, height, pitch, min(rows, height), math.gcd(run, pitch))

    @property
    def extents(self) -> tuple[int, int, int]:
        """Of the threads."""
        return self.outer, ceil_div(self.height, self.rows), self.pitch // self.run

    def places(self, t: Thread, item: ScalarValue) -> list[ScalarValue]:
        outer, down, across = t.unravel(item, self.extents)
        top = t.extreme("Min", t.linear((down, self.rows)), t.constant(self.height - self.rows))
        first = t.linear((outer, self.height * self.pitch), (top, self.pitch), (across, self.run))
        shifts = (row * self.pitch + i for row in range(self.rows) for i in range(self.run))
        return [t.sum(first.terms, first.shift + shift) for shift in shifts]


def emit_definition(frame: Frame, results: dict[str, Any], tiled: Sequence[int], c: Config) -> None:
    """Launches that write each tensor expression into the memory of its name.

    The config's tile was chosen for the shape `tiled`, and serves other large stages of that rank.
    """
    for writes in kernels_of(frame, results, c["fuse"]):
        shape = next(iter(writes))[0].shape
        alike = shape == tiled or (len(shape) == len(tiled) and math.prod(shape) > 1 << 16)
        tile = Tile.of(shape, c["axis"], *((c["rows"], c["run"]) if alike else (1, 1)))
        _emit_kernel(frame, writes, tile, c["threads"], c["unroll"])


def _emit_kernel(
    frame: Frame, writes: dict[Element, list[Tensor]], tile: Tile, threads: int, unroll: int
) -> None:
    t, count = Thread([stage for stage, _ in writes], unroll), math.prod(tile.extents)
    item = t.node("item", "int64", span=(0, count - 1))
    stores: dict[tuple[Tensor, ScalarValue], dict[int, ScalarValue]] = defaultdict(
        dict
    )  # by vector, and lane
    for place in tile.places(t, item):
        index = t.unravel(place, next(iter(writes))[0].shape)
        for element, tensors in writes.items():
            for tensor in tensors:
                lane = place.shift % math.gcd(alignment(tensor, place), tile.run)
                vector = t.sum(place.terms, place.shift - lane)
                stores[tensor, vector][lane] = t.element(*element, index)

    # Unless it knows that few blocks will run, the compiler saves registers by loading late.
    each = ceil_div(blocks := ceil_div(count, threads), frame.gpu.multiprocessors)
    with frame.launch("tiles", blocks, threads, resident=each * (each * threads <= 768)) as k:
        wide = "int32" if count + threads < 2**31 else "int64"
        own = k.let(k.block_index.astype(wide) * threads + k.thread.astype(wide), "item")
        k.await_inputs()
        with k.when(count % threads == 0 or own < k.const(count, wide)):
            writer = _Writer(k, {item: own.astype(item.dtype)})
            writer.compute([v for (_, at), lanes in stores.items() for v in (at, *lanes.values())])
            for (tensor, at), lanes in stores.items():
                writer.store(tensor, at, lanes)


def _needs(node: Any) -> Sequence[Any]:
    if isinstance(node, Loop):
        return [*node.extents, *(v for key, pair in node.carried.items() for v in (key, *pair))]
    return [node.detail] if node.kind == "result" else node.args


class _Writer:
    """Emits each value once, in the outermost loop where it is known."""

    def __init__(self, k: Launch, given: dict[ScalarValue, Any]) -> None:
        self.k, self.found = k, given
        self._lanes: dict[ScalarValue, set[int]] = defaultdict(
            set
        )  # those of a vector that are used

    def compute(self, results: Sequence[ScalarValue]) -> None:
        nodes: list[Any] = list(post_order(results, _needs))
        for node in nodes:
            if isinstance(node, ScalarValue) and node.kind == "lane":
                self._lanes[node.args[0]].add(node.detail)
        levels: dict[ScalarValue, tuple[Loop, int]] = {}
        bodies: dict[tuple[Loop, int], list[ScalarValue]] = defaultdict(list)
        for node in nodes:
            if isinstance(node, Loop):
                self._loop(node, [bodies[node, depth] for depth in range(len(node.extents))])
            elif node.kind in ("counter", "carried"):
                loop, depth = node.detail
                levels[node] = loop, depth if node.kind == "counter" else len(loop.extents) - 1
            elif node.kind != "result" and (
                inside := [levels[a] for a in node.args if a in levels]
            ):
                levels[node] = max(inside, key=lambda level: level[1])
                bodies[levels[node]].append(node)
            elif node not in self.found:
                self._emit(node)

    def _loop(self, loop: Loop, bodies: list[list[ScalarValue]]) -> None:
        k = self.k
        totals = {
            key: k.variable(self._as(first, key.dtype)) for key, (first, _) in loop.carried.items()
        }
        self.found |= {key: total.value for key, total in totals.items()}
        with contextlib.ExitStack() as nest:
            for counter, extent, body in zip(loop.counters, loop.extents, bodies, strict=True):
                turn = nest.enter_context(k.loop(extent.known or self._as(extent, "int32")))
                self.found[counter] = k.index(turn)
                for node in body:
                    self._emit(node)
            after = [k.let(self._as(value, key.dtype)) for key, (_, value) in loop.carried.items()]
            for total, value in zip(totals.values(), after, strict=True):
                total.value = value

    def _as(self, node: ScalarValue, dtype: str) -> Expr:
        return self.found[node] if node.dtype == dtype else self.found[node].astype(dtype)

    def _emit(self, node: ScalarValue) -> None:
        if node.kind == "vector":
            self.found[node] = self._load(node)
        elif node.kind == "name":
            self.found[node] = node.detail
        elif node.known is not None:
            self.found[node] = self.k.const(node.known, node.dtype)
        else:
            self.found[node] = self.k.let(self._expression(node).astype(node.dtype))

    def _expression(self, node: ScalarValue) -> Expr:
        k, tirx, args = self.k, self.k.tirx, node.args
        common = max(v.dtype for v in (node, *args))  # of integers, the widest
        match node.kind:
            case "lane":
                return k.read(self.found[args[0]], node.detail)
            case "result":
                return self.found[args[0]]
            case "sum":
                reach = sum(abs(n) * max(v.high, -v.low) for v, n in node.terms.items())
                common = "int64" if reach + abs(node.shift) >= 2**31 else common
                terms = [self._as(v, common) * k.const(n, common) for v, n in node.terms.items()]
                return sum(terms[1:], terms[0]) + k.const(node.shift, common)
            case "quotient" | "remainder":
                unsigned = f"u{args[0].dtype}"
                operation = tirx.Div if node.kind == "quotient" else tirx.Mod
                return operation(self._as(args[0], unsigned), k.const(node.detail, unsigned))
            case "Cast" if "float16" in node.detail:
                bits = k.pure("uint16", f"to_{node.detail}", self._as(args[0], "float32"))
                return k.pure("float32", f"from_{node.detail}", bits)
            case "Cast":
                return self.found[args[0]].astype(node.detail)
            case "Select":
                return tirx.Select(
                    self.found[args[0]], *(self._as(v, node.dtype) for v in args[1:])
                )
            case "call":
                name, *given = node.detail
                own, *theirs = ("float32" if "float16" in dtype else dtype for dtype in given)
                values = (self._as(v, t or v.dtype) for v, t in zip(args, theirs, strict=True))
                return tirx.call_intrin(own, name, *values)
        return getattr(tirx, node.kind)(*(self._as(v, common) for v in args))

    def _load(self, vector: ScalarValue) -> Memory:
        """The narrowest aligned part that holds the lanes in use."""
        k, tensor, (at,) = self.k, vector.detail, vector.args
        first, last = min(self._lanes[vector]), max(self._lanes[vector])
        width = 1 << (first ^ last).bit_length()
        first -= first % width
        inside: Expr = True
        if at.low < 0 or at.high >= tensor.size:
            unsigned = "uint32" if at.dtype == "int32" and tensor.size < 2**31 else "uint64"
            inside = self.found[at].astype(unsigned) < k.const(tensor.size, unsigned)
        values = self._registers(tensor, width)
        k.copy(values, k.memory(tensor.name) + self.found[at] + first, width, inside)
        return values + -first

    def store(self, tensor: Tensor, at: ScalarValue, lanes: dict[int, ScalarValue]) -> None:
        values = self._registers(tensor, len(lanes))
        for lane, node in lanes.items():
            if node.kind == "Cast" and node.detail == tensor.dtype != values.dtype:
                node = node.args[0]  # storing it rounds it
            self.k.write(values, lane, self.found[node].astype(values.dtype))
        self.k.copy(self.k.memory(tensor.name) + self.found[at], values, len(lanes))

    def _registers(self, tensor: Tensor, count: int) -> Memory:
        return self.k.array("float32" if "float16" in tensor.dtype else tensor.dtype, count)
