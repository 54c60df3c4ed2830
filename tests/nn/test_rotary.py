import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import tilework as tw
from tilework.nn.rotary import Rotary


def test_angles_keep_their_precision_at_position_257():
    cos, _ = Rotary.geometric(64, 10_000)(tw.asarray([257], dtype=tw.int32))
    assert cos.dtype is tw.float32
    assert cos.numpy()[0, 0] == pytest.approx(0.819, abs=5e-4)


@pytest.mark.parametrize(("width", "base"), [(64, 1e5), (128, 5e5), (14, 1e4)])
def test_angles_match_transformers_far_into_the_context(width, base):
    positions = [0, 1, 257, 4095, 8192]
    reference = LlamaRotaryEmbedding(LlamaConfig(head_dim=width, rope_theta=base))
    expected = reference(torch.zeros(1), torch.tensor([positions]))
    actual = Rotary.geometric(width, base)(tw.asarray(positions, dtype=tw.int32))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs[0, :, : width // 2], atol=1e-4, rtol=0)
