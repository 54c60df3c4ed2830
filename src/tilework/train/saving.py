"""A trained model in the files and the layout that transformers and PEFT read."""

import json
from collections import defaultdict
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import msgspec

import tilework.tensor as tw
from tilework.errors import FileError
from tilework.formats.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    KEY_PREFIX,
    AdapterConfig,
    adapter_config_text,
)
from tilework.formats.checkpoint import CONFIG, GENERATION_CONFIG, WEIGHTS, Checkpoint
from tilework.formats.hub import shareable_name
from tilework.models import LanguageModel, lora
from tilework.models.sources import read_tensor
from tilework.tensor import Tensor
from tilework.writing import replacing, unwritable

# transformers asks for it.
_METADATA = {"format": "pt"}


def save(
    folder: Path,
    model: LanguageModel,
    checkpoint: Checkpoint,
    adapter: AdapterConfig | None,
    end_tokens: Set[int],
) -> None:
    """The config comes last, since nothing loads a folder before it has one."""
    _check_folder(folder, checkpoint, is_adapter=adapter is not None)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from error
    files = checkpoint.small_files()
    del files[CONFIG]
    if not end_tokens <= checkpoint.end_tokens():
        ends = {"eos_token_id": sorted(end_tokens | checkpoint.end_tokens())}
        files[GENERATION_CONFIG] = _json((checkpoint.json(GENERATION_CONFIG, dict) or {}) | ends)
    if adapter is None:
        files[CONFIG] = _save_whole(folder, model, checkpoint)
    else:
        files[ADAPTER_CONFIG] = _save_adapter(folder, model, adapter)
    for name, data in files.items():
        with replacing(folder / name) as file:
            file.write(data)


def _check_folder(folder: Path, checkpoint: Checkpoint, *, is_adapter: bool) -> None:
    """A model and an adapter in one folder hide each other: loaders differ on which is meant."""
    if folder.resolve() == checkpoint.folder.resolve():
        raise FileError(f"{folder} holds the model that was trained from. Name another folder.")
    if (folder / (CONFIG if is_adapter else ADAPTER_CONFIG)).exists():
        other = "a whole model" if is_adapter else "an adapter"
        raise FileError(f"{folder} holds {other}. Name another folder.")


def _save_whole(folder: Path, model: LanguageModel, checkpoint: Checkpoint) -> bytes:
    tensors = as_saved(model, model.named_parameters())
    foreign = {
        key: read_tensor(x) for key, x in checkpoint.tensors().items() if model.is_foreign(key)
    }
    tw.save(folder / WEIGHTS, tensors | foreign, metadata=_METADATA)
    config = checkpoint.config(dict) | {"tie_word_embeddings": model.lm_head is None}
    return _json(config | dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), "float32"))


def _save_adapter(folder: Path, model: LanguageModel, adapter: AdapterConfig) -> bytes:
    parameters = model.named_parameters().items()
    tensors = as_saved(model, {key: x for key, x in parameters if ".lora_" in key})
    named = {KEY_PREFIX + key: x for key, x in tensors.items()}
    tw.save(folder / ADAPTER_WEIGHTS, named, metadata=_METADATA)

    ranks = {key.removesuffix(lora.DOWN): len(x) for key, x in tensors.items() if lora.DOWN in key}
    layers = {model.saved_spelling(name) for name in lora.projections(model).values()}
    # PEFT adapts every layer whose name ends as a target does.
    others = {name.rpartition(".")[2] for name in layers - ranks.keys()}
    targets = {name if (end := name.rpartition(".")[2]) in others else end for name in ranks}
    base = shareable_name(adapter.base_model_name_or_path, folder)
    adapter = msgspec.structs.replace(adapter, base_model_name_or_path=base)
    is_transposed = bool(model.transposed_keys)
    return adapter_config_text(
        adapter, max(ranks.values()), targets, model.foreign_parts, is_transposed=is_transposed
    ).encode()


def as_saved(model: LanguageModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors that are named and shaped as the model's parameters, as transformers saves those."""
    # For each key, its parts by their first row.
    parts = defaultdict[str, dict[int, Tensor]](dict)
    for name, x in tensors.items():
        shape: Any = x.shape
        source = model.saved_as(name, shape)
        rows = len(x) // len(source.keys)
        for index, key in enumerate(source.keys):
            part = x[index * rows : (index + 1) * rows] if rows < len(x) else x
            parts[key][source.rows.start or 0] = part.T if source.is_transposed else part
    joined = {key: [x for _, x in sorted(each.items())] for key, each in parts.items()}
    return {model.saved_spelling(key): tw.concat(x) if x[1:] else x[0] for key, x in joined.items()}


def _json(settings: object) -> bytes:
    return json.dumps(settings, indent=2).encode()
