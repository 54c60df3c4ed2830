import numpy as np
import pytest
from conformance import normal
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework import tile
from tilework.compiler import compilation_count
from tilework.ops.registry import registry_fingerprint

X = normal(9, 37)


@tw.custom_op(result=lambda x: tw.TensorSpec(x.shape[:1], x.dtype))
@tile.kernel
def row_norm(out, x, *, eps=0.0):
    for (m,) in tile.grid(x.shape[0]):
        n = tile.axis(x.shape[1])
        value = x[m, n]
        out[m] = tile.sqrt(tile.sum(value * value, n) + eps)


@tw.custom_op
def lerp(a, b, weight):
    return a + (b - a) * weight


@tw.custom_op
@tile.kernel
def even_only(out, x):
    for (i,) in tile.grid(x.shape[0] // 2):
        out[2 * i] = x[i]


@tw.custom_op
@tile.kernel
def running_sum(out, x):
    for (m,) in tile.grid(x.shape[0], scalars=1):
        out[m, 0] = x[m, 0]
        for n in tile.loop(x.shape[1], start=1, size=1):
            out[m, n] = out[m, n - 1] + x[m, n]


@tw.custom_op
@tile.kernel
def shifted(out, x, *, by):
    for (i,) in tile.grid(x.shape[0]):
        out[i] = x[i + by]


def test_a_kernel_takes_a_prologue_and_an_epilogue(device):
    function = tw.jit(lambda x: row_norm(x * 2, eps=1.0) + 1, symbolic={0: {0: "n"}})
    expected = np.sqrt((4 * X * X).sum(1) + 1) + 1
    assert_allclose(function(tw.asarray(X, device=device)).numpy(), expected, rtol=1e-5)
    (compiled,) = function.compiled.values()
    assert len(compiled.program.costs) == 1


def test_a_formula_broadcasts_promotes_and_fuses(device):
    a, b = tw.asarray(X[:1], device=device), tw.asarray(X.astype(np.float16), device=device)
    with tw.profile() as profile:
        result = (lerp(a, b, 0.25) * 2).numpy()
    assert_allclose(result, (X[:1] + (X.astype(np.float16) - X[:1]) / 4) * 2, atol=1e-5)
    assert len(profile.runs) == 1


def test_kernels_that_read_or_partly_write_their_result_stay_right_in_a_chain(device):
    function = tw.jit(lambda x: (even_only(x[0] + 1) + 1, running_sum(x + 1) * 2))
    expected = np.ones(37, np.float32)
    expected[:36:2] += X[0, :18] + 1
    for _ in range(2):
        sparse, sums = function(tw.asarray(X, device=device))
        assert_array_equal(sparse.numpy(), expected)
        assert_allclose(sums.numpy(), np.cumsum(X + 1, axis=1) * 2, atol=1e-4)


def test_a_read_outside_a_fused_view_raises(device):
    x = tw.asarray(X[0], device=device)
    assert_array_equal(shifted(x[2:9], by=0).numpy(), X[0, 2:9])
    with pytest.raises(tw.IndexOutOfRangeError):
        shifted(x[2:9], by=1).numpy()


def test_a_saved_graph_needs_the_definition():
    x = tw.asarray(X)
    graph = tw.trace(lambda x: row_norm(x), x)
    assert [type(op) for op in graph.operations] == [tw.ir.Custom]
    loaded = tw.ir.Graph.from_bytes(graph.to_bytes())
    assert_allclose(loaded(x), np.linalg.norm(X, axis=1), rtol=1e-5)
    renamed = tw.ir.Graph.from_bytes(graph.to_bytes().replace(b"row_norm", b"row_form"))
    with pytest.raises(tw.RegistryError, match=r"'row_form'.*custom_op"):
        renamed(x)


def test_a_new_name_keeps_cached_programs_and_a_new_definition_is_used():
    x = tw.asarray([3.0])
    tw.evaluate(tw.exp(x))
    before = registry_fingerprint(), compilation_count()
    first = tw.custom_op(lambda x: x * 2, name="redefined")
    tw.evaluate(tw.exp(x))
    assert (registry_fingerprint(), compilation_count()) == before
    assert first(x).item() == 6
    assert tw.custom_op(lambda x: x * 3, name="redefined")(x).item() == 9


def test_mistakes_are_raised_at_the_call():
    with pytest.raises(tw.ShapeError):
        lerp(tw.ones(2), tw.ones(3), 0.5)
    with pytest.raises(tw.ShapeError, match="indices"):
        even_only(tw.ones((2, 2)))
    with pytest.raises(tw.DTypeError, match="asarray"):
        row_norm(X)
    with pytest.raises(tw.ArgumentError, match="name"):
        tw.custom_op(lambda x: x)


def test_a_captured_number_that_changes_is_an_error_not_a_stale_result():
    factor = 2.0
    scaled = tw.custom_op(lambda x: x * factor, name="scaled_by_capture")
    assert scaled(tw.ones(1)).item() == 2
    pending, factor = scaled(tw.ones(5)), 3.0
    for use in (lambda: scaled(tw.ones(1)), pending.numpy):
        with pytest.raises(tw.TraceError, match="has changed"):
            use()
