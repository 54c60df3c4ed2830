"""From a model's GGUF files to the small files and the tensors that transformers would hold."""

from pathlib import Path
from typing import Any

import msgspec

from tilework.errors import UnsupportedError
from tilework.formats.checkpoint import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from tilework.formats.gguf.architectures import FACTOR_TENSORS, read_architecture
from tilework.formats.gguf.checkpoint import Contents
from tilework.formats.gguf.reader import Metadata, read_files
from tilework.formats.gguf.vocabulary import read_vocabulary

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def translate(paths: list[Path]) -> Contents:
    metadata, entries = read_files(paths)
    if (kind := metadata.take("general.type", str, "model")) != "model":
        raise UnsupportedError(f"{paths[0]} holds no model: its type is {kind!r}. Name a model.")
    # These keys describe a rotation of the weights. Other foreign ones only say who made the file.
    metadata.under("prism.").refuse_the_rest({})
    architecture = metadata.take("general.architecture", str)
    factors = {
        name: entries.pop(name).stored(paths).values().astype(float).ravel().tolist()
        for name in FACTOR_TENSORS
        if name in entries
    }
    config, tensors = read_architecture(architecture, metadata, entries, factors)

    generation = _sampling(metadata)
    documents: dict[str, Any] = {CONFIG: config, GENERATION_CONFIG: generation}
    if vocabulary := read_vocabulary(metadata, architecture):
        generation["eos_token_id"] = vocabulary.end_tokens
        documents |= {TOKENIZER: vocabulary.tokenizer, TOKENIZER_CONFIG: vocabulary.special_tokens}
    files = {name: msgspec.json.encode(value).decode() for name, value in documents.items()}
    if template := metadata.take("tokenizer.chat_template", str, None):
        files[CHAT_TEMPLATE] = template
    return Contents(files, tensors)


def _sampling(metadata: Metadata) -> dict[str, Any]:
    keys = metadata.under("general.sampling.")
    given = {name: keys.take(key, int | float, None) for key, name in _SAMPLING.items()}
    # Rounding gives back the decimals that were stored in FP32.
    settings = {name: round(value, 6) for name, value in given.items() if value is not None}
    samples = settings.keys() - {"repetition_penalty"} and settings.get("temperature") != 0
    return {"do_sample": True, **settings} if samples else settings
