"""The first two layers of MiniLM, as ONNX Runtime's optimizer and quantizers rewrite it."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_models import MINILM, check, nothing_is_compiled, reference, sentences
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

import tilework as tw

SECOND_LAYER = "/encoder/layer.1/output/LayerNorm/Add_1_output_0"


def operators(model):
    return {node.op_type for node in model.graph.node}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("plain") / "model.onnx")
    whole, inputs = hf_hub_download(MINILM, "onnx/model.onnx"), list(sentences(1, 1))
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(onnx.load(whole)))
    onnx.save(extractor.extract_model(inputs, [SECOND_LAYER]), path)
    return path


@pytest.fixture(scope="module")
def fused(plain, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("fused") / "model.onnx")
    optimize_model(plain, num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(path)
    return path


def test_the_optimized_model_agrees(fused):
    assert {"Attention", "SkipLayerNormalization", "BiasGelu"} <= operators(onnx.load(fused))
    check(fused, sentences(1, 16), sentences(3, 33), sentences(1, 1), tolerance=5e-5)


def test_the_model_in_four_bits_agrees(plain):
    # The quantizer declares opset 21, which brought 4-bit types, but converts no node to it.
    model = onnx.version_converter.convert_version(onnx.load(plain), 21)
    quantizer = MatMulNBitsQuantizer(model, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    model = quantizer.model.model
    assert {"MatMulNBits", "GatherBlockQuantized"} <= operators(model)
    check(model, sentences(1, 16), sentences(3, 33), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "expected"),
    [(None, "QAttention"), ("QOperator", "QLinearMatMul"), ("QDQ", "DequantizeLinear")],
)
def test_a_model_in_bytes_agrees_to_well_within_what_quantizing_costs(
    plain, fused, tmp_path, format, expected
):
    """One rounding that differs changes all that follows, so the two cannot agree exactly."""
    path, feeds = tmp_path / "model.onnx", [sentences(2, 16), sentences(3, 33)]
    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    if format is None:
        quantization.quantize_dynamic(fused, path, **options)
    else:
        samples = SimpleNamespace(get_next=iter([*feeds, None]).__next__)
        quantization.quantize_static(
            plain,
            path,
            samples,
            quantization.QuantFormat[format],
            ["MatMul"],
            activation_type=quantization.QuantType.QUInt8,
            **options,
        )
    assert expected in operators(onnx.load(path))
    sessions = tw.onnx.load(path), reference(path), reference(plain)
    for feed in feeds:
        with nothing_is_compiled():
            ours, theirs, floats = (x.run(None, feed)[0] for x in sessions)
        assert np.linalg.norm(ours - theirs) < 0.25 * np.linalg.norm(theirs - floats)
