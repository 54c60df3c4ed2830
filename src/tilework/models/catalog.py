"""From a checkpoint to the model that it describes, checked against the tensors that it holds."""

from collections.abc import Collection, Mapping
from typing import Any

from tilework.dtypes import DType
from tilework.errors import FormatError, UnsupportedError
from tilework.formats.adapters import Adaptation
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.stored import StoredTensor
from tilework.formats.text_files import refuse_settings
from tilework.ir import evaluate
from tilework.models import lora
from tilework.models.base import Architecture, LanguageModel
from tilework.models.bert import Bert
from tilework.models.distilbert import DistilBert
from tilework.models.encoder import Encoder
from tilework.models.gemma3 import Gemma3, MultimodalGemma3
from tilework.models.gpt2 import GPT2
from tilework.models.llama import Llama
from tilework.models.mistral import Mistral
from tilework.models.mpnet import MPNet
from tilework.models.phi3 import Phi3
from tilework.models.qwen2 import Qwen2
from tilework.models.qwen3 import Qwen3
from tilework.models.qwen3_moe import Qwen3Moe
from tilework.models.roberta import Roberta

ARCHITECTURES: dict[str, type[LanguageModel]] = {
    "llama": Llama,
    "gpt2": GPT2,
    "mistral": Mistral,
    "ministral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma3_text": Gemma3,
    "gemma3": MultimodalGemma3,
    "phi3": Phi3,
}
ENCODERS: dict[str, type[Encoder]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "distilbert": DistilBert,
    "mpnet": MPNet,
}

# Settings that not every architecture implements, each with the value at which it does nothing.
_NEUTRAL = {
    "quantization_config": None,
    "sliding_window": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
}
_NEUTRAL_FOR_ENCODERS = {
    "quantization_config": None,
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
}
_FLOAT_TYPES = (DType.FP32, DType.FP16, DType.BF16)


def build_model(
    checkpoint: Checkpoint, *, extended: bool = False, untie: bool = False
) -> LanguageModel:
    """The model that the config describes, with no weights yet."""
    settings = checkpoint.config(dict)
    kind = str(settings.get("model_type"))
    if kind in ENCODERS:
        raise UnsupportedError(
            f"The model is an encoder ({kind!r}), which embeds texts and generates none. "
            "Load it with `tw.llm.load_embedder`."
        )
    _expect_among(ARCHITECTURES, kind)
    config = checkpoint.config(ARCHITECTURES[kind].config_type)
    _refuse_unread(settings, config)
    config.tie_word_embeddings &= not untie
    return ARCHITECTURES[kind](config, extended=extended)


def build_encoder(checkpoint: Checkpoint) -> Encoder:
    """As `build_model`, for a model that embeds texts."""
    settings = checkpoint.config(dict)
    kind = str(settings.get("model_type"))
    if kind in ARCHITECTURES:
        raise UnsupportedError(
            f"The model is a decoder ({kind!r}). Load it with `tw.llm.load` to generate text, or "
            f"embed with a model whose model_type is one of {', '.join(ENCODERS)}."
        )
    _expect_among(ENCODERS, kind)
    refuse_settings(settings, _NEUTRAL_FOR_ENCODERS, "The model's config")
    return ENCODERS[kind](checkpoint.config(ENCODERS[kind].config_type))


def _expect_among(kinds: Collection[str], kind: str) -> None:
    if kind not in kinds:
        raise UnsupportedError(
            f"The model's architecture is {kind!r}, which is not supported. "
            f"Choose a model whose model_type is one of {', '.join(kinds)}."
        )


def _refuse_unread(settings: Mapping[str, Any], config: object) -> None:
    if settings.get("use_sliding_window") is False:
        settings = {**settings, "sliding_window": None}
    unread = {name: value for name, value in _NEUTRAL.items() if not hasattr(config, name)}
    refuse_settings(settings, unread, "The model's config")
    if text := getattr(config, "text_config", None):
        _refuse_unread(settings.get("text_config", {}), text)


def read_model(
    checkpoint: Checkpoint, *, extended: bool = False
) -> tuple[LanguageModel, dict[str, StoredTensor]]:
    """The model, and what is stored for each of its parameters.

    A model that has a second set of RoPE factors for long contexts uses them if it is `extended`.
    """
    model, tensors = build_model(checkpoint, extended=extended), checkpoint.tensors()
    # As in transformers, an output layer that has values of its own overrides the config.
    if model.lm_head is None and (head := _look_up(model, tensors, "lm_head.weight")):
        embedding = _look_up(model, tensors, model.embedding_key)
        untie = embedding is not None and head.read() != embedding.read()
        model = build_model(checkpoint, extended=extended, untie=untie)
    if scaling := checkpoint.config(Adaptation).scaling:
        lora.adapt(model, lora.stored_ranks(model, tensors), scaling)
    return model, find_parameters(model, tensors)


def find_parameters(
    model: Architecture, tensors: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    stored = {}
    for name, parameter in model.named_parameters().items():
        shape = tuple(evaluate(size, {}) for size in parameter.shape)
        tensor = stored[name] = _find(model, tensors, name, shape)
        if isinstance(tensor.dtype, DType) and tensor.dtype not in _FLOAT_TYPES:
            raise UnsupportedError(
                f"{tensor.key} is stored as {tensor.dtype}, with no scales. Choose a checkpoint "
                f"that is quantized, or in one of {', '.join(map(str, _FLOAT_TYPES))}."
            )
    return stored


def _look_up(
    model: Architecture, tensors: Mapping[str, StoredTensor], key: str
) -> StoredTensor | None:
    return next((tensors[each] for each in model.spellings(key) if each in tensors), None)


def _find(
    model: Architecture, tensors: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...]
) -> StoredTensor:
    """The parameter, from the first of its sources that the checkpoint has."""
    missing, misfit = name, None
    for place, source in enumerate(model.sources(name, shape)):
        found = {key: _look_up(model, tensors, key) for key in source.keys}
        parts = [tensor for tensor in found.values() if tensor]
        if wrong := [tensor for tensor in parts if tensor.shape != source.shape_of(tensor)]:
            misfit = FormatError(
                f"{wrong[0].key} has shape {list(wrong[0].shape)} in {wrong[0].path}, but the "
                f"config asks for {list(source.shape_of(wrong[0]))}. "
                "Use the config that came with these weights."
            )
        elif len(parts) == len(found):
            return parts[0] if place == 0 else source.gather(parts, shape)
        else:
            missing = next(key for key, tensor in found.items() if not tensor)
    raise misfit or FormatError(
        f"The model's weights have no tensor {missing}. "
        "Check that they are whole, and that the config came with them."
    )
