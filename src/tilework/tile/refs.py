"""Tensors as a kernel sees them: things to index."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilework.dtypes import DType, ElementType
from tilework.errors import ShapeError, TraceError
from tilework.ir import Shape, element_count, plain_dtype
from tilework.tile import ir
from tilework.tile.tracer import Operand, Tile, astype, current, emit

Position: TypeAlias = tuple[Tile, ...]
Key: TypeAlias = "Operand | tuple[Operand, ...]"


class Ref:
    """Index it with one integer tile for each dimension.

    Tiles that overhang their loop's end are masked. Any other index outside the shape reads zero or
    writes nothing, and makes the run raise.
    """

    # Whether it is a weight in the panels of a dot instruction.
    is_packed = False

    def __init__(self, shape: Shape, dtype: ElementType) -> None:
        self.shape = shape
        self.dtype = dtype

    def load(self, position: Position) -> Tile:
        """The elements at a position, as indexing gives them."""
        raise TraceError("This tensor is an output, which the kernel cannot read.")

    def store(self, position: Position, value: Operand) -> None:
        """Write the elements at a position, as assignment does."""
        raise TraceError("This tensor is an input, which the kernel cannot write.")

    def __getitem__(self, key: Key) -> Tile:
        position = self._position(key)
        value = self.load(position)
        axes = ir.merge_axes(x.node.axes for x in (value, *position))
        if axes == value.node.axes:
            return value
        # A tile has the axes of its index, even if it does not vary along them.
        return Tile(current().record(ir.Apply(value.dtype, axes, (value.node,), "cast")))

    def __setitem__(self, key: Key, value: Operand) -> None:
        self.store(self._position(key), value)

    def broadcast(self, position: Position) -> Tile:
        """The element that lies at `position` when this is broadcast to a larger shape."""
        own = zip(position[len(position) - len(self.shape) :], self.shape, strict=True)
        return self[tuple(0 if size == 1 else i for i, size in own)]

    def reshape(self, shape: Shape) -> "Ref":
        """A view of the same elements in another shape."""
        if shape == self.shape:
            return self
        return _MappedRef(self, shape, lambda at: reshape_position(at, shape, self.shape))

    def rows(self) -> "Ref":
        """This as a matrix, its leading dimensions merged."""
        return self.reshape((element_count(self.shape[:-1]), self.shape[-1]))

    def permute(self, axes: tuple[int, ...]) -> "Ref":
        """A view with the axes in this order."""
        if axes == tuple(range(len(axes))):
            return self
        shape = tuple(self.shape[axis] for axis in axes)
        return _MappedRef(self, shape, lambda at: tuple(at[axes.index(a)] for a in range(len(at))))

    def matrix(self, batch: Sequence[Tile]) -> "Ref":
        """The last two dimensions at `batch`, against which the others broadcast."""
        own = zip(batch[len(batch) + 2 - len(self.shape) :], self.shape[:-2], strict=True)
        leading = tuple(astype(0, ir.INDEX) if size == 1 else i for i, size in own)
        return _MappedRef(self, self.shape[-2:], lambda at: (*leading, *at))

    def select(self, index: Tile) -> "Ref":
        """The part at this index of the first dimension."""
        return _MappedRef(self, self.shape[1:], lambda at: (index, *at))

    def checked(self) -> "Ref":
        """This, for indices that nothing vouches for. A view would pass some strays on as valid."""
        return _CheckedRef(self)

    def as_bytes(self) -> "Ref":
        """The bytes of a tensor that lies in memory."""
        raise TraceError("This tensor is not in memory, so it has no bytes.")

    def _position(self, key: Key) -> Position:
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) != len(self.shape):
            raise ShapeError(f"{len(indices)} indices for a tensor of shape {self.shape}.")
        if any(isinstance(i, Tile) and not i.dtype.is_integer for i in indices):
            raise TraceError("An index must be an integer. Convert it with `tile.astype`.")
        return tuple(astype(i, ir.INDEX) for i in indices)


class _MappedRef(Ref):
    def __init__(self, source: Ref, shape: Shape, locate: Callable[[Position], Position]) -> None:
        super().__init__(shape, source.dtype)
        self._source = source
        self._locate = locate

    def load(self, position: Position) -> Tile:
        return self._source.load(self._locate(position))

    def store(self, position: Position, value: Operand) -> None:
        self._source.store(self._locate(position), value)


class _CheckedRef(Ref):
    def __init__(self, source: Ref) -> None:
        super().__init__(source.shape, source.dtype)
        self._source = source

    def load(self, position: Position) -> Tile:
        return self._checked(self._source.load(position), position)

    def store(self, position: Position, value: Operand) -> None:
        tile = astype(value, plain_dtype(self.dtype))
        self._source.store(position, self._checked(tile, position))

    def _checked(self, value: Tile, position: Position) -> Tile:
        for index, size in zip(position, self.shape, strict=True):
            current().require(size)
            value = emit(ir.Checked, value.dtype, [value, index], size)
        return value


class ComputedRef(Ref):
    """A tensor that is never in memory: each element is computed where it is read."""

    def __init__(self, shape: Shape, dtype: ElementType, element: Callable[[Position], Tile]):
        super().__init__(shape, dtype)
        self._element = element

    def load(self, position: Position) -> Tile:
        return self._element(position)


class EpilogueRef(Ref):
    """A tensor that is never in memory: each element is handed on where it is written."""

    def __init__(self, shape: Shape, dtype: DType, epilogue: Callable[[Position, Tile], None]):
        super().__init__(shape, dtype)
        self._dtype = dtype
        self._epilogue = epilogue

    def store(self, position: Position, value: Operand) -> None:
        self._epilogue(position, astype(value, self._dtype))


def reshape_position(position: Position, source: Shape, target: Shape) -> Position:
    """The position in `target` of the element that is at `position` in `source`."""
    if 0 in source:
        # Any index will do if it varies along every axis, for then the access never happens.
        return (sum(position[1:], start=position[0]),) * len(target)
    pending = [(i, n) for i, n in zip(position, source, strict=True) if n != 1]
    result: list[Tile] = []
    run: list[Any] = []
    for size in target:
        run.append(size)
        # Leading dimensions with equal products map among themselves, which keeps indices simple.
        for taken in range(len(pending) + 1):
            sizes: list[Any] = [n for _, n in pending[:taken]]
            if math.prod(sizes) == math.prod(run):
                result += _unravel(_ravel(pending[:taken]), run)
                pending, run = pending[taken:], []
                break
    return tuple(result)


def _ravel(digits: list[tuple[Tile, Any]]) -> Tile:
    if not digits:
        return astype(0, ir.INDEX)
    flat = digits[0][0]
    for index, size in digits[1:]:
        flat = flat * size + index
    return flat


class _Quotient(Tile):
    """What is left of an index once its last digit is split off."""

    def __init__(self, whole: Tile, radix: Any) -> None:
        super().__init__((whole // radix).node)
        self.whole, self.radix, self.digit = whole, radix, whole % radix


def _unravel(flat: Tile, sizes: list[Any]) -> list[Tile]:
    digits = []
    for size in reversed(sizes[1:]):
        flat = _Quotient(flat, size)
        digits.append(flat.digit)
    return [flat, *reversed(digits)]


def join_digits(position: Position, shape: Shape) -> tuple[Position, Shape]:
    """The same element of a row-major tensor, with each index that a reshape split made whole."""
    joined: list[tuple[Tile, Any]] = []
    for index, size in zip(position, shape, strict=True):
        match joined[-1:]:
            case [(_Quotient() as last, outer)] if last.digit is index and last.radix == size:
                joined[-1] = last.whole, outer * size
            case _:
                joined.append((index, size))
    return tuple(index for index, _ in joined), tuple(size for _, size in joined)
