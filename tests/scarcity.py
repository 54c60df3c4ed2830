"""Makes a device short of memory without filling it."""

import gc
from contextlib import contextmanager

from tilework.runtime.memory import reclaimers


@contextmanager
def only_free(device, nbytes):
    """Count all but `nbytes` of the device's memory as in use."""
    memory = device.device_memory
    for reclaim in (*reclaimers, gc.collect, memory.trim):
        reclaim()
    ballast = memory.capacity - memory.usage.used_bytes - nbytes
    memory._used += ballast
    try:
        yield
    finally:
        memory._used -= ballast
