"""A folder that holds a model in the layout that transformers saves."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from tilework.errors import FormatError, NotFoundError
from tilework.formats.safetensors import StoredTensor, read_header
from tilework.formats.text_files import read_json

T = TypeVar("T")

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"

# All that is ever read, apart from the weights.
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
    weight_map: dict[str, str]


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def config(self, schema: type[T]) -> T:
        if not (self.folder / CONFIG).exists():
            raise NotFoundError(
                f"{self.folder} has no {CONFIG}. Name a model that was saved by transformers."
            )
        return read_json(self.folder / CONFIG, schema)

    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a generation. The generation config overrides the model's."""
        for path in (self.folder / GENERATION_CONFIG, self.folder / CONFIG):
            if path.exists() and (ids := read_json(path, _EndTokens).eos_token_id) is not None:
                return frozenset([ids] if isinstance(ids, int) else ids)
        return frozenset()

    def weight_names(self) -> list[str]:
        """The files that should hold the weights, whether or not they are there."""
        index = self.folder / WEIGHT_INDEX
        if (self.folder / WEIGHTS).exists() or not index.exists():
            return [WEIGHTS]
        names = sorted(set(read_json(index, _Index).weight_map.values()))
        for name in names:
            if Path(name).name != name:
                raise FormatError(f"{index} names {name!r}. Shards must lie next to their index.")
        return names

    def weight_files(self) -> list[Path]:
        paths = [self.folder / name for name in self.weight_names()]
        for path in paths:
            if not path.exists():
                raise NotFoundError(
                    f"{self.folder} has no {path.name}. Download the model again, or, if its "
                    "weights are in another format, save them as safetensors."
                )
        return paths

    def weights_identity(self) -> list[tuple[str, int, int]]:
        """A value that changes when the weights do, and that takes no reading of them."""
        return [_identity(path) for path in self.weight_files()]

    def tensors(self) -> dict[str, StoredTensor]:
        headers = map(read_header, self.weight_files())
        return {name: tensor for header in headers for name, tensor in header.items()}


def _identity(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    # In a hub snapshot the file is a link, and its target is named for the blob's hash.
    return str(path.resolve()), status.st_size, status.st_mtime_ns
