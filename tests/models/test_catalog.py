import pytest
import safetensors.torch
import torch
from checkpoints import edit_json, save_gpt2, save_llama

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
    with pytest.raises(UnsupportedError, match=r"'mamba'.*llama, gpt2"):
        read(save_llama(tmp_path), model_type="mamba")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("rope_scaling", {"rope_type": "yarn", "factor": 4.0}, "yarn"),
        ("rope_scaling", {"type": "dynamic", "factor": 4.0}, "dynamic"),
        ("rope_parameters", {"rope_type": "new", "rope_theta": 1e4}, "new"),
        ("rope_parameters", {"rope_type": "llama3", "factor": 8.0}, "factors"),
        ("rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("rope_parameters", {"mrope_section": [2, 3, 3]}, "mrope_section"),
        ("partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("sliding_window", 128, "sliding_window"),
        ("quantization_config", {"quant_method": "gptq"}, "quantization_config"),
        ("is_causal", False, "is_causal"),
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


def test_weights_that_are_not_floats_are_refused(tmp_path):
    path = save_llama(tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save({key: t.to(torch.int8) for key, t in tensors.items()}))
    with pytest.raises(UnsupportedError, match="INT8"):
        read(tmp_path)
