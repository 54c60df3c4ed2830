"""Gradients of reductions, scans and sorting. Ties are settled as PyTorch settles them."""

from functools import partial
from typing import Any

from tilework.autodiff.rule import (
    Constant,
    Entry,
    Formula,
    Gradients,
    Use,
    along,
    broadcast,
    entries,
    positions,
    summed,
    where,
    widened,
)
from tilework.autodiff.views import scattered
from tilework.dtypes import DType
from tilework.ir import Node, element_count, plain_dtype
from tilework.ir.rules import Axes, replace_axis
from tilework.ops.library.reductions import size_as


def _kept(reduced: Node, x: Node, axes: Axes) -> Node:
    """With the axes that the reduction of `x` may have dropped."""
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _sum(use: Use, g: Node, x: Node, *, axes: Axes) -> Gradients:
    return [broadcast(_kept(g, x, axes), x.shape)]


def _mean(use: Use, g: Node, x: Node, *, axes: Axes) -> Gradients:
    count = element_count(x.shape[axis] for axis in axes)
    share = widened(g) / (count if isinstance(count, int) else size_as(g, count))
    return _sum(use, share, x, axes=axes)


def _extremum(use: Use, g: Node, x: Node, *, axes: Axes) -> Gradients:
    g = widened(_kept(g, x, axes))
    is_extreme = (x == _kept(use.result, x, axes)).astype(plain_dtype(g.dtype))
    return [g / summed(is_extreme, *axes) * is_extreme]


def _extremum_with_index(use: Use, g: Node, x: Node, *, axis: int) -> Gradients:
    g, index = (_kept(each, x, (axis,)) for each in (g, use.results[1]))
    return [where(positions(x, axis) == index, g, 0.0)]


def _flipped(x: Node, axis: int) -> Node:
    return x.apply("flip", x, axes=(axis,))


def _previous(x: Node, axis: int, first: float) -> Node:
    """At each place along the axis, the element before it."""
    start = x.apply("full", first, shape=replace_axis(x.shape, axis, 1), dtype=x.dtype)
    return along(x.apply("concat", start, x, axis=axis), axis, 0, x.shape[axis])


def _products_before(x: Node) -> Node:
    return _previous(x.apply("cumulative_prod", x, axis=-1), x.ndim - 1, 1.0)


def _prod(use: Use, g: Node, x: Node, *, axes: Axes) -> Gradients:
    """Each element gets the product of the others, with no division that a zero would upset."""
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    moved, last = widened(x).permute_dims(order), x.ndim - len(axes)
    lines = moved.reshape((*moved.shape[:last], element_count(moved.shape[last:])))
    others = _products_before(lines) * _flipped(_products_before(_flipped(lines, last)), last)
    others = others.reshape(moved.shape).permute_dims([order.index(a) for a in range(x.ndim)])
    return [_kept(g, x, axes) * others]


def _cumulative_sum(use: Use, g: Node, x: Node, *, axis: int) -> Gradients:
    return [_flipped(g.apply("cumulative_sum", _flipped(g, axis), axis=axis), axis)]


def _carried_back(g: Node, factors: Node, axis: int) -> Node:
    """s[i] = g[i] + factors[i + 1] * s[i + 1]"""
    operands = [_previous(_flipped(widened(factors), axis), axis, 0.0), _flipped(widened(g), axis)]
    (carried,) = g.builder.custom("recurrence", operands, [operands[1].type], {"axis": axis})
    return _flipped(carried, axis)


def _cumulative_prod(use: Use, g: Node, x: Node, *, axis: int) -> Gradients:
    return [_carried_back(g, x, axis) * _previous(use.result, axis, 1.0)]


def _recurrence(use: Use, g: Node, factors: Node, terms: Node, *, axis: int) -> Gradients:
    carried = _carried_back(g, factors, axis)
    return carried * _previous(use.result, axis, 0.0), carried


def _cumulative_extremum(use: Use, g: Node, x: Node, *, axis: int) -> Gradients:
    """Each result comes from the latest element that equals it."""
    records = where((x == use.result) | (x != x), positions(x, axis), 0)
    return [scattered("put_along_axis", x.apply("cumulative_max", records, axis=axis), g, axis)]


def _sort(use: Use, g: Node, x: Node, *, axis: int, descending: bool) -> Gradients:
    order = x.apply("argsort", x, axis=axis, descending=descending)
    return [scattered("put_along_axis", order, g, axis)]


def _top_k(use: Use, g: Node, x: Node, *, axis: int) -> Gradients:
    return [scattered("put_along_axis", use.results[1], g, axis)]


def _max_abs(x: Node, **attributes: Any) -> Node:
    return x.apply("max", abs(x), **attributes)


def _over_segments(name: str, x: Node, firsts: Node, ends: Node) -> Node:
    rows = x.apply("arange", shape=x.shape[:1], dtype=DType.INT32)[:, None]
    is_inside = (firsts[:, None, None] <= rows) & (rows < ends[:, None, None])
    outside = 0.0 if name == "sum" else plain_dtype(x.dtype).min
    return x.apply(name, where(is_inside, x, outside), axes=(1,))


RULES: dict[str, Entry] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _prod,
    **entries("max min", _extremum),
    "max_abs": Formula(_max_abs),
    **entries("max_with_indices min_with_indices", _extremum_with_index),
    "cumulative_sum": _cumulative_sum,
    "cumulative_prod": _cumulative_prod,
    "recurrence": _recurrence,
    **entries("cumulative_max cumulative_min", _cumulative_extremum),
    "sort": _sort,
    "top_k": _top_k,
    "sum_segments": Formula(partial(_over_segments, "sum")),
    "max_segments": Formula(partial(_over_segments, "max")),
    **entries("all any argmax argmin argsort searchsorted", Constant()),
}
