"""Average and max pooling, of any rank."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Dim, Node, Shape, TensorType, element_count, exact_div, plain_dtype
from tilework.ir import image_rules as rules
from tilework.ir.image_rules import Padding, Steps
from tilework.ir.rules import replace_axis
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library.windows import Tap, fold_window, padded, surrounded, under_tap
from tilework.tile import Position, Ref, Tile, where, widen
from tilework.tile.ir import INDEX


def _pool(name: str, x: Ref, at: Position, window: Steps, stride: Steps, dilation: Steps) -> Tile:
    def term(tap: Tap) -> Tile:
        return widen(x[at[:2] + under_tap(at[2:], tap, stride, dilation)])

    return fold_window(name, term, at, window, plain_dtype(x.dtype).compute, stride[-1])


def _covered(x: Node, value: float, result: TensorType, settings: dict[str, Any]) -> Node:
    """`x` padded so far that every window lies inside."""
    spans, widths = map(rules.span, settings["window"], settings["dilation"]), []
    axes = x.shape[2:], result.shape[2:], spans, settings["stride"], settings["padding"]
    for size, count, reach, step, (before, after) in zip(*axes, strict=True):
        needed = (count - 1) * step + reach - before - size
        most = after + (step - 1) * settings["ceil_mode"]
        widths.append((before, max(needed, 0) if isinstance(needed, int) else most))
    is_free = widths[-1] == (0, 0) and 0 not in x.shape
    return surrounded(x, widths, value, is_view=True) if is_free else padded(x, widths, value)


@tile.kernel
def window_max(out: Ref, x: Ref, *, window: Steps, stride: Steps, dilation: Steps) -> None:
    for at in tile.grid(*out.shape):
        out[at] = _pool("maximum", x, at, window, stride, dilation)


@tile.kernel
def window_argmax(
    out: Ref,
    x: Ref,
    largest: Ref,
    *,
    window: Steps,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    sizes: Shape,
) -> None:
    """As in PyTorch, a window's last NaN wins, or else its first maximum. Padding never does."""

    def rank(at: Position, tap: Tap) -> Tile:
        places = under_tap(at[2:], tap, stride, dilation)
        element = widen(x[at[:2] + places])
        number, wins = tile.astype(0, INDEX), element == widen(largest[at])
        for place, size, (before, _) in zip(places, sizes, padding, strict=True):
            number = number * size + (place - before)
            wins &= (place >= before) & (place < size + before)
        return where(element != element, -1 - number, where(wins, number, element_count(sizes)))

    for at in tile.grid(*out.shape):
        best = fold_window("minimum", partial(rank, at), at, window, INDEX, stride[-1])
        out[at] = where(best < 0, -1 - best, best)


def _max_pool(x: Node, **settings: Any) -> Node:
    return _max_pool_with_indices(x, **settings)[0]


def _max_pool_with_indices(x: Node, **settings: Any) -> Sequence[Node]:
    values, indices = rules.max_pool_with_indices(x.type, **settings)
    whole = _covered(x, -math.inf, values, settings)
    (largest,) = x.builder.custom("window_max", [whole], [values], settings)
    settings["sizes"] = x.shape[2:]
    return largest, *x.builder.custom("window_argmax", [whole, largest], [indices], settings)


@tile.kernel
def window_mean(
    out: Ref,
    x: Ref,
    *,
    window: Steps,
    stride: Steps,
    dilation: Steps,
    counted: tuple[tuple[int, Dim], ...] | None,
    divisor: int,
) -> None:
    """Each sum over `divisor`, or over how many taps lie in the ranges that are `counted`."""
    for at in tile.grid(*out.shape):
        total = _pool("add", x, at, window, stride, dilation)
        count = tile.astype(1 if counted else divisor, total.dtype)
        for axis, ends in enumerate(counted or ()):
            start, gap = at[2 + axis] * stride[axis], dilation[axis]
            low, high = (tile.clamp(-((start - end) // gap), window[axis] + 1) for end in ends)
            count *= tile.astype(tile.astype(high - low, DType.INT32), total.dtype)
        out[at] = total / count


def _avg_pool(x: Node, *, count_padding: bool, divisor: int | None, **settings: Any) -> Node:
    result = rules.avg_pool(x.type, **settings)
    padding, ceil_mode = settings["padding"], settings["ceil_mode"]
    counted = tuple(
        (0, before + size + after) if count_padding else (before, before + size)
        for size, (before, after) in zip(x.shape[2:], padding, strict=True)
    )
    varies = divisor is None and (ceil_mode or (not count_padding and any(map(any, padding))))
    sizes = zip(settings["window"], x.shape[2:], padding, strict=True)
    if varies and set(settings["dilation"]) == {1}:
        # A window may be far larger than the image, and its taps outside add nothing.
        settings["window"] = tuple(
            min(taps, size + sum(widths)) if isinstance(size, int) else taps
            for taps, size, widths in sizes
        )
    settings["counted"] = counted if varies else None
    settings["divisor"] = divisor or math.prod(settings["window"])
    whole = _covered(x, 0.0, result, settings)
    return x.builder.custom("window_mean", [whole], [result], settings)[0]


@tile.kernel
def bin_mean(out: Ref, x: Ref, *, axis: int) -> None:
    """The mean of each of equal parts of an axis, widened to whole elements."""
    length, bins = x.shape[axis], out.shape[axis]
    for at in tile.grid(*out.shape):
        start = at[axis] * length // bins
        count = ((at[axis] + 1) * length + (bins - 1)) // bins - start
        total = tile.var(at, tile.astype(0, plain_dtype(x.dtype).compute))
        for t in tile.loop(tile.astype(length, INDEX) // bins + 2, size=1):
            element = x[(*at[:axis], tile.clamp(start + t, length), *at[axis + 1 :])]
            total += where(t < count, widen(element), 0.0)
        out[at] = total.value / tile.astype(count, total.value.dtype)


def _adaptive_avg_pool(x: Node, *, size: Shape) -> Node:
    if set(size) == {1}:
        return x.apply("mean", x, axes=tuple(range(2, x.ndim)), keepdims=True)
    window = tuple(map(exact_div, x.shape[2:], size))
    if all(isinstance(taps, int) for taps in window):
        settings = {"padding": ((0, 0),) * len(size), "dilation": (1,) * len(size)}
        return x.apply(f"avg_pool{len(size)}d", x, window=window, stride=window, **settings)
    y, dtype = x, plain_dtype(x.dtype)
    for axis, bins in enumerate(size, start=2):
        means = TensorType(replace_axis(y.shape, axis, bins), dtype.compute)
        (y,) = x.builder.custom("bin_mean", [y], [means], {"axis": axis})
    return y.astype(dtype)


_POOLS: dict[str, Callable[..., Node | Sequence[Node]]] = {
    "avg_pool{}d": _avg_pool,
    "adaptive_avg_pool{}d": _adaptive_avg_pool,
    "max_pool{}d": _max_pool,
    "max_pool{}d_with_indices": _max_pool_with_indices,
}
IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name.format(rank): Decomposition(_POOLS[name]) for name in _POOLS for rank in (1, 2, 3)},
    **{each.name: Kernel(each) for each in (window_max, window_argmax, window_mean, bin_mean)},
}
