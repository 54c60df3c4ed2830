from functools import partial
from itertools import product

import numpy as np
import pytest
from conformance import (
    assert_close,
    assert_same,
    has_identical_rows,
    name_of,
    normal,
    run,
    stored_as,
)

import tilework as tw
from tilework.dtypes import (
    INT4_BLOCKS,
    INT6_BLOCKS,
    INT8_ACTIVATIONS,
    INT8_BLOCKS,
    BlockFormat,
    DType,
    cast,
    dequantize,
)
from tilework.lower import activation_formats
from tilework.ops import Precision

ACCURACY, SPEED = Precision.ACCURACY, Precision.SPEED
ANY_ROWS = {0: {0: "rows"}}


def as_multiplied(x, weight, precision, device):
    """The values of `x` once it has been brought down to the weight's precision."""
    narrower = {DType.BF16: DType.BF16}
    if device.target.dot_instructions:
        # Only a CPU has integer instructions for quantized weights.
        narrower |= {
            INT4_BLOCKS: activation_formats(device.target, tw.Quantized(INT4_BLOCKS))[0],
            INT6_BLOCKS: INT8_ACTIVATIONS,
            INT8_BLOCKS: INT8_ACTIVATIONS,
        }
    dtype = narrower.get(weight, DType.FP32) if precision is SPEED else DType.FP32
    return stored_as(dtype, x, device)[1]


@pytest.mark.parametrize(
    ("dtype", "precision", "depth", "is_packed"),
    [
        (DType.FP32, ACCURACY, 301, True),
        (DType.FP32, ACCURACY, 301, False),
        (DType.FP16, SPEED, 37, True),
        (DType.BF16, ACCURACY, 38, True),
        (DType.BF16, SPEED, 302, True),
        (DType.BF16, SPEED, 37, True),
        (DType.BF16, SPEED, 38, False),
        (INT8_BLOCKS, SPEED, 288, True),
        (INT8_BLOCKS, ACCURACY, 96, False),
        (INT6_BLOCKS, SPEED, 288, True),
        (INT4_BLOCKS, SPEED, 288, True),
        (INT4_BLOCKS, SPEED, 96, False),
        (INT4_BLOCKS, ACCURACY, 96, True),
    ],
    ids=name_of,
)
def test_linear_is_right_and_a_row_ignores_its_neighbours(
    device, dtype, precision, depth, is_packed
):
    x = normal(103, depth)
    weight, w = stored_as(dtype, normal(77, depth, seed=1), device)
    # A captured weight is a constant, which the compiler may pack.
    function = (lambda x, _: tw.nn.linear(x, weight)) if is_packed else tw.nn.linear
    linear = tw.jit(function, symbolic=ANY_ROWS, precision=precision)

    whole = linear(tw.asarray(x, device=device), weight).numpy()
    a = as_multiplied(x, dtype, precision, device)
    expected, scale = a @ w.T, np.abs(a) @ np.abs(w).T
    assert_close(whole, expected, scale)
    for rows in range(14):
        part = slice(7 * rows, 8 * rows)
        alone = linear(tw.asarray(x[part], device=device), weight).numpy()
        assert_close(alone, expected[part], scale[part])
        if has_identical_rows(device):
            assert_same(alone, whole[part])
    assert len(linear.compiled) == 1


@pytest.mark.parametrize("dtype", [DType.BF16, DType.FP16], ids=name_of)
def test_linear_of_narrow_floats_accumulates_in_fp32(device, dtype):
    x, bias = normal(2, 5, 1030, dtype=dtype), normal(19, seed=2)
    weight, w = stored_as(dtype, normal(19, 1030, seed=1), device)
    y = run(device, lambda x, b: tw.nn.linear(x, weight, b, dtype=tw.float32), x, bias)
    assert_close(y, x.astype(float) @ w.T + bias, scale=np.abs(x.astype(float)) @ np.abs(w).T)


def test_a_transposed_matrix_times_a_vector_is_right(device):
    a, v = normal(70, 37), normal(70, seed=1)
    assert_close(run(device, lambda a, v: a.T @ v, a, v), v @ a, scale=np.abs(v) @ np.abs(a))


def test_linear_of_one_output_is_right(device):
    x, (weight, w) = normal(9, 70), stored_as(DType.FP32, normal(1, 70, seed=1), device)
    y = run(device, lambda x: tw.nn.linear(x, weight), x)
    assert_close(y, x @ w.T, scale=np.abs(x) @ np.abs(w).T)


def test_byte_products_do_not_saturate_at_16_bits(device):
    codes = np.repeat(np.array([[127], [-127], [-128]], np.int8), 32, axis=1)
    scales = np.ones((3, 1), np.float16)
    data = np.concatenate([codes.view(np.uint8), scales.view(np.uint8)], axis=1).reshape(-1)
    weight = tw.Tensor.from_storage(data, codes.shape, tw.Quantized(INT8_BLOCKS), device)
    x = codes[:2].astype(np.float32)
    assert_same(run(device, lambda x: tw.nn.linear(x, weight), x, precision=SPEED), x @ codes.T)

    a, b = np.full((1, 2), 255, np.uint8), np.full((2, 2), 127, np.int8)
    assert run(device, partial(tw.matmul, dtype=tw.int32), a, b).tolist() == [[64_770] * 2]


