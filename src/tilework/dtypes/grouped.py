"""The codes of FP8 and compressed-tensors checkpoints, laid out with their scale in each block.

An FP32 scale holds any that those checkpoints have. Tilework reads these and does not write them.
"""

from tilework.dtypes.blocks import Affine, Block, BlockFormat, Field, Namespace, Value
from tilework.dtypes.dtype import DType

GROUPS = (256, 128, 64, 32, 16)

# As compressed-tensors packs them, raised by 8.
_INT4_LEVELS = tuple(range(-8, 8))


def _decode(xp: Namespace, block: Block, index: Value) -> Affine:
    return Affine(block("codes", index), block("scale"))


def _decode_asymmetric(xp: Namespace, block: Block, index: Value) -> Affine:
    scale = block("scale")
    return Affine(block("codes", index), scale, -scale, offset_factor=block("zero"))


def _format(dtype: DType, group: int, is_asymmetric: bool) -> BlockFormat:
    is_int4 = dtype is DType.INT4
    fields = Field("codes", DType.UINT4 if is_int4 else dtype, group), Field("scale", DType.FP32)
    return BlockFormat(
        f"{dtype.name.lower()}_by_{group}{'_asymmetric' if is_asymmetric else ''}",
        group,
        (*fields, Field("zero", DType.INT32)) if is_asymmetric else fields,
        levels=_INT4_LEVELS if is_int4 else None,
        decode=_decode_asymmetric if is_asymmetric else _decode,
    )


# By the codes' type, the group, and whether each group has a zero point.
FORMATS = {
    (dtype, group, is_asymmetric): _format(dtype, group, is_asymmetric)
    for dtype in (DType.INT4, DType.INT8, DType.FP8_E4M3, DType.FP8_E5M2, DType.FP4_E2M1)
    for group in GROUPS
    for is_asymmetric in {False, dtype.is_integer}
}
