"""Each construct of the language means the same compiled as interpreted."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilework import tile
from tilework.compiler import Context, kernel_program
from tilework.dtypes import DType, from_numpy_dtype
from tilework.errors import IndexOutOfRangeError
from tilework.runtime import BufferSpec

# Whole numbers, whose sums are exact in any order.
X = np.random.default_rng(0).integers(-9, 10, (37, 150)).astype(np.float32)
MARGIN = 256


def interpreted(kernel, arrays):
    tile.interpret(kernel, [x.reshape(-1).view(np.uint8) for x in arrays], tile_size=7)


def compiled(device, kernel, arrays):
    """Each buffer lies between margins, which a stray access would read or change."""
    specs = [BufferSpec(from_numpy_dtype(x.dtype), x.shape, x.nbytes) for x in arrays]
    executable = device.load(kernel_program(kernel, specs, Context(device)))
    buffers = [device.device_memory.allocate(x.nbytes + 2 * MARGIN) for x in arrays]
    for position, (x, buffer) in enumerate(zip(arrays, buffers, strict=True)):
        buffer.write(np.pad(x.reshape(-1).view(np.uint8), MARGIN, constant_values=0x55))
        executable.bind(position, buffer.view(MARGIN, x.nbytes))
    try:
        executable.run({})
    finally:
        for x, buffer in zip(arrays, buffers, strict=True):
            before, data, after = np.split(buffer.read(), [MARGIN, -MARGIN])
            assert {*before, *after} == {0x55}
            x[...] = data.view(x.dtype).reshape(x.shape)


@pytest.fixture(params=["interpreted", "compiled"])
def run(request, device):
    """Runs a function as a kernel on these arrays, of which it writes and returns the first."""
    execute = interpreted if request.param == "interpreted" else partial(compiled, device)

    def run(function, *arrays):
        buffers = [tile.Buffer(x.shape, from_numpy_dtype(x.dtype), x is arrays[0]) for x in arrays]
        execute(tile.kernel(function).trace(*buffers), arrays)
        return arrays[0]

    return run


def test_a_loop_takes_its_bounds_from_a_tensor(run):
    def segment_sums(out, x, ends):
        for segment, n in tile.grid(*out.shape, scalars=1):
            total = tile.var((n,), 0.0)
            for row in tile.loop(ends[segment + 1], start=ends[segment]):
                total += tile.sum(x[row, n], row)
            out[segment, n] = total.value

    ends = np.int32([0, 0, 1, 20, 3, 37])
    expected = [X[ends[i] : ends[i + 1]].sum(0) for i in range(5)]
    assert_array_equal(run(segment_sums, np.ones((5, 150), "f4"), X, ends), expected)


def test_when_guards_stores_and_assignments(run):
    def signs(out, x):
        for row, n in tile.grid(*out.shape, scalars=1):
            value, is_set = tile.var((n,), x[row, n]), tile.var((), False)
            with tile.when(x[row, 0] < 0):
                value.value, is_set.value = -value.value, True
            with tile.when(is_set.value), tile.when(True):
                out[row, n] = value.value

    assert_array_equal(run(signs, np.ones_like(X), X), np.where(X[:, :1] < 0, -X, 1))


def test_carried_variables_are_read_before_they_are_assigned(run):
    def fibonacci(out, x):
        for m, n in tile.grid(*out.shape):
            a, b = tile.var((m, n), x[m, n]), tile.var((m, n), 1.0)
            first = a.value
            for _ in tile.loop(5, size=1):
                a.value, b.value = b.value, a.value + b.value
            out[m, n] = a.value - first

    assert_array_equal(run(fibonacci, np.zeros_like(X), X), 2 * X + 5)


def test_a_scan_continues_from_the_end_of_the_last_tile(run):
    def running_sums(out, x):
        for (m,) in tile.grid(x.shape[0]):
            carry = tile.var((m,), 0.0)
            for n in tile.loop(x.shape[1], size=40):
                sums = tile.scan("add", x[m, n], n)
                out[m, n] = carry.value + sums - tile.first(x[m, n], n)
                carry += tile.last(sums, n)

    expected = X.cumsum(1) - X[:, np.arange(150) // 40 * 40]
    assert_array_equal(run(running_sums, np.zeros_like(X), X), expected)


def test_stores_together_follow_their_loads_and_obey_their_condition(run):
    def order_pairs(out):
        for m, n in tile.grid(out.shape[0], out.shape[1] // 2):
            a, b = out[m, 2 * n], out[m, 2 * n + 1]
            with tile.together(where=a > b):
                out[m, 2 * n], out[m, 2 * n + 1] = b, a

    assert_array_equal(run(order_pairs, X.copy()), np.sort(X.reshape(-1, 2)).reshape(X.shape))


def test_a_loaded_tile_keeps_its_value_when_memory_changes(run):
    def reverse_and_add(out):
        for (row,) in tile.grid(out.shape[0], scalars=1):
            n = tile.axis(out.shape[1])
            before = out[row, n]
            out[row, n] = out[row, out.shape[1] - 1 - n]
            out[row, n] = out[row, n] * 2 + before

    assert_array_equal(run(reverse_and_add, X.copy()), X[:, ::-1] * 2 + X)


def test_an_iteration_reads_what_the_last_one_wrote(run):
    def running_sum(out):
        for (n,) in tile.grid(out.shape[1]):
            for row in tile.loop(out.shape[0], start=1, size=1):
                out[row, n] = out[row - 1, n] + out[row, n]

    assert_array_equal(run(running_sum, X.copy()), X.cumsum(0))


def test_a_product_is_added_in_the_type_of_its_variable(run):
    def product(out, x):
        for m, n in tile.grid(*out.shape):
            total = tile.var((m, n), tile.astype(2.0**40, DType.FP64))
            for k in tile.loop(x.shape[1]):
                total += tile.dot(x[m, k], x[n, k], k)
            out[m, n] = total.value

    assert_array_equal(run(product, np.zeros((37, 37)), X), np.float64(X @ X.T) + 2.0**40)


def gather(out, x, indices):
    for (i,) in tile.grid(*indices.shape):
        out[i] = x[indices[i]]


def scatter(out, x, indices):
    for (i,) in tile.grid(*indices.shape):
        out[indices[i]] = x[i]


def scalar_gather(out, x, indices):
    for (i,) in tile.grid(*indices.shape, scalars=1):
        out[i] = x[indices[i]]


@pytest.mark.parametrize("function", [gather, scalar_gather, scatter])
def test_an_index_out_of_range_raises_and_touches_nothing(run, function):
    x, reverse = X[0].copy(), np.arange(150)[::-1].copy()
    assert_array_equal(run(function, np.zeros_like(x), x, reverse), x[::-1])
    reverse[[0, 149, 20, 129]] = -1, 150, 2**62, -(2**63)
    out, expected = np.zeros_like(x), x[::-1].copy()
    expected[[0, 149, 20, 129]] = 0
    with pytest.raises(IndexOutOfRangeError):
        run(function, out, x, reverse)
    assert_array_equal(out, expected)


def test_an_index_that_overflows_past_its_clamps_is_still_caught(run):
    def following(out, x, indices):
        for (i,) in tile.grid(*indices.shape):
            out[i] = x[tile.minimum(tile.maximum(indices[i], 0) + 1, 149)]

    with pytest.raises(IndexOutOfRangeError):
        run(following, np.zeros(1, "f4"), X[0], np.array([2**63 - 1]))
