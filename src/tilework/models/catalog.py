"""From a checkpoint to the model that it describes, checked against the tensors that it holds."""

import os
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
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
from tilework.models.encoder import Encoder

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


@cache
def architectures(base: type[Architecture]) -> dict[str, Any]:
    """By `model_type`, the subclasses of `base` that this package's files define."""
    modules = pkgutil.iter_modules([os.path.dirname(__file__)], f"{__package__}.")
    members = (x for module in modules for x in vars(import_module(module.name)).values())
    classes = [x for x in members if isinstance(x, type) and issubclass(x, base)]
    return {kind: x for x in classes for kind in vars(x).get("model_types", ())}


def build_model(
    checkpoint: Checkpoint, *, extended: bool = False, untie: bool = False
) -> LanguageModel:
    """The model that the config describes, with no weights yet."""
    settings = checkpoint.config(dict)
    kind = str(settings.get("model_type"))
    if kind in architectures(Encoder):
        raise UnsupportedError(
            f"The model is an encoder ({kind!r}), which embeds texts and generates none. "
            "Load it with `tw.llm.load_embedder`."
        )
    architecture: type[LanguageModel] = _choose(architectures(LanguageModel), kind)
    config = checkpoint.config(architecture.config_type)
    _refuse_unread(settings, config)
    config.tie_word_embeddings &= not untie
    return architecture(config, extended=extended)


def build_encoder(checkpoint: Checkpoint) -> Encoder:
    """As `build_model`, for a model that embeds texts."""
    settings = checkpoint.config(dict)
    kind = str(settings.get("model_type"))
    if kind in architectures(LanguageModel):
        raise UnsupportedError(
            f"The model is a decoder ({kind!r}). Load it with `tw.llm.load` to generate text, or "
            f"embed with a model whose model_type is one of {', '.join(architectures(Encoder))}."
        )
    architecture: type[Encoder] = _choose(architectures(Encoder), kind)
    refuse_settings(settings, _NEUTRAL_FOR_ENCODERS, "The model's config")
    return architecture(checkpoint.config(architecture.config_type))


def _choose(kinds: Mapping[str, Any], kind: str) -> Any:
    if kind not in kinds:
        raise UnsupportedError(
            f"The model's architecture is {kind!r}, which is not supported. "
            f"Choose a model whose model_type is one of {', '.join(kinds)}."
        )
    return kinds[kind]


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
