"""The block formats of GGUF files, byte for byte. Tilework reads them and does not write them."""

from functools import partial

from tilework.dtypes.blocks import Affine, Block, BlockFormat, Field, Namespace, Value
from tilework.dtypes.dtype import DType
from tilework.dtypes.scaled import MXFP4

UINT8, FP16 = DType.UINT8, DType.FP16

_SCALE, _OFFSET = Field("scale", FP16), Field("offset", FP16)
_NIBBLES, _FIFTH_BITS = Field("nibbles", UINT8, 16), Field("high", UINT8, 4)
_SUPER_SCALES = _SCALE, _OFFSET, Field("factors", UINT8, 12)
_UNSIGNED = tuple(range(16))
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _bits(xp: Namespace, block: Block, field: str, index: Value, width: int, run: int) -> Value:
    """An element's `width` bits. Each run of bytes holds several runs of elements, lowest first."""
    runs = 8 // width
    byte = block(field, index // (run * runs) * run + index % run)
    return byte >> xp.astype(index // run % runs * width, UINT8) & (1 << width) - 1


def _decode_small(
    xp: Namespace, block: Block, index: Value, *, bits: int, has_offset: bool
) -> Affine:
    codes = _bits(xp, block, "nibbles", index, 4, 16)
    if bits == 5:
        codes = codes | _bits(xp, block, "high", index, 1, 1) << 4
    return Affine(codes, block("scale"), block("offset") if has_offset else None)


def _small(
    name: str, *fields: Field, levels: tuple[float, ...] | None = None, zero: int = 0
) -> BlockFormat:
    bits = 4 + (_FIFTH_BITS in fields)
    decode = partial(_decode_small, bits=bits, has_offset=_OFFSET in fields)
    return BlockFormat(name, 32, fields, levels=levels, code_bits=bits, zero=zero, decode=decode)


def _decode_mxfp4(xp: Namespace, block: Block, index: Value) -> Affine:
    # The levels are doubled, so the scale is 2**(code - 128). No code stands for NaN here.
    code = xp.astype(block("scale"), DType.UINT16)
    bits = xp.where(code < 2, (code + 1) << 5, (code - 1) << 7)
    return Affine(_bits(xp, block, "nibbles", index, 4, 16), xp.bitcast(bits, DType.BF16))


def _decode_super(xp: Namespace, block: Block, index: Value, *, bits: int) -> Affine:
    """Each run of 32 has two factors of 6 bits. The last four runs borrow the others' top bits."""
    codes = _bits(xp, block, "nibbles", index, 4, 32)
    if bits == 5:
        codes = codes | _bits(xp, block, "high", index, 1, 32) << 4
    first, second, shared = (block("factors", index // 32 % 4 + start) for start in (0, 4, 8))
    scale_factor = xp.where(index < 128, first & 63, shared & 15 | first >> 6 << 4)
    offset_factor = xp.where(index < 128, second & 63, shared >> 4 | second >> 6 << 4)
    return Affine(codes, block("scale"), -block("offset"), scale_factor, offset_factor)


def _decode_q6_k(xp: Namespace, block: Block, index: Value) -> Affine:
    codes = _bits(xp, block, "nibbles", index, 4, 64) | _bits(xp, block, "high", index, 2, 32) << 4
    return Affine(codes, block("scale"), scale_factor=block("factors", index // 16))


_SUPER_NIBBLES = Field("nibbles", UINT8, 128)

# By GGUF's name for each.
FORMATS = {
    format.name.removeprefix("ggml_").upper(): format
    for format in (
        BlockFormat(
            "ggml_q8_0",
            group=32,
            fields=(_SCALE, Field("codes", DType.INT8, 32)),
            decode=lambda xp, block, index: Affine(block("codes", index), block("scale")),
        ),
        _small("ggml_q4_0", _SCALE, _NIBBLES, levels=tuple(range(-8, 8))),
        _small("ggml_q4_1", _SCALE, _OFFSET, _NIBBLES, levels=_UNSIGNED),
        _small("ggml_q5_0", _SCALE, _FIFTH_BITS, _NIBBLES, zero=16),
        _small("ggml_q5_1", _SCALE, _OFFSET, _FIFTH_BITS, _NIBBLES),
        _small("ggml_iq4_nl", _SCALE, _NIBBLES, levels=_NONLINEAR),
        BlockFormat(
            "ggml_mxfp4",
            group=32,
            fields=(Field("scale", UINT8), _NIBBLES),
            levels=MXFP4.levels,
            decode=_decode_mxfp4,
        ),
        BlockFormat(
            "ggml_q4_k",
            group=256,
            fields=(*_SUPER_SCALES, _SUPER_NIBBLES),
            levels=_UNSIGNED,
            decode=partial(_decode_super, bits=4),
        ),
        BlockFormat(
            "ggml_q5_k",
            group=256,
            fields=(*_SUPER_SCALES, Field("high", UINT8, 32), _SUPER_NIBBLES),
            code_bits=5,
            decode=partial(_decode_super, bits=5),
        ),
        BlockFormat(
            "ggml_q6_k",
            group=256,
            fields=(
                _SUPER_NIBBLES,
                Field("high", UINT8, 64),
                Field("factors", DType.INT8, 16),
                _SCALE,
            ),
            code_bits=6,
            zero=32,
            run=16,
            decode=_decode_q6_k,
        ),
    )
}
