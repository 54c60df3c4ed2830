import math
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from checkpoints import (
    END,
    START,
    mean_kl,
    random_tokens,
    reference_logits,
    reference_model,
    save_decoder,
    save_gpt2,
    save_llama,
)
from gguf_files import Type, byte_vocabulary, convert, save_smallest, vector, write

import tilework as tw
from tilework.dtypes import Quantized, dequantize, ggml
from tilework.errors import ArgumentError, FormatError, NotFoundError, UnsupportedError
from tilework.formats.hub import open_checkpoint

TOKENS = random_tokens(40)
EVERY_TYPE = [Type[name] for name in ("F32", "F16", "BF16", *ggml.FORMATS)]


def assert_same_logits(path, reference, **options):
    logits = tw.llm.load(path, weights="fp32", **options).logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(reference, TOKENS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "rope_theta": 500.0}),
        ("mistral", {"sliding_window": 9}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_a_converted_model_gives_the_logits_of_transformers(tmp_path, model_type, settings):
    settings = {"num_hidden_layers": 1, "norm_topk_prob": True, **settings}
    reference = reference_model(save_decoder(tmp_path, model_type, **settings))
    assert_same_logits(write(tmp_path / "a.gguf", *convert(reference, [Type.Q8_0])), reference)


@pytest.mark.slow
def test_gemma_gets_its_norms_its_windows_and_its_two_ropes(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    settings = {"head_dim": 32, "query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0}
    settings |= {"num_hidden_layers": 6, "sliding_window": 9, "rope_parameters": ropes}
    reference = reference_model(save_decoder(tmp_path, "gemma3_text", **settings))
    metadata, tensors = convert(reference)
    metadata |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    assert_same_logits(write(tmp_path / "a.gguf", metadata, tensors), reference)


def test_gpt2_is_transposed_whether_or_not_it_is_quantized(tmp_path):
    reference = reference_model(save_gpt2(tmp_path, n_layer=1))
    converted = convert(reference, [Type.F16, Type.Q4_0])
    assert_same_logits(write(tmp_path / "a.gguf", *converted), reference)


def test_llama_3_scaling_is_read_from_its_tensor(tmp_path):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0, "rope_theta": 1e4}
    rope = {"rope_type": "llama3", "original_max_position_embeddings": 64, **bands}
    reference = reference_model(save_llama(tmp_path, num_hidden_layers=1, rope_parameters=rope))
    metadata, tensors = convert(reference)
    divisors = 1e4 ** (-torch.arange(8) / 8) / reference.model.rotary_emb.inv_freq
    tensors["rope_freqs.weight"] = vector(divisors)
    assert_same_logits(write(tmp_path / "a.gguf", metadata, tensors), reference)


def test_yarn_is_read_from_its_keys(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    rope["beta_fast"] = 4.0
    reference = reference_model(save_llama(tmp_path, num_hidden_layers=1, rope_parameters=rope))
    metadata, tensors = convert(reference)
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 256, "yarn_beta_fast": 4.0}
    metadata |= {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    assert_same_logits(write(tmp_path / "a.gguf", metadata, tensors), reference)


@pytest.mark.parametrize(("original", "context"), [(64, None), (32, 64)])
def test_phi_takes_its_short_or_its_long_factors(tmp_path, original, context):
    short, long = [1, 1.5, 2, 2.5, 3, 3.5], [2, 3, 5, 7, 11, 13]
    rope = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    settings = {"original_max_position_embeddings": original, "partial_rotary_factor": 0.75}
    save_decoder(tmp_path, "phi3", num_hidden_layers=1, rope_parameters=rope, **settings)
    metadata, tensors = convert(reference := reference_model(tmp_path), [Type.Q5_1])
    metadata |= {
        "phi3.rope.dimension_count": 12,
        "phi3.rope.scaling.original_context_length": original,
        "phi3.rope.scaling.attn_factor": math.sqrt(1 + math.log(1024 / original, original)),
        "phi3.attention.sliding_window": 0,
    }
    tensors |= {
        "rope_factors_short.weight": vector(short),
        "rope_factors_long.weight": vector(long),
    }
    assert_same_logits(write(tmp_path / "a.gguf", metadata, tensors), reference, context=context)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A model with a matrix of each type, and transformers' model with the same values."""
    folder = tmp_path_factory.mktemp("mixed")
    reference = reference_model(save_llama(folder, hidden_size=256, intermediate_size=256))
    metadata, tensors = convert(reference, EVERY_TYPE[::-1])
    return write(folder / "a.gguf", metadata | byte_vocabulary(folder), tensors), reference


def test_every_type_is_read_with_its_values_unchanged(mixed):
    path, reference = mixed
    tensors, expected = open_checkpoint(path).tensors(), reference.state_dict()
    assert tensors.keys() == expected.keys()
    assert len({x.dtype for x in tensors.values()}) == len(EVERY_TYPE)
    for key, x in tensors.items():
        data = np.frombuffer(x.read(), np.uint8)
        values = (
            dequantize(data, x.dtype, x.shape) if isinstance(x.dtype, Quantized) else x.values()
        )
        np.testing.assert_array_equal(values.astype(np.float32), expected[key], key)


@pytest.mark.slow
def test_a_file_runs_in_its_own_types_with_its_own_tokenizer(mixed):
    path, reference = mixed
    model = tw.llm.load(path)
    assert model.weight_bytes < 1.15 * path.stat().st_size
    assert mean_kl(reference_logits(reference, TOKENS), model.logits(TOKENS)) < 0.005
    assert model.end_tokens == {END}
    chat = model.generate([{"role": "user", "content": "é"}], max_tokens=4, temperature=0)
    ids = model.tokenizer.encode("user: é</s>assistant:")
    assert (ids.count(START), ids.count(END)) == (1, 1)
    assert chat.token_ids == model.generate(ids, max_tokens=4, temperature=0).token_ids


def test_a_warm_start_does_not_import_the_library(mixed):
    open_checkpoint(mixed[0]).tensors()
    script = (
        "import sys; from tilework.formats.hub import open_checkpoint; "
        "open_checkpoint(sys.argv[1]).tensors(); assert 'gguf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, mixed[0]], check=True)


def test_a_changed_file_is_read_again(tmp_path):
    for context in (64, 4096):
        padding = {"general.name": "x" * context}
        path = save_smallest(tmp_path / "a.gguf", {"llama.context_length": context, **padding})
        assert open_checkpoint(path).config(dict)["max_position_embeddings"] == context


def test_sampling_settings_become_the_generation_config(tmp_path):
    sampling = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    checkpoint = open_checkpoint(save_smallest(tmp_path / "a.gguf", sampling))
    expected = {"do_sample": True, "temperature": 0.7, "top_k": 20}
    assert checkpoint.json("generation_config.json", dict) == expected


@pytest.fixture
def parts(tmp_path):
    others = {"output_norm.weight": vector(range(32)), "output.weight": vector(np.ones((1, 32)))}
    save_smallest(tmp_path / "a.gguf", tensors=others, split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def test_a_split_model_is_found_from_any_part_or_from_its_folder(parts, tmp_path):
    for name in (parts[0], parts[2], tmp_path):
        tensors = open_checkpoint(name).tensors()
        assert [x.path for x in tensors.values()] == parts
        assert tensors["model.norm.weight"].values().tolist() == list(range(32))


def test_a_part_that_is_missing_renamed_or_foreign_is_named(parts, tmp_path):
    alone = parts[1].rename(tmp_path / "b.gguf")
    with pytest.raises(NotFoundError, match=parts[1].name):
        open_checkpoint(parts[0]).tensors()
    with pytest.raises(FormatError, match="one of 3 parts"):
        open_checkpoint(alone).tensors()
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(FormatError, match=parts[1].name):
        open_checkpoint(parts[0]).tensors()


def test_a_folder_of_several_models_needs_a_choice(tmp_path):
    for name in ("m-Q4_0", "m-Q4_0_4_4", "m.f16", "m-BF16", "mmproj-m-F16"):
        save_smallest(tmp_path / f"{name}.gguf")
    for tag, name in [("q4_0", "m-Q4_0"), ("F16", "m.f16"), ("m-BF16.gguf", "m-BF16")]:
        assert open_checkpoint(f"{tmp_path}:{tag}").weight_names() == [f"{name}.gguf"]
    with pytest.raises(ArgumentError, match=r"several.*m-BF16"):
        open_checkpoint(tmp_path)
    with pytest.raises(NotFoundError, match=r"Q8_0.*m-BF16"):
        open_checkpoint(f"{tmp_path}:Q8_0")


def test_a_file_without_the_suffix_is_known_by_its_start(tmp_path):
    assert open_checkpoint(save_smallest(tmp_path / "sha256-0123")).tensors()


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "mamba"),
        ("general.type", "adapter", "adapter"),
        ("llama.expert_count", 8, "expert_count"),
        ("llama.attention.causal", False, "causal"),
        ("llama.attention.scale", 0.5, "attention.scale"),
        ("llama.attention.head_count_kv", [1, 2], "head_count_kv"),
        ("llama.attention.value_length", 8, "different lengths"),
        ("llama.rope.dimension_count", 8, "dimension_count"),
        ("llama.rope.scaling.type", "spiral", "spiral"),
        ("llama.rope.scaling.attn_factor", 2.0, "attn_factor"),
        ("prism.hadamard.version", 1, "hadamard"),
        ("tokenizer.ggml.model", "t5", "t5"),
    ],
)
def test_metadata_that_would_change_the_result_is_refused(tmp_path, key, value, cause):
    with pytest.raises(UnsupportedError, match=cause):
        tw.llm.load(save_smallest(tmp_path / "a.gguf", {key: value}))


def test_metadata_that_changes_nothing_is_let_through(tmp_path):
    metadata = {
        "llama.attention.causal": True,
        "llama.expert_count": 0,
        "llama.vision.block_count": 27,
        "someone.made_on": "Monday",
    }
    assert open_checkpoint(save_smallest(tmp_path / "a.gguf", metadata)).tensors()


@pytest.mark.parametrize("name", ["output.bias", "blk.0.attn_q_norm.weight", "blk.1.ffn_up.weight"])
def test_a_tensor_that_the_model_would_not_use_is_refused(tmp_path, name):
    with pytest.raises(UnsupportedError, match=name):
        tw.llm.load(save_smallest(tmp_path / "a.gguf", tensors={name: vector([1])}))


def test_another_type_is_refused_by_name(tmp_path):
    tensors = {"output.weight": (np.zeros((1, 110), np.uint8), Type.Q3_K)}
    path = save_smallest(tmp_path / "a.gguf", tensors=tensors)
    with pytest.raises(UnsupportedError, match=r"output\.weight.*Q3_K"):
        tw.llm.load(path)
    listed = np.array([256, 1], "<u8").tobytes()
    path.write_bytes(
        path.read_bytes().replace(listed + bytes([Type.Q3_K]), listed + b"\xc8") + b" "
    )
    with pytest.raises(UnsupportedError, match="type 200"):
        tw.llm.load(path)


def test_a_big_endian_file_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="big-endian"):
        tw.llm.load(save_smallest(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG))


LISTS = {"general.tags": ["one", "two"], "general.numbers": [1, 2, 3]}


def test_a_file_cut_anywhere_is_an_error(tmp_path):
    data = (path := save_smallest(tmp_path / "a.gguf", LISTS)).read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(FormatError, match=r"a\.gguf is damaged or cut short"):
            open_checkpoint(path).tensors()


@pytest.mark.filterwarnings("error")
def test_damage_to_any_byte_gives_a_clear_error_or_none(tmp_path):
    data = save_smallest(tmp_path / "a.gguf", LISTS).read_bytes()
    for place in range(len(data) - 128):
        path = tmp_path / f"{place}.gguf"
        path.write_bytes(data[:place] + bytes([data[place] ^ 0xFF]) + data[place + 1 :])
        try:
            open_checkpoint(path).tensors()
        except (FormatError, UnsupportedError) as error:
            assert path.name in str(error)
