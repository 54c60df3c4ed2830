"""The namespace's functions against NumPy's. The Array API's own suite covers the rest."""

import array
import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, normal, run

import tilework as tw

FLOATS = normal(3, 4, 5)
INTEGERS = np.random.default_rng(0).integers(-4, 5, (3, 4, 5), dtype=np.int32)
MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def rearrange(xp, x):
    return [
        xp.moveaxis(x, (0, -1), (1, 0)),
        xp.roll(x, (1, -7), axis=(0, 2)),
        xp.roll(x, 3),
        xp.tile(x, (2, 1, 1, 3)),
        xp.repeat(x, 2, axis=0),
        xp.stack(xp.unstack(x, axis=1)[::-1], axis=-1),
        xp.expand_dims(x, (0, -1)),
        xp.tril(x, k=1),
        xp.triu(x.mT[1], k=-1),
        xp.diff(x, axis=0, prepend=x[:, ::-1]),
        *xp.meshgrid(x[0, 0], x[:, 0, 0], x[0, :, 0]),
    ]


def pad(xp, x):
    return [
        *(xp.pad(x, ((7, 1), (0, 0), (2, 11)), mode) for mode in MODES),
        xp.pad(x[:1, 0], 2, "reflect"),
        xp.pad(x, (1, 2), constant_values=((1, 0), (0, 1), (1, 1))),
    ]


def summarize(xp, x):
    return [
        xp.max(x, axis=(0, 2)),
        xp.min(x, axis=1, keepdims=True),
        xp.argmax(x, keepdims=True),
        xp.sum(x, axis=0, dtype=x.dtype),
        xp.count_nonzero(x, axis=-1),
        xp.cumulative_sum(x, axis=1, include_initial=True),
        xp.cumulative_prod(x, axis=0, dtype=x.dtype),
        xp.sort(x, axis=0),
        xp.argsort(x, stable=True),
        xp.isin(x, x[0, 0, :2], invert=True),
        xp.searchsorted(xp.sort(x[0, 0]), x, side="right"),
        xp.logical_and(x, x[::-1]),
    ]


def multiply(xp, x):
    return [
        xp.vecdot(x, x[0], axis=-2),
        xp.tensordot(x, x.T, axes=([0, 2], [2, 0])),
        xp.tensordot(x[0], x[1, 0], axes=0),
        xp.einsum("...ij,...kj", x, x[:1]),
        xp.einsum("ijj->ji", x[:, :, :4]),
        xp.einsum(
            "aij,bjk,ak,c->icb", x, x[:, :, :4].mT[:, :1] * x.mT[:, :, :1], x[:, :, 0], x[0, 0]
        ),
        xp.einsum("ij,ij->", x[0], x[1, :1]),
    ]


@pytest.mark.parametrize("functions", [rearrange, pad, summarize, multiply])
def test_functions_agree_with_numpy_with_a_symbolic_size(functions):
    actual = run(None, lambda x: functions(tw, x), INTEGERS, symbolic={0: {0: "n"}})
    for result, expected in zip(actual, functions(np, INTEGERS), strict=True):
        assert_same(result, np.asarray(expected))


@pytest.mark.parametrize("functions", [rearrange, pad, summarize, multiply])
def test_functions_treat_booleans_as_numpy_does(functions):
    actual = functions(tw, tw.asarray(INTEGERS > 0))
    tw.evaluate(*actual)
    for result, expected in zip(actual, functions(np, INTEGERS > 0), strict=True):
        assert_same(result.numpy(), np.asarray(expected))


@pytest.mark.parametrize(
    "data", [INTEGERS, np.float32([np.nan, 2, -0.5, np.nan, 2]), np.zeros((0, 2), np.int32)]
)
def test_shapes_that_depend_on_data(data):
    def functions(xp, x):
        counts = xp.astype(xp.reshape(x, -1) > 0, xp.int64) * 3
        return [*xp.nonzero(x), xp.repeat(x, counts), xp.isin(x, x[1:2]), *xp.unique_all(x)]

    actual = functions(tw, tw.asarray(data))
    for result, expected in zip(actual, functions(np, data), strict=True):
        assert_same(result.numpy(), expected)
    assert_same(tw.unique_values(tw.asarray(data)).numpy(), actual[-4].numpy())


