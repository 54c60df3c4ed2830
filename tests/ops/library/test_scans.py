import numpy as np
import pytest
from conformance import assert_close, assert_same, normal, run

from tilework.tensor.tensor import apply

# One part and several, along and across rows, with tails of every kind.
CASES = [((5, 37), 1), ((3, 1100, 5), 1), ((70, 33), 0), ((70_001,), 0), ((2, 0), 1)]


@pytest.mark.parametrize(("shape", "axis"), CASES, ids=str)
def test_running_totals_match_numpy(device, shape, axis):
    floats, integers = normal(*shape), (normal(*shape) * 50).astype(np.int32) | 1
    spoiled = np.where(floats > 2.5, np.float32("nan"), floats)

    def scans(floats, integers, spoiled):
        inputs = {"sum": floats, "prod": integers, "max": spoiled}
        return [apply(f"cumulative_{name}", x, axis=axis) for name, x in inputs.items()]

    sums, products, peaks = run(device, scans, floats, integers, spoiled)
    assert_close(sums, np.cumsum(floats, axis, np.float64), np.cumsum(abs(floats), axis))
    assert_same(products, np.cumprod(integers, axis, np.int32))
    assert_same(peaks, np.maximum.accumulate(spoiled, axis))


def test_a_running_total_takes_any_length_and_keeps_negative_zero(device):
    for x in (np.full(3, -0.0, np.float32), np.ones(70_000, np.float32)):
        total = run(device, lambda x: apply("cumulative_sum", x), x, symbolic={0: {0: "n"}})
        assert_same(total, np.cumsum(x))


@pytest.mark.parametrize("shape", [(7, 9), (70_001,), (0,)], ids=str)
def test_true_elements_are_listed_in_order(device, shape):
    mask = normal(*shape) > 0.3
    listed = run(device, lambda x: apply("flat_nonzero", x, shape=(int(mask.sum()),)), mask)
    assert_same(listed, np.flatnonzero(mask))
