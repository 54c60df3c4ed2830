"""The KV cache's memory, and which request holds which of its pages."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tilework.errors import OutOfMemoryError
from tilework.llm.options import Sampling
from tilework.llm.step import PAGE_TOKENS
from tilework.runtime import Buffer, Executable, MemoryResource


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class Request:
    """A sequence of tokens. The keys and values of the first `cached` are in `pages`."""

    tokens: list[int]
    sampling: Sampling = field(default_factory=Sampling)
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class PagePool:
    """At most `limit` pages, allocated as they are needed.

    When they run out, a request that is not running loses its pages. That costs it only time,
    since running its tokens again gives the same bits, and so no idle stream can block another.
    """

    def __init__(
        self,
        executable: Executable,
        memory: MemoryResource,
        page_bytes: dict[int, int],
        limit: int,
    ) -> None:
        """`page_bytes` gives the size of a page in each of the Program's buffers that hold them."""
        self._executable = executable
        self._memory = memory
        self._page_bytes = page_bytes
        self._buffers: dict[int, Buffer] = {}
        # Oldest first. The free pages are those that no holder lists.
        self._holders: dict[Request, None] = {}
        self.limit = limit
        self.capacity = 0

    @property
    def nbytes(self) -> int:
        return self.capacity * sum(self._page_bytes.values())

    def reserve(self, requests: Sequence[Request]) -> None:
        """Give these requests pages for all their tokens. Together they must fit in `limit`."""
        missing = sum(pages_for(len(request.tokens)) - len(request.pages) for request in requests)
        if not missing:
            return
        self._holders.update(dict.fromkeys(requests))
        holders = list(self._holders)
        taken = {page for holder in holders for page in holder.pages}
        idle = (holder for holder in holders if holder not in requests)
        while len(taken) + missing > self.limit:
            loser = next(idle)
            taken.difference_update(loser.pages)
            self._evict(loser)

        if (needed := len(taken) + missing) > self.capacity:
            try:
                # The spare pages keep the total cost of copying linear.
                self._grow(min(needed + max(needed // 4, 2), self.limit))
            except OutOfMemoryError as error:
                self.reset()
                raise OutOfMemoryError(
                    f"The KV cache cannot grow to {needed * PAGE_TOKENS:,} tokens. Run fewer or "
                    f"shorter prompts, or lower kv_memory to what is free. {error}"
                ) from error
        free = (page for page in range(self.capacity) if page not in taken)
        for request in requests:
            count = pages_for(len(request.tokens)) - len(request.pages)
            request.pages += itertools.islice(free, count)

    def release(self, request: Request) -> None:
        """Take back a finished request's pages.

        This is one atomic step and needs no lock, as the garbage collector may close a stream in
        any thread at any moment.
        """
        self._holders.pop(request, None)

    def reset(self) -> None:
        """Forget what every page holds, and free them all."""
        for holder in list(self._holders):
            self._evict(holder)
        for position in self._page_bytes:
            self._executable.bind(position, None)
        self._buffers.clear()
        self.capacity = 0

    def _evict(self, request: Request) -> None:
        request.cached, request.pages = 0, []
        self.release(request)

    def _grow(self, capacity: int) -> None:
        # Attention weighs a page's unused end by zero, which would not hide a stray NaN.
        added = capacity - self.capacity
        zeros = self._memory.wrap(np.zeros(added * max(self._page_bytes.values()), np.uint8))
        # One buffer at a time, so that the old cache and the new never both exist whole.
        for position, page_bytes in self._page_bytes.items():
            grown = self._memory.allocate(capacity * page_bytes)
            if self.capacity:
                grown.copy_from(self._buffers[position])
            new_pages = grown.view(self.capacity * page_bytes, added * page_bytes)
            new_pages.copy_from(zeros.view(0, new_pages.nbytes))
            self._executable.bind(position, grown)
            self._buffers[position] = grown
            self._memory.trim()
        self.capacity = capacity
