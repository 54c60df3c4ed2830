"""The library's kernels, lowered for NVIDIA's GPUs and run by the loop IR's interpreter."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from backends.cuda.gpus import A100, H100, target_of
from backends.simulated import InterpretingDevice
from conformance import assert_close, assert_same, name_of, normal, run, stored_as

import tilework as tw
from tilework.dtypes import INT4_BLOCKS, INT8_BLOCKS, DType, cast
from tilework.lower import loops
from tilework.ops import Precision

FP32, FP16, BF16 = DType.FP32, DType.FP16, DType.BF16

# Without their matrix units, the two differ only in how much they can hold.
every_driver = pytest.mark.parametrize(
    ("gpu", "variant", "unit"),
    [(A100, "default", None), (A100, "matrix", "mma"), (H100, "matrix", "wgmma")],
    ids=["threads", "mma", "wgmma"],
)


@pytest.fixture
def simulator(gpu):
    return InterpretingDevice.build(target_of(gpu))


def statements(device, kind):
    return [x for function in device.ran for x in loops.walk(function.body) if isinstance(x, kind)]


def units(device):
    return {x.instruction.name.split(".")[0] for x in statements(device, loops.MatrixMultiply)}


def assert_product(actual, a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    assert_close(actual, a @ b, np.abs(a) @ np.abs(b))


@every_driver
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=name_of)
# More tiles of depth than stages; one ragged tile; and rows that copies cannot take.
@pytest.mark.parametrize(("rows", "columns", "depth"), [(67, 64, 136), (64, 70, 24), (65, 64, 37)])
def test_linear_is_right(simulator, variant, unit, dtype, rows, columns, depth):
    x, weight = normal(rows, depth, dtype=dtype), normal(columns, depth, seed=1, dtype=dtype)
    y = run(simulator, lambda *xs: tw.nn.linear(*xs, dtype=FP32), x, weight, variant=variant)
    assert_product(y, x, weight.T)
    assert units(simulator) == {unit} - {None}
    assert bool(statements(simulator, loops.Copy)) == (depth % 8 == 0)


@every_driver
@pytest.mark.parametrize("rows", [1, 4, 5, 70])
def test_one_program_serves_thin_and_wide_products(simulator, variant, unit, rows):
    x, weight = normal(rows, 80, dtype=BF16), normal(64, 80, seed=1, dtype=BF16)
    y = run(simulator, tw.nn.linear, x, weight, variant=variant, symbolic={0: {0: "rows"}})
    assert_product(y, x, weight.T)
    exchanges = [x for x in statements(simulator, loops.Effect) if x.name == "exchange"]
    assert bool(exchanges) == (rows <= 4)
    assert units(simulator) == ({unit} - {None} if rows > 4 else set())


@pytest.mark.parametrize("gpu", [H100], ids=name_of)
@pytest.mark.parametrize(("rows", "columns"), [(5, 3), (17, 41), (64, 8)])
def test_a_tile_too_small_for_a_warpgroup_goes_to_warps(simulator, rows, columns):
    a, b = normal(rows, 40, dtype=FP16), normal(40, columns, seed=1, dtype=FP16)
    assert_product(run(simulator, tw.matmul, a, b, variant="matrix"), a, b)
    assert units(simulator) == {"mma"}


@pytest.mark.parametrize("gpu", [H100], ids=name_of)
@pytest.mark.parametrize("dtype", [DType.FP8_E4M3, DType.FP8_E5M2], ids=name_of)
@pytest.mark.parametrize("depth", [112, 45])
def test_fp8_linear_is_right(simulator, dtype, depth):
    x, weight = normal(70, depth, dtype=dtype), normal(64, depth, seed=1, dtype=dtype)
    y = run(simulator, lambda *xs: tw.nn.linear(*xs, dtype=FP32), x, weight, variant="matrix")
    assert_product(y, x, weight.T)
    assert units(simulator) == {"mma"}


@every_driver
@pytest.mark.parametrize("depth", [112, 45])
def test_int8_matmul_is_exact(simulator, variant, unit, depth):
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, shape, np.int8) for shape in [(70, depth), (depth, 64)])
    y = run(simulator, tw.matmul, a, b, variant=variant)
    assert_same(y, (a.astype(np.int32) @ b.astype(np.int32)).astype(y.dtype))
    assert units(simulator) == {unit} - {None}


@every_driver
@pytest.mark.parametrize("format", [INT8_BLOCKS, INT4_BLOCKS], ids=name_of)
def test_quantized_weights_are_right(simulator, variant, unit, format):
    x, (weight, w) = normal(66, 64), stored_as(format, normal(64, 64, seed=1), simulator)
    linear = tw.jit(tw.nn.linear, variant=variant, precision=Precision.SPEED)
    y = linear(tw.asarray(x, device=simulator), weight).numpy()
    assert_product(y, *(cast(factor, BF16 if unit else FP32) for factor in (x, w.T)))
    assert units(simulator) == {unit} - {None}


@pytest.mark.slow
@every_driver
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=name_of)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matmul_is_right_however_its_factors_lie(simulator, variant, unit, dtype, is_transposed):
    a, b = normal(2, 64, 40, dtype=dtype), normal(40, 72, seed=1, dtype=dtype)
    if is_transposed:
        y = run(simulator, lambda a, b: a.mT @ b, a.mT.copy(), b, variant=variant)
    else:
        y = run(simulator, tw.matmul, a, b, variant=variant)
    assert_product(y, a, b)
    assert units(simulator) == ({unit} - {None} if dtype is BF16 else set())


@every_driver
@pytest.mark.parametrize("rows", [2, 66])
def test_gated_linear_is_right(simulator, variant, unit, rows):
    def gated(x, gate, up):
        opening, passing = (tw.nn.linear(x, weight, dtype=FP32) for weight in (gate, up))
        return tw.nn.silu(opening) * passing

    arrays = [normal(n, 72, seed=i, dtype=BF16) for i, n in enumerate([rows, 64, 64])]
    y = run(simulator, gated, *arrays, variant=variant)
    x, gate, up = (torch.from_numpy(array.astype(np.float64)) for array in arrays)
    assert_close(y, (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)).numpy())
    assert [function.name.startswith("gated_linear") for function in simulator.ran] == [True]
    assert units(simulator) == ({unit} - {None} if rows > 4 else set())


def assert_attends(actual, q, k, v, sees, rounded_to):
    """A matrix unit takes the softmax's weights rounded, and the queries, which lose nothing."""
    q, k, v = (torch.from_numpy(x.astype(np.float64)) for x in (q, k, v))
    options = {"attn_mask": torch.from_numpy(sees), "scale": 0.125, "enable_gqa": True}
    expected, size = (
        torch.nn.functional.scaled_dot_product_attention(q, k, x, **options).numpy()
        for x in (v, v.abs())
    )
    rounding = {FP32: 0, FP16: 2.0**-11, BF16: 2.0**-8}[rounded_to]
    assert_close(actual, expected, v.abs().max().item() + 2.0**20 * rounding * size)


