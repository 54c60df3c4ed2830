"""A lock for state that outlives `fork`."""

import os
import threading
import weakref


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
os.register_at_fork(after_in_child=_reopen_all)
