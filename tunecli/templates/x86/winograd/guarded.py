"""The guard around a fast kernel on x86. `templates/guard.py` explains the rule.

Judging applies each axis's two matrices in turn, to the survey's lower and upper map:

    for each output along the depth:       sum the planes that its tile reads into one plane
      for each output along the height:    sum that plane's lines into one line
        unless the line is even throughout:
          for each tile along the width:   sum that line's places into a vector of outputs
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from tunecli.core.machine import Cpu
from tunecli.core.sizes import larger
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer
from tunecli.templates import guard
from tunecli.templates.bilinear import Axis
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel, round_up
from tunecli.templates.x86.conv.algorithm import input_image
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.parts import apart
from tunecli.templates.x86.emit.taps import taps_per_output
from tunecli.templates.x86.emit.vector import lanes_of
from tunecli.templates.x86.winograd.repair import Repair
from tunecli.templates.x86.winograd.survey import BURST, Survey, survey_cycles

_MAPS = "lower", "upper"
_MOST_UNROLLED = 16  # inputs of a tile along one axis

_JUDGE_CYCLES = 3  # for an output of an even line
_WEIGHING_CYCLES = 3.5  # for a weight


def _judge_cycles(layer: Layer) -> float:
    return _JUDGE_CYCLES * layer.batch * layer.groups * math.prod(layer.out_size)


@lru_cache(64)
def guard_cycles(layer: Layer, cpu: Cpu) -> float:
    """What the guard adds to a call in which it finds nothing."""
    read = input_image(layer).elements * ITEM_BYTES[layer.x.dtype]
    own = read / cpu.threads
    reading = costs.stream_cycles(cpu, own, own, read)
    surveying = costs.overlapped(cpu, survey_cycles(layer, cpu) / cpu.threads, reading)
    packing = costs.packing_cycles(layer, 4 * layer.weights / cpu.threads)
    if not layer.constant_weights:
        packing += _WEIGHING_CYCLES * layer.weights / cpu.threads
    return surveying + _judge_cycles(layer) / cpu.threads + 2 * costs.LAUNCH_CYCLES + packing


class Guard:
    def __init__(self, layer: Layer, cpu: Cpu, axes: Sequence[Axis], slack: float) -> None:
        self.limit = slack * guard.most_leak(axes)
        self.layer, self.axes, self.lanes = layer, axes, lanes_of(cpu, "float32")
        *outer, width = layer.windows
        self.reaches = [guard.reach(*pair) for pair in zip(outer, axes, strict=False)]
        self.reaches.append(guard.reach(width, *axes[len(outer) :]))
        self.survey, self.repair = Survey(layer, self.lanes, self.reaches[-1]), Repair(layer, cpu)
        self.grid = [layer.batch, layer.groups, *layer.out_size]  # of the verdicts

    def _inner_size(self, d: int) -> int:
        """Of the maps, between two places along the outer axis `d`."""
        return math.prod(self.layer.in_size[d + 1 : -1]) * self.survey.pitch

    def reserve(self, frame: Frame) -> None:
        region = self.layer.region
        self.survey.reserve(frame)
        self.repair.reserve(frame)
        frame.reserve(region("verdicts"), "uint8", math.prod(self.grid), "shared")
        frame.reserve(region("counts"), "int64", 3, "private")  # of each verdict
        frame.reserve(region("tile_verdicts"), "int32", self.lanes, "private")
        inputs = max(len(reach.inputs) for reach in self.reaches)
        frame.reserve(region("starts"), "int64", inputs, "private")
        frame.reserve(region("shares"), "float32", inputs, "private")
        for d, role in itertools.product(range(len(self.reaches) - 1), _MAPS):
            size = self._inner_size(d) + BURST * self.lanes
            frame.reserve(region(f"{role}{d}"), "float32", size, "private")

    @contextlib.contextmanager
    def around(self, f: Function) -> Iterator[None]:
        """The body is the fast kernel."""
        region, outputs = self.layer.region, math.prod(self.grid)
        with apart(f) as part:
            self._begin(part)
        with apart(f) as part, part.parallel(part.pieces_for(_judge_cycles(self.layer))):
            self._judge(part)
        empty, doubted = f.variable(0), f.variable(0)
        with f.loop(f.threads) as thread:
            empty.value += f.read(f.memory(region("counts"), thread=thread), guard.EMPTY)
            doubted.value += f.read(f.memory(region("counts"), thread=thread), guard.DOUBTED)
        taps = math.prod(map(taps_per_output, self.layer.windows))
        # The plain sum for the trusted outputs may cost less than the fast kernel for all.
        trusted = outputs - empty.value - doubted.value
        enough = outputs * round(1024 * guard.fast_share(self.axes, taps)) // 1024
        fast = f.let(f.tirx.Or(trusted > enough, doubted.value < 1))
        with f.when(fast):
            yield
        with f.when(empty.value + doubted.value > 0), apart(f) as part:
            self.repair.run(part, everything=part.taken(f.select(fast, 0, 1)) > 0)

    def _begin(self, f: Function) -> None:
        """The survey. All outputs are trusted until they are judged."""
        region, width = self.layer.region, f.cpu.vector_bytes
        with f.loop(f.threads) as thread:
            for verdict in guard.EMPTY, guard.DOUBTED:
                f.write(f.memory(region("counts"), thread=thread), verdict, 0)
        with f.parallel(f.pieces_for(survey_cycles(self.layer, f.cpu))):
            self.survey.run(f)
            with f.each([ceil_div(math.prod(self.grid), width)]) as (vector,):
                trusted = f.splat(guard.TRUSTED, width, "uint8")
                f.store_raw(f.memory(region("verdicts")), vector * width, trusted)

    def _judge(self, f: Function) -> None:
        layer = self.layer
        extents = [layer.batch, layer.groups, *self._extents(0)]
        with f.each(extents) as (n, group, *index):
            start = f.let((n * layer.groups + group) * self.survey.map_size)
            maps = [self.survey.memory(f, role) + start for role in _MAPS]
            self._judge_axis(f, maps, [n, group], index)

    def _extents(self, d: int) -> list[int]:
        """The tiles along an axis, and in each the outputs, or along the width their vectors."""
        reach, together = self.reaches[d], self.lanes if d == len(self.reaches) - 1 else 1
        return [reach.axis.tiles, ceil_div(len(reach.outputs), together)]

    def _judge_axis(self, f: Function, maps: list[Memory], place: list[Expr], index: list) -> None:
        """`place` is the output's along the axes before, and `index` is within `_extents`."""
        d = len(place) - 2
        if d == len(self.reaches) - 1:
            self._judge_width(f, maps, place, *index)
            return
        reach, (tile, output) = self.reaches[d], index
        out = f.let(reach.output_shift(tile) + f.table(np.array(reach.outputs), "int64")(output))
        with f.when(f.all(out >= 0, out < self.layer.out_size[d])):
            summed = [f.memory(self.layer.region(f"{role}{d}")) for role in _MAPS]
            for source, matrix, total in zip(maps, (reach.window, reach.leak), summed, strict=True):
                count = self._list_inputs(f, d, matrix, tile, output)
                self._sum_inputs(f, d, source, count, total)
            last = d == len(self.reaches) - 2
            with f.when(self._is_uneven(f, *summed) if last else True):
                with f.loops(self._extents(d + 1)) as inner:
                    self._judge_axis(f, summed, [*place, out], inner)

    def _list_inputs(
        self, f: Function, d: int, matrix: np.ndarray, tile: Expr, output: Expr
    ) -> Expr:
        """Where each input that counts for this output starts, and its share. Gives how many."""
        reach, count, region = self.reaches[d], f.variable(0), self.layer.region
        shift = f.let(reach.input_shift(tile))
        with f.loop(len(reach.inputs)) as i:
            at = f.let(shift + f.table(np.array(reach.inputs), "int64")(i))
            share = f.let(f.table(matrix, "float32")(output * len(reach.inputs) + i))
            f.write(f.memory(region("starts")), count.value, at * self._inner_size(d))
            f.write(f.memory(region("shares")), count.value, share)
            counts = f.all(f.within(at, self.layer.in_size[d]), share > f.like(0, share))
            count.value += f.select(counts, 1, 0)
        return count.value

    def _sum_inputs(self, f: Function, d: int, source: Memory, count: Expr, total: Memory) -> None:
        lanes, region = self.lanes, self.layer.region
        with f.loop(ceil_div(self._inner_size(d), BURST * lanes)) as burst:
            places = [(burst * BURST + n) * lanes for n in range(BURST)]
            sums = [f.variable(f.splat(0, lanes, "float32")) for _ in places]
            with f.loop(count) as i:
                start = source + f.let(f.read(f.memory(region("starts")), i))
                share = f.let(f.splat(f.read(f.memory(region("shares")), i), lanes))
                for own, at in zip(sums, places, strict=True):
                    own.value = f.fma(f.load(start, at, lanes), share, own.value)
            for own, at in zip(sums, places, strict=True):
                f.store(total, at, own.value)

    def _is_uneven(self, f: Function, lower: Memory, upper: Memory) -> Expr:
        """False if a line's most leak is too little even for its weakest window, as is usual."""
        reach, lanes, size = self.reaches[-1], self.lanes, self.layer.in_size[-1]
        if (size < lanes) is True or not reach.fewest_taps:
            return True
        # As unsigned integers the energies keep their order, with any NaN on top.
        least, most = (f.variable(f.splat(n, lanes, "uint32")) for n in (0x7F800000, 0))
        last = larger(size - lanes, 0)  # a shorter line meets the zeros after it, and is uneven
        with f.loop(ceil_div(size, lanes)) as vector:
            at = f.let(self.survey.margin + f.min(vector * lanes, last))
            least.value = f.min(least.value, f.bits_as(f.load(lower, at, lanes), "uint32"))
            most.value = f.max(most.value, f.bits_as(f.load(upper, at, lanes), "uint32"))
        own = f.bits_as(f.across(least.value, f.min), "float32")
        leak = f.bits_as(most.value, "float32")
        own *= f.like(reach.fewest_taps, own)
        leak *= f.like(float(reach.leak.sum(1).max()), leak)
        return f.any_lane(guard.verdict(f, f.let(own), f.let(leak), self.limit))

    def _judge_width(
        self, f: Function, lines: list[Memory], place: list[Expr], tile: Expr, vector: Expr
    ) -> None:
        reach, lanes, region = self.reaches[-1], self.lanes, self.layer.region
        outputs, inputs = len(reach.outputs), len(reach.inputs)
        pitch = round_up(outputs, lanes)
        columns = [
            f.table(np.pad(matrix.T, [(0, 0), (0, pitch - outputs)]), "float32", lanes)
            for matrix in (reach.window, reach.leak)
        ]
        shift = f.let(self.survey.margin + reach.input_shift(tile))
        own, leak = (f.variable(f.splat(0, lanes, "float32")) for _ in range(2))

        def add_input(i: Expr, at: Expr) -> None:
            for total, line, column in zip((own, leak), lines, columns, strict=True):
                energy = f.splat(f.read(line, shift + at), lanes)
                total.value = f.fma(energy, column(i * pitch + vector * lanes), total.value)

        if inputs <= _MOST_UNROLLED:
            for i, at in enumerate(reach.inputs):
                add_input(i, at)
        else:
            with f.loop(inputs) as i:
                add_input(i, f.let(f.table(np.array(reach.inputs), "int64")(i)))
        verdicts = f.let(guard.verdict(f, own.value, leak.value, self.limit))
        with f.when(f.any_lane(verdicts)):
            kept, counts = f.memory(region("tile_verdicts")), f.memory(region("counts"))
            f.store(kept, 0, verdicts)
            places = f.table(np.array(reach.outputs), "int64")
            with f.loop(f.min(outputs - vector * lanes, lanes)) as lane:
                out = f.let(reach.output_shift(tile) + places(vector * lanes + lane))
                with f.when(f.all(out >= 0, out < self.layer.out_size[-1])):
                    found = f.let(f.cast(f.read(kept, lane), "int64"))
                    f.write(counts, found, f.read(counts, found) + 1)
                    at = ravel([*place, out], self.grid)
                    f.write(f.memory(region("verdicts")), at, f.cast(found, "uint8"))
