"""What the templates that run a whole layer as one implicit matrix product share."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache
from typing import ClassVar

from tunecli.core.machine import Gpu
from tunecli.core.space import Config, Space
from tunecli.core.tensors import ITEM_BYTES
from tunecli.ops.conv.layer import Layer, Window
from tunecli.templates.cuda.conv.method import Method, Task
from tunecli.templates.cuda.emit import cost
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.views import emit_repack, repacked, vector_width, widest
from tunecli.templates.cuda.product.block import Product
from tunecli.templates.cuda.product.engine import Engine
from tunecli.templates.cuda.product.estimate import (
    has_no_idle_part,
    product_model,
    resident,
    within_limits,
)
from tunecli.templates.cuda.product.packing import pack, plain_weight
from tunecli.templates.cuda.product.plan import Shape
from tunecli.templates.cuda.product.relay import RelayedProduct

_SPLITS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 48, 64, 128)


def splits_of(depth: int) -> list[int]:
    return [n for n in _SPLITS if n == 1 or 32 * n <= depth]


def constrain(space: Space, gpu: Gpu, product: Callable[[Config], Product]) -> None:
    space.require(
        "threads, registers and shared memory fit the GPU", lambda c: within_limits(product(c), gpu)
    )
    space.require("no stage or part of the sum is idle", lambda c: has_no_idle_part(product(c)))


def remembered(make: Callable[[Config], Product]) -> Callable[[Config], Product]:
    """The constraints and the model ask for the same config's product in a row."""
    from_items = lru_cache(1)(lambda items: make(dict(items)))
    return lambda config: from_items(tuple(config.items()))


class Implicit(Method):
    slides: ClassVar[bool] = False  # its engine can read one input tile for several taps

    @abstractmethod
    def add_engine_knobs(self, space: Space, task: Task) -> None:
        """Those that `engine` reads, and `stages`."""

    @abstractmethod
    def engine(self, layer: Layer, config: Config) -> Engine: ...

    def product(self, layer: Layer, shape: Shape, config: Config) -> Product:
        kind = RelayedProduct if config.get("relay") else Product
        return kind(layer, shape, self.engine(layer, config), config)

    def add_layer_knobs(self, space: Space, task: Task, tolerance: float) -> None:
        """Those that apply only where the product is the whole layer."""

    def can_slide(self, window: Window) -> bool:
        return (
            self.slides and window.stride == 1 and not window.transposed and 1 < window.reach <= 64
        )

    def layer_space(self, task: Task, tolerance: float) -> Space:
        layer, gpu, dtype = task.layer, task.gpu, task.layer.x.dtype
        space = Space()
        self.add_engine_knobs(space, task)
        # `repack` copies the input first, its channels last and padded to that multiple.
        vector, full = vector_width(layer.x, layer.in_channels), widest(dtype)
        in_place = [0] if vector * ITEM_BYTES[dtype] >= 4 else []  # the least that cp.async moves
        space.knob("repack", in_place + [n for n in (4, 8) if vector < n <= full])
        space.knob("through_l1", [False, True] if layer.taps > 1 else [False])
        space.knob("split", splits_of(Shape.of(layer).depth))
        space.knob("slide", [False, True] if self.can_slide(layer.windows[-1]) else [False])
        space.couple("split", "stages", "slide")
        space.also_start(slide=True)
        space.also_start(repack=full)
        space.also_start(split=8)
        self.add_layer_knobs(space, task, tolerance)

        @cache
        def read(multiple: int, slide: bool) -> tuple[Layer, Shape]:
            source = repacked(layer, multiple) if multiple else layer
            return source, Shape.of(source, slide)

        product = remembered(lambda c: self.product(*read(c["repack"], c["slide"]), c))
        constrain(space, gpu, product)

        def model(c: Config) -> dict[str, float]:
            found = product_model(product(c), gpu, task.packs_each_call)
            if c["repack"]:
                moved = cost.tensor_bytes(layer)[0] + cost.tensor_bytes(product(c).layer)[0]
                found["estimate_ms"] += (
                    cost.copy_cycles(gpu, moved, moved) / gpu.profile.cycles_per_ms
                )
            return found

        space.model(model)
        return space

    def emit_layer(self, frame: Frame, task: Task, config: Config) -> None:
        layer = task.layer
        if config["repack"]:
            layer = emit_repack(frame, layer, config["repack"])
        product = self.product(layer, Shape.of(layer, config["slide"]), config)
        packed = pack(frame, product, plain_weight(task.layer))
        product.emit(frame, packed, resident(product, task.gpu))
