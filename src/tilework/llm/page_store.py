"""The KV cache's memory. What a page's bytes mean is the Program's business."""

import numpy as np

from tilework.errors import OutOfMemoryError
from tilework.llm.step import PAGE_TOKENS
from tilework.runtime import Buffer, Executable, MemoryResource

# Every request waits while the store is copied, so from here on it grows in fewer steps.
_SLOW_COPY_BYTES = 10**8


class PageStore:
    """At most `limit` pages, allocated as they are needed. The first `used` are in use."""

    def __init__(
        self,
        executable: Executable,
        memory: MemoryResource,
        page_bytes: dict[int, int],
        limit: int,
        likely: int,
    ) -> None:
        """`page_bytes` gives the size of a page in each of the Program's buffers that hold them.

        A store that is used for long comes to at least `likely` pages.
        """
        self._executable = executable
        self._memory = memory
        self._page_bytes = page_bytes
        self._buffers: dict[int, Buffer] = {}
        self.limit, self._likely = limit, likely
        self.capacity = self.used = 0

    @property
    def nbytes(self) -> int:
        return self.capacity * sum(self._page_bytes.values())

    def clear(self) -> None:
        for position in self._page_bytes:
            self._executable.bind(position, None)
        self._buffers.clear()
        self.capacity = self.used = 0

    def use(self, count: int) -> None:
        if count <= self.used:
            return
        try:
            if count > self.capacity:
                # Spare pages keep the total cost of copying linear. A host pays only once they
                # are touched.
                spare = max(count // 4, 2, self._likely if self.nbytes > _SLOW_COPY_BYTES else 0)
                self._grow(min(max(count + spare, 2 * self.capacity), self.limit))
            # Attention weighs a page's unused end by zero, which would not hide a stray NaN.
            added = count - self.used
            zeros = self._memory.wrap(np.zeros(added * max(self._page_bytes.values()), np.uint8))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"The KV cache cannot grow to {count * PAGE_TOKENS:,} tokens. Run fewer or "
                f"shorter prompts, or lower kv_memory to what is free. {error}"
            ) from error
        for position in self._buffers:
            pages = self._pages(position, self.used, added)
            pages.copy_from(zeros.view(0, pages.nbytes))
        self.used = count

    def copy(self, source: int, target: int) -> None:
        if source != target:
            for position in self._buffers:
                self._pages(position, target, 1).copy_from(self._pages(position, source, 1))

    def _pages(self, position: int, first: int, count: int) -> Buffer:
        nbytes = self._page_bytes[position]
        return self._buffers[position].view(first * nbytes, count * nbytes)

    def _grow(self, capacity: int) -> None:
        # One buffer at a time, so that the old cache and the new never both exist whole.
        for position, page_bytes in self._page_bytes.items():
            grown = self._memory.allocate(capacity * page_bytes)
            if self.used:
                grown.copy_from(self._pages(position, 0, self.used))
            self._executable.bind(position, grown)
            self._buffers[position] = grown
            self._memory.trim()
        self.capacity = capacity
