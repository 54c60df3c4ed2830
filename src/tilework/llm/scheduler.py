"""Which requests the next step runs, and how much of each."""

from collections.abc import Sequence

from tilework.llm.pages import Lease, PagePool
from tilework.llm.request import Request
from tilework.llm.runner import STEP_TOKENS, Chunk

# Past this many requests a step is compute-bound, and more would only take more memory.
BATCH_REQUESTS = 64
# The prompt tokens of a step while someone is waiting for each token of a stream.
_BESIDE_STREAMS = 128
# A stream that is this far ahead of its reader rests.
_READ_AHEAD = 32
# To share this many tokens is worth waiting a step for the request that is computing them.
_WORTH_SHARING = 16


class Scheduler:
    """First come, first served.

    A request starts once there are pages for its prompt, and takes them only from those that rest.
    One that is running also takes them from younger ones, which later start again. So the oldest
    that is running always goes on, and no request that fits alone can fail or wait for ever.
    """

    def __init__(self, pages: PagePool) -> None:
        self._pages = pages
        # Oldest first. Any thread may add to it, in one atomic step.
        self.requests: dict[Request, None] = {}

    def sweep(self) -> tuple[list[Request], list[Request]]:
        """Let go of the requests that are over. Gives those that are ready, and those that rest."""
        ready, resting = list[Request](), list[Request]()
        for request in list(self.requests):
            if request.is_over:
                self._pages.release(request)
                # For good, even if its `cancel` event is cleared before the caller looks.
                request.close()
                # A batch keeps its requests until all have ended, and these are their bulk.
                request.lookup = request.tally = request.constraint = None
                del self.requests[request]
            elif len(ready) == BATCH_REQUESTS or _is_far_ahead(request):
                resting.append(request)
            else:
                ready.append(request)
        return ready, resting

    def plan(self, ready: Sequence[Request], resting: Sequence[Request]) -> list[Chunk]:
        """A token of each request that is generating, and as much of the prompts as fits."""
        pages, chunks = self._pages, list[Chunk]()
        room, may_admit = -1, True
        for rank, request in enumerate(ready):
            lease, length = pages.leases.get(request), len(request.tokens)
            if lease is not None and lease.cached == length - 1 and request.logits is None:
                if pages.extend(lease, length) or self._preempt(lease, resting, ready[rank + 1 :]):
                    chunks.append(Chunk(lease, length - 1, length, 1))
                else:
                    may_admit = False
                continue

            if room < 0:
                room = _BESIDE_STREAMS if any(map(_is_streaming, ready)) else STEP_TOKENS
            if room and lease is None and may_admit and not self._can_share_soon(request, chunks):
                lease = self._admit(request, resting)
                may_admit = lease is not None
            if room and lease is not None:
                count = min(length - lease.cached, room, request.chunk_tokens or room)
                end, room = lease.cached + count, room - count
                rows = int(end == length) if request.logits is None else count
                chunks.append(Chunk(lease, lease.cached, end, rows))
        return chunks

    def _admit(self, request: Request, resting: Sequence[Request]) -> Lease | None:
        losers = iter(resting)
        while (lease := self._pages.admit(request)) is None:
            if (loser := next(losers, None)) is None:
                return None
            self._pages.release(loser)
        if len(request.tokens) == request.prompt_tokens:
            request.cached_tokens = lease.cached
        return lease

    def _preempt(
        self, lease: Lease, resting: Sequence[Request], younger: Sequence[Request]
    ) -> bool:
        for loser in [*resting, *reversed(younger)]:
            self._pages.release(loser)
            if self._pages.extend(lease, len(lease.request.tokens)):
                return True
        return False

    def _can_share_soon(self, request: Request, chunks: Sequence[Chunk]) -> bool:
        prompts = [chunk for chunk in chunks if chunk.end - chunk.start >= _WORTH_SHARING]
        if not prompts or not self._pages.shares(request):
            return False
        length = self._pages.reusable(request) + _WORTH_SHARING
        return length < len(request.tokens) and any(
            start < length
            and self._pages.shares(lease.request)
            and lease.request.tokens[:length] == request.tokens[:length]
            for lease, start, _, _ in prompts
        )


def _is_far_ahead(request: Request) -> bool:
    return request.is_followed and len(request.tokens) - request.seen >= _READ_AHEAD


def _is_streaming(request: Request) -> bool:
    return request.is_followed and len(request.tokens) > request.prompt_tokens
