"""Makes a device short of memory without filling it."""

import gc
from contextlib import contextmanager

from tilework.runtime.memory import reclaimers


class _Ballast:
    pass


@contextmanager
def only_free(device, nbytes):
    """Count all but `nbytes` of the device's memory as in use."""
    memory, held = device.device_memory, [_Ballast()]
    for reclaim in (*reclaimers, gc.collect, memory.trim):
        reclaim()
    memory.lend(held[0], None, memory.capacity - memory.usage.used_bytes - nbytes)
    try:
        yield
    finally:
        held.clear()
