"""Whatever is done to a model's files, it runs or is refused with a clear error."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
import tokenizers
from fuzzing import VALUES, campaign, damaged_bytes, damaged_tree

import tilework as tw
from tilework.errors import FormatError, NotFoundError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.hub import open_checkpoint
from tilework.formats.pipeline import read_pipeline
from tilework.llm.chat import read_chat_template
from tilework.llm.conversation import Chat
from tilework.llm.embedding.tokenizer import TextTokenizer
from tilework.llm.options import read_defaults
from tilework.llm.tokenizer import Tokenizer
from tilework.models import build_model, read_model
from tilework.models.sentences import SentenceModel
from tilework.models.sources import read_tensor

ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
MESSAGES = [{"role": "user", "content": "Café </s> 東京"}]
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8, "mscale": 1.0, "mscale_all_dim": 1.0}
BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
CONFIGS = {
    "llama": SIZES | {"rope_scaling": BANDS, "rope_theta": 1e4, "rms_norm_eps": 1e-5},
    "qwen3_moe": SIZES
    | {"rope_scaling": YARN, "rope_theta": 1e4, "num_experts": 2, "num_experts_per_tok": 1}
    | {"moe_intermediate_size": 32, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "gemma3_text": SIZES
    | {"sliding_window": 8, "layer_types": ["sliding_attention"], "query_pre_attn_scalar": 16},
    "phi3": SIZES
    | {"rope_scaling": LONG, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 64},
    "gpt2": {"vocab_size": 258, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128},
}
UP = "model.layers.0.mlp.up_proj"
NAMES = ["F32", "BF16", "U8", "I32", "F4", "F8_E4M3", "BOOL", "llama", "gpt2", "bert", "\ud800"]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def noise(*shape):
    return tw.asarray(np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32))


def weights_of(model):
    parameters = model.named_parameters().items()
    sources = (model.saved_as(name, x.shape) for name, x in parameters)
    return {
        key: noise(*source.shape[:: -1 if source.is_transposed else 1])
        for source in sources
        for key in source.keys
    }


def save_texts(folder, config):
    write_json(folder / "config.json", config)
    vocabulary = {letter: index for index, letter in enumerate(ALPHABET)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(" +"), " ")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteLevel(), tokenizers.decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "model_max_length": 64, "do_lower_case": False}
    write_json(folder / "tokenizer_config.json", settings)


def save_decoder(folder, kind="llama"):
    save_texts(folder, CONFIGS[kind] | {"model_type": kind})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    sampling = {"eos_token_id": [257], "do_sample": True, "top_k": 5, "suppress_tokens": [3]}
    write_json(folder / "generation_config.json", sampling)
    tw.save(folder / "model.safetensors", weights_of(build_model(Checkpoint(folder))))
    return folder


def save_shards(folder):
    tensors = tw.load(save_decoder(folder) / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {key: f"{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for name in set(places.values()):
        tw.save(folder / name, {key: x for key, x in tensors.items() if places[key] == name})
    write_json(folder / "model.safetensors.index.json", {"weight_map": places})
    return folder


def save_quantized(folder):
    """One matrix as Tilework saves it, and one as compressed-tensors does."""
    tensors = tw.load(save_decoder(folder) / "model.safetensors")
    gate = "model.layers.0.mlp.gate_proj.weight"
    tensors[gate] = tw.quantize(tensors[gate], tw.dtypes.INT4_BLOCKS)
    del tensors[f"{UP}.weight"]
    parts = {
        "packed": np.arange(128, dtype=np.int32).reshape(32, 4),
        "scale": np.ones((32, 1), np.float32),
        "zero_point": np.ones((4, 1), np.int32),
        "shape": np.array([32, 32]),
    }
    tensors |= {f"{UP}.weight_{name}": tw.asarray(x) for name, x in parts.items()}
    tw.save(folder / "model.safetensors", tensors)
    groups = {"a": {"weights": {"num_bits": 4, "symmetric": False, "group_size": 32}}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
    config = Checkpoint(folder).config(dict) | {"quantization_config": scheme}
    write_json(folder / "config.json", config)
    return folder


def save_adapter(folder):
    base = save_decoder(folder.with_name("base"))
    settings = {"lora_alpha": 4, "use_rslora": True, "alpha_pattern": {"up_proj": 2}}
    write_json(folder / "adapter_config.json", settings | {"base_model_name_or_path": str(base)})
    halves = {"A": noise(2, 32), "B": noise(32, 2)}
    tensors = {f"base_model.model.{UP}.lora_{half}.weight": x for half, x in halves.items()}
    tw.save(folder / "adapter_model.safetensors", tensors)
    return folder


def save_embedder(folder, kind="roberta"):
    save_texts(folder, SIZES | {"model_type": kind, "pad_token_id": 1, "layer_norm_eps": 1e-5})
    paths = {"Transformer": "", "Pooling": "1", "Dense": "2", "Normalize": "3"}
    modules = [{"type": f"sentence_transformers.{x}", "path": path} for x, path in paths.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 16, "do_lower_case": True})
    settings = {"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 4}
    write_json(folder / "config_sentence_transformers.json", settings)
    write_json(folder / "1/config.json", {"pooling_mode": ["mean"], "include_prompt": False})
    write_json(folder / "2/config.json", {"in_features": 32, "out_features": 8})
    model = SentenceModel(read_pipeline(Checkpoint(folder)))
    tw.save(folder / "model.safetensors", weights_of(model.encoder))
    tw.save(folder / "2/model.safetensors", weights_of(model.steps[0]))
    return folder


def damage_tensors(data, rng):
    """A header that is damaged, or one that is sound and gives a tensor another shape or type."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    metadata, choice = header.get("__metadata__"), rng.random()
    if choice < 0.2:
        return damaged_bytes(data, rng, end)
    if choice < 0.4 and metadata:
        metadata["tilework"] = json.dumps(damaged_tree(json.loads(metadata["tilework"]), rng))
    elif choice < 0.7:
        entry = rng.choice([x for x in header.values() if x is not metadata])
        start, stop = entry["data_offsets"]
        entry["dtype"], bits = rng.choice([("U8", 8), ("F4", 4), ("I32", 32), ("F32", 32)])
        count = (stop - start) * 8 // bits
        entry["shape"] = rng.choice([entry["shape"], [count], [1, count], [count, 1, 1]])
    else:
        header = damaged_tree(header, rng, VALUES + NAMES)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def damage(path, rng):
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        return damage_tensors(data, rng)
    if path.suffix != ".json" or rng.random() < 0.1:
        return damaged_bytes(data, rng)
    return json.dumps(damaged_tree(json.loads(data), rng, VALUES + NAMES)).encode()


