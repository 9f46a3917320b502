"""Depthwise convolution, and groups too narrow for a matrix product, without shared memory.

each thread: `vector` output channels × `height` rows × `run` outputs along the last axis
    for each tap of the other axes, and input channel of the group:
        load the patch of inputs that the outputs share, each input once
        for each tap of the last two axes: load its weights, and add the products
"""

import itertools
import math
from dataclasses import replace

from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.views import finish, vector_width
from tunecli.templates.tir import Expr, Memory, ceil_div, ravel

_MOST_CHANNELS = 16
_MOST_PATCH_TAPS = 64


def _planar(layer: Layer) -> Layer:
    """With two spatial axes or more."""
    if len(layer.windows) > 1:
        return layer
    views = {role: getattr(layer, role) for role in "xwy"}
    views = {role: replace(view, spatial=(0, *view.spatial)) for role, view in views.items()}
    return replace(layer, windows=(Window(1, 1), *layer.windows), **views)


def _ungrouped(layer: Layer) -> Layer:
    """The output side of the layer, with the channels of all groups in a row."""
    y, channels = replace(layer.y, group=0), layer.groups * layer.out_channels
    return replace(layer, groups=1, out_channels=channels, y=y)


def _reads(window: Window, outputs: int) -> list[int]:
    """The inputs of so many neighbouring outputs, counted from the first."""
    pairs = itertools.product(range(outputs), range(window.kernel))
    return sorted({o * window.stride + t * window.dilation for o, t in pairs})


def _load_width(layer: Layer, vector: int) -> int:
    """A load takes one channel of several groups, or several channels of one."""
    if layer.in_channels == layer.out_channels == 1:
        return vector
    return min(4, vector_width(layer.x, layer.in_channels))


def _vectors(layer: Layer) -> list[int]:
    most = math.gcd(layer.out_channels, 8)
    if layer.in_channels == layer.out_channels == 1:
        most = vector_width(replace(layer.x, channel=layer.x.group, group=0), layer.groups)
    return [n for n in (1, 2, 4, 8) if n <= most]


