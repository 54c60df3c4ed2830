"""Small ONNX models written as text, and their comparison with ONNX Runtime."""

from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime

import tilework as tw
from tilework.compiler import compilation_count
from tilework.onnx import tracing

MINILM = "Xenova/all-MiniLM-L6-v2"


def sentences(batch, length):
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    ids = rng.integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def parse(text, opset=21, **initializers):
    """`text` is a graph after its name, and any functions of the domain `local`."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def integers(*numbers):
    return np.array(numbers, np.int64)


def reference(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def assert_agrees(session, expected, feed, tolerance=1e-5):
    for ours, theirs in zip(session.run(None, feed), expected.run(None, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


@contextmanager
def nothing_is_compiled():
    """Nor even traced."""

    def trace_stage(*arguments):
        raise AssertionError("A stage was traced.")

    before, original, tracing.trace_stage = compilation_count(), tracing.trace_stage, trace_stage
    try:
        yield
    finally:
        tracing.trace_stage = original
    assert compilation_count() == before


def check(model, first, *others, then=(), tolerance=1e-5, **options):
    """It agrees on every feed, and the `others` need nothing that the first did not."""
    session, expected = tw.onnx.load(model, **options), reference(model)
    assert_agrees(session, expected, first, tolerance)
    with nothing_is_compiled():
        for feed in others:
            assert_agrees(session, expected, feed, tolerance)
    for feed in then:
        assert_agrees(session, expected, feed, tolerance)
    return session
