"""Flash attention, the running softmax that it shares with pages, and RoPE."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tilework import tile
from tilework.dtypes import DType, ElementType
from tilework.ir import Shape, TensorType, plain_dtype
from tilework.ops.implementation import Element, Implementation, Kernel
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, where, widen
from tilework.tile.refs import ComputedRef
from tilework.tile.tracer import Operand

# Gives the scores after their masks, from the scores and the keys' index.
Masking: TypeAlias = Callable[[Tile, Tile], Tile]
# What a mask does. `None` adds floats to the scores, or hides a key where a flag is false.
# A pair replaces the score by its number, wherever the mask has its flag.
MaskStep: TypeAlias = tuple[bool, float] | None


def hide(scores: Tile, is_seen: Tile) -> Tile:
    """A finite score hides a key, since some GPUs assume that infinity never occurs."""
    return where(is_seen, scores, scores.dtype.min)


def below(peak: Tile, scores: Tile) -> Tile:
    """The scores less their peak. Hidden ones stay hidden, even if the peak is one of them."""
    return scores - where(peak == peak.dtype.min, 0.0, peak)


def narrowed(x: Tile, other: ElementType, is_wanted: bool) -> Tile:
    """A factor rounded to the type of the one that it meets, as a matrix unit needs."""
    is_narrow = other is DType.FP16 or other is DType.BF16
    return tile.astype(x, plain_dtype(other)) if is_wanted and is_narrow else x


def _rough_bf16(x: Tile) -> Tile:
    """Ties round away from zero, which takes half the instructions of a cast."""
    if x.dtype is DType.BF16:
        return x
    bits = tile.bitcast(widen(x), DType.UINT32) + 0x8000
    return tile.bitcast(tile.astype(bits >> 16, DType.UINT16), DType.BF16)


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
            weights = tile.var((self._rows, over), _rough_bf16(weights)).value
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

    def score(self) -> Tile:
        """The one score that would weigh as much as all that were added."""
        weight = self._weight.value
        return self._peak.value + tile.log(where(weight == 0.0, 1.0, weight))


class _Head(NamedTuple):
    """One head's q[L, D], k[S, D] and v[S, E]."""

    q: Ref
    k: Ref
    v: Ref
    scale: float
    # Whether the left factors are rounded to the right ones' type, and whether all are to BF16.
    narrow: bool
    rough: bool

    def attend(
        self, i: Tile, keys: Operand, masked: Masking, hides: bool = False
    ) -> tuple[WeightedMean, Tile]:
        """The queries `i` over so many keys, and the axis of E."""
        q, k, v, scale, narrow, rough = self
        e, d = tile.axis(q.shape[-1]), tile.axis(v.shape[-1])
        query = widen(q[i, e]) * scale
        mean, rough = WeightedMean(i, d, query.dtype, hides), rough and query.dtype is DType.FP32
        factor = _rough_bf16 if rough else lambda x: x
        query = factor(narrowed(query, k.dtype, narrow))
        for j in tile.loop(keys):
            scores = masked(tile.dot(query, factor(k[j, e]), e), j)
            mean.add(scores, factor(v[j, d]), j, narrow, rough)
        return mean, d


def _masked(scores: Tile, entry: Tile, step: MaskStep) -> Tile:
    if step is None:
        return hide(scores, entry) if entry.dtype is DType.BOOL else scores + widen(entry)
    flag, fill = step
    return where(entry, fill, scores) if flag else where(entry, scores, fill)


def _seen(scores: Tile) -> Tile:
    """The lowest number would pass for a hidden key. Softmax weighs a row of them equally."""
    lowest = tile.astype(scores.dtype.min, scores.dtype)
    return where(scores == lowest, tile.nextafter(lowest, 0.0), scores)


