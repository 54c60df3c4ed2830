from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw

RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 24), dtype=np.float32)
WEIGHT = RNG.standard_normal((10, 24), dtype=np.float32)


def test_a_function_is_traced_once_for_each_set_of_types():
    shapes = []

    @tw.jit
    def double(x):
        shapes.append(x.shape)
        return x * 2

    for rows in (3, 3, 5, 3):
        assert_array_equal(double(tw.asarray(X[:rows])), X[:rows] * 2)
    assert shapes == [(3, 24), (5, 24)]


def test_every_symbolic_length_shares_one_program():
    weight = tw.asarray(WEIGHT)
    project = tw.jit(lambda x: tw.nn.linear(x, weight) + 1, symbolic={0: {0: "n"}})
    for rows in (1, 40, 0, 7):
        assert_allclose(project(tw.asarray(X[:rows])), X[:rows] @ WEIGHT.T + 1, atol=1e-4)
    assert len(project.compiled) == 1


def test_symbolic_sizes_are_checked_at_each_call():
    add = tw.jit(lambda a, b: (a + b)[:3], symbolic={0: {0: "n"}, 1: {0: "n"}})
    assert add(tw.ones(4), tw.ones(4)).tolist() == [2, 2, 2]
    with pytest.raises(tw.ShapeError, match="n = 4"):
        add(tw.ones(4), tw.ones(5))
    with pytest.raises(tw.ShapeError, match="n - 3 >= 0"):
        add(tw.ones(2), tw.ones(2))


def test_outputs_may_be_arguments_constants_or_repeats():
    constant = tw.asarray([5.0])
    outputs = tw.jit(lambda x: [x, constant, *[x + constant] * 2])(tw.asarray([1.0]))
    assert type(outputs) is list
    assert [x.item() for x in outputs] == [1, 5, 6, 6]


def test_a_nested_jit_is_inlined():
    inner = tw.jit(lambda x: x + 1)
    assert tw.jit(lambda x: inner(x) * 2)(tw.asarray(2)).item() == 6
    assert not inner.compiled


def test_a_donated_argument_is_updated_in_place_and_ends():
    state = tw.asarray(X)
    address = state.buffer.address
    updated = tw.jit(lambda state: state + 1, donate={0: 0})(state)
    assert updated.buffer.address == address
    assert_array_equal(updated, X + 1)
    with pytest.raises(tw.ArgumentError, match="donated"):
        state.numpy()


def test_donation_changes_no_other_tensor():
    bump = tw.jit(lambda state: state + 1, donate={0: 0})
    sources = [tw.asarray(X) for _ in range(3)]
    pending = sources[0] * 1
    alias = tw.jit(lambda x: x)(sources[1])
    capturing = tw.jit(lambda: tw.zeros(1) + sources[2])
    capturing()
    for source in sources:
        assert_array_equal(bump(source), X + 1)
    assert_array_equal([pending.numpy(), alias.numpy(), capturing().numpy()], [X] * 3)


def test_threads_may_call_one_function():
    scale = tw.jit(lambda x: x * 3)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: scale(tw.asarray(row)).numpy(), X))
    assert_array_equal(results, X * 3)


def test_a_saved_graph_runs_with_its_constants_at_any_length():
    weight = tw.asarray(WEIGHT)
    graph = tw.trace(lambda x: x @ weight.T * 0.5, tw.TensorSpec((tw.symbol("n"), 24), tw.float32))
    loaded = tw.ir.Graph.from_bytes(graph.to_bytes())
    for run in (graph, loaded, tw.jit(loaded)):
        assert_allclose(run(tw.asarray(X[:9])), X[:9] @ WEIGHT.T * 0.5, atol=1e-4)
