"""Constant weights, laid out as the target's dot instructions read them."""

from collections import defaultdict
from functools import cache

from tilework import tile
from tilework.compiler.context import Context
from tilework.compiler.fuse import Group
from tilework.dtypes import DType, ElementType, storage_bytes
from tilework.ir import Dim, Shape
from tilework.lower import choose_packing
from tilework.tile import Packing, Ref
from tilework.tile.memory import BlockRef, packed_type
from tilework.tile.panels import level_bias, write_word


def choose_packings(
    groups: list[Group], constants: set[int], context: Context
) -> dict[int, Packing]:
    """By id, the layout of each constant on which all the dots that take it as a weight agree.

    Any other reader, such as the embedding of a tied weight, finds its elements in that layout.
    """
    wishes = defaultdict[int, set[Packing | None]](set)
    for group in groups:
        if group.anchor:
            step, kernel = group.anchor
            inputs = step.op.inputs()
            for position, factor in kernel.weights.items():
                weight, x = inputs[position], inputs[factor]
                wish = choose_packing(context.target, x.dtype, weight.dtype, weight.shape)
                wishes[weight.id].add(wish)
    return {
        id: packing
        for id, (packing, *others) in wishes.items()
        if id in constants and packing and not others
    }


def packed_bytes(dtype: ElementType, shape: Shape, packing: Packing | None) -> Dim:
    return storage_bytes(*(packed_type(shape, dtype, packing) if packing else (dtype, shape)))


@tile.kernel
def pack_weight(out: Ref, weight: Ref, *, packing: Packing) -> None:
    """The last row fills what is left of the last panel, so that every byte is defined."""
    rows, depth = weight.shape
    for (panel,) in tile.grid(out.shape[0] // packing.panel, scalars=1):
        if isinstance(out, BlockRef) and isinstance(weight, BlockRef):
            block = tile.axis(depth // weight.format.group)
            n = panel * packing.panel + tile.axis(packing.panel)
            _pack_blocks(
                out, weight, n, tile.minimum(n, rows - 1), block, level_bias(packing.levels)
            )
        else:
            k = tile.axis(depth)
            n = panel * packing.panel + tile.axis(packing.panel)
            out[n, k] = weight[tile.minimum(n, rows - 1), k]


def _pack_blocks(
    out: BlockRef, weight: BlockRef, n: tile.Tile, row: tile.Tile, block: tile.Tile, bias: int
) -> None:
    format, first = weight.format, block * weight.format.group

    @cache
    def quad(number: int) -> tile.Tile:
        codes = (weight.affine((row, first + 4 * number + i)).codes for i in range(4))
        a, b, c, d = (tile.astype(tile.astype(x, DType.UINT8), DType.UINT32) for x in codes)
        return (a | b << 8 | c << 16 | d << 24) ^ (0 if format.levels else bias * 0x01010101)

    out.fields["scale"][n, block, 0] = weight.affine((row, first)).scale
    for word in range(format.group * format.code_bits // 32):
        out.fields["words"][n, block, word] = write_word(quad, word, format.code_bits)