@tile.kernel
def attention(
    out: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    *masks: Ref,
    scale: float,
    causal: bool = False,
    steps: Sequence[MaskStep] = (None,),
    undefined: str | None = None,
    order: tuple[int, ...] | None = None,
    shape: Shape = (),
    narrow: bool = False,
    rough: bool = False,
) -> None:
    """`out` is the result itself, or becomes one of `shape` when its axes are put in `order`.

    A row that sees no key gives zeros, and one that meets a NaN gives NaN, unless `undefined` makes
    both "zero" or both "nan".
    """
    masking = list(zip(masks, steps, strict=False))
    has_flags = any(mask.dtype is DType.BOOL and not step for mask, step in masking)

    def masked(scores: Tile, j: Tile) -> Tile:
        for mask, step in masking:
            scores = _masked(scores, mask.broadcast((*batch, i, j)), step)
        if not causal:
            return scores
        return hide(_seen(scores) if masks and not has_flags else scores, j <= i)

    out = out.permute(order).reshape(shape) if order else out
    for *batch, i in tile.grid(*out.shape[:-1], scalars=len(out.shape) - 2):
        keys = tile.astype(k.shape[-2], tile.INDEX)
        keys = tile.minimum(tile.max(i, i) + 1, keys) if causal else keys
        head = _Head(q.matrix(batch), k.matrix(batch), v.matrix(batch), scale, narrow, rough)
        mean, d = head.attend(i, keys, masked, hides=causal or has_flags)
        unseen = where(keys > 0, math.nan, 0.0) if undefined == "nan" else 0.0
        out[(*batch, i, d)] = mean.guarded_result() if undefined == "zero" else mean.result(unseen)


@tile.kernel
def ragged_attention(
    out: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    query_starts: Ref,
    starts: Ref,
    bias: Ref | None = None,
    *,
    scale: float,
    narrow: bool = False,
    rough: bool = False,
) -> None:
    """Tiles count from a text's start, so its bits depend on no other text."""

    def masked(scores: Tile, j: Tile) -> Tile:
        if bias is None:
            return scores
        return scores + widen(bias.checked()[h, j + (bias.shape[1] // 2 - i)])

    for text, h in tile.grid(starts.shape[0] - 1, q.shape[1], scalars=2):
        (first, queries), (start, keys) = (_span(x, text) for x in (query_starts, starts))
        head = _Head(
            _from(q, first, h), _from(k, start, h), _from(v, start, h), scale, narrow, rough
        )
        for i in tile.loop(queries):
            mean, d = head.attend(i, keys, masked)
            out[first + i, h, d] = mean.result()


def _span(starts: Ref, text: Tile) -> tuple[Tile, Tile]:
    """A text's first token, and its length."""
    start, end = (tile.astype(starts[text + i], tile.INDEX) for i in (0, 1))
    return start, end - start


def _from(x: Ref, start: Tile, head: Tile) -> Ref:
    """One head's rows of x[T, H, D], from `start` on."""
    return ComputedRef(x.shape[::2], x.dtype, lambda at: x[start + at[0], head, at[1]])


def _rope(at: Position, result: TensorType, x: Ref, cos: Ref, sin: Ref) -> Tile:
    (token, head, d), half = at, cos.shape[1]
    own, partner = widen(x[token, head, d]), widen(x[token, head, (d + half) % (2 * half)])
    turned = where(d < half, -partner, partner)
    rotated = own * widen(cos[token, d % half]) + turned * widen(sin[token, d % half])
    return rotated if 2 * half == x.shape[2] else where(d < 2 * half, rotated, own)


def _entry(source: tile.Source, context: ExecutionContext, precision: Precision) -> Kernel:
    has_dot = any(each.lhs is DType.BF16 for each in context.device.target.dot_instructions)
    rough = has_dot and precision in (Precision.BF16, Precision.INT8)
    return Kernel(source, streams=(0,), writes_rows=True, options={"rough": rough})


IMPLEMENTATIONS: dict[str, Implementation] = {"rope": Element(_rope)}
FACTORIES: dict[str, Factory] = {
    "attention": partial(_entry, attention),
    "permuted_attention": partial(_entry, attention),
    "ragged_attention": partial(_entry, ragged_attention),
}
