"""The KV cache's pages: who holds each, and what the idle ones still know."""

import operator
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilework.llm.overlap import common_length
from tilework.llm.page_store import PageStore
from tilework.llm.request import Request
from tilework.llm.step import PAGE_TOKENS

_TOKENS = operator.attrgetter("tokens")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class _Page:
    """A node in the tree of prefixes. Whoever holds a page holds all the pages before it."""

    index: int
    parent: "_Page | None"
    # Those whose keys and values it is known to hold. This may lag behind a running request.
    tokens: list[int] = field(default_factory=list)
    # In the order of their tokens, so that a search costs little however many prompts are kept.
    children: list["_Page"] = field(default_factory=list)
    holders: int = 0

    def attach(self) -> None:
        assert self.parent is not None
        insort(self.parent.children, self, key=_TOKENS)

    def detach(self) -> None:
        assert self.parent is not None
        siblings = self.parent.children
        del siblings[siblings.index(self, bisect_left(siblings, self.tokens, key=_TOKENS))]

    def nearest(self, tokens: list[int]) -> list["_Page"]:
        """The children that hold just these tokens, and the two that start most like them."""
        first = bisect_left(self.children, tokens, key=_TOKENS)
        end = bisect_right(self.children, tokens, first, key=_TOKENS)
        return self.children[max(first - 1, 0) : end + 1]


@dataclass(eq=False, slots=True)
class Lease:
    """A request's pages, which hold the keys and values of its first `cached` tokens."""

    request: Request
    cached: int = 0
    pages: list[_Page] = field(default_factory=list)
    # The pages' indices.
    table: "array[int]" = field(default_factory=lambda: array("i"))


class PagePool:
    """Lends the pages of a store. Requests with a common prefix share its full pages.

    A page that nobody holds is idle, and keeps its contents for a later request. Before the store
    grows, the least recently used of them give way until `most_idle` are left; with none allowed,
    nothing is shared. Losing pages costs only time: running the tokens again gives the same bits.
    """

    def __init__(self, store: PageStore, most_idle: int) -> None:
        self.store = store
        self._most_idle = most_idle
        self.reset()

    def reset(self) -> None:
        """Forget what every page holds, and free them all."""
        # Whether a change was cut short, after which only this method may be called.
        self.is_torn = True
        self.leases: dict[Request, Lease] = {}
        self._root = _Page(-1, None)
        self._free: list[int] = []
        # The least recently used first, and so each page before its parent.
        self._idle: dict[_Page, None] = {}
        self.store.clear()
        self.is_torn = False

    @property
    def available(self) -> int:
        return self.store.limit - self.store.used + len(self._free) + len(self._idle)

    def shares(self, request: Request) -> bool:
        return self._most_idle > 0 and request.logits is None

    def reusable(self, request: Request) -> int:
        """How many of its tokens a request would find cached."""
        return self._match(request)[1]

    def admit(self, request: Request) -> Lease | None:
        """Pages for all of a request's tokens, with its longest known prefix in them."""
        last, cached = self._match(request)
        path: list[_Page] = []
        while last.parent is not None:
            path.append(last)
            last = last.parent
        shared = path[::-1][: cached // PAGE_TOKENS]
        needed = pages_for(len(request.tokens))
        if needed - sum(page.holders > 0 for page in shared) > self.available:
            return None

        with self._changing():
            lease = self.leases[request] = Lease(request, cached)
            for page in shared:
                self._hold(lease, page)
            part = path[0] if cached % PAGE_TOKENS else None
            if part in self._idle and len(part.tokens) == cached % PAGE_TOKENS:
                # The copy would make it useless. Freed last, it is the very page that is taken.
                self._discard(part)
            self._add_pages(lease, needed)
            if part is not None:
                # Even if it has just been evicted, nothing has written to it yet.
                self.store.copy(part.index, lease.table[len(shared)])
        return lease

    def extend(self, lease: Lease, tokens: int) -> bool:
        """Make room for this many tokens, if there are pages enough."""
        if tokens <= len(lease.table) * PAGE_TOKENS:
            return True
        if pages_for(tokens) - len(lease.table) > self.available:
            return False
        with self._changing():
            self._add_pages(lease, pages_for(tokens))
        return True

    def release(self, request: Request) -> None:
        if request not in self.leases:
            return
        with self._changing():
            lease = self.leases.pop(request)
            self._publish(lease)
            for page in reversed(lease.pages):
                page.holders -= 1
                if not page.holders:
                    self._idle[page] = None
                    if not page.tokens:
                        self._discard(page)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self.is_torn = True
        yield
        self.is_torn = False

    def _match(self, request: Request) -> tuple[_Page, int]:
        """The last page and the length of the longest known prefix. The last token has to run."""
        best, length = self._root, 0
        if not self.shares(request):
            return best, length
        with self._changing():
            for lease in self.leases.values():
                self._publish(lease)
        # Requests that ran side by side may have filled equal pages, so several paths can fit.
        parents, end = [self._root], len(request.tokens) - 1
        for start in range(0, end, PAGE_TOKENS):
            wanted = request.tokens[start : min(start + PAGE_TOKENS, end)]
            pages, parents = [page for parent in parents for page in parent.nearest(wanted)], []
            for page in pages:
                common = common_length(page.tokens, wanted)
                if common and start + common > length:
                    best, length = page, start + common
                if common == PAGE_TOKENS:
                    parents.append(page)
        return best, length

    def _publish(self, lease: Lease) -> None:
        if not self.shares(lease.request):
            return
        for number in reversed(range(pages_for(lease.cached))):
            page, start = lease.pages[number], number * PAGE_TOKENS
            end = min(start + PAGE_TOKENS, lease.cached)
            if len(page.tokens) in (PAGE_TOKENS, end - start):
                break
            page.detach()
            page.tokens = lease.request.tokens[start:end]
            page.attach()

    def _add_pages(self, lease: Lease, count: int) -> None:
        used = self.store.used
        while len(lease.pages) < count:
            if not self._free and (len(self._idle) > self._most_idle or used == self.store.limit):
                self._discard(next(iter(self._idle)))
            if not self._free:
                self._free.append(used)
                used += 1
            parent = lease.pages[-1] if lease.pages else self._root
            page = _Page(self._free.pop(), parent)
            page.attach()
            self._hold(lease, page)
        self.store.use(used)

    def _hold(self, lease: Lease, page: _Page) -> None:
        self._idle.pop(page, None)
        page.holders += 1
        lease.pages.append(page)
        lease.table.append(page.index)

    def _discard(self, page: _Page) -> None:
        assert not page.children
        del self._idle[page]
        page.detach()
        self._free.append(page.index)
