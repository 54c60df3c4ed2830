"""Ctrl-C, put off until the steps that a run has taken are on the disk."""

import signal
import threading
from contextlib import suppress
from typing import Self

from tilework.llm.options import Progress


class Stopping:
    """While there is unsaved work, the first Ctrl-C only sets `is_asked`."""

    def __init__(self, progress: Progress) -> None:
        self.has_unsaved_work = self.is_asked = False
        self._progress = progress
        # Only that thread hears signals, and a program's own handler stays in charge.
        self._listens = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def __enter__(self) -> Self:
        if self._listens:
            signal.signal(signal.SIGINT, self._interrupt)
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        if self._listens:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_asked and kind is None:
            raise KeyboardInterrupt

    def _interrupt(self, *details: object) -> None:
        if self.is_asked or not self.has_unsaved_work:
            raise KeyboardInterrupt
        self.is_asked = True
        # The signal may have come in the middle of a write to the same stream.
        with suppress(RuntimeError):
            self._progress("Stopping once this step is saved. Another Ctrl-C stops at once", None)
