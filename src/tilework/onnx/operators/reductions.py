"""Reductions, scans, searches and the softmax family."""

from collections.abc import Callable
from functools import partial

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.errors import ShapeError
from tilework.ir import Dim, element_count, normalize_axis
from tilework.onnx.operators.arguments import on_axis, widened
from tilework.onnx.operators.elementwise import divide
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand
from tilework.tensor.namespace.manipulation import along

Axes = tuple[int, ...]


def _mean(x: Tensor, *, axis: Axes, keepdims: bool) -> Tensor:
    if dtype_of(x).is_float:
        return tw.mean(x, axis=axis, keepdims=keepdims)
    count = as_operand(element_count(x.shape[each] for each in axis))
    return divide(tw.sum(x, axis=axis, keepdims=keepdims).astype(DType.INT64), count)


def _extreme(x: Tensor, *, axis: Axes, keepdims: bool, is_max: bool) -> Tensor:
    """Of no elements, it is the type's opposite extreme."""
    if all(x.shape[each] != 0 for each in axis):
        return (tw.max if is_max else tw.min)(x, axis=axis, keepdims=keepdims)
    dtype = dtype_of(x)
    low, high = (-tw.inf, tw.inf) if dtype.is_float else (dtype.min, dtype.max)
    shape = tw.any(x, axis=axis, keepdims=keepdims).shape
    return tw.full(shape, low if is_max else high, dtype=dtype)


def _log_sum_exp(x: Tensor, *, axis: Axes, keepdims: bool) -> Tensor:
    x = widened(x).astype(tw.result_type(widened(x), 0.0))
    peak = _extreme(x, axis=axis, keepdims=True, is_max=True)
    peak = tw.where(tw.isfinite(peak), peak, 0.0)
    total = tw.log(tw.sum(tw.exp(x - peak), axis=axis, keepdims=True)) + peak
    return total if keepdims else tw.squeeze(total, axis)


# An empty axis takes another course in these, so a symbolic one is guarded.
_NEED_ELEMENTS = "ReduceMax", "ReduceMin", "ReduceLogSumExp"
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": tw.sum,
    "ReduceProd": tw.prod,
    "ReduceMean": _mean,
    "ReduceMax": partial(_extreme, is_max=True),
    "ReduceMin": partial(_extreme, is_max=False),
    "ReduceL1": lambda x, **over: tw.sum(abs(x), **over),
    "ReduceL2": lambda x, **over: tw.sqrt(tw.sum(widened(x) ** 2, **over)),
    "ReduceSumSquare": lambda x, **over: tw.sum(widened(x) ** 2, **over),
    "ReduceLogSum": lambda x, **over: tw.log(tw.sum(widened(x), **over)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
def reduce(
    node: Node,
    x: Tensor,
    axes: list[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    axis = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
    if node.operator in _NEED_ELEMENTS:
        shape = [0 if node.sizes.equal(size, 0) else size for size in x.shape]
        x = tw.zeros(tuple(shape), dtype=dtype_of(x)) if 0 in shape else x
    return _REDUCTIONS[node.operator](x, axis=axis, keepdims=bool(keepdims)).astype(dtype_of(x))


@operator("ArgMax", "ArgMin")
def arg_extreme(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if node.sizes.equal(x.shape[normalize_axis(axis, x.ndim)], 0):
        raise ShapeError(f"axis {axis} is empty. Give it an element.")
    search = tw.argmax if node.operator == "ArgMax" else tw.argmin
    if not select_last_index:
        return search(x, axis=axis, keepdims=bool(keepdims))
    from_end = search(tw.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))
    return as_operand(x.shape[axis]) - 1 - from_end


@operator("TopK")
def top_k(
    node: Node, x: Tensor, k: Dim, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """A sorted result also serves where any order would."""
    axis, sizes = normalize_axis(axis, x.ndim), node.sizes
    if sizes.less(k, 0) or sizes.less(x.shape[axis], k):
        wanted, length = sizes.example(k), sizes.example(x.shape[axis])
        raise ShapeError(f"it cannot take {wanted} of {length} elements. Check the inputs.")
    if isinstance(k, int):
        return tw.top_k(x, k, axis=axis, largest=bool(largest))
    indices = along(tw.argsort(x, axis=axis, descending=bool(largest)), axis, slice(k))
    return tw.take_along_axis(x, indices, axis=axis), indices


@operator("CumSum", "CumProd")
def cumulate(node: Node, x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    scan = tw.cumulative_sum if node.operator == "CumSum" else tw.cumulative_prod
    axis = normalize_axis(axis, x.ndim)
    terms = tw.flip(x, axis=axis) if reverse else x
    totals = scan(terms, axis=axis, dtype=dtype_of(x), include_initial=bool(exclusive))
    totals = along(totals, axis, slice(x.shape[axis]))
    return tw.flip(totals, axis=axis) if reverse else totals


@operator("LogCumSumExp")
def log_cum_sum_exp(node: Node, x: Tensor, *, axis: int = 0) -> Tensor:
    """By doubling strides: no one shift would keep every prefix's sum in range."""
    totals, stride = tw.moveaxis(widened(x), axis, 0), 1
    while node.sizes.less(stride, x.shape[axis]):
        totals[stride:] = tw.logaddexp(totals[stride:], totals[:-stride])
        stride *= 2
    return tw.moveaxis(totals, 0, axis).astype(dtype_of(x))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = on_axis(tw.arange(x.shape[axis]), axis, x.ndim)
    return (places == tw.argmax(x, axis=axis, keepdims=True)).astype(dtype_of(x))


_SOFTMAXES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": nn.softmax,
    "LogSoftmax": nn.log_softmax,
    "Hardmax": _hardmax,
}


def over_trailing_axes(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int) -> Tensor:
    """`function` along one axis, into which all from `axis` on are merged."""
    axis = normalize_axis(axis, x.ndim)
    return function(x.reshape(*x.shape[:axis], element_count(x.shape[axis:])), -1).reshape(x.shape)


@operator(*_SOFTMAXES)
def flat_softmax(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return over_trailing_axes(_SOFTMAXES[node.operator], x, axis)


@operator(*_SOFTMAXES, since=13)
def softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    return _SOFTMAXES[node.operator](x, axis)
