import numpy as np
import pytest
from conformance import assert_close, assert_same, name_of, normal, run, stored_as

import tilework as tw
from tilework.dtypes import INT4_BLOCKS, INT6_BLOCKS, INT8_BLOCKS, DType, cast
from tilework.ops import Precision


def rearrange(xp, x, indices):
    return [
        xp.reshape(xp.permute_dims(x, (2, 0, 1)), (-1, 7)),
        xp.flip(x, axis=(0, 2))[1:, ::3, 2:-1],
        xp.broadcast_to(x[:, :1], (2, 3, 5, 37)),
        xp.concat([x, x[:, :2], x[:, :0]], axis=1),
        xp.concat([x[..., :3], x], axis=2),
        xp.take(x, indices, axis=2),
    ]


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BOOL, DType.INT4], ids=name_of)
def test_views_and_gathers_match_numpy(device, dtype):
    x = cast(np.random.default_rng(0).integers(-2, 3, (3, 7, 37)), dtype)
    indices = np.array([36, 0, -1, -37, 5])
    results = run(device, lambda *inputs: rearrange(tw, *inputs), x, indices)
    for y, expected in zip(results, rearrange(np, x, indices), strict=True):
        assert_same(y, expected)


@pytest.mark.parametrize("index", [37, -38, 2**32, -(2**63)])
def test_an_index_out_of_range_raises_and_the_next_run_works(device, index):
    x = normal(37)
    with pytest.raises(tw.IndexOutOfRangeError):
        run(device, tw.take, x, np.array([0, index]))
    assert_same(run(device, tw.take, x, np.array([0, 36])), x[[0, 36]])


def test_a_huge_unsigned_index_does_not_count_from_the_end(device):
    with pytest.raises(tw.IndexOutOfRangeError):
        run(device, tw.take, normal(37), np.array([2**64 - 1], np.uint64))


@pytest.mark.parametrize("dtype", [DType.BF16, INT8_BLOCKS, INT6_BLOCKS, INT4_BLOCKS], ids=name_of)
def test_embedding_reads_a_table_that_is_packed_for_a_linear(device, dtype):
    table, values = stored_as(dtype, normal(77, 96), device)
    ids = np.array([[76, 0, 31], [32, 64, 0]], np.int32)

    def tied(ids):
        rows = tw.nn.embedding(table, ids, dtype=tw.float32)
        return rows, tw.nn.linear(tw.ones_like(rows), table)

    rows, sums = run(device, tied, ids, precision=Precision.SPEED)
    assert_same(rows, values[ids].astype(np.float32))
    assert_close(sums[0, 0], values.sum(1), scale=np.abs(values).sum(1))
    plain = tw.nn.embedding(table, tw.asarray(ids, device=device), dtype=tw.float32)
    assert_same(plain.numpy(), rows)
    # Row 77 is there in the packed table, as padding.
    for ids[0, 0] in (77, -1):
        with pytest.raises(tw.IndexOutOfRangeError):
            run(device, tied, ids, precision=Precision.SPEED)


def test_offsets_do_not_wrap_at_32_bits():
    ones = tw.ones((520, 2**22), dtype=tw.int8)
    tw.evaluate(ones)
    assert ones[-1, -1].item() == 1
    # One element is read without a kernel, so have kernels write and read there too.
    ones[-1, -1] = 5
    assert ones[:, -1].sum().item() == 524
    assert ones[[519], -1].item() == 5


def test_an_expression_may_have_more_inputs_than_a_kernel_can_bind(device):
    parts = [np.full(3, i, np.float32) for i in range(60)]
    joined, total = run(device, lambda *xs: (tw.concat(xs), sum(x * 2 for x in xs)), *parts)
    assert_same(joined, np.concatenate(parts))
    assert total.tolist() == [2 * sum(range(60))] * 3


@pytest.mark.parametrize("dtype", [DType.FP64, DType.BF16, DType.BOOL], ids=name_of)
def test_strided_and_transposed_reads_match_numpy(device, dtype):
    if dtype is DType.FP64 and device.id.type != tw.runtime.DeviceType.CPU:
        dtype = DType.INT64
    x = cast(np.round(normal(2, 83, 150)), dtype)

    def views(xp, x):
        strided = [x[..., ::step] for step in (-3, -1, 2, 4, 5)]
        return [*strided, x.mT, xp.permute_dims(x, (2, 0, 1)), xp.repeat(x[0, 0], 2)]

    for y, expected in zip(run(device, lambda x: views(tw, x), x), views(np, x), strict=True):
        assert_same(y, expected)


@pytest.mark.parametrize("step", [2**63 - 1, -(2**63)])
def test_the_longest_step_takes_one_element_of_a_symbolic_axis(step):
    x = np.arange(5, dtype=np.float32)
    actual = tw.jit(lambda x: x[::step], symbolic={0: {0: "n"}})(tw.asarray(x))
    np.testing.assert_array_equal(actual.numpy(), x[::step])
