"""Published models against ONNX Runtime, at lengths that must compile nothing new."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnx_models import MINILM, check, nothing_is_compiled, reference, sentences

import tilework as tw


def test_minilm_agrees_at_every_length():
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    sizes = (1, 16), (3, 33), (1, 1), (2, 2), (1, 512)
    check(path, *(sentences(*each) for each in sizes), tolerance=5e-5)


@pytest.mark.slow
def test_quantized_minilm_is_as_close_to_the_float_model_as_onnx_runtime_is():
    """One rounding that differs changes all that follows, so the two cannot agree closely."""
    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    exact = reference(hf_hub_download(MINILM, "onnx/model.onnx"))
    sessions = tw.onnx.load(path), reference(path)
    for feed in sentences(1, 16), sentences(3, 33):
        with nothing_is_compiled():
            ours, theirs = (x.run(None, feed)[0] - exact.run(None, feed)[0] for x in sessions)
        assert np.linalg.norm(ours) < 1.15 * np.linalg.norm(theirs)


@pytest.mark.slow
def test_a_piper_voice_agrees_though_its_length_depends_on_data():
    def phonemes(length, pace):
        return {
            "input": np.random.default_rng(length).integers(1, 100, (1, length)),
            "input_lengths": np.array([length]),
            "scales": np.float32([0, pace, 0]),
        }

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", voice)
    check(
        path, phonemes(16, 1), phonemes(33, 0.8), phonemes(3, 1.2), phonemes(1, 1), tolerance=2e-4
    )
