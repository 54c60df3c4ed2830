"""The form that a block format takes in panels, where integer dot instructions read it.

Levels are in 32-bit words. A word holds four bytes, or eight nibbles that index the format's table:
four in the low halves of its bytes, and the next four in the high halves.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from tilework.dtypes import Affine, Block, BlockFormat, DType, Field, Namespace, from_numpy_dtype
from tilework.dtypes.host import to_numpy_dtype
from tilework.dtypes.reference import NumpyNamespace
from tilework.tile.layout import Packing


@cache
def _probe(format: BlockFormat) -> Affine:
    """Decode a block of zeros, to learn the types of the parts."""

    def block(name: str, index: Any = 0) -> Any:
        return np.zeros(np.shape(index) or 1, to_numpy_dtype(format.field(name).dtype))

    return format.decode(NumpyNamespace(), block, np.arange(format.group))


@cache
def has_byte_levels(format: BlockFormat) -> bool:
    """Whether every element is a scale times a signed byte, stored as such or in a small table."""
    affine = _probe(format)
    if affine.offset is not None or format.group % 8:
        return False
    if format.levels is None:
        return from_numpy_dtype(affine.codes.dtype) is DType.INT8
    return len(format.levels) <= 16 and all(level in range(-128, 128) for level in format.levels)


def scale_dtype(format: BlockFormat) -> DType:
    return from_numpy_dtype(_probe(format).scale.dtype)


def code_bits(format: BlockFormat) -> int:
    return 8 if format.levels is None else 4


def code_shift(index: Any, bits: int) -> Any:
    """How far up in its word the code of the element at `index` lies."""
    return index % 4 * 8 + index // 4 % (8 // bits) * bits


def level_bias(levels: DType | None) -> int:
    """What is added to a level to give the byte that the instruction takes."""
    return 128 if levels is DType.UINT8 else 0


def panel_format(format: BlockFormat, packing: Packing) -> BlockFormat:
    return _panel_format(format, level_bias(packing.levels))


@cache
def _panel_format(format: BlockFormat, bias: int) -> BlockFormat:
    bits = code_bits(format)
    words = Field("words", DType.UINT32, format.group * bits // 32)
    scale = Field("scale", scale_dtype(format))
    name = f"{format.name} in panels{', biased' if bias else ''}"
    decode = partial(_decode, bits, bias)
    return BlockFormat(name, format.group, (words, scale), levels=format.levels, decode=decode)


def _decode(bits: int, bias: int, xp: Namespace, block: Block, index: Any) -> Affine:
    word = block("words", index // (32 // bits))
    code = word >> xp.astype(code_shift(index, bits), DType.UINT32)
    return Affine(code & 15 if bits == 4 else xp.astype(code ^ bias, DType.INT8), block("scale"))