@every_driver
@pytest.mark.parametrize(
    ("dtype", "width", "causal"), [(BF16, 64, True), (FP16, 32, False)], ids=name_of
)
def test_attention_is_right(simulator, variant, unit, dtype, width, causal):
    q = normal(1, 70, width, dtype=dtype)
    k, v = (normal(1, 100, width, seed=seed, dtype=dtype) for seed in (1, 2))

    def attend(q, k, v):
        return tw.nn.attention(q, k, v, scale=0.125, causal=causal)

    y = run(simulator, attend, q, k, v, variant=variant, precision=Precision.SPEED)
    sees = np.tri(70, 100, 0 if causal else 100, bool)
    assert_attends(y, q, k, v, sees, dtype if unit else FP32)
    assert units(simulator) == {unit} - {None}


@pytest.mark.slow
@every_driver
@pytest.mark.parametrize(
    ("dtype", "width", "page_size"), [(FP16, 64, 64), (BF16, 24, 16)], ids=name_of
)
def test_paged_attention_is_right(simulator, variant, unit, dtype, width, page_size):
    # A later chunk of a prompt, and one new token. All past their ends is NaN.
    spans, count = [range(37, 70), range(20, 21)], -(-70 // page_size)
    rows = normal(2, 2, count * page_size, width, dtype=dtype)
    for request, span in enumerate(spans):
        rows[:, request, span.stop :] = np.nan
    keys, values = rows.reshape(2, 2 * count, 1, page_size, width)[:, ::-1]
    table = np.arange(2 * count, dtype=np.int32)[::-1].reshape(2, count)
    positions = np.array([position for span in spans for position in span], np.int32)
    starts = np.cumsum([0, *map(len, spans)], dtype=np.int32)
    q = normal(len(positions), 2, width, seed=1, dtype=dtype).astype(np.float32)

    def attend(*inputs):
        return tw.nn.paged_attention(*inputs, scale=0.125)

    inputs = q, keys.mT, values, positions, starts, table
    y = run(simulator, attend, *inputs, variant=variant, precision=Precision.SPEED)
    for request, (first, end) in enumerate(pairwise(starts)):
        k, v = rows[:, request, None, : spans[request].stop]
        sees = np.arange(k.shape[1]) <= positions[first:end, None]
        actual, queries = (x[first:end].swapaxes(0, 1) for x in (y, q))
        assert_attends(actual, queries, k, v, sees, dtype if unit else FP32)
    assert units(simulator) == ({unit if width == 64 else "mma"} if unit else set())


@pytest.mark.parametrize("gpu", [A100], ids=name_of)
@pytest.mark.parametrize("shape", [(3, 1000), (70, 20)])
def test_reductions_through_shuffles_are_right(simulator, shape):
    x = normal(*shape)
    total, place = run(simulator, lambda x: (tw.sum(x, axis=1), tw.argmax(x, axis=1)), x)
    assert_close(total, x.astype(np.float64).sum(1), np.abs(x).sum(1))
    np.testing.assert_array_equal(place, x.argmax(1))