def test_composed_functions_need_no_fp64_and_run_on_every_device(device):
    x = tw.asarray(FLOATS[0], device=device)
    ramp = tw.linspace(0, 1, 5, device=device)
    actual = tw.pad(tw.tril(x) * ramp, 1, "reflect")[:, [0, 6]]
    expected = np.pad(np.tril(FLOATS[0]) * np.linspace(0, 1, 5), 1, "reflect")[:, [0, 6]]
    assert_close(actual.numpy(), expected)
    assert_same(x[x > 0].numpy(), FLOATS[0][FLOATS[0] > 0])


def test_operations_beyond_the_standard():
    x, data, order = tw.asarray(FLOATS), FLOATS, np.argsort(-FLOATS, axis=1)[:, :2]
    added = INTEGERS.copy()
    np.add.at(added, (slice(None), [1, 1, 3]), 2)
    cleared = data.copy()
    np.put_along_axis(cleared, order, 0, axis=1)
    windows = np.lib.stride_tricks.sliding_window_view(data, 3, axis=-1)[:, :, ::2]
    whole, triples = tw.asarray(INTEGERS), (INTEGERS, INTEGERS[:, :1] + 1)
    for actual, expected in [
        (tw.top_k(x, 2, axis=1).values, np.take_along_axis(data, order, 1)),
        (tw.top_k(x, 2, axis=1).indices, order),
        (tw.min_with_indices(x, axis=0).values, data.min(0)),
        (tw.max_with_indices(x).indices, np.asarray(data.argmax())),
        (tw.max_abs(x, axis=2), np.abs(data).max(2)),
        (tw.cumulative_max(x, axis=1), np.maximum.accumulate(data, 1)),
        (tw.cumulative_min(x, axis=2), np.minimum.accumulate(data, 2)),
        (tw.put(whole, [1, 1, 3], 2, axis=1, accumulate=True), added),
        (tw.put_along_axis(x, order, 0, axis=1), cleared),
        (tw.unfold(x, 3, 2), windows),
        (tw.swap_dims(x, 0, -1), data.swapaxes(0, -1)),
        (tw.bitcast(x, tw.uint32), data.view(np.uint32)),
        (tw.cross(*map(tw.asarray, triples), axis=0), np.cross(*triples, axis=0)),
    ]:
        assert_same(actual.numpy(), expected)


def test_variance_keeps_its_digits_beside_a_large_mean():
    floats = normal(1000, 3) + np.float32(1e6)
    integers = INTEGERS.astype(np.int64) + 2**60
    variance, deviation, constant = run(
        None,
        lambda x, n: (tw.var(x, axis=0, correction=1), tw.std(n), tw.var(x * 0 + 0.1)),
        floats,
        integers,
        symbolic={0: {0: "rows"}},
    )
    assert_close(variance, floats.astype(np.float64).var(axis=0, ddof=1))
    assert_close(deviation, INTEGERS.std())
    assert constant == 0


def test_einsum_contracts_in_the_cheapest_order():
    specs = [tw.TensorSpec(shape, tw.float32) for shape in [(900, 800), (800, 700), (700,)]]
    graph = tw.trace(lambda a, b, c: tw.einsum("ij,jk,k", a, b, c), *specs)
    products = [op.results[0].shape for op in graph.operations if op.name == "matmul"]
    assert products == [(800, 1), (900, 1)]
    matrices = [tw.asarray(INTEGERS[0, :, :4])] * 7
    chain = tw.einsum("ab,cd,ef,gh,bc,de,fg", *matrices)
    assert_same(chain.numpy(), np.linalg.matrix_power(INTEGERS[0, :, :4], 7))


def test_ranges_end_where_numpy_s_do():
    assert_close(tw.arange(1, -1, -0.3).numpy(), np.arange(1, -1, -0.3))
    assert tw.arange(2**64 - 1, 2**64 - 4, -2, dtype=tw.uint64).tolist() == [2**64 - 1, 2**64 - 3]
    assert_close(tw.linspace(-1, 2, 7, endpoint=False).numpy(), np.linspace(-1, 2, 7, False))
    assert tw.linspace(0.1, 0.7, 1001, dtype=tw.float64).tolist()[::1000] == [0.1, 0.7]
    assert tw.linspace(0, 10**9 + 1, 2, dtype=tw.int32).tolist() == [0, 10**9 + 1]
    assert tw.eye(1, k=2**70).tolist() == [[0]]
    assert_same(tw.eye(2, 4, k=1).numpy(), np.eye(2, 4, k=1, dtype=np.float32))


