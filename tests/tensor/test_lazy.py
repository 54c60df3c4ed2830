from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework import dtypes
from tilework.tensor import stream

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


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that a flush hands to the compiler."""
    seen, compile_program = [], stream.compile_program

    def spy(graph, device):
        seen.append(graph)
        return compile_program(graph, device)

    monkeypatch.setattr(stream, "compile_program", spy)
    return seen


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


def test_a_loop_that_never_reads_stays_bounded_and_reuses_its_program(graphs, monkeypatch):
    monkeypatch.setattr(stream, "MAX_DEPTH", 8)
    x = tw.asarray([0])
    for step in range(80):
        x = x + step
    assert x.item() == sum(range(80))
    assert {len(graph.operations) for graph in graphs} == {8}
    assert len({graph.relative() for graph in graphs}) == 1


def test_threads_may_share_a_pending_tensor():
    shared = tw.asarray(X) * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: (shared + i).numpy(), range(16)))
    assert_array_equal(results, [X * 2 + i for i in range(16)])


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
