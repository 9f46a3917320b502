"""Rules for operators that only move elements, or view them in another shape."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tunecli.core.sizes import Extent
from tunecli.graph.builder import Item
from tunecli.graph.graph import Constant, Unsupported
from tunecli.graph.values import broadcast_shape
from tunecli.spec.importers.onnx import spelt_out
from tunecli.spec.importers.onnx.rules.base import fixed, of_rank, require, rule
from tunecli.spec.importers.onnx.step import NodeView

# Views


@rule("Identity", "Dropout")
def _same(s: NodeView) -> Item:
    return s.x


@rule("Reshape")
def _reshape(s: NodeView) -> Item:
    shape = list(s.sizes(1, "shape"))
    if not s.given.get("allowzero"):
        shape = [s.x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if -1 in shape:
        shape[shape.index(-1)] = _quotient(s.x.shape, [size for size in shape if size != -1])
    require(s.x.size == math.prod(shape), "its shape does not fit its input at every size")
    return spelt_out.group_norm(s, shape) or s.builder.reshape(s.x, shape)


def _quotient(sizes: Sequence[Extent], divisors: Sequence[Extent]) -> Extent:
    """Of their products."""
    left, divisor = list(sizes), 1
    for size in divisors:
        if size in left:
            left.remove(size)
        else:
            divisor *= size
    require(fixed(divisor), "it divides by a size that varies")
    return math.prod(left) // divisor


@rule("Flatten")
def _flatten(s: NodeView) -> Item:
    axis = s.given.get("axis", 1)
    return s.builder.reshape(s.x, [math.prod(s.x.shape[:axis]), math.prod(s.x.shape[axis:])])


@rule("Squeeze")
def _squeeze(s: NodeView) -> Item:
    shape, axes = s.x.shape, s.argument(1, "axes")
    require(axes or fixed(*shape), "it drops an axis if that happens to have one element")
    dropped = [axis % len(shape) for axis in axes or ()]
    kept = [n for axis, n in enumerate(shape) if (axis not in dropped if axes else n != 1)]
    return s.builder.reshape(s.x, kept)


@rule("Unsqueeze")
def _unsqueeze(s: NodeView) -> Item:
    shape = list(s.x.shape)
    for axis in sorted(axis % s.rank for axis in s.argument(1, "axes")):
        shape.insert(axis, 1)
    return s.builder.reshape(s.x, shape)


@rule("Cast", "CastLike")
def _cast(s: NodeView) -> Item:
    before, after = (s.graph.dtype(name) for name in (s.node.input[0], s.node.output[0]))
    require(before == after, f"it turns {before} into {after}")
    return s.x


@rule("Transpose")
def _transpose(s: NodeView) -> Item:
    return s.builder.permute(s.x, s.given.get("perm", range(s.rank)[::-1]))


# Moving elements


@rule("Expand")
def _expand(s: NodeView) -> Item:
    shape, x = broadcast_shape([s.x.shape, s.sizes(1, "shape")]), of_rank(s, s.x, s.rank)
    if shape == x.shape:
        return x
    repeats = [size if own == 1 else 1 for size, own in zip(shape or (), x.shape, strict=True)]
    require(fixed(*repeats), "it repeats along an axis whose size varies")
    return s.builder.elementwise("x * ones", x=x, ones=Constant.full(repeats, 1, x.dtype))


def _sliced(s: NodeView, x: Item, parts: dict[int, slice]) -> Item:
    chosen = {axis % len(x.shape): part for axis, part in parts.items()}
    return s.builder.slice(x, [chosen.get(axis, slice(None)) for axis in range(len(x.shape))])


@rule("Slice")
def _slice(s: NodeView) -> Item:
    starts, ends = s.argument(1, "starts"), s.sizes(2, "ends")
    axes, steps = s.argument(3, "axes"), s.argument(4, "steps")
    parts = map(slice, starts, ends, steps or [1] * len(starts))
    return _sliced(s, s.x, dict(zip(axes or range(len(starts)), parts, strict=True)))


@rule("Split")
def _split(s: NodeView) -> list[Item]:
    axis = s.given.get("axis", 0)
    require(fixed(s.x.shape[axis]), "it cuts an axis whose size varies")
    s.argument(1, "split")  # its parts' sizes must be fixed too
    ends = itertools.accumulate(s.graph.shape(name)[axis] for name in s.node.output)
    return [_sliced(s, s.x, {axis: slice(*pair)}) for pair in itertools.pairwise([0, *ends])]


@rule("Gather")
def _gather(s: NodeView) -> Item:
    axis = s.given.get("axis", 0) % len(s.x.shape)
    require(s.node.input[1] in s.graph.constants, "its indices are not constant")
    indices, size = s.argument(1, "indices"), s.x.shape[axis]
    if not fixed(size):
        raise Unsupported("it cuts an axis whose size varies")
    require(indices and all(-size <= at < size for at in indices), "an index is out of range")
    first, *rest = indices = [at % size for at in indices]
    step = rest[0] - first if rest else 1
    require(step > 0 and indices == [*range(first, indices[-1] + 1, step)], "it is no slice")
    picked = _sliced(s, s.x, {axis: slice(first, indices[-1] + 1, step)})
    before, after = s.x.shape[:axis], s.x.shape[axis + 1 :]
    return s.builder.reshape(picked, [*before, *s.graph.shape(s.node.input[1]), *after])


@rule("Concat")
def _concat(s: NodeView) -> Item:
    empty = [x for x in s.node.input if x in s.graph.constants and s.graph.known(x) == []]
    empty = [name for name in empty if not s.elements(name)]  # at every size
    items = [s.item(name) for name in s.node.input if name not in empty]
    require(items, "it has an empty tensor")
    return s.builder.concat(items, s.given["axis"]) if items[1:] else items[0]


@rule("Pad")
def _pad(s: NodeView) -> Item:
    keys = s.keys()
    padding = np.array(keys["padding"])
    require(keys["mode"] == "constant" or padding.min() >= 0, "it crops")
    crops = np.maximum(-padding, 0).tolist()
    x = s.builder.slice(s.x, [slice(before, -after or None) for before, after in crops])
    if padding.max() <= 0:
        return x
    return s.builder.pad(x, np.maximum(padding, 0).tolist(), keys["mode"], keys["value"])


@rule("DepthToSpace")
def _depth_to_space(s: NodeView) -> Item:
    b, block, (batch, channels, *size) = s.builder, s.given["blocksize"], s.x.shape
    channels, size = channels // block**2, [n * block for n in size]
    depth, order = {
        "DCR": ([block, block, channels], [0, 4, 1, 5, 2, 3]),
        "CRD": ([channels, block, block], [0, 4, 2, 5, 3, 1]),
    }[s.given.get("mode", "DCR")]
    parts = b.permute(b.reshape(s.x, [batch, *depth, *s.x.shape[2:]]), order)
    return b.permute(b.reshape(parts, [batch, *size, channels]), [0, 3, 1, 2])


@rule("SpaceToDepth")
def _space_to_depth(s: NodeView) -> Item:
    b, block, (batch, channels, height, width) = s.builder, s.given["blocksize"], s.x.shape
    channels, height, width = channels * block**2, height // block, width // block
    parts = b.reshape(s.x, [*s.x.shape[:2], height, block, width, block])
    pixels = b.reshape(b.permute(parts, [0, 2, 4, 3, 5, 1]), [batch, height, width, channels])
    return b.permute(pixels, [0, 3, 1, 2])
