"""Each architecture's own features, on checkpoints that transformers saves and runs."""

import numpy as np
import pytest
import transformers
from checkpoints import (
    TINY_SIZES,
    VOCABULARY,
    edit_json,
    edit_tensors,
    mean_kl,
    random_tokens,
    reference_greedy,
    reference_logits,
    reference_model,
    save_decoder,
    save_random,
)

import tilework as tw

ODD = {"hidden_size": 42, "intermediate_size": 67, "num_attention_heads": 3}
ODD |= {"num_key_value_heads": 1}
WINDOW = {"use_sliding_window": True, "sliding_window": 37}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
GEMMA = {"head_dim": 256, "sliding_window": 37, "query_pre_attn_scalar": 40}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 3.0}

CASES = {
    "mistral": ("mistral", {"sliding_window": 37, "head_dim": 96}),
    "qwen2": ("qwen2", ODD | WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 24, "attention_bias": True, "sliding_window": 5}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe-odd": (
        "qwen3_moe",
        ODD | WINDOW | EXPERTS | {"moe_intermediate_size": 21, "mlp_only_layers": [1]},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", {"sliding_window": 37, "partial_rotary_factor": 0.75}),
}
TOKENS = random_tokens(131)


def save(folder, case):
    model_type, settings = CASES[case]
    return save_decoder(folder, model_type, **settings)


def assert_logits_match(model, folder, tokens=TOKENS):
    expected = reference_logits(reference_model(folder), tokens)
    np.testing.assert_allclose(model.logits(tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_fp32_logits_and_greedy_tokens_match(tmp_path, case):
    model = tw.llm.load(save(tmp_path, case), weights="fp32")
    assert_logits_match(model, tmp_path)
    expected = reference_greedy(reference_model(tmp_path), TOKENS[:60], 8)
    assert model.generate(TOKENS[:60], max_tokens=8, temperature=0).token_ids == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "weights", "bound"),
    [("gemma3", "int8", 2e-3), ("qwen3_moe", "int4", 0.1)],
)
def test_narrow_weights_stay_close_and_ignore_later_tokens(tmp_path, case, weights, bound):
    model = tw.llm.load(save(tmp_path, case), weights=weights)
    logits = model.logits(TOKENS)
    assert mean_kl(reference_logits(reference_model(tmp_path), TOKENS), logits) < bound
    for count in (1, 50):
        np.testing.assert_array_equal(model.logits(TOKENS[:count]), logits[:count])


def test_gemma_reads_the_config_of_older_transformers(tmp_path):
    edit_json(
        save(tmp_path, "gemma3") / "config.json",
        layer_types=...,
        rope_parameters=...,
        sliding_window_pattern=2,
        rope_theta=3000,
        rope_local_base_freq=200,
        rope_scaling={"rope_type": "linear", "factor": 8},
        # transformers applies no such cap in Gemma 3.
        attn_logit_softcapping=2.0,
    )
    assert_logits_match(tw.llm.load(tmp_path), tmp_path)


@pytest.mark.slow
def test_gemma_runs_out_of_a_multimodal_checkpoint_in_either_layout(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    text = TINY_SIZES | GEMMA | {"vocab_size": VOCABULARY}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    assert_logits_match(tw.llm.load(save_random(tmp_path, config)), tmp_path)

    def renamed(key):
        return key.replace("language_model.model.", "model.language_model.")

    edit_tensors(tmp_path, lambda tensors: {renamed(key): x for key, x in tensors.items()})
    assert_logits_match(tw.llm.load(tmp_path), tmp_path)


def test_longrope_takes_its_factors_by_the_context_that_is_loaded(tmp_path):
    factors = {"short_factor": [1, 1.1, 1.3, 1.5, 2, 3], "long_factor": [1.2, 2, 4, 8, 12, 16]}
    edit_json(
        save(tmp_path, "phi3") / "config.json",
        rope_parameters=...,
        rope_scaling={"type": "longrope", **factors},
        partial_rotary_factor=0.75,
        original_max_position_embeddings=100,
    )
    short = tw.llm.load(tmp_path)
    assert_logits_match(short, tmp_path, TOKENS[:100])
    with pytest.raises(tw.TileworkError, match="context"):
        short.logits(TOKENS)
    assert_logits_match(tw.llm.load(tmp_path, context=512), tmp_path)
