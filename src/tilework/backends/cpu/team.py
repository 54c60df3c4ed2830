"""The threads that run Programs. They spin briefly in native code, and then sleep in Python."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from tilework.backends.cpu.instruction_sets import chosen_processor
from tilework.backends.cpu.job import WORD
from tilework.backends.cpu.llvm import VERSION, Library, Processor, compile_object
from tilework.backends.cpu.walker import SYMBOL, Queue, State, emit_lone_walker, emit_walker
from tilework.runtime import Buffer, DiskCache, HostMemory, register_at_fork, source_fingerprint

_SYSTEM = ctypes.PyDLL("kernel32" if sys.platform == "win32" else None)
_yield_core = _SYSTEM.SwitchToThread if sys.platform == "win32" else _SYSTEM.sched_yield
_current_core: Callable[[], int] = _SYSTEM.sched_getcpu if sys.platform == "linux" else int
_Walk = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_WalkAlone = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
_JOB, _LIST_END, _IS_RUNNING = (x // WORD for x in (State.JOB, State.LIST_END, State.IS_RUNNING))
_HAS_LONG_TASKS = State.HAS_LONG_TASKS // WORD
# Long enough for a thread that holds work, but has lost its core, to get one.
_NAP_SECONDS = 50e-6


@cache
def _library(emit: Callable[[Processor], str]) -> Library:
    processor = chosen_processor()
    key = DiskCache.key(emit.__name__, source_fingerprint(), VERSION, processor)
    code = DiskCache.instance().get_or_build(
        key, lambda: compile_object(emit(processor), processor)
    )
    return _libraries.setdefault(key, Library([code]))


# Of two threads that load one at once, both must use the one that stays loaded.
_libraries: dict[str, Library] = {}


def load_walkers() -> None:
    """Which of them runs a Program depends on its sizes, so a cache that travels needs both."""
    for emit in (emit_walker, emit_lone_walker):
        _library(emit)


@cache
def lone_walker() -> Callable[[int, int], int]:
    """Runs a job on the caller's thread, and so neither wakes a team nor waits its turn at one."""
    return _WalkAlone(_library(emit_lone_walker).address(SYMBOL))


class Team:
    """The caller's thread and `size - 1` others. Callers take turns."""

    def __init__(self, size: int) -> None:
        self._walk = _Walk(_library(emit_walker).address(SYMBOL))
        self._buffer = HostMemory().allocate(State.SIZE + size * Queue.SIZE)
        self._buffer.array[:] = 0
        self._state = self._buffer.array.data.cast("q")
        self._state[State.THREADS // WORD] = size
        self._state[State.YIELD // WORD] = ctypes.cast(_yield_core, ctypes.c_void_p).value or 0
        self._scratch = HostMemory().allocate(0)
        self._lock = threading.Lock()
        # Native code may use a job until it ends, even if its caller has gone.
        self._owner: object = None
        self._calls = [threading.Event() for _ in range(1, size)]
        self._helpers = [
            threading.Thread(target=self._work, args=(i, call), name=f"tilework-{i}", daemon=True)
            for i, call in enumerate(self._calls, 1)
        ]
        for helper in self._helpers:
            helper.start()
        self._reserved_core: int | None = None

    def scratch(self, per_thread: int) -> Buffer:
        """Jobs take turns, so they share one, which grows to the largest need."""
        scratch, nbytes = self._scratch, per_thread * (len(self._helpers) + 1)
        if scratch.nbytes < nbytes:
            scratch = self._scratch = HostMemory().allocate(nbytes)
        return scratch

    def run(self, owner: object, job: int, list_end: int, has_long_tasks: bool) -> None:
        """Run the job at that address, which `owner` keeps alive."""
        with self._lock:
            if self._owner is not None:
                self._abandon()
            self._owner = owner
            self._state[_JOB] = job
            self._state[_LIST_END] = list_end
            self._state[_HAS_LONG_TASKS] = has_long_tasks
            if (core := _current_core()) != self._reserved_core:
                self._reserve(core)
            for call in self._calls:
                if not call.is_set():
                    call.set()
            try:
                if not self._walk(self._buffer.address, 0, 1):
                    self._finish()
            finally:
                self._abandon()

    def _reserve(self, core: int | None) -> None:
        """Keep the others off the caller's core, where Linux would leave one for seconds on end."""
        self._reserved_core = core
        if sys.platform == "linux":
            # It fails if there is no other core, or if a sandbox forbids it.
            with suppress(OSError):
                others = os.sched_getaffinity(0) - {core}
                for helper in self._helpers:
                    os.sched_setaffinity(helper.native_id or -1, others)

    def _finish(self) -> None:
        # The caller is about to nap, and a thread that holds work may be waiting for a core.
        self._reserve(None)
        while not self._walk(self._buffer.address, 0, 0):
            time.sleep(_NAP_SECONDS)

    def _abandon(self) -> None:
        """End a job that Ctrl-C has cut short, as soon as the tasks in hand allow."""
        while self._state[_IS_RUNNING]:
            # Leaving at a second Ctrl-C would free the buffers that those tasks are writing.
            with suppress(KeyboardInterrupt):
                self._state[_LIST_END] = 0
                self._finish()
        self._owner = None

    def _work(self, index: int, call: threading.Event) -> None:
        while call.wait():
            self._walk(self._buffer.address, index, 0)
            # A caller sets the owner before it looks at `call`, so one of the two sees the other.
            call.clear()
            if self._owner is not None:
                time.sleep(_NAP_SECONDS)
                call.set()


team_of = cache(Team)
# A child has none of its parent's threads.
register_at_fork(after_in_child=team_of.cache_clear)
