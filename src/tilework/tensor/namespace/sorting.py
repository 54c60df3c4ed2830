"""Sorting, and the searches and sets that follow from it. NaN sorts after every number."""

from functools import reduce
from typing import Any, NamedTuple

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ir import Number
from tilework.tensor.lazy import stream
from tilework.tensor.namespace.arguments import dtype_of, integer, resolve_axis
from tilework.tensor.namespace.creation import asarray, beside, empty_like, zeros, zeros_like
from tilework.tensor.namespace.data_types import result_type
from tilework.tensor.namespace.elementwise import clip, logical_or, where
from tilework.tensor.namespace.indexing import flat_nonzero, put, take
from tilework.tensor.namespace.manipulation import reshape
from tilework.tensor.namespace.padding import pad
from tilework.tensor.namespace.reductions import (
    ValuesAndIndices,
    as_numbers,
    cumulative_sum,
    diff,
    max,
    min,
)
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import Tensor, apply, apply_many, evaluate

__all__ = [
    "argsort", "isin", "searchsorted", "sort", "top_k", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip

# `isin` compares with each member if there are this few.
_MOST_COMPARED = 8
# Otherwise it makes a table of a byte for each integer in range, up to this many for each element.
_TABLE_BYTES = 8


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@rehearsed
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in order along `axis`. It is always stable, with NaN after every number."""
    ordered = apply("sort", as_numbers(x), axis=resolve_axis(x, axis), descending=bool(descending))
    return ordered.astype(dtype_of(x))


@rehearsed
def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x`. Equal elements always keep their order."""
    return apply("argsort", as_numbers(x), axis=resolve_axis(x, axis), descending=bool(descending))


def top_k(x: Tensor, k: int, /, *, axis: int = -1, largest: bool = True) -> ValuesAndIndices:
    """The `k` largest or smallest elements, the most extreme first, and where they are."""
    axis, k = resolve_axis(x, axis), integer(k, "k")
    values, indices = apply_many("top_k", as_numbers(x), k=k, axis=axis, largest=bool(largest))
    return ValuesAndIndices(values.astype(dtype_of(x)), indices)


def searchsorted(
    x1: Tensor, x2: Tensor | Number, /, *, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    """Where each element of `x2` would go in the ascending vector `x1`, or `x1[sorter]`."""
    ordered, values = _promoted(x1 if sorter is None else take(x1, sorter), x2)
    return apply("searchsorted", ordered, values, side=side)


def isin(x1: Tensor | Number, x2: Tensor | Number, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals any of `x2`."""
    x, members = _promoted(x1, x2)
    members = members.reshape(-1)
    if isinstance(members.size, int) and members.size <= _MOST_COMPARED:
        found = reduce(logical_or, (x == each for each in members), zeros_like(x, dtype=DType.BOOL))
    elif (looked_up := _look_up(x, members)) is not None:
        found = looked_up
    else:
        ordered = sort(members)
        found = take(ordered, searchsorted(ordered[:-1], x)) == x
    return ~found if invert else found


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct elements, ascending. Each NaN is distinct."""
    return unique_counts(x).values


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The sorted distinct values, and how often each occurs."""
    ordered = sort(reshape(x, -1))
    starts = flat_nonzero(_starts_run(ordered))
    return UniqueCounts(take(ordered, starts), _run_lengths(starts, x))


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The sorted distinct values, and each element's index among them."""
    unique = unique_all(x)
    return UniqueInverse(unique.values, unique.inverse_indices)


def unique_all(x: Tensor, /) -> UniqueAll:
    """The sorted distinct values, their first places, each element's value's index, and counts."""
    flat = reshape(x, -1)
    order = argsort(flat)
    starts_run = _starts_run(take(flat, order))
    starts = flat_nonzero(starts_run)
    first = take(order, starts)
    inverse = put(empty_like(order), order, cumulative_sum(starts_run) - 1)
    return UniqueAll(take(flat, first), first, inverse.reshape(x.shape), _run_lengths(starts, x))


def _starts_run(ordered: Tensor) -> Tensor:
    """Whether each element differs from the one before it."""
    return pad(ordered[1:] != ordered[:-1], (int(ordered.size != 0), 0), constant_values=True)


def _run_lengths(starts: Tensor, x: Tensor) -> Tensor:
    return diff(pad(starts, (0, 1), constant_values=x.size))


def _look_up(x: Tensor, members: Tensor) -> Tensor | None:
    """`isin` by a table, which takes no sort and no search, if the members are close integers."""
    dtype, count = dtype_of(x), x.size + members.size
    if dtype.is_float or stream.tracing.get() or not isinstance(count, int):
        return None
    evaluate(least := min(members), greatest := max(members))
    low, high = int(least), int(greatest)
    if high - low > _TABLE_BYTES * count:
        return None

    def slot(numbers: Tensor) -> Tensor:
        return numbers.astype(DType.INT64) - least.astype(DType.INT64)

    # One more slot, left false, stands for everything out of range.
    table = put(zeros(high - low + 2, dtype=DType.BOOL, device=members.device), slot(members), True)
    return take(table, where(clip(x, low, high) == x, slot(x), high - low + 1))


def _promoted(x1: Any, x2: Any) -> tuple[Tensor, Tensor]:
    """Two tensors of one ordered type."""
    if not (tensors := [x for x in (x1, x2) if isinstance(x, Tensor)]):
        raise ArgumentError("At least one operand must be a tensor. Convert it with `asarray`.")
    anchor = tensors[0]
    operands = [
        x if isinstance(x, Tensor | int | float) else asarray(x, device=anchor.device)
        for x in (x1, x2)
    ]
    dtype = result_type(*operands)
    if dtype.is_integer and any(
        isinstance(x, int) and not dtype.min <= x <= dtype.max for x in operands
    ):
        dtype = DType.INT64
    first, second = (as_numbers(beside(anchor, x, dtype)) for x in operands)
    return first, second
