"""The gradients of pooling. Each element gathers from the windows over it, so none is scattered."""

import math
from collections.abc import Callable
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, OperationIr, Shape, TensorType, ceil_div, plain_dtype
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ir.rules import replace_axis
from tilework.ops.implementation import (
    Decomposition,
    Element,
    Implementation,
    Kernel,
    PerOperation,
    call,
)
from tilework.ops.library import pooling
from tilework.ops.library.windows import Tap, as_launch, fold_window
from tilework.tile import Position, Ref, Tile, where, widen


def _windows_over(*, window: Steps, stride: Steps, dilation: Steps) -> Steps:
    """Along each axis, the most windows that span an element."""
    spans: Any = map(span, window, dilation)
    return tuple(map(ceil_div, spans, stride))


def _gathered(
    at: Position,
    result: TensorType,
    gradient: Ref,
    choices: Ref | None = None,
    *,
    window: Steps,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
) -> Tile:
    """The sum over the windows that hold an element, or only those whose choice it is."""
    counts = _windows_over(window=window, stride=stride, dilation=dilation)

    def term(back: Tap) -> Tile:
        place, tap, holds = [*at[:2]], tile.astype(0, tile.INDEX), tile.astype(True, DType.BOOL)
        axes = at[2:], back, counts, window, stride, padding, dilation
        for i, j, count, taps, step, (before, _), gap in zip(*axes, strict=True):
            if (taps, step, before) == (1, 1, 0):
                place.append(i)
                continue
            offset = (i + before) % step + j * step
            place.append((count - 1 - j) + (i + before if step == 1 else (i + before) // step))
            tap = tap * taps + offset // gap
            if count * step != taps or gap != 1:
                holds &= (offset % gap == 0) & (offset // gap < taps)
        if choices is not None:
            holds &= choices[(*place,)] == tile.astype(tap, plain_dtype(choices.dtype))
        return where(holds, widen(gradient[(*place,)]), 0.0)

    return fold_window("add", term, at, counts, plain_dtype(result.dtype).compute)


def _choose_gather(op: OperationIr) -> Element | Kernel:
    """Without overlap it only enlarges a smaller tensor, which is cheaper to read again."""
    overlaps = set(call(_windows_over, op.attributes)) != {1}
    return as_launch(_gathered, streams=()) if overlaps else Element(_gathered, is_free=True)


def _gather(x: Node, settings: dict[str, Any], *windows: Node) -> Node:
    """`windows` have an element for each, and gain zeros for those that would overhang `x`."""
    stride, widths = settings["stride"], []
    counts = call(_windows_over, settings)
    axes = x.shape[2:], windows[0].shape[2:], counts, stride, settings["padding"]
    for size, results, count, step, (before, _) in zip(*axes, strict=True):
        missing = (size + before - 1) // step + 1 - results
        widths.append((count - 1, max(missing, 0) if isinstance(missing, int) else count))
    operands = [pooling.widened(each, widths, 0) for each in windows]
    return x.builder.custom("window_gather", operands, [x.type], settings)[0]


def _max_pool_backward(gradient: Node, x: Node, **settings: Any) -> Node:
    whole = pooling.covered(x, -math.inf, gradient.type, settings)
    dtype = DType.UINT8 if math.prod(settings["window"]) <= DType.UINT8.max else DType.INT32
    taps = TensorType(gradient.shape, dtype)
    (choices,) = x.builder.custom(
        "window_choice", [whole], [taps], settings | {"sizes": x.shape[2:]}
    )
    return _gather(x, settings, gradient, choices)


def _avg_pool_backward(gradient: Node, x: Node, **settings: Any) -> Node:
    settings = pooling.mean_settings(x, **settings)
    counts = TensorType((1, 1, *gradient.shape[2:]), plain_dtype(x.dtype).compute)
    (divisors,) = x.builder.custom("window_counts", [], [counts], settings)
    return _gather(x, settings, gradient.astype(plain_dtype(counts.dtype)) / divisors)


@tile.kernel
def bin_gather(out: Ref, gradient: Ref, *, axis: int) -> None:
    """The bins that hold an element are found as the elements of a bin are."""
    bins, length = gradient.shape[axis], out.shape[axis]

    def share(at: Position) -> Tile:
        value = widen(gradient[at])
        return value / tile.astype(pooling.bin_range(at[axis], length, bins)[1], value.dtype)

    for at in tile.grid(*out.shape):
        out[at] = pooling.bin_sum(share, at, axis, bins, length, plain_dtype(out.dtype))


def _adaptive_avg_pool_backward(gradient: Node, x: Node, *, size: Shape) -> Node:
    if settings := pooling.even_bins(x, size):
        return x.apply(f"avg_pool{len(size)}d_backward", gradient, x, **settings)
    dtype = plain_dtype(x.dtype)
    for axis in range(2, x.ndim):
        if gradient.shape[axis] != x.shape[axis]:
            result = TensorType(replace_axis(gradient.shape, axis, x.shape[axis]), dtype.compute)
            (gradient,) = x.builder.custom("bin_gather", [gradient], [result], {"axis": axis})
    return gradient.astype(dtype)


_POOLS: dict[str, Callable[..., Node]] = {
    "avg_pool{}d_backward": _avg_pool_backward,
    "adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    "max_pool{}d_backward": _max_pool_backward,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
}
IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name.format(rank): Decomposition(_POOLS[name]) for name in _POOLS for rank in (1, 2, 3)},
    "window_gather": PerOperation(_choose_gather),
    "bin_gather": Kernel(bin_gather),
}
