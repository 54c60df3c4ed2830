"""The form that a block format takes in panels, where integer dot instructions read it.

An instruction takes a quad: four neighbours, one in each byte of a 32-bit word. Narrower codes
share words:

- 4 bits, which index the format's table: quad 2w is in the low halves of the bytes of word w, and
  quad 2w + 1 in the high halves.
- 6 bits: quads 0 to 5 are in the top bits of the bytes of words 0 to 5. The two bits that are left
  in each hold quad 6 in words 0 to 2, and quad 7 in words 3 to 5, highest bits first.
"""

from collections.abc import Callable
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
    if affine.offset is not None or format.group % 32:
        return False
    if format.levels is None:
        return from_numpy_dtype(affine.codes.dtype) is DType.INT8
    return len(format.levels) <= 16 and all(level in range(-128, 128) for level in format.levels)


def scale_dtype(format: BlockFormat) -> DType:
    return from_numpy_dtype(_probe(format).scale.dtype)


def read_quad(word: Callable[[int], Any], quad: int, bits: int) -> Any:
    """A quad from its block's words. Above a 4-bit code, the byte holds anything."""
    if bits == 4:
        return word(quad // 2) >> 4 if quad % 2 else word(quad // 2)
    if bits == 8:
        return word(quad)
    if quad < 6:
        return word(quad) & 0xFCFCFCFC
    high, middle, low = (word(3 * (quad - 6) + i) & 0x03030303 for i in range(3))
    return high << 6 | middle << 4 | low << 2


def write_word(quad: Callable[[int], Any], word: int, bits: int) -> Any:
    """The inverse of `read_quad`."""
    if bits == 4:
        return quad(2 * word) | quad(2 * word + 1) << 4
    if bits == 8:
        return quad(word)
    return quad(word) | quad(6 + word // 3) >> 6 - 2 * (word % 3) & 0x03030303


def level_bias(levels: DType | None) -> int:
    """What is added to a level to give the byte that the instruction takes."""
    return 128 if levels is DType.UINT8 else 0


def panel_format(format: BlockFormat, packing: Packing) -> BlockFormat:
    return _panel_format(format, level_bias(packing.levels))


@cache
def _panel_format(format: BlockFormat, bias: int) -> BlockFormat:
    bits = format.code_bits
    words = Field("words", DType.UINT32, format.group * bits // 32)
    scale = Field("scale", scale_dtype(format))
    name = f"{format.name} in panels{', biased' if bias else ''}"
    decode = partial(_decode, format, bias)
    return BlockFormat(
        name, format.group, (words, scale), levels=format.levels, code_bits=bits, decode=decode
    )


def _decode(format: BlockFormat, bias: int, xp: Namespace, block: Block, index: Any) -> Affine:
    word = cache(partial(block, "words"))
    quad = read_quad(word, 0, format.code_bits)
    for number in range(1, format.group // 4):
        quad = xp.where(index // 4 == number, read_quad(word, number, format.code_bits), quad)
    code = quad >> xp.astype(index % 4 * 8, DType.UINT32)
    return Affine(
        code & 15 if format.levels else xp.astype(code ^ bias, DType.INT8), block("scale")
    )
