"""`pad`, with NumPy's modes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, as_shape, is_nonnegative
from tilework.tensor.arguments import dtype_of
from tilework.tensor.creation import arange, as_operand, beside
from tilework.tensor.elementwise import clip, minimum
from tilework.tensor.indexing import take
from tilework.tensor.manipulation import concat
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = ["pad"]


def _mirror(position: Tensor, period: Any, far_image: Any) -> Tensor:
    phase = position % period
    return minimum(phase, far_image - phase)


# The element that each mode shows at a position outside an axis of `size` elements.
_SOURCES: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "edge": lambda position, size: clip(position, 0, size - 1),
    "reflect": lambda position, size: _mirror(position, 2 * size - 2, 2 * size - 2),
    "symmetric": lambda position, size: _mirror(position, 2 * size, 2 * size - 1),
    "wrap": lambda position, size: position % size,
}


def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`x` with elements added at both ends of each axis.

    `pad_width` and `constant_values` are each one number, one `(before, after)` pair, or a pair
    for each axis. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    if mode != "constant" and mode not in _SOURCES:
        raise ArgumentError(f"There is no mode {mode!r}. Use constant, {', '.join(_SOURCES)}.")
    widths = [as_shape(pair) for pair in _pairs(pad_width, expect_tensor(x).ndim, "pad_width")]
    if any(is_nonnegative(-1 - width) for pair in widths for width in pair):
        raise ShapeError("No width may be negative. Slice the tensor to crop it.")
    if mode == "constant" and (
        isinstance(constant_values, Tensor) or np.ndim(constant_values) == 0
    ):
        return _fill(x, dict(enumerate(widths)), constant_values)

    padded = x.copy()
    for axis, (before, after) in enumerate(widths):
        if mode == "constant":
            first, last = _pairs(constant_values, x.ndim, "constant_values")[axis]
            padded = _fill(_fill(padded, {axis: (before, 0)}, first), {axis: (0, after)}, last)
        elif (before, after) != (0, 0):
            padded = _extend(padded, axis, before, after, mode)
    return padded


def _fill(x: Tensor, widths: dict[int, tuple[Dim, ...]], value: Any) -> Tensor:
    before, after = ([widths.get(axis, (0, 0))[end] for axis in range(x.ndim)] for end in (0, 1))
    return apply("pad", x, beside(x, value, dtype_of(x)), before=before, after=after)


def _extend(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    if (size := x.shape[axis]) == 0:
        raise ShapeError(f"Axis {axis} has no element to {mode}-pad with. Use the constant mode.")
    length = as_operand(size)
    left = arange(before, device=x.device) - as_operand(before)
    right = arange(after, device=x.device) + length
    head, tail = (take(x, _SOURCES[mode](at, length), axis=axis) for at in (left, right))
    return concat([part for part in (head, x, tail) if part.shape[axis] != 0], axis=axis)


def _pairs(given: Any, rank: int, name: str) -> Any:
    try:
        return np.broadcast_to(np.asarray(given, object), (rank, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"`{name}` cannot be {given!r}. Give one number, one pair, or {rank} pairs."
        ) from None