@pytest.mark.parametrize("name", ["ggml_q4_0", "ggml_q4_1", "ggml_mxfp4", "int4"])
def test_the_largest_four_bit_products_do_not_overflow_16_bits(device, name):
    """Row i of the weight has code i throughout."""
    format, x = BlockFormat.named(name), np.repeat(np.float32([[63], [-63]]), 32, axis=1)
    blocks = np.zeros((16, format.block_bytes), np.uint8)
    one = [127] if name == "ggml_mxfp4" else np.float16([1]).view(np.uint8)
    blocks[:, format.offset("scale") :][:, : len(one)] = one
    blocks[:, format.offset("codes" if name == "int4" else "nibbles") :][:, :16] = (
        17 * np.arange(16)[:, None]
    )
    weight = tw.Tensor.from_storage(blocks.reshape(-1), (16, 32), tw.Quantized(format), device)
    y = run(device, lambda x: tw.nn.linear(x, weight), x, precision=SPEED)
    assert_close(y, x @ dequantize(blocks.reshape(-1), format, (16, 32)).T)


@pytest.mark.parametrize("magnitude", [1e-25, 1e-3, 1e25])
def test_four_bit_products_are_right_at_any_magnitude(device, magnitude):
    x, w = normal(7, 96) * np.float32(magnitude), normal(40, 96, seed=1)
    # Blocks of zeros, and scales that are subnormal or nearly the largest in FP16.
    x[0, :32], w[0, 32:64], w[1], w[2] = 0, 0, w[1] * 1e-4, w[2] * 1e6
    weight, w = stored_as(INT4_BLOCKS, w, device)
    y = run(device, lambda x: tw.nn.linear(x, weight), x, precision=SPEED)
    a = as_multiplied(x, INT4_BLOCKS, SPEED, device)
    assert_close(y, a @ w.T, scale=np.abs(a) @ np.abs(w).T)


def test_nan_in_a_quantized_weight_spoils_that_column_alone(device):
    w = normal(3, 64)
    w[1, 40] = np.nan
    weight, _ = stored_as(INT4_BLOCKS, w, device)
    y = run(device, lambda x: tw.nn.linear(x, weight), normal(2, 64), precision=SPEED)
    assert np.isnan(y).tolist() == [[False, True, False]] * 2


def test_nan_in_a_quantized_row_spoils_that_row_alone(device):
    x = normal(3, 64)
    x[1, 40] = np.nan
    weight, _ = stored_as(INT4_BLOCKS, normal(5, 64), device)
    y = run(device, lambda x: tw.nn.linear(x, weight), x, precision=SPEED)
    assert np.isnan(y).tolist() == [[False] * 5, [True] * 5, [False] * 5]


@pytest.mark.parametrize("dtype", [DType.FP32, INT4_BLOCKS], ids=name_of)
def test_gated_linear_is_one_kernel_with_the_right_result(device, dtype):
    x = normal(9, 96)
    (gate, g), (up, u) = (stored_as(dtype, normal(75, 96, seed=s), device) for s in (1, 2))
    gated = tw.jit(
        lambda x: tw.nn.silu(tw.nn.linear(x, gate)) * tw.nn.linear(x, up), precision=SPEED
    )
    a = as_multiplied(x, dtype, SPEED, device)
    expected = a @ g.T / (1 + np.exp(-a @ g.T)) * (a @ u.T)
    assert_close(gated(tw.asarray(x, device=device)).numpy(), expected)
    (compiled,) = gated.compiled.values()
    assert "gated_linear" in compiled.program.kernels[-1].name


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((97, 259), (259, 65), DType.FP32),
        ((2, 1, 7, 5), (3, 5, 64), DType.FP32),
        ((33,), (33,), DType.FP32),
        ((2, 3, 19), (19, 21), DType.BF16),
        ((2, 9, 70), (70,), DType.FP32),
        ((140_001,), (140_001,), DType.BF16),
    ],
    ids=name_of,
)
def test_matmul_of_floats_matches_numpy(device, left, right, dtype):
    a, b = normal(*left, dtype=dtype), normal(*right, seed=1, dtype=dtype)
    y = run(device, tw.matmul, a, b)
    a, b = a.astype(float), b.astype(float)
    assert_close(y, a @ b, scale=np.abs(a) @ np.abs(b))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT32, DType.UINT64, DType.FP64], ids=name_of)
def test_matmul_of_whole_numbers_is_exact_and_wraps(device, dtype):
    random = np.random.default_rng(0)
    a, b = (cast(random.integers(-(2**20), 2**20, s), dtype) for s in ((2, 5, 19), (19, 35)))
    assert_same(run(device, tw.matmul, a, b), a @ b)


