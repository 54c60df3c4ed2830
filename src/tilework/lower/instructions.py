"""Which instruction runs a dot, how it wants weights packed, and which factors need staging."""

from dataclasses import dataclass

from tilework.dtypes import (
    INT8_ACTIVATIONS,
    INT8_SHIFTED,
    BlockFormat,
    DType,
    ElementType,
    Quantized,
)
from tilework.ir import Dim, Shape, ceil_div, exact_div, symbols
from tilework.lower.expressions import Expr, fma
from tilework.tile import DotInstruction, ImplementationType, Packing, TileTarget, Tiling, ir
from tilework.tile.bounds import Bounds
from tilework.tile.dot_tiling import packed_view
from tilework.tile.panels import has_byte_levels, scale_dtype


def multiply_add(total: Expr, lhs: Expr, rhs: Expr) -> Expr:
    return fma(lhs, rhs, total) if total.dtype.is_float else total + lhs * rhs


def _find(target: TileTarget, dtype: DType) -> DotInstruction | None:
    return next((each for each in target.dot_instructions if each.lhs is dtype), None)


def _plain(target: TileTarget, dtype: DType) -> DotInstruction:
    """The instruction that takes one element at a time, of the type that it accumulates in."""
    lanes = max(target.lane_width * 32 // dtype.bits, 1)
    fallback = DotInstruction("multiply-add", lanes, 1, dtype, dtype, dtype, (4, 2), multiply_add)
    return _find(target, dtype) or fallback


def activation_formats(target: TileTarget, weight: ElementType) -> tuple[BlockFormat, ...]:
    """Best first, the formats in which a factor can meet `weight` in an integer instruction."""
    if (
        not isinstance(weight, Quantized)
        or weight.axis != -1
        or weight.format.group != INT8_ACTIVATIONS.group
        or not has_byte_levels(weight.format)
        or _find(target, DType.INT8) is None
    ):
        return ()
    # Beside the error of 4-bit weights, half a bit of the activations is not missed.
    if weight.format.code_bits == 4 and scale_dtype(weight.format) is DType.FP16:
        return INT8_SHIFTED, INT8_ACTIVATIONS
    return (INT8_ACTIVATIONS,)


def choose_packing(
    target: TileTarget, x: ElementType, weight: ElementType, shape: Shape
) -> Packing | None:
    """The layout for a constant weight[N, K] that multiplies `x`, if packing it gains."""
    if target.implementation_type is not ImplementationType.VECTOR or any(map(symbols, shape)):
        return None
    if isinstance(weight, Quantized):
        instruction = _find(target, DType.INT8)
        if instruction and x in [Quantized(each) for each in activation_formats(target, weight)]:
            return Packing(instruction.panel, instruction.depth, instruction.rhs)
        return None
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


def plan_dot(dot: ir.Dot, target: TileTarget, tiling: Tiling, bounds: Bounds) -> DotPlan:
    lhs, (rhs,) = dot.operands[0], dot.operands[1].operands
    columns = dot.axes[1]
    instruction, packed = _plain(target, dot.dtype), packed_view(rhs)

    if isinstance(rhs, ir.Decoded) and isinstance(lhs, ir.Decoded):
        integer = _find(target, DType.INT8)
        if (
            integer
            and packed
            and packed.packing == Packing(integer.panel, integer.depth, integer.rhs)
            and lhs.format in activation_formats(target, Quantized(rhs.format))
            and _spans(rhs.index[0], columns, packed.shape[0], bounds)
            and all(
                _spans(x.index[-1], dot.axis, packed.shape[1] * x.format.group, bounds)
                for x in (lhs, rhs)
            )
            and is_safe(lhs.index[:-1], lhs.fields["codes"], bounds)
            and lhs.fields["codes"].shape[-2] == packed.shape[1]
        ):
            return DotPlan(integer, integer.block[1], lhs, rhs)

    direct_lhs = (
        lhs if isinstance(lhs, ir.Load) and is_safe(lhs.operands, lhs.view, bounds) else None
    )
    if isinstance(rhs, ir.Load) and packed and packed.packing:
        paired = _find(target, rhs.dtype) if packed.packing.depth > 1 else instruction
        if (
            paired
            and packed.packing == Packing(paired.panel, paired.depth)
            and (paired.depth == 1 or lhs.dtype is paired.lhs)
            and _spans(rhs.operands[0], columns, packed.shape[0], bounds)
            and _spans(rhs.operands[1], dot.axis, packed.shape[1], bounds)
        ):
            if paired.depth > 1 and direct_lhs and not runs_along(direct_lhs, dot.axis):
                direct_lhs = None
            return DotPlan(paired, paired.block[1], direct_lhs, rhs)

    size, length = tiling.sizes.get(columns, instruction.panel), bounds.length(columns)
    vectors = min(instruction.block[1], ceil_div(size, instruction.lanes))
    width = vectors * instruction.lanes
    # The driver reads whole blocks of columns, so the last one must not overhang the tensor.
    if (
        isinstance(rhs, ir.Load)
        and is_safe(rhs.operands, rhs.view, bounds)
        and runs_along(rhs, columns)
        and bounds.of(columns.start) == (0, 0)
        and length is not None
        and length % width == size % width == 0
    ):
        return DotPlan(instruction, vectors, direct_lhs, rhs)
    return DotPlan(instruction, vectors, direct_lhs, None)


def _spans(index: ir.Value, axis: ir.Axis, size: Dim, bounds: Bounds) -> bool:
    """Whether `index` is that of `axis`, which covers exactly `size`."""
    ends = bounds.of(axis.start), bounds.of(axis.stop)
    return isinstance(index, ir.Index) and index.axis is axis and ends == ((0, 0), (size, size))


def is_safe(index: tuple[ir.Value, ...], view: ir.View, bounds: Bounds) -> bool:
    """Whether no element needs a check of its own, and none can change before it is read."""
    in_range = all(
        not i.axes or bounds.inside(i, n) for i, n in zip(index, view.shape, strict=False)
    )
    return in_range and not view.buffer.writable and not view.dtype.is_packed


def runs_along(load: ir.Load, axis: ir.Axis) -> bool:
    """Whether neighbours along `axis` are neighbours in memory."""
    *others, last = load.operands
    stride = load.view.layout.strides[-1]
    return (
        isinstance(last, ir.Index)
        and last.axis is axis
        and stride.step == stride.panel == 1
        and not any(axis in other.axes for other in others)
    )
