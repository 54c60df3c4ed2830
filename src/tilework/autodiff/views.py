"""Gradients of the operations that make tensors, and of those that only move elements."""

from itertools import accumulate

from tilework.autodiff.rule import (
    Constant,
    Entry,
    Gradients,
    Piece,
    Update,
    Use,
    along,
    entries,
    summed,
    zeros,
)
from tilework.dtypes import DType
from tilework.ir import Node, Shape
from tilework.ir.rules import Axes, replace_axis


def _permute_dims(use: Use, g: Node, x: Node, *, axes: Axes) -> Gradients:
    return [g.permute_dims([axes.index(axis) for axis in range(x.ndim)])]


def _its_own_inverse(use: Use, g: Node, x: Node, *, axes: Axes) -> Gradients:
    return [g.apply(use.op.name, g, axes=axes)]


def _tile(use: Use, g: Node, x: Node, *, repetitions: Shape) -> Gradients:
    copies = g.reshape([size for pair in zip(repetitions, x.shape, strict=True) for size in pair])
    return [summed(copies, *range(0, copies.ndim, 2)).reshape(x.shape)]


def _slice(use: Use, g: Node, x: Node, *, starts: Shape, steps: Axes) -> Gradients:
    return [Piece(g, starts, steps)]


def _concat(use: Use, g: Node, *parts: Node, axis: int) -> Gradients:
    sizes = [part.shape[axis] for part in parts]
    starts = accumulate(sizes[:-1], initial=0)
    return [along(g, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def _pad(use: Use, g: Node, x: Node, value: Node, *, before: Shape) -> Gradients:
    inside = {"starts": before, "steps": (1,) * x.ndim}
    margins = g.apply("slice_assign", g, zeros(g, x.shape), **inside)
    return g.apply("slice", g, shape=x.shape, **inside), margins


def scattered(name: str, indices: Node, values: Node, axis: int) -> Update:
    """The gradient of what `values` are the gradients of a gather from."""
    return Update(
        lambda total: total.apply(name, total, indices, values, axis=axis, accumulate=True)
    )


def _take(use: Use, g: Node, x: Node, indices: Node, *, axis: int) -> Gradients:
    return [scattered("put", indices, g, axis)]


def _take_along_axis(use: Use, g: Node, x: Node, indices: Node, *, axis: int) -> Gradients:
    update = scattered("put_along_axis", indices, g, axis)
    spread = replace_axis(g.shape, axis, x.shape[axis])
    return [update if spread == x.shape else update.add_to(zeros(g, spread))]


def _unfold(use: Use, g: Node, x: Node, *, axis: int, size: int, step: int) -> Gradients:
    windows, taps = (
        g.apply("arange", shape=(n,), dtype=DType.INT64) for n in (g.shape[axis], size)
    )
    values = g.permute_dims([*range(axis + 1), x.ndim, *range(axis + 1, x.ndim)])
    return [scattered("put", windows[:, None] * step + taps, values, axis)]


RULES: dict[str, Entry] = {
    **entries("broadcast_to full", lambda use, g, x: [g]),
    **entries("swap_dims flip", _its_own_inverse),
    "reshape": lambda use, g, x: [g.reshape(x.shape)],
    "permute_dims": _permute_dims,
    "tile": _tile,
    "slice": _slice,
    "concat": _concat,
    "pad": _pad,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "unfold": _unfold,
    **entries("empty ones zeros arange random random_integers flat_nonzero", Constant()),
}
