"""What is saved loads here and in transformers or PEFT, and so do PEFT's own adapters."""

import json
import shutil

import gguf_files
import numpy as np
import peft
import pytest
import torch
import transformers
from checkpoints import (
    TINY_SIZES,
    VOCABULARY,
    edit_json,
    random_tokens,
    reference_logits,
    reference_model,
    save_decoder,
    save_gpt2,
    save_random,
)

import tilework as tw
from tilework.formats.hub import open_checkpoint

pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")

TOKENS = random_tokens(24)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def save(folder, case):
    if case == "gpt2":
        return save_gpt2(folder, n_layer=1)
    if case == "gemma3":
        text = TINY_SIZES | {"num_hidden_layers": 1, "head_dim": 16, "vocab_size": VOCABULARY}
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4
        )
        return save_random(folder, config)
    settings = EXPERTS if case == "qwen3_moe" else {"tie_word_embeddings": case == "llama"}
    return save_decoder(folder, case, torch.bfloat16, num_hidden_layers=1, **settings)


def disturbed(model):
    random = np.random.default_rng(0)
    model.load_parameters(
        {
            name: tw.asarray(x.numpy() + random.normal(0, 0.05, x.shape).astype(np.float32))
            for name, x in model.trainable_parameters().items()
        }
    )
    return model


def assert_agree(folder, reference):
    logits = tw.llm.load(folder, weights="fp32").logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(reference, TOKENS), atol=1e-3, rtol=0)
    return logits


@pytest.mark.parametrize("case", ["gpt2", "llama", "phi3", "qwen3_moe", "gemma3"])
def test_a_whole_model_is_saved_as_transformers_has_it(tmp_path, case):
    tw.train.load(save(tmp_path / "base", case)).save(tmp_path / "out")
    saved, found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(found.values())
    expected = reference_model(tmp_path / "base").state_dict()
    torch.testing.assert_close(saved.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "phi3", "qwen3_moe", "gemma3"])
def test_an_adapter_gives_the_same_logits_in_peft_as_here(tmp_path, case):
    base = save(tmp_path / "base", case)
    model = disturbed(tw.train.load(base, lora=True, rank=4, alpha=12))
    model.save(tmp_path / "out")
    reference = peft.PeftModel.from_pretrained(reference_model(base), tmp_path / "out")
    logits = torch.from_numpy(assert_agree(tmp_path / "out", reference))
    if case == "phi3":
        loss = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(TOKENS[1:]))
        assert float(tw.jit(model.loss)(tw.train.pack([TOKENS]))) == pytest.approx(
            float(loss), abs=1e-4
        )


@pytest.mark.slow
def test_an_adapter_over_a_gguf_file_trains_as_it_runs_and_survives_quantizing(llama, tmp_path):
    metadata, tensors = gguf_files.convert(reference_model(llama), [gguf_files.Type.Q4_0])
    base = gguf_files.write(
        tmp_path / "a.gguf", metadata | gguf_files.byte_vocabulary(llama), tensors
    )
    model = disturbed(tw.train.load(base, lora=True))
    assert model.model.lm_head.weight.dtype.format.name == "ggml_q4_0"
    model.save(tmp_path / "out")
    tw.llm.quantize(tmp_path / "out", tmp_path / "small", weights="auto", tokens=64)
    logits = tw.llm.load(tmp_path / "out").logits(TOKENS)
    np.testing.assert_array_equal(tw.llm.load(tmp_path / "small").logits(TOKENS), logits)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(TOKENS[1:]))
    assert float(tw.jit(model.loss)(tw.train.pack([TOKENS]))) == pytest.approx(
        float(loss), abs=0.02
    )


def test_peft_adapts_the_same_layers_if_their_names_end_like_others(tmp_path):
    base = save(tmp_path / "base", "gpt2")
    tw.train.load(base, lora=True, targets="mlp.c_proj,c_attn").save(tmp_path / "out")
    reference = peft.PeftModel.from_pretrained(reference_model(base), tmp_path / "out")
    names = {"transformer.h.0.attn.c_attn", "transformer.h.0.mlp.c_proj"}
    assert set(reference.targeted_module_names) == names


def peft_adapter(base, folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(reference_model(base), peft.LoraConfig(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model


def test_pefts_own_adapters_load(tmp_path):
    base = save_decoder(tmp_path / "base", "qwen2", num_hidden_layers=1)
    reference = peft_adapter(
        base,
        tmp_path / "adapter",
        target_modules=["q_proj", "v_proj", "down_proj"],
        rank_pattern={"q_proj": 3},
        alpha_pattern={"v_proj": 20},
        use_rslora=True,
        bias="all",
        modules_to_save=["lm_head"],
    )
    assert_agree(tmp_path / "adapter", reference)
    assert open_checkpoint(tmp_path / "adapter").text("tokenizer.json")


def test_an_adapter_that_cannot_be_run_exactly_is_refused(llama, tmp_path):
    peft_adapter(llama, tmp_path, target_modules=["q_proj", "embed_tokens"])
    with pytest.raises(tw.UnsupportedError, match="lora_embedding_A"):
        tw.llm.load(tmp_path)
    config = tmp_path / "adapter_config.json"
    edit_json(config, use_dora=True)
    with pytest.raises(tw.UnsupportedError, match="use_dora"):
        tw.llm.load(tmp_path)
    edit_json(config, use_dora=False, base_model_name_or_path="./gone")
    with pytest.raises(tw.NotFoundError, match="base model"):
        tw.llm.load(tmp_path)


def test_an_adapter_names_its_base_from_any_working_directory(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(llama.parent)
    tw.train.load(llama.name, lora=True).save(tmp_path, end_tokens={258})
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == f"./{llama.name}"
    monkeypatch.chdir(tmp_path)
    assert open_checkpoint(tmp_path).end_tokens() == {257, 258}
    with pytest.raises(tw.UnsupportedError, match="adapter already"):
        tw.train.load(tmp_path)


def test_an_adapter_holds_no_private_path_and_moves_with_its_project(llama, tmp_path, monkeypatch):
    project, moved = tmp_path / "my project", tmp_path / "moved"
    shutil.copytree(llama, project / "base")
    monkeypatch.chdir(project)
    model = tw.train.load("base", lora=True)
    model.save("runs/first")
    assert not any(b"my project" in x.read_bytes() for x in (project / "runs/first").iterdir())
    # From here, the short name would mean the adapter itself.
    model.save("others/base")
    assert open_checkpoint("others/base").base.folder == project / "base"

    monkeypatch.chdir(tmp_path)
    project.rename(moved)
    assert open_checkpoint(moved / "runs/first").base.folder == moved / "base"


def test_a_save_neither_hides_nor_replaces_another_model(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    whole, adapted = tw.train.load(base), tw.train.load(base, lora=True)
    for _ in range(2):
        whole.save(tmp_path / "whole")
        adapted.save(tmp_path / "adapter")
    for model, name in [(whole, "base"), (whole, "adapter"), (adapted, "base"), (adapted, "whole")]:
        with pytest.raises(tw.FileError, match="Name another folder"):
            model.save(tmp_path / name)
