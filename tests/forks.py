"""Running a check in a forked child, where the thread pool starts afresh."""

import multiprocessing
from pathlib import Path

from tunecli.runtime import pool


def in_child(check, cpus=None):
    """With `cpus`, the pool believes that the machine has so many."""

    def body():
        if cpus:
            pool.usable_cpus = lambda: cpus
        check()

    child = multiprocessing.get_context("fork").Process(target=body)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def worker_ids():
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text() == "tunecli\n"]
