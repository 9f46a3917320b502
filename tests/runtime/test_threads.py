"""The one thread pool: its size, its callers, forks, and the OpenMP of other libraries."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm_ffi
from command_line import RELEASE
from forks import in_child, worker_ids
from operator_kernels import operator
from random_ops import cpu, spaces_for

from tunecli.core.machine import usable_cores
from tunecli.runtime import threads
from tunecli.runtime.pool import pool, seats
from tunecli.targets.backend import backend_for
from tunecli.templates import templates

needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
ONES = np.ones((1, 64, 64, 32), "float32")


@pytest.fixture(scope="module")
def conv():
    """Sums each pixel's 32 channels, on four threads."""
    op = operator("op: conv2d, layout: NHWC, input: [1, 64, 64, 32], out_channels: 32, kernel: 1")
    target, backend = cpu("x86", 4), backend_for("x86")
    program = templates("x86")["x86.direct"].build(
        op, target, spaces_for(op, target)["x86.direct"].default
    )
    kernel = backend.kernel(backend.compile(program, target), target)
    return kernel.bind(weight=np.ones((1, 1, 32, 32), "float32"))


def python(script, **env):
    """The words that a new process prints."""
    command = [sys.executable, "-c", script, RELEASE / "kernels"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(("cpus", "workers"), [(1, 0), (3, 2), (64, 3)])
def test_the_pool_is_no_larger_than_the_quota_or_the_kernel(conv, cpus, workers):
    def check():
        assert (conv(ONES) == 32).all() and len(worker_ids()) == workers

    in_child(check, cpus)


def test_no_call_waits_for_a_worker_that_never_runs(conv):
    def check():
        pool.state.size = pool.prepared_for = 4
        for cpu_number in os.sched_getaffinity(0):
            pool.state.seat_of_cpu[cpu_number] = pool.state.callers_seat
        assert (conv(ONES) == 32).all() and not worker_ids()

    in_child(check)


def test_passing_threads_leave_no_threads_or_scratch_behind(conv):
    def check():
        conv(ONES)
        workers, spare, sums = worker_ids(), len(threads._spare_scratch), []
        for scale in range(100):
            thread = threading.Thread(target=lambda n=scale: sums.append(conv(ONES * n).min()))
            thread.start()
            thread.join()
        assert sums == [32 * scale for scale in range(100)]
        assert len(workers) == 3 and len(threads._spare_scratch) == spare
        deadline = time.monotonic() + 60  # a thread that was joined may still be ending
        while len(os.listdir("/proc/self/task")) > 4:  # noqa: PTH208
            assert time.monotonic() < deadline
            time.sleep(0.01)

    in_child(check, cpus=4)


def test_callers_at_once_each_get_their_own_result(conv):
    with ThreadPoolExecutor(6) as callers:
        right = callers.map(lambda scale: (conv(ONES * scale) == 32 * scale).all(), range(300))
        assert all(right)


def test_an_error_inside_a_call_reaches_the_caller_and_frees_the_pool(conv):
    with pytest.raises(ValueError, match="invalid literal"):
        threads.run(tvm_ffi.convert(lambda: int("x")), [], 2)
    assert not pool.state.busy and (conv(ONES) == 32).all()


def test_workers_treat_tiny_numbers_as_the_caller_does(conv):
    torch, tiny = pytest.importorskip("torch"), ONES * 1e-42

    def check():
        assert conv(tiny).all()
        torch.set_flush_denormal(True)
        assert not any(conv(tiny).view("int32").any() for _ in range(50))

    in_child(check, cpus=4)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8, 11])
def test_threads_share_a_core_only_if_they_must(count):
    found = seats([[0, 4], [1, 5], [2, 6], [3, 7]], count)
    cores = [{cpu % 4 for cpu in seat} for seat in found]
    assert len(found) == count and all(found)
    assert {cpu for seat in found for cpu in seat} == set(range(8))
    assert sum(map(len, found)) == max(count, 8)
    assert count > 4 or sum(map(len, cores)) == 4


@needs_two_cores
@pytest.mark.parametrize("count", [1, 2, 3])
def test_torchs_thread_count_is_obeyed_and_its_own_threads_do_the_work(conv, count):
    torch, seen = pytest.importorskip("torch"), []
    in_region = ctypes.CDLL(torch._C.__file__).omp_in_parallel
    report = tvm_ffi.convert(lambda scratch, count: seen.append((count, in_region())))
    before, pool.state.distrust_until_ns = torch.get_num_threads(), 0
    torch.set_num_threads(count)
    try:
        threads.run(report, [], 2, scratch_bytes=0, for_torch=True)
        assert seen == [(min(count, 2), count > 1)]
        for scale in range(50):
            pool.state.distrust_until_ns = 0
            assert (conv(torch.from_numpy(ONES) * scale) == 32 * scale).all()
    finally:
        torch.set_num_threads(before)

    def check():  # torch's threads are lost in a fork, and a region would wait for them for ever
        assert (conv(torch.from_numpy(ONES)).numpy() == 32).all()

    in_child(check)


@needs_two_cores
def test_a_team_that_is_smaller_than_torch_says_still_finishes(conv, monkeypatch):
    torch = pytest.importorskip("torch")
    before, pool.state.distrust_until_ns = torch.get_num_threads(), 0
    torch.set_num_threads(1)  # as OMP_DYNAMIC or OMP_THREAD_LIMIT would
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    try:
        assert (conv(torch.from_numpy(ONES)) == 32).all()
    finally:
        torch.set_num_threads(before)


@needs_two_cores
def test_an_old_export_gets_the_pool_and_a_forked_child_can_exit():
    script = """
import os, sys, numpy as np, tunecli
from tunecli.runtime.pool import pool
kernel = tunecli.load(sys.argv[1], threads=2)["conv"]
call = kernel.bind(**{t.name: np.ones(t.shape, t.dtype) for t in kernel.signature.inputs})
for works in False, True:
    if not os.fork():
        sys.exit(7 if not works or call().max() == 73 and pool.state.size == 2 else 1)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
print(len(os.listdir("/proc/self/task")), pool.state.desks[1].tasks)
"""
    assert python(script) == ["7", "7", "2", "2"]


@needs_two_cores
@pytest.mark.parametrize("name", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_openmps_binding_leaves_kernels_and_workers_all_their_cores(name):
    script = """
import glob, ctypes, importlib.util, os
from tunecli.core.machine import usable_cores
from tunecli.measure.worker import Worker
torch = os.path.dirname(importlib.util.find_spec("torch").origin)
ctypes.CDLL(glob.glob(f"{torch}/lib/libgomp*")[0])  # as importing torch does
worker = Worker()
print(usable_cores(), len(worker.call(os.sched_getaffinity, 0)), len(os.sched_getaffinity(0)))
print(worker.call(os.getenv, "OMP_PROC_BIND"), worker.call(os.getenv, "GOMP_CPU_AFFINITY"))
"""
    pytest.importorskip("torch")
    cpus = os.sched_getaffinity(0)
    value = "true" if name == "OMP_PROC_BIND" else " ".join(map(str, cpus))
    expected = [usable_cores(), len(cpus), 1, None, None]
    assert python(script, **{name: value}) == list(map(str, expected))
