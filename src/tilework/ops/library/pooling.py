"""Average and max pooling, of any rank."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import (
    Dim,
    Node,
    OperationIr,
    Shape,
    TensorType,
    element_count,
    exact_div,
    plain_dtype,
)
from tilework.ir import image_rules as rules
from tilework.ir.image_rules import Padding, Steps
from tilework.ir.rules import replace_axis
from tilework.ops.implementation import (
    Decomposition,
    Element,
    Implementation,
    Kernel,
    PerOperation,
    call,
)
from tilework.ops.library.windows import Tap, fold_window, padded, row_major, surrounded, under_tap
from tilework.tile import Position, Ref, Tile, where, widen
from tilework.tile.ir import INDEX


def _pool(name: str, x: Ref, at: Position, window: Steps, stride: Steps, dilation: Steps) -> Tile:
    def term(tap: Tap) -> Tile:
        return widen(x[at[:2] + under_tap(at[2:], tap, stride, dilation)])

    return fold_window(name, term, at, window, plain_dtype(x.dtype).compute, stride[-1])


def widened(x: Node, widths: Sequence[tuple[Dim, Dim]], value: float) -> Node:
    """`x` padded, in a copy only if its lines are."""
    is_free = widths[-1] == (0, 0) and 0 not in x.shape
    return surrounded(x, widths, value, is_view=True) if is_free else padded(x, widths, value)


def covered(x: Node, value: float, result: TensorType, settings: dict[str, Any]) -> Node:
    """`x` padded so far that every window lies inside."""
    spans, widths = map(rules.span, settings["window"], settings["dilation"]), []
    axes = x.shape[2:], result.shape[2:], spans, settings["stride"], settings["padding"]
    for size, count, reach, step, (before, after) in zip(*axes, strict=True):
        needed = (count - 1) * step + reach - before - size
        most = after + (step - 1) * settings["ceil_mode"]
        widths.append((before, max(needed, 0) if isinstance(needed, int) else most))
    return widened(x, widths, value)


@tile.kernel
def window_max(out: Ref, x: Ref, *, window: Steps, stride: Steps, dilation: Steps) -> None:
    for at in tile.grid(*out.shape):
        out[at] = _pool("maximum", x, at, window, stride, dilation)


def _winner(
    x: Ref,
    at: Position,
    largest: Tile,
    number: Callable[[Tap, Position], Tile],
    dtype: DType,
    *,
    window: Steps,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    sizes: Shape,
) -> Tile:
    """As in PyTorch, a window's last NaN wins, or else its first maximum. Padding never does."""

    def rank(tap: Tap) -> Tile:
        places = under_tap(at[2:], tap, stride, dilation)
        element = widen(x[at[:2] + places])
        own, wins = number(tap, places), element == largest
        for place, size, (before, _) in zip(places, sizes, padding, strict=True):
            if before:
                wins &= (place >= before) & (place < size + before)
        last = tile.astype(element_count(sizes) if dtype is INDEX else dtype.max, dtype)
        return where(element != element, -1 - own, where(wins, own, last))

    best = fold_window("minimum", rank, at, window, dtype, stride[-1])
    return where(best < 0, -1 - best, best)


@tile.kernel
def window_argmax(out: Ref, x: Ref, largest: Ref, **settings: Any) -> None:
    """The winner's number within its channel."""

    def number(tap: Tap, places: Position) -> Tile:
        inside = (i - before for i, (before, _) in zip(places, settings["padding"], strict=True))
        return row_major(inside, settings["sizes"], INDEX)

    for at in tile.grid(*out.shape):
        out[at] = call(_winner, settings, x, at, widen(largest[at]), number, INDEX)


@tile.kernel
def window_choice(out: Ref, x: Ref, **settings: Any) -> None:
    """The winner's number within its window."""
    window, stride, dilation = (settings[name] for name in ("window", "stride", "dilation"))

    def number(tap: Tap, places: Position) -> Tile:
        return row_major(tap, window, DType.INT32)

    for at in tile.grid(*out.shape):
        largest = _pool("maximum", x, at, window, stride, dilation)
        out[at] = call(_winner, settings, x, at, largest, number, DType.INT32)


def _max_pool(x: Node, **settings: Any) -> Node:
    return _max_pool_with_indices(x, **settings)[0]


def _max_pool_with_indices(x: Node, **settings: Any) -> Sequence[Node]:
    values, indices = rules.max_pool_with_indices(x.type, **settings)
    whole = covered(x, -math.inf, values, settings)
    (largest,) = x.builder.custom("window_max", [whole], [values], settings)
    settings["sizes"] = x.shape[2:]
    return largest, *x.builder.custom("window_argmax", [whole, largest], [indices], settings)


