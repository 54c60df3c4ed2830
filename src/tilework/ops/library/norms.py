"""Operations that scale a row by a statistic of that row."""

from tilework import tile
from tilework.ops.implementation import Implementation, Kernel
from tilework.tile import Ref, Tile, widen


def _mean(x: Tile, over: Tile, row: Ref) -> Tile:
    return tile.sum(x, over) / tile.astype(row.shape[-1], x.dtype)


@tile.kernel
def rms_norm(out: Ref, x: Ref, weight: Ref, *, eps: float) -> None:
    out, x = out.rows(), x.rows()
    for (m,) in tile.grid(x.shape[0]):
        n = tile.axis(x.shape[1])
        row = widen(x[m, n])
        out[m, n] = row * (1.0 / tile.sqrt(_mean(row * row, n, x) + eps)) * widen(weight[n])


@tile.kernel
def layer_norm(out: Ref, x: Ref, weight: Ref, bias: Ref, *, eps: float) -> None:
    out, x = out.rows(), x.rows()
    for (m,) in tile.grid(x.shape[0]):
        n = tile.axis(x.shape[1])
        row = widen(x[m, n])
        centred = row - _mean(row, n, x)
        scale = 1.0 / tile.sqrt(_mean(centred * centred, n, x) + eps)
        out[m, n] = centred * scale * widen(weight[n]) + widen(bias[n])


@tile.kernel
def softmax(out: Ref, x: Ref, *, axis: int) -> None:
    for others in tile.grid(*x.shape[:axis], *x.shape[axis + 1 :]):
        n = tile.axis(x.shape[axis])
        at = (*others[:axis], n, *others[axis:])
        row = widen(x[at])
        weights = tile.exp(row - tile.max(row, n))
        out[at] = weights / tile.sum(weights, n)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "rms_norm": Kernel(rms_norm, writes_rows=True),
    "layer_norm": Kernel(layer_norm, writes_rows=True),
    "softmax": Kernel(softmax),
}
