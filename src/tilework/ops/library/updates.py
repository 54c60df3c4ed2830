"""Operations that write parts of a tensor: in place where nothing else needs it, else on a copy."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, Shape, ceil_div, element_count
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library.indexing import from_either_end, sliced
from tilework.ops.library.reductions import around
from tilework.ops.registry import Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref
from tilework.tile.refs import ComputedRef

# For each value of `accumulate`, what combines numbers and what combines booleans.
_COMBINATIONS: dict[bool | str, tuple[Callable[[Any, Any], Any], ...]] = {
    True: (operator.add, operator.or_),
    "multiply": (operator.mul, operator.and_),
    "maximum": (tile.maximum, operator.or_),
    "minimum": (tile.minimum, operator.and_),
}


@tile.kernel
def slice_assign(out: Ref, values: Ref, *, starts: Shape, steps: tuple[int, ...]) -> None:
    for at in tile.grid(*values.shape):
        out[sliced(at, starts, steps)] = values[at]


def _pad(x: Node, value: Node, *, before: Shape, after: Shape) -> Node:
    shape = tuple(a + size + b for a, size, b in zip(before, x.shape, after, strict=True))
    if shape == x.shape:
        return x
    background = x.apply("broadcast_to", value, shape=shape)
    return x.apply("slice_assign", background, x, starts=before, steps=(1,) * x.ndim)


def _scatter(out: Ref, axis: int, indices: Ref, values: Ref, accumulate: bool | str) -> None:
    """`indices` and `values` are [outer, count, inner].

    A task owns all that its writes can reach and takes them in order, so the last of several writes
    to one element wins, and sums are the same in every run.
    """
    out = out.reshape(around(out.shape, axis))
    combine = _COMBINATIONS[accumulate or True][out.dtype is DType.BOOL]
    for outer, inner in tile.grid(out.shape[0], out.shape[2], scalars=1):
        for k in tile.loop(values.shape[1], size=1):
            at = outer, from_either_end(indices.load((outer, k, inner)), out, 1), inner
            value = values[outer, k, inner]
            out[at] = combine(out[at], value) if accumulate else value


def _spread(x: Ref, shape: Shape, axis: int, count: int = 1) -> Ref:
    whole = x if x.shape == shape else ComputedRef(shape, x.dtype, x.broadcast)
    return whole.reshape(around(shape, axis, count))


@tile.kernel
def put(out: Ref, indices: Ref, values: Ref, *, axis: int, accumulate: bool | str) -> None:
    shape = (*out.shape[:axis], *indices.shape, *out.shape[axis + 1 :])
    values, flat = (
        _spread(values, shape, axis, len(indices.shape)),
        indices.reshape((element_count(indices.shape),)),
    )

    def index(at: Position) -> tile.Tile:
        return flat[at[1]]

    _scatter(out, axis, ComputedRef(values.shape, indices.dtype, index), values, accumulate)


@tile.kernel
def put_along_axis(
    out: Ref, indices: Ref, values: Ref, *, axis: int, accumulate: bool | str
) -> None:
    shape = (*out.shape[:axis], indices.shape[axis], *out.shape[axis + 1 :])
    _scatter(out, axis, _spread(indices, shape, axis), _spread(values, shape, axis), accumulate)


@tile.kernel
def concat(out: Ref, *parts: Ref, axis: int, elements: int) -> None:
    """Each task takes a range along `axis`, from whichever parts lie there."""
    inner = element_count(out.shape[axis + 1 :])
    size = max(elements // max(inner, 1), 1) if isinstance(inner, int) else 1
    kept = (*out.shape[:axis], *out.shape[axis + 1 :])
    for chunk, *others in tile.grid(ceil_div(out.shape[axis], size), *kept, scalars=1):
        start = tile.astype(0, tile.INDEX)
        for part in parts:
            first, length = chunk * size - start, part.shape[axis]
            # A view of the result may drop an axis of one, so its loop must be plainly that short.
            stop = length if out.shape[axis] == 1 else tile.minimum(first + size, length)
            for i in tile.loop(stop, start=tile.maximum(first, 0)):
                outer, rest = others[:axis], others[axis:]
                out[(*outer, start + i, *rest)] = part[(*outer, i, *rest)]
            start = start + length


def _in_batches(most: int, *parts: Node, axis: int) -> Sequence[Node]:
    while len(parts) > most:
        batches = (parts[start : start + most] for start in range(0, len(parts), most))
        parts = tuple(batch[0].apply("concat", *batch, axis=axis) for batch in batches)
    return parts


def _concat(context: ExecutionContext, precision: Precision) -> Kernel:
    blocking = context.device.target.blocking
    # A kernel has a loop for each part, and batches of equal parts share one kernel.
    prepare = partial(_in_batches, min(blocking.most_inputs, 16))
    return Kernel(concat, prepare=prepare, options={"elements": blocking.elements})


def _update(source: tile.Source, streams: tuple[int, ...]) -> Kernel:
    return Kernel(source, streams, takes_epilogue=False, updates=0, may_copy=True)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "slice_assign": _update(slice_assign, (1,)),
    "put": _update(put, ()),
    "put_along_axis": _update(put_along_axis, ()),
    "pad": Decomposition(_pad),
}

FACTORIES = {"concat": _concat}
