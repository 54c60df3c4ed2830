"""Flash attention, over a paged cache or over whole tensors, and what feeds it."""

import math

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import TensorType, evaluate
from tilework.ops.implementation import Element, Implementation, Kernel
from tilework.tile import Position, Ref, Tile, where, widen


class _WeightedMean:
    """The mean of values under the softmax of their scores, which arrive a block at a time.

    A block that a row cannot see leaves that row's bits as they were.
    """

    def __init__(self, rows: Tile, columns: Tile, dtype: DType) -> None:
        self._peak = tile.var((rows,), tile.astype(-math.inf, dtype))
        self._weight = tile.var((rows,), tile.astype(0, dtype))
        self._total = tile.var((rows, columns), tile.astype(0, dtype))

    def add(self, scores: Tile, values: Tile, over: Tile) -> None:
        peak = tile.maximum(self._peak.value, tile.max(scores, over))
        origin = where(peak == -math.inf, 0.0, peak)
        weights, decay = tile.exp(scores - origin), tile.exp(self._peak.value - origin)
        self._weight.value = self._weight.value * decay + tile.sum(weights, over)
        self._peak.value = peak
        self._total.value = tile.dot(weights, values, over, start=self._total.value * decay)

    def result(self) -> Tile:
        """Zeros, for a row that saw nothing."""
        weight = self._weight.value
        return self._total.value * where(weight == 0.0, 0.0, 1.0 / weight)


@tile.kernel
def paged_attention(
    out: Ref,
    q: Ref,
    keys: Ref,
    values: Ref,
    positions: Ref,
    starts: Ref,
    page_table: Ref,
    *,
    scale: float,
) -> None:
    _, heads, width, page_size = keys.shape
    group = evaluate(q.shape[1], {}) // evaluate(heads, {})
    for span, head in tile.grid(page_table.shape[0], heads, scalars=2):
        # The query heads that share this key head are rows too, so they share its reads.
        first, end = (tile.astype(starts[span + i], DType.INT64) * group for i in (0, 1))
        for row in tile.loop(end, start=first):
            token, query_head = row // group, head * group + row % group
            e, d = tile.axis(width), tile.axis(width)
            query, position = widen(q[token, query_head, e]) * scale, positions[token]
            length = tile.astype(tile.max(position, row), DType.INT64) + 1
            mean = _WeightedMean(row, d, query.dtype)
            for block in tile.loop((length + page_size - 1) // page_size, size=1):
                page, base = page_table[span, block], block * page_size
                j = tile.axis(tile.minimum(length - base, page_size))
                scores = tile.dot(query, keys[page, head, e, j], e)
                is_seen = tile.astype(j, DType.INT32) <= position - tile.astype(base, DType.INT32)
                mean.add(where(is_seen, scores, -math.inf), values[page, head, j, d], j)
            out[token, query_head, d] = mean.result()


@tile.kernel
def attention(
    out: Ref, q: Ref, k: Ref, v: Ref, mask: Ref | None = None, *, scale: float, causal: bool
) -> None:
    for *batch, i in tile.grid(*out.shape[:-1], scalars=len(out.shape) - 2):
        e, d = tile.axis(q.shape[-1]), tile.axis(v.shape[-1])
        query = widen(q.matrix(batch)[i, e]) * scale
        mean = _WeightedMean(i, d, query.dtype)
        for j in tile.loop(
            tile.minimum(tile.max(i, i) + 1, k.shape[-2]) if causal else k.shape[-2]
        ):
            scores = tile.dot(query, k.matrix(batch)[j, e], e)
            if mask is not None:
                entry = mask.broadcast((*batch, i, j))
                is_flag = entry.dtype is DType.BOOL
                scores = where(entry, scores, -math.inf) if is_flag else scores + widen(entry)
            mean.add(
                where(j <= i, scores, -math.inf) if causal else scores, v.matrix(batch)[j, d], j
            )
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
    "paged_attention": Kernel(paged_attention, streams=(0,), writes_rows=True),
    "attention": Kernel(attention, streams=(0,), writes_rows=True),
    "write_pages": Kernel(write_pages, streams=(1,), takes_epilogue=False, updates=0),
    "rope": Element(_rope),
}
