import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import SMOLLM2_135M, edit_json, random_tokens, save_gpt2, save_llama

import tilework as tw
from tilework.compiler import compilation_count
from tilework.errors import (
    ArgumentError,
    DeviceError,
    FormatError,
    NotFoundError,
    OutOfMemoryError,
)
from tilework.formats.hub import open_checkpoint
from tilework.ops import Decomposition, OperationRegistry, registry

TOKENS = random_tokens(9)

START = """
import json, sys

def refuse_network(event, arguments):
    assert not event.startswith(("socket.connect", "socket.getaddrinfo")), event

sys.addaudithook(refuse_network)
import tilework as tw

model = tw.llm.load(sys.argv[1], weights="int4")
done = model.generate([{"role": "user", "content": "What is the capital of France?"}], max_tokens=9)
print(json.dumps([done.text, list(sys.modules)]))
"""


def stages(folder, **options):
    """The first word of each slow stage that loading goes through."""
    seen = {}
    tw.llm.load(folder, progress=lambda stage, _: seen.setdefault(stage.split()[0]), **options)
    return list(seen)


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    edit(tensors)
    path.write_bytes(safetensors.torch.save(tensors))


@pytest.mark.slow
def test_a_warm_start_needs_no_network_tracer_or_compiler():
    open_checkpoint(SMOLLM2_135M)
    command = [sys.executable, "-c", START, SMOLLM2_135M]
    (first, _), (text, modules) = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert text == first
    assert "Paris" in text
    cold = {f"tilework.{name}" for name in ("tensor", "nn", "models", "compiler")}
    assert not {*cold, "huggingface_hub", "ml_dtypes", "torch"}.intersection(modules)


