"""Applying one small matrix along each axis of a tile of vectors."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tunecli.templates.bilinear import Axis, apply_matrix, matrix_operations
from tunecli.templates.tir import Expr, Memory, lane_count, ravel
from tunecli.templates.x86.emit.vector import VectorEmitter, lanes_of
from tunecli.templates.x86.winograd.placement import Index

Line = list[tuple[Index, Expr]]  # a line of results, each with its place in the tile


@cache
def _is_identity(axis: Axis, name: str) -> bool:
    matrix = getattr(axis, name)
    return matrix.shape[0] == matrix.shape[1] and bool((matrix == np.eye(len(matrix))).all())


def passes(axes: Sequence[Axis], name: str) -> list[int]:
    """The axes in the order of their passes. Those with nothing to do have none."""
    order = list(reversed(range(len(axes))))
    return [d for d in order if not _is_identity(axes[d], name)] or order[:1]


def transform(
    f: VectorEmitter,
    axes: Sequence[Axis],
    name: str,
    between: Memory,
    load: Callable[[Index], Expr],
    store: Callable[[Line], None],
    present: Callable[[dict[int, Expr]], Expr] = lambda _: True,
    wanted: Callable[[dict[int, Expr]], Expr] = lambda _: True,
) -> None:
    """Apply each axis's matrix `name`, a line at a time. Only the line is unrolled.

    The passes work in place in `between`, and in its type. It is not on the stack, which TVM
    aligns to 16 bytes only.

    A line of the first pass that is not `present` is all zeros, and is not loaded. A line of the
    last that is not `wanted` is skipped. Both are given the line's place along the other axes.
    """
    matrices = [getattr(axis, name) for axis in axes]
    shape, order = [matrix.shape[1] for matrix in matrices], passes(axes, name)
    zero = f.splat(0, lanes_of(f.cpu, "float32"), between.dtype)
    lanes, room = lane_count(zero), [max(matrix.shape) for matrix in matrices]

    def scale_add(c: float, value: Expr, total: Expr) -> Expr:
        return value * f.like(c, zero) if total is None else f.fma(value, f.like(c, zero), total)

    for d in order:
        first, last = d == order[0], d == order[-1]
        others = [other for other in range(len(axes)) if other != d]
        with f.loops([shape[other] for other in others]) as place:
            line = dict(zip(others, place, strict=True))
            indices = [[*place[:d], j, *place[d:]] for j in range(room[d])]
            with f.when(wanted(line) if last else True):
                for loaded in f.branches(present(line) if first else True):
                    results = [zero] * len(matrices[d])
                    if loaded:
                        values = [
                            f.let(
                                load(i) if first else f.load(between, ravel(i, room) * lanes, lanes)
                            )
                            for i in indices[: shape[d]]
                        ]
                        results = apply_matrix(matrices[d], values, f.let, scale_add)
                    results = [zero if result is None else result for result in results]
                    found = list(zip(indices, results, strict=False))
                    if last:
                        store(found)
                    else:
                        for index, value in found:
                            f.store(between, ravel(index, room) * lanes, value)
        shape[d] = len(matrices[d])


@cache
def transform_cycles(axes: tuple[Axis, ...], name: str) -> float:
    shape, cycles = [getattr(axis, name).shape[1] for axis in axes], 25.0
    for d in passes(axes, name):
        stores, loads = getattr(axes[d], name).shape
        line = max(matrix_operations(axes[d], name) / 2.5, stores, loads / 2) + 1.5
        cycles += math.prod(shape) / shape[d] * line + 12
        shape[d] = stores
    return cycles
