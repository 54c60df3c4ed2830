"""A write changes one tensor only, and copies nothing that nobody else can see."""

import copy
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from tilework.tensor.lazy import plans

LARGE = np.arange(1 << 15, dtype=np.float32)


def address(x):
    """Unlike `x.buffer`, this does not count as sharing it."""
    tw.evaluate(x)
    return x.value.buffer.address


@pytest.mark.parametrize("shape", [(3, 2), (1024, 2048)])
def test_an_overlapping_write_reads_the_old_values(device, shape):
    expected = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape)
    a = tw.asarray(expected, device=device)
    a[1:] = a[:-1]
    assert_array_equal(a, np.concatenate([expected[:1], expected[:-1]]))


def test_an_in_place_operator_keeps_the_tensor_its_shape_and_its_dtype():
    x = same = tw.asarray([1, 2])
    x += 1
    x <<= 1
    assert x is same
    with pytest.raises(tw.DTypeError, match="in-place"):
        x /= 2
    with pytest.raises(tw.ShapeError, match="in-place"):
        x += tw.asarray([[1], [2]])
    assert x.tolist() == [4, 6]


def exported(x):
    array = np.from_dlpack(x)
    return lambda: array


def captured(x):
    held = x.copy()
    function = tw.jit(lambda: held * 1)
    function()
    return function


def computed(view):
    tw.evaluate(view)
    return lambda: view.reshape(-1)


# Each gives a function that reads what `x` held before the write.
WITNESSES = {
    "copy": lambda x: copy.copy(x).numpy,
    "deep copy": lambda x: copy.deepcopy(x).numpy,
    "same shape": lambda x: x.reshape(x.shape).numpy,
    "same dtype": lambda x: x.astype(x.dtype).numpy,
    "whole slice": lambda x: x[...].numpy,
    "pending reader": lambda x: (x * 1).numpy,
    "pending chain": lambda x: (x * 2 / 2).numpy,
    "computed view": lambda x: computed(x.reshape(2, -1)),
    "export": exported,
    "capture": captured,
}


@pytest.mark.parametrize("witness", WITNESSES)
def test_a_write_changes_nothing_else(witness):
    x = tw.asarray(LARGE)
    before = WITNESSES[witness](x)
    x[3] = -1
    assert x[3].item() == -1
    x += 1
    assert x[3].item() == 0
    assert_array_equal(before(), LARGE)


def test_a_reader_behind_a_shared_intermediate_is_not_overwritten():
    x = tw.asarray(LARGE)
    doubled = x * 2
    later = doubled + 1
    x += doubled
    del doubled
    assert_array_equal(x, LARGE * 3)
    assert_array_equal(later, LARGE * 2 + 1)


def test_a_write_to_a_computed_view_leaves_its_base():
    x = tw.asarray(LARGE)
    view = x.reshape(2, -1)
    tw.evaluate(view)
    view += 1
    assert_array_equal(view.flatten(), LARGE + 1)
    assert_array_equal(x, LARGE)


def fill(x, y, i):
    x[i] = i


def recur(x, y, i):
    x[i + 1] = x[i] * 2 - y[i]


def swap(x, y, i):
    kept = x[i].copy()
    x[i] = x[-i - 1]
    x[-i - 1] = kept


def scatter(x, y, i):
    x[[i, 2 * i + 1]] += y[:2]


def accumulate(x, y, i):
    x += y
    float(x[0])


@pytest.mark.parametrize("update", [fill, recur, swap, scatter, accumulate])
def test_a_loop_of_writes_keeps_one_buffer_and_stops_compiling(update, graphs):
    expected, x, y = LARGE.copy(), tw.asarray(LARGE), tw.asarray(LARGE)
    first = address(x)
    memory = x.device.device_memory
    allocate, sizes = memory.allocate, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "allocate", lambda n, *dtype: sizes.append(n) or allocate(n, *dtype))
        for i in range(40):
            update(expected, LARGE, i)
            update(x, y, i)
            if i == 9:
                graphs.clear()
    assert not graphs
    assert address(x) == first
    assert LARGE.nbytes not in sizes
    assert_array_equal(x, expected)


def test_writes_happen_in_place_on_every_device(device):
    expected, x = LARGE.copy(), tw.asarray(LARGE, device=device)
    first = address(x)
    for i in range(4):
        fill(expected, None, 3 * i + 1)
        fill(x, None, 3 * i + 1)
    assert address(x) == first
    assert_array_equal(x, expected)


def test_a_bad_index_in_an_assignment_loses_nothing():
    x = tw.asarray(LARGE)
    with pytest.raises(IndexError):
        x[tw.asarray([1, len(LARGE)])] = 7
    assert_array_equal(x, LARGE)


def test_running_out_of_memory_loses_nothing(monkeypatch):
    def refuse(*arguments):
        raise tw.OutOfMemoryError("Full.")

    x = tw.asarray(LARGE)
    x += 1
    with monkeypatch.context() as patch:
        patch.setattr(plans, "run_program", refuse)
        with pytest.raises(MemoryError):
            x.numpy()
    assert_array_equal(x, LARGE + 1)


def test_an_interrupted_update_happens_once(monkeypatch):
    run_program = plans.run_program

    def interrupt(*arguments):
        buffers = run_program(*arguments)
        signal.raise_signal(signal.SIGINT)
        return buffers

    x = tw.asarray(LARGE)
    x += 1
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(plans, "run_program", interrupt)
        with pytest.raises(KeyboardInterrupt):
            x.numpy()
    signal.signal(signal.SIGINT, handler)
    assert_array_equal(x, LARGE + 1)


@pytest.mark.filterwarnings("error")
def test_a_write_to_a_temporary_warns_that_it_is_lost():
    x, held = tw.zeros((2, 2)), {"x": tw.zeros(2)}
    x[0, 1] = held["x"][0] = 1
    with pytest.warns(tw.LostWriteWarning, match=r"x\[i, j\]"):
        x[0][1] = 5
    with pytest.warns(tw.LostWriteWarning):
        x.T[0, 1] += 5
    assert x.tolist() == [[0, 1], [0, 0]]


def test_evaluate_takes_containers():
    x, y = tw.ones(2) + 1, tw.ones(2) + 2
    tw.evaluate({"x": [x], "steps": 3}, y)
    assert x.value.buffer is not None and y.value.buffer is not None
    with pytest.raises(tw.DTypeError):
        tw.evaluate(np.ones(2))
