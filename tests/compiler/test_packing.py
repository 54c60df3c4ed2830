"""Constant weights lie as the dot instructions read them, and only once."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from tilework import nn

RNG = np.random.default_rng(0)
# Whole numbers, whose sums are exact in any order.
X, WEIGHT = (RNG.integers(-4, 5, (rows, 64)).astype(np.float32) for rows in (5, 37))


def packings(function):
    (compiled,) = function.compiled.values()
    return [spec.packing for spec in compiled.program.buffers if spec.shape == WEIGHT.shape]


def test_only_a_constant_is_packed(plan):
    assert not plan(nn.linear, X.shape, WEIGHT.shape).packings
    assert plan(nn.linear, X.shape, WEIGHT.shape, constants={0, 1}).packings.keys() == {1}


@pytest.mark.parametrize("format", [None, "int4", "int8"])
def test_a_tied_embedding_is_stored_once(format):
    table = tw.quantize(tw.asarray(WEIGHT), format) if format else tw.asarray(WEIGHT)

    def tied(ids):
        return [(rows := nn.embedding(table, ids)), nn.linear(rows, table)]

    function = tw.jit(tied, precision=tw.ops.Precision.SPEED)
    rows, _ = function(tw.asarray([36, 0, 17]))
    assert_array_equal(rows, table.numpy()[[36, 0, 17]])
    (packing,) = packings(function)
    assert packing is not None


@pytest.mark.parametrize(
    "reader",
    [lambda w: w * 2, lambda w: w.reshape(-1)[5::7], lambda w: w @ w.T, lambda w: w],
    ids=["elementwise", "view", "factor", "output"],
)
def test_any_other_reader_of_a_weight_finds_its_elements(reader):
    weight = tw.asarray(WEIGHT)
    product, other = tw.jit(lambda x: (nn.linear(x, weight), reader(weight)))(tw.asarray(X))
    assert_array_equal(product, X @ WEIGHT.T)
    assert_array_equal(other, reader(WEIGHT))
