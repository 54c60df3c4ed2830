import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import tilework as tw
from tilework import nn

MASK = np.random.default_rng(0).random((5, 9)) < 0.7
IDS = np.array([[3, 0], [8, 3]])


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


# The operands' shapes, our function, and PyTorch's.
CASES = {
    "linear": ([(2, 5, 19), (7, 19), (7,)], nn.linear, functional.linear),
    "embedding": ([(9, 13)], lambda x: nn.embedding(x, tw.asarray(IDS)), lambda x: x[IDS]),
    "rms_norm": ([(5, 19), (19,)], nn.rms_norm, lambda x, w: functional.rms_norm(x, [19], w, 1e-5)),
    "layer_norm": (
        [(5, 19), (19,), (19,)],
        nn.layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, [19], weight, bias),
    ),
    "softmax": ([(5, 19)], lambda x: nn.softmax(x, axis=0), lambda x: x.softmax(0)),
    "sigmoid": ([(37,)], nn.sigmoid, torch.sigmoid),
    "silu": ([(37,)], nn.silu, functional.silu),
    "relu": ([(37,)], nn.relu, functional.relu),
    "gelu": ([(37,)], nn.gelu, functional.gelu),
    "gelu_tanh": (
        [(37,)],
        lambda x: nn.gelu(x, approximate="tanh"),
        lambda x: functional.gelu(x, approximate="tanh"),
    ),
    "rope": ([(5, 3, 8), (5, 4), (5, 4)], nn.rope, rotate),
    "masked_attention": (
        [(2, 5, 8), (2, 9, 8), (2, 9, 6)],
        lambda *x: nn.attention(*x, mask=tw.asarray(MASK)),
        lambda *x: functional.scaled_dot_product_attention(*x, torch.tensor(MASK)),
    ),
    "causal_attention": (
        [(2, 5, 8)] * 3,
        lambda *x: nn.attention(*x, causal=True),
        lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_function_matches_pytorch(name):
    shapes, ours, theirs = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
    expected = theirs(*map(torch.tensor, arrays)).numpy()
    assert_allclose(ours(*map(tw.asarray, arrays)).numpy(), expected, atol=1e-5, strict=True)


def test_attention_over_scattered_pages_matches_dense_attention():
    tokens, heads, width, page = 21, 2, 16, 16
    q, k, v = np.random.default_rng(0).standard_normal((3, tokens, heads, width), dtype=np.float32)
    positions, table = np.arange(tokens), np.array([2, 0])
    slots = table[positions // page] * page + positions % page
    indices = [tw.asarray(x, dtype=tw.int32) for x in (slots, positions, [0, tokens], [table])]

    def step(keys, values, q, k, v, slots, *layout):
        keys = nn.write_pages(keys, k, slots, transposed=True)
        values = nn.write_pages(values, v, slots)
        return keys, values, nn.paged_attention(q, keys, values, *layout)

    pages = tw.zeros((3, heads, width, page)), tw.zeros((3, heads, page, width))
    *_, result = tw.jit(step, donate={0: 0, 1: 1})(*pages, *map(tw.asarray, (q, k, v)), *indices)
    dense = [torch.tensor(x).transpose(0, 1) for x in (q, k, v)]
    expected = functional.scaled_dot_product_attention(*dense, is_causal=True).transpose(0, 1)
    assert_allclose(result, expected.numpy(), atol=1e-5)
