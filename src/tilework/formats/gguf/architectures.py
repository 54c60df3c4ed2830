"""GGUF's settings and tensor names in transformers' terms, with llama.cpp's defaults."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.formats.gguf.checkpoint import Entry
from tilework.formats.gguf.reader import Metadata, damaged

Config = dict[str, Any]
_Count = Annotated[int, msgspec.Meta(gt=0)]
# The divisors of RoPE's frequencies, by the name of their tensor.
Factors = Mapping[str, list[float]]

FACTOR_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# Keys that converters write, each with the value at which it does nothing.
_NEUTRAL = {
    "vocab_size": ...,
    "rope.scaling.finetuned": ...,
    "tensor_data_layout": ...,
    "use_parallel_residual": ...,
    "vision": ...,
    "mm": ...,
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
}
_YARN_RAMP = ("beta_fast", "beta_slow")
_LAYER = re.compile(r"(?<=^blk\.)[0-9]{1,9}")


def _decoder(keys: Metadata, entries: Mapping[str, Entry], factors: Factors) -> Config:
    hidden, heads = keys.take("embedding_length", _Count), keys.take("attention.head_count", _Count)
    width = keys.take("attention.key_length", _Count, hidden // heads or 1)
    if keys.take("attention.value_length", _Count, width) != width:
        raise keys.refusal("keys and values of different lengths")
    context = keys.take("context_length", _Count)
    # Each layer has tensors of its own, and some settings are spelled out for each.
    if (layers := keys.take("block_count", _Count)) > len(entries):
        raise damaged(keys.path, f"it has {layers:,} layers, and {len(entries):,} tensors")
    config = {
        "hidden_size": hidden,
        "intermediate_size": keys.take("feed_forward_length", _Count),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.take("attention.head_count_kv", _Count, heads),
        "head_dim": width,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", float),
        "max_position_embeddings": context,
        "rope_theta": keys.take("rope.freq_base", float, 10_000.0),
        "rope_scaling": _rope_scaling(keys, factors, context),
    }
    if (rotated := keys.take("rope.dimension_count", _Count, width)) != width:
        config["partial_rotary_factor"] = rotated / width
    if original := (config["rope_scaling"] or {}).get("original_max_position_embeddings"):
        config["original_max_position_embeddings"] = original
    for setting, name in (("attention_bias", "attn_output"), ("mlp_bias", "ffn_down")):
        if f"blk.0.{name}.bias" in entries:
            config[setting] = True
    return config


def _rope_scaling(keys: Metadata, factors: Factors, context: int) -> Config | None:
    kind = keys.take("rope.scaling.type", str, "linear")
    factor = keys.take("rope.scaling.factor", float, keys.take("rope.scale_linear", float, 0)) or 1
    factor = 1 if kind == "none" else factor
    attention = keys.take("rope.scaling.attn_factor", float, 1.0)
    original = keys.take("rope.scaling.original_context_length", _Count, context)
    from_original = {"original_max_position_embeddings": original}
    match kind, *map(factors.get, FACTOR_TENSORS):
        case "linear" | "none", divisors, None, None if attention == 1:
            stretch = [factor * divisor for divisor in divisors] if divisors else factor
            return None if stretch == 1 else {"rope_type": "linear", "factor": stretch}
        case "linear" | "longrope", None, list(short), list(long) if factor == 1:
            both = {"short_factor": short, "long_factor": long, "attention_factor": attention}
            return {"rope_type": "longrope", **both, **from_original}
        case "yarn", None, None, None if attention == 1:
            ramp = {x: keys.take(f"rope.scaling.yarn_{x}", float, None) for x in _YARN_RAMP}
            return {"rope_type": "yarn", "factor": factor, **ramp, **from_original}
    raise keys.refusal(f"{kind} RoPE scaling with an attn_factor of {attention} and {[*factors]}")


def _window(keys: Metadata) -> int | None:
    return keys.take("attention.sliding_window", int, 0) or None


def _llama(keys: Metadata, config: Config) -> Config:
    """Mistral is converted as a Llama."""
    if "partial_rotary_factor" in config:
        raise keys.refusal("a rope.dimension_count that is not a whole head")
    window = _window(keys)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _qwen3_moe(keys: Metadata, config: Config) -> Config:
    used = keys.take("expert_used_count", _Count)
    inner = keys.take("expert_feed_forward_length", _Count, config["intermediate_size"] // used)
    return {
        "num_experts": keys.take("expert_count", _Count),
        "num_experts_per_tok": used,
        "moe_intermediate_size": inner,
        "norm_topk_prob": True,
    }


def _gemma3(keys: Metadata, config: Config) -> Config:
    layers, window = config["num_hidden_layers"], _window(keys)
    sliding = keys.take("attention.sliding_window_pattern", _Count | list[bool], 6)
    if isinstance(sliding, int):
        sliding = [(layer + 1) % sliding != 0 for layer in range(layers)]
    # No key holds the scale of the scores. Only the 27B model, of 62 layers, has one of its own.
    share = config["hidden_size"] // config["num_attention_heads"]
    return {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [f"{'sliding' if window and x else 'full'}_attention" for x in sliding],
        "rope_local_base_freq": keys.take("rope.freq_base_swa", float, 10_000.0),
        "query_pre_attn_scalar": share if layers == 62 else config["head_dim"],
        "final_logit_softcapping": keys.take("final_logit_softcapping", float, 0) or None,
    }


def _gpt2(keys: Metadata) -> Config:
    return {
        "n_embd": keys.take("embedding_length", _Count),
        "n_inner": keys.take("feed_forward_length", _Count),
        "n_layer": keys.take("block_count", _Count),
        "n_head": keys.take("attention.head_count", _Count),
        "n_positions": keys.take("context_length", _Count),
        "layer_norm_epsilon": keys.take("attention.layer_norm_epsilon", float),
    }


def _names(part: str, prefix: str, **names: str) -> dict[str, str]:
    """GGUF's names of some tensors, to transformers'. `#` stands for a layer's number."""
    start = "blk.#." if "#" in prefix else ""
    return {f"{start}{name}.{part}": f"{prefix}{key}.{part}" for name, key in names.items()}


