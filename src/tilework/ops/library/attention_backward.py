"""Attention's gradients, from softmax weights that are computed again a tile at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Dim, Node, Shape, ceil_div, exact_div, plain_dtype
from tilework.ir.rules import replace_axis
from tilework.ops.implementation import Decomposition, Kernel, call
from tilework.ops.library.attention import kernel_entry
from tilework.ops.library.bundles import bundled, unbundled
from tilework.ops.library.heads import HEADS, Head, Scoring
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Blocking, Position, Ref, Tile

# The queries and the keys in a thread's tile. Half of each tile on the diagonal is wasted.
_QUERIES, _KEYS = 96, 48
# The most tasks that share one head's keys, and the fewest keys that are worth a task.
_MOST_PARTS, _FEWEST_KEYS = 8, 128
# A mask's gradient takes queries in blocks of this many. If they share its entries, each adds to
# one of so many copies.
_BLOCK, _COPIES = 48, 192


class _Pair(NamedTuple):
    """A tile of queries `i` against a tile of keys `j`."""

    query: Tile
    weights: Tile
    # The gradients of the result, of the masked scores, and of the products before their cap.
    of_result: Tile
    of_scores: Tile
    of_products: Tile

    @classmethod
    def of(cls, head: Head, known: Sequence[Ref], i: Tile, j: Tile, e: Tile, d: Tile) -> "_Pair":
        gradient, centres, statistics = map(head.of_queries, known)
        query, of_result = head.query(i, e), head.factor(gradient[i, d])
        scores, exp = head.scores(query, j, e), tile.rough_exp if head.is_rough else tile.exp
        weights = exp(head.masked(scores, i, j) - statistics[i, 0]) * statistics[i, 1]
        of_weights = tile.dot(of_result, head.factor(head.v[j, d]), d)
        of_scores = of_products = weights * (of_weights - centres[i, 0])
        if cap := head.scoring.softcap:
            of_products = of_scores * (1.0 - scores * scores * cap**-2)
        return cls(query, weights, of_result, of_scores, of_products)


@tile.kernel
def attention_gradients(
    out: Ref,
    *inputs: Ref,
    form: str,
    shapes: Sequence[Any],
    tiles: Sequence[int | None],
    **options: Any,
) -> None:
    """Gives the gradients of q (one for each part), k and v, for each head of the result.

    The inputs are the result's gradient, the centres, the statistics and the forward operands. A
    task has a part of one head's keys, and adds to matrices that are its own.
    """
    kind, known, operands = HEADS[form], inputs[:3], inputs[3:]
    parts, results = shapes[0][0], unbundled(out, shapes)
    tasks = kind.tasks(known[0].shape, [x.shape for x in operands])
    for *task, part in tile.grid(*tasks, parts, scalars=len(tasks) + 1):
        head = kind((*task,), operands, call(Scoring, options))
        of_q, of_k, of_v = head.of_queries(results[0].select(part)), *map(head.of_keys, results[1:])
        for i in tile.loop(head.queries, size=tiles[0]):
            of_q[i, tile.axis(of_q.shape[1])] = 0.0
        ends = (0, head.keys) if parts == 1 else [head.keys * (part + n) // parts for n in (0, 1)]
        for j in tile.loop(ends[1], start=ends[0], size=tiles[1]):
            e, d = tile.axis(of_k.shape[1]), tile.axis(of_v.shape[1])
            of_keys, of_values = (tile.var((j, x), tile.astype(0, head.dtype)) for x in (e, d))
            for i in head.queries_that_see(j, tiles[0]):
                pair = _Pair.of(head, known, i, j, e, d)
                of_values += tile.dot(head.factor(pair.weights), pair.of_result, i)
                of_products = head.factor(pair.of_products)
                of_query = tile.dot(of_products, head.factor(head.k[j, e]), j)
                of_q[i, e] += of_query * head.scoring.scale
                of_keys += tile.dot(of_products, pair.query, i)
            of_k[j, e], of_v[j, d] = of_keys.value, of_values.value


@tile.kernel
def mask_gradient(out: Ref, *inputs: Ref, form: str, **options: Any) -> None:
    """Adds the gradients of query i's scores to row i % rows of out[..., rows, columns].

    Heads that share a matrix of it take turns in one task.
    """
    kind, known, operands, (*own, rows, _) = HEADS[form], inputs[:3], inputs[3:], out.shape
    tasks = kind.tasks(known[0].shape, [x.shape for x in operands])
    for *at, block in tile.grid(*own, ceil_div(rows, _BLOCK), scalars=len(own) + 1):
        for task in _sharing((*at,), (*own,), tasks):
            head = kind(task, operands, call(Scoring, options))
            for lap in tile.loop((head.queries + rows - 1) // rows, size=1):
                first = lap * rows + block * _BLOCK
                for i in tile.loop(tile.minimum(first + _BLOCK, head.queries), start=first):
                    e, d = tile.axis(head.k.shape[1]), tile.axis(head.v.shape[1])
                    for j in head.keys_seen_by(i):
                        place = *at, i - lap * rows, head.mask_column(out, i, j)
                        out[place] += _Pair.of(head, known, i, j, e, d).of_scores


def _sharing(at: Position, own: Shape, tasks: Shape) -> Iterator[Position]:
    """Loops over the tasks that read the place `at` of a shape that is broadcast to theirs."""
    if not at:
        yield ()
        return
    for first in at[:1] if own[0] == tasks[0] else tile.loop(tasks[0], size=1):
        for others in _sharing(at[1:], own[1:], tasks[1:]):
            yield first, *others


def _backward(
    form: str,
    blocking: Blocking,
    gradient: Node,
    result: Node,
    statistics: Node,
    *operands: Node,
    **attributes: Any,
) -> list[Node]:
    kind, (q, k, v), wide = HEADS[form], operands[:3], plain_dtype(statistics.dtype)
    # The mean of a query's weights' gradients, under those weights.
    centres = q.apply("sum", gradient.astype(wide) * result.astype(wide), axes=(-1,), keepdims=True)
    inputs, attributes = [gradient, centres, statistics, *operands], {**attributes, "form": form}

    tasks = kind.tasks(result.shape, [x.shape for x in operands])
    keys = k.shape[kind.token_axis]
    of_q = _parts(tasks, keys, blocking), *result.shape[:-1], q.shape[-1]
    of_v = replace_axis(result.shape, kind.token_axis % result.ndim, keys)
    shapes = of_q, (*of_v[:-1], k.shape[-1]), of_v
    # A group's tiles are left to shrink until they fit its scratchpad.
    tiles = (None, None) if blocking.group else (_QUERIES, _KEYS)
    found = bundled("attention_gradients", inputs, shapes, wide, {**attributes, "tiles": tiles})
    gradients = [_summed(each, x.shape) for each, x in zip(found, (q, k, v), strict=True)]

    sources = [q, k, v, *(x for x in operands[kind.first_mask :] if x.dtype is not DType.BOOL)]
    for mask in sources[3:]:
        gradients.append(_of_mask(mask, kind.mask_matrices(mask.shape, tasks), inputs, attributes))
    return [y.astype(plain_dtype(x.dtype)) for y, x in zip(gradients, sources, strict=True)]


def _parts(tasks: Shape, keys: Dim, blocking: Blocking) -> int:
    """Few heads would leave most of a device idle. A size that is not yet known counts as one."""
    wanted = blocking.busy_groups or (blocking.product.tasks if blocking.product else 1)
    for size in tasks:
        wanted = ceil_div(wanted, max(size, 1)) if isinstance(size, int) else wanted
    most = ceil_div(keys, _FEWEST_KEYS) if isinstance(keys, int) else _MOST_PARTS
    return max(min(wanted, most, _MOST_PARTS), 1)


def _of_mask(mask: Node, matrices: Shape, inputs: list[Node], attributes: dict[str, Any]) -> Node:
    (*batch, rows, columns), wide = matrices, inputs[1].dtype
    if columns == 1:
        # A softmax ignores what is added to all of its scores.
        return mask.apply("zeros", shape=mask.shape, dtype=wide)
    zeros = mask.apply("zeros", shape=(*batch, _COPIES if rows == 1 else rows, columns), dtype=wide)
    (sums,) = mask.builder.custom("mask_gradient", [zeros, *inputs], [zeros.type], attributes)
    return _summed(sums, matrices).reshape(mask.shape)


def _summed(x: Node, shape: Shape) -> Node:
    """Along each axis, neighbours are added in groups of the length that leaves `shape`."""
    sizes = zip((1,) * (x.ndim - len(shape)) + shape, x.shape, strict=True)
    pairs: Any = [(own, 1 if own == size else exact_div(size, own)) for own, size in sizes]
    if axes := tuple(2 * axis + 1 for axis, (_, group) in enumerate(pairs) if group != 1):
        x = x.apply("sum", x.reshape([size for pair in pairs for size in pair]), axes=axes)
    return x.reshape(shape)


def _decomposition(form: str, context: ExecutionContext, precision: Precision) -> Decomposition:
    return Decomposition(partial(_backward, form, context.device.target.blocking))


FACTORIES: dict[str, Factory] = {
    **{f"{form}_backward": partial(_decomposition, form) for form in HEADS},
    "attention_gradients": partial(kernel_entry, Kernel(attention_gradients, takes_epilogue=False)),
    "mask_gradient": partial(
        kernel_entry, Kernel(mask_gradient, takes_epilogue=False, updates=0, may_copy=True)
    ),
}
