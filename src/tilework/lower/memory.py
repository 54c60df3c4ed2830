"""Loads and stores of elements, as whatever vector access their positions allow."""

from dataclasses import dataclass

from tilework.dtypes import DType, storage_bytes
from tilework.errors import CompileError
from tilework.ir import is_nonnegative
from tilework.lower.expressions import (
    Expr,
    Ramp,
    bitcast,
    broadcast,
    constant,
    convert,
    differ,
    lane_pattern,
    shuffle,
    where,
)
from tilework.lower.loops import Builder, Memory
from tilework.tile import ir

# In vectors.
_WIDEST_WINDOW = 4
# About what the last cache of a core holds.
_CACHED_BYTES = 32 << 20


def is_uncached(view: ir.View) -> bool:
    return is_nonnegative(storage_bytes(view.dtype, view.shape) - _CACHED_BYTES)


@dataclass(frozen=True)
class Address:
    """Elements of `dtype` at `position`, one for each of its lanes."""

    memory: Memory
    dtype: DType
    position: Expr

    @property
    def offset(self) -> Expr:
        return self.position * self.dtype.alignment

    @property
    def first(self) -> Expr | None:
        """Where the first element lies, if the others follow it."""
        position = self.position
        if isinstance(position, Ramp) and position.stride == 1:
            return position.operands[0]
        return position if position.lanes == 1 else None

    def window(self, mask: Expr | None) -> tuple[Expr, list[int]] | None:
        """Where the lowest element lies and how far each is from it, if a few vectors hold all."""
        if (pattern := lane_pattern(self.position)) is None:
            return None
        base, steps = pattern
        places = [step - min(steps) for step in steps]
        is_ambiguous = mask is not None and len(set(places)) < len(places)
        is_near = max(places) < _WIDEST_WINDOW * len(places)
        return (base + min(steps), places) if is_near and not is_ambiguous else None


def load(code: Builder, address: Address, mask: Expr | None) -> Expr:
    dtype, lanes = address.dtype, address.position.lanes
    if dtype is DType.BOOL:
        return differ(load(code, Address(address.memory, DType.UINT8, address.position), mask), 0)
    first = address.first
    if dtype.is_packed and first is not None and lanes > 2 and first.multiple % 2 == 0:
        # Each byte is widened to two, one for each of its elements.
        active = mask if mask is None else shuffle(mask, range(0, lanes, 2))
        pairs = code.load(address.memory, first // 2, DType.UINT8, lanes // 2, active)
        pairs = convert(pairs, DType.UINT16)
        return bitcast((pairs | pairs << 4) & 0x0F0F, dtype)
    if dtype.is_packed:
        pairs = load(code, Address(address.memory, DType.UINT8, address.position // 2), mask)
        return bitcast(pairs >> convert(address.position % 2 * 4, DType.UINT8) & 15, dtype)
    if first is None and (window := address.window(mask)):
        return _load_window(code, address, mask, *window)
    offset = address.offset if first is None else first * dtype.alignment
    return code.load(address.memory, offset, dtype, lanes, mask if lanes > 1 else None)


def _load_window(
    code: Builder, address: Address, mask: Expr | None, start: Expr, places: list[int]
) -> Expr:
    """Whole vectors and shuffles, which beat a gather. The last vector ends with the window."""
    dtype, lanes, width = address.dtype, len(places), max(places) + 1
    length = min(lanes, 1 << width.bit_length() - 1)
    result = None
    for first in (min(offset, width - length) for offset in range(0, width, length)):
        active = None if mask is None else _active(mask, places, range(first, first + length))
        piece = code.load(address.memory, (start + first) * dtype.alignment, dtype, length, active)
        picked = shuffle(broadcast(piece, max(length, 2)), ((p - first) % length for p in places))
        blend = (lane + lanes * (place >= first) for lane, place in enumerate(places))
        result = picked if result is None else shuffle(result, blend, picked)
    assert result is not None
    return result


def store(code: Builder, address: Address, value: Expr, mask: Expr | None) -> None:
    lanes, first = address.position.lanes, address.first
    if address.dtype.is_packed:
        _store_packed(code, address, value, mask)
        return
    if address.dtype is DType.BOOL:
        value = convert(value, DType.UINT8)
    if lanes == 1:
        # Every lane names one element, as for a block's scale. The first lane is never masked.
        value, mask = value if value.lanes == 1 else shuffle(value, [0]), None
    if first is None and (window := address.window(mask)):
        _store_window(code, address, broadcast(value, lanes), mask, *window)
        return
    offset = address.offset if first is None else first * address.dtype.alignment
    code.store(address.memory, offset, broadcast(value, lanes), mask)


def _store_window(
    code: Builder, address: Address, x: Expr, mask: Expr | None, start: Expr, places: list[int]
) -> None:
    lanes = {place: lane for lane, place in enumerate(places)}
    for first in range(0, max(places) + 1, x.lanes):
        covered = range(first, first + x.lanes)
        piece = shuffle(x, (lanes.get(place, 0) for place in covered))
        offset = (start + first) * address.dtype.alignment
        code.store(address.memory, offset, piece, _active(mask, places, covered))


def _active(mask: Expr | None, places: list[int], covered: range) -> Expr:
    """Which of the covered places belong to a lane that `mask` lets through."""
    used = constant(tuple(place in places for place in covered), DType.BOOL)
    lanes = (places.index(place) if place in places else 0 for place in covered)
    return used if mask is None else used & shuffle(mask, lanes)


def _store_packed(code: Builder, address: Address, value: Expr, mask: Expr | None) -> None:
    first, lanes = address.first, address.position.lanes
    if first is None or lanes == 1:
        raise _shares_bytes(address.dtype)
    codes, even, odd = broadcast(value, lanes), range(0, lanes, 2), range(1, lanes, 2)
    if mask is not None:
        codes, mask = where(mask, codes, constant(0, codes.dtype)), shuffle(mask, even)
    start = Address(address.memory, address.dtype, first)
    store_nibbles(code, start, shuffle(codes, even), shuffle(codes, odd), mask)


def store_nibbles(code: Builder, start: Address, even: Expr, odd: Expr, mask: Expr | None) -> None:
    if start.position.multiple % 2:
        raise _shares_bytes(start.dtype)
    pairs = bitcast(even, DType.UINT8) | bitcast(odd, DType.UINT8) << 4
    code.store(start.memory, start.position // 2, pairs, mask)


def _shares_bytes(dtype: DType) -> CompileError:
    return CompileError(
        f"Two {dtype} elements share a byte, so a kernel must write them in runs that start at an "
        "even position. Index the tensor as a flat one."
    )
