"""Sums over all the points of channels-last images, as training needs for each channel.

The points are cut into parts whose number follows from the shapes alone. That gives every thread
work, and an order of terms that does not depend on how many there are.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilework import tile
from tilework.ir import Dim, Node, Shape, TensorType, ceil_div, element_count, plain_dtype
from tilework.ops.library.windows import digits
from tilework.tile import Position, Ref, Tile

# About how many elements the parts' sums have together, and the fewest points in a part.
_PARTIAL_SUMS, _FEWEST_POINTS = 1 << 19, 256
_MOST_PARTS = 256


def summed_in_parts(
    name: str, operands: Sequence[Node], shape: Shape, **attributes: object
) -> Node:
    """The total of a kernel's out[part, *shape]. The last operand has an entry for each point."""
    points, elements = element_count(operands[-1].shape[:-1]), element_count(shape)
    most = min(_PARTIAL_SUMS // elements if isinstance(elements, int) else 1, _MOST_PARTS - 1)
    if isinstance(points, int):
        most = min(most, points // _FEWEST_POINTS // 2)
    result = TensorType((1 << most.bit_length(), *shape), plain_dtype(operands[0].dtype).compute)
    (sums,) = operands[0].builder.custom(name, operands, [result], attributes)
    return sums.apply("sum", sums, axes=(0,))


def share(part: Tile, parts: Any, length: Dim, size: int | None = None) -> Iterator[Tile]:
    """The loop over one of equal parts of a range."""
    each = ceil_div(length, parts)
    return tile.loop(tile.minimum((part + 1) * each, length), start=part * each, size=size)


def add_up(
    out: Ref, places: Shape, count: int, terms: Callable[[Position, Tile], Sequence[Tile]]
) -> None:
    """out[part, i, channel] is the total of each `terms(point, channel)[i]` of that part.

    A point stands for `count` neighbours along a line, from itself on.
    """
    length: Any = places[-1]
    steps = *places[:-1], length // count
    for part, channel in tile.grid(out.shape[0], out.shape[2], scalars=1):
        out[part, tile.axis(out.shape[1]), channel] = 0.0
        for step in share(part, out.shape[0], element_count(steps), size=1):
            *line, first = digits(step, steps)
            with tile.together():
                for i, term in enumerate(terms((*line, first * count), channel)):
                    out[part, i, channel] += term
