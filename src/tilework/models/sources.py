"""Parameters that a checkpoint holds as part of a tensor, or as several tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilework.dtypes import Array, ElementType, Quantized
from tilework.dtypes.blocks import OuterScale
from tilework.errors import UnsupportedError
from tilework.formats.stored import StoredTensor
from tilework.tensor import Tensor

_EVERY_ROW = slice(None)


def read_tensor(stored: StoredTensor) -> Tensor:
    """A copy on the default device, because a file need not align its tensors."""
    return Tensor.from_storage(np.frombuffer(stored.read(), np.uint8), stored.shape, stored.dtype)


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

    def gather(self, parts: Sequence[StoredTensor], shape: tuple[int, ...]) -> StoredTensor:
        """The parameter, out of the tensors of `keys`. Bytes are copied, and never decoded."""
        dtype = _common_type(parts)

        def assemble() -> Array:
            scales, blocks = zip(*(self._read(part, dtype) for part in parts), strict=True)
            return np.concatenate([*scales, *blocks], axis=None)

        return parts[0].relaid(assemble, dtype, shape)

    def _read(self, part: StoredTensor, dtype: ElementType) -> tuple[Array, Array]:
        """The bytes of the outer scales, and those of the rows."""
        first = part.dtype.scale_bytes(part.shape) if isinstance(part.dtype, Quantized) else 0
        scales, blocks = np.split(np.frombuffer(part.read(), np.uint8), [first])
        rows = math.prod(part.shape[:-2]), part.shape[-2]
        if (outer := _outer_scale(dtype)) and outer.per_channel:
            scales = scales.reshape(*rows, -1)[:, self.rows]
        return scales, blocks.reshape(*rows, -1)[:, self.rows]


def _outer_scale(dtype: ElementType) -> OuterScale | None:
    return dtype.format.outer if isinstance(dtype, Quantized) else None


def _common_type(parts: Sequence[StoredTensor]) -> ElementType:
    first, *others = parts
    dtype, outer = first.dtype, _outer_scale(first.dtype)
    for part in others:
        if part.dtype != dtype:
            raise UnsupportedError(
                f"{first.key} is stored as {dtype}, but {part.key} as {part.dtype}. "
                "Choose a checkpoint in which a layer's experts have one type."
            )
    if not isinstance(dtype, Quantized) or not outer:
        return dtype
    # A row can take its own scale along, but not one that it shares with all of its tensor.
    if dtype.axis == -2 if outer.per_channel else not others:
        return dtype
    raise UnsupportedError(
        f"{first.key} is stored as {dtype}, whose rows cannot be regrouped without changing their "
        "values. Choose a checkpoint in another format."
    )