def test_asarray_takes_any_layout_and_any_buffer(device):
    frozen = np.broadcast_to(FLOATS[0], (2, 4, 5))
    for source in (FLOATS.T[::-2], frozen, FLOATS.astype(">f4"), INTEGERS.astype(">i2")[:, 1]):
        native = source.astype(source.dtype.newbyteorder("="))
        assert_same(tw.asarray(source, device=device).numpy(), native)
        half = tw.asarray(source, dtype=tw.float16, device=device)
        assert_same(half.numpy(), source.astype(np.float16))
    assert_same(tw.asarray(array.array("h", [1, -2]), device=device).numpy(), np.int16([1, -2]))
    assert_same(tw.asarray(b"ab", device=device).numpy(), np.uint8([97, 98]))


def test_asarray_reads_lists_of_tensors_and_large_integers(device):
    nested = run(device, lambda x: tw.asarray([x, [x[1], 5]]), np.int32([1, 2]))
    assert_same(nested, np.int32([[1, 2], [2, 5]]))
    assert tw.asarray([2**64 - 1, 1], dtype=tw.uint64).tolist() == [2**64 - 1, 1]
    assert tw.asarray([], dtype=tw.uint64).shape == (0,)
    assert tw.asarray([2**70, 0.5]).tolist() == [2.0**70, 0.5]


def test_a_large_array_is_converted_as_a_small_one_is_and_not_shared():
    data = normal(64, 32, 128).transpose(1, 2, 0)
    expected = data.copy()
    same, narrow = tw.asarray(data), tw.asarray(data, dtype=tw.bfloat16)
    data[...] = 0
    assert_same(same.numpy(), expected)
    assert_same(narrow.numpy(), expected.astype(ml_dtypes.bfloat16))


def test_no_result_is_its_own_argument():
    x = tw.asarray([1, 2])
    results = [
        *(f(x) for f in (tw.asarray, tw.positive, tw.real, tw.floor, tw.clip, tw.squeeze)),
        tw.astype(x, x.dtype),
        tw.roll(x, 2),
        tw.diff(x, n=0),
        tw.pad(x, 0, "edge"),
    ]
    x[0] = 9
    assert all(result.tolist() == [1, 2] for result in results)
    assert tw.asarray(x, copy=False) is tw.astype(x, x.dtype, copy=False) is x


@pytest.mark.parametrize(
    "dtype", [each for each in tw.DType if each not in (tw.bool, tw.float4_e3m0)]
)
def test_limits_match_ml_dtypes(dtype):
    name = "finfo" if tw.isdtype(dtype, "real floating") else "iinfo"
    expected = getattr(ml_dtypes, name)(tw.dtypes.to_numpy_dtype(dtype))
    for field, value in vars(getattr(tw, name)(dtype)).items():
        assert value is dtype or value == type(value)(getattr(expected, field))


def test_promotion_and_inspection():
    assert tw.result_type(tw.int8, tw.uint8, 1) is tw.int16
    assert tw.result_type(tw.bfloat16, 1.0, True) is tw.bfloat16
    assert tw.result_type(tw.int64, 1.0) is (tw.arange(2) * 1.0).dtype
    assert tw.can_cast(tw.int4, tw.int8)
    assert not tw.can_cast(tw.float16, tw.bfloat16)
    info = tw.__array_namespace_info__()
    assert info.default_device() is tw.ones(1).device
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["float32", "bool", "float64"]


