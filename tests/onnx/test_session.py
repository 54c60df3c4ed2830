"""The session's interface, its inputs and outputs, and the back end."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import check, floats, integers, parse, reference

import tilework as tw

AFFINE = parse(
    """(float[n, 2] x, float[2] bias) => (float[n, 2] y, float[n, 2] z) {
        y = Add(x, bias)
        z = Neg(y)
    }""",
    bias=np.array([1, 2], np.float32),
)


@pytest.fixture(scope="module")
def session():
    return tw.onnx.load(AFFINE)


def test_it_describes_a_model_as_onnx_runtime_does():
    model = onnx.ModelProto.FromString(AFFINE.SerializeToString())
    model.graph.input[0].type.tensor_type.shape.dim[1].Clear()
    model.producer_name, model.model_version = "someone", 3
    helper.set_model_props(model, {"sample_rate": "22050"})
    ours, theirs = tw.onnx.load(model.SerializeToString()), reference(model)
    for method in ("get_inputs", "get_overridable_initializers"):
        described = [
            [(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs)
        ]
        assert described[0] == described[1]
    assert [(x.name, x.shape) for x in ours.get_outputs()] == [("y", ["n", 2]), ("z", ["n", 2])]
    for field in ("producer_name", "graph_name", "version", "custom_metadata_map"):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


def test_outputs_are_chosen_by_name_and_initializers_can_be_overridden(session):
    z, y = session.run(["z", "y"], {"x": [[1, 1]]})
    assert (y.tolist(), z.tolist()) == ([[2, 3]], [[-2, -3]])
    x = floats(3, 2)
    check(AFFINE, {"x": x}, then=[{"x": x, "bias": floats(2)}, {"x": x}])


@pytest.mark.parametrize(
    ("feed", "error", "message"),
    [
        ({}, tw.ArgumentError, r"missing. Give 'x', a tensor\(float\) of shape \['n', 2\]"),
        ({"y": floats(1, 2)}, tw.ArgumentError, r"no input 'y'. It takes 'x', a tensor\(float\)"),
        ([floats(1, 2)], tw.ArgumentError, "a dict by name. It takes 'x'"),
        ({"x": np.ones((1, 2))}, tw.DTypeError, r"'x', a tensor\(float\).*got float64"),
        ({"x": None}, tw.DTypeError, r"'x', a tensor\(float\)"),
        ({"x": [[1], [2, 3]]}, tw.DTypeError, "got a list that is not one"),
        ({"x": floats(2)}, tw.ShapeError, r"'x'.* shape \['n', 2\], but got shape \[2\]"),
        ({"x": floats(2, 3)}, tw.ShapeError, r"shape \['n', 2\], but got shape \[2, 3\]"),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(session, feed, error, message):
    with pytest.raises(error, match=message):
        session.run(None, feed)


def test_wrong_options_are_named(session):
    with pytest.raises(tw.ArgumentError, match=r"\['w'\].*\['y', 'z'\]"):
        session.run(["w"], {"x": floats(1, 2)})
    for options in ({"precision": "fp3"}, {"threads": 0}, {"threads": 1.5}):
        with pytest.raises(tw.ArgumentError, match=next(iter(options))):
            tw.onnx.load(AFFINE, **options)
    with pytest.raises(tw.ArgumentError, match="Give a path"):
        tw.onnx.load(AFFINE.graph)


def test_inputs_may_have_any_layout(session):
    x = floats(6, 4)[::-2, 1:3]
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (x, x.astype(">f4"), np.asfortranarray(x), unaligned, tw.asarray(x)):
        np.testing.assert_array_equal(session.run(None, {"x": given})[0], x + np.float32([1, 2]))


def test_outputs_share_memory_with_nothing():
    model = parse(
        """(float[n] x) => (a, b, c, d, e, f, small, large) {
            a = Identity(x)
            b = Unsqueeze(x, small)
            c = Neg(x)
            d = Identity(c)
            e = Neg(x)
            f = Shape(x)
        }""",
        small=integers(0),
        large=floats(2000),
    )
    session, x = tw.onnx.load(model), floats(5)
    first = session.run(None, {"x": x})
    expected = [y.copy() for y in first]
    for place, y in enumerate(first):
        y[...] = place
    second = session.run(None, {"x": x})
    for place, (old, new, wanted) in enumerate(zip(first, second, expected, strict=True)):
        assert (old == place).all()
        np.testing.assert_array_equal(new, wanted)


def test_threads_share_a_session_while_it_compiles():
    session = tw.onnx.load(parse("(float[n] x) => (int64[1, ?] y) { a = Relu(x) y = NonZero(a) }"))

    def is_right(n):
        return np.array_equal(session.run(None, {"x": floats(n)})[0], np.nonzero(floats(n) > 0))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(1, 200)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_session_survives_fork(session):
    x = floats(100_000, 2)
    expected = session.run(None, {"x": x})[0]
    if (child := os.fork()) == 0:
        try:
            os._exit(not np.array_equal(session.run(None, {"x": x})[0], expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_loading_names_all_that_is_unsupported_at_once():
    model = parse(
        """(float[n] x, seq(float) list, string text) => (float[n] y) {
            a = local.Unheard(x)
            b = Transpose<sideways = 1>(a)
            y = If(x) <
                then_branch = g () => (c) { c = StringConcat(b, b) },
                else_branch = g () => (c) { c = local.Unseen(b) }
            >
        }"""
    )
    names = (
        "StringConcat, Transpose with sideways, local.Unheard, local.Unseen, tensor.string., the"
    )
    with pytest.raises(tw.UnsupportedError, match=f"{names} sequence 'list'"):
        tw.onnx.load(model)
    assert not tw.onnx.backend.is_compatible(model)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"])
def test_narrow_tensors_are_stored_given_and_returned(name):
    values = np.array([1, 0, 6, 3, 2]).astype(getattr(ml_dtypes, name))
    model = parse(
        "(float[5] x) => (y, z) { y = Concat<axis = 0>(x, w) z = Cast<to = 1>(y) }", 23, w=values
    )
    model.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    y, z = tw.onnx.load(model).run(None, {"x": values[::-1]})
    assert y.dtype == values.dtype
    assert y.tolist() == z.tolist() == [2, 3, 6, 0, 1, 1, 0, 6, 3, 2]


def test_the_back_end_runs_models_and_nodes():
    backend, x = tw.onnx.backend, floats(3, 2)
    assert backend.supports_device("CPU") and not backend.supports_device("ABACUS")
    assert backend.is_compatible(AFFINE)
    outputs = backend.prepare(AFFINE).run([x])
    np.testing.assert_array_equal(outputs["z"], -outputs[0])
    np.testing.assert_array_equal(backend.run_model(AFFINE, x).y, outputs.y)
    (square,) = backend.run_node(helper.make_node("Mul", ["x", "x"], ["y"]), [x, x])
    np.testing.assert_array_equal(square, x * x)


def test_a_missing_package_says_what_to_install():
    code = "import sys, tilework as tw; sys.modules['onnx'] = None; tw.onnx.load(b'model')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[onnx]"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("version", [3, 4])
def test_initializers_can_be_overridden_in_the_same_versions_as_in_onnx_runtime(version):
    model = parse("(float[2] x, float[2] w) => (y) { y = Add(x, w) }", 8, w=floats(2))
    model.ir_version = version
    ours, theirs = (f(model).get_overridable_initializers() for f in (tw.onnx.load, reference))
    assert [x.name for x in ours] == [x.name for x in theirs]
