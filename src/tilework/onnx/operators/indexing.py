"""Operators that select and place elements by index or by condition."""

from typing import Any

from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.errors import ShapeError
from tilework.ir import Dim, element_count, normalize_axis, plain_dtype
from tilework.ir.rules import replace_axis
from tilework.onnx.operators.table import Node, fold, operator
from tilework.onnx.values import resized
from tilework.tensor import Tensor
from tilework.tensor.namespace.creation import as_operand
from tilework.tensor.namespace.manipulation import along

# How `put` combines a value with the one that is there.
_REDUCTIONS = {"none": False, "add": True, "mul": "multiply", "max": "maximum", "min": "minimum"}


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return tw.where(condition, x, y)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals = tw.arange(x.shape[-1]) - tw.arange(x.shape[-2])[:, None]
    edge = 0 if k is None else k.reshape(())
    return tw.where(diagonals >= edge if upper else diagonals <= edge, x, False)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Dim, values: Tensor, *, axis: int = -1) -> Tensor:
    depth = int(depth) if isinstance(depth, float) else depth
    places = indices.astype(DType.INT64)[..., None]
    is_hot = tw.where(places < 0, places + as_operand(depth), places) == tw.arange(depth)
    return tw.moveaxis(tw.where(is_hot, values[1], values[0]), -1, axis)


@operator("Gather")
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.ndim == 0 and (index := node.known(indices)) is not None:
        return along(x, normalize_axis(axis, x.ndim), int(index))
    return tw.take(x, indices, axis=axis)


@fold("Gather")
def known_gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    return x.take(indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return tw.take_along_axis(_reached(x, indices, axis), indices, axis=axis)


@operator("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        tw.arange(size).reshape(replace_axis((1,) * (indices.ndim - 1), axis, size))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *_coordinates(node, x, indices))]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    node: Node,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    part = _scatter(
        node, "put_along_axis", _reached(x, indices, axis), indices, updates, axis, reduction
    )
    if part.shape == x.shape:
        return part
    return x.apply("slice_assign", x, part, starts=(0,) * x.ndim, steps=(1,) * x.ndim)


@operator("ScatterND")
def scatter_nd(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    coordinates = _coordinates(node, x, indices)
    outer, inner = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    count = element_count(outer)
    places = tw.broadcast_to(tw.arange(count).reshape(outer)[coordinates], indices.shape[:-1])
    rows = x.reshape(count, *inner)
    return _scatter(node, "put", rows, places, updates, 0, reduction).reshape(x.shape)


@operator("TensorScatter")
def tensor_scatter(
    node: Node,
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if mode not in ("linear", "circular"):
        node.refuse(f"mode {mode!r}")
    axis, ones = normalize_axis(axis, cache.ndim), (1,) * cache.ndim
    places = tw.arange(update.shape[axis]).reshape(replace_axis(ones, axis, update.shape[axis]))
    if write_indices is not None:
        places = places + write_indices.reshape(replace_axis(ones, 0, write_indices.size))
    if mode == "circular":
        places = places % as_operand(cache.shape[axis])
    return _scatter(node, "put_along_axis", cache, places, update, axis, "none")


@operator("NonZero")
def non_zero(node: Node, x: Tensor) -> Tensor:
    rest, coordinates = _true_places(node, x), []
    for size in x.shape[:0:-1]:
        coordinates.append(rest % as_operand(size))
        rest = rest // as_operand(size)
    return tw.stack([rest, *reversed(coordinates)])


@operator("Compress")
def compress(node: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis)
    length = node.sizes.minimum(condition.shape[0], x.shape[axis])
    return tw.take(x, _true_places(node, resized(condition, (length,))), axis=axis)


@operator("Unique")
def unique(node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    """The distinct slices, where each first occurs, which each slice is, and their counts."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    length = x.shape[axis]
    columns = tw.moveaxis(x, axis, -1).reshape(element_count(replace_axis(x.shape, axis)), length)

    def refine(states: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [states[0][tw.argsort(items[0][states[0]])]], []

    # Stable sorts from the last column to the first give the slices' lexicographic order.
    (order,), _ = node.scan(refine, [tw.arange(length)], [tw.flip(columns, axis=0)])
    places = tw.arange(length)
    differs = columns[:, order] != columns[:, order[tw.maximum(places - 1, 0)]]
    is_first = tw.any(differs, axis=0) | (places == 0)
    starts, runs = _true_places(node, is_first), tw.cumulative_sum(is_first) - 1
    first = order[starts]
    if not sorted:
        by_occurrence = tw.argsort(first)
        first, runs = first[by_occurrence], tw.argsort(by_occurrence)[runs]
    counts = tw.put(tw.zeros_like(first), runs, 1, accumulate=True)
    return [tw.take(x, first, axis=axis), first, tw.put(places, order, runs), counts]


def _coordinates(node: Node, x: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    if (count := node.sizes.example(indices.shape[-1])) > x.ndim:
        raise ShapeError(f"an index has {count} parts. Give it at most the data's {x.ndim}.")
    return tw.unstack(indices, axis=-1)


def _true_places(node: Node, x: Tensor) -> Tensor:
    mask = x.astype(DType.BOOL).reshape(x.size)
    return x.apply("flat_nonzero", mask, shape=tuple(node.read(tw.count_nonzero(mask))))


def _reached(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Indices may be shorter than `x` along the other axes, and do not broadcast."""
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"the indices have {indices.ndim} axes. Give them the data's {x.ndim}.")
    return resized(x, replace_axis(indices.shape, axis, x.shape[axis]))


def _scatter(
    node: Node, name: str, x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str
) -> Tensor:
    def put(target: Tensor, values: Tensor, accumulate: object) -> Tensor:
        return x.apply(name, target, indices, values, axis=axis, accumulate=accumulate)

    if reduction == "mean":
        counts = put(tw.ones(x.shape, dtype=DType.INT32), tw.ones((), dtype=DType.INT32), True)
        dtype = plain_dtype(x.dtype)
        wide = dtype.compute if dtype.is_float else DType.INT64
        sums, counts = put(x.astype(wide), updates.astype(wide), True), counts.astype(wide)
        return (sums / counts if dtype.is_float else sums // counts).astype(dtype)
    if reduction not in _REDUCTIONS:
        node.refuse(f"the reduction {reduction!r}")
    return put(x, updates, _REDUCTIONS[reduction])
