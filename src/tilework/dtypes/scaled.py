"""Formats that others define: plain types under FP32 scales, the OCP's microscaling, and NVFP4."""

from functools import partial

from tilework.dtypes.blocks import Affine, Block, BlockFormat, Field, Namespace, OuterScale, Value
from tilework.dtypes.dtype import DType
from tilework.dtypes.formats import Grid, divide

# E2M1's values by code, doubled. As integers they can feed an integer dot product, at the price of
# zero's sign.
_DOUBLED_E2M1 = tuple(sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12))
# E8M0 is an FP32's exponent field alone, with no zero and no infinity.
_E8M0_NAN = 255


def _round_to(xp: Namespace, x: Value, dtype: DType) -> Value:
    """To nearest, saturating. Integers stay symmetric about zero."""
    if dtype.is_float and not dtype.float_format.has_infinity:
        return xp.astype(x, dtype)
    x = xp.minimum(xp.maximum(x, -float(dtype.max)), float(dtype.max))
    return xp.astype(x if dtype.is_float else xp.round(x), dtype)


def _e2m1_codes(xp: Namespace, x: Value) -> Value:
    return xp.bitcast(xp.astype(x, DType.FP4_E2M1), DType.UINT4)


def _plain_format(dtype: DType, granularity: str) -> BlockFormat:
    return BlockFormat(
        f"{dtype.name.lower()}_per_{granularity}",
        group=1,
        fields=(Field("codes", dtype),),
        outer=OuterScale(float(dtype.max), per_channel=granularity == "channel"),
        decode=lambda xp, block, index: Affine(block("codes"), 1.0),
        encode=lambda xp, x: {"codes": _round_to(xp, x, dtype)},
    )


def _encode_microscaled(dtype: DType, xp: Namespace, x: Value) -> dict[str, Value]:
    """The scale moves the block's greatest exponent to the greatest that `dtype` has."""
    format = dtype.float_format
    top = (format.largest_code >> format.mantissa_bits) - format.bias
    exponent = xp.bitcast(xp.block_max(xp.abs(x)), DType.UINT32) >> 23
    scale = xp.maximum(exponent, top) - top
    x = x * xp.bitcast(254 - scale << 23, DType.FP32)
    return {
        "codes": _e2m1_codes(xp, x) if dtype.is_packed else _round_to(xp, x, dtype),
        "scale": xp.astype(xp.where(exponent >= _E8M0_NAN, _E8M0_NAN, scale), DType.UINT8),
    }


def _decode_microscaled(dtype: DType, xp: Namespace, block: Block, index: Value) -> Affine:
    code = xp.astype(block("scale"), DType.UINT32)
    # The top bit of the mantissa makes 2**-127 of the least code, and NaN of the greatest.
    bits = xp.where((code == 0) | (code == _E8M0_NAN), code << 23 | 1 << 22, code << 23)
    scale = xp.bitcast(bits, DType.FP32)
    # BF16 holds any of these, and halves what packed weights spend on them.
    return Affine(
        block("codes", index), xp.astype(scale * 0.5, DType.BF16) if dtype.is_packed else scale
    )


def _microscaled_format(name: str, dtype: DType) -> BlockFormat:
    codes = Field("codes", DType.UINT4 if dtype.is_packed else dtype, 32)
    return BlockFormat(
        name,
        group=32,
        fields=(codes, Field("scale", DType.UINT8, nan=_E8M0_NAN)),
        levels=_DOUBLED_E2M1 if dtype.is_packed else None,
        decode=partial(_decode_microscaled, dtype),
        encode=partial(_encode_microscaled, dtype),
    )


def _nearest_power_of_two(xp: Namespace, x: Value) -> Value:
    return xp.bitcast(xp.bitcast(x * 2**0.5, DType.UINT32) & 0x7F800000, DType.FP32)


def _nearest_e2m1(xp: Namespace, x: Value) -> Value:
    return xp.astype(xp.astype(x, DType.FP4_E2M1), DType.FP32)


def _mxfp4_fields(xp: Namespace, x: Value, scale: Value) -> dict[str, Value]:
    exponent = xp.astype(xp.bitcast(scale, DType.UINT32) >> 23, DType.UINT8)
    return {"codes": _e2m1_codes(xp, divide(xp, x, scale)), "scale": exponent}


def _encode_nvfp4(xp: Namespace, x: Value) -> dict[str, Value]:
    scale = xp.astype(xp.block_max(xp.abs(x)) / DType.FP4_E2M1.max, DType.FP8_E4M3)
    return {"codes": _e2m1_codes(xp, divide(xp, x, xp.astype(scale, DType.FP32))), "scale": scale}


def _decode_nvfp4(xp: Namespace, block: Block, index: Value) -> Affine:
    return Affine(block("codes", index), xp.astype(block("scale"), DType.FP32) * 0.5)


# By element type and granularity, the formats that have no scale but the outer ones.
PLAIN_FORMATS = {
    (dtype, granularity): _plain_format(dtype, granularity)
    for dtype in (DType.FP8_E4M3, DType.FP8_E5M2, DType.FP4_E2M1, DType.INT8, DType.INT4)
    for granularity in ("tensor", "channel")
}
MXFP4 = _microscaled_format("mxfp4", DType.FP4_E2M1)
MXFP4_GRID = Grid(((3.5, 4.5), (5.5, 7)), _nearest_power_of_two, _nearest_e2m1, _mxfp4_fields)
MXFP8 = _microscaled_format("mxfp8", DType.FP8_E4M3)
MXFP8_E5M2 = _microscaled_format("mxfp8_e5m2", DType.FP8_E5M2)
NVFP4 = BlockFormat(
    "nvfp4",
    group=16,
    fields=(Field("codes", DType.UINT4, 16), Field("scale", DType.FP8_E4M3)),
    levels=_DOUBLED_E2M1,
    outer=OuterScale(DType.FP4_E2M1.max * DType.FP8_E4M3.max),
    decode=_decode_nvfp4,
    encode=_encode_nvfp4,
)
