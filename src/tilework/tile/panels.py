"""The form that a block format takes in panels, where integer dot instructions read it.

An instruction takes a quad: four neighbours, one in each byte of a 32-bit word. The eight quads of
32 elements take as many words as a code has bits:

- Codes that index a table: quad 2w is in the low halves of the bytes of word w, and quad 2w + 1 in
  the high halves.
- Others: the first quads are in the top bits of the bytes of one word each. The low bits that are
  left over, word after word and highest first, hold the other quads.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from tilework.dtypes import Affine, Block, BlockFormat, DType, Field, Namespace, from_numpy_dtype
from tilework.dtypes.host import to_numpy_dtype
from tilework.dtypes.reference import NumpyNamespace
from tilework.tile.layout import Packing

# The elements that eight quads hold.
STRETCH = 32
EACH_BYTE = 0x01010101


@cache
def part_types(format: BlockFormat) -> dict[str, DType]:
    """The type of each part that the format's `Affine` has, from decoding a block of zeros."""

    def block(name: str, index: Any = 0) -> Any:
        return np.zeros(np.shape(index) or 1, to_numpy_dtype(format.field(name).dtype))

    affine = format.decode(NumpyNamespace(), block, np.arange(format.group))
    parts = {part.name: getattr(affine, part.name) for part in fields(affine)}
    return {name: from_numpy_dtype(x.dtype) for name, x in parts.items() if x is not None}


@cache
def has_byte_levels(format: BlockFormat) -> bool:
    """Whether its levels are bytes, stored as such or in a small table."""
    if format.outer or format.group % STRETCH:
        return False
    if format.levels is None:
        return part_types(format)["codes"] in (DType.INT8, DType.UINT8)
    return len(format.levels) <= 16 and all(level in range(-128, 128) for level in format.levels)


def is_unsigned(format: BlockFormat) -> bool:
    """Whether its codes count from zero in their low bits. Panels move those to the top."""
    return format.levels is None and part_types(format)["codes"] is DType.UINT8


def _pieces(bits: int) -> Iterator[tuple[int, int, int, int]]:
    """A quad, a word that has bits of it, their mask there, and how far up they belong."""
    spare = 8 - bits
    for quad in range(bits):
        yield quad, quad, (255 >> spare << spare) * EACH_BYTE, 0
    masks: dict[tuple[int, int, int], int] = {}
    for place in range(spare * bits):
        source, target = spare - 1 - place % spare, 7 - place % bits
        key = bits + place // bits, place // spare, target - source
        masks[key] = masks.get(key, 0) | EACH_BYTE << source
    for (quad, word, shift), mask in masks.items():
        yield quad, word, mask, shift


def read_quad(word: Callable[[int], Any], quad: int, format: BlockFormat) -> Any:
    """A quad from its stretch's words. Above an index into a table, the byte holds anything."""
    if format.levels:
        return word(quad // 2) >> 4 if quad % 2 else word(quad // 2)
    pieces = _pieces(format.code_bits)
    return reduce(operator.or_, ((word(w) & mask) << up for q, w, mask, up in pieces if q == quad))


def write_word(quad: Callable[[int], Any], word: int, format: BlockFormat) -> Any:
    """The inverse of `read_quad`."""
    if format.levels:
        return quad(2 * word) | quad(2 * word + 1) << 4
    pieces = _pieces(format.code_bits)
    return reduce(operator.or_, (quad(q) >> up & mask for q, w, mask, up in pieces if w == word))


def level_bias(levels: DType | None) -> int:
    """What is added to a level to give the byte that the instruction takes."""
    return 128 if levels is DType.UINT8 else 0


def level_gain(format: BlockFormat) -> int:
    """The greatest power of two that a table's levels can be multiplied by, and still be bytes."""
    widest = max(max(int(level), ~int(level)) for level in format.levels or [127])
    return 1 << 7 - widest.bit_length()


def level_unit(format: BlockFormat) -> int:
    """The greatest power of two that then divides them all. Other codes are in the top bits."""
    if format.levels:
        return math.gcd(128, *(int(level) * level_gain(format) for level in format.levels))
    return 1 << 8 - format.code_bits


def panel_format(format: BlockFormat, packing: Packing) -> BlockFormat:
    """Without an integer instruction to suit, panels interleave the format's own fields."""
    return format if packing.levels is None else _panel_format(format, level_bias(packing.levels))


@cache
def _panel_format(format: BlockFormat, bias: int) -> BlockFormat:
    words = Field("words", DType.UINT32, format.group // STRETCH * format.code_bits)
    others = [
        Field(name, dtype, format.group // format.run if name.endswith("factor") else 1)
        for name, dtype in part_types(format).items()
        if name != "codes"
    ]
    return BlockFormat(
        f"{format.name} in panels{', biased' if bias else ''}",
        format.group,
        (words, *sorted(others, key=lambda field: -field.dtype.bits)),
        levels=format.levels,
        code_bits=format.code_bits,
        zero=format.zero,
        run=format.run,
        decode=partial(_decode, format, bias),
    )


def _decode(format: BlockFormat, bias: int, xp: Namespace, block: Block, index: Any) -> Affine:
    word = cache(lambda number: block("words", index // STRETCH * format.code_bits + number))
    quad = read_quad(word, 0, format)
    for number in range(1, 8):
        quad = xp.where(index % STRETCH // 4 == number, read_quad(word, number, format), quad)
    code = quad >> xp.astype(index % 4 * 8, DType.UINT32)
    if format.levels:
        code = code & 15
    elif is_unsigned(format):
        code = xp.astype(code ^ bias ^ 128, DType.UINT8) >> 8 - format.code_bits
    else:
        code = xp.astype(code ^ bias, DType.INT8)
    others = {
        name: block(name, index // format.run if name.endswith("factor") else 0)
        for name in part_types(format)
        if name != "codes"
    }
    return Affine(code, **others)
