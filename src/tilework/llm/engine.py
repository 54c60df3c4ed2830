"""Runs a model's Program: lays requests out as flat batches, and reads the results back."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.dtypes import to_numpy_dtype
from tilework.llm.manifest import Manifest
from tilework.llm.pages import PagePool, Request
from tilework.llm.step import PAGE_TOKENS, STEP_INPUTS
from tilework.runtime import Buffer, Device, Executable, ForkSafeLock, MemoryResource
from tilework.runtime.memory import ALIGNMENT

# Enough rows to make matmuls compute-bound, and few enough to keep activations in the caches.
STEP_TOKENS = 512
# Attention shares its work out by spans, so a long prompt must make many.
SPAN_TOKENS = 32
# The page table widens by this many pages, since a GPU replays a run only while its sizes stay.
_TABLE_STEP = 16

# A request, and the end of the run of its tokens that a step takes.
_Chunk = tuple[Request, int]


class Engine:
    """One loaded Program and its KV cache. Any thread may call it; they take turns."""

    def __init__(
        self,
        manifest: Manifest,
        weights: Sequence[Buffer],
        device: Device,
        threads: int | None,
        page_limit: int,
    ) -> None:
        self._executable = device.load(manifest.program, threads)
        self._executable.bind_scalars(manifest.scalars)
        self._memory = device.device_memory
        constants = (self._memory.wrap(np.frombuffer(c, np.uint8)) for c in manifest.constants)
        for position, buffer in enumerate([*weights, *constants], manifest.first_weight):
            self._executable.bind(position, buffer)
        self.pages = PagePool(self._executable, self._memory, manifest.page_bytes, page_limit)

        self._vocabulary = manifest.vocabulary
        self._logits_position, self._sampled_position = manifest.program.outputs[:2]
        self._inputs: _Inputs | None = None
        self._buffers: dict[int, Buffer] = {}
        self._lock = ForkSafeLock()
        self._busy = False

    def next_tokens(self, requests: Sequence[Request]) -> list[int]:
        """Run the tokens of each request that are not yet cached, and sample its next one."""
        sampled: list[int] = []
        with self._lock:
            self._begin(requests)
            while len(sampled) < len(requests):
                chunks = _next_chunks(requests[len(sampled) :])
                count = self._step(chunks, every_row=False)
                sampled += self._read(self._sampled_position, count, np.int32).tolist()
            self._busy = False
        return sampled

    def logits(self, tokens: list[int], chunk_tokens: int) -> NDArray[np.float32]:
        """The logits after each token, from steps of `chunk_tokens` tokens."""
        request = Request(tokens)
        logits = np.empty((len(tokens), self._vocabulary), np.float32)
        with self._lock:
            self._begin([request])
            for start in range(0, len(tokens), chunk_tokens):
                rows = logits[start : start + chunk_tokens]
                self._step([(request, start + len(rows))], every_row=True)
                rows[:] = self._read(self._logits_position, rows.size, np.float32).reshape(
                    rows.shape
                )
            self.pages.release(request)
            # Generation needs one row of logits for each request, not one for each token.
            self._executable.bind(self._logits_position, None)
            del self._buffers[self._logits_position]
            self._busy = False
        self._memory.trim()
        return logits

    def _begin(self, requests: Sequence[Request]) -> None:
        if self._busy:
            # The last call never ended: it failed, Ctrl-C cut it short, or its thread was left
            # behind by `fork`. Nothing that it touched can be trusted, and all can be rebuilt.
            self.pages.reset()
            self._buffers.clear()
            self._inputs = None
        self._busy = True
        self.pages.reserve(requests)

    def _step(self, chunks: Sequence[_Chunk], *, every_row: bool) -> int:
        """Run the Program once, and return how many rows it gave logits and a token for."""
        inputs = _lay_out(chunks, every_row=every_row)
        lengths = [len(values) for values in inputs.values()]
        if self._inputs is None or self._inputs.lengths != lengths:
            self._inputs = _Inputs(lengths, self._executable, self._memory)
        self._inputs.write(inputs)
        rows, spans = len(inputs["rows"]), len(inputs["starts"]) - 1
        self._buffer(self._logits_position, rows * self._vocabulary * 4)
        self._buffer(self._sampled_position, rows * 4)
        self._executable.run(
            {
                "tokens": len(inputs["tokens"]),
                "spans": spans,
                "table_width": len(inputs["page_table"]) // spans,
                "rows": rows,
                "pages": self.pages.capacity,
            }
        )
        for request, end in chunks:
            request.cached = end
        return rows

    def _buffer(self, position: int, nbytes: int) -> Buffer:
        """The buffer that is bound at `position`, replaced first if it is too small."""
        buffer = self._buffers.get(position)
        if buffer is None or buffer.nbytes < nbytes:
            buffer = self._buffers[position] = self._memory.allocate(nbytes)
            self._executable.bind(position, buffer)
        return buffer

    def _read(self, position: int, count: int, dtype: type[np.generic]) -> NDArray[Any]:
        return self._buffers[position].read(count * np.dtype(dtype).itemsize).view(dtype)


class _Inputs:
    """`STEP_INPUTS` of these lengths, bound as parts of one buffer that one transfer fills."""

    def __init__(self, lengths: list[int], executable: Executable, memory: MemoryResource) -> None:
        self.lengths = lengths
        types = [to_numpy_dtype(dtype) for dtype, _ in STEP_INPUTS.values()]
        sizes = [length * type.itemsize for length, type in zip(lengths, types, strict=True)]
        *starts, end = accumulate((n + ALIGNMENT - n % ALIGNMENT for n in sizes), initial=0)
        self._buffer, self._bytes = memory.allocate(end), np.zeros(end, np.uint8)
        self._arrays = []
        for position, (start, size, type) in enumerate(zip(starts, sizes, types, strict=True)):
            executable.bind(position, self._buffer.view(start, size))
            self._arrays.append(self._bytes[start : start + size].view(type))

    def write(self, inputs: Mapping[str, Sequence[float]]) -> None:
        for array, values in zip(self._arrays, inputs.values(), strict=True):
            array[:] = values
        self._buffer.write(self._bytes)


def _next_chunks(requests: Sequence[Request]) -> list[_Chunk]:
    """As many uncached tokens as one step takes, in the order of the requests."""
    chunks = []
    room = STEP_TOKENS
    for request in requests:
        count = min(len(request.tokens) - request.cached, room)
        chunks.append((request, request.cached + count))
        room -= count
        if not room:
            break
    return chunks


def _lay_out(chunks: Sequence[_Chunk], *, every_row: bool) -> dict[str, list[float]]:
    """The values of `STEP_INPUTS`."""
    inputs: dict[str, list[float]] = {name: [] for name in STEP_INPUTS}
    width = max(len(request.pages) for request, _ in chunks)
    width += -width % _TABLE_STEP
    for request, end in chunks:
        first, pages, sampling = len(inputs["tokens"]), request.pages, request.sampling
        positions = range(request.cached, end)
        last = first + len(positions)
        inputs["tokens"] += request.tokens[request.cached : end]
        inputs["positions"] += positions
        inputs["slots"] += [
            pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS for p in positions
        ]

        starts = range(first, last, SPAN_TOKENS)
        inputs["starts"] += starts
        inputs["page_table"] += (pages + [0] * (width - len(pages))) * len(starts)

        rows = len(positions) if every_row else int(end == len(request.tokens))
        inputs["rows"] += range(last - rows, last)
        inputs["temperature"] += [sampling.temperature] * rows
        inputs["top_k"] += [sampling.top_k] * rows
        inputs["top_p"] += [sampling.top_p] * rows
        inputs["seeds"] += [sampling.seed] * rows
    inputs["starts"].append(len(inputs["tokens"]))
    return inputs
