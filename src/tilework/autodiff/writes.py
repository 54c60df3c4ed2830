"""Gradients of the operations that write to parts of a tensor."""

from typing import NamedTuple

from tilework.autodiff.rule import (
    Entry,
    Gradients,
    Use,
    broadcast,
    entries,
    where,
    widened,
    zeros,
)
from tilework.dtypes import DType
from tilework.ir import Node, Shape, element_count, plain_dtype
from tilework.ir.rules import Axes


def _slice_assign(
    use: Use, g: Node, x: Node, values: Node, *, starts: Shape, steps: Axes
) -> Gradients:
    place = {"starts": starts, "steps": steps}
    # It is read first, so that the write needs no copy.
    inside = g.apply("slice", g, shape=values.shape, **place)
    return g.apply("slice_assign", g, zeros(g, values.shape), **place), inside


class _Places(NamedTuple):
    """Those that a `put` or a `put_along_axis` writes to."""

    name: str
    indices: Node
    axis: int

    def read(self, x: Node) -> Node:
        return x.apply(self.name.replace("put", "take"), x, self.indices, axis=self.axis)

    def write(self, x: Node, values: Node, accumulate: bool | str = False) -> Node:
        return x.apply(self.name, x, self.indices, values, axis=self.axis, accumulate=accumulate)

    def are_last(self, x: Node) -> Node:
        """For each write, whether no later one goes to the same place."""
        shape = self.indices.shape
        turns = x.apply("arange", shape=(element_count(shape),), dtype=DType.INT64).reshape(shape)
        if self.name == "put":
            # Whole slices are written, so one line along the axis tells about all.
            line = self._replace(axis=0)
            blank = x.apply("zeros", shape=(x.shape[self.axis],), dtype=DType.INT64)
            is_last = line.read(line.write(blank, turns)) == turns
            return is_last.reshape((*shape, *[1] * (x.ndim - self.axis - 1)))
        blank = x.apply("zeros", shape=x.shape, dtype=DType.INT64)
        return self.read(self.write(blank, turns)) == turns


def _put(
    use: Use, g: Node, x: Node, indices: Node, values: Node, *, axis: int, accumulate: bool | str
) -> Gradients:
    places = _Places(use.op.name, indices, axis)
    read = places.read(g)
    if accumulate is True:
        return g, None, read
    if accumulate is False:
        # A value that is overwritten has no part in the result.
        return places.write(g, zeros(g, ())), None, where(places.are_last(x), read, 0.0)
    share = _of_factors if accumulate == "multiply" else _of_extremes
    values = broadcast(values, read.shape)
    of_x, of_values = share(places, *map(widened, (g, use.result, x, values)))
    return of_x, None, of_values


def _of_extremes(places: _Places, g: Node, y: Node, x: Node, values: Node) -> tuple[Node, Node]:
    """Those that tie share equally."""
    stays, wins = (
        (a == b).astype(plain_dtype(g.dtype)) for a, b in ((x, y), (values, places.read(y)))
    )
    share = g / places.write(stays, wins, accumulate=True)
    return share * stays, places.read(share) * wins


def _of_factors(places: _Places, g: Node, y: Node, x: Node, values: Node) -> tuple[Node, Node]:
    """Each factor gets the product of the others. Zeros are counted, and not divided by."""
    is_zero, divisors = (values == 0).astype(plain_dtype(g.dtype)), where(values == 0, 1.0, values)
    others_zero = places.read(places.write(zeros(g), is_zero, accumulate=True)) > is_zero
    products = places.read(places.write(g * x, divisors, "multiply"))
    return places.write(g, values, "multiply"), where(others_zero, 0.0, products / divisors)


RULES: dict[str, Entry] = {"slice_assign": _slice_assign, **entries("put put_along_axis", _put)}
