"""Sliding windows of any rank: what convolution and pooling share."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, TypeAlias

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Dim, Node, Shape, TensorType, element_count
from tilework.ir.image_rules import Steps
from tilework.ops.implementation import Element, Implementation, Kernel, call
from tilework.tile import Position, Ref, Tile
from tilework.tile.ir import identity

# A place in a window.
Tap: TypeAlias = Sequence[Tile | int]

# Up to this many taps are written out, so that their running total stays in a register.
_MOST_UNROLLED = 64
# At a larger stride, neighbouring taps are closer in memory than neighbouring windows.
_DENSE_STRIDE = 4


def padded(x: Node, padding: Sequence[tuple[Dim, Dim]], value: float = 0.0) -> Node:
    """`x` with widths added before and after each of its last axes."""
    if not any(width != 0 for widths in padding for width in widths):
        return x
    before, after = zip(*[(0, 0)] * (x.ndim - len(padding)), *padding, strict=True)
    fill = x.apply("full", value, shape=(), dtype=x.dtype)
    return x.apply("pad", x, fill, before=before, after=after)


def surrounded(
    x: Node,
    padding: Sequence[tuple[Dim, Dim]],
    value: float = 0.0,
    is_view: bool = False,
    dtype: DType | None = None,
) -> Node:
    """`padded` as a formula, which is quick if the last axis is left alone. A width may cut."""
    widths = [*[(0, 0)] * (x.ndim - len(padding)), *padding]
    shape = tuple(a + size + b for size, (a, b) in zip(x.shape, widths, strict=True))
    if all(pair == (0, 0) for pair in widths):
        return x.astype(dtype) if dtype else x
    name, settings = (
        "surround_view" if is_view else "surround",
        {"widths": (*widths,), "fill": value},
    )
    return x.builder.custom(name, [x], [TensorType(shape, dtype or x.dtype)], settings)[0]


def _surround(at: Position, result: TensorType, x: Ref, *, widths: Any, fill: float) -> Tile:
    places, tests = list(at), []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if (before, after) != (0, 0):
            places[axis] = tile.clamp(at[axis] - before, size)
            tests.append(places[axis] == at[axis] - before)
    return tile.where(reduce(operator.and_, tests), x[tuple(places)], fill)


def arranged(x: Node) -> Node:
    """A view that goes to memory, in its own order, if a kernel would read it many times."""
    return x.builder.custom("arrange", [x], [x.type])[0]


def cropped(x: Node, sizes: Shape, starts: Shape | None = None) -> Node:
    """A part of the last axes of `x`."""
    leading = x.shape[: x.ndim - len(sizes)]
    if (*leading, *sizes) == x.shape:
        return x
    starts = (0,) * len(leading) + (starts or (0,) * len(sizes))
    return x.apply("slice", x, starts=starts, steps=(1,) * x.ndim, shape=(*leading, *sizes))


def digits(number: Tile, sizes: Shape) -> list[Tile]:
    """The position of the element with this row-major number."""
    return [number // element_count(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]


def row_major(position: Iterable[Tile | int], sizes: Shape, dtype: DType) -> Tile:
    """The number of the element at this position."""
    number = tile.astype(0, dtype)
    for i, size in zip(position, sizes, strict=True):
        number = number * tile.astype(size, dtype) + tile.astype(i, dtype)
    return number


def under_tap(at: Sequence[Tile], tap: Tap, stride: Steps, dilation: Steps) -> Position:
    """Where in the padded image a tap of the window number `at` lies."""
    return tuple(
        t * gap + (i if step == 1 else i * step)
        for i, t, step, gap in zip(at, tap, stride, dilation, strict=True)
    )


def fold_window(
    name: str,
    term: Callable[[Tap], Tile],
    at: Position,
    window: Steps,
    dtype: DType,
    stride: int = 1,
) -> Tile:
    """Reduce `term` over the taps of each window of the tile `at`. `stride` is the last axis'."""
    is_sparse = min(stride, window[-1]) > _DENSE_STRIDE
    if math.prod(window) <= _MOST_UNROLLED and not is_sparse:
        return reduce(partial(tile.apply, name), map(term, product(*map(range, window))))
    total = tile.var(at, tile.astype(identity(name, dtype), dtype))
    for line in tile.loop(math.prod(window[:-1]), size=1):
        for last in tile.loop(window[-1], size=None if is_sparse else 1):
            part = term((*digits(line, window[:-1]), last))
            part = tile.reduce(name, part, last) if is_sparse else part
            total.value = tile.apply(name, total.value, part)
    return total.value


def as_launch(formula: Callable[..., Tile], streams: tuple[int, ...]) -> Kernel:
    """The kernel that stores a formula. What gives the inputs that it `streams` runs inside it."""

    @tile.kernel
    def store(out: Ref, *inputs: Ref, **attributes: Any) -> None:
        for at in tile.grid(*out.shape):
            out[at] = call(formula, attributes, at, TensorType(out.shape, out.dtype), *inputs)

    return Kernel(store, streams)


_COPIES: dict[str, Callable[..., Tile]] = {
    "arrange": lambda at, result, x: x[at],
    "surround": _surround,
}
IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name: Element(formula) for name, formula in _COPIES.items()},
    **{f"{name}_copy": as_launch(formula, (0,)) for name, formula in _COPIES.items()},
    "surround_view": Element(_surround, is_free=True),
}