def test_tile_is_both_a_package_and_a_function():
    assert str(inspect.signature(tw.tile)) == "(x, repetitions, /)"
    assert inspect.isclass(tw.tile.TileTargetRegistry)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: tw.asarray(FLOATS, copy=False), ValueError),
        (lambda x: tw.asarray([x, x[0]]), ValueError),
        (lambda x: tw.asarray([1, None]), TypeError),
        (lambda x: tw.asarray(2**64), ValueError),
        (lambda x: tw.asarray([1j]), TypeError),
        (lambda x: tw.zeros(2, dtype="real"), TypeError),
        (lambda x: tw.arange(0, np.inf), ValueError),
        (lambda x: tw.expand_dims(x, 3), IndexError),
        (lambda x: tw.sum(x, axis=(0, -2)), ValueError),
        (lambda x: tw.sum(x, axis=0.0), TypeError),
        (lambda x: tw.cumulative_sum(x), ValueError),
        (lambda x: tw.repeat(x, -1), ValueError),
        (lambda x: tw.repeat(x, [1, -1], axis=0), ValueError),
        (lambda x: tw.tile(x, (-1, -1)), ValueError),
        (lambda x: tw.pad(x, -1), ValueError),
        (lambda x: tw.pad(x, (1, 2, 3)), ValueError),
        (lambda x: tw.pad(x[:0], 1, "wrap"), ValueError),
        (lambda x: tw.top_k(x, 4), ValueError),
        (lambda x: tw.vecdot(x, x[:, :1]), ValueError),
        (lambda x: tw.tensordot(x, x, axes=1), ValueError),
        (lambda x: tw.einsum("ii", x), ValueError),
        (lambda x: tw.einsum("ij->k", x), ValueError),
        (lambda x: tw.einsum("i,j", x, x), ValueError),
        (lambda x: tw.finfo(tw.int8), TypeError),
    ],
)
def test_a_mistake_raises_what_one_would_expect(mistake, error):
    with pytest.raises(error) as raised:
        mistake(tw.ones((2, 3)))
    assert isinstance(raised.value, tw.TileworkError)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_compare_with_numbers_beyond_their_range(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([least, 1, greatest], dtype)

    def compare(x):
        return [y for n in (least - 1, greatest + 1) for y in (x < n, x >= n, x == n, n > x)]

    for result, expected in zip(compare(tw.asarray(x)), compare(x), strict=True):
        assert_same(result.numpy(), expected)


def test_a_number_beyond_a_saturating_type_keeps_its_value(device):
    x = tw.asarray([448.0, 2.0], dtype=tw.float8_e4m3, device=device)
    assert (x < 448.0).tolist() == [False, True]
    assert (x < 449.0).tolist() == (x != np.inf).tolist() == [True, True]
    quotient = x / 1024
    assert quotient.dtype is x.dtype and quotient.tolist() == [448 / 1024, 2 / 1024]
    assert (x.astype(tw.float4_e2m1) - 7).tolist() == [-1, -4]


def test_a_dtype_may_be_spelled_as_in_numpy_or_pytorch():
    for spelling in (np.int32, np.dtype(">i4"), "int32", torch.int32):
        x = tw.asarray([1.0], dtype=spelling)
        made = [
            *(tw.zeros(1, dtype=spelling), tw.full(1, 2, dtype=spelling), x.astype(spelling)),
            *(tw.arange(1, 3, dtype=spelling), tw.eye(1, dtype=spelling), x.sum(dtype=spelling)),
            *(tw.linspace(0, 1, 2, dtype=spelling), tw.random.integers(3, dtype=spelling)),
        ]
        assert {y.dtype for y in (x, *made)} == {tw.int32}
    assert [x.astype(kind).dtype for kind in (bool, int, float)] == [tw.bool, tw.int64, tw.float32]
    for ambiguous in ("i8", "u4", "int", None):
        with pytest.raises(tw.DTypeError):
            x.astype(ambiguous)


@pytest.mark.parametrize("decimals", [-1, 0, 2])
def test_round_takes_decimals(decimals):
    for x in (FLOATS * 30, np.arange(-40, 40, dtype=np.int32)):
        assert_same(tw.asarray(x).round(decimals).numpy(), x.round(decimals))
    assert round(tw.asarray(12.625), decimals) == round(12.625, decimals)


def test_numpys_ufuncs_take_tensors_and_its_operators_give_them():
    x, total = tw.asarray(FLOATS), np.ones_like(FLOATS)
    assert_same(np.exp(x), np.exp(FLOATS))
    assert_same(np.maximum.reduce(x), FLOATS.max(0))
    alias = total
    total += x
    assert_same(alias, FLOATS + 1)
    assert_same((total - x).numpy(), total - FLOATS)
    assert_same((total[0, :, 0] @ x[0, :, :0]).numpy(), np.zeros(0, np.float32))
    assert (np.float64(0.1) == tw.asarray(0.1)).item() and (np.float64(2) * x).dtype is tw.float32
    assert (np.float32(0) < x).tolist() == (FLOATS > 0).tolist()
    with pytest.raises(tw.DTypeError, match="cannot write"):
        np.exp(total, out=x)


def test_a_name_from_numpy_points_to_the_standards():
    with pytest.raises(AttributeError, match="Use `asarray`"):
        tw.array([1])


def test_adding_booleans_in_place_is_their_or(device):
    x, places = tw.asarray([True, False, False], device=device), [0, 1, 1]
    assert tw.put(x, places, [False, True, False], accumulate=True).tolist() == [True, True, False]
