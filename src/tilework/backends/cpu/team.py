"""The threads that run Programs. They spin briefly in native code, and then sleep in Python."""

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import cache

import numpy as np

from tilework.backends.cpu.job import WORD
from tilework.backends.cpu.llvm import VERSION, Library, compile_object, host_processor
from tilework.backends.cpu.walker import SYMBOL, Queue, State, emit_walker
from tilework.runtime import DiskCache, HostMemory, source_fingerprint

_Walk = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
# Long enough for a thread that holds work, but has lost its core, to get one.
_NAP_SECONDS = 50e-6


@cache
def _walker() -> Library:
    host = host_processor()
    key = DiskCache.key("walker", source_fingerprint(), VERSION, host)
    return Library(
        [DiskCache.instance().get_or_build(key, lambda: compile_object(emit_walker(host), host))]
    )


class Team:
    """The caller's thread and `size - 1` others. Callers take turns."""

    def __init__(self, size: int) -> None:
        self._library = _walker()
        self._walk = _Walk(self._library.address(SYMBOL))
        self._buffer = HostMemory().allocate(State.SIZE + size * Queue.SIZE)
        self._state = self._buffer.array.view(np.int64)
        self._state[:] = 0
        self._state[State.THREADS // WORD] = size
        self._lock = threading.Lock()
        # Native code may use a job until it ends, even if its caller has gone.
        self._owner: object = None
        self._calls = [threading.Event() for _ in range(1, size)]
        for index, call in enumerate(self._calls, 1):
            name = f"tilework-{index}"
            threading.Thread(target=self._work, args=(index, call), name=name, daemon=True).start()

    def run(self, owner: object, job: int, list_end: int) -> None:
        """Run the job at that address, which `owner` keeps alive."""
        with self._lock:
            self._abandon()
            self._owner = owner
            self._state[State.JOB // WORD] = job
            self._state[State.LIST_END // WORD] = list_end
            for call in self._calls:
                if not call.is_set():
                    call.set()
            try:
                if not self._walk(self._buffer.address, 0, 1):
                    self._finish()
            finally:
                self._abandon()

    def _finish(self) -> None:
        while not self._walk(self._buffer.address, 0, 0):
            time.sleep(_NAP_SECONDS)

    def _abandon(self) -> None:
        """End a job that Ctrl-C has cut short, as soon as the tasks in hand allow."""
        while self._state[State.IS_RUNNING // WORD]:
            # Leaving at a second Ctrl-C would free the buffers that those tasks are writing.
            with suppress(KeyboardInterrupt):
                self._state[State.LIST_END // WORD] = 0
                self._finish()
        self._owner = None

    def _work(self, index: int, call: threading.Event) -> None:
        while call.wait():
            call.clear()
            self._walk(self._buffer.address, index, 0)
            if self._state[State.IS_RUNNING // WORD]:
                time.sleep(_NAP_SECONDS)
                call.set()


team_of = cache(Team)
# A child has none of its parent's threads.
os.register_at_fork(after_in_child=team_of.cache_clear)
