import numpy as np
from conformance import assert_same, normal, run

from tilework.tensor.tensor import apply


def test_segments_are_reduced_in_the_order_of_their_rows(device):
    x, firsts, ends = normal(300, 37), np.int32([0, 1, 9, 7]), np.int32([1, 8, 300, 20])

    def reductions(*inputs):
        return apply("sum_segments", *inputs), apply("max_segments", *inputs)

    sums, peaks = run(device, reductions, x, firsts, ends)
    segments = [x[first:end] for first, end in zip(firsts, ends, strict=True)]
    assert_same(sums, np.stack([np.cumsum(rows, axis=0)[-1] for rows in segments]))
    assert_same(peaks, np.stack([rows.max(axis=0) for rows in segments]))
