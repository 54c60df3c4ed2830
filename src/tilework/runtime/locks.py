"""State that outlives `fork`."""

import os
import sys
import threading
import weakref
from collections.abc import Callable


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the platforms that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


class ForkSafeLock:
    """A re-entrant lock that a forked child finds open: the thread that held it is not there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _reopen_all() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
register_at_fork(after_in_child=_reopen_all)
