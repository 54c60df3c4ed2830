"""Attention over a paged cache, and two ways of sharing a few long requests among many cores."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, TensorType, evaluate, plain_dtype
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library.attention import Summary, WeightedMean, below
from tilework.ops.library.heads import capped, hide, narrowed
from tilework.ops.library.pages import CodedPages, holds_codes, rough_exp, round_to_codes
from tilework.ops.registry import Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Ref, Tile, where, widen

# A thread's tiles of this many queries stay in the first cache, beside a page.
_ROWS = 48
# Threads share out a request's pages in runs of this length, in batches of so few tokens.
_RUN, _FEW_TOKENS = 4, 8
# The most parts that groups split one request's keys into.
_MOST_PARTS = 16


def _kept(x: Tile, *indices: Tile) -> Tile:
    """`x`, computed once. Plain arithmetic would be done again wherever it is used."""
    return tile.var(indices, x).value


class _Queries:
    """A tile of one span's queries that share a key head, and so share its reads.

    The inputs are q, keys, values, positions, starts and the page table.
    """

    def __init__(
        self,
        inputs: tuple[Ref, ...],
        span: Tile,
        head: Tile,
        row: Tile,
        *,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        narrow: bool = False,
    ) -> None:
        q, self._keys, self._values, positions, _, self._table = inputs
        self._span, self._head, self._row = span, head, row
        self._window, self._softcap, self._narrow = window, softcap, narrow
        self._page_size, group = self._keys.shape[3], _group(inputs)
        self.token, self.head = row // group, head * group + row % group
        self._e, self.d = tile.axis(q.shape[2]), tile.axis(q.shape[2])
        self._position = _kept(positions[self.token], row)
        self._length = tile.astype(tile.max(self._position, row), tile.INDEX) + 1
        earliest = tile.astype(tile.min(self._position, row), tile.INDEX)
        # The blocks of positions, a page each, of which some query sees something.
        self.first = tile.maximum(earliest + 1 - window if window else 0, 0) // self._page_size
        self.end = (self._length + self._page_size - 1) // self._page_size
        self._prepare(widen(q[self.token, self.head, self._e]) * scale)

    def _prepare(self, query: Tile) -> None:
        self._query = narrowed(query, self._keys.dtype, self._narrow)
        self.dtype = query.dtype

    def mean(self) -> WeightedMean:
        return WeightedMean(self._row, self.d, self.dtype)

    def add_page(self, mean: WeightedMean, block: Tile) -> None:
        page = self._table[self._span, block]
        for j in tile.loop(self._filled(block)):
            values = self._values[page, self._head, j, self.d]
            mean.add(self._scores(page, block, j), values, j, self._narrow)

    def summary(self, block: Tile) -> Summary:
        """It depends on no other page, so it has the same bits whichever thread computes it."""
        page, j = self._table[self._span, block], tile.axis(self._filled(block))
        scores = self._scores(page, block, j)
        peak = tile.max(scores, j)
        weights = tile.exp(below(peak, scores))
        total = tile.dot(weights, self._values[page, self._head, j, self.d], j)
        return Summary(peak, tile.sum(weights, j), total)

    def _filled(self, block: Tile) -> Tile:
        return tile.minimum(self._length - block * self._page_size, self._page_size)

    def _scores(self, page: Tile, block: Tile, j: Tile) -> Tile:
        scores = tile.dot(self._query, self._keys[page, self._head, self._e, j], self._e)
        return hide(capped(scores, self._softcap), self._sees(block, j))

    def _sees(self, block: Tile, j: Tile) -> Tile:
        last = self._position - tile.astype(block * self._page_size, DType.INT32)
        place = tile.astype(j, DType.INT32)
        return (place <= last) & (place > last - self._window) if self._window else place <= last


class _CodedQueries(_Queries):
    """For pages of integers. Queries and weights become 16-bit codes, so both dots are exact."""

    def _prepare(self, query: Tile) -> None:
        self._coded_keys = CodedPages(self._keys, transposed=True)
        self._coded_values = CodedPages(self._values, transposed=False)
        self.dtype, row, e = DType.FP32, self._row, self._e
        query = _kept(tile.astype(query, self.dtype), row, e)
        self._scale = tile.maximum(tile.max(abs(query), e), 1e-30) / self._coded_keys.levels
        self._query = _kept(round_to_codes(query * (1.0 / self._scale)), row, e)

    def summary(self, block: Tile) -> Summary:
        keys, values, j = self._coded_keys, self._coded_values, tile.axis(self._page_size)
        at = self._table[self._span, block], self._head, j
        products = tile.dot(self._query, keys.codes(*at, self._e), self._e)
        scores = capped(products * tile.exp(keys.log_scale(*at)) * self._scale, self._softcap)
        # Each weight takes in its value's scale, before the largest is made the largest code.
        log_scale = _kept(values.log_scale(*at), j)
        scores = _kept(hide(scores + log_scale, self._sees(block, j)), self._row, j)
        peak = tile.max(scores, j)
        weights = _kept(rough_exp(below(peak, scores), values.levels), self._row, j)
        weight = tile.sum(weights * tile.exp(-values.log_scale(*at, broken=0.0)), j)
        total = tile.dot(round_to_codes(weights), values.codes(*at, self.d), j)
        return Summary(peak, weight, total)


def _group(inputs: tuple[Ref, ...]) -> int:
    q, keys, *_ = inputs
    return evaluate(q.shape[1], {}) // evaluate(keys.shape[1], {})


def _tiles(
    inputs: tuple[Ref, ...], span: Tile, head: Tile, rows: int | None, options: dict[str, Any]
) -> Iterator[_Queries]:
    _, keys, _, _, starts, _ = inputs
    kind = _CodedQueries if holds_codes(keys) else _Queries
    first, end = (tile.astype(starts[span + i], tile.INDEX) * _group(inputs) for i in (0, 1))
    for row in tile.loop(end, start=first, size=rows):
        yield kind(inputs, span, head, row, **options)


# Threads. Pages' summaries are merged in order, so sharing them out changes no bit.


def _shares_pages(inputs: tuple[Ref, ...], busy_tasks: int) -> Tile:
    q, keys, *_, page_table = inputs
    tasks = tile.astype(page_table.shape[0] * keys.shape[1], tile.INDEX)
    is_long = tile.astype(page_table.shape[1], tile.INDEX) > _RUN
    return (tasks < busy_tasks) & (tile.astype(q.shape[0], tile.INDEX) <= _FEW_TOKENS) & is_long


@tile.kernel
def page_summaries(out: Ref, *inputs: Ref, busy_tasks: int, **options: Any) -> None:
    """out[block, token, head] is a total, its peak and its weight, if pages are shared out."""
    (spans, blocks), width = inputs[-1].shape, inputs[0].shape[2]
    runs = where(_shares_pages(inputs, busy_tasks), (blocks + _RUN - 1) // _RUN, 0)
    for span, run, head in tile.grid(spans, runs, inputs[1].shape[1], scalars=3):
        for queries in _tiles(inputs, span, head, _ROWS, options):
            first = tile.maximum(queries.first, run * _RUN)
            end = tile.minimum(queries.end, (run + 1) * _RUN)
            for block in tile.loop(end, start=first, size=1):
                places = width, width + 1, queries.d
                for place, x in zip(places, queries.summary(block), strict=True):
                    out[block, queries.token, queries.head, place] = x


@tile.kernel
def attend_pages(out: Ref, *inputs: Ref, busy_tasks: int = 0, **options: Any) -> None:
    """With `busy_tasks`, the last input is what `page_summaries` gave."""
    inputs, summaries, width = inputs[:6], inputs[-1], out.shape[2]
    for span, head in tile.grid(inputs[-1].shape[0], inputs[1].shape[1], scalars=2):
        is_shared = _shares_pages(inputs, busy_tasks)
        for queries in _tiles(inputs, span, head, _ROWS, options):
            mean, at = queries.mean(), (queries.token, queries.head)
            for block in tile.loop(queries.end, start=queries.first, size=1):
                with tile.when(~is_shared):
                    mean.merge(queries.summary(block))
                if busy_tasks:
                    with tile.when(is_shared):
                        parts = (summaries[(block, *at, x)] for x in (width, width + 1, queries.d))
                        mean.merge(Summary(*(tile.astype(x, queries.dtype) for x in parts)))
            out[(*at, queries.d)] = mean.result()


def _on_threads(busy_tasks: int, q: Node, keys: Node, *others: Node, **options: Any) -> Node:
    builder, inputs, (_, query_heads, width) = q.builder, [q, keys, *others], q.shape
    if evaluate(keys.shape[1], {}) < busy_tasks:
        options["busy_tasks"] = busy_tasks
        shape = others[-1].shape[1], _FEW_TOKENS, query_heads, width + 2
        summaries = TensorType(shape, plain_dtype(q.dtype).compute)
        inputs += builder.custom("page_summaries", inputs, [summaries], options)
    return builder.custom("attend_pages", inputs, [q.type], options)[0]


# Groups of threads. They accumulate in place, as a matrix unit likes, so parts do change bits.


def _parts(page_table: Ref, heads: int, busy_groups: int) -> Tile:
    """Few spans leave a GPU idle, unless each one's keys are split among several groups."""
    tasks = tile.maximum(tile.astype(page_table.shape[0] * heads, DType.INT64), 1)
    return tile.minimum(tile.maximum(busy_groups // tasks, 1), _MOST_PARTS)


@tile.kernel
def attention_parts(out: Ref, *inputs: Ref, heads: int, busy_groups: int, **options: Any) -> None:
    """out[part, token, head] is a mean over one part of the keys, and then that part's score."""
    q, keys, values, *others = inputs
    if holds_codes(keys):
        keys, values = CodedPages(keys, True).decoded(), CodedPages(values, False).decoded()
    inputs, parts = (q, keys, values, *others), _parts(inputs[-1], heads, busy_groups)
    for span, head, part in tile.grid(inputs[-1].shape[0], heads, parts, scalars=3):
        for queries in _tiles(inputs, span, head, None, options):
            mean, blocks = queries.mean(), queries.end - queries.first
            first, end = (queries.first + blocks * i // parts for i in (part, part + 1))
            for block in tile.loop(end, start=first, size=1):
                queries.add_page(mean, block)
            out[part, queries.token, queries.head, queries.d] = mean.result()
            out[part, queries.token, queries.head, out.shape[3] - 1] = mean.score()


@tile.kernel
def merge_parts(out: Ref, parts: Ref, page_table: Ref, *, heads: int, busy_groups: int) -> None:
    for token, head in tile.grid(*out.shape[:2], scalars=2):
        d, part = tile.axis(out.shape[2]), tile.axis(_parts(page_table, heads, busy_groups))
        scores = parts[part, token, head, out.shape[2]]
        weights = tile.exp(scores - tile.max(scores, part))
        total = tile.sum(weights * parts[part, token, head, d], part)
        out[token, head, d] = total / tile.sum(weights, part)


def _on_groups(busy_groups: int, q: Node, keys: Node, *others: Node, **options: Any) -> Node:
    builder, (tokens, query_heads, width) = q.builder, q.shape
    settings = {**options, "heads": keys.shape[1], "busy_groups": busy_groups}
    means = TensorType((_MOST_PARTS, tokens, query_heads, width + 1), plain_dtype(q.dtype).compute)
    (parts,) = builder.custom("attention_parts", [q, keys, *others], [means], settings)
    return builder.custom("merge_parts", [parts, others[-1]], [q.type], settings)[0]


def _paged_attention(context: ExecutionContext, precision: Precision) -> Implementation:
    blocking = context.device.target.blocking
    if blocking.busy_groups:
        return Decomposition(partial(_on_groups, blocking.busy_groups))
    # Tasks differ in length, so each thread needs several.
    busy_tasks = 4 * blocking.product.tasks if blocking.product else 0
    return Decomposition(partial(_on_threads, busy_tasks))


IMPLEMENTATIONS: dict[str, Implementation] = {
    "page_summaries": Kernel(page_summaries, takes_epilogue=False),
    "attend_pages": Kernel(attend_pages, streams=(0,), writes_rows=True),
    "attention_parts": Kernel(attention_parts, streams=(0,), takes_epilogue=False),
    "merge_parts": Kernel(merge_parts, writes_rows=True),
}
FACTORIES = {"paged_attention": _paged_attention}
