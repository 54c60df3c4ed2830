"""GGUF files for tests, written by the gguf library in the conventions of llama.cpp's converter."""

import json

import gguf
import numpy as np
import torch
from checkpoints import END, START, TEMPLATE

Type, Token = gguf.GGMLQuantizationType, gguf.TokenType

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
# The library cannot make these, so they get random bytes with FP16 scales at these offsets.
SCALE_OFFSETS = {Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,), Type.IQ4_NL: (0,)}


def encode(values, type, random):
    if type not in SCALE_OFFSETS:
        return gguf.quantize(values, type)
    group, size = gguf.GGML_QUANT_SIZES[type]
    blocks = random.integers(256, size=(values.size // group, size), dtype=np.uint8)
    scale = {Type.IQ4_NL: 1e-3, Type.Q4_K: 2e-4}.get(type, 5e-5)
    for offset in SCALE_OFFSETS[type]:
        scales = random.uniform(scale, 2 * scale, (len(blocks), 1)) * (8 if offset == 2 else 1)
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


@torch.no_grad()
def convert(model, types=(Type.F32,)):
    """Metadata and tensors. The matrices take `types` in turn, and the model gets their values."""
    config, random = model.config, np.random.default_rng(0)
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    architecture = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors, matrices = {}, 0
    for key, x in _parameters(model):
        x = x.T if name == "gpt2" and ".h." in key and x.ndim == 2 else x
        type = Type.F32
        if x.ndim > 1 and not key.endswith(("mlp.gate.weight", "wpe.weight")):
            type, matrices = types[matrices % len(types)], matrices + 1
        data = encode(x.contiguous().numpy().copy(), type, random)
        x.copy_(torch.from_numpy(gguf.dequantize(data, type)))
        if name == "llama" and (".q_proj." in key or ".k_proj." in key):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        if name == "gemma3" and key.endswith("norm.weight"):
            data = data + 1
        tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = data, type
    settings = {f"{name}.{key}": value for key, value in _settings(config).items() if value}
    return {"general.architecture": name, **settings}, tensors


def _parameters(model):
    for key, x in model.named_parameters():
        if key.endswith("experts.gate_up_proj"):
            for half, part in zip(("gate", "up"), x.chunk(2, dim=1), strict=True):
                yield f"{key.replace('gate_up', half)}.weight", part
        else:
            yield f"{key}.weight" if key.endswith("experts.down_proj") else key, x


def _settings(config):
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        settings["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
        return settings | {"feed_forward_length": 4 * config.hidden_size}
    rope = config.rope_parameters
    return (
        settings
        | {
            key: getattr(config, name, None)
            for key, name in {
                "feed_forward_length": "intermediate_size",
                "attention.head_count_kv": "num_key_value_heads",
                "attention.key_length": "head_dim",
                "attention.value_length": "head_dim",
                "attention.layer_norm_rms_epsilon": "rms_norm_eps",
                "attention.sliding_window": "sliding_window",
                "final_logit_softcapping": "final_logit_softcapping",
                "expert_count": "num_experts",
                "expert_used_count": "num_experts_per_tok",
                "expert_feed_forward_length": "moe_intermediate_size",
            }.items()
        }
        | {"rope.freq_base": float(rope.get("full_attention", rope)["rope_theta"])}
    )


def byte_vocabulary(folder):
    """The metadata for the tokenizer that `checkpoints.save_tokenizer` makes."""
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*sorted(ids, key=ids.get), "<s>", "</s>", "<pad>"],
        "tokenizer.ggml.token_type": [Token.NORMAL.value] * 256 + [Token.CONTROL.value] * 3,
        "tokenizer.ggml.bos_token_id": START,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    }


def write(path, metadata, tensors, **options):
    """A key that is given as `...` is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vector(values):
    return np.asarray(values, np.float32), Type.F32


def save_smallest(path, metadata=(), tensors=(), **options):
    """A Llama's settings and one tensor, which are enough to read a file and not to run it."""
    settings = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 64,
        "llama.embedding_length": 32,
        "llama.feed_forward_length": 32,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    embedding = {"token_embd.weight": vector(np.ones((1, 32)))}
    return write(path, settings | dict(metadata), embedding | dict(tensors), **options)
