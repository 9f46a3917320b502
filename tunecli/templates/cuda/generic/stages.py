"""A TE definition as kernels: which stages are stored, and the values that a thread computes.

Every other stage is computed where it is read. Both sides of a condition are computed, and a read
outside its tensor gives 0. So no value depends on a branch, and a thread's outputs share all that
they have in common: coordinates, taps, and the pixels where their windows overlap.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunecli.core.errors import InputError
from tunecli.core.tensors import ITEM_BYTES, Tensor, is_integer
from tunecli.ops.conv.layer import View
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.views import widest
from tunecli.templates.cuda.generic.values import ScalarValue, ValueGraph, post_order

MOST_UNROLLED = 64  # terms of a sum
_MOST_READS = 256  # for one element, in the stages that are computed in its place
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "call")
_TESTS = ("EQ", "NE", "LT", "LE", "GT", "GE")


class StageStep(NamedTuple):
    kind: str
    dtype: str
    operands: tuple[int, ...]  # earlier steps
    detail: Any


def _handle(node: Any) -> int:
    """Tells TVM's nodes apart, which `==` and `hash` do not."""
    return node.__chandle__()


def _operands(e: Any) -> list[Any]:
    match type(e).__name__:
        case "Var" | "IntImm" | "FloatImm" | "StringImm":
            return []
        case "Call":
            return list(e.args)[e.op.name == "te.tensor_load" :]
        case "Let":
            return [e.value, e.body]
        case "Cast":
            return [e.value]
        case "Select":
            return [e.condition, e.true_value, e.false_value]
    return [e.a, e.b] if hasattr(e, "b") else [e.a]


class StageFormula:
    """TVM expressions as a list of steps, which is quicker to go through for every element."""

    def __init__(self, expressions: Sequence[Any], stages: dict[Any, "Stage"]) -> None:
        self.steps: list[StageStep] = []
        places: dict[int, int] = {}
        bound: dict[int, Any] = {}

        def needs(e: Any) -> list[Any]:
            if type(e).__name__ == "Let":
                bound[_handle(e.var)] = e.value
            return [bound[_handle(e)]] if _handle(e) in bound else _operands(e)

        for e in post_order(expressions, needs, _handle):
            kind = type(e).__name__
            detail: Any = None
            operands = tuple(places[_handle(operand)] for operand in needs(e))
            if kind == "Let" or _handle(e) in bound:
                places[_handle(e)] = operands[-1]
                continue
            if kind == "Call" and e.op.name == "te.tensor_load":
                kind, detail = "read", (stages[e.args[0].op], e.args[0].value_index)
            elif kind == "Call":
                kind = "Select" if e.op.name.endswith("if_then_else") else "call"
                detail = e.op.name, str(e.ty.dtype), *(self.steps[i].dtype for i in operands)
            elif not operands:
                detail = _handle(e) if kind == "Var" else e.value
            places[_handle(e)] = len(self.steps)
            dtype = "" if kind == "StringImm" else str(e.ty.dtype)
            if dtype == "uint64":
                raise InputError("the cuda target has no uint64; define the operator in int64")
            self.steps.append(StageStep(kind, dtype, operands, detail))
        self.results = [places[_handle(e)] for e in expressions]


class Stage:
    """A `te.compute`, or a placeholder."""

    def __init__(self, op: Any, stages: dict[Any, "Stage"]) -> None:
        tensors = [op.output(i) for i in range(op.num_outputs)]
        self.shape, self.dtypes = tuple(map(int, tensors[0].shape)), [str(t.dtype) for t in tensors]
        self.name, self.given = str(op.name), type(op).__name__ == "PlaceholderOp"
        self.stored: list[Tensor] = []  # where other stages read it, if not in their own registers
        self.reads: list[tuple[Stage, bool]] = []  # each with whether it is at the own index
        self.terms: float = 1  # of its reduction: infinite if their number depends on the data
        self.summed: list[int] = []
        if self.given:
            return
        if type(op).__name__ != "ComputeOp":
            raise InputError(f"cuda.generic takes only te.compute, which {self.name!r} is not")
        self.axes = [_handle(axis.var) for axis in op.axis]
        body, bounds = list(op.body), []
        if type(first := body[0]).__name__ == "Reduce":
            rule, body = first.combiner, [*first.source, first.condition]
            bounds = [end for axis in first.axis for end in (axis.dom.min, axis.dom.extent)]
            self.summed = [_handle(axis.var) for axis in first.axis]
            self.terms = math.prod(
                e.value if "Imm" in type(e).__name__ else math.inf for e in bounds[1::2]
            )
            self.start = StageFormula(list(first.init or rule.identity_element), stages)
            self.rule = StageFormula(list(rule.result), stages)
            self.rule_variables = [_handle(variable) for variable in (*rule.lhs, *rule.rhs)]
        self.body, self.bounds = StageFormula(body, stages), StageFormula(bounds, stages)
        for steps in self.body.steps, self.bounds.steps, self.start.steps if bounds else []:
            for step in (step for step in steps if step.kind == "read"):
                index, source = [steps[i].detail for i in step.operands], step.detail[0]
                self.reads.append((source, (source.shape, index) == (self.shape, self.axes)))


