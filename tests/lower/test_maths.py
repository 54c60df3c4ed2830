import numpy as np
import pytest
from conformance import assert_same, run
from conformance.accuracy import (
    BOUNDS,
    COUNTS,
    beyond_bounds,
    evaluate,
    in_fp64,
    is_promised,
    operands,
)

import tilework as tw
from tilework import tile
from tilework.tile.ir import BINARY_FUNCTIONS, MATHS_FUNCTIONS


def test_the_manual_bounds_every_function():
    assert BOUNDS.keys() >= MATHS_FUNCTIONS


@pytest.mark.parametrize("dtype", COUNTS)
def test_each_function_is_within_its_stated_bound(device, dtype):
    assert beyond_bounds(device, dtype, {name: row[dtype] for name, row in BOUNDS.items()}) == []


@pytest.mark.parametrize("dtype", COUNTS)
@np.errstate(all="ignore")
def test_division_is_numpys_for_any_ratio(device, dtype):
    x, y = operands(dtype, 500)
    results = evaluate(device, ["remainder", "floor_divide"], x, y)
    # With an infinite operand the Array API takes the quotient itself, unlike NumPy.
    quotient = np.where(np.isinf(x) | np.isinf(y), x / y, x // y)
    promised = is_promised(device, x, y, x % y)
    assert_same(results["remainder"][promised], (x % y)[promised])
    assert_same(results["floor_divide"][promised], quotient[promised])


def test_a_result_does_not_depend_on_its_neighbours(device):
    x, y = np.random.default_rng(0).uniform(0, 9, (2, 256)).astype(np.float32)
    y[1::4], y[2::4] = 2, 0.5
    names = ["sin", "pow", "remainder"]
    alone = evaluate(device, names, x, y)
    x[::4] = 1e30
    for name, among_huge in evaluate(device, names, x, y).items():
        assert_same(among_huge[x < 9], alone[name][x < 9])


@pytest.mark.parametrize("dtype", COUNTS)
def test_powers_that_a_float_can_hold_are_exact(dtype):
    base, exponent = np.meshgrid(np.arange(-10, 11), np.arange(8))
    assert_same(
        run("cpu", tw.pow, base.astype(dtype), exponent.astype(dtype)),
        (base**exponent).astype(dtype),
    )
    n = np.arange(11, dtype=dtype)
    assert_same(run("cpu", tw.log10, (10 ** np.arange(11)).astype(dtype)), n)
    assert_same(run("cpu", tw.log2, 2**n), n)


@pytest.mark.parametrize("name", sorted(MATHS_FUNCTIONS))
def test_the_tile_interpreter_knows_each_function(name):
    @tile.kernel
    def kernel(out: tile.Ref, x: tile.Ref) -> None:
        for (i,) in tile.grid(*x.shape):
            out[i] = getattr(tile, name)(*[x[i]] * arity)

    arity, x, y = 1 + (name in BINARY_FUNCTIONS), np.array([-0.3, 0.6, 1.7]), np.zeros(3)
    traced = kernel.trace(
        tile.Buffer((3,), tw.float64, writable=True), tile.Buffer((3,), tw.float64)
    )
    tile.interpret(traced, [y.view(np.uint8), x.view(np.uint8)])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, in_fp64(name, *[x] * arity), rtol=1e-14)