def test_matmul_of_bytes_is_exact_in_any_mixture(device):
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 256, shape, np.uint8) for shape in ((6, 71), (71, 19)))
    # The extremes of both types meet each other.
    a[:4], b[:, :4] = np.array([[0], [127], [128], [255]]), [0, 127, 128, 255]
    pairs = [(a.view(x), b.view(y)) for x, y in product((np.int8, np.uint8), repeat=2)]

    def products(*factors):
        return [tw.matmul(*factors[i : i + 2], dtype=tw.int32) for i in range(0, len(factors), 2)]

    for y, (a, b) in zip(run(device, products, *sum(pairs, ())), pairs, strict=True):
        assert_same(y, np.matmul(a, b, dtype=np.int32))


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16, DType.INT8, DType.FP64], ids=name_of)
def test_transposed_and_ragged_factors_are_multiplied_exactly(device, dtype):
    random, wide = np.random.default_rng(0), DType.FP32 if dtype.is_float else DType.INT32
    a, b = (cast(random.integers(-9, 9, shape), dtype) for shape in ((69, 18), (35, 69)))
    y = run(device, lambda a, b: tw.matmul(a.T, b.T, dtype=wide), a, b)
    assert_same(y, cast(a.T.astype(int) @ b.T.astype(int), wide))


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16, DType.FP16, DType.INT8], ids=name_of)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_product_of_many_tiles_is_exact(dtype, is_symbolic):
    random, wide = np.random.default_rng(0), DType.FP32 if dtype.is_float else DType.INT32
    a, b = (cast(random.integers(-9, 9, shape), dtype) for shape in ((211, 2111), (2111, 331)))
    matmul = partial(tw.matmul, dtype=wide)
    symbolic = {0: {0: "m", 1: "k"}, 1: {0: "k", 1: "n"}, 2: {0: "k", 1: "m"}, 3: {0: "n", 1: "k"}}
    results = run(
        "cpu",
        lambda a, b, c, d: (matmul(a, b), matmul(c.T, d.T)),
        *(a, b, a.T, b.T),
        symbolic=symbolic if is_symbolic else {},
    )
    for y in results:
        assert_same(y, cast(a.astype(float) @ b.astype(float), wide))


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16], ids=name_of)
@pytest.mark.parametrize("columns", [1, 128])
def test_a_row_of_a_matmul_has_the_same_bits_whatever_the_shape(dtype, columns):
    a, b = normal(50, 1100, dtype=dtype), normal(1100, columns, seed=1, dtype=dtype)
    matmul = partial(tw.matmul, dtype=tw.float32)
    whole = run("cpu", matmul, a, b)
    assert_same(run("cpu", matmul, a[7], b), whole[7])
    assert_same(run("cpu", lambda a, b: matmul(a, b.T), a[:3], b.T), whole[:3])


def test_an_infinity_does_not_leak_through_the_padding_of_an_odd_depth(device):
    a, b = np.ones((3, 5), np.float32), np.ones((5, 3), np.float32)
    a[1, 0] = a[1, 4] = b[4, 1] = np.inf
    y = run(device, tw.matmul, cast(a, DType.BF16), cast(b, DType.BF16))
    assert y.tolist() == [[5, np.inf, 5], [np.inf] * 3, [5, np.inf, 5]]


def test_the_last_narrow_column_leaves_the_next_row_alone(device):
    a, b = np.eye(8, 16), np.arange(16 * 257).reshape(16, 257) % 251
    y = run(device, tw.matmul, cast(a, DType.BF16), cast(b, DType.BF16))
    assert_same(y, cast(a @ b, DType.BF16))


def test_a_wider_result_is_summed_in_its_own_type(device):
    a, b = np.full((2, 3), 2**30, np.int32), np.full((3, 2), 7, np.int32)
    assert_same(run(device, partial(tw.matmul, dtype=tw.int64), a, b), a.astype(np.int64) @ b)


def test_a_product_of_floats_cannot_be_an_integer():
    with pytest.raises(tw.TileworkError, match="astype"):
        tw.matmul(tw.ones((2, 2)), tw.ones((2, 2)), dtype=tw.int32)


def test_an_empty_contraction_gives_zeros_in_reused_memory(device):
    matmul = tw.jit(lambda a, b: tw.flip(a @ b), symbolic={0: {1: "k"}, 1: {0: "k"}})
    for depth in (4, 0):
        y = matmul(tw.ones((2, depth), device=device), tw.ones((depth, 3), device=device))
        assert y.tolist() == [[depth] * 3] * 2
    for dtype, result in ((tw.float32, None), (tw.int8, tw.int32)):
        a, b = (tw.ones(shape, dtype=dtype, device=device) for shape in ((2, 0), (0, 3)))
        assert tw.matmul(a, b, dtype=result).tolist() == [[0] * 3] * 2
