"""Lets Python lower one kernel while the code generator, which needs no GIL, compiles another."""

import gc
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tilework.runtime import ForkSafeLock

T = TypeVar("T")
R = TypeVar("R")

_FEW = 3
# A code generator is called many times for each kernel, and waits for the GIL after each call.
_SWITCH_SECONDS = 1e-4
_lock = ForkSafeLock()


def map_overlapping(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < _FEW:
        return list(map(function, items))
    with _lock:
        interval, was_collecting = sys.getswitchinterval(), gc.isenabled()
        pool = ThreadPoolExecutor(2)
        try:
            sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
            # Collecting would walk the whole process's objects again and again, for little.
            gc.disable()
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)
            sys.setswitchinterval(interval)
            if was_collecting:
                gc.enable()
