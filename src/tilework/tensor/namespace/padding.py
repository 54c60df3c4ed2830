"""`pad`, with NumPy's modes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, as_shape, is_nonnegative
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import arange, as_operand, beside
from tilework.tensor.namespace.elementwise import clip, minimum
from tilework.tensor.namespace.indexing import take
from tilework.tensor.namespace.manipulation import concat
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = ["pad"]

# By axis, how many elements go before and after.
Widths = dict[int, tuple[Dim, ...]]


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


@rehearsed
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
    if mode != "constant":
        return _extend(x, {axis: pair for axis, pair in enumerate(widths) if pair != (0, 0)}, mode)
    if isinstance(constant_values, Tensor) or np.ndim(constant_values) == 0:
        return _fill(x, dict(enumerate(widths)), constant_values)

    padded = x.copy()
    for axis, (first, last) in enumerate(_pairs(constant_values, x.ndim, "constant_values")):
        before, after = widths[axis]
        padded = _fill(_fill(padded, {axis: (before, 0)}, first), {axis: (0, after)}, last)
    return padded


def _fill(x: Tensor, widths: Widths, value: Any) -> Tensor:
    pairs = [widths.get(axis, (0, 0)) for axis in range(x.ndim)]
    before, after = (tuple(pair[end] for pair in pairs) for end in (0, 1))
    return apply("pad", x, beside(x, value, dtype_of(x)), before=before, after=after)


def _extend(x: Tensor, widths: Widths, mode: str) -> Tensor:
    """Join three parts along the last padded axis. Each gathers whole lines along the others."""
    if not widths:
        return x.copy()
    if any(x.shape[axis] == 0 for axis in widths):
        raise ShapeError(f"{x.type} has no element to {mode}-pad with. Use the constant mode.")

    def shown(part: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
        positions = arange(count, device=x.device) + as_operand(start)
        return take(part, _SOURCES[mode](positions, as_operand(x.shape[axis])), axis=axis)

    *outer, (last, (before, after)) = widths.items()
    parts = [shown(x, last, -before, before), x, shown(x, last, x.shape[last], after)]
    for axis, (before, after) in outer:
        parts = [shown(part, axis, -before, before + x.shape[axis] + after) for part in parts]
    return concat([part for part in parts if part.shape[last] != 0], axis=last)


def _pairs(given: Any, rank: int, name: str) -> Any:
    if isinstance(given, int):
        return [(given, given)] * rank
    try:
        return np.broadcast_to(np.asarray(given, object), (rank, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"`{name}` cannot be {given!r}. Give one number, one pair, or {rank} pairs."
        ) from None
