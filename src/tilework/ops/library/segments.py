"""Reductions over runs of rows, such as the tokens of each text in a flat batch."""

from collections.abc import Callable
from operator import add

from tilework import tile
from tilework.ops.implementation import Implementation, Kernel
from tilework.tile import Ref, Tile, widen


@tile.kernel
def reduce_segments(
    out: Ref, x: Ref, firsts: Ref, ends: Ref, *, combine: Callable[[Tile, Tile], Tile]
) -> None:
    """Rows are taken in order, so a segment's bits do not depend on where it lies."""
    for segment, n in tile.grid(*out.shape, scalars=1):
        first = firsts[segment]
        total = tile.var((n,), widen(x[first, n]))
        for row in tile.loop(ends[segment], start=first + 1, size=1):
            total.value = combine(total.value, widen(x[row, n]))
        out[segment, n] = total.value


IMPLEMENTATIONS: dict[str, Implementation] = {
    "sum_segments": Kernel(reduce_segments, streams=(0,), options={"combine": add}),
    "max_segments": Kernel(reduce_segments, streams=(0,), options={"combine": tile.maximum}),
}