def _in_layer(part: str = "weight", /, **names: str) -> dict[str, str]:
    return _names(part, "model.layers.#.", **names)


_QKV = {f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"}
_OUTPUT = {"attn_output": "self_attn.o_proj"}
_MLP = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_HEAD = _names("weight", "", output="lm_head")
_COMMON = {
    **_HEAD,
    **_names("weight", "model.", token_embd="embed_tokens", output_norm="norm"),
    **_in_layer(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm", **_OUTPUT),
}
_DENSE = _COMMON | _in_layer(**_QKV, **_MLP)
_HEAD_NORMS = _in_layer(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_EXPERTS = _in_layer(
    ffn_gate_inp="mlp.gate",
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "down")},
)
_GEMMA_NORMS = _in_layer(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_PHI_MATRICES = _in_layer(
    attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj", ffn_down="mlp.down_proj"
)
_GPT2_LAYER = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_GPT2 = {
    **_HEAD,
    **_names("weight", "transformer.", token_embd="wte", position_embd="wpe", output_norm="ln_f"),
    **_names("bias", "transformer.", output_norm="ln_f"),
    **_names("weight", "transformer.h.#.", **_GPT2_LAYER),
    **_names("bias", "transformer.h.#.", **_GPT2_LAYER),
}


@dataclass(frozen=True)
class _Architecture:
    model_type: str
    # Every tensor that it may have.
    names: Mapping[str, str]
    # Its settings beyond those that all the decoders share, which it is given.
    settings: Callable[[Metadata, Config], Config] = lambda keys, config: {}


_ARCHITECTURES = {
    "llama": _Architecture("llama", _DENSE | _in_layer("bias", **_QKV, **_OUTPUT, **_MLP), _llama),
    "qwen2": _Architecture("qwen2", _DENSE | _in_layer("bias", **_QKV)),
    "qwen3": _Architecture("qwen3", _DENSE | _HEAD_NORMS),
    "qwen3moe": _Architecture(
        "qwen3_moe", _COMMON | _in_layer(**_QKV) | _HEAD_NORMS | _EXPERTS, _qwen3_moe
    ),
    "gemma3": _Architecture("gemma3_text", _DENSE | _HEAD_NORMS | _GEMMA_NORMS, _gemma3),
    "phi3": _Architecture(
        "phi3", _COMMON | _PHI_MATRICES, lambda keys, config: {"sliding_window": _window(keys)}
    ),
    "gpt2": _Architecture("gpt2", _GPT2, lambda keys, config: _gpt2(keys)),
}


def read_architecture(
    name: str, metadata: Metadata, entries: Mapping[str, Entry], factors: Factors
) -> tuple[Config, dict[str, Entry]]:
    """The config, and the tensors by transformers' keys."""
    if (architecture := _ARCHITECTURES.get(name)) is None:
        raise UnsupportedError(
            f"The architecture of {metadata.path} is {name!r}, which is not supported. "
            f"Choose a GGUF file of one of {', '.join(_ARCHITECTURES)}."
        )
    if (embedding := entries.get("token_embd.weight")) is None:
        raise damaged(metadata.path, "it lacks token_embd.weight")
    keys = metadata.under(f"{name}.")
    config = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        **({} if name == "gpt2" else _decoder(keys, entries, factors)),
    }
    config |= architecture.settings(keys, config)
    keys.refuse_the_rest(_NEUTRAL)

    layers = config.get("num_hidden_layers") or config["n_layer"]
    tensors = {}
    for entry in entries.values():
        layer = match[0] if (match := _LAYER.search(entry.name)) else "0"
        key = architecture.names.get(_LAYER.sub("#", entry.name))
        if key is None or int(layer) >= layers:
            raise metadata.refusal(f"a tensor {entry.name}")
        tensors[key.replace("#", layer)] = _with_conventions(entry, name, config, metadata)
    return config, tensors


def _with_conventions(entry: Entry, architecture: str, config: Config, metadata: Metadata) -> Entry:
    match architecture, entry.name.split("."):
        case "llama", [_, _, "attn_q" | "attn_k", _]:
            if (width := config["head_dim"]) % 2 or entry.shape[0] % width:
                raise damaged(metadata.path, f"{entry.name} does not divide into heads of {width}")
            return msgspec.structs.replace(entry, interleaved=width)
        case "gemma3", [*_, module, _] if module.endswith("norm"):
            return msgspec.structs.replace(entry, is_raised_by_one=True)
        # Blocks run along the inputs, so a quantized matrix is [outputs, inputs] from any source.
        case "gpt2", ["blk", *_] if len(entry.shape) == 2 and isinstance(entry.dtype, DType):
            return msgspec.structs.replace(entry, is_transposed=True)
    return entry
