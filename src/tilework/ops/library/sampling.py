"""Choosing a token from its logits."""

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, TensorType
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library.random import threefry, words
from tilework.tile import Ref, Tile, astype, where

INT32, UINT32, FP32 = DType.INT32, DType.UINT32, DType.FP32

# Noise is drawn for this many tokens at once, and only if one of them can win.
_BLOCK = 256
# No noise exceeds this, as it is made from 23 bits.
_MOST_NOISE = 16.7
_INFINITY_BITS = 0x7F800000


@tile.kernel
def penalize(
    logits: Ref,
    starts: Ref,
    tokens: Ref,
    counts: Ref,
    biases: Ref,
    repetition: Ref,
    presence: Ref,
    frequency: Ref,
) -> None:
    for (row,) in tile.grid(logits.shape[0], scalars=1):
        for entry in tile.loop(starts[row + 1], start=starts[row]):
            with tile.together():
                token, count = tokens[entry], counts[entry]
                x = logits[row, token] + biases[entry]
                repeated = where(x < 0.0, x * repetition[row], x / repetition[row])
                penalty = astype(count, FP32) * frequency[row] + presence[row]
                logits[row, token] = where(count < 0, x, repeated - where(count > 0, penalty, 0.0))


@tile.kernel
def mask_tokens(logits: Ref, starts: Ref, masks: Ref) -> None:
    vocabulary = logits.shape[1]
    for (row,) in tile.grid(logits.shape[0], scalars=1):
        length = where(starts[row] < 0, 0, astype(vocabulary, tile.INDEX))
        for word in tile.loop((length + 31) // 32, size=1):
            bits, first = masks[starts[row] + word], 32 * word
            for token in tile.loop(tile.minimum(first + 32, vocabulary), start=first, size=32):
                is_allowed = bits >> (astype(token, INT32) & 31) & 1 != 0
                logits[row, token] = where(is_allowed, logits[row, token], -float("inf"))


def _sample(
    logits: Node,
    temperature: Node,
    top_k: Node,
    top_p: Node,
    min_p: Node,
    seeds: Node,
    positions: Node,
) -> Node:
    builder, rows = logits.builder, logits.shape[0]
    settings = [logits, temperature, top_k, top_p, min_p]
    (bounds,) = builder.custom("sample_bounds", settings, [TensorType((rows, 2), INT32)])
    operands = [logits, bounds, temperature, seeds, positions]
    return builder.custom("sample_within", operands, [TensorType((rows,), INT32)])[0]


@tile.kernel
def sample_bounds(
    out: Ref, logits: Ref, temperature: Ref, top_k: Ref, top_p: Ref, min_p: Ref
) -> None:
    """The bits of a row's largest logit, and of the widest gap below it that a draw may have."""
    for (row,) in tile.grid(logits.shape[0], scalars=1):
        token = tile.axis(logits.shape[1])
        x = astype(logits[row, token], FP32)
        # On bits, since some GPUs assume that NaN and infinity never occur.
        peak = tile.max(where(_bits(x) > _INFINITY_BITS, FP32.max, x), token)

        # Stage 0 is top-k and stage 1 is top-p. One loop keeps the code, and its barriers, few.
        cutoff = tile.var((), astype(_INFINITY_BITS, INT32))
        first, last = where(top_k[row] > 0, 0, 1), where(top_p[row] < 1.0, 2, 1)
        for stage in tile.loop(where(temperature[row] > 0.0, last, 0), start=first, size=1):
            gap = _bits(peak - x)
            mass = where(stage == 0, 1.0, tile.exp((x - peak) / temperature[row]))
            mass = where(gap <= cutoff.value, mass, 0.0)
            needed = where(stage == 0, astype(top_k[row], FP32), top_p[row] * tile.sum(mass, token))
            cutoff.value = _least_cutoff(gap, mass, needed, cutoff.value, token)
        widest = where(min_p[row] > 0.0, _bits(tile.log(min_p[row]) * temperature[row]), INT32.max)
        out[row, 0], out[row, 1] = tile.bitcast(peak, INT32), tile.minimum(cutoff.value, widest)


@tile.kernel
def sample_within(
    out: Ref, logits: Ref, bounds: Ref, temperature: Ref, seeds: Ref, positions: Ref
) -> None:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    vocabulary = logits.shape[1]
    for (row,) in tile.grid(logits.shape[0], scalars=1):
        peak, cutoff = tile.bitcast(bounds[row, 0], FP32), bounds[row, 1]
        token = tile.axis(vocabulary)
        choice = tile.var((), _first(astype(logits[row, token], FP32) == peak, token))
        best = tile.var((), astype(FP32.min, FP32))
        length = where(temperature[row] > 0.0, astype(vocabulary, tile.INDEX), 0)
        for block in tile.loop(length, size=_BLOCK):
            below = astype(logits[row, block], FP32) - peak
            top = tile.max(below, block)
            can_win = top / temperature[row] + _MOST_NOISE > best.value
            with tile.when(can_win & (_bits(top) <= cutoff)):
                noisy = below / temperature[row] + _gumbel(seeds[row], positions[row], block)
                scores = where(_bits(below) <= cutoff, noisy, FP32.min)
                score = tile.max(scores, block)
                choice.value = where(
                    score > best.value, _first(scores == score, block), choice.value
                )
                best.value = tile.maximum(best.value, score)
        out[row] = where(_bits(peak) < _INFINITY_BITS - 1, choice.value, -1)


def _bits(x: Tile) -> Tile:
    """The magnitude's bits, which are in the magnitudes' order, with NaN last."""
    return tile.bitcast(x, INT32) & INT32.max


def _first(is_found: Tile, token: Tile) -> Tile:
    return tile.min(where(is_found, astype(token, INT32), INT32.max), token)


def _least_cutoff(gap: Tile, weight: Tile, needed: Tile, most: Tile, token: Tile) -> Tile:
    """The least gap, up to `most`, within which the weights come to `needed`.

    It lies from `low` to `high`. Each pass halves that range, and then moves the new end to the
    nearest gap that a token has, so that few passes are needed.
    """
    low, high = tile.var((), astype(0, INT32)), tile.var((), most)
    for _ in tile.loop(where(most > 0, 31, 0), size=1):
        with tile.when(low.value < high.value):
            middle = low.value + (high.value - low.value >> 1)
            is_enough = tile.sum(where(gap <= middle, weight, 0), token) >= needed
            # The nearest gap is the largest one below, or the largest negated one above.
            signed = where(is_enough, gap, -gap)
            nearest = tile.max(where((gap <= middle) == is_enough, signed, -INT32.max), token)
            high.value = where(is_enough, nearest, high.value)
            low.value = where(is_enough, low.value, -nearest)
    return high.value


def _gumbel(seed: Tile, position: Tile, token: Tile) -> Tile:
    """Noise that depends on these three alone, so neither on batches nor on threads."""
    bits, _ = threefry(words(seed), (astype(token, UINT32), astype(position, UINT32)))
    uniform = (astype(astype(bits >> 9, INT32), FP32) + 0.5) * 2.0**-23
    return -tile.log(-tile.log(uniform))


@tile.kernel
def score_tokens(out: Ref, logits: Ref, tokens: Ref, counts: Ref, *, most: int) -> None:
    vocabulary = logits.shape[1]
    for (row,) in tile.grid(logits.shape[0], scalars=1):
        # Not `minimum`, whose bound would be counted as the work of every run.
        wanted, limit = astype(counts[row], tile.INDEX), tile.minimum(vocabulary, most)
        count = where(wanted < limit, wanted, limit)
        for rank in tile.loop(1 + most, start=1 + tile.maximum(count, 0)):
            out[row, rank, tile.axis(2)] = 0.0
        own = tile.var((), astype(0, FP32))
        with tile.when(count >= 0):
            token = tile.axis(vocabulary)
            x = astype(logits[row, token], FP32)
            peak = tile.max(x, token)
            log_total = tile.log(tile.sum(tile.exp(x - peak), token))
            chosen = logits[row, tile.clamp(tokens[row], vocabulary)]
            own.value = astype(chosen, FP32) - peak - log_total
            value, index = tile.var((), peak), tile.var((), astype(-1, INT32))
            for rank in tile.loop(1 + count, start=1, size=1):
                is_tied = (x == value.value) & (astype(token, INT32) > index.value)
                is_left = (x < value.value) | is_tied
                largest = tile.max(where(is_left, x, -float("inf")), token)
                index.value, value.value = _first(is_left & (x == largest), token), largest
                out[row, rank, 0] = astype(index.value, FP32)
                out[row, rank, 1] = largest - peak - log_total
        out[row, 0, 0], out[row, 0, 1] = astype(tokens[row], FP32), own.value


IMPLEMENTATIONS: dict[str, Implementation] = {
    "penalize": Kernel(penalize, takes_epilogue=False, updates=0, may_copy=True),
    "mask_tokens": Kernel(mask_tokens, takes_epilogue=False, updates=0, may_copy=True),
    "sample": Decomposition(_sample),
    "sample_bounds": Kernel(sample_bounds, takes_epilogue=False),
    "sample_within": Kernel(sample_within),
    "score_tokens": Kernel(score_tokens, takes_epilogue=False),
}
