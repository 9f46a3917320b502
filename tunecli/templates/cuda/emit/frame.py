"""The frame of an emitted CUDA kernel: its arguments, its memory and its launches.

Each launch is a step. So a region of scratch is reused after the last launch that names it.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tunecli.core.machine import Gpu
from tunecli.core.tensors import Signature, Tensor
from tunecli.ops.conv.layer import View
from tunecli.templates.base import Program
from tunecli.templates.cuda.emit import ptx
from tunecli.templates.cuda.emit.host import PACKED, SCRATCH, Address, Start, host_functions
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.step import Area, Regions, Step
from tunecli.templates.tir import Expr, ceil_div

PIPELINE = "tunecli-cuda"
_ITEM_THREADS = 128


@dataclass(frozen=True, kw_only=True)
class EmittedProgram(Program):
    prelude: str = ""  # the device functions that its kernels call
    shared_bytes: int = 0  # the most that one of them asks for at launch
    may_spill: bool = False  # as the last resort for its operator, it is never rejected
    starts: Mapping[str, Sequence[Start]] = field(default_factory=dict)  # by the host's function

    def renamed(self, prefix: str) -> "EmittedProgram":
        """So that its launches can stand beside other kernels' in one library."""
        import tvm

        starts = {
            function: [replace(start, name=prefix + start.name) for start in own]
            for function, own in self.starts.items()
        }
        functions = host_functions(self.signature, starts)
        for start in itertools.chain(*self.starts.values()):
            name = prefix + start.name
            functions[name] = self.module[start.name].with_attr("global_symbol", name)
        return replace(self, module=tvm.IRModule(functions), starts=starts)


class Frame(Regions):
    """Collects a kernel's launches, lays out their memory, and builds the host code for them."""

    alignment = 256

    def __init__(self, gpu: Gpu, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        super().__init__(inputs, outputs)
        self.gpu = gpu
        self.tensors = {tensor.name: tensor for tensor in (*inputs, *outputs)}
        self.prelude = {ptx.COMMON: None}  # an ordered set
        self._steps: list[Step] = []

    def reserve(self, name: str, dtype: str, size: int, area: Area = "shared") -> str:
        """From the next launch on. Gives the name, with a number if it was taken."""
        if name in self.regions:
            name += str(len(self.regions))
        return super().reserve(name, dtype, size, area)

    def add(self, step: Step) -> None:
        self._steps.append(step)
        self._step = len(self._steps)

    def keep(self, view: View) -> View:
        """The tensor as `main` can read it: of a constant, only `pack` sees the original."""
        tensor = self.tensors.get(view.name)
        if tensor is None or not tensor.constant:
            return view
        name = self.reserve(f"kept_{view.name}", tensor.dtype, tensor.size, "packed")
        with self.each("keep", [tensor.size], packing=True) as (k, (at,)):
            k.write(k.memory(name), at, k.read(k.memory(view.name), at))
        return replace(view, name=name)

    @contextlib.contextmanager
    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        *,
        shared_bytes: int = 0,
        resident: int = 0,
        packing: bool = False,
    ) -> Iterator[Launch]:
        """A kernel that leaves registers for `resident` blocks on a multiprocessor, if given.

        One that is `packing` runs at bind if there are constants, and otherwise in each call.
        It must call `await_inputs` before it touches global memory.
        """
        kernel = Launch(self, f"{name}_{len(self._steps)}", blocks, threads, shared_bytes)
        kernel.resident, kernel.packing = resident, packing
        yield kernel
        self.add(kernel)

    @contextlib.contextmanager
    def each(
        self, name: str, extents: Sequence[int], threads: int = _ITEM_THREADS, packing: bool = False
    ) -> Iterator[tuple[Launch, list[Expr]]]:
        """A kernel with a thread for each point of a loop nest, the last axis along the lanes."""
        count = math.prod(extents)
        with self.launch(name, ceil_div(count, threads), threads, packing=packing) as k:
            item = k.let(k.block_index * threads + k.thread, "item")
            index = k.unravel(item, extents)
            k.await_inputs()
            with k.when(count % threads == 0 or item < count):
                yield k, index

    def program(self, may_spill: bool = False) -> EmittedProgram:
        import tvm

        self.lay_out(self._steps)
        sizes = self.used["packed"], self.used["shared"]
        signature = Signature(self.inputs, self.outputs, True, *sizes)
        main = Queue(self)
        packer = Queue(self) if self.binds else main
        for step in self._steps:
            step.pack(packer)
            step.run(main)
        starts = {"main": main.starts} | ({"pack": packer.starts} if self.binds else {})
        launches = [step for step in self._steps if isinstance(step, Launch)]
        functions = host_functions(signature, starts) | {k.name: k.kernel() for k in launches}
        shared_bytes = max((k.shared_bytes for k in launches), default=0)
        return EmittedProgram(
            tvm.IRModule(functions),
            signature,
            PIPELINE,
            prelude="".join(self.prelude),
            shared_bytes=shared_bytes,
            may_spill=may_spill,
            starts=starts,
        )


class Queue:
    """Collects the launches that `main` or `pack` starts."""

    def __init__(self, frame: Frame) -> None:
        self._regions = frame.regions
        self.starts: list[Start] = []

    def start(self, name: str, memories: Sequence[Address], sizes: Sequence[int]) -> None:
        """A memory is a tensor's or a region's name, and so many bytes into that."""
        self.starts.append(Start(name, [self._address(*memory) for memory in memories], sizes))

    def _address(self, name: str, offset: int) -> Address:
        if region := self._regions.get(name):
            return PACKED if region.area == "packed" else SCRATCH, region.start + offset
        return name, offset
