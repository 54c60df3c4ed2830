"""Runs a model's Program: lays chunks of requests out as a flat batch, and reads the results."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilework.errors import UnsupportedError
from tilework.llm.manifest import Manifest
from tilework.llm.page_store import PageStore
from tilework.llm.pages import Lease, PagePool
from tilework.llm.request import Request, Tally, TokenLogprobs
from tilework.llm.step import MOST_LOGPROBS, PAGE_TOKENS
from tilework.llm.transfers import TYPECODES, Inputs, Mirror, Values
from tilework.runtime import Buffer, Device

# Enough rows to make matmuls compute-bound, and few enough to keep activations in the caches.
STEP_TOKENS = 512
# Attention shares its work out by spans, so a long prompt must make many.
SPAN_TOKENS = 32
# The page table widens by this many pages, since a GPU replays a run only while its sizes stay.
_TABLE_STEP = 16
# The floats in a row's result: pairs of a token and its log-probability.
_RESULT = 2 * (1 + MOST_LOGPROBS)

# The inputs that are fields of `Sampling`.
_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logprobs",
)
_ENTRIES = "entry_tokens", "entry_counts", "entry_biases"


@dataclass(frozen=True)
class Network:
    """A compiled model, with its weights on a device. Any number of runners may share it."""

    manifest: Manifest
    weights: Sequence[Buffer]
    device: Device
    threads: int | None


class Chunk(NamedTuple):
    """The positions of a request that a step runs. The last `rows` of them get a next token."""

    lease: Lease
    start: int
    end: int
    rows: int


class Runner:
    """One loaded Program and its KV cache, for one thread at a time."""

    def __init__(
        self, network: Network, page_limit: int, most_idle: int, *, is_draft: bool = False
    ) -> None:
        manifest, memory = network.manifest, network.device.device_memory
        executable = network.device.load(manifest.program, network.threads)
        executable.bind_scalars(manifest.scalars)
        constants = (memory.wrap(np.frombuffer(c, np.uint8)) for c in manifest.constants)
        for position, buffer in enumerate([*network.weights, *constants], manifest.first_weight):
            executable.bind(position, buffer)
        store = PageStore(executable, memory, manifest.page_bytes, page_limit, most_idle)
        self.pages = PagePool(store, most_idle)
        self.vocabulary, self.context = manifest.vocabulary, manifest.context
        self.weight_bytes = manifest.weight_bytes
        self._executable, self._memory, self._is_draft = executable, memory, is_draft
        self._inputs = Inputs(executable, memory)
        self._most_rows = -1
        # The request of each row, as far as the settings among the inputs go.
        self._owners: list[Request] | None = None
        self._has_entries = self._has_masks = False

    def run(self, chunks: Sequence[Chunk]) -> list[int]:
        """Run the Program once. Gives each row's token, or -1 if its logits are not numbers."""
        values, width, owners = _lay_out(chunks)
        if owners != self._owners:
            self._owners = None
            values |= self._settings(owners)
        if self._has_entries:
            values |= _entries(chunks)
        if self._has_masks:
            values |= _masks(chunks, self.vocabulary)
        self._inputs.write(values)
        self._owners, rows = owners, len(owners)
        if rows > self._most_rows:
            self._bind_outputs(rows)
        self._executable.run(
            {
                "tokens": len(values["tokens"]),
                "spans": len(values["starts"]) - 1,
                "table_width": width,
                "rows": rows,
                # The starts say how many count, and sizes that stay spare the Program some work.
                "entries": min(map(self._inputs.capacity, _ENTRIES)) if self._has_entries else 0,
                "mask_words": self._inputs.capacity("masks") if self._has_masks else 0,
                "pages": self.pages.store.capacity,
            }
        )
        self._mirror.download(rows * _RESULT * 4)
        return list(map(int, self._results[: rows * _RESULT : _RESULT]))

    def logprob(self, row: int) -> float:
        """That of a row's token in the last run."""
        return float(self._results[row * _RESULT + 1])

    def logprobs(self, row: int, count: int) -> TokenLogprobs:
        pairs = self._results[row * _RESULT :][: 2 * (1 + min(count, self.vocabulary))]
        ranked = zip(map(int, pairs[2::2]), pairs[3::2], strict=True)
        top = {token: logprob for token, logprob in ranked if logprob > -math.inf}
        return TokenLogprobs(int(pairs[0]), pairs[1], top)

    def logits(self, first: int, count: int) -> NDArray[np.float32]:
        """Those of some rows in the last run."""
        row_bytes = self.vocabulary * 4
        data = self._logits.view(0, (first + count) * row_bytes).read()
        return data.view(np.float32).reshape(-1, self.vocabulary)[first:]

    def trim(self) -> None:
        """Free the logits. Generation needs a row for each request, not one for each token."""
        self._owners = None
        self._bind_outputs(1)
        self._memory.trim()

    def _bind_outputs(self, rows: int) -> None:
        self._most_rows = -1
        self._logits = self._memory.allocate(rows * self.vocabulary * 4)
        self._mirror = Mirror(self._memory, rows * _RESULT * 4)
        self._results: Any = self._mirror.host.data.cast("f")
        logits, results = self._executable.program.outputs[:2]
        self._executable.bind(logits, self._logits)
        self._executable.bind(results, self._mirror.buffer)
        self._most_rows = rows

    def _settings(self, owners: Sequence[Request]) -> Values:
        samplings = [request.sampling for request in owners]
        values = {
            name: array(TYPECODES[name], [getattr(each, name) for each in samplings])
            for name in _SETTINGS
        }
        if self._is_draft:
            # A draft's probability for its own token tells how sure it is.
            values["logprobs"] = array("i", [0]) * len(owners)
        self._has_entries = any(each.changes_logits for each in samplings)
        self._has_masks = any(request.constraint for request in owners)
        return values | {
            "entry_starts": array("i", [0]) * (len(owners) + 1),
            "mask_starts": array("i", [-1]) * len(owners),
        }


