"""Which instruction runs a dot, how it wants weights packed, and which factors need staging."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilework.dtypes import (
    INT7_ACTIVATIONS,
    INT8_ACTIVATIONS,
    INT8_HALVES,
    INT8_SHIFTED,
    BlockFormat,
    DType,
    ElementType,
    Quantized,
    promote,
)
from tilework.ir import Dim, Shape, ceil_div, exact_div, is_nonnegative, symbols
from tilework.lower.expressions import Expr, fma
from tilework.tile import DotInstruction, ImplementationType, Packing, TileTarget, Tiling, ir
from tilework.tile.bounds import Bounds
from tilework.tile.dot_tiling import grain, lies_in_words, packed_view, runs_along
from tilework.tile.panels import STRETCH, has_byte_levels, is_unsigned, part_types

# Rows that are more bytes apart than this fall in too few sets of the cache to be read many times:
# those of a right factor, and those of a transposed left one, of which less is read at each step.
_WIDEST_IN_PLACE, _WIDEST_TRANSPOSED = 512, 2048
# A packer writes a whole vector of rows at once, as 4-bit codes need.
_LEAST_INTERLEAVED = 16


def multiply_add(total: Expr, lhs: Expr, rhs: Expr) -> Expr:
    return fma(lhs, rhs, total) if total.dtype.is_float else total + lhs * rhs


def _find(target: TileTarget, dtype: DType) -> DotInstruction | None:
    return next((each for each in target.dot_instructions if each.lhs is dtype), None)


def _plain(target: TileTarget, dtype: DType) -> DotInstruction:
    """The instruction that takes one element at a time, of the type that it accumulates in."""
    lanes = max(target.lane_width * 32 // dtype.bits, 1)
    # Any float fills the registers as FP32 does. Integers need some for their products.
    block = like.block if dtype.is_float and (like := _find(target, DType.FP32)) else (4, 2)
    fallback = DotInstruction("multiply-add", lanes, 1, dtype, dtype, dtype, block, multiply_add)
    return _find(target, dtype) or fallback


def _deepest(target: TileTarget, lhs: DType, rhs: DType, accumulator: DType) -> DotInstruction:
    """The instruction that takes most elements at once, in types that hold these."""
    usable = (
        each
        for each in target.dot_instructions
        if each.takes_any_value
        and (promote(each.lhs, lhs), promote(each.rhs, rhs)) == (each.lhs, each.rhs)
        and each.accumulator is accumulator
    )
    return max([_plain(target, accumulator), *usable], key=lambda each: each.depth)


def byte_types(
    target: TileTarget, lhs: ElementType, rhs: ElementType
) -> tuple[DType, DType] | None:
    """The types in which the target best multiplies these, if they are bytes and it can."""
    if not {lhs, rhs} <= {DType.INT8, DType.UINT8}:
        return None
    pairs = [
        (each.lhs, each.rhs)
        for each in target.dot_instructions
        if each.takes_any_value and each.lhs.bits == 8
    ]
    return min(pairs, key=lambda pair: pair[0] is not lhs, default=None)


def activation_formats(target: TileTarget, weight: ElementType) -> tuple[BlockFormat, ...]:
    """Best first, the formats in which a factor can meet `weight` in an integer instruction."""
    if (
        not isinstance(weight, Quantized)
        or weight.axis != -1
        or not has_byte_levels(weight.format)
        or (fastest := _find(target, DType.INT8)) is None
    ):
        return ()
    if weight.format.run < STRETCH:
        return (INT8_HALVES,)
    # Beside the error of 4-bit weights, a bit of the activations is not missed.
    if fastest.takes_half_range and weight.format.code_bits == 4:
        return INT7_ACTIVATIONS, INT8_ACTIVATIONS
    scales = {name: dtype for name, dtype in part_types(weight.format).items() if name != "codes"}
    if scales != {"scale": DType.FP16}:
        return (INT8_ACTIVATIONS,)
    if weight.format.levels:
        return INT8_SHIFTED, INT8_ACTIVATIONS
    return (INT8_ACTIVATIONS,) if is_unsigned(weight.format) else (INT8_ACTIVATIONS, INT8_SHIFTED)


def _for_blocks(target: TileTarget, x: ElementType, weight: Quantized) -> DotInstruction | None:
    """The integer instruction in which these quantized factors can meet."""
    if x not in [Quantized(each) for each in activation_formats(target, weight)]:
        return None
    is_small = x == Quantized(INT7_ACTIVATIONS)
    usable = (each for each in target.dot_instructions if is_small or not each.takes_half_range)
    return next((each for each in usable if each.lhs is DType.INT8), None)


def choose_packing(
    target: TileTarget, x: ElementType, weight: ElementType, shape: Shape
) -> Packing | None:
    """The layout for a constant weight[N, K] that multiplies `x`, if packing it gains."""
    if target.implementation_type is not ImplementationType.VECTOR or any(map(symbols, shape)):
        return None
    if shape[0] == 1:
        return None
    if isinstance(weight, Quantized):
        if instruction := _for_blocks(target, x, weight):
            return Packing(instruction.panel, instruction.depth, instruction.rhs)
        # Decoding gives FP32, a vector of neighbouring rows at a time.
        is_along_rows = weight.axis == -1 or weight.format.group == 1
        panel = max(_plain(target, DType.FP32).panel, _LEAST_INTERLEAVED)
        return Packing(panel, 1) if is_along_rows else None
    if not weight.is_float or weight.is_packed:
        return None
    instruction = _find(target, weight) if x is weight else None
    if instruction is None or exact_div(shape[1], instruction.depth) is None:
        instruction = _plain(target, weight.compute)
    return Packing(instruction.panel, instruction.depth)


@dataclass(frozen=True)
class DotPlan:
    instruction: DotInstruction
    # The vectors in a row of the register block.
    vectors: int
    # Each factor as it lies in memory, if the driver can read it there. Otherwise it is staged.
    lhs: ir.Load | ir.Decoded | None
    rhs: ir.Load | ir.Decoded | None
    # Whether the left factor is a formula that the driver can read as an ordinary kept tile.
    keeps_lhs: bool = False


def plan_dot(dot: ir.Dot, target: TileTarget, tiling: Tiling, bounds: Bounds) -> DotPlan:
    lhs, (rhs,) = dot.operands[0], dot.operands[1].operands
    columns = dot.axes[1]
    packed = packed_view(rhs)

    if isinstance(rhs, ir.Decoded) and isinstance(lhs, ir.Decoded):
        integer = _for_blocks(target, Quantized(lhs.format), Quantized(rhs.format))
        if (
            integer
            and packed
            and packed.packing == Packing(integer.panel, integer.depth, integer.rhs)
            and (codes := lhs.fields["codes"])
            and (shape := (packed.shape[0], packed.shape[1] * rhs.format.group))
            and _in_panels(rhs.index, dot, shape, (integer.panel, STRETCH), bounds)
            and _runs(lhs.index[-1], dot.axis, codes.shape[-2] * STRETCH, STRETCH, bounds)
            and all(n % STRETCH == 0 for n in tile_lengths(dot.axis, tiling, bounds) or [1])
            and is_safe(lhs.index[:-1], codes, bounds)
        ):
            return DotPlan(integer, integer.block[1], lhs, rhs)

    instruction = _packed_for(dot, target, bounds)
    if instruction:
        vectors, is_in_place = instruction.block[1], True
    else:
        instruction = _deepest(target, lhs.dtype, rhs.dtype, dot.dtype)
        size = tiling.sizes.get(columns, instruction.panel)
        vectors = min(instruction.block[1], ceil_div(size, instruction.lanes))
        # A narrower block that fits beats staging, the more so if that would interleave words.
        fitting = (
            count
            for count in range(vectors, vectors // 2 if instruction.depth == 1 else 0, -1)
            if _has_rows_in_place(dot, instruction, count, tiling, bounds)
        )
        vectors, is_in_place = next(((count, True) for count in fitting), (vectors, False))
    is_ready = lhs.dtype is instruction.lhs and has_whole_words(dot, instruction, tiling, bounds)
    is_transposed = grain(lhs) is dot.axes[0] or _lies_along(lhs, dot.axes[0])
    is_far_apart = is_transposed and not _has_close_rows(lhs, _WIDEST_TRANSPOSED)
    is_direct = (
        is_ready
        and isinstance(lhs, ir.Load)
        and is_safe(lhs.operands, lhs.view, bounds)
        and (runs_along(lhs, dot.axis) or (instruction.depth == 1 and not is_far_apart))
    )
    return DotPlan(
        instruction,
        vectors,
        lhs if is_direct and isinstance(lhs, ir.Load) else None,
        rhs if is_in_place and isinstance(rhs, ir.Load) else None,
        keeps_lhs=is_ready and not (isinstance(lhs, ir.Load) or is_transposed),
    )


def _lies_along(factor: ir.Value, axis: ir.Axis) -> bool:
    """Whether it is a formula on the result of a dot whose columns run along `axis`."""
    if isinstance(factor, ir.Apply):
        return len(factor.axes) == 2 and any(_lies_along(x, axis) for x in {*factor.operands})
    return isinstance(factor, ir.Dot) and factor.axes[1] is axis


def _packed_for(dot: ir.Dot, target: TileTarget, bounds: Bounds) -> DotInstruction | None:
    """The instruction for which the right factor is packed, if the dot can use it so."""
    lhs, (rhs,) = dot.operands[0], dot.operands[1].operands
    if not isinstance(rhs, ir.Load) or not (packing := rhs.view.packing):
        return None
    instruction = _find(target, rhs.dtype) if packing.depth > 1 else _plain(target, dot.dtype)
    fits = (
        instruction is not None
        and packing == Packing(instruction.panel, instruction.depth)
        and (instruction.depth == 1 or lhs.dtype is instruction.lhs)
        and _in_panels(rhs.operands, dot, rhs.view.shape, (packing.panel, packing.depth), bounds)
    )
    return instruction if fits else None


def _has_rows_in_place(
    dot: ir.Dot, instruction: DotInstruction, vectors: int, tiling: Tiling, bounds: Bounds
) -> bool:
    """Whether the right factor is as well read from its own rows as from a copy."""
    (rhs,), (rows, columns) = dot.operands[1].operands, dot.axes
    if not isinstance(rhs, ir.Load) or rhs.dtype is DType.BOOL:
        return False
    if instruction.depth > 1:
        is_laid_out = (
            lies_in_words(rhs, dot.axis, columns, instruction.depth)
            and bounds.of(dot.axis.start) == (0, 0)
            and has_whole_words(dot, instruction, tiling, bounds)
        )
    else:
        is_read_once = tiling.sizes.get(rows, math.inf) <= instruction.block[0]
        is_laid_out = runs_along(rhs, columns) and (
            is_read_once or _has_close_rows(rhs, _WIDEST_IN_PLACE)
        )
    return (
        is_laid_out
        and is_safe(rhs.operands, rhs.view, bounds)
        and bounds.of(columns.start) == (0, 0)
        # The driver reads whole blocks of columns, so the last one must not overhang the tensor.
        and (length := bounds.length(columns)) is not None
        and length % (width := vectors * instruction.lanes) == tiling.sizes[columns] % width == 0
    )


def _has_close_rows(factor: ir.Value, most_bytes: int) -> bool:
    return isinstance(factor, ir.Load) and is_nonnegative(
        most_bytes - factor.view.shape[-1] * factor.dtype.alignment
    )


def tile_lengths(axis: ir.Axis, tiling: Tiling, bounds: Bounds) -> set[int] | None:
    """The lengths that the tiles of `axis` have, if they are known."""
    start, stop = bounds.of(axis.start), bounds.of(axis.stop)
    length = bounds.length(axis)
    if length is None or start.low != start.high or stop.low != stop.high:
        return None
    size = tiling.sizes[axis]
    return {min(size, length), length % size or size}


def has_whole_words(
    dot: ir.Dot, instruction: DotInstruction, tiling: Tiling, bounds: Bounds
) -> bool:
    lengths = tile_lengths(dot.axis, tiling, bounds) or {1}
    return all(length % instruction.depth == 0 for length in lengths)


def _runs(index: ir.Value, axis: ir.Axis, size: Dim, unit: int, bounds: Bounds) -> bool:
    """Whether `index` steps along `axis` inside `size`, from a multiple of `unit`."""
    match index:
        case ir.Apply(name="add", operands=(start, rest)):
            is_aligned = axis not in start.axes and bounds.multiple(start) % unit == 0
        case _:
            rest, is_aligned = index, True
    is_plain = isinstance(rest, ir.Index) and rest.axis is axis and bounds.of(axis.start) == (0, 0)
    return is_aligned and is_plain and bounds.inside(index, size)


def _in_panels(
    index: Sequence[ir.Value], dot: ir.Dot, shape: Shape, units: tuple[int, int], bounds: Bounds
) -> bool:
    """Whether the dot takes a packed weight from the start of a panel and of a word."""
    # A narrower part may start inside a panel, as long as it ends there and is whole vectors.
    panel, width = units[0], bounds.length(dot.axes[1]) or 0
    is_part = width and panel % width == width % _LEAST_INTERLEAVED == 0
    units = (width if is_part else panel), units[1]
    parts = zip(index, (dot.axes[1], dot.axis), shape, units, strict=True)
    return all(i.axes == (a,) and _runs(i, a, size, unit, bounds) for i, a, size, unit in parts)


def is_safe(index: tuple[ir.Value, ...], view: ir.View, bounds: Bounds) -> bool:
    """Whether no element needs a check of its own, and none can change before it is read."""
    in_range = all(
        not i.axes or bounds.inside(i, n) for i, n in zip(index, view.shape, strict=False)
    )
    return in_range and not view.buffer.writable and not view.dtype.is_packed
