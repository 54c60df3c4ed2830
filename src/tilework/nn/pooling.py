"""Pooling, with PyTorch's arguments. An image is [batch, channels, *space]."""

from collections.abc import Sequence
from typing import Any

from tilework.ir import Dim, as_shape
from tilework.nn.arguments import (
    PerAxis,
    Widths,
    batched,
    batched_like,
    for_each_axis,
    integers,
    of_rank,
    widths,
)
from tilework.tensor.tensor import Tensor, apply, apply_many


def _settings(
    rank: int, window: PerAxis, stride: PerAxis | None, padding: Widths, dilation: PerAxis
) -> dict[str, Any]:
    return {
        "window": integers("kernel_size", window, rank),
        "stride": integers("stride", window if stride is None else stride, rank),
        "padding": widths(padding, rank),
        "dilation": integers("dilation", dilation, rank),
    }


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Widths = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, and with `return_indices` its number within its channel."""
    name = f"max_pool{rank}d{'_with_indices' if return_indices else ''}"
    settings = _settings(rank, kernel_size, stride, padding, dilation)
    pooled = apply_many(name, batched(x, rank), ceil_mode=bool(ceil_mode), **settings)
    results = tuple(batched_like(y, x) for y in pooled)
    return results if return_indices else results[0]


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Widths = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: PerAxis = 1,
) -> Tensor:
    """The mean of each window."""
    y = apply(
        f"avg_pool{rank}d",
        batched(x, rank),
        ceil_mode=bool(ceil_mode),
        count_padding=bool(count_include_pad),
        divisor=divisor_override,
        **_settings(rank, kernel_size, stride, padding, dilation),
    )
    return batched_like(y, x)


def _adaptive_avg_pool(rank: int, x: Tensor, output_size: Dim | Sequence[Dim | None]) -> Tensor:
    """The means of windows that give `output_size`, in which `None` keeps an axis as it is."""
    image = batched(x, rank)
    wanted = zip(for_each_axis("output_size", output_size, rank), image.shape[2:], strict=True)
    size = as_shape([old if new is None else new for new, old in wanted])
    return batched_like(apply(f"adaptive_avg_pool{rank}d", image, size=size), x)


max_pool1d, max_pool2d, max_pool3d = (of_rank(_max_pool, rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (of_rank(_avg_pool, rank) for rank in (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    of_rank(_adaptive_avg_pool, rank) for rank in (1, 2, 3)
)
