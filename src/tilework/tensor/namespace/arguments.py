"""Checks of the arguments that many functions share."""

import operator
from collections.abc import Sequence
from typing import Any

from tilework.dtypes import DType
from tilework.errors import ArgumentError, DTypeError, ShapeError, TileworkError
from tilework.ir import normalize_axis, plain_dtype
from tilework.tensor.tensor import Tensor, expect_tensor

Axes = int | Sequence[int] | None


def integer(given: Any, name: str) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise DTypeError(f"`{name}` cannot be {given!r}. Use an integer.") from None


def integers(given: Any, name: str) -> tuple[int, ...]:
    """One integer or several."""
    is_many = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    return tuple(integer(each, name) for each in (given if is_many else [given]))


def dtype_of(x: Tensor) -> DType:
    """The type that reading an element of `x` gives."""
    return plain_dtype(expect_tensor(x).dtype)


def expect_integers(x: Tensor, role: str, error: type[TileworkError] = DTypeError) -> None:
    if not dtype_of(x).is_integer:
        raise error(f"{role} cannot be {x.dtype}. Convert it to an integer type with `astype`.")


def resolve_axis(x: Tensor, axis: int | None) -> int:
    """Counted from the front. `None` means the one axis of a vector."""
    rank = expect_tensor(x).ndim
    if axis is None and rank != 1:
        raise ArgumentError(f"{x.type} is not a vector, so it has no default axis. Give an `axis`.")
    return normalize_axis(0 if axis is None else integer(axis, "axis"), rank)


def resolve_axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    """Counted from the front. `None` means every axis."""
    rank = len(expect_tensor(x).shape)
    if type(axis) is int:
        return (normalize_axis(axis, rank),)
    return tuple(range(rank)) if axis is None else distinct_axes(axis, rank)


def distinct_axes(axis: int | Sequence[int], rank: int) -> tuple[int, ...]:
    axes = tuple(normalize_axis(each, rank) for each in integers(axis, "axis"))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{axis} repeats an axis. List each once.")
    return axes
