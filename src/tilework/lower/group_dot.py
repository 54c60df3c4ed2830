"""The dot drivers for a group: per thread, and on a matrix unit. Both read staged factors."""

from functools import reduce
from itertools import product
from typing import TYPE_CHECKING

from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Point
from tilework.lower.instructions import multiply_add
from tilework.lower.loops import UNROLLED, MatrixMultiply, Memory, SharedMatrix
from tilework.lower.placement import Holder
from tilework.tile import MatrixInstruction, ir

if TYPE_CHECKING:
    from tilework.lower.group import GroupFrame


def lower_dot(frame: "GroupFrame", dot: ir.Dot, result: Holder, from_zero: bool) -> None:
    code, fragments, width = frame.code, frame.fragments[dot.axes], dot.dtype.alignment
    own = frame.registers_of(result)
    totals = own or frame.allocate_private(dot.dtype, fragments.slots)
    if from_zero or not own:
        with code.loop(0, fragments.slots, 1, UNROLLED) as slot:
            code.store(totals, slot * width, ex.constant(0, dot.dtype))
    if fragments.instruction:
        _on_matrix_unit(frame, dot, totals, fragments.instruction)
    else:
        _per_thread(frame, dot, totals)
    if not own:
        with frame.fenced(), frame.slots(dot.axes) as point:
            assert point.slot is not None
            total = code.load(totals, point.slot * width, dot.dtype)
            frame.keep(result, point, total if from_zero else frame.read(result, point) + total)


def _per_thread(frame: "GroupFrame", dot: ir.Dot, totals: Memory) -> None:
    code, fragments = frame.code, frame.fragments[dot.axes]

    def factor(side: int, repeat: int, k: Expr) -> Expr:
        axis, offset = dot.axes[side], fragments.origin(side, frame.threads.index, repeat)
        if fragments.extent(side) > frame.tiling.sizes[axis]:
            # Threads that overhang the tile compute its last element again, and drop it.
            offset = ex.minimum(offset, frame.tiling.sizes[axis] - 1)
        element = frame.read(dot.operands[side], Point({axis: offset, dot.axis: k}))
        return ex.cast(element, dot.dtype)

    with code.loop(0, frame.spans[dot.axis].length) as k:
        lhs, rhs = ([factor(side, i, k) for i in range(fragments.repeats[side])] for side in (0, 1))
        for slot, pair in enumerate(product(lhs, rhs)):
            at = slot * dot.dtype.alignment
            code.store(totals, at, multiply_add(code.load(totals, at, dot.dtype), *pair))


def _on_matrix_unit(
    frame: "GroupFrame", dot: ir.Dot, totals: Memory, instruction: MatrixInstruction
) -> None:
    code, fragments, thread = frame.code, frame.fragments[dot.axes], frame.threads.index
    depth, per_word = instruction.shape[2], 4 // instruction.operand.alignment

    def factor(side: int, repeat: int, k: Expr) -> tuple[Expr, ...] | SharedMatrix:
        axis, tile = dot.axes[side], frame.tile(dot.operands[side])
        origin, layout = (
            fragments.origin(side, thread, repeat),
            (instruction.lhs, instruction.rhs)[side],
        )
        is_transposed = list(tile.sizes)[-1] is axis
        if layout is None:
            corner = tile.address({axis: origin, dot.axis: k}).offset
            return SharedMatrix(
                tile.memory, corner, tile.stride(dot.axis), tile.stride(axis), is_transposed
            )

        def load(item: int, dtype: DType) -> Expr:
            across, along = layout(thread % instruction.threads, item)
            address = tile.address({axis: origin + across, dot.axis: k + along})
            return ex.convert(code.load(tile.memory, address.offset, dtype), DType.UINT32)

        def word(first: int) -> Expr:
            if not is_transposed:
                # The items of a word are neighbours along the shared axis.
                return load(first, DType.UINT32)
            narrow = ex.unsigned(instruction.operand)
            parts = (load(first + i, narrow) << i * narrow.bits for i in range(per_word))
            return reduce(lambda a, b: a | b, parts)

        items = instruction.shape[side] * depth // instruction.threads
        return tuple(map(word, range(0, items, per_word)))

    # Staging has filled what lies past the end of the shared axis with zeros.
    with code.loop(0, frame.spans[dot.axis].length, depth) as k:
        lhs, rhs = ([factor(side, i, k) for i in range(fragments.repeats[side])] for side in (0, 1))
        for repeat, pair in enumerate(product(lhs, rhs)):
            at = ex.lift(repeat * fragments.items * dot.dtype.alignment)
            code.body.append(MatrixMultiply(instruction, totals, at, *pair))
