"""From a checkpoint to the model that it describes, checked against the tensors that it holds."""

from collections.abc import Mapping

from tilework.dtypes import DType
from tilework.errors import FormatError, UnsupportedError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.safetensors import StoredTensor
from tilework.models.base import LanguageModel
from tilework.models.gpt2 import GPT2
from tilework.models.llama import Llama

ARCHITECTURES: dict[str, type[LanguageModel]] = {"llama": Llama, "gpt2": GPT2}

# Settings that no architecture here implements, each with the value at which it does nothing.
_NEUTRAL = {
    "quantization_config": None,
    "sliding_window": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
}
_STORED_TYPES = (DType.FP32, DType.FP16, DType.BF16)


def build_model(checkpoint: Checkpoint, *, untie: bool = False) -> LanguageModel:
    """The model that the config describes, with no weights yet."""
    settings = checkpoint.config(dict)
    kind = str(settings.get("model_type"))
    if kind not in ARCHITECTURES:
        raise UnsupportedError(
            f"The model's architecture is {kind!r}, which is not supported. "
            f"Choose a model whose model_type is one of {', '.join(ARCHITECTURES)}."
        )
    for name, neutral in _NEUTRAL.items():
        if settings.get(name) not in (None, neutral):
            raise UnsupportedError(
                f"The model's config sets {name}, which is not supported and would change its "
                "results. Choose a checkpoint without it."
            )
    config = checkpoint.config(ARCHITECTURES[kind].config_type)
    config.tie_word_embeddings &= not untie
    return ARCHITECTURES[kind](config)


def read_model(checkpoint: Checkpoint) -> tuple[LanguageModel, dict[str, StoredTensor]]:
    """The model, and the stored tensor for each of its parameters."""
    model, tensors = build_model(checkpoint), checkpoint.tensors()
    # As in transformers, an output layer that has values of its own overrides the config.
    if model.lm_head is None and (head := tensors.get("lm_head.weight")):
        embedding = _find(tensors, model.embedding_key, checkpoint)
        model = build_model(checkpoint, untie=head.read() != embedding.read())

    stored = {}
    for name, parameter in model.named_parameters().items():
        tensor = stored[name] = _find(tensors, name, checkpoint)
        shape = parameter.shape[::-1] if name.endswith(model.transposed_keys) else parameter.shape
        if tensor.shape != shape:
            raise FormatError(
                f"{tensor.key} has shape {list(tensor.shape)} in {tensor.path}, but the config "
                f"asks for {list(shape)}. Use the config.json that came with these weights."
            )
        if tensor.dtype not in _STORED_TYPES:
            raise UnsupportedError(
                f"{tensor.key} is stored as {tensor.dtype}. "
                f"Choose a checkpoint in one of {', '.join(map(str, _STORED_TYPES))}."
            )
    return model, stored


def _find(tensors: Mapping[str, StoredTensor], name: str, checkpoint: Checkpoint) -> StoredTensor:
    # A decoder that was saved without its head lacks the first part of each key.
    if tensor := tensors.get(name) or tensors.get(name.partition(".")[2]):
        return tensor
    raise FormatError(
        f"The weights in {checkpoint.folder} have no tensor {name}. "
        "Check that they are a language model's, and that config.json came with them."
    )
