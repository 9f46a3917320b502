"""Steps, and the frame in which a row of them finds its memory. Both targets build on these.

A layer, a transposition and a whole compiled kernel are each a step. So a chain, a layer with its
channels first and a whole model are all the same thing: steps that run one after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tunecli.core.sizes import Extent, ample, symbols_in, usual
from tunecli.core.tensors import ITEM_BYTES, Tensor
from tunecli.templates.tir import round_up

# packed: lasts from `pack` on. shared: for one call. private: for one call, each thread its own.
Area = Literal["packed", "shared", "private"]


class Step:
    """One part of a kernel. It reads and writes tensors and regions by their names."""

    def reserve(self, frame: Any) -> None:
        """Set aside regions, and `use` those of earlier steps that this one reads or writes."""

    def pack(self, f: Any) -> None:
        """Prepare the constants: once at bind or, if there are none, before each `run`."""

    def run(self, f: Any) -> None:
        raise NotImplementedError


@dataclass
class Region:
    area: Area
    dtype: str
    nbytes: int
    first_step: int
    last_step: int
    start: int = 0  # in bytes, within the area

    def lives_with(self, other: "Region") -> bool:
        at_once = self.first_step <= other.last_step and other.first_step <= self.last_step
        return self.area == other.area and (at_once or self.area == "packed")


class Regions:
    """A kernel's memory. A region that is not packed is reused once its last reader is done."""

    alignment = 64  # of every region, in bytes
    spare = 0  # bytes after every region, that loads may run into

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.binds = any(tensor.constant for tensor in inputs)
        self.regions: dict[str, Region] = {}
        self.used: dict[Area, int] = {"packed": 0, "shared": 0, "private": 0}
        self._step = 0

    def reserve(self, name: str, dtype: str, size: int, area: Area) -> str:
        """Set aside `size` elements. With no constants, what would be packed is shared."""
        if area == "packed" and not self.binds:
            area = "shared"
        nbytes = round_up(size * ITEM_BYTES[dtype], self.alignment) + self.spare
        self.regions[name] = Region(area, dtype, nbytes, self._step, self._step)
        return name

    def use(self, *names: str) -> None:
        """Keep these regions until this step is done. The kernel's own tensors always last."""
        for name in names:
            if name in self.regions:
                self.regions[name].last_step = self._step

    def lay_out(self, steps: Sequence[Step]) -> None:
        """Let the steps reserve, then give each region the lowest place that is free for it."""
        for self._step, step in enumerate(steps):
            step.reserve(self)
        exact = {name: region.nbytes for name, region in self.regions.items()}
        for region in self.regions.values():
            region.nbytes = usual(region.nbytes)
        self._place()
        if symbols_in(exact.values()):
            self._stretch(exact)

    def _stretch(self, nbytes: dict[str, Extent]) -> None:
        """Regions that live together keep, at every size, the order that they have when tuned."""
        below: list[Region] = []
        for name, region in sorted(self.regions.items(), key=lambda item: item[1].start):
            region.nbytes = nbytes[name]
            region.start = ample(r.start + r.nbytes for r in below if region.lives_with(r))
            below.append(region)
        for area in self.used:
            self.used[area] = ample(r.start + r.nbytes for r in below if r.area == area)

    def _place(self) -> None:
        lasting = [r for r in self.regions.values() if r.last_step > r.first_step]
        brief = [r for r in self.regions.values() if r.last_step == r.first_step]
        placed: list[Region] = []
        # The largest go first, so that the small ones fill the gaps.
        for region in sorted(lasting, key=lambda r: -r.nbytes) + brief:
            for other in sorted(filter(region.lives_with, placed), key=lambda r: r.start):
                if region.start + region.nbytes > other.start:
                    region.start = max(region.start, other.start + other.nbytes)
            placed.append(region)
            self.used[region.area] = max(self.used[region.area], region.start + region.nbytes)
