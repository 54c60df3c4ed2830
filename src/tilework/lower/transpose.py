"""Transposing with shuffles, which costs a fraction of a gather."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tilework.dtypes import DType
from tilework.ir import round_up
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.loops import Builder
from tilework.tile import Storage


def transpose(vectors: Sequence[Expr]) -> list[Expr]:
    """The columns of a square, whose side is a power of two, from its rows."""
    rows, side = list(vectors), len(vectors)
    # Each round exchanges one bit of an element's row with the same bit of its lane.
    for bit in (1 << n for n in range(side.bit_length() - 1)):
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        for i in range(side):
            if not i & bit:
                a, b = rows[i], rows[i + bit]
                rows[i] = ex.shuffle(a, low, b)
                rows[i + bit] = ex.shuffle(a, (lane + bit for lane in low), b)
    return rows


def across_lines(
    code: Builder,
    line: Callable[[Expr], Iterable[tuple[Expr, Expr]]],
    shape: tuple[Expr, Expr],
    longest: int,
    dtype: DType,
    lanes: int,
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Visit a tile in vectors that run across the lines in which it is computed.

    `shape` counts the lines, and the elements in each, which are at most `longest`. `line(i)` gives
    the vectors of one, each after its offset. This gives a vector's first line, its offset in those
    lines, and the vector. Both are rounded up to `lanes`, and what lies beyond `shape` is anything.
    """
    (count, length), size = shape, dtype.alignment
    # The extra vector keeps the lines in different sets of the cache.
    pitch = round_up(longest, lanes) + lanes
    strip = code.allocate(dtype, lanes * pitch, Storage.SCRATCH)
    with code.loop(0, count, lanes) as first:
        with code.loop(0, ex.minimum(count - first, lanes)) as i:
            for offset, vector in line(first + i):
                code.store(strip, (i * pitch + offset) * size, vector)
        with code.loop(0, length, lanes) as offset:
            rows = [
                code.load(strip, (offset + row * pitch) * size, dtype, lanes)
                for row in range(lanes)
            ]
            for column, vector in enumerate(transpose(rows)):
                yield first, offset + column, vector
