import pytest
import torch
from checkpoints import edit_json, edit_tensors, save_decoder, save_gpt2, save_llama

from tilework.errors import FormatError, UnsupportedError
from tilework.formats.checkpoint import Checkpoint
from tilework.models import read_model


def read(folder, **changes):
    edit_json(folder / "config.json", **changes)
    return read_model(Checkpoint(folder))


@pytest.mark.parametrize("save", [save_llama, save_gpt2])
def test_parameters_are_named_as_the_checkpoint_names_them(tmp_path, save):
    model, _ = read(save(tmp_path))
    assert model.named_parameters().keys() == Checkpoint(tmp_path).tensors().keys()


def test_an_unknown_architecture_is_an_error_that_lists_the_known_ones(tmp_path):
    with pytest.raises(UnsupportedError, match=r"'mamba'.*gpt2, llama"):
        read(save_llama(tmp_path), model_type="mamba")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("rope_scaling", {"type": "longrope", "factor": 4.0}, "longrope"),
        ("rope_parameters", {"rope_type": "new", "rope_theta": 1e4}, "new"),
        ("rope_parameters", {"rope_type": "llama3", "factor": 8.0}, "factors"),
        ("rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("rope_parameters", {"mrope_section": [2, 3, 3]}, "mrope_section"),
        ("partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("sliding_window", 128, "sliding_window"),
        ("quantization_config", {"quant_method": "gptq"}, "GPTQ"),
        ("is_causal", False, "is_causal"),
        ("use_bidirectional_attention", True, "use_bidirectional_attention"),
        ("hidden_act", "mish", "mish"),
    ],
)
def test_a_setting_that_would_change_the_result_is_never_ignored(tmp_path, name, value, cause):
    with pytest.raises(UnsupportedError, match=cause):
        read(save_llama(tmp_path), **{name: value})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("hidden_size", "wide", "hidden_size"),
        ("num_attention_heads", 0, "num_attention_heads"),
        ("num_key_value_heads", 3, "num_key_value_heads"),
        ("intermediate_size", 128, r"gate_proj.weight has shape \[96, 64\].*\[128, 64\]"),
        ("num_hidden_layers", 3, "no tensor model.layers.2"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_an_error(tmp_path, name, value, cause):
    with pytest.raises(FormatError, match=cause):
        read(save_llama(tmp_path), **{name: value})


@pytest.mark.parametrize(
    ("model_type", "changes", "error", "cause"),
    [
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, UnsupportedError, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, FormatError, "layer_types"),
        ("qwen3_moe", {"num_experts_per_tok": 200}, FormatError, "num_experts_per_tok"),
        ("phi3", {"intermediate_size": 90}, FormatError, r"gate_up_proj.weight has shape \[192"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, FormatError, "in pairs"),
        (
            "phi3",
            {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [2]}},
            FormatError,
            "short_factor has 1 values",
        ),
        (
            "llama",
            {"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}},
            UnsupportedError,
            "use_bidirectional_attention",
        ),
    ],
)
def test_an_architectures_own_settings_are_checked(tmp_path, model_type, changes, error, cause):
    with pytest.raises(error, match=cause):
        read(save_decoder(tmp_path, model_type, moe_intermediate_size=2), **changes)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_a_window_that_is_switched_off_is_no_window(tmp_path, model_type):
    folder = save_decoder(tmp_path, model_type, moe_intermediate_size=2)
    settings = {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}
    model, _ = read(folder, layer_types=..., **settings)
    assert [layer.self_attn.window for layer in model.model.layers] == [None, None]


def test_weights_that_are_not_floats_are_refused(tmp_path):
    edit_tensors(save_llama(tmp_path), lambda all: {k: x.to(torch.int8) for k, x in all.items()})
    with pytest.raises(UnsupportedError, match="INT8"):
        read(tmp_path)
