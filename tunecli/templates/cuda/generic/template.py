"""Any operator on CUDA, from its TE definition.

each thread: `run` neighbouring outputs, in each of `rows` rows along `axis`
    compute what they share once, and load neighbours as vectors
    for each term of a long sum, `unroll` at a time: add it to all of them
"""

import math

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.ops.base import Op
from tunecli.templates.base import Program, Template
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.generic.tile_cost import Work, tile_model, work_of
from tunecli.templates.cuda.generic.tiles import Tile, emit_definition
from tunecli.templates.generic import defined, placeholders

_MOST_OUTPUTS = 32


def tile_space(work: Work, gpu: Gpu, fuses: tuple[bool, ...] = (True, False)) -> Space:
    """Without `fuse`, every stage that is read elsewhere than at its own index is stored."""
    space, shape = Space(), work.shape
    axes = [d for d in range(-1, -len(shape) - 1, -1) if shape[d] > 1] or [-1]
    space.knob("run", [n for n in (1, 2, 3, 4, 6, 8, 12, 16) if math.prod(shape) % n == 0])
    space.knob("axis", axes)
    space.knob("rows", [1, 2, 3, 4, 8, 16])
    space.knob("threads", [64, 128, 256], 128)
    space.knob("unroll", [8, 1, 4, 16] if work.terms > 1 else [8])
    space.knob("fuse", fuses)
    space.couple("run", "axis", "rows")

    def tile(c: Config) -> Tile:
        return Tile.of(shape, c["axis"], c["rows"], c["run"])

    space.require("the code is short", lambda c: c["rows"] * c["run"] <= _MOST_OUTPUTS)
    space.require("one row needs no axis", lambda c: c["rows"] > 1 or c["axis"] == axes[0])
    space.require(
        "the tile fits the output", lambda c: (tile(c).rows, tile(c).run) == (c["rows"], c["run"])
    )
    space.model(lambda c: tile_model(work, gpu, tile(c), c["axis"], c["threads"]))
    return space


class CudaGeneric(Template):
    name = "cuda.generic"
    targets = ("cuda",)
    fallback = True

    def declines(self, op: Op, target: Gpu) -> None:
        return None

    def space(self, op: Op, target: Gpu, tolerance: float) -> Space:
        return tile_space(work_of(op, target.profile), target)

    def build(self, op: Op, target: Gpu, config: Config) -> Program:
        frame, outputs = Frame(target, op.inputs(), op.outputs()), op.outputs()
        results = {t.name: r for t, r in zip(outputs, defined(op, placeholders(op)), strict=True)}
        emit_definition(frame, results, outputs[0].shape, config)
        return frame.program(may_spill=True)
