"""What tensors promise before anything runs."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw


def test_importing_loads_nothing_heavy():
    script = """
import sys, tilework as tw
assert "numpy" not in sys.modules
tw.trace(lambda x: tw.nn.relu(x), tw.TensorSpec((2,), tw.bfloat16))
assert not {"ml_dtypes", "llvmlite", "tilework.compiler"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_namespace_names_every_dtype():
    assert all(getattr(tw, dtype.value) is dtype for dtype in tw.dtype_t)
    assert "asarray" in dir(tw)
    assert not hasattr(tw, "no_such_name")


def test_python_numbers_default_to_fp32_and_int64():
    dtypes = [tw.asarray(data).dtype for data in (1.5, [[1, 2]], [True], np.float64(1))]
    assert dtypes == [tw.float32, tw.int64, tw.bool, tw.float64]


def test_a_tensor_shares_no_memory_with_numpy():
    array = np.arange(3.0)
    x = tw.asarray(array)
    array[0] = x.numpy()[1] = 9
    assert x.tolist() == [0, 1, 2]


def test_narrow_types_are_stored_packed_and_read_as_ml_dtypes():
    x = tw.asarray([0.4, 1.6, -9.0], dtype=tw.float4_e2m1)
    assert (x.nbytes, x.buffer.nbytes, x.numpy().dtype) == (2, 2, ml_dtypes.float4_e2m1fn)
    assert x.tolist() == [0.5, 1.5, -6]
    assert tw.asarray([3.0], dtype=tw.float4_e3m0).numpy().dtype == np.float32


def test_a_buffer_can_be_wrapped_without_a_copy():
    buffer = tw.asarray(np.arange(6, dtype=np.int16)).buffer
    x = tw.Tensor.from_buffer(buffer, (2, 2), tw.int16)
    assert x.buffer is buffer
    assert_array_equal(x, [[0, 1], [2, 3]])
    with pytest.raises(tw.ShapeError, match="buffer has 12"):
        tw.Tensor.from_buffer(buffer, (7,), tw.int16)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + tw.ones(4), tw.ShapeError),
        (lambda x: x @ x, tw.ShapeError),
        (lambda x: x + "one", tw.DTypeError),
        (lambda x: np.ones(4) + x, tw.ShapeError),
        (lambda x: x & x, tw.DTypeError),
        (lambda x: x[2], tw.IndexOutOfRangeError),
        (lambda x: bool(x), tw.ShapeError),
        (lambda x: tw.sum(x, axis=2), tw.ShapeError),
        (lambda x: tw.squeeze(x, 0), tw.ShapeError),
        (lambda x: tw.concat([]), tw.ArgumentError),
        (lambda x: tw.astype(x, np.complex64), tw.DTypeError),
        (lambda x: tw.quantize(x, "int4"), tw.ShapeError),
        (lambda x: tw.zeros(-1), tw.ShapeError),
        (lambda x: tw.zeros(2.5), tw.ShapeError),
        (lambda x: tw.zeros(tw.symbol("n")), tw.ShapeError),
        (lambda x: tw.asarray([[1], [1, 2]]), tw.ShapeError),
        (lambda x: tw.asarray(["a"]), tw.DTypeError),
        (lambda x: tw.asarray([300], dtype=tw.uint8), tw.ArgumentError),
        (lambda x: tw.asarray([1], device="nowhere"), tw.DeviceError),
    ],
)
def test_a_mistake_raises_at_its_own_line(mistake, error):
    with pytest.raises(error):
        mistake(tw.ones((2, 3)))


def test_specs_trace_without_data_and_with_symbolic_sizes():
    n = tw.symbol("n")

    def step(x, state):
        return tw.mean(x * tw.arange(n, dtype=tw.float32)[:, None], axis=0), state + 1

    specs = tw.TensorSpec((n, 8), tw.float32), tw.TensorSpec((n,), tw.int32)
    graph = tw.trace(step, *specs, donate={1: 1})
    names = [op.name for op in graph.operations]
    assert names == ["arange", "reshape", "multiply", "mean", "add"]
    assert [x.type for x in graph.outputs] == [((8,), tw.float32), specs[1]]
    assert graph.donations == ((1, 1),)


def test_a_traced_graph_carries_the_tensors_that_it_captured():
    weight = tw.asarray([1.0, 2.0])
    graph = tw.trace(lambda x: x * weight + weight, tw.ones(2))
    assert graph.constants == (weight.numpy().tobytes(),)
    assert tw.ir.Graph.from_bytes(graph.to_bytes()) == graph


def test_what_a_trace_cannot_record_is_explained():
    spec, leaked = tw.TensorSpec((), tw.float32), []
    with pytest.raises(tw.TraceError, match="branch"):
        tw.trace(lambda x: x if x > 0 else -x, spec)
    with pytest.raises(tw.TraceError, match="must return a Tensor"):
        tw.trace(lambda x: leaked.append(x), spec)
    with pytest.raises(tw.TraceError, match="another trace"):
        tw.trace(lambda x: x + leaked[0], spec)
    with pytest.raises(tw.DTypeError, match="asarray"):
        tw.jit(lambda x: x)(np.ones(2))