Element = tuple[Stage, int]  # one of a stage's tensors


def kernels_of(
    frame: Frame, results: dict[str, Any], fuse: bool
) -> list[dict[Element, list[Tensor]]]:
    """For each launch, the tensors that it writes, all of one shape. `results` are by name."""
    stages: dict[Any, Stage] = {}
    producers = lambda op: [tensor.op for tensor in op.input_tensors]  # noqa: E731
    for op in post_order([tensor.op for tensor in results.values()], producers, _handle):
        stages[op] = Stage(op, stages)
    writes: dict[Element, list[Tensor]] = {}
    for name, tensor in results.items():
        stage = stages[tensor.op]
        written = Tensor(name, stage.shape, str(tensor.dtype))
        writes.setdefault((stage, tensor.value_index), []).append(written)

    kernels, kept = [], _worth_storing(list(stages.values()), fuse)
    for stage in stages.values():
        if stage.given:
            name = frame.keep(View(stage.name, "", 0, 0)).name
            stage.stored = [Tensor(name, stage.shape, stage.dtypes[0])]
        elif stage in kept:
            kernels.append(
                {(stage, i): writes.pop((stage, i), []) for i in range(len(stage.dtypes))}
            )
            for tensors, dtype in zip(kernels[-1].values(), stage.dtypes, strict=True):
                if not tensors:
                    dtype = dtype if dtype in ITEM_BYTES else "int32"
                    name = frame.reserve("stage", dtype, math.prod(stage.shape))
                    tensors.append(Tensor(name, stage.shape, dtype))
                stage.stored.append(tensors[0])
    for shape in dict.fromkeys(stage.shape for stage, _ in writes):
        kernels.append({key: value for key, value in writes.items() if key[0].shape == shape})
    return kernels


def _worth_storing(stages: list[Stage], fuse: bool) -> set[Stage]:
    """A stage that is read elsewhere than at its own index would be computed many times over."""
    kept = {stage for stage in stages if stage.given}
    reads: dict[Stage, float] = {}
    loops: dict[Stage, bool] = {}

    def weigh(stage: Stage) -> None:
        inlined = [source for source, _ in stage.reads if source not in kept]
        own = len(stage.reads) - len(inlined) + sum(reads[source] for source in inlined)
        reads[stage] = max(own, 1) * (stage.terms if math.isfinite(stage.terms) else 1)
        loops[stage] = stage.terms > MOST_UNROLLED or any(loops[source] for source in inlined)

    for stage in stages:
        gathered = {source for source, own in stage.reads if not own}
        kept |= {source for source in gathered if loops[source] or not fuse}
        weigh(stage)
        if reads[stage] > _MOST_READS or MOST_UNROLLED < stage.terms < math.inf:
            kept |= gathered
            weigh(stage)
    return kept


@dataclass(eq=False, repr=False)
class Loop:
    """The loop nest of one stage's reduction, for all of a thread's elements."""

    extents: list[ScalarValue]
    counters: list[ScalarValue] = field(default_factory=list)
    carried: dict[ScalarValue, tuple[ScalarValue, ScalarValue]] = field(
        default_factory=dict
    )  # first, and next


