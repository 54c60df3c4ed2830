"""Shape and type rules of the neural-network operations. Images are [batch, channels, *space]."""

from tilework.dtypes import DType
from tilework.errors import DTypeError, ShapeError
from tilework.ir.dims import Dim, Shape, exact_div
from tilework.ir.rules import (
    broadcast_shapes,
    create,
    expect_broadcast,
    expect_choice,
    expect_dtype,
    expect_floats,
    expect_integers,
    expect_rank,
    expect_shape,
    plain_dtype,
    window_count,
    with_indices,
)
from tilework.ir.values import TensorType

# One number for each spatial axis.
Steps = tuple[int, ...]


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


# Convolution, pooling and resampling


def conv(
    x: TensorType,
    weight: TensorType,
    *,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    groups: int = 1,
) -> TensorType:
    """The weight is [output channels, input channels / groups, *window]."""
    expect_rank("the weight", weight, len(x.shape))
    channels = weight.shape[0]
    if weight.shape[1] * groups != x.shape[1] or exact_div(channels, groups) is None:
        raise ShapeError(
            f"the weight must be [a multiple of {groups}, {x.shape[1]} / {groups}, ...]."
        )
    space = _windows(x, weight.shape[2:], stride, padding, dilation)
    return TensorType((x.shape[0], channels, *space), x.dtype)


def conv_transpose(
    x: TensorType,
    weight: TensorType,
    *,
    stride: Steps,
    padding: Steps,
    output_padding: Steps,
    dilation: Steps,
    groups: int = 1,
) -> TensorType:
    """The weight is [input channels, output channels / groups, *window]."""
    expect_rank("the weight", weight, len(x.shape))
    if weight.shape[0] != x.shape[1] or exact_div(x.shape[1], groups) is None:
        raise ShapeError(f"the weight must be [{x.shape[1]}, ...], a multiple of {groups} groups.")
    _expect_spatial(x, stride, padding, output_padding, dilation)
    space = (
        (size - 1) * step - 2 * pad + gap * (window - 1) + extra + 1
        for size, window, step, pad, extra, gap in zip(
            x.shape[2:], weight.shape[2:], stride, padding, output_padding, dilation, strict=True
        )
    )
    return TensorType((x.shape[0], weight.shape[1] * groups, *space), x.dtype)


def deform_conv(
    x: TensorType,
    weight: TensorType,
    offsets: TensorType,
    mask: TensorType | None = None,
    *,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    groups: int = 1,
    offset_groups: int = 1,
) -> TensorType:
    """A convolution in which each tap is moved by `offsets` and weighted by `mask`."""
    result = conv(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    taps = offset_groups * weight.shape[2] * weight.shape[3]
    expect_shape("the offsets", offsets, (x.shape[0], 2 * taps, *result.shape[2:]))
    if mask is not None:
        expect_shape("the mask", mask, (x.shape[0], taps, *result.shape[2:]))
    return result


def avg_pool(
    x: TensorType, *, window: Steps, stride: Steps, padding: Steps, count_padding: bool = True
) -> TensorType:
    return max_pool(x, window=window, stride=stride, padding=padding, dilation=(1,) * len(window))


def max_pool(
    x: TensorType, *, window: Steps, stride: Steps, padding: Steps, dilation: Steps
) -> TensorType:
    return resize(x, size=_windows(x, window, stride, padding, dilation))


def max_pool_with_indices(
    x: TensorType, *, window: Steps, stride: Steps, padding: Steps, dilation: Steps
) -> list[TensorType]:
    return with_indices(resize(x, size=_windows(x, window, stride, padding, dilation)))


def resize(x: TensorType, *, size: Shape) -> TensorType:
    _expect_spatial(x, size)
    return TensorType((*x.shape[:2], *size), x.dtype)


def interpolate(
    x: TensorType, *, size: Shape, mode: str = "nearest", align_corners: bool = False
) -> TensorType:
    expect_choice("mode", mode, ("nearest", "linear", "cubic"))
    return resize(x, size=size)


def grid_sample(
    x: TensorType,
    grid: TensorType,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> TensorType:
    """Read x[N, C, H, W] at the points grid[N, rows, columns, 2]."""
    expect_choice("padding", padding, ("zeros", "border", "reflection"))
    expect_rank("the grid", grid, 4)
    expect_shape("the grid", grid, (x.shape[0], *grid.shape[1:3], 2))
    return interpolate(x, size=grid.shape[1:3], mode=mode)


def _windows(x: TensorType, window: Shape, stride: Steps, padding: Steps, dilation: Steps) -> Shape:
    _expect_spatial(x, window, stride, padding, dilation)
    return tuple(
        window_count(size + 2 * pad, gap * (taps - 1) + 1, step)
        for size, taps, step, pad, gap in zip(
            x.shape[2:], window, stride, padding, dilation, strict=True
        )
    )


def _expect_spatial(x: TensorType, *settings: Shape) -> None:
    for setting in settings:
        if len(setting) != len(x.shape) - 2:
            raise ShapeError(f"{list(setting)} must have one number for each spatial axis of x.")
