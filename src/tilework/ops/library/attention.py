"""Flash attention, the running softmax that it shares with pages, and RoPE."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, Shape, TensorType, definition
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel, call
from tilework.ops.library.bundles import bundled, unbundled
from tilework.ops.library.heads import (
    HEADS,
    BatchedHead,
    Head,
    RaggedHead,
    Scoring,
    narrowed,
    rough_bf16,
)
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, where, widen
from tilework.tile.tracer import Operand


def below(peak: Tile, scores: Tile) -> Tile:
    """The scores less their peak. Hidden ones stay hidden, even if the peak is one of them."""
    return scores - where(peak == peak.dtype.min, 0.0, peak)


class Summary(NamedTuple):
    """A block of values under their softmax weights, in units of the peak score's weight."""

    peak: Tile
    weight: Tile
    total: Tile


class WeightedMean:
    """The mean of values under the softmax of their scores, which arrive a block at a time.

    A block that a row cannot see leaves that row's bits as they were. Unless it `hides` keys, the
    lowest number is a score like any other.
    """

    def __init__(self, rows: Tile, columns: Tile, dtype: DType, hides: bool = True) -> None:
        self._rows, self._hides = rows, hides
        self._peak = tile.var((rows,), tile.astype(dtype.min, dtype))
        self._weight = tile.var((rows,), tile.astype(0, dtype))
        self._total = tile.var((rows, columns), tile.astype(0, dtype))

    def add(
        self, scores: Tile, values: Tile, over: Tile, narrow: bool, rough: bool = False
    ) -> None:
        peak = tile.maximum(self._peak.value, tile.max(scores, over))
        powers = (below(peak, x) if self._hides else x - peak for x in (scores, self._peak.value))
        weights, decay = map(tile.rough_exp if rough else tile.exp, powers)
        if rough:
            # The sum takes the same rounded weights as the dot, from half as much memory.
            weights = tile.var((self._rows, over), rough_bf16(weights)).value
        self._weight.value = self._weight.value * decay + tile.sum(weights, over)
        self._peak.value = peak
        start = self._total.value * decay
        self._total.value = tile.dot(narrowed(weights, values.dtype, narrow), values, over, start)

    def merge(self, block: Summary) -> None:
        peak = tile.maximum(self._peak.value, block.peak)
        decay, gain = (tile.exp(x - peak) for x in (self._peak.value, block.peak))
        self._weight.value = self._weight.value * decay + block.weight * gain
        self._total.value = self._total.value * decay + block.total * gain
        self._peak.value = peak

    def result(self, unseen: Operand = 0.0) -> Tile:
        """A row that saw nothing has its zeros multiplied by `unseen`."""
        weight = self._weight.value
        return self._total.value * where(weight == 0.0, unseen, 1.0 / weight)

    def guarded_result(self) -> Tile:
        """Zeros for a row that has no softmax, whether it saw nothing or a NaN."""
        return where(self._weight.value > 0.0, self.result(), 0.0)

    def statistics(self) -> tuple[Tile, Tile]:
        """The peak score and its softmax weight, which is 0 in a row that saw nothing.

        Their logarithmic sum would lose that weight beside a mask's large number.
        """
        weight = self._weight.value
        return self._peak.value, where(weight == 0.0, 0.0, 1.0 / weight)

    def score(self) -> Tile:
        """The one score that would weigh as much as all that were added."""
        weight = self._weight.value
        return self._peak.value + tile.log(where(weight == 0.0, 1.0, weight))


def _attend(head: Head, i: Tile, statistics: Sequence[Ref]) -> tuple[WeightedMean, Tile]:
    """The queries `i` over their keys, and the axis of E. It fills the statistics, if any."""
    e, d = tile.axis(head.q.shape[-1]), tile.axis(head.v.shape[-1])
    query, mean = head.query(i, e), WeightedMean(i, d, head.dtype, head.hides)
    for j in head.keys_seen_by(i):
        scores = head.masked(head.scores(query, j, e), i, j)
        mean.add(scores, head.factor(head.v[j, d]), j, head.scoring.narrow, head.is_rough)
    for rows in map(head.of_queries, statistics):
        rows[i, 0], rows[i, 1] = mean.statistics()
    return mean, d


