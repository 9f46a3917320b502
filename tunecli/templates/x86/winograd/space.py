"""Winograd on x86: where it applies, and its knobs."""

import math

from tunecli.core.machine import Cpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import is_integer
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates import bilinear
from tunecli.templates.bilinear import MAX_POINTS
from tunecli.templates.guard import USUAL_ALLOWANCE
from tunecli.templates.tir import ceil_div
from tunecli.templates.x86.emit.multiply import add_register_tile
from tunecli.templates.x86.emit.vector import lanes_of
from tunecli.templates.x86.winograd import pairing
from tunecli.templates.x86.winograd.plan import PREFETCH, WinogradPlan, axes_of, letters

_NESTED_TAPS = 7  # the shortest kernel for which nesting can pay


def declines(planned: type[WinogradPlan], layer: Layer, cpu: Cpu) -> str | None:
    if is_integer(layer.x.dtype) or layer.x.dtype == "float64":
        return "its transforms round in float32"
    if not all(map(bilinear.supports, layer.windows)):
        return "a transposed axis has both a stride and a dilation"
    apart = (w.kernel == 1 or (w.kernel <= w.stride and not w.transposed) for w in layer.windows)
    if all(apart) and not planned.paired:
        return "no two outputs share an input"
    widest = max(layer.in_channels, layer.out_channels)
    if layer.groups > 1 and 2 * widest <= lanes_of(cpu, "float32"):
        return "the groups are too narrow"
    plainest: Config = {f"{knob}_{c}": 1 for c in letters(layer) for knob in ("tile", "piece")}
    plainest |= {"rows": 14, "vectors": 1, "depth": 64, "unroll": 1, "late": False, "nest": 0}
    fits = planned(layer, cpu, plainest | {"parallel": "tiles", "block": 1}).fits
    return None if fits else "its weights or one tile would take too much memory"


def _tile_choices(window: Window, piece: int, nest: int) -> list[int]:
    taps = ceil_div(window.kernel, nest) if nest else piece or bilinear.phase_taps(window)
    most = 1 if taps == 1 else MAX_POINTS + 1 - taps
    counts = {axes_of(window, tile, piece, nest)[0].tiles: tile for tile in range(most, 0, -1)}
    return sorted({1, *counts.values()})  # a larger tile that saves none only costs


def _add_tiles(space: Space, layer: Layer) -> dict[str, list[int]]:
    """The knobs of each axis's algorithm. Gives the tiles that go with the others' defaults."""
    tiles: dict[str, dict[tuple[int, int], list[int]]] = {}
    for c, w in zip(letters(layer), layer.windows, strict=True):
        pieces = bilinear.piece_choices(w)
        nestable = c == "w" and w.stride == 1 and w.kernel >= _NESTED_TAPS and not w.transposed
        nests = [n for n in (2, 3, 4, 5, 6) if nestable and w.kernel <= 8 * n]
        ways = [(piece, 0) for piece in pieces] + [(pieces[0], nest) for nest in nests]
        tiles[c] = {way: _tile_choices(w, *way) for way in ways}
        space.knob(f"tile_{c}", sorted({t for choices in tiles[c].values() for t in choices}))
        space.knob(f"piece_{c}", pieces)
        space.couple(f"tile_{c}", f"piece_{c}", *(["nest"] if c == "w" else []))
    space.knob("nest", [0, *nests])

    def suited(config: Config) -> bool:
        return all(
            config[f"tile_{c}"] in own.get((config[f"piece_{c}"], config["nest"] * (c == "w")), ())
            for c, own in tiles.items()
        )

    space.require("each tile suits its piece", suited)
    return {c: next(iter(own.values())) for c, own in tiles.items()}


def add_knobs(space: Space, layer: Layer, cpu: Cpu, tolerance: float, paired: bool) -> None:
    tiles = _add_tiles(space, layer)
    fans = math.prod(w.stride for w in layer.windows if w.transposed)
    columns = fans * ceil_div(layer.out_channels, lanes_of(cpu, "float32"))
    most_rows = min(16, layer.batch * math.prod(layer.out_size))
    add_register_tile(space, cpu, most_rows, columns, **(pairing.REGISTERS if paired else {}))
    space.knob("block", [1, 2, 3, 4, 6, 8, 12, 16, 24, 48])
    # Stages pass the workspace between cores. On two that gains a few per cent at best, and costs
    # up to half whenever they do not share an L3.
    space.knob("parallel", ["tiles", "channels", "stages"][: min(cpu.threads, 3 - paired)])
    space.knob("prefetch", PREFETCH, "images")
    space.couple("block", "parallel")
    steps = layer.taps * ceil_div(layer.in_channels, 16) * 16
    space.knob("depth", [n for n in (16, 32, 64, 128, 256) if n < 2 * steps], 64)
    space.couple("vectors", "depth")  # their product is what must stay in L1
    # With vectors narrower than a cache line, a run of one would use only part of each line.
    vectors = layer.groups * max(ceil_div(layer.in_channels, lanes_of(cpu, "float32")), columns)
    space.knob("run", [n for n in (1, 2, 4, 8, 16) if n < 2 * vectors], 64 // cpu.vector_bytes)
    space.knob("unroll", [1, 2] if paired else [1, 2, 4], 2)
    space.knob("late", [False] if paired else [False, True])
    if tolerance < USUAL_ALLOWANCE:
        space.knob("strict", [True])

    def late_is_possible(c: Config) -> bool:
        transformed = c["nest"] or min(c["tile_w"], c["piece_w"]) > 1
        return transformed and (c["rows"] + 1) * 2 * c["vectors"] + 4 <= cpu.registers

    space.require(
        "late needs a transformed width, and registers for two points",
        lambda c: not c["late"] or late_is_possible(c),
    )

    # Untransformed, it is always exact enough.
    space.also_start(**{f"piece_{c}": space.knobs[f"piece_{c}"][-1] for c in tiles})
    # Larger tiles need a shorter sum to stay within the tolerance, and few tiles need `late`.
    for size, width, depth in (2, 2, 64), (4, 4, 64), (4, 7, 32), (7, 7, 32), (3, 4, 16):
        start = {
            f"tile_{c}": max(t for t in choices if t <= (width if c == "w" else size))
            for c, choices in tiles.items()
        }
        start["depth"] = min(depth, space.knobs["depth"][-1])
        space.also_start(**start, parallel="tiles", block=4)
        space.also_start(**start, parallel="channels", block=24, late=size > 2 and not paired)
    # A small volume is bound by its weights, and does best with one axis untransformed. Changing
    # which axis that is takes two moves, of which the first only loses.
    if len(tiles) == 3:
        depth = space.knobs["depth"][-1]
        space.also_start(tile_d=2, tile_h=1, tile_w=2, parallel="channels", block=24, depth=depth)
