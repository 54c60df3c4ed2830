"""A GGUF model as a `Checkpoint`. A warm start neither parses it nor imports the library."""

import functools
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from tilework.dtypes import DType, ElementType, storage_bytes
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.digests import check_unchanged
from tilework.formats.gguf.names import parts_of
from tilework.formats.stored import StoredTensor
from tilework.ir.values import decode_hook, encode_hook
from tilework.runtime import DiskCache, source_fingerprint


class Entry(msgspec.Struct):
    """A tensor as llama.cpp's converter left it, and what the converter did to it."""

    name: str
    dtype: ElementType
    shape: tuple[int, ...]
    part: int
    offset: int
    # The width of the heads whose two halves were interleaved, row by row.
    interleaved: int | None = None
    is_raised_by_one: bool = False
    is_transposed: bool = False

    def stored(self, paths: list[Path]) -> StoredTensor:
        nbytes = storage_bytes(self.dtype, self.shape)
        x = StoredTensor(self.name, self.dtype, self.shape, paths[self.part], self.offset, nbytes)
        if width := self.interleaved:
            order = np.arange(x.shape[0]).reshape(-1, width // 2, 2).swapaxes(1, 2).ravel()
            return x.relaid(lambda: x.rows()[order])
        if self.is_raised_by_one:
            # The converter added in FP32, so taking 1 off and adding it again changes no bit.
            return x.relaid(lambda: x.values().astype(np.float32) - 1, DType.FP32)
        if self.is_transposed:
            return x.relaid(lambda: x.values().T, shape=x.shape[::-1])
        return x


class Contents(msgspec.Struct):
    # Both under transformers' names.
    files: dict[str, str]
    entries: dict[str, Entry]


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    # Of the file in `folder`, or of any one of them if the model is split.
    name: str

    def source(self, name: str) -> Path:
        return self.folder / self.name

    def text(self, name: str) -> str | None:
        return self._contents.files.get(name)

    def weight_names(self) -> list[str]:
        return parts_of(self.name)

    def tensors(self) -> dict[str, StoredTensor]:
        paths = self.weight_files()
        return {key: entry.stored(paths) for key, entry in self._contents.entries.items()}

    @functools.cached_property
    def _contents(self) -> Contents:
        identity = self.weights_identity()

        def build() -> bytes:
            from tilework.formats.gguf.translation import translate

            contents = translate(self.weight_files())
            check_unchanged(identity, self.weights_identity())
            return msgspec.msgpack.encode(contents, enc_hook=encode_hook)

        key = DiskCache.key("gguf contents", source_fingerprint(), identity)
        data = DiskCache.instance().get_or_build(key, build)
        return msgspec.msgpack.decode(data, type=Contents, dec_hook=decode_hook)
