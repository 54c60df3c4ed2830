"""Log-probabilities and the cross product."""

from tilework import tile
from tilework.ops.implementation import Implementation, Kernel
from tilework.tile import Ref, Tile, widen


def _log_probability(score: Tile, row: Tile, over: Tile) -> Tile:
    largest = tile.max(row, over)
    # The peak's weight of 1 is kept out of the sum, in which it would swamp weights that are small.
    ties = tile.sum(tile.astype(row == largest, row.dtype), over) - 1.0
    others = tile.sum(tile.where(row == largest, 0.0, tile.exp(row - largest)), over)
    return (score - largest) - tile.apply("log1p", others + ties)


@tile.kernel
def log_softmax(out: Ref, x: Ref, *, axis: int) -> None:
    for others in tile.grid(*x.shape[:axis], *x.shape[axis + 1 :]):
        n = tile.axis(x.shape[axis])
        at = (*others[:axis], n, *others[axis:])
        row = widen(x[at])
        out[at] = _log_probability(row, row, n)


@tile.kernel
def cross_entropy(out: Ref, logits: Ref, targets: Ref) -> None:
    for at in tile.grid(*out.shape):
        n = tile.axis(logits.shape[-1])
        score = widen(logits.checked()[(*at, targets[at])])
        out[at] = -_log_probability(score, widen(logits[(*at, n)]), n)


@tile.kernel
def cross(out: Ref, a: Ref, b: Ref, *, axis: int) -> None:
    for others in tile.grid(*out.shape[:axis], *out.shape[axis + 1 :]):
        places = [(*others[:axis], tile.astype(i, tile.ir.INDEX), *others[axis:]) for i in range(3)]
        u, v = ([widen(x.broadcast(at)) for at in places] for x in (a, b))
        for i, at in enumerate(places):
            out[at] = u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2]


IMPLEMENTATIONS: dict[str, Implementation] = {
    "log_softmax": Kernel(log_softmax),
    "cross_entropy": Kernel(cross_entropy),
    "cross": Kernel(cross),
}
