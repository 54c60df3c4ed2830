"""Neural-network operations as functions of tensors."""

import math

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ir import Dim, exact_div, plain_dtype
from tilework.ir.rules import expect_integers
from tilework.tensor.namespace.arguments import integer
from tilework.tensor.tensor import Tensor, apply, expect_tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, dtype: DType | None = None
) -> Tensor:
    """x[..., K] @ weight[N, K].T + bias, as `dtype` or else x's. Either may be quantized."""
    y = apply("linear", x, weight, dtype=dtype)
    return y if bias is None else y + bias.astype(plain_dtype(y.dtype))


def embedding(table: Tensor, ids: Tensor, *, dtype: DType | None = None) -> Tensor:
    """The rows table[ids], as `dtype` or else the table's. A quantized table gives FP32."""
    return apply("embedding", table, ids, dtype=dtype)


def one_hot(ids: Tensor, num_classes: int = -1) -> Tensor:
    """INT64 of shape [*ids.shape, num_classes]. An id outside the classes is an `IndexError`.

    By default the largest id is the last class, which a trace cannot know.
    """
    expect_integers("the ids", expect_tensor(ids).type)
    count = int(ids.max()) + 1 if integer(num_classes, "num_classes") == -1 else num_classes
    classes = apply("arange", shape=(count,), dtype=DType.INT64, device=ids.device)
    # Looking the ids up is what checks them. A negative one must not count from the end.
    wide = ids.astype(DType.INT64)
    checked = apply("take", classes, apply("where", wide < 0, count, wide), axis=0)
    return (checked[..., None] == classes).astype(DType.INT64)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)` over its sum along `axis`, without overflow."""
    return apply("softmax", x, axis=axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, without overflow."""
    return apply("log_softmax", x, axis=axis)


def cross(a: Tensor, b: Tensor, axis: int = -1) -> Tensor:
    """The cross product of the vectors of three elements along `axis`. Other axes broadcast."""
    return apply("cross", a, b, axis=axis)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply("silu", x)


def relu(x: Tensor) -> Tensor:
    """`maximum(x, 0)`."""
    return apply("relu", x)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh"."""
    return apply("gelu", x, approximate=approximate)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x[T, H, i] with x[T, H, i + P] by the angles of cos[T, P] and sin[T, P].

    Elements of a head from 2 * P on stay as they are.
    """
    return apply("rope", x, cos, sin)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """q[..., L, D] over k[..., S, D] and v[..., S, E]. `scale` defaults to 1 / sqrt(D).

    A boolean mask[..., L, S] is true where a query sees a key, and a float one is added to the
    scores. With `causal`, query i sees keys 0 to i. A query that sees no key gives zeros, but
    an added number hides a key only if it is -inf.

    Leading axes broadcast. If k[..., H, S, D] has fewer heads than q, each serves a run of them.
    """
    operands, heads = (q, k, v) if mask is None else (q, k, v, mask), _heads(k)
    group = exact_div(_heads(q), heads) if heads not in (0, 1) and heads == _heads(v) else None
    mask_fits = mask is None or _heads(mask) in (1, _heads(q))
    if group in (None, 0, 1) or not mask_fits:
        return apply("attention", *operands, scale=_scale(q, scale), causal=causal)

    def grouped(x: Tensor) -> Tensor:
        sizes = (heads, group) if _heads(x) == _heads(q) else (_heads(x), 1)
        return x.reshape((*x.shape[:-3], *sizes, *x.shape[-2:])) if x.ndim > 2 else x

    y = apply("attention", *map(grouped, operands), scale=_scale(q, scale), causal=causal)
    return y.reshape((*y.shape[:-4], _heads(q), *y.shape[-2:]))


def _heads(x: Tensor) -> Dim:
    return x.shape[-3] if x.ndim > 2 else 1


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    bias: Tensor | None = None,
    *,
    query_starts: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """q[T, Hq, D] over k[T, H, D] and v[T, H, E], for texts that lie end to end with no padding.

    Tokens starts[b] to starts[b + 1] see one another, and `starts` rises from 0 to T. Queries that
    are not one for each token have their own `query_starts`. A text's query i and key j have
    bias[Hq, 2 * R + 1] at R + j - i added to their score. With `causal` j is at most i, and with a
    `window` they are less than that far apart. Grouped heads and `softcap`, which comes before the
    bias, are as in `paged_attention`.
    """
    spans = starts if query_starts is None else query_starts, starts
    operands = (q, k, v, *spans) if bias is None else (q, k, v, *spans, bias)
    scale, cap = _scale(q, scale), None if softcap is None else float(softcap)
    return apply(
        "ragged_attention", *operands, scale=scale, causal=causal, window=window, softcap=cap
    )


def write_pages(pages: Tensor, rows: Tensor, slots: Tensor, *, transposed: bool = False) -> Tensor:
    """pages[P, H, S, D] with rows[t, H, D] at place slots[t] % S of page slots[t] // S.

    Keys' pages are `transposed`: [P, H, D, S]. The pages are updated in place, so they must be a
    donated argument of `jit` or `trace`.
    """
    return apply("write_pages", pages, rows, slots, transposed=transposed)


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    starts: Tensor,
    page_table: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Causal attention of q[T, Hq, D] over keys[P, H, D, S] and values[P, H, S, D].

    Tokens starts[b] to starts[b + 1] belong to the request whose pages are page_table[b]. With a
    `window`, a query sees that many positions, its own the last, and pages before them are not
    read. With a `softcap`, each scaled score s becomes softcap * tanh(s / softcap).
    """
    operands = (q, keys, values, positions, starts, page_table)
    softcap = None if softcap is None else float(softcap)
    scale = _scale(q, scale)
    return apply("paged_attention", *operands, scale=scale, window=window, softcap=softcap)


def _scale(q: Tensor, scale: float | None) -> float:
    if scale is not None:
        return float(scale)
    if not q.shape or not isinstance(q.shape[-1], int) or q.shape[-1] == 0:
        raise ArgumentError(f"Queries of {q.type} have no default scale. Give a `scale`.")
    return 1 / math.sqrt(q.shape[-1])
