"""Running totals, and listing the true elements of a mask, which counts them as it goes."""

from functools import partial

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, Shape, TensorType, plain_dtype
from tilework.ops.implementation import Implementation, Kernel
from tilework.ops.library.reductions import (
    around,
    for_blocking,
    is_one_part,
    part_length,
    reduce_parts,
    tiles_of_part,
)
from tilework.tile import Blocking, Ref, Tile, where
from tilework.tile.ir import INDEX, identity

# With this many independent runs, splitting each would only cost a second read.
_ENOUGH_RUNS = 1024


def _before(
    totals: Ref | None, combine: str, dtype: DType, outer: Tile, part: Tile, inner: Tile
) -> Tile:
    """What the parts before this one come to."""
    start = tile.astype(identity(combine, dtype, keeps_signs=True), dtype)
    if totals is None:
        return start
    return where(part > 0, totals[outer, tile.maximum(part - 1, 0), inner], start)


@tile.kernel
def scan(out: Ref, x: Ref, totals: Ref | None = None, *, combine: str, size: int | None) -> None:
    """Along x[outer, length, inner]. `totals` has the running totals of parts of that `size`."""
    dtype, parts = plain_dtype(x.dtype).compute, 1 if totals is None else totals.shape[1]
    for part, outer, inner in tile.grid(parts, x.shape[0], x.shape[2], scalars=1):
        carry = tile.var((outer, inner), _before(totals, combine, dtype, outer, part, inner))
        for k in tiles_of_part(x.shape[1], part, size):
            running = tile.scan(combine, x[outer, k, inner], k)
            out[outer, k, inner] = tile.apply(combine, carry.value, running)
            carry.value = tile.apply(combine, carry.value, tile.last(running, k))


def _scan(x: Node, combine: str, size: int | None = None) -> Node:
    totals = [_scan(reduce_parts(x, combine, size), combine)] if size else []
    return x.builder.custom("scan", [x, *totals], [x.type], {"combine": combine, "size": size})[0]


def _cumulative(combine: str, blocking: Blocking, x: Node, *, axis: int) -> Node:
    merged = x.reshape(around(x.shape, axis))
    _, length, inner = merged.shape
    size = part_length(blocking, inner)
    is_whole = is_one_part(length, size) or (isinstance(inner, int) and inner >= _ENOUGH_RUNS)
    return _scan(merged, combine, None if is_whole else size).reshape(x.shape)


@tile.kernel
def list_true(out: Ref, mask: Ref, totals: Ref, *, size: int) -> None:
    for (part,) in tile.grid(totals.shape[1], scalars=1):
        zero = tile.astype(0, INDEX)
        count = tile.var((), _before(totals, "add", INDEX, zero, part, zero))
        for k in tiles_of_part(mask.shape[0], part, size):
            ranks = tile.scan("add", tile.astype(mask[k], DType.INT32), k)
            with tile.together(where=mask[k]):
                out[count.value + ranks - 1] = k
            count.value = count.value + tile.last(ranks, k)


def _flat_nonzero(blocking: Blocking, mask: Node, *, shape: Shape) -> Node:
    size = part_length(blocking, 1)
    counts = reduce_parts(mask.astype(DType.INT32).reshape(1, mask.size, 1), "add", size)
    operands = [mask.reshape(mask.size), _scan(counts.astype(INDEX), "add")]
    return mask.builder.custom("list_true", operands, [TensorType(shape, INDEX)], {"size": size})[0]


@tile.kernel
def recurrence(out: Ref, factors: Ref, terms: Ref, *, axis: int) -> None:
    """out[k] = terms[k] + factors[k] * out[k - 1] along `axis`, for products' gradients."""
    out, factors, terms = (x.reshape(around(out.shape, axis)) for x in (out, factors, terms))
    for outer, inner in tile.grid(out.shape[0], out.shape[2]):
        carry = tile.var((outer, inner), tile.astype(0, plain_dtype(out.dtype)))
        for k in tile.loop(out.shape[1], size=1):
            carry.value = terms[outer, k, inner] + factors[outer, k, inner] * carry.value
            out[outer, k, inner] = carry.value


IMPLEMENTATIONS: dict[str, Implementation] = {
    "recurrence": Kernel(recurrence, streams=(0, 1)),
    "scan": Kernel(scan, streams=(0,)),
    "list_true": Kernel(list_true, takes_epilogue=False),
}

FACTORIES = {
    "cumulative_sum": for_blocking(partial(_cumulative, "add")),
    "cumulative_prod": for_blocking(partial(_cumulative, "multiply")),
    "cumulative_min": for_blocking(partial(_cumulative, "minimum")),
    "cumulative_max": for_blocking(partial(_cumulative, "maximum")),
    "flat_nonzero": for_blocking(_flat_nonzero),
}