def read_decoder(name):
    """All that a load reads, short of compiling."""
    checkpoint = open_checkpoint(name)
    checkpoint.identity(), checkpoint.end_tokens(), read_defaults(checkpoint)
    tokenizer = Tokenizer(checkpoint, template := read_chat_template(checkpoint))
    tokenizer.decode(tokenizer.encode("Café 東京")), tokenizer.decode([220])
    if template:
        Chat(template, tokenizer).encode(MESSAGES, {})
    for stored in read_model(checkpoint)[1].values():
        read_tensor(stored)


def run_decoder(name):
    tw.llm.load(name, threads=1).generate(MESSAGES, max_tokens=2)


def read_embedder(name):
    model = SentenceModel(pipeline := read_pipeline(open_checkpoint(name)))
    pipeline.identity(), model.stored()
    TextTokenizer(pipeline, model.encoder.context).encode("Café 東京 " * 50)


def run_embedder(name):
    tw.llm.load_embedder(name, threads=1).embed(["Café 東京 " * 50, ""])


def assert_survives(folder, use, count):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    # Most of what can go wrong is in a config.
    files += [path for path in files if path.name in ("config.json", "tokenizer.json")] * 2

    def attempt(rng):
        path = rng.choice(files)
        # A copy, since a crash leaves no time to repair the file.
        copy = shutil.copytree(folder, folder.with_name(f"copy{rng.getrandbits(64)}"))
        (copy / path.relative_to(folder)).write_bytes(damage(path, rng))
        try:
            use(copy)
        finally:
            shutil.rmtree(copy)

    use(folder)
    outcome = campaign(attempt, range(count), seconds=20)
    print(outcome)
    assert not outcome.faults and outcome.accepted and outcome.refused


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A damaged adapter may name a model on the hub."""

    def refuse(name, *arguments):
        raise NotFoundError(f"There is no {name}.")

    monkeypatch.setattr("tilework.formats.hub._download", refuse)


@pytest.mark.parametrize("kind", CONFIGS)
def test_fuzzed_decoders_are_read_or_refused(tmp_path, kind):
    assert_survives(save_decoder(tmp_path / "model", kind), read_decoder, 30)


@pytest.mark.parametrize("save", [save_shards, save_quantized, save_adapter])
def test_fuzzed_layouts_are_read_or_refused(tmp_path, save):
    assert_survives(save(tmp_path / "model"), read_decoder, 40)


@pytest.mark.parametrize("kind", ["roberta", "mpnet"])
def test_fuzzed_embedders_are_read_or_refused(tmp_path, kind):
    assert_survives(save_embedder(tmp_path / "model", kind), read_embedder, 40)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "run"), [(save_quantized, run_decoder), (save_embedder, run_embedder)]
)
def test_fuzzed_models_run_or_are_refused(tmp_path, save, run):
    assert_survives(save(tmp_path / "model"), run, 12)


def test_fuzzed_tensor_files_load_or_are_refused(tmp_path):
    tensors = {"a": tw.quantize(noise(2, 32), tw.dtypes.NVFP4), "b": noise(0, 3), "c": noise(3)}
    tw.save(path := tmp_path / "file", tensors)
    original = path.read_bytes()

    def attempt(rng):
        path.unlink()
        path.write_bytes(damage_tensors(original, rng))
        for x in tw.load(path).values():
            x.numpy()

    outcome = campaign(attempt, range(200))
    print(outcome)
    assert not outcome.faults and outcome.accepted and outcome.refused


def gguf_bytes(metadata, tensors):
    """Unlike the library, it writes any value. A tensor is its type, its offset and its sizes."""

    def encoded(value):
        match value:
            case str():
                data = value.encode(errors="surrogatepass")
                return 8, struct.pack("<Q", len(data)) + data
            case bool():
                return 7, bytes([value])
            case int():
                return (4, struct.pack("<I", value)) if 0 <= value < 2**32 else (11, word(value))
            case float():
                return 12, struct.pack("<d", value)
        items = [encoded(item) for item in value or ()]
        start = struct.pack("<IQ", items[0][0] if items else 4, len(items))
        return 9, start + b"".join(data for _, data in items)

    def word(value, size=8):
        return ((value if isinstance(value, int) else 0) % 256**size).to_bytes(size, "little")

    data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, (kind, value) in zip(metadata, map(encoded, metadata.values()), strict=True):
        data += encoded(key)[1] + word(kind, 4) + value
    for name, entry in tensors.items():
        kind, offset, *sizes = entry if isinstance(entry, list) and entry[1:] else (0, 0)
        data += encoded(name)[1] + word(len(sizes), 4) + b"".join(map(word, sizes))
        data += word(kind, 4) + word(offset)
    return data + bytes(-len(data) % 32)


def gguf_parts(architecture):
    settings = {
        "block_count": 1,
        "context_length": 128,
        "embedding_length": 32,
        "feed_forward_length": 32,
        "attention.head_count": 2,
        "attention.key_length": 16,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 8,
        "rope.scaling.factor": 2.0,
    }
    vocabulary = {"tokens": [*ALPHABET, "<s>", "</s>"], "token_type": [1] * 256 + [3, 3]}
    vocabulary |= {"bos_token_id": 256, "eos_token_id": 257}
    norms = ["attn_norm", "ffn_norm"]
    shapes = {"token_embd": [32, 258], "output_norm": [32]}
    if architecture == "llama":
        vocabulary |= {"model": "gpt2", "pre": "gpt-2", "merges": []}
        shapes["rope_freqs"] = [8]
    else:
        vocabulary |= {"model": "llama", "scores": [0.0] * 258}
        norms += ["post_attention_norm", "post_ffw_norm"]
        shapes |= {f"blk.0.attn_{x}_norm": [16] for x in "qk"}
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes |= {f"blk.0.{x}": [32] for x in norms} | {f"blk.0.{x}": [32, 32] for x in matrices}
    # Vectors are F32 and matrices are Q8_0, each with room for a wider type.
    tensors = {
        f"{name}.weight": [8 * (len(shape) - 1), index << 14, *shape]
        for index, (name, shape) in enumerate(shapes.items())
    }
    metadata = {
        "general.architecture": architecture,
        "general.alignment": 32,
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 5,
        "split.count": 1,
        "split.no": 0,
        "tokenizer.chat_template": TEMPLATE,
        **{f"{architecture}.{key}": value for key, value in settings.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()},
    }
    return metadata, tensors


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_fuzzed_gguf_files_are_read_or_refused(tmp_path, architecture):
    metadata, tensors = gguf_parts(architecture)
    weights, header = b"\x30" * (len(tensors) << 14), gguf_bytes(metadata, tensors)

    def attempt(rng):
        match rng.randrange(4):
            case 0:
                data = damaged_bytes(header + weights, rng, rng.choice([600, len(header)]))
            case 1:
                data = gguf_bytes(metadata, damaged_tree(tensors, rng)) + weights
            case _:
                data = gguf_bytes(damaged_tree(metadata, rng, VALUES + NAMES), tensors) + weights
        (path := tmp_path / f"{rng.getrandbits(64)}.gguf").write_bytes(data)
        try:
            read_decoder(path)
        finally:
            path.unlink()

    (tmp_path / "whole.gguf").write_bytes(header + weights)
    read_decoder(tmp_path / "whole.gguf")
    outcome = campaign(attempt, range(40))
    print(outcome)
    assert not outcome.faults and outcome.accepted and outcome.refused


def edit(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"num_hidden_layers": 10**9}),
        ("llama", {"head_dim": 2**30}),
        ("llama", {"head_dim": None, "hidden_size": 2**30}),
        ("llama", {"rope_theta": 1e-300}),
        ("llama", {"max_position_embeddings": 2**64}),
        ("gpt2", {"n_layer": 10**9}),
        ("qwen3_moe", {"num_experts": 10**9}),
        ("qwen3_moe", {"rope_theta": 1}),
    ],
)
def test_a_setting_that_no_model_could_have_is_refused_at_once(tmp_path, kind, changes):
    write_json(tmp_path / "config.json", CONFIGS[kind] | {"model_type": kind} | changes)
    assert campaign(lambda _: build_model(Checkpoint(tmp_path)), [0], seconds=2).refused


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("tokenizer_config.json", "model_max_length", np.nan), ("config.json", "pad_token_id", 500)],
)
def test_an_embedder_with_no_room_for_a_text_is_refused(tmp_path, name, key, value):
    edit(save_embedder(tmp_path) / name, **{key: value})
    with pytest.raises(FormatError, match=key):
        read_embedder(tmp_path)


@pytest.mark.parametrize("text", ["[" * 10**5, "9" * 10**5], ids=["deep", "digits"])
def test_json_that_python_cannot_hold_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(FormatError, match="not valid JSON"):
        Checkpoint(tmp_path).config(dict)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="It makes a pipe.")
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_pipe_in_place_of_a_file_is_not_waited_for(tmp_path, name):
    (save_decoder(tmp_path) / name).unlink()
    os.mkfifo(tmp_path / name)
    assert campaign(lambda _: read_decoder(tmp_path), [0]).refused


@pytest.mark.parametrize("key", ["(", "((.*)*)*x", "(.|.)" * 40 + "x"])
def test_an_adapter_s_pattern_that_is_wrong_or_endless_is_refused(tmp_path, key):
    folder = save_adapter(tmp_path / "model")
    edit(folder / "adapter_config.json", alpha_pattern={key: 2})
    assert campaign(lambda _: read_decoder(folder), [0], seconds=2).refused


def test_a_revision_is_no_way_out_of_the_hub_s_cache(tmp_path):
    folder = save_adapter(tmp_path / "model")
    settings = {"base_model_name_or_path": "owner/model", "revision": str(tmp_path / "base")}
    edit(folder / "adapter_config.json", **settings)
    with pytest.raises(NotFoundError, match="hub can have no"):
        open_checkpoint(folder)


def test_bytes_after_the_last_tensor_are_refused_as_the_format_asks(tmp_path):
    tw.save(tmp_path / "file", noise(2))
    with (tmp_path / "file").open("ab") as file:
        file.write(b"more")
    with pytest.raises(FormatError, match="last 4 bytes"):
        tw.load(tmp_path / "file")


def test_identity_follows_how_weights_are_quantized_and_how_text_is_split(tmp_path):
    checkpoint = Checkpoint(save_quantized(tmp_path))
    model, text = checkpoint.identity(), checkpoint.tokenizer_identity()
    scheme = checkpoint.json("config.json", dict)["quantization_config"]
    scheme["config_groups"]["a"]["weights"]["symmetric"] = True
    edit(tmp_path / "config.json", quantization_config=scheme)
    assert checkpoint.identity() != model and checkpoint.tokenizer_identity() == text
    edit(tmp_path / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert checkpoint.tokenizer_identity() != text
