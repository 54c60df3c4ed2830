"""A kernel that means nothing is refused while it is traced, with the cause."""

import pytest

from tilework import tile
from tilework.dtypes import DType
from tilework.errors import ShapeError, TraceError

OUT, X = tile.Buffer((8, 8), DType.FP32, writable=True), tile.Buffer((8, 8), DType.FP32)


def escaping_value(out, x):
    for m, n in tile.grid(8, 8):
        total = x[m, n]
        for k in tile.loop(8, size=1):
            total = total + x[m, k]
        out[m, n] = total


def escaping_variable(out, x):
    for m, n in tile.grid(8, 8):
        with tile.when(x[0, 0] > 0):
            total = tile.var((m, n), 0.0)
        out[m, n] = total.value


def early_exit(out, x):
    for m, n in tile.grid(8, 8):
        for _ in tile.loop(8):
            break
        out[m, n] = 0.0


def store_after_the_grid(out, x):
    for m, n in tile.grid(8, 8):
        out[m, n] = 0.0
    out[0, 0] = 1.0


def two_grids(out, x):
    for _ in range(2):
        for m, n in tile.grid(8, 8):
            out[m, n] = 0.0


def no_grid(out, x):
    pass


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (escaping_value, "escaping_value, a value escapes .* `tile.var`"),
        (escaping_variable, "variable is read outside"),
        (early_exit, "leaves a loop early"),
        (store_after_the_grid, "outside the grid"),
        (two_grids, "one grid"),
        (no_grid, "no grid"),
    ],
)
def test_a_wrong_structure_is_named(function, cause):
    with pytest.raises(TraceError, match=cause):
        tile.kernel(function).trace(OUT, X)


FAULTS = {
    "cannot branch": lambda x, m, n: 1.0 if x[m, n] > 0 else 0.0,
    "input x is written": lambda x, m, n: x.store((m, n), 0.0) or 0.0,
    "axis that its index lacks": lambda x, m, n: x[m, tile.axis(8)],
    "axis that its variable lacks": lambda x, m, n: tile.var((m,), x[m, n]).value,
    "must be an integer": lambda x, m, n: x[m, x[m, n]],
    "must be scalars": lambda x, m, n: tile.sum(m, tile.axis(n)),
    "must be BOOL": lambda x, m, n: tile.where(x[m, n], 1.0, 0.0),
    "Name an axis": lambda x, m, n: tile.sum(x[m, n], n + 1),
    "shared axis and one of its own": lambda x, m, n: tile.dot(x[m, n], x[m, n], n),
    "no operation 'and' on FP32": lambda x, m, n: x[m, n] & x[m, n],
    "'add' takes 2 operands": lambda x, m, n: tile.apply("add", x[m, n]),
    "no reduction 'subtract'": lambda x, m, n: tile.reduce("subtract", x[m, n], n),
    "no reduction 'add' of BOOL": lambda x, m, n: tile.sum(x[m, n] > 0, n),
    "cannot be bitcast": lambda x, m, n: tile.bitcast(x[m, n], DType.INT64),
    "tiles of size 0": lambda x, m, n: next(tile.loop(8, size=0)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_wrong_value_is_named(cause):
    @tile.kernel
    def faulty(out, x):
        for m, n in tile.grid(8, 8):
            out[m, n] = FAULTS[cause](x, m, n)

    with pytest.raises(TraceError, match=cause):
        faulty.trace(OUT, X)


def test_an_index_needs_every_dimension():
    with pytest.raises(ShapeError, match="1 indices"):
        tile.kernel(lambda out: out[0]).trace(OUT)


def test_the_language_works_only_in_a_kernel():
    with pytest.raises(TraceError, match="only inside"):
        tile.axis(8)
