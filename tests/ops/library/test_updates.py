import numpy as np
import pytest
from conformance import assert_same, normal, run

import tilework as tw
from tilework.dtypes import DType, cast
from tilework.tensor.tensor import apply


def assign(x, values, *starts, steps=None):
    return apply("slice_assign", x, values, starts=starts, steps=steps or (1,) * len(starts))


@pytest.mark.parametrize("dtype", [DType.FP32, DType.INT8, DType.BOOL, DType.FP4_E2M1], ids=str)
def test_a_write_leaves_the_original_as_it_was(device, dtype):
    x, values = cast(normal(5, 101) * 2, dtype), cast(normal(2, 50, seed=1) * 2, dtype)
    expected = x.copy()
    expected[3:0:-2, 1::2] = values
    written, same = run(device, lambda x, v: (assign(x, v, 3, 1, steps=(-2, 2)), x), x, values)
    assert_same(written, expected)
    assert_same(same, x)


@pytest.mark.parametrize("shape", [(3, 2), (1024, 2048)], ids=str)
@pytest.mark.parametrize("donate", [{}, {0: 0}], ids=["copied", "in place"])
def test_an_overlapping_write_reads_the_old_values(device, shape, donate):
    a = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    shifted = run(device, lambda a: assign(a, a[:-1], 1, 0), a, donate=donate)
    assert_same(shifted, np.concatenate([a[:1], a[:-1]]))


def test_a_chain_of_writes_to_donated_state_copies_nothing():
    x = tw.asarray(np.zeros(8, np.float32))
    address = x.value.buffer.address
    step = tw.jit(lambda x: assign(assign(x, tw.ones(2), 0), tw.ones(1), 7), donate={0: 0})
    x = step(x)
    assert (x.value.buffer.address, x.tolist()) == (address, [1, 1, 0, 0, 0, 0, 0, 1])


def test_a_write_in_the_middle_of_a_chain_can_be_kept(device):
    def writes(x):
        first = assign(x, x[:1] + 1, 0)
        return assign(first, first[:1] + 1, 1), first

    second, first = run(device, writes, np.zeros(3, np.float32), donate={0: 0})
    assert (first.tolist(), second.tolist()) == ([1, 0, 0], [1, 2, 0])


@pytest.mark.parametrize("accumulate", [False, True])
def test_repeated_indices_are_written_in_order(device, accumulate):
    rng = np.random.default_rng(0)
    x, values = normal(3, 6, 21), normal(2, 9, 21, seed=1)
    indices, each = rng.integers(-6, 6, (2, 9)), rng.integers(-6, 6, (1, 9, 21), np.int8)

    def writes(x, indices, each, values):
        return (
            apply("put", x, indices, values, axis=1, accumulate=accumulate),
            apply("put_along_axis", x, each, values[:1], axis=1, accumulate=accumulate),
        )

    expected = x.copy(), x.copy()
    keys = (slice(None), indices), (np.arange(3)[:, None, None], each, np.arange(21))
    for array, key, terms in zip(expected, keys, (values, values[:1]), strict=True):
        np.add.at(array, key, terms) if accumulate else array.__setitem__(key, terms)
    for actual, wanted in zip(run(device, writes, x, indices, each, values), expected, strict=True):
        assert_same(actual, wanted)


def test_a_write_out_of_range_raises(device):
    with pytest.raises(IndexError):
        run(device, lambda x, i: apply("put", x, i, x[:1], axis=0), normal(4, 3), np.array([4]))


def test_padding_surrounds_the_tensor(device):
    x = normal(3, 40)
    padded = run(device, lambda x: apply("pad", -x, x[0, 0], before=(1, 0), after=(2, 5)), x)
    assert_same(padded, np.pad(-x, ((1, 2), (0, 5)), constant_values=x[0, 0]))


@pytest.mark.parametrize(
    ("shape", "axis"), [((9001,), 0), ((300, 1), 1), ((2, 70, 130), 1)], ids=str
)
def test_concatenated_parts_meet_inside_a_task(device, shape, axis):
    a, b = normal(*shape), normal(*shape, seed=1)
    joined = run(device, lambda a, b: tw.concat([a, b, a], axis=axis), a, b)
    assert_same(joined, np.concatenate([a, b, a], axis))


def test_a_joined_axis_of_one_may_be_dropped_by_what_follows(device):
    x = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    join = tw.jit(lambda x, y: tw.concat([x]).reshape(2, 1, 3) + y)
    actual = join(tw.asarray(x, device=device), tw.ones((2, 1, 3), device=device))
    np.testing.assert_array_equal(actual.numpy(), x.reshape(2, 1, 3) + 1)
