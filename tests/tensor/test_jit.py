import copy
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework.compiler import compilation_count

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
    address = state.value.buffer.address
    updated = tw.jit(lambda state: state + 1, donate={0: 0})(state)
    assert updated.value.buffer.address == address
    assert_array_equal(updated, X + 1)
    with pytest.raises(tw.ArgumentError, match="donated"):
        state.numpy()


def test_donation_changes_no_other_tensor():
    bump = tw.jit(lambda state: state + 1, donate={0: 0})
    sources = [tw.asarray(X) for _ in range(3)]
    pending = sources[0] * 1
    alias = tw.jit(lambda x: x)(sources[1])
    kept = sources[2].copy()
    capturing = tw.jit(lambda: tw.zeros(1) + kept)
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


Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Layer:
    weight: tw.Tensor
    label: str = "layer"


def test_containers_and_keywords_go_in_and_come_out():
    @tw.jit(precision=tw.ops.Precision.ACCURACY)
    def function(tree, *, scale=1, bias=None):
        total = (tree["pair"].first + tree["layers"][0].weight) * scale
        total = total if bias is None else total + bias
        return OrderedDict(pair=Pair(total, None), rest=[Layer(-total, tree["layers"][0].label), 3])

    tree = {"pair": Pair(tw.asarray(1.0), None), "layers": [Layer(tw.asarray(2.0), "a")]}
    for _ in range(2):
        result = function(tree, bias=tw.asarray(1.0), scale=2)
        assert type(result) is OrderedDict and result["pair"].second is None
        layer, number = result["rest"]
        assert (result["pair"].first.item(), layer.weight.item()) == (7, -7)
        assert (layer.label, number) == ("a", 3)
    assert function(tree=tree)["pair"].first.item() == 3


def test_a_changing_number_compiles_nothing_and_the_traces_are_bounded():
    scale, x = tw.jit(lambda x, factor: x * factor), tw.asarray([1.0])
    scale(x, 0.5)
    before = compilation_count()
    assert [scale(x, n / 4).item() for n in range(200)] == [n / 4 for n in range(200)]
    assert compilation_count() == before and len(scale.compiled) <= 64


def test_numbers_still_decide_branches_shapes_and_types():
    function = tw.jit(lambda x, n: x[:n] if n > 1 else x * n)
    x = tw.asarray([1, 2, 3])
    assert [function(x, n).tolist() for n in (2, 3, 0, 2)] == [[1, 2], [1, 2, 3], [0] * 3, [1, 2]]
    assert [function(x, n).dtype for n in (1, 1.0)] == [tw.int64, tw.float32]
    assert [np.signbit(function(x, n).numpy()[0]) for n in (0.0, -0.0)] == [False, True]


def test_a_container_is_donated_tensor_by_tensor():
    step = tw.jit(lambda p, rate: (rate, {k: x - rate for k, x in p.items()}), donate={0: 1})
    parameters = {"a": tw.asarray([1.0]), "b": tw.asarray([2.0, 3.0])}
    address = parameters["b"].value.buffer.address
    _, updated = step(parameters, 0.5)
    assert updated["b"].tolist() == [1.5, 2.5] and updated["b"].value.buffer.address == address


def test_writes_to_arguments_reach_the_caller():
    @tw.jit
    def update(state, x):
        state["total"] += x
        x[0] = 0

    state, x = {"total": tw.zeros(2)}, tw.asarray([1.0, 2.0])
    old = x.copy()
    assert update(state, x) is None and update(state, x) is None
    assert [state["total"].tolist(), x.tolist(), old.tolist()] == [[1, 4], [0, 2], [1, 2]]
    with pytest.raises(tw.TraceError, match="twice"):
        update({"total": x}, x)


@pytest.mark.parametrize(
    ("function", "argument", "error", "message"),
    [
        (
            lambda p: p.update(w=p["w"] + 1),
            lambda x: {"w": x},
            tw.TraceError,
            "changes a container",
        ),
        (lambda x: x, np.asarray, tw.DTypeError, "ndarray.*asarray"),
        (lambda x: iter([x]), tw.asarray, tw.TraceError, "cannot return"),
        (lambda x: x[x > 0], tw.asarray, tw.TraceError, "trace"),
        (lambda x: x if x[0] else -x, tw.asarray, tw.TraceError, "where"),
    ],
    ids=["container", "array", "result", "data-dependent shape", "branch"],
)
def test_what_a_trace_cannot_do_is_an_error(function, argument, error, message):
    with pytest.raises(error, match=message):
        tw.jit(function)(argument(tw.asarray([1.0, -1.0])))


def test_a_registry_change_takes_effect():
    negate, x = tw.jit(lambda x: -x), tw.asarray([2.0])
    registry, only = tw.ops.OperationRegistry.instance(), tw.ops.TypeID((tw.float32,))
    assert negate(x).item() == -2
    registry.register("negative", lambda *_: tw.ops.pointwise(lambda x: x * 5), only)
    try:
        assert negate(x).item() == 10
    finally:
        registry.unregister("negative", only)
    assert negate(x).item() == -2


def test_a_copy_of_a_jitted_function_works():
    function, x = tw.jit(lambda x: x + 1, symbolic={0: {0: "n"}}), tw.asarray([1.0])
    assert function(x).item() == copy.deepcopy(function)(x).item() == 2


@pytest.mark.parametrize(
    ("function", "fits", "misfits"),
    [
        (lambda x: tw.argmax(x, axis=0), 1, 0),
        (lambda x: tw.min(x[1:]), 2, 1),
        (lambda x: tw.top_k(x, 3, axis=0)[0], 3, 2),
        (lambda x: tw.pad(x, [(0, 3 - x.shape[0]), (0, 0)]), 3, 4),
        (lambda x: tw.nn.avg_pool1d(x.T, 3), 3, 2),
        (lambda x: tw.nn.interpolate(x.T[None], size=4), 1, 0),
    ],
)
def test_a_symbolic_size_is_refused_where_the_same_fixed_one_is(function, fits, misfits):
    general = tw.jit(function, symbolic={0: {0: "n"}})
    for each in (function, general):
        with pytest.raises(tw.ShapeError):
            each(tw.asarray(X[:misfits]))
    x = tw.asarray(X[:fits])
    assert_array_equal(general(x), function(x))
