"""Operations that scale a row by a statistic of that row."""

from tilework import tile
from tilework.ir import Node, OperationIr, plain_dtype
from tilework.ops.implementation import (
    Decomposition,
    Implementation,
    Kernel,
    PerOperation,
    pointwise,
)
from tilework.ops.library.reductions import around
from tilework.tile import Ref, Tile, widen

LONGEST_ROW, _LONGEST_COLUMN = 1 << 17, 128


def mean(x: Tile, over: Tile, row: Ref) -> Tile:
    return tile.sum(x, over) / tile.astype(row.shape[-1], x.dtype)


@tile.kernel
def rms_norm(out: Ref, x: Ref, weight: Ref | None = None, *, eps: float) -> None:
    out, x = out.rows(), x.rows()
    for (m,) in tile.grid(x.shape[0]):
        n = tile.axis(x.shape[1])
        row = widen(x[m, n])
        y = row * (1.0 / tile.sqrt(mean(row * row, n, x) + eps))
        out[m, n] = y if weight is None else y * widen(weight[n])


@tile.kernel
def layer_norm(out: Ref, x: Ref, *affine: Ref, eps: float) -> None:
    """`affine` is a weight and a bias, or nothing."""
    out, x = out.rows(), x.rows()
    for (m,) in tile.grid(x.shape[0]):
        n = tile.axis(x.shape[1])
        row = widen(x[m, n])
        centred = row - mean(row, n, x)
        y = centred * (1.0 / tile.sqrt(mean(centred * centred, n, x) + eps))
        out[m, n] = y * widen(affine[0][n]) + widen(affine[1][n]) if affine else y


@tile.kernel
def softmax(out: Ref, x: Ref, *, axis: int) -> None:
    for others in tile.grid(*x.shape[:axis], *x.shape[axis + 1 :]):
        n = tile.axis(x.shape[axis])
        at = (*others[:axis], n, *others[axis:])
        row = widen(x[at])
        weights = tile.exp(row - tile.max(row, n))
        out[at] = weights * (1.0 / tile.sum(weights, n))


def _softmax_in_passes(x: Node, *, axis: int) -> Node:
    wide = x.astype(plain_dtype(x.dtype).compute)
    peak = x.apply("max", wide, axes=(axis,), keepdims=True)

    def weights() -> Node:
        """Each call is an operation of its own: computing it again beats storing it."""
        return x.builder.custom("softmax_weights", [x, peak], [wide.type])[0]

    scale = 1.0 / x.apply("sum", weights(), axes=(axis,), keepdims=True)
    return (weights() * scale).astype(plain_dtype(x.dtype))


def is_too_long(op: OperationIr) -> bool:
    """One kernel serves as long as a tile of whole rows stays in the cache."""
    _, length, inner = around(op.results[0].shape, op.attribute("axis"))
    longest = LONGEST_ROW if inner == 1 else _LONGEST_COLUMN
    return isinstance(length, int) and length > longest


def _choose_softmax(op: OperationIr) -> Kernel | Decomposition:
    return Decomposition(_softmax_in_passes) if is_too_long(op) else Kernel(softmax)


IMPLEMENTATIONS: dict[str, Implementation] = {
    # A weight's formula, such as Gemma's 1 + weight, costs less in each row than as a launch.
    "rms_norm": Kernel(rms_norm, streams=(1,), writes_rows=True, is_one_pass=True),
    "layer_norm": Kernel(layer_norm, writes_rows=True, is_one_pass=True),
    "softmax": PerOperation(_choose_softmax),
    "softmax_weights": pointwise(lambda x, peak: tile.exp(x - peak)),
}