class Thread(ValueGraph):
    """Evaluates stages. Its own kinds of node are "item", "counter", "carried", "result",
    "vector" (an aligned part of a tensor) and "lane"."""

    def __init__(self, own: Sequence[Stage], unroll: int) -> None:
        super().__init__()
        self._own, self._unroll = [stage for stage in own if not stage.given], unroll
        self._elements: dict[Any, list[ScalarValue]] = {}
        self._loops: dict[Any, Loop] = {}

    def element(self, stage: Stage, which: int, at: Sequence[ScalarValue]) -> ScalarValue:
        if stage.stored and stage not in self._own:
            value, tensor = self._load(stage.stored[which], at), stage.stored[which]
            return (
                value
                if tensor.dtype == stage.dtypes[which]
                else self.cast(value, stage.dtypes[which])
            )
        if (key := (stage, *at)) not in self._elements:
            known = dict(zip(stage.axes, at, strict=True))
            found = self._reduce(stage, known) if stage.summed else self._run(stage.body, known)
            self._elements[key] = found
        return self._elements[key][which]

    def _load(self, tensor: Tensor, at: Sequence[ScalarValue]) -> ScalarValue:
        strides = [math.prod(tensor.shape[d + 1 :]) for d in range(len(at))]
        flat = self.linear(*zip(at, strides, strict=True))
        if max(-flat.low, flat.high) > max(2**31 - 1, 2 * tensor.size):  # it comes from a tensor
            at = [self.extreme("Max", i, self.constant(0)) for i in at]
            at = [
                self.extreme("Min", i, self.constant(n - 1))
                for i, n in zip(at, tensor.shape, strict=True)
            ]
            flat = self.linear(*zip(at, strides, strict=True))
        lane = flat.shift % alignment(tensor, flat)
        vector = self.node("vector", "bool", [self.linear((flat, 1), shift=-lane)], tensor)
        return self.node("lane", tensor.dtype, [vector], lane)

    def _reduce(self, stage: Stage, known: dict[int, ScalarValue]) -> list[ScalarValue]:
        bounds, first = self._run(stage.bounds, known), self._run(stage.start, known)

        def advanced(totals: list[ScalarValue], turns: Sequence[ScalarValue]) -> list[ScalarValue]:
            terms = (self.whole("Add", *pair) for pair in zip(bounds[::2], turns, strict=True))
            *values, counts = self._run(
                stage.body, known | dict(zip(stage.summed, terms, strict=True))
            )
            after = self._run(
                stage.rule, dict(zip(stage.rule_variables, totals + values, strict=True))
            )
            return [self.select(counts, *pair) for pair in zip(after, totals, strict=True)]

        *outer, last = extents = bounds[1::2]
        if (
            math.prod(math.inf if e.known is None else e.known or 1 for e in extents)
            <= MOST_UNROLLED
        ):
            for turns in itertools.product(*(range(extent.known) for extent in extents)):
                first = advanced(first, list(map(self.constant, turns)))
            return first
        unroll = math.gcd(self._unroll, last.known or 1)
        loop = self._loops.setdefault(
            (stage, *extents), Loop([*outer, self.divide(last, unroll)[0]])
        )
        *counters, inner = loop.counters = [
            self.node("counter", "int32", (), (loop, depth), (0, min(extent.high, 2**31) - 1))
            for depth, extent in enumerate(loop.extents)
        ]
        totals = carried = [
            self.node("carried", dtype, (), (loop, len(loop.carried) + i))
            for i, dtype in enumerate(stage.dtypes)
        ]
        for turn in range(unroll):
            totals = advanced(totals, [*counters, self.linear((inner, unroll), shift=turn)])
        loop.carried.update(zip(carried, zip(first, totals, strict=True), strict=True))
        return [self.node("result", c.dtype, [c], loop, (c.low, c.high)) for c in carried]

    def _run(self, formula: StageFormula, known: dict[int, ScalarValue]) -> list[ScalarValue]:
        values: list[ScalarValue] = []
        for kind, dtype, operands, detail in formula.steps:
            args = [values[i] for i in operands]
            values.append(
                known[detail] if kind == "Var" else self._apply(kind, dtype, args, detail)
            )
        return [values[i] for i in formula.results]

    def _apply(self, kind: str, dtype: str, args: list[ScalarValue], detail: Any) -> ScalarValue:
        match kind:
            case "IntImm" | "FloatImm":
                return self.constant(detail, dtype)
            case "StringImm":
                return self.node("name", "bool", (), str(detail))
            case "read":
                return self.element(detail[0], detail[1], args)
            case "Cast":
                return self.cast(args[0], dtype)
            case "Select":
                return self.select(*args)
            case "And" | "Or":
                return self.logical(kind, *args)
        if kind != "call" and len(args) == 2 and is_integer(args[0].dtype):
            exact = self.whole(kind, args[0], args[1])
            return exact if kind in _TESTS else self.cast(exact, dtype)
        if kind == "BitwiseNot" and is_integer(dtype):
            return self.cast(self.node(kind, "int64", args), dtype)
        found = self.node(kind, dtype, args, detail)
        return self.cast(found, dtype) if "float16" in dtype and kind in _ARITHMETIC else found


def alignment(tensor: Tensor, flat: ScalarValue) -> int:
    """The longest vectors in which an element always has the same place."""
    return math.gcd(widest(tensor.dtype), tensor.size, *flat.terms.values())
