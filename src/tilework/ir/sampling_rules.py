"""Shape and type rules of the operations that choose tokens. Each takes logits[R, V]."""

from tilework.dtypes import DType
from tilework.ir.dims import Dim
from tilework.ir.rules import expect_dtype, expect_rank, expect_shape
from tilework.ir.values import TensorType

INT32, FP32 = DType.INT32, DType.FP32


def _expect_vectors(length: Dim, dtype: DType, **vectors: TensorType) -> None:
    for name, x in vectors.items():
        expect_dtype(name, x, dtype)
        expect_shape(name, x, (length,))


def _row_count(logits: TensorType) -> Dim:
    expect_rank("the logits", logits, 2)
    return logits.shape[0]


def penalize(
    logits: TensorType,
    starts: TensorType,
    tokens: TensorType,
    counts: TensorType,
    biases: TensorType,
    repetition: TensorType,
    presence: TensorType,
    frequency: TensorType,
) -> TensorType:
    """The logits, changed in row r at the distinct tokens from starts[r] to starts[r + 1]."""
    rows = _row_count(logits)
    expect_dtype("the logits", logits, FP32)
    expect_rank("tokens", tokens, 1)
    _expect_vectors(rows + 1, INT32, starts=starts)
    _expect_vectors(tokens.shape[0], INT32, tokens=tokens, counts=counts)
    _expect_vectors(tokens.shape[0], FP32, biases=biases)
    _expect_vectors(rows, FP32, repetition=repetition, presence=presence, frequency=frequency)
    return logits


def mask_tokens(logits: TensorType, starts: TensorType, masks: TensorType) -> TensorType:
    """The logits, with minus infinity for each token whose bit is clear in its row's mask."""
    _expect_vectors(_row_count(logits), INT32, starts=starts)
    expect_dtype("the logits", logits, FP32)
    expect_rank("masks", masks, 1)
    expect_dtype("masks", masks, INT32)
    return logits


def sample(
    logits: TensorType,
    temperature: TensorType,
    top_k: TensorType,
    top_p: TensorType,
    min_p: TensorType,
    seeds: TensorType,
    positions: TensorType,
) -> TensorType:
    """A token for each row, drawn with noise keyed on its seed and position."""
    rows = _row_count(logits)
    _expect_vectors(rows, FP32, temperature=temperature, top_p=top_p, min_p=min_p)
    _expect_vectors(rows, INT32, top_k=top_k, positions=positions)
    _expect_vectors(rows, DType.INT64, seeds=seeds)
    return TensorType((rows,), INT32)


def score_tokens(
    logits: TensorType, tokens: TensorType, counts: TensorType, *, most: int
) -> TensorType:
    """For each row, pairs of a token and its log-probability: the given one, then the likeliest."""
    rows = _row_count(logits)
    _expect_vectors(rows, INT32, tokens=tokens, counts=counts)
    return TensorType((rows, 1 + most, 2), FP32)
