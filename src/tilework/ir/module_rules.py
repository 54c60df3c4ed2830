"""Shape and type rules of the neural-network operations, other than those on images."""

import math
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from itertools import islice
from typing import Any

from tilework.dtypes import DType
from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir.dims import Dim, exact_div, is_nonnegative
from tilework.ir.rules import (
    broadcast_shapes,
    create,
    expect_broadcast,
    expect_dtype,
    expect_floats,
    expect_integers,
    expect_rank,
    expect_shape,
    plain_dtype,
)
from tilework.ir.values import TensorType


def linear(x: TensorType, weight: TensorType, *, dtype: DType | None = None) -> TensorType:
    """x[..., K] @ weight[N, K].T"""
    expect_rank("x", x, 1, or_more=True)
    expect_rank("the weight", weight, 2)
    expect_floats("the weight", weight)
    expect_shape("the weight", weight, (weight.shape[0], x.shape[-1]))
    return create(shape=(*x.shape[:-1], weight.shape[0]), dtype=dtype or plain_dtype(x.dtype))


def embedding(table: TensorType, ids: TensorType, *, dtype: DType | None = None) -> TensorType:
    expect_rank("the table", table, 2)
    expect_integers("the ids", ids)
    return create(shape=(*ids.shape, table.shape[1]), dtype=dtype or plain_dtype(table.dtype))


def rms_norm(x: TensorType, weight: TensorType, *, eps: float) -> TensorType:
    expect_rank("x", x, 1, or_more=True)
    _expect_vectors(x.shape[-1], weight=weight)
    return x


def layer_norm(x: TensorType, weight: TensorType, bias: TensorType, *, eps: float) -> TensorType:
    expect_rank("x", x, 1, or_more=True)
    _expect_vectors(x.shape[-1], weight=weight, bias=bias)
    return x


def batch_norm(
    x: TensorType,
    weight: TensorType,
    bias: TensorType,
    mean: TensorType,
    variance: TensorType,
    *,
    eps: float,
) -> TensorType:
    expect_rank("x", x, 2, or_more=True)
    _expect_vectors(x.shape[1], weight=weight, bias=bias, mean=mean, variance=variance)
    return x


def _expect_vectors(size: Dim, **vectors: TensorType) -> None:
    for name, vector in vectors.items():
        expect_floats(f"the {name}", vector)
        expect_shape(f"the {name}", vector, (size,))


def cross_entropy(logits: TensorType, targets: TensorType) -> TensorType:
    """One loss for each row of logits[..., classes]."""
    expect_rank("the logits", logits, 1, or_more=True)
    expect_integers("the targets", targets)
    expect_shape("the targets", targets, logits.shape[:-1])
    return TensorType(targets.shape, logits.dtype)


def linear_cross_entropy(
    x: TensorType,
    weight: TensorType,
    bias: TensorType,
    targets: TensorType,
    *,
    softcap: float | None = None,
) -> TensorType:
    """`cross_entropy` of z = linear(x, weight) + bias, or of softcap * tanh(z / softcap)."""
    logits = linear(x, weight)
    _expect_vectors(logits.shape[-1], bias=bias)
    return cross_entropy(logits, targets)


# Attention and generation

# The types of pages that hold codes and scales.
_CODE_DTYPES = (DType.INT8, DType.INT16)


