"""How a KV cache's pages hold their rows, as floats or as integer codes.

A page of integers is [D + 1, S], for keys and values alike. Its first D x S elements are codes, in
which neighbours along the axis that attention sums over lie in pairs, as instructions for 16-bit
dots take them. Its last row is the logarithm of each token's scale.
"""

import math

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import evaluate, plain_dtype
from tilework.ops.implementation import Implementation, Kernel
from tilework.tile import Position, Ref, Tile, where
from tilework.tile.refs import ComputedRef
from tilework.tile.tracer import Operand

# A scale is exp(_STEP * n), from 1e-7 to 7e6. The n above those marks a row that is not finite.
_STEP, _NOT_FINITE = 0.125, 127
# Adding this leaves the nearest integer in a float's low bits.
_ROUNDER = 1.5 * 2**23
# Of FP32's exponent.
_BIAS = 127
# The cubic nearest to 2**x from -0.5 to 0.5.
_POWER_OF_TWO = (0.99992807, 0.69326099, 0.24261112, 0.05517166)


def holds_codes(pages: Ref) -> bool:
    return plain_dtype(pages.dtype).is_integer


def round_to_codes(x: Tile) -> Tile:
    """The nearest 16-bit integer. Unlike a cast it does not saturate, which costs time."""
    return tile.astype(tile.bitcast(x + _ROUNDER, DType.INT32), DType.INT16)


def rough_exp(x: Tile, times: float) -> Tile:
    """`times * exp(x)` for x <= 0, to the 13 bits that a code has, in 60% of the time of `exp`."""
    power = tile.maximum(x * math.log2(math.e), -_BIAS)
    biased = power + (_ROUNDER + _BIAS)
    rest = power - (biased - (_ROUNDER + _BIAS))
    a, b, c, d = (times * coefficient for coefficient in _POWER_OF_TWO)
    # The lowest power gives the bits of zero.
    whole = tile.bitcast(tile.bitcast(biased, DType.INT32) << 23, DType.FP32)
    return (a + rest * (b + rest * (c + rest * d))) * whole


class CodedPages:
    """Pages of integers. Keys are `transposed`: summed along their width, not along their page."""

    def __init__(self, pages: Ref, transposed: bool) -> None:
        count, heads, *sizes = pages.shape
        rows, self.size = (evaluate(size, {}) for size in sizes)
        self.width, self._transposed = rows - 1, transposed
        self._flat = pages.reshape((count, heads, rows * self.size))
        # The largest code of a factor, such that no sum of products overflows.
        self.levels = min(math.isqrt(int(DType.INT32.max) // max(self.width, self.size)), 2**14)

    def _code_at(self, place: Tile, d: Tile) -> Tile:
        summed, other, count = (d, place, self.size) if self._transposed else (place, d, self.width)
        return summed // 2 * (2 * count) + other * 2 + summed % 2

    def codes(self, page: Tile, head: Tile, place: Tile, d: Tile) -> Tile:
        return self._flat[page, head, self._code_at(place, d)]

    def log_scale(self, page: Tile, head: Tile, place: Tile, broken: Operand = math.nan) -> Tile:
        steps = tile.astype(self._flat[page, head, self.width * self.size + place], DType.FP32)
        return where(steps == _NOT_FINITE, broken, steps * _STEP)

    def decoded(self) -> Ref:
        """The pages of floats that these stand for."""

        def element(at: Position) -> Tile:
            page, head, *inside = at
            place, d = reversed(inside) if self._transposed else inside
            return self.codes(page, head, place, d) * tile.exp(self.log_scale(page, head, place))

        sizes = (self.width, self.size) if self._transposed else (self.size, self.width)
        return ComputedRef((*self._flat.shape[:2], *sizes), DType.FP32, element)

    def write(self, page: Tile, head: Tile, place: Tile, d: Tile, row: Tile) -> None:
        levels = min(self.levels, plain_dtype(self._flat.dtype).max)
        least = levels * math.exp(-_NOT_FINITE * _STEP)
        steps = tile.ceil(tile.log(tile.maximum(tile.max(abs(row), d), least) / levels) / _STEP)
        steps = where(steps < _NOT_FINITE, steps, _NOT_FINITE)
        self._flat[page, head, self.width * self.size + place] = steps
        codes = round_to_codes(row * tile.exp(steps * -_STEP))
        self._flat[page, head, self._code_at(place, d)] = codes


@tile.kernel
def write_pages(pages: Ref, rows: Ref, slots: Ref, *, transposed: bool) -> None:
    page_size = pages.shape[3 if transposed or holds_codes(pages) else 2]
    for token, head in tile.grid(*rows.shape[:2]):
        d = tile.axis(rows.shape[2])
        slot = tile.astype(slots[token], tile.INDEX)
        page, place, row = slot // page_size, slot % page_size, rows[token, head, d]
        if holds_codes(pages):
            kept = tile.var((token, head, d), tile.astype(row, DType.FP32))
            CodedPages(pages, transposed).write(page, head, place, d, kept.value)
        else:
            pages[(page, head, d, place) if transposed else (page, head, place, d)] = row


IMPLEMENTATIONS: dict[str, Implementation] = {
    "write_pages": Kernel(write_pages, streams=(1,), takes_epilogue=False, updates=0),
}
