import numpy as np
import pytest
from conformance import assert_close, assert_same, has_identical_rows, normal, run, stored_as

import tilework as tw
from tilework import nn
from tilework.dtypes import INT8_BLOCKS, DType
from tilework.errors import ShapeError
from tilework.nn.experts import Experts, choose_experts
from tilework.ops import Precision
from tilework.runtime import get_device

COUNT, CHOSEN = 7, 3


def test_experts_are_chosen_as_top_k_does(device):
    scores = normal(5, 37)
    scores[1], scores[2, [4, 20]], scores[3, 9] = 0, 9, np.nan
    expected = np.argsort(-np.nan_to_num(scores, nan=np.inf), axis=1, kind="stable")[:, :CHOSEN]
    chosen = run(device, lambda x: choose_experts(x, CHOSEN), scores)
    np.testing.assert_array_equal(chosen, expected)


def test_more_experts_than_there_are_cannot_be_chosen():
    with pytest.raises(ShapeError, match="5 of 4"):
        choose_experts(tw.zeros((2, 4)), 5)


def test_each_token_gets_the_weighted_sum_of_its_experts(device):
    check_experts(device, DType.FP32, features=70, inner=21)


def test_quantized_experts_may_end_inside_a_tile():
    check_experts(get_device("cpu"), INT8_BLOCKS, features=64, inner=96)


def check_experts(device, dtype, features, inner):
    experts, weights = Experts(COUNT, features, inner, nn.relu), []
    for seed, (name, spec) in enumerate(experts.named_parameters().items()):
        tensor, values = stored_as(dtype, normal(*spec.shape, seed=seed), device)
        experts.load_parameters({name: tensor})
        weights.append(values.reshape(COUNT, -1, spec.shape[1]))

    x, shares = normal(110, features), normal(110, CHOSEN)
    # The first expert gets every token, and the last none.
    preferences = normal(110, COUNT) + np.array([9, *[0] * (COUNT - 2), -9])
    choices = np.argsort(-preferences, axis=1)[:, :CHOSEN].astype(np.int32)
    gate, up, down = (weight[choices] for weight in weights)
    opened = np.maximum(np.einsum("tcnk,tk->tcn", gate, x), 0) * np.einsum("tcnk,tk->tcn", up, x)
    expected = np.einsum("tcnk,tck,tc->tn", down, opened, shares)

    precision = Precision.ACCURACY if dtype is DType.FP32 else Precision.SPEED
    options = {"precision": precision, "symbolic": {i: {0: "tokens"} for i in range(3)}}
    actual = run(device, experts, x, choices, shares, **options)
    if precision is Precision.ACCURACY:
        assert_close(actual, expected)
    else:
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
    if has_identical_rows(device):
        alone = run(device, experts, x[77:78], choices[77:78], shares[77:78], **options)
        assert_same(alone, actual[77:78])
