"""Reductions over any axes."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import element_count, plain_dtype
from tilework.ops.implementation import Implementation, Kernel
from tilework.tile import Ref, Tile, where
from tilework.tile.ir import INDEX, identity

Axes = tuple[int, ...]


def _around(out: Ref, x: Ref, axes: Axes) -> tuple[Ref, Ref]:
    """The two as out[outer, inner] and x[outer, reduced, inner]."""
    first = axes[0] if axes else 0
    later = [axis for axis in range(first, len(x.shape)) if axis not in axes]
    x = x.permute((*range(first), *axes, *later))
    ends = 0, first, first + len(axes), len(x.shape)
    outer, reduced, inner = (element_count(x.shape[a:b]) for a, b in pairwise(ends))
    return out.reshape((outer, inner)), x.reshape((outer, reduced, inner))


def _fold(
    name: str, x: Ref, outer: Tile, inner: Tile, term: Callable[[Tile, Tile], Tile], dtype: DType
) -> Tile:
    """Reduce `term(element, its index)` a tile at a time, which keeps a long sum accurate."""
    total = tile.var((outer, inner), tile.astype(identity(name, dtype), dtype))
    for k in tile.loop(x.shape[1]):
        part = tile.reduce(name, tile.astype(term(x[outer, k, inner], k), dtype), k)
        total.value = tile.apply(name, total.value, part)
    return total.value


def _reduction(name: str, term: Callable[[Tile], Tile] = lambda x: x, mean: bool = False) -> Kernel:
    @tile.kernel
    def reduce(out: Ref, x: Ref, *, axes: Axes) -> None:
        dtype = plain_dtype(out.dtype).compute
        out, x = _around(out, x, axes)
        for outer, inner in tile.grid(*out.shape):
            total = _fold(name, x, outer, inner, lambda element, k: term(element), dtype)
            out[outer, inner] = total / tile.astype(x.shape[1], dtype) if mean else total

    return Kernel(reduce, streams=(0,))


def index_if_equal(extreme: Tile, x: Tile, index: Tile) -> Tile:
    """The least of these is where `extreme` first occurs. It is NaN if any element is."""
    return where((x == extreme) | (x != x), index, index.dtype.max)


def _position(name: str) -> Kernel:
    @tile.kernel
    def find(out: Ref, x: Ref, *, axis: int) -> None:
        dtype = plain_dtype(x.dtype).compute
        out, x = _around(out, x, (axis,))
        for outer, inner in tile.grid(*out.shape):
            extreme = _fold(name, x, outer, inner, lambda element, k: element, dtype)
            found = partial(index_if_equal, extreme)
            out[outer, inner] = _fold("minimum", x, outer, inner, found, INDEX)

    return Kernel(find)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "sum": _reduction("add"),
    "mean": _reduction("add", mean=True),
    "prod": _reduction("multiply"),
    "max": _reduction("maximum"),
    "min": _reduction("minimum"),
    "max_abs": _reduction("maximum", abs),
    "any": _reduction("maximum"),
    "all": _reduction("minimum"),
    "argmax": _position("maximum"),
    "argmin": _position("minimum"),
}
