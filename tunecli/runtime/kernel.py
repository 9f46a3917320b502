"""A compiled kernel, and the same with its constants bound."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tunecli.core.errors import suggest
from tunecli.core.tensors import Signature
from tunecli.runtime.arrays import Slot, address, assign, claim, dense_and_apart, is_torch, overlap
from tunecli.runtime.memory import allocate
from tunecli.runtime.threads import run
from tunecli.runtime.variable import AnySize

_BRIEF_BYTES = 64 << 10  # a kernel whose tensors are smaller takes only microseconds


class Kernel:
    """A kernel for the CPU. `bind` its constants, then call the result."""

    slot: type[Slot] = Slot

    def __init__(self, module: Any, signature: Signature, threads: int) -> None:
        self.module, self.signature, self.threads = module, signature, threads
        self._scratch_bytes = signature.scratch_bytes(threads)
        self._managed = signature.managed
        self._brief = sum(t.nbytes for t in signature.inputs + signature.outputs) < _BRIEF_BYTES

    def bind(self, **tensors: Any) -> Any:
        """Give the constants, which are copied. Any other input given here is read at each call."""
        if not self.signature.freed:
            return BoundKernel(self, tensors)
        _check_names(tensors, [t.name for t in self.signature.inputs], (), "bind()")
        held = {t.name: tensors.pop(t.name) for t in self.signature.variables if t.name in tensors}
        packed = BoundKernel(self, tensors).packed

        def sized(sizes: dict[str, int]) -> BoundKernel:
            kernel = Kernel(self.module, self.signature.at(sizes), self.threads)
            return BoundKernel(kernel, held, packed)

        return AnySize(self.signature, held, sized)

    def __call__(self, *args: Any, **named: Any) -> Any:
        """For a kernel without constants."""
        return self._unbound(*args, **named)

    @cached_property
    def _unbound(self) -> Any:
        return self.bind()

    def __repr__(self) -> str:
        inputs = ", ".join(f"{t.name}: {t.dtype}{list(t.shape)}" for t in self.signature.inputs)
        symbols = self.signature.freed.symbols if self.signature.freed else ()
        variable = f", variable {', '.join(map(str, symbols))}" if symbols else ""
        return f"<tunecli kernel ({inputs}){variable}>"

    def allocate(self, size: int) -> Any:
        return allocate(size)

    def launch(self, function: Any, arguments: Sequence[Any]) -> None:
        for_torch = type(arguments[0]) is not np.ndarray and is_torch(arguments[0])
        scratch_bytes = self._scratch_bytes if self._managed else None
        run(function, arguments, self.threads, scratch_bytes, for_torch, self._brief)


class BoundKernel:
    """Takes the remaining inputs in order or by name, and `out` to write into."""

    def __init__(self, kernel: Kernel, tensors: dict[str, Any], packed: Any = None) -> None:
        """With `packed`, which another size of this kernel has filled, it needs no constants."""
        signature = kernel.signature
        unpacked = signature.constants if packed is None else ()
        slots = {tensor.name: kernel.slot(tensor) for tensor in signature.inputs}
        _check_names(tensors, slots, [tensor.name for tensor in unpacked], "bind()")
        for name, value in tensors.items():
            slots[name].check(value)
        constants = {
            t.name: slots[t.name].argument(
                slots[t.name].dense(tensors[t.name], not signature.managed)
            )
            for t in unpacked
        }
        self.kernel, self._main = kernel, kernel.module["main"]
        self._variables = {tensor.name: slots[tensor.name] for tensor in signature.variables}
        self._held = {name: value for name, value in tensors.items() if name not in constants}
        self._outputs = [kernel.slot(tensor) for tensor in signature.outputs]
        # The constants' arguments, by their places among all the arguments.
        self._fixed = [(list(slots).index(name), value) for name, value in constants.items()]
        if signature.managed:
            self.packed = kernel.allocate(signature.packed_bytes) if packed is None else packed
            self._fixed = [(len(self._variables), self.packed)]
            if constants:
                kernel.launch(kernel.module["pack"], [*constants.values(), self.packed])
        self._slots = list(self._variables.values())
        self._single = len(self._outputs) == 1
        # Whether main(*inputs, *tail, out) is the whole call, and can judge its arguments itself.
        self._tail = [value for _, value in self._fixed]
        plain = all(slot.self_checking for slot in self._slots + self._outputs)
        plain &= self._single and not self._held and (signature.managed or not constants)
        self._arity = len(self._slots) if plain and self._slots else -1

    def __call__(self, *args: Any, out: Any = None, **named: Any) -> Any:
        if out is not None and type(out) is not np.ndarray:
            claim(out)
        if len(args) == self._arity and not named:
            y = self._outputs[0].empty(args[0]) if out is None else out
            try:
                if dense_and_apart(args, y):
                    self.kernel.launch(self._main, (*args, *self._tail, y))
                    return y
            except (TypeError, ValueError, BufferError):
                pass  # it refused before it wrote anything; the checks below will name the cause
        if not named and not self._held and self._take_as_they_are(args, self._slots, ()):
            if out is None:
                outs = [slot.empty(args[0] if args else None) for slot in self._outputs]
                self._launch([*args, *map(self.kernel.slot.argument, self._outputs, outs)])
                return outs[0] if self._single else tuple(outs)
            outs = [out] if self._single else out
            if self._take_as_they_are(outs, self._outputs, args):
                self._launch([*args, *outs])
                return out if self._single else tuple(outs)
        return self._convert_and_call(args, named, out)

    @staticmethod
    def _take_as_they_are(values: Sequence[Any], slots: list[Slot], apart: Sequence[Any]) -> bool:
        """Whether the values suit their slots, and share no memory with those in `apart`."""
        if len(values) != len(slots):
            return False
        for slot, value in zip(slots, values):  # noqa: B905  (strict costs a tenth of the call)
            if not slot.takes(value):
                return False
            for other in apart:
                if overlap(value, other):
                    return False
        return True

    def _launch(self, arguments: list[Any]) -> None:
        for place, value in self._fixed:
            arguments.insert(place, value)
        self.kernel.launch(self._main, arguments)

    def _convert_and_call(self, args: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        free = [name for name in self._variables if name not in self._held and name not in named]
        if len(args) > len(free):
            wanted = ", ".join(free) or "none"
            raise TypeError(f"got {len(args)} inputs, but the kernel takes {len(free)}: {wanted}")
        given = self._held | named | dict(zip(free, args, strict=False))
        _check_names(given, self._variables, self._variables, "the call")
        inputs = []
        for name, slot in self._variables.items():
            if not slot.takes(value := given[name]):
                slot.check(value)
                value = slot.dense(value)
            inputs.append(value)
        if out is None:
            outs = written = [slot.empty(inputs[0] if inputs else None) for slot in self._outputs]
        else:
            outs = [out] if self._single else list(out)
            if len(outs) != len(self._outputs):
                raise TypeError(f"out must hold {len(self._outputs)} arrays")
            written = [
                _destination(*pair, inputs) for pair in zip(self._outputs, outs, strict=True)
            ]
        pairs = zip(self._slots + self._outputs, inputs + written, strict=True)
        self._launch([slot.argument(value) for slot, value in pairs])
        for wanted_out, result in zip(outs, written, strict=True):
            if wanted_out is not result and address(wanted_out) != address(result):
                assign(wanted_out, result)
        return outs[0] if self._single else tuple(outs)


def _destination(slot: Slot, out: Any, inputs: list[Any]) -> Any:
    """Where the kernel writes: `out` itself, unless it is strided or shares an input's memory."""
    slot.check(out)
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only")
    dense = slot.dense(out)
    return slot.empty(out) if any(overlap(dense, value) for value in inputs) else dense


def _check_names(
    given: Collection[str], known: Collection[str], needed: Collection[str], where: str
) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"{where} takes no tensor named {name!r}: {suggest(name, known)}")
    if missing := [name for name in needed if name not in given]:
        raise TypeError(f"{where} is missing {', '.join(missing)}")
