"""Flash attention over whole tensors, the running softmax that it shares with pages, and RoPE."""

from typing import NamedTuple

from tilework import tile
from tilework.dtypes import DType, ElementType
from tilework.ir import TensorType, plain_dtype
from tilework.ops.implementation import Element, Implementation, Kernel
from tilework.tile import Position, Ref, Tile, where, widen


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


class Summary(NamedTuple):
    """A block of values under their softmax weights, in units of the peak score's weight."""

    peak: Tile
    weight: Tile
    total: Tile


class WeightedMean:
    """The mean of values under the softmax of their scores, which arrive a block at a time.

    A block that a row cannot see leaves that row's bits as they were.
    """

    def __init__(self, rows: Tile, columns: Tile, dtype: DType) -> None:
        self._peak = tile.var((rows,), tile.astype(dtype.min, dtype))
        self._weight = tile.var((rows,), tile.astype(0, dtype))
        self._total = tile.var((rows, columns), tile.astype(0, dtype))

    def add(self, scores: Tile, values: Tile, over: Tile, narrow: bool) -> None:
        peak = tile.maximum(self._peak.value, tile.max(scores, over))
        weights, decay = (tile.exp(below(peak, x)) for x in (scores, self._peak.value))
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

    def result(self) -> Tile:
        """Zeros, for a row that saw nothing."""
        weight = self._weight.value
        return self._total.value * where(weight == 0.0, 0.0, 1.0 / weight)

    def score(self) -> Tile:
        """The one score that would weigh as much as all that were added."""
        weight = self._weight.value
        return self._peak.value + tile.log(where(weight == 0.0, 1.0, weight))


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
        query = widen(q.matrix(batch)[i, e]) * scale
        mean, query = WeightedMean(i, d, query.dtype), narrowed(query, k.dtype, narrow)
        length = tile.minimum(tile.max(i, i) + 1, k.shape[-2]) if causal else k.shape[-2]
        for j in tile.loop(length):
            scores = tile.dot(query, k.matrix(batch)[j, e], e)
            if mask is not None:
                entry = mask.broadcast((*batch, i, j))
                is_flag = entry.dtype is DType.BOOL
                scores = hide(scores, entry) if is_flag else scores + widen(entry)
            mean.add(hide(scores, j <= i) if causal else scores, v.matrix(batch)[j, d], j, narrow)
        out[(*batch, i, d)] = mean.result()


def _rope(at: Position, result: TensorType, x: Ref, cos: Ref, sin: Ref) -> Tile:
    (token, head, d), half = at, cos.shape[1]
    own, partner = widen(x[token, head, d]), widen(x[token, head, (d + half) % (2 * half)])
    turned = where(d < half, -partner, partner)
    rotated = own * widen(cos[token, d % half]) + turned * widen(sin[token, d % half])
    return rotated if 2 * half == x.shape[2] else where(d < 2 * half, rotated, own)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "attention": Kernel(attention, streams=(0,), writes_rows=True),
    "rope": Element(_rope),
}
