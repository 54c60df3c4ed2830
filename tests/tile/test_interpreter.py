"""The reference interpreter runs the library's sources to NumPy's results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tilework import dtypes, tile
from tilework.compiler.packing import pack_weight, packed_bytes
from tilework.dtypes import INT4_BLOCKS, INT8_ACTIVATIONS, INT8_BLOCKS, DType, Quantized
from tilework.ir import symbol
from tilework.ops.library import matmul, norms, paged_attention, sampling
from tilework.tile import Buffer, Packing

FP32 = DType.FP32


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def stored(array, dtype=None):
    """A tensor as a kernel takes it: its description and its bytes."""
    dtype = dtype or dtypes.from_numpy_dtype(array.dtype)
    if isinstance(dtype, Quantized):
        return Buffer(array.shape, dtype), dtypes.quantize(array, dtype)
    return Buffer(array.shape, dtype), dtypes.to_storage(dtypes.cast(array, dtype), dtype)


def decoded(buffer, data):
    if isinstance(buffer.dtype, Quantized):
        return dtypes.dequantize(data, buffer.dtype, buffer.shape)
    return dtypes.from_storage(data, buffer.dtype, buffer.shape).astype(np.float64)


def interpret(source, shape, *inputs, dtype=FP32, tile_size=16, **attributes):
    buffers, data = zip(*(x if isinstance(x, tuple) else stored(x) for x in inputs), strict=True)
    out = Buffer(shape, dtype, writable=True), np.zeros(dtypes.storage_bytes(dtype, shape), "u1")
    kernel = source.trace(out[0], *buffers, **attributes)
    tile.interpret(kernel, [out[1], *data], tile_size=tile_size)
    return decoded(*out)


def packed(buffer, data, packing):
    (rows, depth), dtype = buffer.shape, buffer.dtype
    out = np.zeros(packed_bytes(dtype, buffer.shape, packing), np.uint8)
    padded = Buffer((rows + -rows % packing.panel, depth), dtype, True, packing)
    tile.interpret(pack_weight.trace(padded, buffer, packing=packing), [out, data])
    return Buffer(buffer.shape, dtype, packing=packing), out


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "packing"),
    [
        (FP32, FP32, None),
        (FP32, FP32, Packing(16, 1)),
        (DType.BF16, DType.BF16, Packing(8, 2)),
        (FP32, Quantized(INT4_BLOCKS), None),
        (Quantized(INT8_ACTIVATIONS), Quantized(INT4_BLOCKS), Packing(16, 4, DType.UINT8)),
        (Quantized(INT8_ACTIVATIONS), Quantized(INT8_BLOCKS), Packing(16, 4, DType.UINT8)),
        (Quantized(INT8_ACTIVATIONS), Quantized(INT8_BLOCKS), Packing(8, 4, DType.INT8)),
    ],
    ids=str,
)
def test_linear_takes_any_type_and_layout_of_weight(x_dtype, weight_dtype, packing):
    x, weight = stored(normal(19, 96), x_dtype), stored(normal(37, 96), weight_dtype)
    result = interpret(matmul.linear, (19, 37), x, packed(*weight, packing) if packing else weight)
    assert_allclose(result, decoded(*x) @ decoded(*weight).T, atol=2e-5)


def test_norms():
    x, weight, bias = normal(19, 50), normal(50), normal(1, 50)[0]
    rms = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * weight
    layer = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1) * weight
    assert_allclose(interpret(norms.rms_norm, x.shape, x, weight, eps=0.1), rms, atol=2e-6)
    result = interpret(norms.layer_norm, x.shape, x, weight, bias, eps=0.1)
    assert_allclose(result, layer + bias, atol=2e-6)
    assert_allclose(interpret(norms.softmax, x.shape, x, axis=0), softmax(x.T).T, atol=1e-6)


def test_paged_attention_follows_each_request_through_its_pages():
    q, keys, values = normal(10, 6, 8), normal(5, 2, 8, 4), normal(5, 2, 4, 8)
    positions, starts = np.int32([*range(2, 11), 5]), np.int32([0, 9, 10])
    table = np.int32([[3, 0, 4], [2, 1, 0]])
    inputs = q, keys, values, positions, starts, table
    result = interpret(paged_attention.attend_pages, q.shape, *inputs, scale=0.5)
    for token, head in np.ndindex(10, 6):
        pages, seen = table[token // 9], positions[token] + 1
        k = np.concatenate(keys[pages, head // 3], axis=1)[:, :seen]
        v = np.concatenate(values[pages, head // 3])[:seen]
        assert_allclose(result[token, head], softmax(q[token, head] @ k * 0.5) @ v, atol=2e-6)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "allowed"),
    [(0, 0, 1, {2}), (1, 0, 1, {0, 1, 2, 3}), (1, 2, 1, {0, 2}), (1, 0, 0.8, {0, 2, 3})],
)
def test_sampling_draws_from_the_tokens_that_its_settings_allow(temperature, top_k, top_p, allowed):
    rows = 40
    logits = np.tile(np.log(np.float32([0.3, 0.15, 0.35, 0.2])), (rows, 1))
    settings = np.float32(temperature), np.int32(top_k), np.float32(top_p)
    heat, *limits = (np.full(rows, x) for x in (*settings, np.float32(0)))
    bounds = interpret(sampling.sample_bounds, (rows, 2), logits, heat, *limits, dtype=DType.INT32)
    inputs = np.int32(bounds), heat, np.arange(rows), np.zeros(rows, np.int32)
    draws = interpret(sampling.sample_within, (rows,), logits, *inputs, dtype=DType.INT32)
    assert set(draws) == allowed


@tile.kernel
def convert(out, x):
    for at in tile.grid(*out.shape):
        out[at] = x[at]


@pytest.mark.parametrize("tile_size", [5, 64])
def test_a_block_is_encoded_whole_whatever_the_tile_size(tile_size):
    x, dtype = normal(3, 96), Quantized(INT8_BLOCKS)
    result = interpret(convert, x.shape, x, dtype=dtype, tile_size=tile_size)
    assert_array_equal(result, decoded(*stored(x, dtype)))


def test_symbols_take_their_values_at_each_run():
    shape = (symbol("n"), 2)
    kernel = convert.trace(Buffer(shape, DType.UINT8, writable=True), Buffer(shape, DType.UINT8))
    for n in (0, 1, 3):
        out = np.zeros(8, np.uint8)
        tile.interpret(kernel, [out, np.ones(8, np.uint8)], {"n": n})
        assert out.sum() == 2 * n
