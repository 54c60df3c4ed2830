"""NumPy's indexing: reading and writing through integers, slices, integer arrays and masks.

A key is taken in two steps. Its integers and slices select a view. The axes of that view which its
arrays index are then merged into one, so that any number of arrays is a single `take` or `put`.
"""

from typing import Any, NamedTuple

import numpy as np

from tilework.dtypes import DType
from tilework.errors import IndexOutOfRangeError, InvalidIndexError, ShapeError, TraceError
from tilework.ir import Dim, Shape, Traced, broadcast_shapes, element_count, plain_dtype
from tilework.ir.indexing import resolve_index
from tilework.tensor.lazy import stream
from tilework.tensor.namespace.arguments import expect_integers, resolve_axis
from tilework.tensor.namespace.creation import as_operand, asarray, beside
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = ["flat_nonzero", "nonzero", "put", "put_along_axis", "take", "take_along_axis"]

_ARRAYS = (Tensor, np.ndarray, list, tuple, range, bool, np.bool_)


class _Index(NamedTuple):
    """An array in a key, and the sizes of the axes that it indexes: one, unless it is a mask."""

    array: Tensor
    sizes: Shape

    @property
    def is_mask(self) -> bool:
        return self.array.dtype is DType.BOOL


class _Key(NamedTuple):
    """A key that holds arrays."""

    # Selects the view, keeping whole every axis that an array indexes.
    basic: tuple[Any, ...]
    indices: list[_Index]
    # Permutes the view so that the indexed axes follow one another, from `axis` on.
    order: list[int]
    axis: int

    def merge(self, view: Tensor) -> Tensor:
        arranged = _permute(view, self.order)
        sizes = [size for index in self.indices for size in index.sizes]
        before, after = arranged.shape[: self.axis], arranged.shape[self.axis + len(sizes) :]
        return arranged.reshape((*before, element_count(sizes), *after))

    def split(self, merged: Tensor, shape: Shape) -> Tensor:
        """The inverse of `merge`, for a view of this shape."""
        arranged = merged.reshape([shape[axis] for axis in self.order])
        return _permute(arranged, [self.order.index(axis) for axis in range(len(shape))])


def get(x: Tensor, key: Any) -> Tensor:
    """`x[key]`."""
    items = _items(key)
    if (parsed := _parse(x, items)) is None:
        return Traced.__getitem__(x, items)
    merged = parsed.merge(x[parsed.basic])
    return apply("take", merged, _positions(parsed.indices), axis=parsed.axis)


def assign(x: Tensor, key: Any, value: Any) -> Tensor:
    """What `x` holds after `x[key] = value`."""
    items, values = _items(key), beside(x, value, plain_dtype(x.dtype))
    if (parsed := _parse(x, items)) is None:
        return _assign_view(x, items, values)

    view = x[parsed.basic]
    merged, axis = parsed.merge(view), parsed.axis
    first, *others = parsed.indices
    trailing = merged.ndim - axis - 1
    is_uniform = values.ndim <= trailing or values.shape[-1 - trailing] == 1
    if first.is_mask and not others and is_uniform:
        # Every selected place gets the same values, so nothing needs the mask's count.
        values = _fit(values, (*merged.shape[:axis], 1, *merged.shape[axis + 1 :]))
        merged = apply("where", first.array.reshape(-1, *[1] * trailing), values, merged)
    else:
        positions = _positions(parsed.indices)
        # The write may run in place, so an error that came later would cost the user `x`.
        needs_check = not stream.tracing.get() and any(map(_holds_integers, items))
        if needs_check and not _are_inside(positions, merged.shape[axis]):
            raise IndexOutOfRangeError(f"An index lies outside {x.type}. Use smaller ones.")
        merged = put(merged, positions, values, axis=axis)
    return _assign_view(x, parsed.basic, parsed.split(merged, view.shape))


@rehearsed
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices at `indices`. Only a vector may leave out `axis`."""
    axis = resolve_axis(x, axis)
    return apply("take", x, _integers(x, indices, axis), axis=axis)


@rehearsed
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """For each line along `axis`, the elements at that line's own `indices`."""
    axis = resolve_axis(x, axis)
    return apply("take_along_axis", x, _integers(x, indices, axis), axis=axis)


