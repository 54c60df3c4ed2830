"""The metadata and the list of tensors in a model's GGUF files, checked against their sizes."""

import re
import struct
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np

from tilework.dtypes import DType, ElementType, Quantized, ggml
from tilework.errors import FormatError, UnsupportedError
from tilework.formats.gguf.checkpoint import Entry
from tilework.formats.gguf.names import MAGIC
from tilework.formats.text_files import REPAIR, unreadable

_TYPES: dict[str, ElementType] = {
    **{name: DType.parse(name) for name in ("F32", "F16", "BF16")},
    **{name: Quantized(format) for name, format in ggml.FORMATS.items()},
}
_ARRAY_START, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")


class Metadata:
    """The keys under one prefix. Each is taken when it is used, so that the rest can be refused."""

    def __init__(self, values: Mapping[str, Any], path: Path, prefix: str = "") -> None:
        self.path, self.prefix = path, prefix
        self._left = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self._left, self.path, prefix)

    def take(self, key: str, schema: Any, default: Any = ...) -> Any:
        if key not in self._left and default is ...:
            raise damaged(self.path, f"it lacks {self.prefix}{key}")
        try:
            return msgspec.convert(self._left.pop(key), schema) if key in self._left else default
        except msgspec.ValidationError as error:
            raise self.refusal(f"a {self.prefix}{key} of another kind ({error})") from error

    def refuse_the_rest(self, neutral: Mapping[str, Any]) -> None:
        """Let a key, or a section, pass only at the value where it does nothing. `...` is any."""
        for key, value in self._left.items():
            if neutral.get(key, neutral.get(key.partition(".")[0])) not in (value, ...):
                raise self.refusal(f"{self.prefix}{key} = {value!r:.60}")

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.path} has {what}, which is not supported and would change the model's results. "
            "Choose another file, or the checkpoint that it was converted from."
        )


def read_files(paths: Sequence[Path]) -> tuple[Metadata, dict[str, Entry]]:
    parts = [_read(path, part) for part, path in enumerate(paths)]
    for part, (values, _) in enumerate(parts):
        place = values.get("split.no", 0), values.get("split.count") or 1
        if place != (part, len(paths)):
            raise FormatError(
                f"{paths[part]} is one of {place[1]} parts, and its name does not say which. "
                "Keep all of the parts in one folder, under the names that they came with."
            )
    metadata = Metadata(parts[0][0], paths[0])
    entries = {entry.name: entry for _, found in parts for entry in found}
    listed = sum(len(found) for _, found in parts)
    if not len(entries) == listed == metadata.take("split.tensors.count", int, listed):
        raise damaged(paths[0], "its parts do not belong together")
    return metadata, entries


class _Reader(gguf.GGUFReader):
    """The library makes several NumPy arrays for each item of a list: seconds for a vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        code, count = _ARRAY_START.unpack_from(data, orig_offs)
        kind, end = gguf.GGUFValueType(code), orig_offs + _ARRAY_START.size
        parts: list[Any] = []
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(data, end)[0]
                parts.append(data[start:end])
        else:
            parts.append(np.frombuffer(data, self.gguf_scalar_to_np[kind], count, end))
            end += parts[0].nbytes
        return end - orig_offs, parts, range(len(parts)), [gguf.GGUFValueType.ARRAY, kind]


def _read(path: Path, part: int) -> tuple[dict[str, Any], list[Entry]]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if not start.startswith(MAGIC):
            raise ValueError("it does not start as a GGUF file does")
        if len(start) == 8 and (version := int.from_bytes(start[4:], "little")) not in (2, 3):
            raise UnsupportedError(
                f"{path} is {'big-endian' if start[7] else f'of version {version}'}. "
                "Choose a little-endian GGUF file of version 2 or 3."
            )
        with np.errstate(over="raise"):
            reader = _Reader(path)
        values = {key: field.contents() for key, field in reader.fields.items()}
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        # The library checks little, and fails wherever the file stops making sense.
        if newer := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise _unknown_type(f"{path} has a tensor of type {newer[1]}") from error
        raise damaged(path, str(error)) from error

    ordered = sorted(reader.tensors, key=lambda tensor: tensor.data_offset)
    for before, after in pairwise(ordered):
        if before.data_offset + before.n_bytes > after.data_offset:
            raise damaged(path, f"{before.name} runs into {after.name}")
    return values, [_entry(tensor, path, part) for tensor in reader.tensors]


def _entry(tensor: gguf.ReaderTensor, path: Path, part: int) -> Entry:
    if (dtype := _TYPES.get(tensor.tensor_type.name)) is None:
        raise _unknown_type(f"{tensor.name} in {path} is {tensor.tensor_type.name}")
    # GGUF lists the innermost axis first.
    shape = tuple(tensor.shape.tolist()[::-1])
    if not shape or 0 in shape:
        raise damaged(path, f"{tensor.name} is empty")
    return Entry(tensor.name, dtype, shape, part, tensor.data_offset)


def _unknown_type(finding: str) -> UnsupportedError:
    return UnsupportedError(
        f"{finding}, which is not supported. Choose a file, such as a Q4_K_M, whose tensors "
        f"are all among {', '.join(_TYPES)}."
    )


def damaged(path: Path, reason: str) -> FormatError:
    return FormatError(f"{path} is damaged or cut short: {reason.rstrip('.')}. {REPAIR}")
