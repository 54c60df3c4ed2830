import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilework.dtypes import (
    INT4_BLOCKS,
    INT6_BLOCKS,
    INT8_ACTIVATIONS,
    INT8_BLOCKS,
    INT8_SHIFTED,
    Affine,
    BlockFormat,
    DType,
    Field,
    Quantized,
    dequantize,
    is_finite,
    quantize,
    storage_bytes,
)
from tilework.errors import ArgumentError, RegistryError, ShapeError, UnsupportedError
from tilework.ir import symbol

FORMATS = [INT4_BLOCKS, INT6_BLOCKS, INT8_BLOCKS, INT8_ACTIVATIONS]
WEIGHTS = (np.random.default_rng(0).standard_t(6, (512, 32)) * 0.05).astype(np.float32)


def round_trip(x, format):
    return dequantize(quantize(x, format), format, x.shape)


def squared_error(approximation):
    return np.mean((approximation - WEIGHTS) ** 2)


def test_int4_has_less_error_than_q4_0_in_as_many_bytes():
    scale = np.take_along_axis(WEIGHTS, np.abs(WEIGHTS).argmax(1)[:, None], 1) / -8
    q4_0 = np.clip(np.rint(WEIGHTS / scale), -8, 7) * scale.astype(np.float16)
    assert INT4_BLOCKS.block_bytes == 18
    assert squared_error(round_trip(WEIGHTS, INT4_BLOCKS)) < 0.75 * squared_error(q4_0)


def test_int6_has_less_error_than_plain_rounding_to_6_bits():
    scale = np.take_along_axis(WEIGHTS, np.abs(WEIGHTS).argmax(1)[:, None], 1) / -32
    plain = np.clip(np.rint(WEIGHTS / scale), -32, 31) * scale.astype(np.float16)
    assert INT6_BLOCKS.block_bytes == 26
    assert squared_error(round_trip(WEIGHTS, INT6_BLOCKS)) < 0.9 * squared_error(plain)


def test_int8_has_less_error_than_q8_0_in_as_many_bytes():
    scale = np.abs(WEIGHTS).max(1, keepdims=True) / 127
    q8_0 = np.rint(WEIGHTS / scale) * scale.astype(np.float16)
    assert INT8_BLOCKS.block_bytes == 34
    assert squared_error(round_trip(WEIGHTS, INT8_BLOCKS)) < 0.85 * squared_error(q8_0)


def test_activations_carry_the_correction_for_unsigned_weights():
    layout = np.dtype([("codes", "i1", 32), ("scale", "<f4"), ("correction", "<i4")])
    blocks = quantize(WEIGHTS, INT8_ACTIVATIONS).view(layout)
    assert INT8_ACTIVATIONS.offset("correction") == 36
    assert_array_equal(np.abs(blocks["codes"]).max(1), 127)
    assert_array_equal(blocks["correction"], -128 * blocks["codes"].sum(1))
    error = np.abs(blocks["codes"] * blocks["scale"][:, None] - WEIGHTS)
    assert (error <= 0.501 * blocks["scale"][:, None]).all()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_zeros_stay_zeros(format):
    x = np.zeros((2, 32), np.float32)
    x[1, 5] = 3
    assert_array_equal(round_trip(x, format) == 0, x == 0)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("magnitude", [1e-4, 1e-6, 1e-20, 1e-42])
def test_tiny_blocks_lose_no_more_than_their_own_size(format, magnitude):
    x = WEIGHTS * np.float32(magnitude)
    assert (np.abs(round_trip(x, format) - x) <= np.abs(x)).all()


def test_int8_codes_stay_symmetric_under_a_subnormal_scale():
    codes = quantize(WEIGHTS * 1e-4, INT8_BLOCKS).reshape(-1, 34)[:, :32].view(np.int8)
    assert codes.min() == -127


@pytest.mark.parametrize("format", [INT4_BLOCKS, INT8_BLOCKS], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e8, -3e38])
def test_a_block_that_cannot_be_represented_is_detectable(format, bad):
    x = WEIGHTS[:3].copy()
    assert is_finite(quantize(x, format), format)
    x[1, 7] = bad
    assert not is_finite(quantize(x, format), format)


def test_blocks_may_run_along_any_axis():
    x = WEIGHTS.reshape(4, 64, 64)
    along_rows = round_trip(x.transpose(0, 2, 1), INT4_BLOCKS).transpose(0, 2, 1)
    assert_array_equal(round_trip(x, Quantized(INT4_BLOCKS, -2)), along_rows)


def test_a_format_may_have_offsets_and_two_level_scales():
    def decode(xp, block, index):
        inner = xp.astype(block("scales", index // 2), DType.FP32)
        scale = xp.astype(block("scale"), DType.FP32) * inner
        return Affine(block("codes", index), scale, offset=block("least"))

    fields = (
        Field("scale", DType.FP16),
        Field("least", DType.INT8),
        Field("scales", DType.UINT4, 2),
        Field("codes", DType.UINT4, 4),
    )
    format = BlockFormat("two_level", 4, fields, decode=decode)
    # A scale of 0.5, an offset of -1, inner scales of 2 and 4, and the codes 1, 2, 3 and 4.
    data = np.array([0x00, 0x38, 0xFF, 0x42, 0x21, 0x43], np.uint8)
    assert dequantize(data, format, (4,)).tolist() == [0, 1, 5, 7]
    with pytest.raises(UnsupportedError, match="only be read"):
        quantize(np.zeros(4), format)


def test_sizes_may_be_symbolic():
    tokens = symbol("tokens")
    assert storage_bytes(Quantized(INT4_BLOCKS), (tokens, 960)) == 540 * tokens
    assert storage_bytes(DType.INT4, (tokens, 3)) == (3 * tokens + 1) // 2


def test_a_name_identifies_one_format():
    assert pickle.loads(pickle.dumps(INT4_BLOCKS)) is BlockFormat.named("int4") is INT4_BLOCKS
    with pytest.raises(RegistryError, match="already"):
        BlockFormat("int4", 32, (), decode=INT4_BLOCKS.decode)
    with pytest.raises(RegistryError, match="int4, int6, int8"):
        BlockFormat.named("int5")


def test_partial_blocks_and_axes_from_the_front_are_refused():
    with pytest.raises(ShapeError, match="multiple of 32"):
        quantize(np.zeros(33), INT4_BLOCKS)
    with pytest.raises(ArgumentError, match="from the end"):
        Quantized(INT4_BLOCKS, 0)


def test_shifted_blocks_round_to_the_least_power_of_two_that_fits():
    x = np.ldexp(np.random.default_rng(0).standard_normal((200, 32)), np.arange(-90, 110)[:, None])
    x = x.astype(np.float32)
    scale = 2.0 ** np.ceil(np.log2(np.abs(x).max(axis=1, keepdims=True).astype(float) / 127))
    decoded = dequantize(quantize(x, INT8_SHIFTED), INT8_SHIFTED, x.shape)
    np.testing.assert_array_equal(decoded, np.rint(x / scale) * scale)
    x[:2, 0] = np.nan, np.inf
    assert np.isnan(dequantize(quantize(x[:2], INT8_SHIFTED), INT8_SHIFTED, (2, 32))).all()
