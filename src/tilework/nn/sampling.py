"""From logits[R, V] to tokens. Every setting is a vector, with a value for each row."""

from tilework.tensor import zeros_like
from tilework.tensor.tensor import Tensor, apply


def penalize(
    logits: Tensor,
    starts: Tensor,
    tokens: Tensor,
    counts: Tensor,
    biases: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> Tensor:
    """The logits, changed in row r at the distinct `tokens` from starts[r] to starts[r + 1].

    A count says how often its token was generated. It is 0 for one that is only in the prompt, and
    -1 for one that is listed only for its bias.
    """
    penalties = repetition, presence, frequency
    return apply("penalize", logits, starts, tokens, counts, biases, *penalties)


def mask_tokens(logits: Tensor, starts: Tensor, masks: Tensor) -> Tensor:
    """The logits, with minus infinity for the tokens that a row's mask forbids.

    Row r allows token t if bit t % 32 of masks[starts[r] + t // 32] is set, or if starts[r] < 0.
    """
    return apply("mask_tokens", logits, starts, masks)


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
    min_p: Tensor | None = None,
) -> Tensor:
    """A token for each row, or -1 if the row holds a NaN or its largest logit is infinite."""
    min_p = zeros_like(top_p) if min_p is None else min_p
    return apply("sample", logits, temperature, top_k, top_p, min_p, seeds, positions)


def score_tokens(logits: Tensor, tokens: Tensor, counts: Tensor, *, most: int) -> Tensor:
    """[R, 1 + most, 2]: a token and its log-probability, for tokens[r] and the counts[r] likeliest.

    The rest is zero. A negative count leaves out even the given token's log-probability.
    """
    return apply("score_tokens", logits, tokens, counts, most=most)
