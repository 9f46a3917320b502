"""What the tests of peers run in a peer's own process."""

import sys
from importlib.util import find_spec

from tunecli.bench import contenders
from tunecli.peers import PEERS
from tunecli.peers.base import Run

GENERAL = {name: peer for name, peer in PEERS.items() if name != "ncnn"}  # it has its own tests


def right_ways(peer, job, case_file):
    """The ways that matched the reference, or why none did."""
    contenders.share_case(job, case_file)
    timing = contenders.enter_peer(peer, job, case_file)
    ways = list(contenders._ways)
    contenders.release()
    return ways or timing.status


def with_a_planted_fault(peer, job, case_file):
    ways = peer.library().WAYS
    original = dict(ways)

    def spoiled(way):
        def build(*args):
            run = way(*args)
            return Run(run.call, lambda: [out * 1.01 for out in run.outputs()])

        return build

    ways.update({name: spoiled(way) for name, way in original.items()})
    try:
        return right_ways(peer, job, case_file)
    finally:
        ways.update(original)


def telemetry_modules():
    return [n for n, module in sys.modules.items() if module and "openvino_telemetry" in n]


def installed():
    return all(find_spec(need) for peer in GENERAL.values() for need in peer.needs)
