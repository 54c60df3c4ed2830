"""Reductions over any axes.

Each kernel sees x[outer, reduced, inner]. A long axis is reduced in parts of a fixed length and
then over the parts, which gives every thread work, keeps sums accurate, and leaves the order of the
terms the same however many threads there are.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Dim, Node, Shape, TensorType, ceil_div, element_count, plain_dtype
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.registry import Factory
from tilework.tile import Blocking, Ref, Tile, where
from tilework.tile.ir import INDEX, REDUCTIONS, identity

Axes = tuple[int, ...]

# A row of this length keeps a vector loop busy without being merged with its neighbours.
_LONG_ROW = 128


def around(shape: Shape, axis: int, count: int = 1) -> Shape:
    """[outer, the `count` axes from `axis` on, inner]"""
    parts = shape[:axis], shape[axis : axis + count], shape[axis + count :]
    return tuple(map(element_count, parts))


def part_length(blocking: Blocking, inner: Dim) -> int:
    """How much of the reduced axis one task takes."""
    return blocking.elements * 8 if inner == 1 else blocking.elements // 16


def is_one_part(length: Dim, part: int) -> bool:
    return isinstance(length, int) and length <= part


def tiles_of_part(length: Dim, part: Tile, size: int | None) -> Iterator[Tile]:
    if size is None:
        return tile.loop(length)
    return tile.loop(tile.minimum((part + 1) * size, length), start=part * size)


def _fold(
    name: str, dtype: DType, kept: tuple[Tile, ...], terms: Iterator[tuple[Tile, Tile]]
) -> Tile:
    """Reduce each tile of terms along its index, and then the tiles."""
    total = tile.var(kept, tile.astype(identity(name, dtype), dtype))
    for term, k in terms:
        total.value = tile.apply(name, total.value, tile.reduce(name, tile.astype(term, dtype), k))
    return total.value


@tile.kernel
def reduce(out: Ref, x: Ref, *, combine: str, size: int | None) -> None:
    """out[outer, part, inner] combines `size` elements of x[outer, reduced, inner]."""
    dtype = plain_dtype(out.dtype)
    for part, outer, inner in tile.grid(out.shape[1], x.shape[0], x.shape[2], scalars=1):
        terms = ((x[outer, k, inner], k) for k in tiles_of_part(x.shape[1], part, size))
        out[outer, part, inner] = _fold(combine, dtype, (outer, inner), terms)


def reduce_parts(x: Node, combine: str, size: int | None = None) -> Node:
    """The whole of x[outer, reduced, inner] is one part, unless parts have a `size`."""
    outer, length, inner = x.shape
    parts = 1 if size is None else ceil_div(length, size)
    result = TensorType((outer, parts, inner), plain_dtype(x.dtype).compute)
    return x.builder.custom(f"reduce_{combine}", [x], [result], {"size": size})[0]


def _reduce_axes(blocking: Blocking, x: Node, combine: str, axes: Axes) -> Node:
    """Takes the axes from the last on, neighbours together. The result keeps them, at size 1."""
    if not axes:
        return x
    first, count = axes[-1], 1
    while count < len(axes) and axes[-1 - count] == first - 1 and _merges(x.shape[first:]):
        first, count = first - 1, count + 1
    merged = x.reshape(around(x.shape, first, count))
    size = part_length(blocking, merged.shape[2])
    if not is_one_part(merged.shape[1], size):
        merged = reduce_parts(merged, combine, size)
    shape = (*x.shape[:first], *[1] * count, *x.shape[first + count :])
    reduced = reduce_parts(merged, combine).reshape(shape)
    return _reduce_axes(blocking, reduced, combine, axes[:-count])


def _merges(row: Shape) -> bool:
    """Merging long rows gains nothing, and makes a broadcast operand cost a division."""
    length = element_count(row)
    return isinstance(length, int) and length < _LONG_ROW


def _reduction(
    combine: str, term: Callable[[Node], Node] = lambda x: x, is_mean: bool = False
) -> Callable[..., Node]:
    def build(blocking: Blocking, x: Node, *, axes: Axes, keepdims: bool) -> Node:
        terms = term(x)
        total = _reduce_axes(blocking, terms, combine, axes)
        if is_mean:
            count = element_count(x.shape[axis] for axis in axes)
            total = total / size_as(total, count)
        kept = [size for axis, size in enumerate(total.shape) if keepdims or axis not in axes]
        return total.astype(plain_dtype(terms.dtype)).reshape(kept)

    return build


def size_as(like: Node, size: Dim) -> Node:
    """A size as a scalar of the type that `like` computes in."""
    result = TensorType((), plain_dtype(like.dtype).compute)
    return like.builder.custom("size", [], [result], {"size": size})[0]


def index_if_equal(extreme: Tile, x: Tile, index: Tile) -> Tile:
    """The least of these is where `extreme` first occurs. It is NaN if any element is."""
    return where((x == extreme) | (x != x), index, index.dtype.max)


def _find(x: Ref, combine: str, outer: Tile, inner: Tile, tiles: Iterator[Tile]) -> Tile:
    """The position of the first extreme element, reading memory once."""
    dtype = plain_dtype(x.dtype).compute
    best = tile.var((outer, inner), tile.astype(identity(combine, dtype), dtype))
    place = tile.var((outer, inner), tile.astype(-1, INDEX))
    for k in tiles:
        terms, start = tile.widen(x[outer, k, inner]), tile.first(k, k)
        extreme = tile.reduce(combine, terms, k)
        offset = tile.min(index_if_equal(extreme, terms, tile.astype(k - start, DType.INT32)), k)
        winner = tile.apply(combine, best.value, extreme)
        is_better = (place.value < 0) | (winner != best.value) & (best.value == best.value)
        place.value = where(is_better, start + offset, place.value)
        best.value = winner
    return place.value


@tile.kernel
def find(out: Ref, x: Ref, *, combine: str) -> None:
    for outer, inner in tile.grid(x.shape[0], x.shape[2]):
        out[outer, 0, inner] = _find(x, combine, outer, inner, tile.loop(x.shape[1]))


@tile.kernel
def find_in_part(out: Ref, x: Ref, parts: Ref, *, combine: str, size: int) -> None:
    for outer, inner in tile.grid(x.shape[0], x.shape[2], scalars=2):
        start = tile.maximum(parts[outer, 0, inner] * size, 0)
        tiles = tile.loop(tile.minimum(start + size, x.shape[1]), start=start)
        out[outer, 0, inner] = _find(x, combine, outer, inner, tiles)


def _position(combine: str) -> Callable[..., Node]:
    def build(blocking: Blocking, x: Node, *, axis: int, keepdims: bool) -> Node:
        merged = x.reshape(around(x.shape, axis))
        outer, length, inner = merged.shape
        size, result = part_length(blocking, inner), [TensorType((outer, 1, inner), INDEX)]
        settings = {"combine": combine, "size": size}
        if is_one_part(length, size) or not is_one_part(inner, _LONG_ROW // 8):
            (found,) = x.builder.custom("find", [merged], result, settings)
        else:
            # Only the part that holds the extreme element is searched.
            (part,) = x.builder.custom(
                "find", [reduce_parts(merged, combine, size)], result, settings
            )
            (found,) = x.builder.custom("find_in_part", [merged, part], result, settings)
        return found.reshape((*x.shape[:axis], *[1] * keepdims, *x.shape[axis + 1 :]))

    return build


def _with_indices(name: str, x: Node, *, axis: int, keepdims: bool) -> tuple[Node, Node]:
    indices = x.apply(name, x, axis=axis, keepdims=True)
    values = x.apply("take_along_axis", x, indices, axis=axis)
    shape = (*x.shape[:axis], *[1] * keepdims, *x.shape[axis + 1 :])
    return values.reshape(shape), indices.reshape(shape)


def for_blocking(build: Callable[..., Node]) -> Factory:
    """A decomposition that depends on how the device likes its work cut up."""
    return lambda context, _: Decomposition(partial(build, context.device.target.blocking))


IMPLEMENTATIONS: dict[str, Implementation] = {
    **{
        f"reduce_{name}": Kernel(reduce, streams=(0,), options={"combine": name})
        for name in sorted(REDUCTIONS)
    },
    "find": Kernel(find),
    "find_in_part": Kernel(find_in_part),
    "max_with_indices": Decomposition(partial(_with_indices, "argmax")),
    "min_with_indices": Decomposition(partial(_with_indices, "argmin")),
}

FACTORIES = {
    "sum": for_blocking(_reduction("add")),
    "mean": for_blocking(_reduction("add", is_mean=True)),
    "prod": for_blocking(_reduction("multiply")),
    "max": for_blocking(_reduction("maximum")),
    "min": for_blocking(_reduction("minimum")),
    "max_abs": for_blocking(_reduction("maximum", abs)),
    "any": for_blocking(_reduction("maximum", lambda x: x.astype(DType.BOOL))),
    "all": for_blocking(_reduction("minimum", lambda x: x.astype(DType.BOOL))),
    "argmax": for_blocking(_position("maximum")),
    "argmin": for_blocking(_position("minimum")),
}
