"""Which operations share a launch, and which launches share a kernel."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from tilework import nn
from tilework.dtypes import INT4_BLOCKS
from tilework.ops import Precision

SQUARE = (64, 64)


def launches(compilation):
    return [" ".join(step.op.name for step in group.steps) for group in compilation.groups]


FUSIONS = {
    "a chain": (lambda x, y: tw.exp(x * 2 + y), ["multiply add exp"]),
    "a diamond": (lambda x, y: (h := x + y) * tw.sin(h), ["add sin multiply"]),
    "a repeat": (lambda x, y: tw.exp(x) * tw.exp(x), ["exp multiply"]),
    "views": (lambda x, y: (x.T + y)[::2].reshape(-1), ["permute_dims add slice reshape"]),
    "around a reduction": (
        lambda x, y: tw.sqrt(tw.sum(x * y, axis=0)),
        ["multiply reshape reduce_add reshape sqrt"],
    ),
    "an epilogue": (lambda x, y: nn.relu(x @ y + y[0]), ["matmul slice reshape add relu"]),
    "requantization": (lambda x, y: tw.quantize(-(x @ y), "int8"), ["matmul negative encode"]),
    "a view into a kernel": (lambda x, y: x @ y.T, ["permute_dims matmul"]),
    "a pattern": (lambda x, y: nn.silu(nn.linear(x, y)) * nn.linear(x, x), ["gated_linear"]),
    "no repeated factor": (lambda x, y: tw.exp(x) @ y, ["exp", "matmul"]),
    "no repeated broadcast": (lambda x, y: tw.exp(x[:1]) + y, ["slice exp", "add"]),
    "no two routes": (lambda x, y: (h := tw.exp(x)) + h.T, ["exp", "permute_dims add"]),
    "no moved epilogue": (lambda x, y: -(x @ y).T, ["matmul", "permute_dims negative"]),
    "no hidden output": (lambda x, y: [h := x @ y, -h], ["matmul", "negative"]),
    "no blocks across rows": (
        lambda x, y: tw.quantize(x @ y, "int8", axis=0),
        ["matmul", "encode"],
    ),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_what_is_fused(plan, name):
    function, expected = FUSIONS[name]
    assert launches(plan(function, SQUARE, SQUARE)) == expected


def test_activations_are_quantized_once_where_they_are_made_and_only_for_speed(plan):
    def block(x, scale, q, k):
        x = nn.rms_norm(x, scale)
        return nn.linear(x, q), nn.linear(x, k)

    shapes = SQUARE, (64,), *[tw.TensorSpec(SQUARE, tw.Quantized(INT4_BLOCKS))] * 2
    fast = plan(block, *shapes, precision=Precision.SPEED)
    assert launches(fast) == ["rms_norm encode", "linear", "linear"]
    assert launches(plan(block, *shapes)) == ["rms_norm", "linear", "linear"]


def test_identical_layers_share_kernels_whatever_their_scalars(plan):
    def layers(x, *weights):
        for i, weight in enumerate(weights):
            x = nn.softmax(nn.linear(x, weight) * (i + 1.5))
        return x

    compilation = plan(layers, (tw.symbol("n"), 64), *[SQUARE] * 5)
    assert [len(unit.groups) for unit in compilation.units] == [5, 5]


@pytest.mark.parametrize(
    "view",
    [lambda x: x[2:5], lambda x: x[:1] * 2, lambda x: tw.arange(3), lambda x: tw.zeros(3)],
    ids=["slice", "formula", "arange", "zeros"],
)
def test_fusion_hides_no_index_out_of_range(view):
    with pytest.raises(tw.IndexOutOfRangeError):
        tw.take(view(tw.asarray(np.ones(9, np.float32))), tw.asarray([3])).numpy()


def test_empty_views_are_neither_read_nor_written():
    empty = tw.asarray(np.zeros((0, 3), np.float32))
    assert tw.concat([empty.T.reshape(0), tw.ones(1)]).tolist() == [1]
    assert empty.astype(tw.int4).numpy().shape == (0, 3)
    assert (empty @ tw.ones((3, 2))).reshape(2, 0).tolist() == [[], []]


def test_a_kernel_may_give_four_bit_rows_of_odd_length():
    x = np.arange(15).reshape(3, 5) % 7
    parts = tw.asarray(x, dtype=tw.int4), tw.asarray(x[:, :2], dtype=tw.int4)
    assert tw.concat(parts, axis=1).tolist() == np.hstack([x, x[:, :2]]).tolist()


def chain(length):
    def function(x, y):
        for _ in range(length):
            x = x + x - y
        return x

    return function


def test_a_chain_of_thousands_of_operations_runs():
    assert_array_equal(tw.jit(chain(1000))(tw.ones((1, 4)), tw.ones(4)), np.ones((1, 4)))


def test_the_work_of_compiling_grows_linearly(plan):
    def calls(length):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            plan(chain(length), (1, 4), (4,))
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(400) < 4.2 * calls(100)
