"""The tensor cores' instructions: their fragments' layouts, and their PTX."""

from itertools import count
from typing import Any

from tilework.dtypes import DType
from tilework.lower.c_family import CWriter
from tilework.lower.loops import MatrixMultiply, SharedMatrix
from tilework.tile import MatrixInstruction

WARP, WARPGROUP = 32, 128

_TYPES = {
    DType.FP16: "f16",
    DType.BF16: "bf16",
    DType.FP8_E4M3: "e4m3",
    DType.FP8_E5M2: "e5m2",
    DType.INT8: "s8",
    DType.FP32: "f32",
    DType.INT32: "s32",
}
# Every instruction takes this much of each factor's shared axis.
_DEPTH_BYTES = 32


def _result(thread: Any, item: Any) -> tuple[Any, Any]:
    """A warp has 16 rows. Of each 8 columns, a lane has two neighbours in two rows 8 apart."""
    row = thread // WARP * 16 + thread % WARP // 4 + item // 2 % 2 * 8
    return row, item // 4 * 8 + thread % 4 * 2 + item % 2


def _accumulator(operand: DType) -> DType:
    return DType.FP32 if operand.is_float else DType.INT32


def _mma(operand: DType) -> MatrixInstruction:
    """Four lanes share a row, and each has one word of its first half and one of its second."""
    depth, per_word = _DEPTH_BYTES // operand.alignment, 4 // operand.alignment

    def along(lane: Any, item: Any, half: Any) -> Any:
        return half * (depth // 2) + lane % 4 * per_word + item % per_word

    def lhs(lane: Any, item: Any) -> tuple[Any, Any]:
        word = item // per_word
        return lane // 4 + word % 2 * 8, along(lane, item, word // 2)

    def rhs(lane: Any, item: Any) -> tuple[Any, Any]:
        return lane // 4, along(lane, item, item // per_word)

    total = _accumulator(operand)
    types = ".".join(_TYPES[dtype] for dtype in (total, operand, operand, total))
    name = f"mma.sync.aligned.m16n8k{depth}.row.col.{types}"
    return MatrixInstruction(name, (16, 8, depth), WARP, operand, total, _result, lhs, rhs)


def _wgmma(operand: DType, columns: int) -> MatrixInstruction:
    depth, total = _DEPTH_BYTES // operand.alignment, _accumulator(operand)
    types = ".".join(_TYPES[dtype] for dtype in (total, operand, operand))
    name, shape = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{types}",
        (64, columns, depth),
    )
    return MatrixInstruction(name, shape, WARPGROUP, operand, total, _result, None, None)


MMA = tuple(map(_mma, (DType.FP16, DType.BF16, DType.INT8)))
MMA_FP8 = tuple(map(_mma, (DType.FP8_E4M3, DType.FP8_E5M2)))
# FP8 is left to `mma`, since `wgmma` is known to sum those products in fewer bits than FP32.
WGMMA = tuple(_wgmma(each.operand, columns) for each in MMA for columns in (128, 64, 32))


def descriptor_strides(factor: SharedMatrix) -> int:
    """A descriptor for no swizzling, but for the address in its low 14 bits. Fields count 16 bytes.

    In either orientation the leading offset is along the shared axis, and the stride across it.
    """
    return factor.depth_stride >> 4 << 16 | factor.stride >> 4 << 32


def write_matrix(writer: CWriter, statement: MatrixMultiply) -> str:
    instruction, lhs, rhs = statement.instruction, statement.lhs, statement.rhs
    total, numbers = instruction.accumulator, count()

    def vector(length: int) -> str:
        return "{" + ", ".join(f"%{next(numbers)}" for _ in range(length)) + "}"

    items = instruction.shape[0] * instruction.shape[1] // instruction.threads
    offsets = (writer.value(statement.offset + i * total.alignment) for i in range(items))
    constraint = "+f" if total.is_float else "+r"
    outputs = [f'"{constraint}"({writer.load(statement.memory, at, total)})' for at in offsets]
    totals = vector(items)
    if isinstance(lhs, SharedMatrix) and isinstance(rhs, SharedMatrix):
        inputs = [f'"l"({_descriptor(writer, factor)})' for factor in (lhs, rhs)]
        # Add to the totals; and for 16-bit types negate neither factor, and transpose as needed.
        operands = [totals, f"%{next(numbers)}", f"%{next(numbers)}", "1"]
        if instruction.operand.bits == 16:
            operands += ["1", "1", str(int(lhs.is_transposed)), str(int(rhs.is_transposed))]
        # In one statement, nothing can touch the totals' registers while the unit has them.
        text = (
            f"wgmma.fence.sync.aligned; {instruction.name} {', '.join(operands)}; "
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        )
        return f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory")'
    assert isinstance(lhs, tuple) and isinstance(rhs, tuple)
    inputs = [f'"r"({writer.value(word)})' for word in (*lhs, *rhs)]
    text = f"{instruction.name} {totals}, {vector(len(lhs))}, {vector(len(rhs))}, {totals};"
    return f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)})'


def _descriptor(writer: CWriter, factor: SharedMatrix) -> str:
    start = writer.pointer(factor.memory, writer.value(factor.offset))
    return f"{descriptor_strides(factor):#x}ull | (shared_address({start}) & 0x3ffff) >> 4"
