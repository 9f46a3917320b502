"""The guard's parts, and the launches that they run in.

    at bind:                        weigh the channels
    beside the input transform:     survey the pixels
    beside the output transform:    judge the outputs, and list those that are not trusted
    in a launch of its own:         repair them

Where the transforms are fused into the product, the survey and the judge run alone.
The fast kernel always runs, as the host does not wait for the verdicts.
"""

from collections.abc import Sequence

from tunecli.ops.conv.layer import Layer
from tunecli.templates import guard
from tunecli.templates.bilinear import Axis
from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.cuda.emit.side import SideJob
from tunecli.templates.cuda.guard.judge import Judge
from tunecli.templates.cuda.guard.repair import Repair
from tunecli.templates.cuda.guard.survey import pixels_of, survey_lanes, survey_pixel
from tunecli.templates.cuda.guard.weights import Weighing
from tunecli.templates.cuda.product.packing import plain_weight
from tunecli.templates.tir import Expr


class Guard:
    def __init__(self, frame: Frame, layer: Layer, readable: Layer, axes: Sequence[Axis]) -> None:
        """`readable` is the layer on an input whose channels are last, in whole vectors."""
        self._layer, self._readable = layer, readable
        self.weighing = Weighing(frame, layer)
        self._repair, self._judge = Repair(frame, readable), Judge(layer, axes)
        self._energies = frame.reserve("energies", "float32", 2 * pixels_of(layer))
        self.survey = SideJob(pixels_of(layer), survey_lanes(layer), self._survey)
        self.judging = SideJob(self._judge.items, self._judge.lanes, self._judge_line)

    def _survey(self, k: Launch, pixel: Expr, lane: Expr, exists: Expr) -> None:
        both = survey_pixel(k, self._readable, self.weighing, pixel, lane)
        with k.when(k.all(exists, lane == 0)):
            group = k.div(pixel, pixels_of(self._layer) // self._layer.groups)
            found = k.read(both, 0), k.read(both, 1), self.weighing.coherence(k, group)
            k.write(both, 0, guard.lower_for_coherence(k, *found))
            k.copy(k.memory(self._energies) + 2 * pixel, both, 2)
            with k.when(pixel < self._repair.counters):
                self._repair.clear(k, pixel, self.survey.items)

    def _judge_line(self, k: Launch, item: Expr, lane: Expr, exists: Expr) -> None:
        for output in self._judge.distrusted(k, k.memory(self._energies), item, lane, exists):
            self._repair.note(k, *output)

    def repair(self) -> None:
        self._repair.emit(plain_weight(self._layer))
