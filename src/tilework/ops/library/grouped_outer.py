"""The gradient of the matrices that groups of rows are multiplied by."""

from tilework import tile
from tilework.ops.implementation import Implementation, Kernel
from tilework.tile import Ref


@tile.kernel
def grouped_outer(out: Ref, a: Ref, b: Ref, starts: Ref) -> None:
    """out[g] = a[rows].T @ b[rows], for the rows of group g."""
    for group, n, k in tile.grid(*out.shape, scalars=1):
        # Clamped, the rows need no checks of their own, which dot instructions cannot make.
        first, end = (tile.clamp(starts[group + i], a.shape[0] + 1) for i in (0, 1))
        total = tile.var((n, k), tile.astype(0, tile.accumulator(a.dtype, b.dtype)))
        for m in tile.loop(end, start=first):
            total += tile.dot(a[m, n], b[m, k], m)
        out[group, n, k] = total.value


IMPLEMENTATIONS: dict[str, Implementation] = {"grouped_outer": Kernel(grouped_outer)}
