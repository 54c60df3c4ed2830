"""What is derived about indices holds for every index."""

import math
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import evaluate, symbol
from tilework.tile import ir
from tilework.tile.bounds import Bounds
from tilework.tile.refs import reshape_position

N = symbol("n")
OPERATIONS = ["add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "maximum"]
EXTREMES = np.array([0, 1, -1, 5, -7, 2**62, 2**63 - 1, -(2**63)])


def stored_values(kernel):
    return [s.writes[0].value for s in kernel.statements() if isinstance(s, ir.Store)]


@pytest.mark.parametrize("seed", range(20))
def test_every_index_lies_within_its_bounds(seed):
    rng, count = random.Random(seed), 60

    @tile.kernel
    def indices(out, loaded):
        for i, j in tile.grid(N, len(EXTREMES)):
            constants = (tile.astype(c, ir.INDEX) for c in (0, 1, 3, -2, 2**62, N, N // 2))
            values = [i, j, loaded[j], *constants]
            for row in range(count):
                values.append(tile.apply(rng.choice(OPERATIONS), *rng.choices(values, k=2)))
                out[row, i, j] = values[-1]

    kernel = indices.trace(
        tile.Buffer((count, N, len(EXTREMES)), ir.INDEX, writable=True),
        tile.Buffer(EXTREMES.shape, ir.INDEX),
    )
    bounds = Bounds(kernel)
    for n in (1, 2, 9):
        out = np.zeros((count, n * len(EXTREMES)), np.int64)
        tile.interpret(kernel, [out.reshape(-1).view("u1"), EXTREMES.view("u1")], {"n": n})
        for value, seen in zip(stored_values(kernel), out, strict=True):
            low, high = bounds.of(value)
            assert low is None or evaluate(low, {"n": n}) <= int(seen.min())
            assert high is None or evaluate(high, {"n": n}) >= int(seen.max())


def test_the_indices_of_views_need_no_check():
    @tile.kernel
    def indices(out):
        for (i,) in tile.grid(4 * N):
            for index in (i // 4, N - 1 - i // 4, i // 8, i, i // 4 - 1):
                out[i] = index

    kernel = indices.trace(tile.Buffer((4 * N,), ir.INDEX, writable=True))
    proved = [Bounds(kernel).inside(value, N) for value in stored_values(kernel)]
    assert proved == [True, True, True, False, False]


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (1,), (1, 1)],
        [(24,), (2, 12), (4, 6), (6, 4), (1, 4, 1, 6), (2, 3, 4), (3, 2, 4, 1)],
        [(6 * N,), (N, 6), (6, N), (2, N, 3), (2 * N, 1, 3)],
        [(0,), (0, 3), (2, 0, 5)],
    ],
    ids=["one", "constant", "symbolic", "empty"],
)
def test_reshaping_keeps_the_row_major_order(shapes):
    @tile.kernel
    def reshape(out, x):
        for _ in tile.grid():
            at = tuple(map(tile.axis, out.shape))
            out[at] = x[reshape_position(at, out.shape, x.shape)]

    x = np.arange(math.prod(evaluate(size, {"n": 5}) for size in shapes[0]), dtype=np.uint8)
    for source in shapes:
        for target in shapes:
            out = np.full_like(x, 255)
            buffers = tile.Buffer(target, DType.UINT8, True), tile.Buffer(source, DType.UINT8)
            tile.interpret(reshape.trace(*buffers), [out, x], {"n": 5})
            assert_array_equal(out, x)


def test_a_size_with_a_negative_term_has_exact_bounds():
    @tile.kernel
    def scaled(out):
        for (i,) in tile.grid(1):
            out[i] = tile.astype(N, ir.INDEX) * tile.astype(-2, ir.INDEX)

    kernel = scaled.trace(tile.Buffer((1,), ir.INDEX, writable=True))
    assert Bounds(kernel).of(*stored_values(kernel)) == (-2 * N, -2 * N)
