"""Tensors on a device whose memory the host cannot address."""

import numpy as np
import pytest
from conformance import normal
from conformance.devices import simulated
from numpy.testing import assert_array_equal
from scarcity import only_free

import tilework as tw
from tilework.runtime import default_device, get_device

X = normal(4, 32)
MEGABYTE = 1 << 20


@pytest.fixture
def gpu():
    return simulated("opencl")


@pytest.mark.parametrize("dtype", [tw.float32, tw.bfloat16, tw.int4, "int8 blocks"], ids=str)
def test_a_tensor_keeps_its_bytes_on_the_way_to_a_device_and_back(device, dtype):
    x = tw.asarray(X)
    x = tw.quantize(x, "int8") if isinstance(dtype, str) else x.astype(dtype)
    moved = x.to_device(device)
    assert (moved.device, moved.type) == (device, x.type)
    assert moved.to_device(device).buffer is moved.buffer
    assert_array_equal(moved.to_device("cpu").buffer.read(), x.buffer.read())


def test_mixing_devices_is_an_error_that_names_them_and_the_remedy(gpu):
    here, there = tw.asarray(X), tw.asarray(X, device=gpu)
    for add in (tw.add, tw.jit(tw.add)):
        with pytest.raises(tw.DeviceError, match=r"cpu:0, opencl:0.*to_device"):
            add(here, there)
    assert_array_equal(here.to_device(there.device) + there, X + X)


def test_a_traced_function_cannot_move_its_tensors(gpu):
    x = tw.asarray(X)
    assert_array_equal(tw.jit(lambda a, b: a.to_device(b.device) + b)(x, x), X + X)
    with pytest.raises(tw.TraceError, match="before the call"):
        tw.jit(lambda a: a.to_device(gpu))(x)


def test_what_a_jitted_function_makes_is_on_the_device_of_its_arguments(gpu):
    x = tw.asarray(X, device=gpu)
    assert_array_equal(tw.jit(lambda a: a + x * tw.asarray([2.0]))(x), X + X * 2)


def test_the_environment_places_new_tensors_unless_told_otherwise(gpu, monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "OpenCL")
    assert (tw.asarray(X) + tw.ones(32)).device is gpu
    assert tw.zeros_like(tw.ones(3, device="cpu")).device is get_device("cpu")
    with default_device("cpu"):
        assert tw.ones(3).device is get_device("cpu")
    assert tw.ones(3).device is gpu


def table_sums(x):
    """Its temporaries grow with the square of its argument's length."""
    return tw.sum(tw.nn.softmax(x[:, None] + x), axis=1)


@pytest.mark.parametrize("function", [table_sums, tw.jit(table_sums)], ids=["lazy", "jit"])
def test_running_out_of_memory_leaves_the_device_and_the_tensors_usable(gpu, function):
    x = tw.asarray(normal(1024), device=gpu)
    with only_free(gpu, MEGABYTE):
        with pytest.raises(tw.OutOfMemoryError, match=r"Cannot allocate 4 MB.*the device's"):
            function(x).numpy()
        np.testing.assert_allclose(function(x[:8]), 1, rtol=1e-6)
    np.testing.assert_allclose(function(x), 1, rtol=1e-5)


def test_a_call_that_runs_out_of_memory_gives_donated_state_back(gpu):
    step = tw.jit(lambda x: x + table_sums(x), donate={0: 0})
    state = tw.asarray(normal(1024), device=gpu)
    with only_free(gpu, MEGABYTE), pytest.raises(tw.OutOfMemoryError):
        step(state)
    assert_array_equal(state, normal(1024))
    np.testing.assert_allclose(step(state), normal(1024) + 1, atol=1e-5)


def test_the_temporaries_of_idle_programs_give_way_to_new_tensors(gpu):
    jitted, x = tw.jit(table_sums), tw.asarray(normal(1024), device=gpu)
    with only_free(gpu, 10 * MEGABYTE):
        first = jitted(x).numpy()
        tw.asarray(np.zeros(9 * MEGABYTE, np.uint8), device=gpu)
        assert_array_equal(jitted(x), first)
