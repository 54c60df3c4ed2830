import msgspec
import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tilework.models.rope import RopeConfig, read_rope

WIDTH, CONTEXT = 96, 32768
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8192}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
LONGROPE |= {"short_factor": np.linspace(1, 3, WIDTH // 2).tolist(), "long_factor": [9] * 48}


def read(scaling, extended=False):
    settings = {"rope_scaling": scaling, "max_position_embeddings": CONTEXT}
    return read_rope(msgspec.convert(settings, RopeConfig), 0, WIDTH, extended=extended)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "dynamic", "factor": 2},
        YARN,
        YARN | {"factor": None},
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN | {"attention_factor": 0.9},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        YARN | {"original_max_position_embeddings": 4},
        LONGROPE,
        LONGROPE | {"factor": 2},
        LONGROPE | {"attention_factor": 1.3},
    ],
)
def test_frequencies_and_amplitude_match_transformers(scaling):
    config = LlamaConfig(head_dim=WIDTH, max_position_embeddings=CONTEXT, rope_scaling={**scaling})
    expected, rotary = LlamaRotaryEmbedding(config), read(scaling).rotary
    np.testing.assert_allclose(rotary.frequencies, expected.inv_freq, rtol=1e-6)
    assert rotary.amplitude == pytest.approx(expected.attention_scaling)


def test_the_context_is_the_one_that_the_scaling_serves():
    assert read(YARN | {"original_max_position_embeddings": CONTEXT}).context == 4 * CONTEXT
    assert read(LONGROPE).context == 4096
    assert read(LONGROPE, extended=True).context == CONTEXT
