"""Sorting rows into groups, and multiplying each group by a matrix of its own."""

from collections.abc import Sequence
from dataclasses import replace

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node
from tilework.ops.implementation import Implementation, Kernel
from tilework.ops.library import matmul
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Ref


@tile.kernel
def group_starts(out: Ref, groups: Ref) -> None:
    for (group,) in tile.grid(*out.shape):
        before = tile.var((group,), tile.astype(0, DType.INT32))
        for i in tile.loop(groups.shape[0], size=1):
            before += tile.astype(groups[i] < tile.astype(group, DType.INT32), DType.INT32)
        out[group] = before.value


@tile.kernel
def group_order(out: Ref, groups: Ref, starts: Ref, *, inverse: bool) -> None:
    for (group,) in tile.grid(starts.shape[0] - 1, scalars=1):
        place = tile.var((), starts[group])
        with tile.when(starts[group + 1] > starts[group]):
            for i in tile.loop(groups.shape[0], size=256):
                is_member = groups[i] == tile.astype(group, DType.INT32)
                ranks = tile.scan("add", tile.astype(is_member, DType.INT32), i)
                places = place.value + ranks - 1
                with tile.together(where=is_member):
                    out[i if inverse else places] = places if inverse else i
                place.value = place.value + tile.last(ranks, i)


@tile.kernel
def grouped_linear(out: Ref, x: Ref, weight: Ref, starts: Ref) -> None:
    """The grid runs over the whole stack, as its packed panels do. An empty group reads none."""
    rows, width = out.shape
    for (n,) in tile.grid(weight.shape[0]):
        owner = n // width
        for group in tile.loop(tile.last(owner, n) + 1, start=tile.first(owner, n), size=1):
            # Clamped, the rows need no checks of their own, which dot instructions cannot make.
            first, end = (tile.clamp(starts[group + i], rows + 1) for i in (0, 1))
            for m in tile.loop(end, start=first):
                product = matmul._product(x, weight, m, n)
                with tile.together(where=owner == group):
                    out[m, n % width] = product


def _grouped_linear(context: ExecutionContext, precision: Precision) -> Implementation:
    """It takes its factors as `linear` does."""
    linear = matmul.FACTORIES["linear"](context, precision)
    assert isinstance(linear, Kernel)

    def prepare(x: Node, weight: Node, starts: Node) -> Sequence[Node]:
        return *(linear.prepare(x, weight) if linear.prepare else (x, weight)), starts

    return replace(linear, source=grouped_linear, prepare=prepare)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "group_starts": Kernel(group_starts),
    "group_order": Kernel(group_order, takes_epilogue=False),
}
FACTORIES: dict[str, Factory] = {"grouped_linear": _grouped_linear}
