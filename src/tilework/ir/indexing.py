"""NumPy's basic indexing, resolved to a slice and a reshape."""

import operator
from typing import Any, NamedTuple

from tilework.errors import ArgumentError, IndexOutOfRangeError, InvalidIndexError
from tilework.ir.dims import Dim, Expr, Shape, ceil_div, is_nonnegative

_LONGEST_STEP = 1 << 62


class Selection(NamedTuple):
    # One of each for every axis of the indexed tensor.
    starts: Shape
    steps: tuple[int, ...]
    sizes: Shape
    # `sizes`, less the axes that an integer picked from, and with new axes of one.
    shape: Shape


def resolve_index(index: Any, shape: Shape) -> Selection:
    """What `x[index]` selects. A bound on a symbolic axis is not clamped: it must lie inside."""
    ranges: list[tuple[Dim, int, Dim]] = []
    result: list[Dim] = []
    for item in _expand_ellipsis(index, len(shape)):
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            ranges.append(_resolve_slice(item, shape[len(ranges)]))
            result.append(ranges[-1][2])
        else:
            length = shape[len(ranges)]
            position = _position(item, length)
            if is_nonnegative(-1 - position) or is_nonnegative(position - length):
                raise IndexOutOfRangeError(
                    f"Index {item} is outside axis {len(ranges)}. Use one in [-{length}, {length})."
                )
            ranges.append((position, 1, 1))
    starts, steps, sizes = zip(*ranges, strict=True) if ranges else ((), (), ())
    return Selection(starts, steps, sizes, tuple(result))


def _expand_ellipsis(index: Any, rank: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise IndexOutOfRangeError(
            f"Too many indices. Give at most {rank}, and at most one ellipsis."
        )
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * missing
    return items


def _resolve_slice(item: slice, length: Dim) -> tuple[Dim, int, Dim]:
    """Its start, step and size."""
    step = 1 if item.step is None else _integer(item.step)
    if step == 0:
        raise ArgumentError("A slice cannot have a step of 0. Use a positive or a negative one.")
    # No axis is this long, and a longer step would overflow a symbolic size.
    step = max(-_LONGEST_STEP, min(step, _LONGEST_STEP))
    first, end = (0, length) if step > 0 else (length - 1, -1)
    low, high = (first, end) if step > 0 else (end, first)

    def bound(given: Any, default: Dim) -> Dim:
        position = default if given is None else _position(given, length)
        if is_nonnegative(low - position):
            return low
        return high if is_nonnegative(position - high) else position

    start, stop = bound(item.start, first), bound(item.stop, end)
    size = ceil_div(stop - start if step > 0 else start - stop, abs(step))
    return (0, 1, 0) if is_nonnegative(-size) else (start, step, size)


def _position(given: Any, length: Dim) -> Dim:
    position = given if isinstance(given, Expr) else _integer(given)
    return position + length if position != 0 and is_nonnegative(-position) else position


def _integer(given: Any) -> int:
    if isinstance(given, bool) or getattr(given, "ndim", 0) > 0 or not hasattr(given, "__index__"):
        raise InvalidIndexError(
            f"Cannot index with a {type(given).__name__}. "
            "Use integers and slices, or on a Tensor also integer arrays and masks."
        )
    return operator.index(given)
