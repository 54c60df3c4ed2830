"""Shape and type rules of the neural-network operations, other than those on images."""

from tilework.dtypes import DType
from tilework.errors import DTypeError, ShapeError
from tilework.ir.dims import Dim, exact_div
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


# Attention and generation


def rope(x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
    """Rotate x[T, H, i] with x[T, H, i + D/2] by the angle whose cosine is cos[T, i]."""
    expect_rank("x", x, 3)
    tokens, _, width = x.shape
    if exact_div(width, 2) is None:
        raise ShapeError(f"a head of {width} cannot be split into pairs. Make it even.")
    for name, table in (("cos", cos), ("sin", sin)):
        expect_floats(name, table)
        expect_shape(name, table, (tokens, width // 2))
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


def write_pages(
    pages: TensorType, rows: TensorType, slots: TensorType, *, transposed: bool = False
) -> TensorType:
    """Put rows[t] at place slots[t] % S of page slots[t] // S, in place.

    Pages are [P, H, S, D], or [P, H, D, S] if `transposed`.
    """
    expect_rank("the pages", pages, 4)
    _expect_indices("the slots", slots, rank=1)
    expect_floats("the rows", rows)
    width = pages.shape[2 if transposed else 3]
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
) -> TensorType:
    """Causal attention of q[T, Hq, D] over keys[P, H, D, S] and values[P, H, S, D].

    Tokens starts[b] to starts[b + 1] belong to the request whose pages are page_table[b].
    """
    expect_rank("q", q, 3)
    expect_rank("the keys", keys, 4)
    expect_floats("the keys", keys)
    expect_floats("the values", values)
    tokens, query_heads, width = q.shape
    pages, heads, _, page_size = keys.shape
    expect_shape("the keys", keys, (pages, heads, width, page_size))
    expect_shape("the values", values, (pages, heads, page_size, width))
    if exact_div(query_heads, heads) is None:
        raise ShapeError(f"{query_heads} query heads must be a multiple of the {heads} key heads.")
    _expect_indices("the positions", positions, rank=1)
    _expect_indices("the starts", starts, rank=1)
    _expect_indices("the page table", page_table, rank=2)
    expect_shape("the positions", positions, (tokens,))
    expect_shape("the starts", starts, (page_table.shape[0] + 1,))
    return q


def _expect_indices(name: str, x: TensorType, rank: int) -> None:
    expect_dtype(name, x, DType.INT32)
    expect_rank(name, x, rank)


def sample(
    logits: TensorType,
    temperature: TensorType,
    top_k: TensorType,
    top_p: TensorType,
    seeds: TensorType,
    positions: TensorType,
) -> TensorType:
    """A token for each row of logits[R, V], drawn with noise keyed on its seed and position."""
    expect_rank("the logits", logits, 2)
    for name, x, dtype in (
        ("temperature", temperature, DType.FP32),
        ("top_k", top_k, DType.INT32),
        ("top_p", top_p, DType.FP32),
        ("seeds", seeds, DType.INT64),
        ("positions", positions, DType.INT32),
    ):
        expect_dtype(name, x, dtype)
        expect_shape(name, x, logits.shape[:1])
    return TensorType(logits.shape[:1], DType.INT32)