def _extents(layer: Layer, c: Config) -> tuple[list[int], int]:
    """Of the threads, with the channels along the lanes if they are last; and where those are."""
    *outer, height, width = layer.out_size
    extents = [layer.batch, *outer, ceil_div(height, c["height"]), ceil_div(width, c["run"])]
    place = len(extents) if layer.y.channel == 1 else 1
    extents.insert(place, layer.groups * layer.out_channels // c["vector"])
    return extents, place


class Depthwise(Method):
    name = "cuda.depthwise"
    dtypes = ("float32", "float16", "bfloat16")

    def declines_layer(self, task: Task) -> str | None:
        layer = _planar(task.layer)
        if any(window.transposed for window in layer.windows):
            return "the convolution is transposed"
        if layer.in_channels > _MOST_CHANNELS:
            return f"a group has over {_MOST_CHANNELS} input channels"
        in_a_row = layer.y.group == layer.out_channels * layer.y.channel
        if layer.groups > 1 and not (in_a_row and (not layer.bias or layer.bias.group)):
            return "the output's groups are not one axis of channels"
        if math.prod(window.kernel for window in layer.windows[-2:]) > _MOST_PATCH_TAPS:
            return f"the last two axes have over {_MOST_PATCH_TAPS} taps"
        return super().declines_layer(task)

    def layer_space(self, task: Task, tolerance: float) -> Space:
        layer, gpu = _planar(task.layer), task.gpu
        rows, columns = layer.windows[-2:]
        space = Space()
        space.knob("vector", _vectors(layer))
        space.split("height", rows.out, most=8)
        space.split("run", columns.out, most=8)
        space.knob("threads", [64, 128, 256], 128)
        space.couple("vector", "height", "run")

        def patch(c: Config) -> int:
            return len(_reads(rows, c["height"])) * len(_reads(columns, c["run"]))

        def registers(c: Config) -> int:
            inputs = len(_reads(columns, c["run"])) * c["height"] * _load_width(layer, c["vector"])
            return c["vector"] * c["height"] * c["run"] + inputs + 32

        def products(c: Config) -> int:
            depthwise = layer.in_channels == layer.out_channels == 1
            terms = rows.kernel * columns.kernel * (1 if depthwise else _load_width(layer, 1))
            return terms * c["vector"] * c["height"] * c["run"]

        space.require("sums and inputs fit the registers", lambda c: registers(c) <= 160)
        space.require("the unrolled code is short", lambda c: products(c) <= 2048)

        def model(c: Config) -> dict[str, float]:
            costs = gpu.profile
            width, outputs = _load_width(layer, c["vector"]), c["height"] * c["run"]
            taps = rows.kernel * columns.kernel
            turns = layer.taps * layer.in_channels * c["vector"] * outputs / products(c)
            weights = products(c) / outputs / c["vector"]
            loads = turns * (patch(c) + weights) + outputs
            instructions = (
                turns * products(c)
                + costs.depthwise_load_instructions * loads
                + costs.depthwise_thread_instructions
            )
            apart = width if layer.x.channel == 1 else c["run"] * columns.stride
            lines = turns * (
                patch(c) * ceil_div(apart * ITEM_BYTES[layer.x.dtype], 4)
                + weights * c["vector"] * costs.depthwise_weight_lines
            )
            warps = c["threads"] / 32
            blocks = ceil_div(math.prod(_extents(layer, c)[0]), c["threads"])
            held = cost.resident_blocks(gpu, c["threads"], registers(c), 0)
            moved = sum(cost.tensor_bytes(layer))
            cycles = cost.grid_cycles(
                gpu,
                blocks,
                held,
                warps * cost.overlapped(gpu, instructions / 4, lines * costs.depthwise_line_cycles),
                costs.depthwise_lone_cycles * instructions + turns * costs.depthwise_turn_cycles,
                cost.memory_cycles(gpu, moved, moved),
            )
            cycles += task.packs_each_call * cost.copy_cycles(gpu, 8 * layer.weights, moved)
            return {
                "estimate_ms": cycles / costs.cycles_per_ms,
                "waves": blocks / gpu.multiprocessors / held,
                "intensity": taps * outputs / patch(c),
            }

        space.model(model)
        return space

    def emit_layer(self, frame: Frame, task: Task, config: Config) -> None:
        layer = _planar(task.layer)
        packed = frame.reserve("weights", "float32", layer.weights, "packed")
        sizes = [window.kernel for window in layer.windows]
        sizes += [layer.in_channels, layer.groups, layer.out_channels]
        with frame.each("pack", sizes, packing=True) as (k, index):
            *taps, channel, group, out = index
            source = k.memory(layer.w.name) + layer.w.at(out, group, channel, taps)
            k.copy(k.memory(packed) + ravel(index, sizes), source, 1)

        extents, place = _extents(layer, config)
        with frame.each("depthwise", extents, config["threads"]) as (k, index):
            channel = k.let(index.pop(place) * config["vector"], "channel")
            n, *outs = index
            outs[-2:] = outs[-2] * config["height"], outs[-1] * config["run"]
            sums = _sum(k, layer, config, k.memory(packed) + channel, n, channel, outs)
            rows, columns = layer.windows[-2:]
            with k.unrolled(config["height"]) as i, k.unrolled(config["run"]) as j:
                at = [*outs[:-2], outs[-2] + i, outs[-1] + j]
                inside = [
                    window.out % count == 0 or o < window.out
                    for window, count, o in zip(
                        (rows, columns), (config["height"], config["run"]), at[-2:], strict=True
                    )
                ]
                with k.when(k.all(*inside)):
                    own = sums + (i * config["run"] + j) * config["vector"]
                    start = layer.y.at(n, 0, 0, at)
                    finish(k, _ungrouped(layer), start, 0, channel, own, config["vector"])


def _sum(
    k: Launch, layer: Layer, c: Config, weights: Memory, n: Expr, channel: Expr, outs: list[Expr]
) -> Memory:
    vector, width = c["vector"], _load_width(layer, c["vector"])
    depthwise = layer.in_channels == layer.out_channels == 1
    terms = 1 if depthwise else width  # input channels in one load
    *outer, rows, columns = layer.windows
    channels = layer.groups * layer.out_channels
    starts = [
        k.let(o * w.stride - w.before, "start") for o, w in zip(outs, layer.windows, strict=True)
    ]
    first = k.memory(layer.x.name) + k.let(
        layer.x.at(n, k.div(channel, layer.out_channels), 0, starts)
    )
    sums = k.zeros(c["height"] * c["run"] * vector)
    turns = [*(window.kernel for window in outer), layer.in_channels // terms]
    with k.rolled(math.prod(turns)) as turn:
        *taps, chunk = k.unravel(turn, turns)
        moves = [t * w.dilation for t, w in zip(taps, outer, strict=True)]
        plane = ravel(taps, turns[:-1]) * rows.kernel * columns.kernel * layer.in_channels
        own_weights = weights + k.let((plane + chunk * terms) * channels, "weights")
        source = first + k.let(layer.x.at(0, 0, chunk * terms, moves), "source")
        loaded: dict[tuple[int, int], Memory] = {}

        def patch(down: int, across: int) -> Memory:
            if (down, across) not in loaded:
                places = zip(starts, [*moves, down, across], layer.in_size, strict=True)
                inside = k.all(*(k.within(start + move, size) for start, move, size in places))
                shift = down * layer.x.spatial[-2] + across * layer.x.spatial[-1]
                loaded[down, across] = k.load(source + shift, width, inside)
            return loaded[down, across]

        for ty, tx, term in itertools.product(
            range(rows.kernel), range(columns.kernel), range(terms)
        ):
            tap = ty * columns.kernel + tx
            w = k.load(own_weights + (tap * layer.in_channels + term) * channels, vector)
            for i, j in itertools.product(range(c["height"]), range(c["run"])):
                x = patch(
                    i * rows.stride + ty * rows.dilation, j * columns.stride + tx * columns.dilation
                )
                with k.unrolled(vector) as v:
                    at = (i * c["run"] + j) * vector + v
                    k.add_product(sums, at, k.read(x, v if depthwise else term), k.read(w, v))
    return sums
