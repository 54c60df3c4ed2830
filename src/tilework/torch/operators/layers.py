"""Products, convolution, norms and pooling, each as one operation.

Results that only a backward pass needs are recorded too, and dropped if nothing reads them.
"""

from collections.abc import Sequence
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.ir import Dim, Shape, as_dtype, element_count
from tilework.tensor.tensor import Tensor, apply
from tilework.torch.operators.table import Call, converted, fitted, row, unreshaped

Steps = Sequence[int]


def _product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """PyTorch spells a linear layer as rows that are flattened, times a weight that is turned."""
    b = fitted(b, (*a.shape[:-2], a.shape[-1], b.shape[-1]))
    turn, whole = b.value.step, unreshaped(a)
    if b.ndim == 2 and whole.ndim > 2 and whole.shape[-1] == a.shape[-1]:
        a = whole
    if dtype.is_float and turn and turn.form.operation.attributes.get("axes") == (1, 0):
        return nn.linear(a, Tensor(turn.inputs[0]), dtype=dtype)
    return tw.matmul(a, b, dtype=dtype)


row("mm bmm")(lambda call, a, b: _product(a, b, call.dtype))


@row("addmm baddbmm")
def _add_product(
    call: Call, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        raise UnsupportedError("a factor is symbolic")
    y, bias = _product(a, b, call.wide), fitted(bias, call.shape).astype(call.wide)
    y = y if bias.ndim < 2 else y.reshape(call.shape)
    y = y if alpha == 1 else y * converted(alpha, call.wide)
    return y if beta == 0 else y + (bias if beta == 1 else bias * converted(beta, call.wide))


@row("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    is_transposed: bool,
    output_padding: Steps,
    groups: int,
) -> Any:
    if is_transposed:
        convolve = getattr(nn, f"conv_transpose{x.ndim - 2}d")
        return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(nn, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _moments(rows: Tensor, eps: float) -> list[Tensor]:
    """The mean of each row, and the reciprocal of its deviation."""
    rows = rows.astype(as_dtype(rows.dtype).compute)
    mean = tw.mean(rows, axis=-1, keepdims=True)
    return [mean, tw.rsqrt(tw.mean(tw.square(rows - mean), axis=-1) + eps)]


def as_rows(x: Tensor, shape: Shape) -> Tensor:
    """`x` with its last axes, which have this shape, as one."""
    rank = x.ndim - len(shape)
    return x.reshape((*x.shape[:rank], element_count(x.shape[rank:])))


@row("native_layer_norm")
def _layer_norm(
    call: Call, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    rows = as_rows(x, shape)
    affine = (each if each is None else each.reshape(rows.shape[-1:]) for each in (weight, bias))
    return [nn.layer_norm(rows, *affine, eps=eps), *_moments(rows, eps)]


@row("native_group_norm")
def _group_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Dim,
    channels: Dim,
    area: Dim,
    groups: int,
    eps: float,
) -> list[Tensor]:
    space = element_count(x.shape[2:])
    rows = x.reshape(x.shape[0], groups, x.shape[1] // groups * space)
    moments = mean, scale = _moments(rows, eps)
    y = ((rows - mean) * scale[..., None]).reshape(*x.shape[:2], space)
    y = y if weight is None else y * weight[:, None]
    return [y if bias is None else y + bias[:, None], *moments]


@row("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    y = nn.batch_norm(x, mean, variance, weight, bias, eps=eps)
    return [y, mean, tw.rsqrt(variance + eps)]


def _pooling(rank: int) -> None:
    maximum, mean = getattr(nn, f"max_pool{rank}d"), getattr(nn, f"avg_pool{rank}d")

    @row(f"max_pool{rank}d_with_indices")
    def _maximum(call: Call, x: Tensor, window: Steps, stride: Steps = (), *rest: Any) -> Any:
        settings = x, window, stride or None, *rest
        return maximum(*settings), maximum(*settings, return_indices=True)[1]

    @row(f"avg_pool{rank}d")
    def _mean(call: Call, x: Tensor, window: Steps, stride: Steps = (), *rest: Any) -> Any:
        return mean(x, window, stride or None, *rest)

    adaptive = getattr(nn, f"adaptive_avg_pool{rank}d")
    row(f"_adaptive_avg_pool{rank}d")(lambda call, x, size: adaptive(x, size))


_pooling(2)
_pooling(3)


@row("grid_sampler_2d")
def _grid_sample(
    call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool
) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return nn.grid_sample(x, grid, modes[mode], paddings[padding], aligns)


def resampled(x: Tensor, mode: str, size: Shape, aligns: bool, *scales: float | None) -> Tensor:
    scale = scales if len(scales) == len(size) and all(scales) and not aligns else None
    coordinates = "align_corners" if aligns else "half_pixel"
    return apply("interpolate", x, size=size, scale=scale, mode=mode, coordinates=coordinates)


def _resampling(name: str, mode: str) -> None:
    row(f"{name}.default")(lambda call, x, _, *rest: resampled(x, mode, call.shape[2:], *rest))


RESAMPLINGS = {
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
}
for _name, _mode in RESAMPLINGS.items():
    _resampling(_name, _mode)