def put(
    x: Tensor, indices: Tensor, values: Any, /, *, axis: int | None = None, accumulate: bool = False
) -> Tensor:
    """`x`, with `values` stored in, or added to, the places that `take` would read."""
    return _scatter("put", "take", x, indices, values, resolve_axis(x, axis), accumulate)


def put_along_axis(
    x: Tensor, indices: Tensor, values: Any, /, *, axis: int = -1, accumulate: bool = False
) -> Tensor:
    """`x`, with `values` stored in, or added to, the places that `take_along_axis` would read."""
    axis = resolve_axis(x, axis)
    return _scatter("put_along_axis", "take_along_axis", x, indices, values, axis, accumulate)


def flat_nonzero(x: Tensor, /) -> Tensor:
    """The row-major numbers of the elements that are not zero."""
    mask = expect_tensor(x).astype(DType.BOOL).reshape(-1)
    count = read_size(apply("sum", mask.astype(DType.INT64), axes=(0,)))
    return apply("flat_nonzero", mask, shape=(count,))


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the coordinates of the elements that are not zero."""
    if expect_tensor(x).ndim == 0:
        raise ShapeError("A tensor of no dimensions has no coordinates. Reshape it to a vector.")
    rest, coordinates = flat_nonzero(x), []
    for size in x.shape[:0:-1]:
        quotient = rest // size
        coordinates.append(rest - quotient * size)
        rest = quotient
    return (rest, *reversed(coordinates))


def read_size(size: Tensor) -> int:
    """Compute a size that depends on data."""
    if size.device is None:
        raise TraceError(
            "The result's shape depends on data, which a traced tensor does not have. "
            "Use `where` to keep the shape fixed, or do this outside the traced function."
        )
    return int(size)


def _scatter(
    name: str, gather: str, x: Tensor, indices: Any, values: Any, axis: int, accumulate: bool
) -> Tensor:
    indices = _integers(x, indices, axis)
    shape = apply(gather, x, indices, axis=axis).shape
    values = _fit(beside(x, values, plain_dtype(x.dtype)), shape)
    return apply(name, x, indices, values, axis=axis, accumulate=bool(accumulate))


def _assign_view(x: Tensor, key: Any, values: Tensor) -> Tensor:
    starts, steps, sizes, shape = resolve_index(key, x.shape)
    values = _fit(values, shape)
    if values.shape != shape:
        values = apply("broadcast_to", values, shape=shape)
    if sizes == x.shape and all(step > 0 for step in steps):
        return values.reshape(sizes)
    if 0 in sizes:
        return x.copy()
    return apply("slice_assign", x, values.reshape(sizes), starts=starts, steps=steps)


def _fit(values: Tensor, shape: Shape) -> Tensor:
    """`values`, which must broadcast to `shape` once any extra leading axes of one are dropped."""
    extra = max(values.ndim - len(shape), 0)
    wanted = (1,) * extra + shape
    if any(a not in (1, b) for a, b in zip(values.shape[::-1], wanted[::-1], strict=False)):
        raise ShapeError(
            f"Cannot store {values.type} in a selection of shape {list(shape)}. "
            "Give values that broadcast to it."
        )
    return values.reshape(values.shape[extra:])


def _items(key: Any) -> tuple[Any, ...]:
    """The parts of a key. Outside a trace, a tensor that is one integer is read at once."""
    items = map(_as_array, key if isinstance(key, tuple) else (key,))
    if stream.tracing.get():
        return tuple(items)
    return tuple(int(item) if _holds_integers(item) and not item.ndim else item for item in items)


def _parse(x: Tensor, items: tuple[Any, ...]) -> _Key | None:
    """None if the key holds no array."""
    if not any(isinstance(item, Tensor | np.ndarray) for item in items):
        return None
    spare = x.ndim - sum(map(_axes_used, items))
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise IndexOutOfRangeError(
            f"Too many indices. Give at most {x.ndim}, and at most one ellipsis."
        )

    basic: list[Any] = []
    indices, indexed, starts = [], list[int](), {}
    source = rank = 0  # How many axes of `x`, and of the view, lie behind.
    for place, item in enumerate(items):
        used = spare if item is Ellipsis else _axes_used(item)
        if item is None or item is Ellipsis or isinstance(item, slice):
            basic.append(item)
            rank += 1 if item is None else used
        else:
            starts[place] = rank
            if isinstance(item, Tensor | np.ndarray):
                indices.append(_index(x, item, source))
                basic += [slice(None)] * used
                indexed += range(rank, rank + used)
                rank += used
            else:
                basic.append(item)
        source += used

    # The arrays' axes take their place, unless a slice parts them (or the integers among them).
    axis = starts[min(starts)] if max(starts) - min(starts) < len(starts) else 0
    others = [each for each in range(rank + x.ndim - source) if each not in indexed]
    return _Key(tuple(basic), indices, [*others[:axis], *indexed, *others[axis:]], axis)


def _as_array(item: Any) -> Any:
    """Sequences and booleans become arrays. They stay on the host, where they can be checked."""
    if isinstance(item, Tensor) or not isinstance(item, _ARRAYS):
        return item
    if isinstance(item, list | tuple) and any(isinstance(each, Tensor) for each in item):
        return asarray(item)
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise ShapeError("The index is ragged. Give each list the same length.") from error
    return array.astype(np.int64) if array.size == 0 and array is not item else array


def _holds_integers(item: Any) -> bool:
    return isinstance(item, Tensor) and plain_dtype(item.dtype).is_integer


def _is_mask(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return bool(item.dtype == np.bool_)
    return isinstance(item, Tensor) and item.dtype is DType.BOOL


def _axes_used(item: Any) -> int:
    return item.ndim if _is_mask(item) else int(item is not None and item is not Ellipsis)


def _index(x: Tensor, item: Any, axis: int) -> _Index:
    sizes = x.shape[axis : axis + _axes_used(item)]
    if not _is_mask(item):
        return _Index(_integers(x, item, axis), sizes)
    # NumPy lets an empty axis of a mask stand for an axis of any size.
    if any(own not in (size, 0) for own, size in zip(item.shape, sizes, strict=True)):
        raise InvalidIndexError(
            f"A mask of shape {list(item.shape)} cannot index axes of sizes {list(sizes)}. "
            "Give it those sizes."
        )
    if item.shape != sizes:
        return _Index(apply("broadcast_to", beside(x, False), shape=sizes), sizes)
    return _Index(beside(x, item), sizes)


def _integers(x: Tensor, given: Any, axis: int) -> Tensor:
    """Indices into an axis of `x`. What can be checked without running anything is checked now."""
    item = _as_array(given)
    indices, size = beside(x, item), x.shape[axis]
    expect_integers(indices, "An index", InvalidIndexError)
    if isinstance(size, int) and isinstance(indices.size, int) and indices.size > 0:
        on_host = isinstance(item, np.ndarray)
        if size == 0 or (on_host and not -size <= int(item.min()) <= int(item.max()) < size):
            raise IndexOutOfRangeError(
                f"An index is outside axis {axis}. Use ones in [{-size}, {size})."
            )
    return indices


def _positions(indices: list[_Index]) -> Tensor:
    """Where the indices point in the merged axis."""
    arrays = [flat_nonzero(index.array) if index.is_mask else index.array for index in indices]
    if len(arrays) == 1:
        return arrays[0]
    try:
        broadcast_shapes(*(array.shape for array in arrays))
    except ShapeError as error:
        raise InvalidIndexError(f"The index arrays do not fit together: {error}") from None

    position, inside = _from_front(arrays[0], element_count(indices[0].sizes))
    for array, index in zip(arrays[1:], indices[1:], strict=True):
        size = element_count(index.sizes)
        offset, fits = _from_front(array, size)
        position, inside = position * as_operand(size) + offset, inside & fits
    # One index out of range could otherwise name a valid place in the next row.
    return apply("where", inside, position, DType.INT64.max)


@rehearsed
def _are_inside(index: Tensor, size: Dim) -> Tensor:
    wide, least = index.astype(DType.INT64), -size if plain_dtype(index.dtype).is_signed else 0
    return apply("all", (wide >= least) & (wide < size), axes=tuple(range(index.ndim)))


def _from_front(index: Tensor, size: Dim) -> tuple[Tensor, Tensor]:
    """The index counted from the front, and whether it is in range."""
    wide, length = index.astype(DType.INT64), as_operand(size)
    if plain_dtype(index.dtype).is_signed:
        wide = apply("where", wide < 0, wide + length, wide)
    return wide, (wide >= 0) & (wide < length)


def _permute(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else x.permute_dims(order)
