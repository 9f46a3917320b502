"""What the norms of images and of lines share: their constants and their epilogue."""

from tunecli.core.machine import Cpu
from tunecli.core.space import Config
from tunecli.ops.tensor.norms import Norm
from tunecli.templates.tir import Expr
from tunecli.templates.x86.emit.frame import Frame, Function
from tunecli.templates.x86.emit.maths import VectorMaths
from tunecli.templates.x86.emit.vector import Lanes
from tunecli.templates.x86.streaming.streams import Stream


class Normalising(Stream):
    """`in_pitch` and `out_pitch` are the distances, in elements, between two pixels.

    Where the channels are last, either may be raised before `reserve`, so that the tensor is some
    of the channels of a wider one.
    """

    def __init__(self, op: Norm, cpu: Cpu, config: Config, channels: int) -> None:
        super().__init__(op, cpu, config)
        self.channels = self.in_pitch = self.out_pitch = channels
        self.constants = [tensor for tensor in op.inputs() if tensor.constant]

    def reserve(self, frame: Frame) -> None:
        for tensor in self.constants:
            frame.reserve(f"{tensor.name}_packed", self.op.wide, tensor.size, "packed")

    def pack(self, f: Function) -> None:
        for tensor in self.constants:
            with f.parallel(), f.each([tensor.size]) as (at,):
                f.store(f.memory(f"{tensor.name}_packed"), at, f.load(f.memory(tensor.name), at, 1))

    def constant(self, f: Function, name: str, at: Expr, lanes: Lanes | int = 1) -> Expr:
        """None where the operator has no such tensor."""
        if any(tensor.name == name for tensor in self.constants):
            return f.let(f.load(f.memory(f"{name}_packed"), at, lanes))
        return None

    def finished(self, f: Function, x: Expr, slope: Expr, place: Expr, lanes: Lanes) -> Expr:
        """The output, from the normalised value. `place` is its index in a dense tensor."""
        values = {"x": f.let(x), "slope": slope}
        if "residual" in self.op.tail.names:
            values["residual"] = f.let(f.load(f.memory("residual"), place, lanes))
        return self.op.tail.emit(VectorMaths(f), values)


def elementwise_constants(step: Normalising, f: Function, at: Expr, lanes: Lanes) -> list[Expr]:
    return [step.constant(f, name, at, lanes) for name in ("weight", "bias", "slope")]


def affine(f: Function, x: Expr, weight: Expr, bias: Expr) -> Expr:
    if weight is None:
        return x
    return x * weight if bias is None else f.fma(x, weight, bias)