def _lay_out(chunks: Sequence[Chunk]) -> tuple[dict[str, "array[Any]"], int, list[Request]]:
    """The inputs that place the tokens, the page table's width, and each row's request."""
    tokens, positions, slots, starts, tables, rows = [array("i") for _ in range(6)]
    owners: list[Request] = []
    width = max([len(chunk.lease.table) for chunk in chunks])
    width += -width % _TABLE_STEP
    for lease, start, end, count in chunks:
        first, table = len(tokens), lease.table
        last = first + end - start
        tokens.fromlist(lease.request.between(start, end))
        for position in range(start, end):
            positions.append(position)
            slots.append(table[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS)
        for span in range(first, last, SPAN_TOKENS):
            starts.append(span)
            tables += table
            tables.frombytes(bytes(4 * (width - len(table))))
        rows.extend(range(last - count, last))
        owners += [lease.request] * count
    starts.append(len(tokens))
    values = {
        "tokens": tokens,
        "positions": positions,
        "slots": slots,
        "starts": starts,
        "page_table": tables,
        "rows": rows,
    }
    return values, width, owners


def _entries(chunks: Sequence[Chunk]) -> Values:
    """What `nn.penalize` takes. A row sees the drafted tokens before it as generated."""
    values: dict[str, array[Any]] = {name: array(TYPECODES[name]) for name in _ENTRIES}
    starts = array("i", [0])
    for lease, _, end, rows in chunks:
        request = lease.request
        if request.tally is None and request.sampling.changes_logits:
            request.tally = Tally(request)
        for length in range(end - rows + 1, end + 1):
            if request.tally is not None:
                drafted = request.drafted[: length - len(request.tokens)]
                columns: Sequence[array[Any]] = request.tally.columns(request.tokens, drafted)
                for name, column in zip(_ENTRIES, columns, strict=True):
                    values[name] += column
            starts.append(len(values["entry_tokens"]))
    return values | {"entry_starts": starts}


def _masks(chunks: Sequence[Chunk], vocabulary: int) -> Values:
    """What `nn.mask_tokens` takes. A row after a forbidden guess has none, as it is never used."""
    starts, masks, size = array("i"), array("i"), -(-vocabulary // 32) * 4
    for lease, _, end, rows in chunks:
        for length in range(end - rows + 1, end + 1):
            mask = _mask(lease.request, length)
            starts.append(-1 if mask is None else len(masks))
            if mask is not None:
                # A model may have more tokens than its tokenizer, or fewer.
                masks.frombytes(mask[:size].ljust(size, b"\0"))
    return {"mask_starts": starts, "masks": masks}


def _mask(request: Request, length: int) -> bytes | None:
    if request.constraint is None or request.error is not None:
        return None
    try:
        drafted = request.drafted[: length - len(request.tokens)]
        return request.constraint.mask(request.tokens, request.prompt_tokens, drafted)
    except UnsupportedError as error:
        # The step goes on for the others.
        request.close(error)
        return None
