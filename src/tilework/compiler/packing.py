"""Constant weights, laid out as the target's dot instructions read them."""

from collections import defaultdict
from functools import cache

from tilework import tile
from tilework.compiler.context import Context
from tilework.compiler.groups import Group
from tilework.dtypes import DType, ElementType, storage_bytes
from tilework.ir import Dim, Shape
from tilework.lower import choose_packing
from tilework.tile import Packing, Ref, Tile
from tilework.tile.memory import BlockRef, ScaledRef, packed_type
from tilework.tile.panels import EACH_BYTE, STRETCH, is_unsigned, level_bias, write_word

_PACKED_AT_ONCE = 128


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
            # A gradient multiplies along a weight's other axis, and loses more than packing gains.
            if step.op.name == "matmul" and isinstance(inputs[1].dtype, DType):
                wishes[inputs[1].id].add(None)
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

        def lanes(panel: Tile = panel) -> tuple[Tile, Tile]:
            n = panel * packing.panel + tile.axis(packing.panel)
            return n, tile.minimum(n, rows - 1)

        target, source = out, weight
        if isinstance(out, ScaledRef) and isinstance(weight, ScaledRef):
            target, source = out.blocks, weight.blocks
            with tile.when(panel == 0):
                i = tile.axis(out.scales.shape[0])
                out.scales[i] = weight.scales[tile.clamp(i, weight.scales.shape[0])]
        if not (isinstance(target, BlockRef) and isinstance(source, BlockRef)):
            for k in tile.loop(depth, size=_PACKED_AT_ONCE):
                n, row = lanes()
                out[n, k] = weight[row, k]
        elif packing.levels:
            stretch = tile.axis(depth // STRETCH)
            _pack_levels(target, source, stretch, *lanes(), level_bias(packing.levels))
        else:
            for name, field in source.fields.items():
                (block, item), (n, row) = map(tile.axis, field.shape[1:]), lanes()
                target.fields[name][n, block, item] = field[row, block, item]


def _pack_levels(
    out: BlockRef, weight: BlockRef, stretch: Tile, n: Tile, row: Tile, bias: int
) -> None:
    format, first = weight.format, stretch * STRETCH
    block, place = stretch // (format.group // STRETCH), stretch % (format.group // STRETCH)

    @cache
    def quad(number: int) -> Tile:
        codes = (weight.affine((row, first + 4 * number + i)).codes for i in range(4))
        a, b, c, d = (tile.astype(tile.astype(x, DType.UINT8), DType.UINT32) for x in codes)
        word = a | b << 8 | c << 16 | d << 24
        if is_unsigned(format):
            word = word << 8 - format.code_bits ^ 128 * EACH_BYTE
        return word if format.levels else word ^ bias * EACH_BYTE

    for name, field in out.fields.items():
        if name == "words":
            for word in range(format.code_bits):
                field[n, block, place * format.code_bits + word] = write_word(quad, word, format)
            continue
        runs = STRETCH // format.run if name.endswith("factor") else 0
        for run in range(runs or 1):
            part = getattr(weight.affine((row, first + run * format.run)), name)
            field[n, block, place * runs + run] = part
