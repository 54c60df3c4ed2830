"""A model's config, tokenizer files and tensors, in the terms that transformers uses."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar

import msgspec

from tilework.errors import FormatError, NotFoundError
from tilework.formats.digests import file_digest
from tilework.formats.notes import read_notes
from tilework.formats.safetensors import read_header
from tilework.formats.scaled_weights import join_scales
from tilework.formats.schemes import Scheme, take_scheme
from tilework.formats.stored import StoredTensor
from tilework.formats.text_files import checked, is_present, parse_json, read_text

T = TypeVar("T")

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"

# All that a language model has apart from its weights.
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    WEIGHT_INDEX,
)


class _Index(msgspec.Struct):
    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A model as transformers saves it. A source of another kind presents itself as one of these.

    Its tensors are under transformers' keys, each with its scales in one quantized type.
    """

    folder: Path

    def source(self, name: str) -> Path:
        """Where one of the small files comes from."""
        return self.folder / name

    def within(self, path: PurePosixPath) -> "Checkpoint":
        """The part of the model that has this folder to itself."""
        return Checkpoint(self.folder / path)

    def fetched(self, name: str) -> "Checkpoint":
        """Itself, once it has this file, if the place that it came from has one."""
        return self

    def text(self, name: str) -> str | None:
        """One of the small files, if the checkpoint has it."""
        return read_text(self.source(name)) if is_present(self.source(name)) else None

    def json(self, name: str, schema: type[T]) -> T | None:
        text = self.text(name)
        return None if text is None else parse_json(text, schema, self.source(name))

    def small_files(self) -> dict[str, bytes]:
        """What a folder needs besides these tensors, if they are saved with their types."""
        texts = {name: self.text(name) for name in SMALL_FILES if name != WEIGHT_INDEX}
        texts[CONFIG] = json.dumps(self.config(dict), indent=2)
        return {name: text.encode() for name, text in texts.items() if text is not None}

    def config(self, schema: type[T]) -> T:
        """The model's settings, without those that say how its tensors are stored."""
        return checked(self._settings()[0], schema, self.source(CONFIG))

    def _settings(self) -> tuple[dict[str, Any], Scheme | None]:
        if (settings := self.json(CONFIG, dict)) is None:
            raise NotFoundError(
                f"{self.folder} has no {CONFIG}. "
                "Name a GGUF file, or a model that was saved by transformers."
            )
        return settings, take_scheme(settings, self.source(CONFIG))

    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a generation. The generation config overrides the model's."""
        for name in (GENERATION_CONFIG, CONFIG):
            if (given := self.json(name, _EndTokens)) and (ids := given.eos_token_id) is not None:
                return frozenset([ids] if isinstance(ids, int) else ids)
        return frozenset()

    def weight_names(self) -> list[str]:
        """The files that should hold the weights, whether or not they are there."""
        if (self.folder / WEIGHTS).exists() or not (index := self.json(WEIGHT_INDEX, _Index)):
            return [WEIGHTS]
        names = sorted(set(index.weight_map.values()))
        for name in names:
            if Path(name).name != name or name in ("", ".."):
                raise FormatError(
                    f"{self.source(WEIGHT_INDEX)} names {name!r}. "
                    "Shards must lie next to their index."
                )
        return names

    def has_weights(self) -> bool:
        return all(is_present(self.folder / name) for name in self.weight_names())

    def weight_files(self) -> list[Path]:
        paths = [self.folder / name for name in self.weight_names()]
        for path in paths:
            if not is_present(path):
                raise NotFoundError(
                    f"{self.folder} has no {path.name}. Download the model again, or, if its "
                    "weights are in another format, save them as safetensors or GGUF."
                )
        return paths

    def weights_identity(self) -> list[str]:
        """A value that changes when the weights do, and that a copy of them shares."""
        return [file_digest(path) for path in self.weight_files()]

    def identity(self) -> list[object]:
        """Like `weights_identity`, with all that says how the weights are read and run."""
        return [self.weights_identity(), repr(self.json(CONFIG, dict)), self.text(WEIGHT_INDEX)]

    def tokenizer_identity(self) -> list[str | None]:
        """A value that changes with the tokens that a text or a conversation becomes."""
        names = TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE
        return [file_digest(x) if is_present(x) else None for x in map(self.source, names)]

    def tensors(self) -> dict[str, StoredTensor]:
        shards = [read_notes(read_header(path), path)[1] for path in self.weight_files()]
        tensors = {key: tensor for shard in shards for key, tensor in shard.items()}
        if len(shards) > 1 and (index := self.json(WEIGHT_INDEX, _Index)):
            # A key may be left over in another shard than the one that the index names.
            for name, shard in zip(self.weight_names(), shards, strict=True):
                tensors |= {key: x for key, x in shard.items() if index.weight_map.get(key) == name}
        scheme = self._settings()[1]
        return tensors if scheme is None else join_scales(tensors, scheme)
