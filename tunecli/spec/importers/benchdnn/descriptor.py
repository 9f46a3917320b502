"""One convolution descriptor, such as mb1ic64ih56oc64kh3ph1n"res2*3"."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from tunecli.spec.importers.reading import Unsupported

_TOKEN = re.compile(r"_*(g|mb|ic|oc|[iokspd][dhw])([0-9]{1,10})_*")
_DEFAULT_BATCH = 2


@dataclass(frozen=True)
class ProblemAxis:
    """A spatial axis. A pad is negative where part of the larger tensor is out of reach."""

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def is_ordinary(self) -> bool:
        """No window lies wholly in the padding, and no stride of data is out of reach."""
        reach = (self.kernel - 1) * self.dilation + 1
        return all(-self.stride < pad < reach for pad in (self.before, self.after))

    def keys(self, transposed: bool) -> dict[str, Any]:
        before, after = self.before, self.after
        window = {"kernel": self.kernel, "stride": self.stride, "dilation": self.dilation}
        if transposed:
            ends = {"padding": [before, max(after, 0)], "output_padding": max(-after, 0)}
            return window | ends | {"input": self.size}
        # A negative pad is input that is never read. Less than a stride of it changes nothing.
        size = self.size + min(before, 0) + (after if after <= -self.stride else 0)
        return window | {"padding": [max(before, 0), max(after, 0)], "input": size}


@dataclass(frozen=True)
class Descriptor:
    name: str
    count: int
    batch: int
    groups: int
    channels: int
    out_channels: int
    axes: list[ProblemAxis]

    def reversed(self) -> Self:
        """The convolution that a deconvolution is the transpose of."""
        axes = [replace(axis, size=axis.out, out=axis.size) for axis in self.axes]
        return replace(self, channels=self.out_channels, out_channels=self.channels, axes=axes)


def _tokens(descriptor: str) -> tuple[dict[str, int], str]:
    """The numbers by key, and the name."""
    numbers, at = {}, 0
    while token := _TOKEN.match(descriptor, at):
        if token[1] in numbers:
            raise Unsupported(f"{token[1]} is given twice")
        numbers[token[1]], at = int(token[2]), token.end()
    if not numbers or descriptor[at : at + 1] not in ("", "n"):
        raise Unsupported(f"not a convolution descriptor, from {descriptor[at : at + 20]!r} on")
    for key in "ic", "oc":
        if key not in numbers:
            raise Unsupported(f"{key} is missing")
    return numbers, descriptor[at + 1 :].replace('"', "")


def _axes(numbers: dict[str, int]) -> list[dict[str, int]]:
    """Each spatial axis's numbers. An axis that is not given repeats the one before it."""
    axes: list[dict[str, int]] = []
    for letter in "dhw":
        axis = {key: numbers[key + letter] for key in "iokspd" if key + letter in numbers}
        if axis.keys() & set("iok") or any(v != (key == "s") for key, v in axis.items()):
            if not (axis.get("i") and axis.get("k") and axis.get("s", 1)):
                raise Unsupported(f"i{letter}, k{letter} and s{letter} must be at least 1")
            axes.append(axis)
        elif axes and letter == "h" and "iw" in numbers:
            raise Unsupported("a depth and a width need a height")
        elif axes:
            axes.append(axes[-1])
    return axes


def _axis(given: dict[str, int], transposed: bool) -> ProblemAxis:
    """benchdnn's divisions truncate toward zero."""
    size, stride, dilation = given["i"], given.get("s", 1), given.get("d", 0) + 1
    reach, out = (given["k"] - 1) * dilation + 1, given.get("o")
    if not out:
        spare = reach - 2 * given.get("p", 0)
        out = (size - 1) * stride + spare if transposed else int((size - spare) / stride) + 1
        given = {"p": 0} | given
    if out < 1:
        raise Unsupported("the kernel and padding leave no output")
    few, many = (size, out) if transposed else (out, size)
    total = (few - 1) * stride - many + reach
    before = given.get("p", int(total / 2))
    return ProblemAxis(size, out, given["k"], stride, dilation, before, total - before)


def parse(text: str, transposed: bool) -> Descriptor:
    numbers, name = _tokens(text)
    counted = re.fullmatch(r"(.*)\*([0-9]{1,10})", name)
    return Descriptor(
        name=counted[1] if counted else name,
        count=int(counted[2]) if counted else 1,
        batch=numbers.get("mb", _DEFAULT_BATCH),
        groups=numbers.get("g", 1),
        channels=numbers["ic"],
        out_channels=numbers["oc"],
        axes=[_axis(given, transposed) for given in _axes(numbers)],
    )


def drivers_that_fit(text: str) -> set[str]:
    """One of conv and deconv, if the other would need absurd padding for these sizes."""
    try:
        conv, deconv = parse(text, transposed=False).axes, parse(text, transposed=True).axes
    except Unsupported:
        return set()
    readings = {"conv": conv, "deconv": deconv}
    fitting = {name for name, axes in readings.items() if all(a.is_ordinary for a in axes)}
    return fitting if len(fitting) == 1 else set()
