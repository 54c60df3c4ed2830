"""Reductions, scans and sorting. The result's shape says whether reduced axes are kept."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.tensor import Tensor
from tilework.torch.operators.table import Call, row, with_axis

Axes = int | Sequence[int] | None


def _axes(axes: Axes) -> Axes:
    """An empty list means every axis."""
    return axes if isinstance(axes, int) else axes or None


def _widened(call: Call, x: Tensor) -> Tensor:
    return with_axis(x).astype(call.dtype).astype(call.wide)


def _total(names: str, reduce: Callable[..., Tensor]) -> None:
    @row(names)
    def _(call: Call, x: Tensor, axes: Axes = None, keeps: bool = False, **_: Any) -> Tensor:
        return reduce(_widened(call, x), axis=_axes(axes), keepdims=keeps)


_total("sum", tw.sum)
_total("mean", tw.mean)
_total("prod", tw.prod)
_total("amax max.default", tw.max)
_total("amin min.default", tw.min)


def _along(names: str, reduce: Callable[..., Any]) -> None:
    @row(names)
    def _(call: Call, x: Tensor, axis: Axes = None, keeps: bool = False) -> Any:
        return reduce(with_axis(x), axis=axis, keepdims=keeps)


_along("any", tw.any)
_along("all", tw.all)
_along("argmax", tw.argmax)
_along("argmin", tw.argmin)
_along("max.dim", tw.max_with_indices)
_along("min.dim", tw.min_with_indices)


def _scan(names: str, scan: Callable[..., Tensor]) -> None:
    row(names)(lambda call, x, axis, *_, **__: scan(_widened(call, x), axis=axis))


_scan("cumsum", tw.cumulative_sum)
_scan("cumprod", tw.cumulative_prod)
row("_softmax")(lambda call, x, axis, _: nn.softmax(with_axis(x).astype(call.dtype), axis))
row("_log_softmax")(lambda call, x, axis, _: nn.log_softmax(with_axis(x).astype(call.dtype), axis))


@row("var.correction")
def _variance(
    call: Call, x: Tensor, axes: Axes = None, correction: Any = None, keepdim: bool = False
) -> Tensor:
    correction = 1 if correction is None else correction
    return tw.var(_widened(call, x), axis=_axes(axes), correction=correction, keepdims=keepdim)


@row("var_mean.correction")
def _variance_and_mean(call: Call, x: Tensor, axes: Axes = None, **options: Any) -> list[Tensor]:
    return [_variance(call, x, axes, **options), tw.mean(_widened(call, x), axis=_axes(axes))]


@row("_cdist_forward")
def _distances(call: Call, a: Tensor, b: Tensor, order: float, mode: Any) -> Tensor:
    gaps = abs(_widened(call, a)[..., :, None, :] - _widened(call, b)[..., None, :, :])
    if order == 0:
        return tw.count_nonzero(gaps, axis=-1)
    if order == math.inf:
        return tw.max(gaps, axis=-1)
    return tw.sum(gaps**order, axis=-1) ** (1 / order)


@row("sort")
def _sort(
    call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Tensor]:
    return [sort(with_axis(x), axis=dim, descending=descending) for sort in (tw.sort, tw.argsort)]


@row("topk")
def _top(call: Call, x: Tensor, k: int, axis: int = -1, largest: bool = True, *_: Any) -> Any:
    return tw.top_k(with_axis(x), k, axis=axis, largest=largest)
