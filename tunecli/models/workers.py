"""Workers that stay for a moment after a build, since a model with graph breaks builds often."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from tunecli.core.settings import Settings
from tunecli.measure.local import open_pool
from tunecli.measure.pool import LocalPool

_LINGER_S = 4.0  # about twice what starting them again would take

_idle: list[LocalPool] = []  # at most one


@contextlib.contextmanager
def borrowed_pool(settings: Settings) -> Iterator[LocalPool]:
    pool = _taken()
    if pool and pool.settings != settings:
        pool.close()
        pool = None
    pool = pool or open_pool(settings)
    try:
        yield pool
    except BaseException:
        pool.close()
        raise
    if threading.current_thread() is not threading.main_thread():
        pool.close()  # workers die with the thread that started them
        return
    _keep(pool)


def _taken() -> LocalPool | None:
    try:
        return _idle.pop()
    except IndexError:  # asking first would race with the timer
        return None


@atexit.register
def close_idle() -> None:
    if pool := _taken():
        pool.close()


def _keep(pool: LocalPool) -> None:
    global _timer
    _timer.cancel()
    close_idle()
    _idle.append(pool)
    _timer = threading.Timer(_LINGER_S, close_idle)
    _timer.daemon = True
    _timer.start()


_timer = threading.Timer(_LINGER_S, close_idle)
os.register_at_fork(after_in_child=_idle.clear)  # they are the parent's