def rope(x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
    """Rotate x[T, H, i] with x[T, H, i + P] by the angle whose cosine is cos[T, i], of P."""
    expect_rank("x", x, 3)
    tokens, _, width = x.shape
    expect_rank("cos", cos, 2)
    pairs = cos.shape[1]
    if pairs == 0 or not is_nonnegative(width - 2 * pairs):
        raise ShapeError(f"a head of {width} cannot turn {pairs} pairs. Give 1 to {width // 2}.")
    for name, table in (("cos", cos), ("sin", sin)):
        expect_floats(name, table)
        expect_shape(name, table, (tokens, pairs))
    return x


def attention(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: TensorType | None = None,
    *,
    scale: float,
    causal: bool = False,
) -> TensorType:
    """q[..., L, D] over k[..., S, D] and v[..., S, E], whose leading axes broadcast.

    A boolean mask[..., L, S] is true where a query sees a key, and a float one is added to the
    scores. With `causal`, query i sees keys 0 to i.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        expect_rank(name, x, 2, or_more=True)
    expect_shape("k", k, (*k.shape[:-1], q.shape[-1]))
    expect_shape("v", v, (*v.shape[:-2], k.shape[-2], v.shape[-1]))
    batch = broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    if mask is not None:
        if plain_dtype(mask.dtype).is_integer:
            raise DTypeError(f"the mask cannot be {mask.dtype}. Use booleans, or floats to add.")
        expect_broadcast("the mask", mask, (*batch, q.shape[-2], k.shape[-2]))
    return TensorType((*batch, q.shape[-2], v.shape[-1]), q.dtype)


def ragged_attention(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    query_starts: TensorType,
    starts: TensorType,
    bias: TensorType | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> TensorType:
    """q[Tq, Hq, D] over k[T, H, D] and v[T, H, E], for texts that lie one after another.

    Queries query_starts[b] to query_starts[b + 1] see keys starts[b] to starts[b + 1]. A text's
    query i and key j have bias[Hq, 2 * R + 1] at R + j - i added to their capped score. With
    `causal` j is at most i, and with a `window` they are less than that far apart.
    """
    _expect_limits(window, softcap)
    for name, x in (("q", q), ("k", k), ("v", v)):
        expect_rank(name, x, 3)
    expect_shape("k", k, (*k.shape[:2], q.shape[2]))
    _expect_groups(q.shape[1], k.shape[1])
    expect_shape("v", v, (*k.shape[:2], v.shape[2]))
    _expect_indices("the starts", starts, rank=1)
    _expect_indices("the queries' starts", query_starts, rank=1)
    expect_shape("the queries' starts", query_starts, starts.shape)
    if bias is not None:
        expect_floats("the bias", bias)
        expect_rank("the bias", bias, 2)
        expect_shape("the bias", bias, (q.shape[1], bias.shape[1] // 2 * 2 + 1))
    return TensorType((*q.shape[:2], v.shape[2]), q.dtype)


def _expect_limits(window: int | None, softcap: float | None) -> None:
    if window is not None and not (isinstance(window, int) and 0 < window < 1 << 31):
        raise ArgumentError(f"the window cannot be {window}. Give a count of positions, or None.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ArgumentError(f"the softcap cannot be {softcap}. Give a positive number, or None.")


def _expect_groups(query_heads: Dim, heads: Dim) -> None:
    if query_heads != heads and (heads == 0 or exact_div(query_heads, heads) is None):
        raise ShapeError(f"{query_heads} query heads must be a multiple of the {heads} key heads.")


def with_statistics(attend: Callable[..., TensorType]) -> Callable[..., list[TensorType]]:
    """A second result has each query's highest score, and the softmax weight which that gets."""

    @wraps(attend)
    def rule(*operands: TensorType, **attributes: Any) -> list[TensorType]:
        result = attend(*operands, **attributes)
        return [result, TensorType((*result.shape[:-1], 2), plain_dtype(result.dtype).compute)]

    return rule


def attention_backward(attend: Callable[..., TensorType]) -> Callable[..., list[TensorType]]:
    """Gives a gradient for each of the forward operands that holds floats."""

    def rule(
        gradient: TensorType,
        result: TensorType,
        statistics: TensorType,
        *operands: TensorType,
        **attributes: Any,
    ) -> list[TensorType]:
        y, rows = with_statistics(attend)(*operands, **attributes)
        expect_shape("the gradient", gradient, y.shape)
        expect_shape("the result", result, y.shape)
        expect_shape("the statistics", statistics, rows.shape)
        expect_dtype("the statistics", statistics, plain_dtype(rows.dtype))
        return [x for x in operands if plain_dtype(x.dtype).is_float]

    own, forward = (signature(each).parameters.values() for each in (rule, attend))
    rule.__signature__ = Signature([*islice(own, 3), *forward])  # type: ignore[attr-defined]
    return rule


def write_pages(
    pages: TensorType, rows: TensorType, slots: TensorType, *, transposed: bool = False
) -> TensorType:
    """Put rows[t] at place slots[t] % S of page slots[t] // S, in place.

    Pages of floats are [P, H, S, D], or [P, H, D, S] if `transposed`. Those of integers are always
    [P, H, D + 1, S], and hold codes and a scale for each row.
    """
    expect_rank("the pages", pages, 4)
    _expect_indices("the slots", slots, rank=1)
    expect_floats("the rows", rows)
    width, _ = _page_sizes("the pages", pages, transposed)
    expect_shape("the rows", rows, (slots.shape[0], pages.shape[1], width))
    return pages


def paged_attention(
    q: TensorType,
    keys: TensorType,
    values: TensorType,
    positions: TensorType,
    starts: TensorType,
    page_table: TensorType,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> TensorType:
    """Causal attention of q[T, Hq, D] over keys[P, H, D, S] and values[P, H, S, D].

    Tokens starts[b] to starts[b + 1] belong to the request whose pages are page_table[b].
    """
    _expect_limits(window, softcap)
    expect_rank("q", q, 3)
    expect_rank("the keys", keys, 4)
    tokens, query_heads, _ = q.shape
    pages, heads = keys.shape[:2]
    width, page_size = _page_sizes("the keys", keys, transposed=True)
    expect_shape("q", q, (tokens, query_heads, width))
    if keys.dtype in _CODE_DTYPES:
        expect_dtype("the values", values, plain_dtype(keys.dtype))
        expect_shape("the values", values, keys.shape)
    else:
        expect_floats("the values", values)
        expect_shape("the values", values, (pages, heads, page_size, width))
    _expect_groups(query_heads, heads)
    _expect_indices("the positions", positions, rank=1)
    _expect_indices("the starts", starts, rank=1)
    _expect_indices("the page table", page_table, rank=2)
    expect_shape("the positions", positions, (tokens,))
    expect_shape("the starts", starts, (page_table.shape[0] + 1,))
    return q


def _page_sizes(name: str, pages: TensorType, transposed: bool) -> tuple[Dim, Dim]:
    """The width of a row, and the rows in a page."""
    _, _, height, length = pages.shape
    if not plain_dtype(pages.dtype).is_integer:
        expect_floats(name, pages)
        return (height, length) if transposed else (length, height)
    if pages.dtype not in _CODE_DTYPES:
        raise DTypeError(f"{name} cannot be {pages.dtype}. Use floats, int8 or int16.")
    if not all(isinstance(size, int) and size % 2 == 0 for size in (height - 1, length)):
        raise ShapeError(
            f"{name} hold codes in pairs, so they cannot be {pages}. Make them [P, H, D + 1, S], "
            "with D and S even."
        )
    return height - 1, length


def _expect_indices(name: str, x: TensorType, rank: int) -> None:
    expect_dtype(name, x, DType.INT32)
    expect_rank(name, x, rank)