def _window_count(
    at: Position,
    result: TensorType,
    *,
    window: Steps,
    stride: Steps,
    dilation: Steps,
    counted: tuple[tuple[int, Dim], ...] | None,
    divisor: int,
) -> Tile:
    """`divisor`, or how many taps lie in the ranges that are `counted`."""
    dtype = plain_dtype(result.dtype).compute
    count = tile.astype(1 if counted else divisor, dtype)
    for axis, ends in enumerate(counted or ()):
        start, gap = at[2 + axis] * stride[axis], dilation[axis]
        low, high = (tile.clamp(-((start - end) // gap), window[axis] + 1) for end in ends)
        count *= tile.astype(tile.astype(high - low, DType.INT32), dtype)
    return count


@tile.kernel
def window_mean(out: Ref, x: Ref, **settings: Any) -> None:
    window, stride, dilation = (settings[name] for name in ("window", "stride", "dilation"))
    for at in tile.grid(*out.shape):
        count = call(_window_count, settings, at, TensorType(out.shape, out.dtype))
        out[at] = _pool("add", x, at, window, stride, dilation) / count


def mean_settings(
    x: Node, *, count_padding: bool, divisor: int | None, **settings: Any
) -> dict[str, Any]:
    """An average pool's attributes, as `_window_count` takes them."""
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
    return settings


def _avg_pool(x: Node, **settings: Any) -> Node:
    result, settings = rules.avg_pool(x.type, **settings), mean_settings(x, **settings)
    whole = covered(x, 0.0, result, settings)
    return x.builder.custom("window_mean", [whole], [result], settings)[0]


def bin_range(number: Tile, length: Dim, bins: Dim) -> tuple[Tile, Tile]:
    """The start and the length of one of equal parts of an axis, widened to whole elements."""
    start = number * length // bins
    return start, ((number + 1) * length + (bins - 1)) // bins - start


def bin_sum(
    term: Callable[[Position], Tile], at: Position, axis: int, length: Dim, bins: Dim, dtype: DType
) -> Tile:
    start, count = bin_range(at[axis], length, bins)
    total = tile.var(at, tile.astype(0, dtype))
    for t in tile.loop(tile.astype(length, INDEX) // bins + 2, size=1):
        element = term((*at[:axis], tile.clamp(start + t, length), *at[axis + 1 :]))
        total += where(t < count, widen(element), 0.0)
    return total.value


@tile.kernel
def bin_mean(out: Ref, x: Ref, *, axis: int) -> None:
    length, bins, dtype = x.shape[axis], out.shape[axis], plain_dtype(x.dtype).compute
    for at in tile.grid(*out.shape):
        count = tile.astype(bin_range(at[axis], length, bins)[1], dtype)
        out[at] = bin_sum(x.__getitem__, at, axis, length, bins, dtype) / count


def even_bins(x: Node, size: Shape) -> dict[str, Any] | None:
    """The attributes of the average pool that gives this size, if there is one."""
    window = tuple(map(exact_div, x.shape[2:], size))
    if not all(isinstance(taps, int) for taps in window):
        return None
    settings = {"padding": ((0, 0),) * len(size), "dilation": (1,) * len(size)}
    return {"window": window, "stride": window, **settings}


def _adaptive_avg_pool(x: Node, *, size: Shape) -> Node:
    if set(size) == {1}:
        return x.apply("mean", x, axes=tuple(range(2, x.ndim)), keepdims=True)
    if settings := even_bins(x, size):
        return x.apply(f"avg_pool{len(size)}d", x, **settings)
    y, dtype = x, plain_dtype(x.dtype)
    for axis, bins in enumerate(size, start=2):
        means = TensorType(replace_axis(y.shape, axis, bins), dtype.compute)
        (y,) = x.builder.custom("bin_mean", [y], [means], {"axis": axis})
    return y.astype(dtype)


def _reading_once(source: tile.Source) -> PerOperation:
    """Where windows do not overlap, what gives their elements can run inside the kernel."""

    def choose(op: OperationIr) -> Kernel:
        overlaps = any(map(operator.gt, op.attribute("window"), op.attribute("stride")))
        return Kernel(source, streams=() if overlaps else (0,))

    return PerOperation(choose)


_POOLS: dict[str, Callable[..., Node | Sequence[Node]]] = {
    "avg_pool{}d": _avg_pool,
    "adaptive_avg_pool{}d": _adaptive_avg_pool,
    "max_pool{}d": _max_pool,
    "max_pool{}d_with_indices": _max_pool_with_indices,
}
IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name.format(rank): Decomposition(_POOLS[name]) for name in _POOLS for rank in (1, 2, 3)},
    **{each.name: _reading_once(each) for each in (window_max, window_choice, window_mean)},
    **{each.name: Kernel(each) for each in (window_argmax, bin_mean)},
    "window_counts": Element(_window_count),
}
