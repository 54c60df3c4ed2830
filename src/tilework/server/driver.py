"""The engine, for coroutines. One thread runs the steps for all, and turns tokens into text."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from tilework.llm import Completion, TokenLogprobs, ToolCall
from tilework.llm.engine import Engine
from tilework.llm.generation import Generation
from tilework.llm.request import Inbox, Request

# Each write takes a core from the model for a moment, so the more streams there are, the more
# tokens each gathers for one. All are written at the same ticks.
_SECONDS_PER_STREAM, _LEAST_SECONDS, _MOST_SECONDS = 0.01, 0.03, 0.15


class Update(NamedTuple):
    """What one choice has added. Its last update has the completion."""

    choice: int
    piece: str | ToolCall
    logprobs: Sequence[TokenLogprobs] = ()
    completion: Completion | None = None


class Reply:
    """One request's generations, as the driver's thread reads them and a coroutine takes them.

    Nothing waits for the coroutine, so a slow client holds some text, but no part of the engine.
    """

    def __init__(
        self, driver: "Driver", generations: Sequence[Generation], *, is_streamed: bool
    ) -> None:
        self.generations = generations
        self._driver, self._is_streamed = driver, is_streamed
        self._updates: deque[Update | Exception] = deque()
        self._loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()
        # Whether the coroutine has found nothing to take, and so has set itself no timer.
        self._is_starved = False

    async def batches(self) -> AsyncIterator[list[Update]]:
        """A first token and an end come at once, and other updates at the driver's next tick."""
        unfinished = len(self.generations)
        while unfinished:
            self._has_news.clear()
            self._is_starved = self._is_streamed
            if batch := self._take():
                self._is_starved = False
                unfinished -= sum(update.completion is not None for update in batch)
                self._loop.call_later(self._driver.seconds_to_tick(), self._has_news.set)
                yield batch
            if unfinished:
                await self._has_news.wait()

    def _take(self) -> list[Update]:
        batch: list[Update] = []
        while self._updates and isinstance(first := self._updates[0], Update):
            batch.append(first)
            self._updates.popleft()
        if not batch and self._updates and isinstance(error := self._updates[0], Exception):
            raise error
        return batch

    def read(self, choice: int) -> bool:
        """Take in a choice's new tokens, and say whether they were its last."""
        generation = self.generations[choice]
        request, reported = generation.request, generation.request.seen
        has_logprobs = request.sampling.logprobs >= 0

        def new_logprobs() -> list[TokenLogprobs]:
            nonlocal reported
            positions, reported = range(reported, request.seen), request.seen
            return [request.logprobs[at] for at in positions] if has_logprobs else []

        for piece in generation.read():
            logprobs = new_logprobs()
            if self._is_streamed and (piece or logprobs):
                self._put(Update(choice, piece, logprobs), is_urgent=False)
        if is_over := generation.finish_reason is not None:
            self._put(Update(choice, "", new_logprobs(), generation.completion()), is_urgent=True)
        return is_over

    def fail(self, error: Exception) -> None:
        self._put(error, is_urgent=True)
        self.cancel()

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()

    def _put(self, update: Update | Exception, *, is_urgent: bool) -> None:
        self._updates.append(update)
        if is_urgent or self._is_starved:
            self._is_starved = False
            # The loop may have closed.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._has_news.set)


class Driver:
    """It is one more caller of the engine, so Python code may use the same model meanwhile."""

    def __init__(self, engine: Engine) -> None:
        self.inbox: Inbox = SimpleQueue()
        self._engine = engine
        self._readers: dict[Request, tuple[Reply, int]] = {}
        self._thread = ThreadPoolExecutor(1, "tilework-steps")
        self._lock, self._is_driving = threading.Lock(), False

    def start(self, reply: Reply) -> None:
        """Run generations that were made with `inbox`."""
        with self._lock:
            for choice, generation in enumerate(reply.generations):
                self._readers[generation.request] = reply, choice
                self._engine.submit(generation.request)
            if not self._is_driving:
                self._is_driving = True
                self._thread.submit(self._drive)

    def seconds_to_tick(self) -> float:
        period = min(max(len(self._readers) * _SECONDS_PER_STREAM, _LEAST_SECONDS), _MOST_SECONDS)
        return period - time.monotonic() % period

    def _drive(self) -> None:
        while self._has_work():
            try:
                request = self._engine.wait(self.inbox)
            except Exception as error:
                # The engine blames a request where it can. This leaves none to blame.
                for request in list(self._readers):
                    self._readers.pop(request)[0].fail(error)
            else:
                self._pass_on(request)

    def _has_work(self) -> bool:
        with self._lock:
            self._is_driving = bool(self._readers)
            return self._is_driving

    def _pass_on(self, request: Request) -> None:
        if request not in self._readers:
            return
        reply, choice = self._readers[request]
        try:
            is_over = reply.read(choice)
        except Exception as error:
            reply.fail(error)
            is_over = True
        if is_over:
            del self._readers[request]
