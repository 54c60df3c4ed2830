"""Continuous batching: every caller's requests advance together, a step at a time.

There is no thread of its own. A caller that has to wait runs steps for everyone, unless another
is doing so, and leaves that to the next once it has news. So one caller alone never changes thread.
"""

import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty

from tilework.errors import NumericalError, TileworkError
from tilework.llm.request import Inbox, Request
from tilework.llm.runner import Chunk, Runner
from tilework.llm.scheduler import Scheduler
from tilework.llm.speculation import Speculator
from tilework.llm.step import PAGE_TOKENS
from tilework.runtime import register_at_fork

# A second Ctrl-C can keep a caller from waking the next, which then finds out for itself.
_PATIENCE_SECONDS = 1.0


class Engine:
    """Any thread may call it."""

    def __init__(self, runner: Runner, speculator: Speculator | None = None) -> None:
        self.runner = runner
        self._speculator = speculator
        self._scheduler = Scheduler(runner.pages)
        drafter = speculator and speculator.drafter
        self._pools = [runner.pages, *([drafter.runner.pages] if drafter else [])]
        self._waiting: dict[Inbox, None] = {}
        # Holds the inbox of the caller that runs steps. Unlike a lock, it can be taken and tested
        # for ownership atomically, so Ctrl-C cannot leak it.
        self._turn: dict[None, Inbox] = {}
        self._is_in_step = False
        # While it lasts, it runs alone: a step has failed, and it may or may not be the cause.
        self._suspect: Request | None = None
        _engines.add(self)

    @property
    def kv_bytes(self) -> int:
        return sum(pool.store.nbytes for pool in self._pools)

    @property
    def most_tokens(self) -> int:
        """Those that the KV cache may hold, of all requests together."""
        return self.runner.pages.store.limit * PAGE_TOKENS

    @property
    def running(self) -> int:
        """How many requests are under way. One that waits for a place or for pages is not."""
        return sum(not request.is_over for request in list(self.runner.pages.leases))

    def submit(self, request: Request) -> None:
        """It runs while any caller waits, until it is over or closed."""
        self._scheduler.requests[request] = None

    def wait(self, inbox: Inbox) -> Request:
        """The next request that has news, of those that were submitted with this inbox."""
        try:
            news = self._await_news(inbox)
            self._leave(inbox)
        except BaseException:
            # Ctrl-C could cut a `finally` short, and a turn that is never given up stops everyone.
            self._leave(inbox)
            raise
        return news

    def _await_news(self, inbox: Inbox) -> Request:
        self._waiting[inbox] = news = None
        while news is None:
            if inbox.empty() and self._turn.setdefault(None, inbox) is inbox:
                while inbox.empty():
                    self._step()
            with suppress(Empty):
                news = inbox.get(timeout=_PATIENCE_SECONDS)
        return news

    def _leave(self, inbox: Inbox) -> None:
        if self._turn.get(None) is inbox:
            self._turn.clear()
        self._waiting.pop(inbox, None)
        if self._waiting and not self._turn:
            for successor in list(self._waiting)[:1]:
                successor.put(None)

    def _step(self) -> None:
        if self._is_in_step:
            self._recover()
        self._is_in_step = True
        ready, resting = self._scheduler.sweep()
        if self._suspect is not None and self._suspect in ready:
            ready.remove(self._suspect)
            ready, resting = [self._suspect], resting + ready
        try:
            self._advance(ready, resting)
        except (TileworkError, MemoryError) as error:
            self._reset()
            if ready[0] is self._suspect:
                ready[0].close(error)
            self._suspect = ready[0]
        else:
            self._is_in_step = False

    def _advance(self, ready: Sequence[Request], resting: Sequence[Request]) -> None:
        start, speculator = time.perf_counter(), self._speculator
        if not (chunks := self._scheduler.plan(ready, resting)):
            return
        if speculator is not None:
            chunks = speculator.propose(chunks)
        tokens = self.runner.run(chunks)
        seconds, row, may_trim = time.perf_counter() - start, 0, False
        for chunk in chunks:
            request = chunk.lease.request
            if request.logits is None:
                self._accept(chunk, row, tokens[row : row + chunk.rows], seconds)
            else:
                request.logits[chunk.start : chunk.end] = self.runner.logits(row, chunk.rows)
                if chunk.end == len(request.tokens):
                    request.close()
                    may_trim = True
                chunk.lease.cached = chunk.end
            row += chunk.rows
        if may_trim:
            self.runner.trim()
        if speculator is not None:
            speculator.learn(seconds)
        if -1 in tokens:
            # A NaN that is left in a page could reach the page's next holder.
            self._reset()

    def _accept(self, chunk: Chunk, row: int, tokens: list[int], seconds: float) -> None:
        """Take the chunk's tokens, up to the first that differs from the one that was drafted."""
        lease, request = chunk.lease, chunk.lease.request
        if request.error is not None:
            return
        if len(request.tokens) == request.prompt_tokens:
            request.prompt_seconds += seconds
        else:
            request.generation_seconds += seconds

        drafted, logprobs = request.drafted[: max(chunk.rows - 1, 0)], request.sampling.logprobs
        request.drafted_tokens += len(drafted)
        for index, token in enumerate(tokens):
            if token < 0:
                request.close(_not_numbers(len(request.tokens)))
                break
            if logprobs >= 0:
                request.logprobs[len(request.tokens)] = self.runner.logprobs(row + index, logprobs)
            request.tokens.append(token)
            if index == len(drafted) or token != drafted[index]:
                break
            request.accepted_tokens += 1
            if token in request.end_tokens:
                break
        lease.cached = min(chunk.end, len(request.tokens) - 1)
        if tokens and (request.is_followed or request.is_over):
            request.inbox.put(request)

    def _recover(self) -> None:
        """The last step never ended: it failed, Ctrl-C cut it short, or `fork` left it behind."""
        for pool in self._pools:
            if pool.is_torn:
                pool.reset()
        for request in list(self._scheduler.requests):
            request.tally = None

    def _reset(self) -> None:
        for pool in self._pools:
            pool.reset()

    def _leave_other_threads_behind(self) -> None:
        for request in self._scheduler.requests:
            request.is_closed |= request.inbox in self._waiting
        self._waiting.clear()
        self._turn.clear()


def _not_numbers(position: int) -> NumericalError:
    return NumericalError(
        f"The logits for position {position} hold NaN, or their largest is infinite. Check the "
        "weights, try a wider kv_dtype, and see that logit_bias leaves some token possible."
    )


def _after_fork() -> None:
    for engine in _engines:
        engine._leave_other_threads_behind()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
register_at_fork(after_in_child=_after_fork)
