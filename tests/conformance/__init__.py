"""Support for the tests that run on every device. `devices.DEVICES` lists those."""

import os

import numpy as np
import pytest

import tilework as tw
from tilework.dtypes import DType, Quantized, cast, dequantize, quantize
from tilework.runtime import DeviceType


def missing(reason):
    """Skip a test for want of something that CI installs. In CI, fail it."""
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    give_up(str(reason))


def has_identical_rows(device):
    """Whether a row's bits are promised not to depend on the rows computed with it."""
    return device.id.type == DeviceType.CPU


def normal(*shape, seed=0, dtype=DType.FP32):
    return cast(np.random.default_rng(seed).standard_normal(shape), dtype)


def run(device, function, *arrays, **options):
    """Compile `function` as one Program, and give its results as arrays."""
    results = tw.jit(function, **options)(*(tw.asarray(x, device=device) for x in arrays))
    return results.numpy() if isinstance(results, tw.Tensor) else [x.numpy() for x in results]


def stored_as(dtype, array, device):
    """`array` as a tensor of a plain or a block type, and the FP64 values that this holds."""
    if isinstance(dtype, DType):
        return tw.asarray(array, dtype=dtype, device=device), cast(array, dtype).astype(np.float64)
    data = quantize(array, dtype)
    tensor = tw.Tensor.from_storage(data, array.shape, Quantized(dtype), device)
    return tensor, dequantize(data, dtype, array.shape).astype(np.float64)


def name_of(parameter):
    """A test id for a type, a format, a precision or a function."""
    return getattr(parameter, "name", getattr(parameter, "__name__", str(parameter)))


def assert_same(actual, expected):
    """Equal in type, shape, value and the sign of zero. Any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind not in "biu":
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
    np.testing.assert_array_equal(actual, expected)


def assert_close(actual, expected, scale=None):
    """Within 16 FP32 roundings of `scale`, and one rounding to the result's own type.

    `scale` is the size of the terms that went into each element: by default, the largest result.
    """
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=0) if scale is None else scale
    rounding = {"bfloat16": 2.0**-8, "float16": 2.0**-11}.get(actual.dtype.name, 0)
    error = np.abs(actual.astype(np.float64) - expected)
    np.testing.assert_array_less(error, 2.0**-20 * scale + rounding * np.abs(expected) + 1e-300)
