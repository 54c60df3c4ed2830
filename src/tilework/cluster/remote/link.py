"""The client's line to an actor. Commands are saved up, and travel with the next question."""

import atexit
import itertools
import os
import pickle
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from tilework.cluster.remote.host import Command
from tilework.errors import ClusterError, TileworkError

# How long a drop waits for a question to travel with.
_LINGER_SECONDS = 0.2
_PATIENCE_SECONDS = 5


@dataclass
class Traffic:
    """What has passed so far, without Ray's own framing."""

    messages: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    graphs: int = 0


class Link:
    """Any thread may use it."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name, self.traffic = name, Traffic()
        self._actor, self._process, self._loss = actor, os.getpid(), ""
        self._numbers, self._lock = itertools.count(), threading.Lock()
        # These take no lock, since the garbage collector may drop a handle at any moment.
        self._commands, self._drops = deque[Command](), SimpleQueue[None]()
        self._dropper = threading.Thread(target=self._send_drops, daemon=True)
        self._dropper.start()
        atexit.register(self._close)

    def handle(self) -> "Handle":
        handle = Handle(next(self._numbers))
        weakref.finalize(handle, self._drop, handle.number).atexit = False
        return handle

    def tell(self, *command: Any) -> None:
        self._commands.append(command)

    def ask(self, *question: Any) -> Any:
        """Send the commands so far, and wait for the answer."""
        if os.getpid() != self._process:
            raise ClusterError(
                f"{self.name} was opened before `fork`, and cannot be used in the child. "
                "Start processes with `spawn`."
            )
        if not ray.is_initialized():
            self._loss = self._loss or "Ray has been shut down."
        try:
            with self._lock:
                self._check()
                commands = [self._commands.popleft() for _ in range(len(self._commands))]
                message = cloudpickle.dumps((commands, question))  # type: ignore[no-untyped-call]
                pending = self._actor.execute.remote(message)
                self.traffic.messages += 1
                self.traffic.sent_bytes += len(message)
            data = ray.get(pending)
        except RayTaskError:
            raise
        except RayError as error:
            # Even if it comes back, it may have missed commands.
            self._loss = str(error)
            self._check()
        self.traffic.received_bytes += len(data)
        if isinstance(reply := pickle.loads(data), TileworkError):
            raise reply
        return reply

    def _check(self) -> None:
        if self._loss:
            self._commands.clear()
            raise ClusterError(
                f"The actor behind {self.name} has been lost, and its tensors with it. Use "
                f"another device, or start this process again. Ray says: {self._loss}"
            )

    def _close(self) -> None:
        """Before Ray shuts down, which no thread that is calling it would survive."""
        self._loss = "This process is ending."
        self._drops.put(None)
        self._dropper.join(_PATIENCE_SECONDS)

    def _drop(self, number: int) -> None:
        self.tell("drop", number)
        if self._drops.empty():
            self._drops.put(None)

    def _send_drops(self) -> None:
        """Memory is freed even if the client asks nothing more."""
        while not self._loss:
            self._drops.get()
            messages = self.traffic.messages
            time.sleep(_LINGER_SECONDS)
            if messages != self.traffic.messages:
                self._drops.put(None)
            elif self._commands:
                with suppress(ClusterError):
                    self.ask()


@dataclass(eq=False)
class Handle:
    """Stands for a thing in the actor, which is dropped when this dies."""

    number: int
