"""A whole model's timing, beside the peers and the baseline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tunecli.bench import contenders, model_contenders
from tunecli.bench.contenders import BASELINE, OURS
from tunecli.bench.contest import Entry, Turns, timing_of
from tunecli.core.machine import Target, usable_memory_bytes
from tunecli.core.results import Part, Result
from tunecli.measure.worker import WorkerLost
from tunecli.runtime.manifest import read_manifest
from tunecli.runtime.model_files import read_plan

if TYPE_CHECKING:
    from tunecli.models.onnx_model import OnnxModel

_BYTES_PER_FILE_BYTE = 30  # in a process: weights, packed ones, and the tensors between nodes


@dataclass
class ModelContest(Turns):
    model: "OnnxModel"
    folder: Path  # into which it was exported
    target: Target

    def run(self, result: Result, undecided: Callable[[Result], bool]) -> Result:
        """`result` is that of the export, which checked it."""
        if result.status == "ok":
            try:
                result = self.timed(result, self._enter(result), undecided)
                if result.status == "ok":
                    result.parts = list(self._parts())
            except WorkerLost as lost:
                result = result.model_copy(update=dict(timing_of(lost)))
        for release in contenders.release, model_contenders.release:
            self.arena.together([(worker, (release,)) for worker in self.arena.workers])
        return result

    def _enter(self, result: Result) -> dict[str, Entry]:
        model, arena, target = self.model, self.arena, self.target
        needed = _BYTES_PER_FILE_BYTE * model.proto.ByteSize()
        ours = self.ours[: max(1, usable_memory_bytes() // needed)]
        timings = {}
        for role, export in (OURS, (self.folder, model.name)), (BASELINE, self.baseline):
            if export:
                call = model_contenders.enter_export, role, *export, model.feeds, target
                timings[role] = timing_of(*arena.together([(worker, call) for worker in ours]))
        timings[OURS].error = result.error
        expected = None if model.example.is_random else model.example.expected
        given = model.path.absolute(), model.feeds, expected, target
        calls = [(w, (model_contenders.enter_peer, peer, *given)) for peer, w in self.peers.items()]
        entered: dict = dict(zip(self.peers, self.enter_all(calls, target), strict=True))
        # A peer's own precision is shown only where it is another.
        shown = {p: t for p, t in entered.items() if p.counted or t.status != "unsupported"}
        return self.entries(ours, timings, shown, target, cold=False)

    def _parts(self) -> Iterator[Part]:
        model = self.model
        plan = read_plan(self.folder, model.name, read_manifest(self.folder)[model.name])
        times = self.arena.alone(self.ours[0], model_contenders.turn_times, OURS, model.feeds)
        for share, turn, own_ms in zip(model.division.shares, plan["turns"], times, strict=True):
            if share.piece and len(own_ms) == len(turn["nodes"]):
                for node, ms in zip(turn["nodes"], own_ms, strict=True):
                    yield Part(name=node["name"], op=node["op"], ms=ms, template=node["template"])
            elif share.piece:  # on a GPU, which has no clock between the nodes
                name = max(share.piece.graph.nodes, key=lambda node: node.op.flops()).name
                yield Part(name=f"{name} and others", op="a turn on the GPU", ms=sum(own_ms))
            else:
                name, op, why = model.heaviest(share.places)
                yield Part(name=name, op=op, ms=sum(own_ms), host=True, why=why)
