"""Any operator on x86, from its TE definition."""

from typing import Any

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.base import Op
from tunecli.ops.formula import Formula
from tunecli.ops.formula_functions import FUNCTIONS
from tunecli.templates.generic import (
    Generic,
    is_nested,
    names_values,
    outline,
    reduces,
    spatial_loops,
    split_loop,
    sum_inside,
)
from tunecli.templates.tir import ceil_div

_MOST_UNROLLED = 16  # vectors in a tile; more spill, and take long to compile
_MOST_NESTED = 3  # functions of a formula


def _nesting(formula: Formula) -> int:
    return formula.fold(lambda _: 0, lambda kind, *inner: max(inner) + (kind in FUNCTIONS))


class X86Generic(Generic):
    """
    parallel for each tile of `rows` × `width` outputs, over the last two axes:
        for each term of the sum:
            for row (unrolled), for column (vectorised): add the term
        finish and store the tile
    """

    name = "x86.generic"

    def declines(self, op: Op, target: Cpu) -> str | None:
        if any(_nesting(formula) > _MOST_NESTED for formula in op.formulas()):
            return "TVM would write out its nested functions, which takes exponential time"
        return None

    def space(self, op: Op, target: Cpu, tolerance: float) -> Space:
        height, width, size, terms = outline(op)
        lanes = target.vector_bytes // 4
        space = Space()
        space.split("width", width, most=4 * lanes, default=lanes)
        space.split("rows", height, most=8)
        space.knob("order", ["rows", "columns"] if height > 1 else ["rows"])
        space.knob("unroll", [1, 4] if terms > 1 else [1])
        space.knob("parallel", [True, False] if target.threads > 1 else [False])
        space.require(
            "the tile fits the registers",
            lambda c: c["rows"] * ceil_div(c["width"], lanes) <= _MOST_UNROLLED,
        )

        def model(c: Config) -> dict[str, float]:
            vectors = ceil_div(c["width"], lanes)
            tiles = size / (height * width) * ceil_div(height, c["rows"])
            tiles *= ceil_div(width, c["width"])
            # A ragged tile tests each element, and a sum waits four cycles for its last term.
            per_row = vectors * 4 if width % c["width"] == 0 else c["width"] * 2
            per_term = max(c["rows"] * per_row, 8) + 6 + 2 * c["rows"] * bool(height % c["rows"])
            cycles = tiles * (terms + 1) * per_term * (1 if terms > 1 else 1 + c["rows"] / 8)
            threads = min(target.threads, tiles) if c["parallel"] else 1
            busy_ms = (cycles / 3e6 + op.moved_bytes() / 2e7) / threads
            return {"estimate_ms": busy_ms + 0.002 * (1 + c["parallel"]), "tiles": tiles}

        space.model(model)
        return space

    def schedule_nest(self, sch: Any, block: Any, sums: list, target: Cpu, config: Config) -> None:
        *outer, height, width = spatial_loops(sch, block, 2)
        (down, row), (across, column) = (
            split_loop(sch, height, config["rows"]),
            split_loop(sch, width, config["width"]),
        )
        tiles = [*outer, *((down, across) if config["order"] == "rows" else (across, down))]
        sch.reorder(*tiles, row, column)
        for summed in sums:
            rows, columns = sum_inside(sch, summed, tiles[-1], config["unroll"])
            for loop in rows:
                sch.unroll(loop)
            for loop in columns:
                sch.vectorize(loop)
        fused = sch.fuse(*tiles)
        if config["parallel"]:
            sch.parallel(fused)
        if not (reduces(sch, block) or is_nested(sch, block) or names_values(sch, block)):
            sch.vectorize(column)
        for summed in sums:
            if len(sch.get(summed).writes) == 1:
                sch.decompose_reduction(summed, sch.get_loops(summed)[1])