@tile.kernel
def attention(
    out: Ref,
    *operands: Ref,
    undefined: str | None = None,
    order: tuple[int, ...] | None = None,
    shape: Shape = (),
    shapes: Sequence[Shape] = (),
    **options: Any,
) -> None:
    """`out` is the result itself, or becomes one of `shape` when its axes are put in `order`.

    With `shapes`, it is a bundle of the result and its statistics. A row that sees no key gives
    zeros, and one that meets a NaN gives NaN, unless `undefined` makes both "zero" or both "nan".
    """
    out = out.permute(order).reshape(shape) if order else out
    out, *statistics = unbundled(out, shapes) if shapes else [out]
    for *batch, i in tile.grid(*out.shape[:-1], scalars=len(out.shape) - 2):
        head = BatchedHead((*batch,), operands, call(Scoring, options))
        mean, d = _attend(head, i, statistics)
        unseen = where(head.keys > 0, math.nan, 0.0) if undefined == "nan" else 0.0
        out[(*batch, i, d)] = mean.guarded_result() if undefined == "zero" else mean.result(unseen)


@tile.kernel
def ragged_attention(
    out: Ref, *operands: Ref, shapes: Sequence[Shape] = (), **options: Any
) -> None:
    out, *statistics = unbundled(out, shapes) if shapes else [out]
    # An encoder's many short texts go one after another, which keeps their rows in the cache.
    tasks, step = RaggedHead.tasks(out.shape, [x.shape for x in operands]), 1 if shapes else -1
    for task in tile.grid(*tasks[::step], scalars=2):
        head = RaggedHead(task[::step], operands, call(Scoring, options))
        for i in tile.loop(head.queries):
            mean, d = _attend(head, i, statistics)
            head.of_queries(out)[i, d] = mean.result()


def _with_statistics(form: str, *operands: Node, **attributes: Any) -> list[Node]:
    rule: Any = definition(f"{form}_with_statistics").rule
    result, statistics = rule(*(x.type for x in operands), **attributes)
    shapes = result.shape, statistics.shape
    y, rows = bundled(f"bundled_{form}", operands, shapes, statistics.dtype, attributes)
    return [y.astype(result.dtype), rows]


def _rope(at: Position, result: TensorType, x: Ref, cos: Ref, sin: Ref) -> Tile:
    (token, head, d), half = at, cos.shape[1]
    own, partner = widen(x[token, head, d]), widen(x[token, head, (d + half) % (2 * half)])
    turned = where(d < half, -partner, partner)
    rotated = own * widen(cos[token, d % half]) + turned * widen(sin[token, d % half])
    return rotated if 2 * half == x.shape[2] else where(d < 2 * half, rotated, own)


def kernel_entry(kernel: Kernel, context: ExecutionContext, precision: Precision) -> Kernel:
    has_dot = any(each.lhs is DType.BF16 for each in context.device.target.dot_instructions)
    rough = has_dot and precision in (Precision.BF16, Precision.INT8)
    return replace(kernel, options={"rough": rough})


IMPLEMENTATIONS: dict[str, Implementation] = {
    "rope": Element(_rope),
    **{f"{form}_with_statistics": Decomposition(partial(_with_statistics, form)) for form in HEADS},
}
_KERNELS = {
    "attention": Kernel(attention, streams=(0,), writes_rows=True),
    "permuted_attention": Kernel(attention, streams=(0,), writes_rows=True),
    "ragged_attention": Kernel(ragged_attention, streams=(0,), writes_rows=True),
    "bundled_attention": Kernel(attention, takes_epilogue=False),
    "bundled_ragged_attention": Kernel(ragged_attention, takes_epilogue=False),
}
FACTORIES: dict[str, Factory] = {name: partial(kernel_entry, x) for name, x in _KERNELS.items()}
