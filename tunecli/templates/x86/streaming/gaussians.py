"""A map of Gaussians, each of which is a column times a row.

for each square `block` of the grid:
    for each point whose Gaussian reaches it: tabulate the column and the row
    multiply the two tables, in register tiles
"""

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.ops.vision.gaussian_map import GaussianMap
from tunecli.templates.tir import Expr, ceil_div
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.multiply import RegisterTile
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import Stream, Streaming, counting

# In σ. Beyond it lies 2⁻⁵⁰ of the peak, and the product of two tails would be a slow denormal.
_REACH = 8.3


class Splatter(Stream):
    def __init__(self, op: GaussianMap, cpu: Cpu, config: Config) -> None:
        super().__init__(op, cpu, config)
        self.block, self.vectors = config["block"], config["vectors"]
        self.blocks = [ceil_div(size, self.block) for size in op.size]

    @classmethod
    def declines(cls, op: GaussianMap, cpu: Cpu) -> str | None:
        return "its exponential is for float32" if op.dtype == "float64" else None

    @classmethod
    def add_knobs(cls, space: Space, op: GaussianMap, cpu: Cpu) -> None:
        space.knob("block", [64, 32, 128])
        space.knob("vectors", [4, 2, 1])
        space.couple("block", "vectors")
        lanes = cpu.vector_bytes // 4
        space.require("a tile fits the block", lambda c: c["vectors"] * lanes <= c["block"])

    def items(self) -> int:
        return self.blocks[0] * self.blocks[1]

    def cycles(self) -> float:
        """Where a Gaussian spans 64 pixels."""
        near = self.op.points * min(1, (self.block + 64) ** 2 / self.op.outputs()[0].size)
        each = self.block / self.width * (16 + self.block / 2)
        return self.items() * (6 * self.op.points + near * each)

    def reserve(self, frame: Frame) -> None:
        for axis in 0, 1:
            frame.reserve(f"profiles{axis}", "float32", self.op.points * self.block, "private")

    def work(self, f: Function) -> None:
        (height, width), block, lanes = self.op.size, self.block, self.width
        rows, span = self.cpu.registers // 2 // self.vectors, self.vectors * lanes
        with f.each(self.blocks) as at:
            corner = [f.let(f.index(index * block)) for index in at]
            count = self._tabulate(f, corner)
            high, wide = (
                f.let(f.min(block, size - c)) for size, c in zip(self.op.size, corner, strict=True)
            )
            tiles = f.div(high + rows - 1, rows), f.div(wide + span - 1, span)
            with f.loops(tiles) as (band, panel):
                y, x = f.let(band * rows), f.let(panel * span)
                down, across = f.memory("profiles0") + y, f.memory("profiles1") + x
                tile = RegisterTile(f, rows, self.vectors, f.splat(0, lanes, "float32"))
                with f.loop(count) as n:
                    tile.step(
                        lambda r: f.splat(f.read(down, n * block + r), lanes),
                        lambda v: f.load(across, n * block + v * lanes, lanes),
                    )
                out = f.memory("output") + f.let((corner[0] + y) * width + corner[1] + x)
                fits = height % rows == 0 or y + rows <= high, width % span == 0 or x + span <= wide
                for whole in f.branches(f.all(*fits)):
                    for r, v, total in tile:
                        left = lanes if whole else f.select(y + r < high, wide - x - v * lanes, 0)
                        f.store(out, r * width + v * lanes, total, Lanes(lanes, left))

    def _tabulate(self, f: Function, corner: list[Expr]) -> Expr:
        """Gives how many points reach the block."""
        op, m, count, half = self.op, VectorMaths(f), f.variable(0, "count"), self.block / 2
        with f.loop(op.points) as point:
            x, y, sigma = (f.let(f.load(f.memory("input"), point * 3 + n, 1)) for n in range(3))
            reach, centre = f.let(sigma * _REACH), (y, x)
            gaps = (
                f.tirx.abs(f.cast(c, "float32") + half - at)
                for c, at in zip(corner, centre, strict=True)
            )
            with f.when(f.max(*gaps) <= reach + half), f.when(op.counts(m, x, y, sigma)):
                for axis in 0, 1:
                    with f.loop(self.block // self.width) as vector:
                        places = counting(f, corner[axis] + vector * self.width, self.width)
                        distance = f.let(f.cast(places, "float32") - centre[axis])
                        inside = f.intrinsic("llvm.fabs", distance) <= reach
                        density = op.density(m, m.select(inside, distance, 0), sigma)
                        at = count.value * self.block + vector * self.width
                        f.store(f.memory(f"profiles{axis}"), at, m.select(inside, density, 0))
                count.value = count.value + 1
        return count.value


class GaussiansTemplate(Streaming):
    name, step = "x86.gaussians", Splatter
    computes, purpose = GaussianMap, "gaussian_map"
