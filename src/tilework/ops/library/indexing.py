"""Views and gathers: operations that say where each element of the result comes from."""

from collections.abc import Callable

from tilework import tile
from tilework.ir import Dim, Shape, TensorType, plain_dtype
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel, Reads
from tilework.tile import Position, Ref, Tile, where
from tilework.tile.ir import INDEX

Axes = tuple[int, ...]


def _replace(at: Position, axis: int, index: Tile, count: int = 1) -> Position:
    return (*at[:axis], index, *at[axis + count :])


def _reshape(at: Position, result: TensorType, x: Ref) -> Tile:
    return x.reshape(result.shape)[at]


def _permute_dims(at: Position, result: TensorType, x: Ref, *, axes: Axes) -> Tile:
    return x[tuple(at[axes.index(axis)] for axis in range(len(axes)))]


def _swap_dims(at: Position, result: TensorType, x: Ref, *, axes: Axes) -> Tile:
    a, b = axes
    return x[_replace(_replace(at, a, at[b]), b, at[a])]


def _flip(at: Position, result: TensorType, x: Ref, *, axes: Axes) -> Tile:
    return x[tuple(-1 - i + x.shape[a] if a in axes else i for a, i in enumerate(at))]


def sliced(at: Position, starts: Shape, steps: Axes) -> Position:
    """Where in the whole tensor an element of a slice is."""
    moved = (i if step == 1 else i * step for i, step in zip(at, steps, strict=True))
    return tuple(i if start == 0 else i + start for i, start in zip(moved, starts, strict=True))


def _slice(at: Position, result: TensorType, x: Ref, *, starts: Shape, steps: Axes) -> Tile:
    return x[sliced(at, starts, steps)]


def _slice_at(at: Position, result: TensorType, x: Ref, start: Ref, *, axis: int) -> Tile:
    return x[_replace(at, axis, tile.astype(start[()], INDEX))]


def _tile(at: Position, result: TensorType, x: Ref) -> Tile:
    return x[tuple(i % size for i, size in zip(at, x.shape, strict=True))]


def _unfold(at: Position, result: TensorType, x: Ref, *, axis: int, step: int) -> Tile:
    return x[_replace(at[:-1], axis, at[axis] * step + at[-1])]


def from_either_end(index: Tile, x: Ref, axis: int) -> Tile:
    wide = tile.astype(index, INDEX)
    return where(wide < 0, wide + x.shape[axis], wide) if index.dtype.is_signed else wide


def _take(at: Position, result: TensorType, x: Ref, indices: Ref, *, axis: int) -> Tile:
    rank = len(indices.shape)
    index = from_either_end(indices[at[axis : axis + rank]], x, axis)
    return x.checked()[_replace(at, axis, index, rank)]


def _take_along_axis(at: Position, result: TensorType, x: Ref, indices: Ref, *, axis: int) -> Tile:
    kept = tuple(i * 0 if size == 1 else i for i, size in zip(at, x.shape, strict=True))
    return x.checked()[_replace(kept, axis, from_either_end(indices.broadcast(at), x, axis))]


def _embedding(at: Position, result: TensorType, table: Ref, ids: Ref) -> Tile:
    return table.checked()[ids[at[:-1]], at[-1]]


@tile.kernel
def copy(out: Ref, x: Ref) -> None:
    target, source = out.as_bytes(), x.as_bytes()
    for (i,) in tile.grid(*target.shape):
        target[i] = source[i]


def _size(at: Position, result: TensorType, *, size: Dim) -> Tile:
    return tile.astype(size, plain_dtype(result.dtype))


def _view(compute: Callable[..., Tile]) -> Element:
    return Element(compute, is_free=True)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "reshape": Element(_reshape, Reads.SAME_ORDER, is_free=True),
    "broadcast_to": Element(lambda at, result, x: x.broadcast(at), Reads.SAME_PLACE, is_free=True),
    "barrier": _view(lambda at, result, x, signal: x[at]),
    "stop_gradient": Decomposition(lambda x: x),
    "arange": _view(lambda at, result: at[0]),
    "size": Element(_size, Reads.SAME_PLACE, is_free=True),
    "permute_dims": _view(_permute_dims),
    "swap_dims": _view(_swap_dims),
    "flip": _view(_flip),
    "slice": _view(_slice),
    "slice_at": _view(_slice_at),
    "tile": _view(_tile),
    "unfold": _view(_unfold),
    "take": Element(_take),
    "take_along_axis": Element(_take_along_axis),
    "embedding": Element(_embedding),
    "copy": Kernel(copy, takes_epilogue=False),
}
