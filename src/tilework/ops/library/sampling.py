"""Choosing a token from its logits."""

from tilework import tile
from tilework.dtypes import DType
from tilework.ops.implementation import Implementation, Kernel
from tilework.ops.library.random import threefry, words
from tilework.ops.library.reductions import index_if_equal
from tilework.tile import Ref, Tile, astype, where

INT32, UINT32, FP32 = DType.INT32, DType.UINT32, DType.FP32


@tile.kernel
def sample(
    out: Ref, logits: Ref, temperature: Ref, top_k: Ref, top_p: Ref, seeds: Ref, positions: Ref
) -> None:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    for (row,) in tile.grid(logits.shape[0], scalars=1):
        token = tile.axis(logits.shape[1])
        x = astype(logits[row, token], FP32)
        peak = tile.max(x, token)
        choice = tile.var((), _first(x, peak, token))
        with tile.when(temperature[row] > 0.0):
            # The bits of floats that are not negative are in the floats' order.
            gap = tile.bitcast(abs(peak - x), INT32)
            scaled = (x - peak) / temperature[row]
            cutoff = tile.var((), astype(INT32.max, INT32))
            with tile.when(top_k[row] > 0):
                cutoff.value = _least_cutoff(gap, astype(1, INT32), top_k[row], token)
            with tile.when(top_p[row] < 1.0):
                mass = where(gap <= cutoff.value, tile.exp(scaled), 0.0)
                cutoff.value = _least_cutoff(gap, mass, top_p[row] * tile.sum(mass, token), token)
            noise = _gumbel(seeds[row], positions[row], token)
            scores = where(gap <= cutoff.value, scaled + noise, FP32.min)
            choice.value = _first(scores, tile.max(scores, token), token)
        out[row] = choice.value


def _first(x: Tile, peak: Tile, token: Tile) -> Tile:
    return tile.min(index_if_equal(peak, x, astype(token, INT32)), token)


def _least_cutoff(gap: Tile, weight: Tile, needed: Tile, token: Tile) -> Tile:
    """The least gap within which the weights come to `needed`, found a bit at a time."""
    cutoff = tile.var((), astype(INT32.max, INT32))
    for step in tile.loop(31, size=1):
        lower = cutoff.value - astype(1 << 30 - step, INT32)
        is_enough = tile.sum(where(gap <= lower, weight, 0), token) >= needed
        cutoff.value = where(is_enough, lower, cutoff.value)
    return cutoff.value


def _gumbel(seed: Tile, position: Tile, token: Tile) -> Tile:
    """Noise that depends on these three alone, so neither on batches nor on threads."""
    bits, _ = threefry(words(seed), (astype(token, UINT32), astype(position, UINT32)))
    uniform = (astype(astype(bits >> 9, INT32), FP32) + 0.5) * 2.0**-23
    return -tile.log(-tile.log(uniform))


IMPLEMENTATIONS: dict[str, Implementation] = {"sample": Kernel(sample)}
