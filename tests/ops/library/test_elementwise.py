import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, name_of, normal, run, stored_as
from torch.nn import functional

import tilework as tw
from tilework import tile
from tilework.dtypes import (
    INT4_BLOCKS,
    INT6_BLOCKS,
    INT8_ACTIVATIONS,
    INT8_BLOCKS,
    DType,
    cast,
    dequantize,
    quantize,
)
from tilework.runtime import DeviceType


def every_pair(values, dtype):
    return [cast(x.reshape(-1), dtype) for x in np.meshgrid(values, values)]


def assert_matches_numpy(device, names, *arrays):
    results = run(device, lambda *xs: [getattr(tw, name)(*xs) for name in names.split()], *arrays)
    for name, y in zip(names.split(), results, strict=True):
        with np.errstate(all="ignore"):
            assert_same(y, getattr(np, name)(*arrays))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT32, DType.INT64, DType.UINT64], ids=name_of)
def test_integer_arithmetic_matches_numpy(device, dtype):
    edge = 2 ** (dtype.bits - 1)
    values = [0, 1, -1, 4, -4, 9, -9, 7, 32, 64, edge >> 11, (edge >> 11) - 1, edge - 1, -edge]
    a, b = every_pair(values, dtype)
    names = "floor_divide remainder multiply maximum less bitwise_left_shift bitwise_right_shift"
    assert_matches_numpy(device, names, a, b)
    assert_matches_numpy(device, "abs sign bitwise_invert", a)
    assert_matches_numpy(device, "pow", a, b & edge - 1)


@pytest.mark.parametrize("dtype", [DType.FP32, DType.FP16], ids=name_of)
def test_float_arithmetic_matches_numpy(device, dtype):
    tiny = dtype.float_format.smallest
    values = [-0.0, 0.5, -0.5, 1.5, 2.5, -3.3, tiny, 6e4, np.inf, -np.inf, np.nan]
    a, b = every_pair(values, dtype)
    assert_matches_numpy(device, "minimum less_equal not_equal", a, b)
    # WGSL lets arithmetic flush FP32's subnormals to zero.
    may_flush = dtype is DType.FP32 and device.id.type in (DeviceType.WEBGPU, DeviceType.METAL)
    is_promised = ((a != tiny) & (b != tiny)) | (not may_flush)
    assert_matches_numpy(device, "subtract divide", a[is_promised], b[is_promised])
    assert_matches_numpy(device, "negative sqrt round floor ceil trunc isinf", a)


@pytest.mark.parametrize("dtype", [DType.FP64, DType.BF16, DType.FP8_E5M2], ids=name_of)
def test_functions_of_bits_work_in_the_operands_own_type(device, dtype):
    edges = np.array([0, dtype.float_format.smallest, 1, 1.5, dtype.max, np.inf, np.nan])
    a, b = every_pair([*edges, *-edges], dtype)
    assert_matches_numpy(device, "copysign", a, b)
    assert_matches_numpy(device, "signbit isfinite", a)
    # Of two zeros C and the Array API give the second, and ml_dtypes does not.
    with np.errstate(all="ignore"):
        expected = np.where(a == b, b, np.nextafter(a, b))
    assert_same(run(device, tw.nextafter, a, b), expected)


def test_nextafter_steps_through_every_fp4_number(device):
    numbers = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, -0.0, 0.5, 1, 1.5, 2, 3, 4, 6])
    x = cast(numbers, DType.FP4_E2M1)
    assert_same(run(device, lambda x: tw.nextafter(x, 6.0), x[:-1]), x[1:])


def test_a_custom_operation_can_call_the_maths_functions(device):
    @tw.custom_op
    def bearing(y, x):
        return tile.copysign(tile.atan2(y, x) * tile.hypot(y, x), x) % 2.5

    y, x = normal(2, 50)
    assert_close(run(device, bearing, y, x), np.copysign(np.atan2(y, x) * np.hypot(y, x), x) % 2.5)


