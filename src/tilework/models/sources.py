"""Parameters that a checkpoint holds as part of a tensor, or as several tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilework.dtypes import Array, ElementType, Quantized, storage_bytes
from tilework.dtypes.scaled import PLAIN_FORMATS
from tilework.errors import UnsupportedError
from tilework.formats.safetensors import StoredTensor

_EVERY_ROW = slice(None)


class Source(NamedTuple):
    """One way to store a parameter: as these `rows` of each matrix in the tensors `keys`."""

    keys: Sequence[str]
    # That of each tensor.
    shape: tuple[int, ...]
    rows: slice = _EVERY_ROW
    is_transposed: bool = False

    def shape_of(self, tensor: StoredTensor) -> tuple[int, ...]:
        """The shape that it must have. Blocks run along the inputs, so are never transposed."""
        is_plain = not isinstance(tensor.dtype, Quantized)
        return self.shape[::-1] if self.is_transposed and is_plain else self.shape


@dataclass(frozen=True)
class GatheredRows:
    """A matrix that reads like a stored one. Its rows are copied as they are, never decoded."""

    key: str
    shape: tuple[int, ...]
    parts: Sequence[StoredTensor]
    rows: slice

    def __post_init__(self) -> None:
        first = self.parts[0]
        for part in self.parts:
            if part.dtype != first.dtype:
                raise UnsupportedError(
                    f"{first.key} is stored as {first.dtype}, but {part.key} as {part.dtype}. "
                    "Choose a checkpoint in which a layer's experts have one type."
                )

    @property
    def path(self) -> Path:
        return self.parts[0].path

    @property
    def nbytes(self) -> int:
        return storage_bytes(self.dtype, self.shape)

    @property
    def dtype(self) -> ElementType:
        own: ElementType = self.parts[0].dtype
        if len(self.parts) == 1 or not isinstance(own, Quantized) or not own.format.outer:
            return own
        if own.format.outer.per_channel:
            return own
        # Each part has a scale of its own, which its rows must take along.
        if own.format.group > 1:
            raise UnsupportedError(
                f"The tensors of {self.key} are stored as {own}, each under its own scale, and "
                "cannot be stacked. Choose a checkpoint in another format."
            )
        return Quantized(PLAIN_FORMATS[own.format.fields[0].dtype, "channel"], axis=-2)

    def read(self) -> memoryview:
        scales, blocks = zip(*map(self._read_part, self.parts), strict=True)
        return np.concatenate([*scales, *blocks], axis=None).data

    def _read_part(self, part: StoredTensor) -> tuple[Array, Array]:
        """The bytes of the outer scales, and those of the rows."""
        data, own, result = np.frombuffer(part.read(), np.uint8), part.dtype, self.dtype
        height, count = part.shape[-2], int(np.prod(part.shape[:-2]))
        scales, blocks = np.split(
            data, [own.scale_bytes(part.shape) if isinstance(own, Quantized) else 0]
        )
        if isinstance(result, Quantized) and result.scale_count(self.shape) > 1:
            scales = np.broadcast_to(scales.reshape(-1, 4), (count, height, 4))[:, self.rows]
        return scales, blocks.reshape(count, height, -1)[:, self.rows]
