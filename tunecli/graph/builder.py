"""Building a graph from a model's operators, which have their channels first.

The builder chooses the layouts. An operator on images takes its channels last, unless it is a
convolution of very few. Any other follows its input, and a tensor is transposed only where the two
disagree.

A size in a shape may be symbolic (core/sizes.py). One compiled graph then takes every size.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunecli.core.sizes import Extent, symbols_in, usual
from tunecli.core.tensors import Tensor
from tunecli.graph.graph import Constant, Graph, Keys, Node, Operand, Unsupported
from tunecli.graph.passes import elementwise_node, fused, without_dead_nodes
from tunecli.graph.upsampling import doubled_layer, repeats_each_pixel
from tunecli.graph.values import Value, broadcast_shape, dense_strides, inverse
from tunecli.ops.fields import MAX_EXTENT, spatial_letters
from tunecli.ops.formula import Formula, parse

Item = Value | Constant

_FEW_CHANNELS, _LONG_WIDTH = 4, 32


class Builder:
    """Set `label` to the layer's name before each call. A method may raise `Unsupported`."""

    def __init__(self, channels_last: bool = True) -> None:
        self.label = ""
        self._channels_last = channels_last
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._copies: dict[Value, Value] = {}  # by the view that was wanted in row-major order
        # What a convolution can do for itself: the tensor from which a value was made, and how.
        self._zero_padded: dict[Value, tuple[Value, Sequence[Sequence[int]]]] = {}
        self._doubled: dict[Value, Value] = {}

    # The graph's two ends

    def input(
        self, shape: Sequence[Extent], dtype: str, order: Sequence[int] | None = None
    ) -> Value:
        """`order` lists the axes as they lie in memory. The caller passes them in that order."""
        order = range(len(shape)) if order is None else order
        name = f"input{len(self._inputs)}"
        self._inputs.append(Tensor(name, tuple(shape[axis] for axis in order), dtype))
        return Value(name, dtype, tuple(shape), dense_strides(shape, order))

    def output(self, x: Item, order: Sequence[int] | None = None) -> None:
        order = range(len(x.shape)) if order is None else order
        name = self._operand(x, order)
        if not isinstance(name, str) or name in [t.name for t in self._inputs + self._outputs]:
            name = self._transposed(name, x.dtype, [*x.shape] or [1], [*range(len(x.shape) or 1)])
        self._outputs.append(Tensor(name, tuple(x.shape[axis] for axis in order), x.dtype))

    def graph(self) -> Graph:
        """A size that varies, and is not itself an extent of an input, gets an input of its own
        after the others: that many bytes, which are never read."""
        extents = [extent for tensor in self._inputs for extent in tensor.shape]
        for symbol in symbols_in(extents):
            if symbol.size not in extents:
                self.input([symbol.size], "uint8")
        graph = Graph(tuple(self._inputs), tuple(self._outputs), tuple(self._nodes))
        return fused(without_dead_nodes(graph))

    # Views, and the copies that they may need

    def reshape(self, x: Item, shape: Sequence[int]) -> Any:
        if isinstance(x, Constant):
            return x.reshaped(shape)
        if x.size != math.prod(shape):
            raise Unsupported("it reshapes in a way that does not hold for every size")
        if view := x.reshaped(shape):
            return view
        order = x.order_for(shape)
        return self._row_major(x.permuted(order)).permuted(inverse(order)).reshaped(shape)

    def permute(self, x: Item, order: Sequence[int]) -> Any:
        if isinstance(x, Value):
            return x.permuted(order)
        return x.derived(lambda array: array.transpose(order), [x.shape[axis] for axis in order])

    def _row_major(self, x: Value) -> Value:
        axes = range(len(x.shape))
        if x.lies_in(axes):
            return x
        if x not in self._copies:
            stored = [axis for axis in x.order if x.shape[axis] != 1]
            order = [stored.index(axis) for axis in sorted(stored)]
            name = self._transposed(x.name, x.dtype, [x.shape[axis] for axis in stored], order)
            self._copies[x] = Value(name, x.dtype, x.shape, dense_strides(x.shape, axes))
        return self._copies[x]

    def _transposed(self, x: Operand, dtype: str, shape: list[int], order: list[int]) -> str:
        keys = {"op": "transpose", "input": shape, "order": order, "dtype": dtype}
        operands = {"input": (x, tuple(shape))}
        self._nodes.append(Node.of_keys(f"{self.label}.layout", keys, operands, self._new_name()))
        return self._nodes[-1].output

    def _operand(self, x: Item, order: Sequence[int] | None = None) -> Operand:
        """The elements with their axes in this order in memory."""
        x = x if order is None else self.permute(x, order)
        return x if isinstance(x, Constant) else self._row_major(x).name

    def _new_name(self) -> str:
        return f"tensor{len(self._nodes)}"

    # Operators

    def node(self, keys: Keys, inputs: dict[str, Item], order: Sequence[int] = ()) -> Value:
        """Any operator of one output. The inputs are in its own order of axes, and so is the
        result, unless `order` says which of the model's axes each of its axes is."""
        keys = {"dtype": next(iter(inputs.values())).dtype} | keys
        operands = {role: (self._operand(x), x.shape) for role, x in inputs.items()}
        node = Node.of_keys(self.label, keys, operands, self._new_name())
        for role, given in inputs.items():
            tensor = node.tensors[role]
            if (given.size, given.dtype) != (tensor.size, tensor.dtype):
                raise Unsupported(f"its {role} has an unexpected shape or type")
            if tensor.constant and isinstance(given, Value):
                raise Unsupported(f"its {role} is not constant")
        self._nodes.append(node)
        y = node.result
        result = Value(node.output, y.dtype, y.shape, dense_strides(y.shape, range(len(y.shape))))
        return result.permuted(inverse(order)) if order else result

    def image(self, keys: Keys, x: Item, **others: Item) -> Value:
        """An operator that has a `layout`, on x of the shape [batch, channels, spatial…]."""
        rank = len(x.shape) - 2
        if not 1 <= rank <= 3:
            raise Unsupported(f"{rank} spatial axes; 1 to 3 are supported")
        letters = spatial_letters(rank)
        layout, order = f"NC{letters}", list(range(rank + 2))
        if self._channels_last and not _is_thin(keys, x):
            layout, order = f"N{letters}C", [0, *range(2, rank + 2), 1]
        laid = self.permute(x, order)
        keys = keys | {"layout": layout, "input": laid.shape}
        return self.node(keys, {"input": laid, **others}, order)

    def along_axes(self, op: str, x: Item, per_axis: Keys, **keys: Any) -> Value:
        """An operator on x as it lies in memory. `per_axis` has the keys with a value for each of
        x's axes; the key `axis` or `axes` names some of them."""
        if not (order := _order(x)):
            raise Unsupported("its input is a single number")
        if "axis" in keys and symbols_in(x.shape):  # only the axes before it may vary
            order.sort(key=lambda axis: axis == keys["axis"] % len(x.shape))
        keys |= {key: [values[axis] for axis in order] for key, values in per_axis.items()}
        if "axis" in keys:
            keys["axis"] = order.index(keys["axis"] % len(order))
        if "axes" in keys:
            keys["axes"] = sorted(order.index(axis % len(order)) for axis in keys["axes"])
        laid = self.permute(x, order)
        return self.node(keys | {"op": op, "input": laid.shape}, {"input": laid}, order)

    def elementwise(self, expression: Formula | str, /, **operands: Item | float) -> Value:
        """A formula of the operands' names. They broadcast as in NumPy."""
        formula = parse(expression) if isinstance(expression, str) else expression
        items = {name: x for name, x in operands.items() if isinstance(x, Item)}
        numbers = {name: x for name, x in operands.items() if not isinstance(x, Item)}
        if any(math.isnan(x) for x in numbers.values()):
            raise Unsupported("it computes with a NaN")
        formula = formula.substitute({name: Formula.number(x) for name, x in numbers.items()})
        if (shape := broadcast_shape([x.shape for x in items.values()])) is None:
            raise Unsupported("its operands' shapes do not fit together")
        items = {
            name: self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
            for name, x in items.items()
        }
        if len({x.dtype for x in items.values()}) > 1:
            raise Unsupported("its operands have different types")
        order = self._common_order(list(items.values()))
        wide = [axis for axis in order if shape[axis] != 1]
        shaped = {
            name: (self._operand(x, order), tuple(x.shape[axis] for axis in wide) or (1,))
            for name, x in items.items()
        }
        dtype = next(iter(items.values())).dtype
        node = elementwise_node(self.label, formula, shaped, dtype, self._new_name())
        self._nodes.append(node)
        return Value(node.output, dtype, shape, dense_strides(shape, order))

    def _common_order(self, items: list[Item]) -> list[int]:
        """That of the largest. Of equals, one that a node has laid out beats the caller's."""
        given = [tensor.name for tensor in self._inputs]
        values = [x for x in items if isinstance(x, Value)]
        return _order(
            max(values, key=lambda x: (usual(x.size), x.name not in given), default=items[0])
        )

    def concat(self, items: Sequence[Item], axis: int) -> Value:
        order = self._common_order(list(items))
        laid = {f"x{n}": self.permute(x, order) for n, x in enumerate(items)}
        shapes = [x.shape for x in laid.values()]
        keys = {"op": "concat", "inputs": shapes, "axis": order.index(axis % len(order))}
        return self.node(keys, laid, order)

    def slice(self, x: Item, parts: Sequence[slice]) -> Item:
        """As Python's, one for each axis."""
        keys: Keys = {"start": [], "stop": [], "step": []}
        shape = []
        bounds: tuple[int, int | None, int]
        for size, part in zip(x.shape, parts, strict=True):
            if symbols_in([size, part.start, part.stop]):
                if part.start or part.step not in (None, 1) or not _reaches_end(part.stop, size):
                    raise Unsupported("it cuts an axis whose size varies")
                bounds, count = (0, None, 1), size
            else:
                taken = range(size)[part]
                bounds = taken.start, taken.stop if taken.stop >= 0 else None, taken.step
                count = len(taken)
            shape.append(count)
            for values, bound in zip(keys.values(), bounds, strict=True):
                values.append(bound)
        if tuple(shape) == x.shape and set(keys["step"]) == {1}:
            return x
        if isinstance(x, Constant):
            return x.derived(lambda array: array[tuple(parts)], shape)
        return self.along_axes("slice", x, keys)

    def pad(self, x: Item, padding: Sequence[Sequence[int]], mode: str, value: float = 0) -> Value:
        """`padding` has [before, after] for every axis."""
        if any(amount < 0 for pair in padding for amount in pair):
            raise Unsupported("it crops")
        if not np.any(padding) and isinstance(x, Value):
            return x
        y = self.along_axes("pad", x, {"padding": padding}, mode=mode, value=value)
        if (mode, value) == ("constant", 0) and isinstance(x, Value) and x.shape[:2] == y.shape[:2]:
            self._zero_padded[y] = x, padding[2:]
        return y

    def resize(self, keys: Keys, x: Item) -> Value:
        """`keys` are those of resize2d or resize3d. A signal is resized as one row of an image."""
        if len(x.shape) == 3:
            keys = keys | {key: [1, *keys[key]] for key in ("size", "scale") if key in keys}
            y = self.resize(keys, self.reshape(x, [*x.shape[:2], 1, x.shape[2]]))
            return self.reshape(y, [*x.shape[:2], y.shape[3]])
        y = self.image(keys | {"op": f"resize{len(x.shape) - 2}d"}, x)
        if isinstance(x, Value) and repeats_each_pixel(self._nodes[-1].op):
            self._doubled[y] = x
        return y

    def conv(self, keys: Keys, x: Item, weight: Item, bias: Item | None, transposed: bool) -> Value:
        """The weight is as PyTorch and ONNX have it. `keys` has `groups`, and for each spatial
        axis `stride`, `dilation`, `padding` as [before, after], and perhaps `output_padding`."""
        if x in self._zero_padded and not transposed and not isinstance(keys["padding"], str):
            x, outer = self._zero_padded[x]
            keys = keys | {"padding": np.add(keys["padding"], outer).tolist()}
        elif x in self._doubled and not transposed and (layer := doubled_layer(keys, weight)):
            x, (keys, weight), transposed = self._doubled[x], layer, True
        first, second, *kernel = weight.shape
        if not 1 <= len(kernel) <= 3:
            raise Unsupported(f"{len(kernel)} spatial axes; 1 to 3 are supported")
        own = {
            "op": f"conv{len(kernel)}d" + ("_transpose" if transposed else ""),
            "kernel": kernel,
            "out_channels": second * keys["groups"] if transposed else first,
            "weight_layout": ("IO" if transposed else "OI") + spatial_letters(len(kernel)),
        }
        weighted, tensors = _weights(weight, bias)
        return self.image(keys | own | weighted, x, **tensors)

    def matmul(self, x: Item, weight: Item, bias: Item | None = None) -> Value:
        """x […, m, k] times weight [k, n], or times […, k, n] with the same leading axes."""
        *rows, depth = x.shape
        keys: Keys = {"op": "matmul", "m": math.prod(rows), "k": depth, "n": weight.shape[-1]}
        order = [axis for axis in _order(x) if axis != len(rows)] + [len(rows)]
        if len(weight.shape) > 2:
            if weight.shape[:-2] != x.shape[:-2]:
                raise Unsupported("the batch is broadcast")
            keys |= {"batch": math.prod(rows[:-1]), "m": rows[-1]}
            order = list(range(len(x.shape)))
        weighted, tensors = _weights(weight, bias)
        matrices = [*([keys["batch"]] if "batch" in keys else []), keys["m"], depth]
        if symbols_in([keys.get("batch"), depth, weight.size]):
            raise Unsupported("only the rows of a matrix product may vary")
        laid = self.reshape(self.permute(x, order), matrices)
        y = self.node(keys | weighted, {"input": laid, **tensors})
        shape = [*(x.shape[axis] for axis in order[:-1]), weight.shape[-1]]
        return self.reshape(y, shape).permuted(inverse(order))

    def norm(self, keys: Keys, x: Item, weight: Item | None, bias: Item | None) -> Value:
        """With an `axis`, a layer or RMS norm. Otherwise the weight and bias are per channel."""
        keys, shape = keys | {"affine": False}, x.shape
        if "axis" in keys:
            first = keys["axis"] % len(shape)
            order = [axis for axis in _order(x) if axis < first] + list(range(first, len(shape)))
            laid = self.permute(x, order)
            y = self.node(keys | {"input": laid.shape, "axis": first}, {"input": laid}, order)
        else:
            signal = (
                x if 3 <= len(shape) <= 5 else self.reshape(x, [*shape[:2], math.prod(shape[2:])])
            )
            y = self.reshape(self.image(keys, signal), shape)
            weight, bias = (each and self.per_channel(each, y) for each in (weight, bias))
        y = self.elementwise("y * weight", y=y, weight=weight) if weight else y
        return self.elementwise("y + bias", y=y, bias=bias) if bias else y

    def batch_norm(
        self,
        x: Item,
        mean: Item,
        variance: Item,
        weight: Item | None,
        bias: Item | None,
        eps: float,
    ) -> Value:
        """A formula, so that it folds into the layer before it wherever that is possible."""
        given = {"mean": mean, "variance": variance, "weight": weight, "bias": bias}
        operands = {name: self.per_channel(each, x) for name, each in given.items() if each}
        scale: Any = self.computed(
            "weight / sqrt(variance + eps)",
            weight=operands.get("weight", 1),
            variance=operands["variance"],
            eps=eps,
        )
        shift = {"mean": operands["mean"], "bias": operands.get("bias", 0)}
        return self.elementwise("(x - mean) * scale + bias", x=x, scale=scale, **shift)

    def computed(self, expression: str, **operands: Item | float) -> Item:
        """As `elementwise`, but of constants alone it gives a constant."""
        if any(isinstance(x, Value) for x in operands.values()):
            return self.elementwise(expression, **operands)
        constants = {name: x for name, x in operands.items() if isinstance(x, Constant)}

        def evaluate(*arrays: np.ndarray) -> np.ndarray:
            wide = {name: a.astype(float) for name, a in zip(constants, arrays, strict=True)}
            values: dict[str, Any] = operands | wide
            return parse(expression).evaluate(values)

        first, *others = constants.values()
        shape = np.broadcast_shapes(*(x.shape for x in constants.values()))
        return first.derived(evaluate, shape, *others)

    def per_channel(self, vector: Item, like: Item) -> Any:
        """Shaped to broadcast along the axis 1 of `like`."""
        return self.reshape(vector, [vector.size] + [1] * (len(like.shape) - 2))


def _is_thin(keys: Keys, x: Item) -> bool:
    """Whether it is a convolution whose channels could not fill a vector, though its width can."""
    if not keys["op"].startswith("conv") or set(keys["stride"]) != {1}:
        return False
    few = max(x.shape[1], keys["out_channels"]) <= _FEW_CHANNELS
    return few and len(x.shape) > 3 and usual(x.shape[-1]) >= _LONG_WIDTH


def _reaches_end(stop: Any, size: Any) -> bool:
    return stop is None or stop == size or (isinstance(stop, int) and stop >= MAX_EXTENT)


def _order(x: Item) -> list[int]:
    return list(x.order if isinstance(x, Value) else range(len(x.shape)))


def _weights(weight: Item, bias: Item | None) -> tuple[Keys, dict[str, Item]]:
    tensors = {"weight": weight} | ({"bias": bias} if bias else {})
    constant = all(isinstance(each, Constant) for each in tensors.values())
    keys = {"bias": bool(bias), "constant_weights": constant, "weight_dtype": weight.dtype}
    return keys, tensors