@pytest.mark.parametrize("dtype", [np.int16, np.uint32])
def test_division_by_one_number_is_exact_up_to_the_types_limits(device, dtype):
    info = np.iinfo(dtype)
    x = np.r_[info.min : info.min + 300, info.max - 300 : info.max + 1].astype(dtype)
    divide = tw.jit(tw.floor_divide)
    for divisor in np.array([0, 1, -1, 3, -7, 49, 255, info.max]).astype(dtype):
        y = divide(tw.asarray(x, device=device), tw.asarray(divisor, device=device))
        with np.errstate(all="ignore"):
            assert_same(y.numpy(), x // divisor)


def test_negative_powers_of_integers_truncate(device):
    x, y = np.array([[1, -1, -1, 2, 3, -3], [-5, -1, -2, -1, -2, -1]], np.int32)
    assert run(device, tw.pow, x, y).tolist() == [1, -1, 1, 0, 0, 0]


def test_constants_keep_their_bits(device):
    third, nan = run(device, lambda x: (x * (1 / 3), x + np.nan), np.ones(1, np.float32))
    assert third.view(np.uint32) == 0x3EAAAAAB
    assert np.isnan(nan)


def test_a_product_is_rounded_before_it_is_added(device):
    a, b, c = (normal(101, seed=seed) for seed in range(3))
    assert_same(run(device, lambda a, b, c: a * b + c, a, b, c), a * b + c)


@pytest.mark.parametrize(
    ("name", "options"),
    [("sigmoid", {}), ("silu", {}), ("relu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"})],
    ids=str,
)
def test_activations_match_torch(device, name, options):
    x = np.array([*np.linspace(-12, 12, 1001), -200, 200, -1e30, 1e30], np.float32)
    y = run(device, lambda x: getattr(tw.nn, name)(x, **options), x)
    expected = getattr(functional, name)(torch.from_numpy(x).double(), **options).numpy()
    assert_close(y, expected, scale=1 if name == "sigmoid" else np.abs(x) / 4)


def test_nothing_overflows_inside_a_function(device):
    x = np.array([-14, 25, 100], np.float32)
    gelu, tanh = run(device, lambda x: (tw.nn.gelu(x, "tanh"), tw.tanh(x)), x)
    assert_same(gelu, np.array([-0.0, 25, 100], np.float32))
    assert tanh.tolist() == [-1, 1, 1]


def blocks_of_many_sizes():
    x = normal(7, 96) * np.array([0, 1e-7, 1e-4, 0.02, 1, 1, 1e4], np.float32)[:, None]
    x[5, ::32] = -40
    return x


def test_activations_are_quantized_to_the_reference_bytes(device):
    x = blocks_of_many_sizes()
    expected = quantize(x, INT8_ACTIVATIONS)
    y = tw.quantize(tw.asarray(x, device=device), INT8_ACTIVATIONS)
    assert_same(y.buffer.read(expected.size), expected)


@pytest.mark.parametrize("format", [INT8_BLOCKS, INT6_BLOCKS, INT4_BLOCKS], ids=name_of)
def test_weights_are_quantized_as_the_reference_does(device, format):
    x = blocks_of_many_sizes()
    tensor, expected = stored_as(format, x, device)
    assert_same(tensor.numpy(), expected.astype(np.float32))
    y = tw.quantize(tw.asarray(x, device=device), format)
    assert_same(dequantize(y.buffer.read(y.nbytes), format, x.shape), expected.astype(np.float32))
    for x[3, 50] in (np.nan, np.inf, 1e30):
        with pytest.raises(tw.ArgumentError, match="Cannot quantize"):
            tw.quantize(tw.asarray(x, device=device), format)


def test_blocks_may_run_along_any_axis(device):
    x, dtype = normal(64, 5), tw.Quantized(INT8_BLOCKS, axis=-2)
    y = tw.quantize(tw.asarray(x, device=device), INT8_BLOCKS, axis=0)
    assert_same(y.numpy(), dequantize(quantize(x, dtype), dtype, x.shape))
