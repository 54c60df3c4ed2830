"""Sorting rows into groups, and multiplying each group by a matrix of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, element_count
from tilework.ops.implementation import Implementation, Kernel
from tilework.ops.library import matmul
from tilework.ops.library.sorting import ordered
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Ref, Tile

_int32 = partial(tile.astype, dtype=DType.INT32)

# A scan takes time for all of a tile, and a step that generates has few choices.
_SCANNED = 64


@tile.kernel
def choose_groups(out: Ref, scores: Ref) -> None:
    """A score's rank is the number of those that beat it. Of equal ones, the first wins."""
    for (row,) in tile.grid(scores.shape[0], scalars=1):
        group = tile.axis(scores.shape[1])
        own, rank = ordered(scores[row, group]), tile.var((group,), _int32(0))
        for other in tile.loop(scores.shape[1], size=1):
            rival = ordered(scores[row, other])
            rank += _int32(tile.where(_int32(other) < _int32(group), rival >= own, rival > own))
        for place in tile.loop(out.shape[1], size=1):
            is_here = rank.value == _int32(place)
            out[row, place] = tile.max(tile.where(is_here, _int32(group), 0), group)


@tile.kernel
def group_starts(out: Ref, choices: Ref) -> None:
    choices = _flat(choices)
    for (group,) in tile.grid(*out.shape):
        before = tile.var((group,), _int32(0))
        for i in tile.loop(choices.shape[0], size=1):
            before += _int32(choices[i] < _int32(group))
        out[group] = before.value


def _sorted_choices(choices: Ref, starts: Ref) -> Iterator[tuple[Tile, Tile]]:
    """The number of each choice and its place, to be stored. Each group is a task."""
    choices = _flat(choices)
    for (group,) in tile.grid(starts.shape[0] - 1, scalars=1):
        with tile.when(starts[group + 1] > starts[group]):
            taken = tile.var((), starts[group])
            for i in tile.loop(choices.shape[0], size=_SCANNED):
                is_member = choices[i] == _int32(group)
                ranks = tile.scan("add", _int32(is_member), i)
                with tile.together(where=is_member):
                    yield i, taken.value + ranks - 1
                taken.value = taken.value + tile.last(ranks, i)


@tile.kernel
def group_places(out: Ref, choices: Ref, starts: Ref) -> None:
    for i, place in _sorted_choices(choices, starts):
        _flat(out)[i] = place


@tile.kernel
def group_rows(out: Ref, choices: Ref, starts: Ref) -> None:
    for i, place in _sorted_choices(choices, starts):
        out[place] = _int32(i) // choices.shape[1]


def _flat(x: Ref) -> Ref:
    return x.reshape((element_count(x.shape),))


@tile.kernel
def grouped_linear(out: Ref, x: Ref, weight: Ref, starts: Ref) -> None:
    """The grid runs over the whole stack, as its packed panels do. An empty group reads none."""
    rows, width = out.shape
    for (n,) in tile.grid(weight.shape[0]):
        owner = n // width
        for group in tile.loop(tile.last(owner, n) + 1, start=tile.first(owner, n), size=1):
            # Clamped, the rows need no checks of their own, which dot instructions cannot make.
            first, end = (tile.clamp(starts[group + i], rows + 1) for i in (0, 1))
            for m in tile.loop(end, start=first, leads=True):
                product = matmul.product(x, weight, m, n)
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
    "choose_groups": Kernel(choose_groups),
    "group_starts": Kernel(group_starts),
    "group_places": Kernel(group_places, takes_epilogue=False),
    "group_rows": Kernel(group_rows, takes_epilogue=False),
}
FACTORIES: dict[str, Factory] = {"grouped_linear": _grouped_linear}
