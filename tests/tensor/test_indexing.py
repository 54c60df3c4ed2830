"""Reading and writing through every kind of key gives what NumPy gives."""

import numpy as np
import pytest
from conformance import assert_same, run

import tilework as tw

DATA = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
ROWS, COLUMNS = np.array([2, -3]), np.array([[1], [-1], [0]], np.int8)
LINE, PLANE = np.array([True, False, True, True]), DATA[:, :, 0] % 3 == 0
S = np.s_

KEYS = [
    S[1, ::-2],
    S[None, ..., 1:4],
    S[2:1],
    S[ROWS],
    S[[0, 2], :, [4, 1]],
    S[:, COLUMNS, [3, 0]],
    S[1, :, ROWS],
    S[None, 1, ROWS, ::2],
    S[:, ROWS, ..., ROWS],
    S[ROWS, None, ROWS],
    S[np.array(1), 1:],
    S[np.array([1, 2], np.uint8), 0, np.array([4, 3], np.uint32)],
    S[DATA % 7 == 0],
    S[PLANE],
    S[PLANE, 2],
    S[::-1, LINE],
    S[0, :, np.array([True, False, False, True, False])],
    S[[0, 1, 2], LINE],
    S[True],
    S[:, False, 1],
    S[[]],
    S[DATA < 0],
]


def on(device, key):
    items = key if isinstance(key, tuple) else (key,)
    return tuple(tw.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in items)


def test_every_key_reads_as_in_numpy():
    x = tw.asarray(DATA)
    results = [x[on(x.device, key)] for key in KEYS]
    tw.evaluate(*results)
    for key, result in zip(KEYS, results, strict=True):
        assert_same(result.numpy(), DATA[key])


@pytest.mark.parametrize("kind", ["number", "row", "whole"])
def test_every_key_writes_as_in_numpy_and_changes_no_other_tensor(kind):
    original = tw.asarray(DATA)
    for key in KEYS:
        shape = DATA[key].shape[{"number": 9, "row": -1, "whole": 0}[kind] :]
        values = -np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
        expected, x = DATA.copy(), original[...]
        expected[key] = values
        x[key] = values.tolist() if values.size else values
        assert_same(x.numpy(), expected)
    assert_same(original.numpy(), DATA)


def test_masked_and_indexed_writes_need_no_data_to_be_traced(device):
    def update(x, rows):
        x = x + 0
        x[x % 2 == 0] = -1
        x[x[:, :, 0] > 30] = x[0, 0]
        x[rows, 1, rows] = 7
        return x

    actual = run(device, update, DATA, ROWS, symbolic={0: {0: "n"}})
    assert_same(actual, update(DATA, ROWS))
    with pytest.raises(tw.TraceError, match="depends on data"):
        run(device, lambda x: x[x > 0], DATA)


@pytest.mark.parametrize("columns", [[0, 4], [-5, 0]])
def test_one_index_out_of_range_does_not_alias_the_next_row(columns):
    x, key = tw.asarray(DATA), (tw.asarray([1, 1]), tw.asarray(columns))
    with pytest.raises(IndexError):
        x[key].numpy()
    with pytest.raises(IndexError):
        x[key] = 0
    assert_same(x.numpy(), DATA)


@pytest.mark.parametrize(
    "key",
    [
        [3],
        S[:, [-5]],
        [0.5],
        1.0,
        "a",
        LINE,
        S[[0, 1], [0, 1, 2]],
        S[[0], 0, 0, 0],
        S[..., [0], ...],
    ],
    ids=str,
)
def test_a_bad_key_raises_at_its_own_line(key):
    x = tw.asarray(DATA)
    with pytest.raises(IndexError) as error:
        x[key]
    assert isinstance(error.value, tw.TileworkError)
    with pytest.raises(IndexError):
        x[key] = 0


def test_values_must_broadcast_to_the_selection_and_fit_its_type():
    x = tw.asarray(DATA)
    x[0, 0] = tw.full((1, 1, 5), 2.9)
    assert x[0, 0].tolist() == [2] * 5
    for key in (0, [0], PLANE):
        with pytest.raises(tw.ShapeError, match="Cannot store"):
            x[key] = tw.ones(7)
    with pytest.raises(tw.ArgumentError, match="does not fit"):
        x[0] = 2**40
