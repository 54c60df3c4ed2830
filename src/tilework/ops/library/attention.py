"""Flash attention, over a paged cache or over whole tensors, and what feeds it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, TensorType, evaluate, plain_dtype
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel
from tilework.ops.registry import Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, where, widen
from tilework.tile.tracer import Operand

# The most parts that one request's keys are split into.
_MOST_PARTS = 16


class _WeightedMean:
    """The mean of values under the softmax of their scores, which arrive a block at a time.

    A block that a row cannot see leaves that row's bits as they were. With `narrow`, each factor is
    rounded to the type of the one that it meets, as a matrix unit needs.
    """

    def __init__(self, query: Tile, rows: Tile, columns: Tile, narrow: DType | None) -> None:
        dtype, self._narrow = query.dtype, narrow
        self._query = self._rounded(query)
        # A finite score hides a key, since some GPUs assume that infinity never occurs.
        self._hidden = dtype.min
        self._peak = tile.var((rows,), tile.astype(self._hidden, dtype))
        self._weight = tile.var((rows,), tile.astype(0, dtype))
        self._total = tile.var((rows, columns), tile.astype(0, dtype))

    def _rounded(self, x: Tile) -> Tile:
        return tile.astype(x, self._narrow or x.dtype)

    def scores(self, keys: Tile, over: Tile) -> Tile:
        return tile.dot(self._query, keys, over)

    def hide(self, scores: Tile, is_seen: Tile) -> Tile:
        return where(is_seen, scores, self._hidden)

    def add(self, scores: Tile, values: Tile, over: Tile) -> None:
        peak = tile.maximum(self._peak.value, tile.max(scores, over))
        origin = where(peak == self._hidden, 0.0, peak)
        weights, decay = tile.exp(scores - origin), tile.exp(self._peak.value - origin)
        self._weight.value = self._weight.value * decay + tile.sum(weights, over)
        self._peak.value = peak
        start = self._total.value * decay
        self._total.value = tile.dot(self._rounded(weights), values, over, start)

    def result(self) -> Tile:
        """Zeros, for a row that saw nothing."""
        weight = self._weight.value
        return self._total.value * where(weight == 0.0, 0.0, 1.0 / weight)

    def score(self) -> Tile:
        """The one score that would weigh as much as all that were added."""
        return self._peak.value + tile.log(tile.maximum(self._weight.value, 1.0))


def _narrow_type(keys: Ref, is_wanted: bool) -> DType | None:
    return keys.dtype if is_wanted and keys.dtype in (DType.FP16, DType.BF16) else None


def _attend_span(
    inputs: tuple[Ref, ...],
    span: Tile,
    head: Tile,
    part: Operand,
    parts: Operand,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    narrow: bool = False,
) -> Iterator[tuple[Position, _WeightedMean]]:
    """For each tile of a span's queries: its place, and its mean over one part of the keys."""
    q, keys, values, positions, starts, page_table = inputs
    _, heads, width, page_size = keys.shape
    # The query heads that share this key head are rows too, so they share its reads.
    group = evaluate(q.shape[1], {}) // evaluate(heads, {})
    first, end = (tile.astype(starts[span + i], DType.INT64) * group for i in (0, 1))
    for row in tile.loop(end, start=first):
        token, query_head = row // group, head * group + row % group
        e, d = tile.axis(width), tile.axis(width)
        query, position = widen(q[token, query_head, e]) * scale, positions[token]
        length = tile.astype(tile.max(position, row), DType.INT64) + 1
        mean = _WeightedMean(query, row, d, _narrow_type(keys, narrow))
        oldest = tile.astype(tile.min(position, row), DType.INT64) + 1 - window if window else 0
        skipped = tile.maximum(oldest, 0) // page_size
        blocks = (length + page_size - 1) // page_size - skipped
        start, stop = (skipped + blocks * i // parts for i in (part, part + 1))
        for block in tile.loop(stop, start=start, size=1):
            page, base = page_table[span, block], block * page_size
            for j in tile.loop(tile.minimum(length - base, page_size)):
                scores = mean.scores(keys[page, head, e, j], e)
                if softcap:
                    scores = softcap * tile.tanh(scores / softcap)
                age = position - tile.astype(base, DType.INT32) - tile.astype(j, DType.INT32)
                is_seen = (age >= 0) & (age < window) if window else age >= 0
                mean.add(mean.hide(scores, is_seen), values[page, head, j, d], j)
        yield (token, query_head, d), mean


@tile.kernel
def paged_attention(out: Ref, *inputs: Ref, **options: Any) -> None:
    """The inputs are q, keys, values, positions, starts and the page table."""
    for span, head in tile.grid(inputs[-1].shape[0], inputs[1].shape[1], scalars=2):
        for at, mean in _attend_span(inputs, span, head, 0, 1, **options):
            out[at] = mean.result()


def _parts(page_table: Ref, heads: int, busy_groups: int) -> Tile:
    """Few spans leave a GPU idle, unless each one's keys are split among several groups."""
    tasks = tile.maximum(tile.astype(page_table.shape[0] * heads, DType.INT64), 1)
    return tile.minimum(tile.maximum(busy_groups // tasks, 1), _MOST_PARTS)


@tile.kernel
def attention_parts(out: Ref, *inputs: Ref, heads: int, busy_groups: int, **options: Any) -> None:
    """out[part, token, head] is a mean over one part of the keys, and then that part's score."""
    parts = _parts(inputs[-1], heads, busy_groups)
    for span, head, part in tile.grid(inputs[-1].shape[0], heads, parts, scalars=3):
        for (token, query_head, d), mean in _attend_span(
            inputs, span, head, part, parts, **options
        ):
            out[part, token, query_head, d] = mean.result()
            out[part, token, query_head, out.shape[3] - 1] = mean.score()


@tile.kernel
def merge_parts(out: Ref, parts: Ref, page_table: Ref, *, heads: int, busy_groups: int) -> None:
    for token, head in tile.grid(*out.shape[:2], scalars=2):
        d, part = tile.axis(out.shape[2]), tile.axis(_parts(page_table, heads, busy_groups))
        scores = parts[part, token, head, out.shape[2]]
        weights = tile.exp(scores - tile.max(scores, part))
        total = tile.sum(weights * parts[part, token, head, d], part)
        out[token, head, d] = total / tile.sum(weights, part)


def _split_keys(busy_groups: int, q: Node, keys: Node, *others: Node, **options: Any) -> Node:
    builder, (tokens, query_heads, width) = q.builder, q.shape
    settings = {**options, "heads": keys.shape[1], "busy_groups": busy_groups}
    means = TensorType((_MOST_PARTS, tokens, query_heads, width + 1), plain_dtype(q.dtype).compute)
    (parts,) = builder.custom("attention_parts", [q, keys, *others], [means], settings)
    return builder.custom("merge_parts", [parts, others[-1]], [q.type], settings)[0]


def _paged_attention(context: ExecutionContext, precision: Precision) -> Implementation:
    busy_groups = context.device.target.blocking.busy_groups
    if busy_groups:
        return Decomposition(partial(_split_keys, busy_groups))
    return Kernel(paged_attention, streams=(0,), writes_rows=True)


@tile.kernel
def attention(
    out: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    mask: Ref | None = None,
    *,
    scale: float,
    causal: bool,
    narrow: bool = False,
) -> None:
    for *batch, i in tile.grid(*out.shape[:-1], scalars=len(out.shape) - 2):
        e, d = tile.axis(q.shape[-1]), tile.axis(v.shape[-1])
        mean = _WeightedMean(widen(q.matrix(batch)[i, e]) * scale, i, d, _narrow_type(k, narrow))
        length = tile.minimum(tile.max(i, i) + 1, k.shape[-2]) if causal else k.shape[-2]
        for j in tile.loop(length):
            scores = mean.scores(k.matrix(batch)[j, e], e)
            if mask is not None:
                entry = mask.broadcast((*batch, i, j))
                is_flag = entry.dtype is DType.BOOL
                scores = mean.hide(scores, entry) if is_flag else scores + widen(entry)
            mean.add(mean.hide(scores, j <= i) if causal else scores, v.matrix(batch)[j, d], j)
        out[(*batch, i, d)] = mean.result()


@tile.kernel
def write_pages(pages: Ref, rows: Ref, slots: Ref, *, transposed: bool) -> None:
    page_size = pages.shape[3 if transposed else 2]
    for token, head in tile.grid(*rows.shape[:2]):
        d = tile.axis(rows.shape[2])
        page, place = slots[token] // page_size, slots[token] % page_size
        pages[(page, head, d, place) if transposed else (page, head, place, d)] = rows[
            token, head, d
        ]


def _rope(at: Position, result: TensorType, x: Ref, cos: Ref, sin: Ref) -> Tile:
    (token, head, d), half = at, cos.shape[1]
    own, partner = widen(x[token, head, d]), widen(x[token, head, (d + half) % (2 * half)])
    turned = where(d < half, -partner, partner)
    return own * widen(cos[token, d % half]) + turned * widen(sin[token, d % half])


IMPLEMENTATIONS: dict[str, Implementation] = {
    "attention_parts": Kernel(attention_parts, streams=(0,), takes_epilogue=False),
    "merge_parts": Kernel(merge_parts, writes_rows=True),
    "attention": Kernel(attention, streams=(0,), writes_rows=True),
    "write_pages": Kernel(write_pages, streams=(1,), takes_epilogue=False, updates=0),
    "rope": Element(_rope),
}
FACTORIES = {"paged_attention": _paged_attention}
