import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import (
    GPT2,
    SMOLLM2_135M,
    SMOLLM2_360M,
    edit_json,
    mean_kl,
    random_tokens,
    reference_greedy,
    reference_logits,
    reference_model,
    save_gpt2,
    save_llama,
)

import tilework as tw
from tilework.formats.hub import open_checkpoint

TEXT = (
    "The lighthouse keeper climbed the stairs each evening at six. He trimmed the wick, wound the "
    "clockwork, and wrote the weather in a ledger that nobody had asked to see since 1911. One "
    "night in November a ship came too close, and he lit a second lamp. Why did he do that? "
    "Because the fog was thick, the rocks were near, and the first lamp"
)

ODD_LLAMA = {
    "hidden_size": 42,
    "intermediate_size": 67,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
ODD_GPT2 = {"n_embd": 39, "n_head": 3, "n_inner": 53}

TINY = {
    "llama": (save_llama, {}),
    "llama-odd": (save_llama, ODD_LLAMA),
    "llama-tied": (save_llama, {"tie_word_embeddings": True}),
    "llama-biases": (save_llama, {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama-bf16-shards": (save_llama, {"dtype": torch.bfloat16, "shard_size": "50KB"}),
    "llama-fp16": (save_llama, {"dtype": torch.float16, "num_key_value_heads": 4}),
    "gpt2": (save_gpt2, {}),
    "gpt2-odd": (save_gpt2, ODD_GPT2 | {"tie_word_embeddings": False}),
    "gpt2-by-layer": (save_gpt2, {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": (save_gpt2, {"scale_attn_weights": False, "activation_function": "gelu"}),
}

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}


def assert_logits_match(folder, tokens):
    logits = tw.llm.load(folder, weights="fp32").logits(tokens)
    assert logits.dtype == np.float32
    expected = reference_logits(reference_model(folder), tokens)
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", TINY)
def test_fp32_logits_match_on_tiny_models(tmp_path, case):
    save, settings = TINY[case]
    assert_logits_match(save(tmp_path, **settings), random_tokens(131))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM2_135M, SMOLLM2_360M, GPT2])
def test_fp32_logits_and_greedy_tokens_match_on_real_models(name):
    model = tw.llm.load(name, weights="fp32")
    reference = reference_model(open_checkpoint(name).folder)
    tokens = model.encode(TEXT)
    expected = reference_logits(reference, tokens)
    np.testing.assert_allclose(model.logits(tokens), expected, atol=1e-3, rtol=0)
    assert model.generate(TEXT, max_tokens=24).token_ids == reference_greedy(reference, tokens, 24)


@pytest.mark.slow
def test_bf16_is_no_further_from_fp32_than_transformers_is():
    model, folder = tw.llm.load(SMOLLM2_135M, weights="bf16"), open_checkpoint(SMOLLM2_135M).folder
    tokens = model.encode(TEXT)
    exact = reference_logits(reference_model(folder), tokens)
    theirs = reference_logits(reference_model(folder, torch.bfloat16), tokens)
    assert mean_kl(exact, model.logits(tokens)) <= mean_kl(exact, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "bound"), [("int8", 0.01), ("int4", 0.25)])
def test_quantized_weights_stay_close_on_a_real_model(weights, bound):
    model = tw.llm.load(SMOLLM2_135M, weights=weights)
    tokens = model.encode(TEXT)
    exact = reference_logits(reference_model(open_checkpoint(SMOLLM2_135M).folder), tokens)
    assert mean_kl(exact, model.logits(tokens)) < bound


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "llama-odd", "llama-tied", "gpt2", "gpt2-odd"])
@pytest.mark.parametrize(("weights", "bound"), [("bf16", 1e-3), ("int8", 2e-3), ("int4", 0.1)])
def test_narrow_weights_stay_close(tmp_path, case, weights, bound):
    save, settings = TINY[case]
    folder, tokens = save(tmp_path, **settings), random_tokens(70)
    expected = reference_logits(reference_model(folder), tokens)
    assert mean_kl(expected, tw.llm.load(folder, weights=weights).logits(tokens)) < bound


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": ..., "rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
        {"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}},
    ],
    ids=["rope_scaling", "rope_parameters", "linear", "yarn"],
)
def test_rope_scaling_holds_at_position_8192(tmp_path, settings):
    folder = save_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=16384)
    edit_json(folder / "config.json", **settings)
    assert_logits_match(folder, random_tokens(8193))


def test_a_tied_checkpoint_loads_with_or_without_the_output_tensor(tmp_path):
    folder, tokens = save_llama(tmp_path, tie_word_embeddings=True), random_tokens(9)
    without = tw.llm.load(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
    both = tw.llm.load(folder)
    assert both.weight_bytes == without.weight_bytes
    np.testing.assert_array_equal(both.logits(tokens), without.logits(tokens))

    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert tw.llm.load(folder).weight_bytes >= both.weight_bytes + tensors["lm_head.weight"].nbytes


def test_an_output_tensor_with_its_own_values_overrides_the_tie(tmp_path):
    edit_json(save_llama(tmp_path) / "config.json", tie_word_embeddings=True)
    assert_logits_match(tmp_path, random_tokens(9))
