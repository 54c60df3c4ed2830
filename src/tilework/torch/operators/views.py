"""Operators that rearrange, cut, join and pad."""

import itertools
from collections.abc import Sequence
from typing import Any

from tilework import tensor as tw
from tilework.errors import UnsupportedError
from tilework.ir import Dim, Shape, element_count
from tilework.ir.rules import replace_axis
from tilework.tensor.namespace.creation import as_operand
from tilework.tensor.tensor import Tensor, apply
from tilework.torch.memory import Layout, is_dense, permuted
from tilework.torch.operators.table import (
    Call,
    converted,
    cropped,
    fitted,
    reshaped,
    row,
    with_axis,
)
from tilework.torch.sizes import example

# The result's shape says all that these do.
row("alias detach view _unsafe_view squeeze unsqueeze")(lambda call, x, *_: x)

row("t")(lambda call, x: x.T)
row("transpose.int")(lambda call, x, a, b: tw.swap_dims(with_axis(x), a, b))
row("permute")(lambda call, x, axes: x.permute_dims(axes))
row("flip")(lambda call, x, axes: tw.flip(with_axis(x), axis=axes))
row("repeat")(lambda call, x, counts: tw.tile(x, counts))
row("unfold")(lambda call, x, axis, size, step: tw.unfold(with_axis(x), size, step, axis=axis))


@row("expand")
def _expand(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    shape = call.shape
    return x if x.shape == shape else tw.broadcast_to(fitted(x, shape), shape)


def _from_front(call: Call, index: Dim | None, length: Dim) -> Dim:
    if index is None or not call.sizes.is_negative(index):
        return index or 0
    return 0 if call.sizes.is_negative(index + length) else index + length


@row("slice")
def _slice(
    call: Call, x: Tensor, axis: int = 0, start: Dim | None = None, end: Any = None, step: Any = 1
) -> Tensor:
    first = _from_front(call, start, x.shape[axis])
    return cropped(x, call.shape, axis % x.ndim, first, _constant(step))


@row("select")
def _select(call: Call, x: Tensor, axis: int, index: Dim) -> Tensor:
    axis %= x.ndim
    return cropped(x, replace_axis(x.shape, axis, 1), axis, _from_front(call, index, x.shape[axis]))


@row("split.Tensor split_with_sizes unsafe_split")
def _split(call: Call, x: Tensor, lengths: Any, axis: int = 0) -> list[Tensor]:
    shapes = [call.sizes.spec(part).shape for part in call.node.meta["val"]]
    starts = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    return [cropped(x, shape, axis % x.ndim, at) for shape, at in zip(shapes, starts, strict=False)]


@row("slice_scatter")
def _slice_scatter(
    call: Call,
    x: Tensor,
    part: Tensor,
    axis: int = 0,
    start: Dim | None = None,
    end: Any = None,
    step: Any = 1,
) -> Tensor:
    axis %= x.ndim
    shape = replace_axis(x.shape, axis, part.shape[axis])
    part = fitted(part, shape).astype(call.dtype)
    if 0 in shape or shape == x.shape:
        return x if 0 in shape else part
    starts = replace_axis((0,) * x.ndim, axis, _from_front(call, start, x.shape[axis]))
    steps = replace_axis((1,) * x.ndim, axis, _constant(step))
    return apply("slice_assign", x, part, starts=starts, steps=steps)


@row("select_scatter")
def _select_scatter(call: Call, x: Tensor, part: Tensor, axis: int, index: Dim) -> Tensor:
    return _slice_scatter(call, x, tw.expand_dims(part, axis), axis, index)


@row("diagonal")
def _diagonal(call: Call, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    matrices = tw.moveaxis(x, (first, second), (-2, -1))
    *batch, rows, columns = matrices.shape
    steps = tw.arange(call.shape[-1])
    places = (steps + max(-offset, 0)) * as_operand(columns) + steps + max(offset, 0)
    return tw.take(matrices.reshape((*batch, rows * columns)), places, axis=-1)


@row("as_strided")
def _as_strided(
    call: Call, x: Tensor, shape: Shape, strides: Shape, offset: Dim | None = None
) -> Tensor:
    source, result = call.traced(0), call.node.meta["val"]
    pairs = zip(map(example, result.shape), map(example, result.stride()), strict=True)
    last = example(result.storage_offset()) + sum((size - 1) * step for size, step in pairs)
    if not is_dense(source) or example(source.storage_offset()) or last >= example(source.numel()):
        raise UnsupportedError("it may read storage outside its operand")
    memory, (_, order, inverse) = permuted(x, Layout.of(source).order), Layout.of(result)
    if is_dense(result) and not offset:
        front = cropped(memory.reshape(-1), (element_count(shape),))
        return permuted(reshaped(front, tuple(shape[axis] for axis in order)), inverse)
    places = tw.zeros((), dtype=tw.int64) + as_operand(offset or 0)
    for size, step in zip(shape, strides, strict=True):
        places = places[..., None] + tw.arange(size) * as_operand(step)
    return tw.take(memory.reshape(-1), places)


@row("cat")
def _concatenate(call: Call, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    shape, dtype = call.shape, call.dtype
    axis %= len(shape)
    kept = [x.astype(dtype) for x in parts if 0 not in x.shape]
    kept = [fitted(x, replace_axis(shape, axis, x.shape[axis])) for x in kept]
    return tw.concat(kept, axis=axis) if len(kept) > 1 else kept[0]


def _padding(names: str, mode: str) -> None:
    @row(names)
    def _(call: Call, x: Tensor, widths: Shape, value: Any = 0) -> Tensor:
        """Widths run from the last axis backwards, and a negative one crops."""
        widths = (*widths, *[0] * (2 * x.ndim - len(widths)))
        added = [0 if call.sizes.is_negative(width) else width for width in widths]
        pairs = [*zip(added[::2], added[1::2], strict=True)][::-1]
        starts = tuple(a - b for a, b in zip(added[::2], widths[::2], strict=True))[::-1]
        x = tw.pad(x, pairs, mode, constant_values=converted(value, call.dtype))
        if added == [*widths]:
            return x
        return apply("slice", x, starts=starts, steps=(1,) * x.ndim, shape=call.shape)


_padding("constant_pad_nd", "constant")
_padding("reflection_pad1d reflection_pad2d reflection_pad3d", "reflect")
_padding("replication_pad1d replication_pad2d replication_pad3d", "edge")


def _constant(step: Dim) -> int:
    if not isinstance(step, int):
        raise UnsupportedError("its step is symbolic")
    return step
