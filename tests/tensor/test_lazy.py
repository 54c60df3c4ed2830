import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework import dtypes
from tilework.tensor.lazy import plans, stream

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 7, 19), dtype=np.float32)

# Each is run with `xp` as Tilework and as NumPy.
PROGRAMS = {
    "arithmetic": lambda xp, x, y: (2 * x - y[0]) / (1 + y**2),
    "functions": lambda xp, x, y: xp.tanh(x) + xp.exp(-xp.sqrt(xp.abs(y))),
    "where": lambda xp, x, y: xp.where((x > 0) & ~(y > 1), x, 0.5),
    "clip": lambda xp, x, y: xp.clip(x, -0.5, 0.5),
    "astype": lambda xp, x, y: xp.astype(xp.astype(x, xp.float16) * 8, xp.int32),
    "slices": lambda xp, x, y: x[1:, ::-2][None, -1] + y[..., 3, 4:14],
    "views": lambda xp, x, y: xp.reshape(xp.permute_dims(x, (1, 0)), (-1,)),
    "concat": lambda xp, x, y: xp.concat([x, xp.flip(y, axis=0)[:, :3]], axis=1),
    "stack": lambda xp, x, y: xp.stack([x, y], axis=1),
    "take": lambda xp, x, y: xp.take(x, xp.asarray([4, 0, 4]), axis=1),
    "sum": lambda xp, x, y: xp.sum(x * y, axis=0) + xp.mean(x),
    "count": lambda xp, x, y: xp.sum(x > y, axis=-1, keepdims=True),
    "extremes": lambda xp, x, y: xp.max(x, axis=1) - xp.min(y),
    "argmax": lambda xp, x, y: xp.argmax(x, axis=1) + xp.argmin(y),
    "any": lambda xp, x, y: xp.any(x > 2, axis=1) | xp.all(y > -1, axis=1),
    "matmul": lambda xp, x, y: x @ y.T + x @ y[0],
    "arange": lambda xp, x, y: xp.arange(20, 1, -3) * xp.arange(7),
    "full": lambda xp, x, y: xp.full_like(x, 3) + xp.ones_like(y) + xp.zeros_like(y[0]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_match_numpy(name):
    expected = PROGRAMS[name](np, X, Y)
    result = PROGRAMS[name](tw, tw.asarray(X), tw.asarray(Y)).numpy()
    assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_a_chain_runs_once_as_one_graph_when_it_is_read(graphs):
    y = tw.exp(tw.asarray(X) * 2) + 1
    assert not graphs
    assert_array_equal(y, y.numpy())
    (graph,) = graphs
    assert [op.name for op in graph.operations] == ["multiply", "exp", "add"]
    assert len(graph.outputs) == 1


def test_a_tensor_that_is_still_held_is_not_computed_twice(graphs):
    held = tw.asarray(X) * 2
    tw.evaluate(held + 1)
    assert_array_equal(held, X * 2)
    assert len(graphs) == 1


def test_a_held_view_is_not_stored(graphs):
    x = tw.asarray(X)
    wide = tw.broadcast_to(x, (50, *X.shape))
    assert_allclose(wide.sum(), X.sum() * 50, rtol=1e-4)
    assert [x.shape for x in graphs[0].outputs] == [()]


def test_the_results_of_one_operation_are_computed_together(graphs):
    values, indices = tw.tensor.tensor.apply_many("top_k", tw.asarray(X), k=2)
    assert_array_equal(values, -np.sort(-X)[:, :2])
    assert_array_equal(indices, np.argsort(-X)[:, :2])
    assert len(graphs) == 1


def test_elements_and_rows_are_read_without_compiling(device, graphs):
    for array in (X, X.astype(np.float16), X > 0):
        x = tw.asarray(array, device=device)
        assert [x[i, -i].item() for i in range(7)] == [array[i, -i] for i in range(7)]
        assert_array_equal(x[3], array[3])
        assert_array_equal(x[1:].reshape(-1)[5:], array[1:].reshape(-1)[5:])
    assert not graphs


def test_a_reshape_shares_its_buffer_and_a_small_slice_does_not():
    x = tw.asarray(X)
    assert x.reshape(-1).buffer.address == x.buffer.address
    assert x[0, :2].buffer.address != x.buffer.address


def test_many_tensors_are_stacked_without_a_program_for_their_number(device, graphs):
    x = tw.asarray(X, device=device)
    for count in (17, 40, 41):
        assert_array_equal(tw.stack([x * i for i in range(count)]), [X * i for i in range(count)])
    assert len(graphs) <= 2


def test_what_was_remembered_of_one_call_does_not_excuse_the_next():
    x = tw.asarray([1, 2], dtype=tw.int8)
    assert (x + -128).tolist() == [-127, -126]
    assert ((x + 1).dtype, (x + 1.0).dtype, (x + True).dtype) == (tw.int8, tw.float32, tw.int8)
    assert (x[1].item(), x[True].shape, x[-2].item()) == (2, (1, 2), 1)
    for number in (128, -129):
        with pytest.raises(tw.ArgumentError, match=str(number)):
            x + number
    with pytest.raises(IndexError):
        x[2]


def test_methods_and_operators_follow_numpy():
    def uses(x):
        yield from (x.sum(0), x.mean(), x.max(axis=1, keepdims=True), x.std(ddof=1), x.argmin())
        yield from (x.transpose(), x.transpose(1, 0), x.flatten(), x[None].squeeze(), +x)
        yield from (x.swapaxes(0, -1), x.cumsum(), x.clip(0, 1), (x > 0).any(1), np.sum(x))
        yield from (x + Y, Y - x, Y.T @ x, (x > 0) + (x > 1), (x > 0) < (Y > 0), divmod(x, 2)[0])

    actual = list(uses(tw.asarray(X)))
    tw.evaluate(*actual)
    for result, expected in zip(actual, uses(X), strict=True):
        assert_allclose(result.numpy(), expected, rtol=1e-4, atol=1e-4, strict=True)
    x = tw.asarray([1.5, 2])
    assert (f"{x[0]:.2f}", complex(x[1]), 2 in x, x in [None]) == ("1.50", 2, True, False)


def test_a_vast_tensor_prints_its_corners_without_being_stored():
    shown = repr(tw.arange(10**11))
    assert shown.replace(" ", "").replace("\n", "").startswith("Tensor([0,1,2,...,99999999997,")
    assert "shape=(100000000000,)" in shown


def test_an_index_out_of_range_raises_when_the_result_is_read():
    taken = tw.take(tw.asarray(X), tw.asarray([7]), axis=0)
    with pytest.raises(tw.IndexOutOfRangeError):
        taken.numpy()


@pytest.mark.parametrize("format", [dtypes.INT4_BLOCKS, dtypes.INT8_BLOCKS], ids=str)
def test_quantizing_matches_the_reference(format):
    weights = np.random.default_rng(0).standard_normal((5, 64), dtype=np.float32)
    quantized = tw.quantize(tw.asarray(weights), format.name)
    assert quantized.nbytes == 10 * format.block_bytes
    expected = dtypes.dequantize(dtypes.quantize(weights, format), format, weights.shape)
    assert_allclose(tw.dequantize(quantized), expected, rtol=1e-3)

    weights[3, 40] = np.nan
    with pytest.raises(tw.ArgumentError, match="NaN"):
        tw.quantize(tw.asarray(weights), format)


def test_a_call_of_several_operations_waits_as_one_step(graphs):
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = tw.asarray(matrix)
    for _ in range(2):
        y = tw.pad(x @ tw.std(x, axis=0, correction=1), 1, constant_values=7)
        assert len(stream.gather([y.value], y.device).steps) == 3
        expected = np.pad(matrix @ matrix.std(axis=0, ddof=1), 1, constant_values=7)
        np.testing.assert_allclose(y.numpy(), expected, rtol=1e-6)
    assert len(graphs) == 1


def test_options_that_are_equal_but_not_alike_are_told_apart():
    flags, x = tw.asarray([True, False]), tw.ones(1)
    assert [tw.diff(flags, prepend=each).dtype for each in (True, 1)] == [tw.bool, tw.int64]
    fills = [tw.pad(x, 1, constant_values=each).numpy()[0] for each in (0, -0.0)]
    assert np.signbit(fills).tolist() == [False, True]
    assert tw.sum(x, axis=0).item() == 1
    with pytest.raises(tw.DTypeError, match="axis"):
        tw.sum(x, axis=0.0)


def test_a_waiting_call_can_be_captured_and_differentiated():
    spread = tw.std(tw.asarray([1.0, 5.0]))
    assert tw.jit(lambda x: x * spread)(tw.ones(2)).tolist() == [2, 2]
    assert tw.grad(lambda x: tw.std(x))(tw.asarray([1.0, 5.0])).tolist() == [-0.5, 0.5]


def test_a_tensor_can_be_a_shift_a_width_or_an_axis():
    x, one = tw.asarray([1, 2, 3]), tw.asarray(1)
    assert [tw.roll(x, one * n).tolist() for n in (1, 2)] == [[3, 1, 2], [2, 3, 1]]
    assert tw.pad(x, one).tolist() == [0, 1, 2, 3, 0]
    assert tw.tile(x, tw.asarray([2])).tolist() == [1, 2, 3] * 2
    assert tw.squeeze(tw.expand_dims(x, one), one).shape == (3,)


def test_calls_that_differ_in_a_number_share_a_plan():
    x = tw.asarray(X)
    plans.forget()
    for k in range(1, 5):
        assert_array_equal(tw.tril(x, k=k), np.tril(X, k))
    assert len(plans._plans) == 1


def test_tracing_leaves_no_growing_record_behind():
    weight = tw.asarray([1.0, 2.0])
    stream.drain()
    for _ in range(2 * stream.MOST_PENDING):
        tw.trace(lambda x: x + weight * 2, weight.type)
    assert len(stream._local.stream.pending) <= stream.MOST_PENDING
