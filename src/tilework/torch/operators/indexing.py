"""Operators that read and write through tensors of indices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.ir import Shape
from tilework.ir.rules import replace_axis
from tilework.tensor.namespace.indexing import assign
from tilework.tensor.tensor import Tensor, apply
from tilework.torch.operators.table import Call, cropped, filled, fitted, row, with_axis

# PyTorch's names for how a write combines with what is there, and the IR's.
_REDUCTIONS: dict[str | None, bool | str] = {
    None: False,
    "add": True,
    "sum": True,
    "mean": True,
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def _strict(indices: Tensor) -> Tensor:
    """For operators to which a negative index is out of range, and does not count from the end."""
    return tw.where(indices < 0, tw.iinfo(indices).max, indices)


row("embedding")(lambda call, table, ids, *_: nn.embedding(table, _strict(ids)))


@row("index_select")
def _index_select(call: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return tw.take(with_axis(x), _strict(indices), axis=axis)


def _beside(x: Tensor, axis: int, indices: Tensor) -> Shape:
    """The part of `x` that the indices can reach. Off their axis they may be the smaller."""
    return replace_axis(indices.shape, axis % x.ndim, x.shape[axis])


@row("gather")
def _gather(call: Call, x: Tensor, axis: int, indices: Tensor, **_: Any) -> Tensor:
    x, indices = with_axis(x), with_axis(indices)
    return tw.take_along_axis(cropped(x, _beside(x, axis, indices)), _strict(indices), axis=axis)


@row("scatter")
def _scatter(
    call: Call, x: Tensor, axis: int, indices: Tensor, values: Any, reduce: str | None = None
) -> Tensor:
    if 0 in indices.shape:
        return x
    x, indices = with_axis(x), with_axis(indices)
    if isinstance(values, Tensor) and values.ndim:
        values = cropped(values, indices.shape)
    else:
        values = filled((), values, call.dtype)
    part = cropped(x, _beside(x, axis, indices))
    how = _REDUCTIONS[reduce]
    part = apply("put_along_axis", part, _strict(indices), values, axis=axis, accumulate=how)
    if part.shape == x.shape:
        return part
    return apply("slice_assign", x, part, starts=(0,) * x.ndim, steps=(1,) * x.ndim)


row("scatter_add")(partial(_scatter, reduce="add"))


@row("scatter_reduce")
def _scatter_reduce(
    call: Call,
    x: Tensor,
    axis: int,
    indices: Tensor,
    values: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    if not include_self:
        # Any one of a place's values can start its extreme.
        start = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, values)
        x = _scatter(call, x, axis, indices, start)
    total = _scatter(call, x, axis, indices, values, reduce)
    if reduce != "mean":
        return total
    counts = _scatter(call, tw.full_like(x, int(include_self)), axis, indices, 1, "sum")
    return (tw.divide if call.dtype.is_float else tw.floor_divide)(total, tw.maximum(counts, 1))


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """PyTorch reads bytes as a mask."""
    return tuple(
        slice(None) if x is None else x.astype(DType.BOOL) if x.dtype is DType.UINT8 else x
        for x in indices
    )


row("index.Tensor _unsafe_index")(lambda call, x, indices: x[_key(indices)])


@row("index_put _unsafe_index_put")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    key = _key(indices)
    if not accumulate:
        return assign(x, key, values)
    places = tw.arange(x.size).reshape(x.shape)[key]
    return tw.put(x.reshape(-1), places, values, accumulate=True)


@row("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    if 0 in values.shape:
        return x
    mask = tw.broadcast_to(fitted(mask, call.shape), call.shape)
    places = tw.maximum(tw.cumulative_sum(mask.reshape(-1)) - 1, 0).reshape(call.shape)
    return tw.where(mask, tw.take(values.reshape(-1), places), x)


@row("searchsorted")
def _search(
    call: Call,
    ordered: Tensor,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    return tw.searchsorted(
        ordered, values, side="right" if right else side or "left", sorter=sorter
    )


row("bucketize")(lambda call, values, edges, **options: _search(call, edges, values, **options))