def test_only_the_first_load_compiles_and_converts(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    assert stages(save_llama(tmp_path), weights="int8") == ["Compiling", "Converting"]
    before = compilation_count()
    assert stages(tmp_path, weights="int8", threads=1, context=100) == []
    assert compilation_count() == before


@pytest.mark.slow
def test_another_program_shares_the_packed_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    tw.llm.load(save_llama(tmp_path), weights="int8")
    assert stages(tmp_path, weights="int8", kv_dtype="fp32") == ["Compiling"]


@pytest.mark.slow
def test_replacing_a_registry_entry_changes_the_program_that_generates(tmp_path, monkeypatch):
    relu = tw.llm.load(save_gpt2(tmp_path / "relu", activation_function="relu"))
    gelu = tw.llm.load(save_gpt2(tmp_path / "gelu"))
    # A registry of this test's own, so that the change leaves with it.
    monkeypatch.setattr(registry, "_instance", None)
    monkeypatch.setattr(registry, "_fingerprint", registry.registry_fingerprint())
    replacement = Decomposition(lambda x: x.apply("relu", x))
    OperationRegistry.instance().register("gelu", lambda *_: replacement, replace=True)

    changed = tw.llm.load(tmp_path / "gelu")
    assert changed.program != gelu.program
    np.testing.assert_array_equal(changed.logits(TOKENS), relu.logits(TOKENS))
    assert changed.generate(TOKENS).token_ids == relu.generate(TOKENS).token_ids


def test_changed_weights_and_settings_are_noticed(tmp_path):
    before = tw.llm.load(save_llama(tmp_path)).logits(TOKENS)
    edit_weights(tmp_path, lambda tensors: tensors["lm_head.weight"].mul_(2))
    np.testing.assert_array_equal(tw.llm.load(tmp_path).logits(TOKENS), 2 * before)
    edit_json(tmp_path / "config.json", rms_norm_eps=0.1)
    assert not np.allclose(tw.llm.load(tmp_path).logits(TOKENS), 2 * before)


def test_weights_that_change_during_a_load_spoil_no_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    folder = save_llama(tmp_path / "model")
    copy = shutil.copytree(folder, tmp_path / "copy")

    def change(stage, fraction):
        if stage.startswith("Converting") and fraction == 0:
            edit_weights(folder, lambda weights: weights["model.norm.weight"].zero_())

    with pytest.raises(FormatError, match="changed while"):
        tw.llm.load(folder, progress=change)
    assert tw.llm.load(copy).logits([1]).any()


def test_cache_entries_that_are_cut_short_are_rebuilt(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    expected = tw.llm.load(folder).logits(TOKENS)
    for entry in tmp_path.rglob("*.entry"):
        entry.write_bytes(entry.read_bytes()[:-9])
    np.testing.assert_array_equal(tw.llm.load(folder).logits(TOKENS), expected)


def test_a_model_loads_without_a_usable_cache(folder, model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "file"))
    np.testing.assert_array_equal(tw.llm.load(folder).logits(TOKENS), model.logits(TOKENS))


@pytest.mark.parametrize(("dtype", "same_as"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])
def test_auto_keeps_the_type_of_the_checkpoint(tmp_path, dtype, same_as):
    auto, named = tw.llm.load(save_llama(tmp_path, dtype)), tw.llm.load(tmp_path, weights=same_as)
    assert auto.weight_bytes == named.weight_bytes
    np.testing.assert_array_equal(auto.logits(TOKENS), named.logits(TOKENS))


def test_narrower_weights_take_fewer_bytes(folder):
    sizes = [tw.llm.load(folder, weights=w).weight_bytes for w in ("int4", "int8", "bf16", "fp32")]
    assert sizes == sorted(set(sizes))


def test_the_kv_cache_is_fp32_only_in_the_exact_mode(folder):
    def kv_bytes(**options):
        model = tw.llm.load(folder, **options)
        model.logits(TOKENS)
        return model.kv_bytes

    assert kv_bytes() == 2 * kv_bytes(kv_dtype=tw.bfloat16) > 1.8 * kv_bytes(weights="int8")


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_weight_that_cannot_be_quantized_is_named(tmp_path, weights, value):
    key = "model.layers.1.mlp.up_proj.weight"
    edit_weights(save_llama(tmp_path), lambda tensors: tensors[key][5, 7].fill_(value))
    with pytest.raises(tw.TileworkError, match=key):
        tw.llm.load(tmp_path, weights=weights)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(tmp_path, name):
    (save_llama(tmp_path) / name).unlink()
    with pytest.raises(NotFoundError, match=name):
        tw.llm.load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    tw.llm.load(save_llama(tmp_path))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(FormatError, match=name):
        tw.llm.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weights", "int3"),
        ("threads", 0),
        ("context", 0),
        ("context", 1025),
        ("kv_memory", 100),
        ("kv_memory", "a lot"),
        ("progress", True),
    ],
)
def test_a_wrong_option_is_named(folder, name, value):
    with pytest.raises(ArgumentError, match=name):
        tw.llm.load(folder, **{name: value})


def test_an_unusable_device_or_kv_dtype_is_an_error(folder):
    with pytest.raises(DeviceError, match="npu"):
        tw.llm.load(folder, device="npu")
    with pytest.raises(ArgumentError, match="cannot hold int32"):
        tw.llm.load(folder, kv_dtype="int32")


def test_the_context_defaults_to_what_kv_memory_holds(folder):
    assert tw.llm.load(folder).context == 1024
    assert tw.llm.load(folder, kv_memory=100_000).context == 192
    with pytest.raises(ArgumentError, match="lower context"):
        tw.llm.load(folder, kv_memory=100_000, context=193)


def test_a_model_that_cannot_fit_is_refused_before_it_loads(tmp_path, monkeypatch):
    device, seen = tw.runtime.get_device(), []
    small = dataclasses.replace(device.properties, memory_bytes=10**8)
    monkeypatch.setattr(device, "properties", small)
    with pytest.raises(OutOfMemoryError, match="only 100 MB"):
        tw.llm.load(save_llama(tmp_path), progress=lambda stage, _: seen.append(stage))
    assert not any(stage.startswith("Converting") for stage in seen)
