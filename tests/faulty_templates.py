"""A plugin of templates that go wrong on purpose."""

import os
import signal
import time
from dataclasses import replace

from tunecli.plugin import Space, Template
from tunecli.templates.x86.conv.algorithm import Arranged
from tunecli.templates.x86.conv.direct import Direct

CONFIG = {"fold": 1, "rows": 2, "vectors": 1, "span": 1, "depth": 512}
CONFIG |= {"parallel": "pixels", "unroll": 1, "prefetch": "none"}


class Crashing(Direct):
    def run(self, f):
        with f.parallel():
            f.store(f.memory("output"), 1 << 45, f.const(0, "float32"))


class Hanging(Direct):
    def run(self, f):
        f.call(f.tirx.call_extern("int32", "sleep", f.const(1000, "int32")))


class Greedy(Direct):
    def reserve(self, frame):
        super().reserve(frame)
        frame.reserve("everything", "uint8", 1 << 50, "shared")


class Faulty(Template):
    """Active only where FAULTS lists the knob's values, so that importing it changes nothing."""

    name = "x86.faulty"

    def declines(self, op, target):
        return None if os.environ.get("FAULTS") else "no faults were asked for"

    def space(self, op, target, tolerance):
        space = Space()
        space.knob("fault", os.environ["FAULTS"].split())
        return space

    def build(self, op, target, config):
        arranged, fault = Arranged(op), config["fault"]
        (layer,) = arranged.layers
        first, last = layer.windows
        if fault == "dropped_tap":
            layer = replace(layer, windows=(replace(first, kernel=first.kernel - 1), last))
        elif fault == "unwritten_tail":
            layer = replace(layer, out_channels=layer.out_channels - 1)
        elif fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "slow_build":
            time.sleep(1000)
        kind = {"crash": Crashing, "hang": Hanging, "greedy": Greedy}.get(fault, Direct)
        own = CONFIG | {"rows": 3} if fault == "none_either" else CONFIG
        return arranged.program(target, [kind(layer, target, own)])
