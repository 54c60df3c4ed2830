"""Attention's gradients, against PyTorch's for the same attention spelled out in FP64."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, normal, run

import tilework as tw
from tilework.dtypes import DType
from tilework.tensor.compiling.frozen import Frozen


def batched(q, k, v, mask=None, causal=False):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        if causal:
            is_past = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
            mask = is_past if mask is None else mask.where(is_past, -torch.inf)
        is_grouped = q.ndim == k.ndim and q.shape[-3] > k.shape[-3] > 1
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, mask, enable_gqa=is_grouped)


def ragged(q, k, v, starts, bias=None, *, causal=False, window=None, softcap=None):
    def attend(q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[2] ** 0.5
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None]
        scores = scores if bias is None else scores + bias[:, bias.shape[1] // 2 + ahead]
        is_hidden = (causal & (ahead > 0)) | (ahead.abs() >= (window or len(q)))
        return torch.einsum("hij,jhd->ihd", scores.masked_fill(is_hidden, -torch.inf).softmax(2), v)

    return torch.cat([attend(q[a:b], k[a:b], v[a:b]) for a, b in pairwise(starts)])


def floats(operands):
    return tuple(i for i, x in enumerate(operands) if x.dtype.kind not in "bi")


def expected(reference, operands, options, order=1):
    """The result, its cotangent, and the gradients. Order 2 is of the first ones' squares."""
    tensors = [torch.from_numpy(x if x.dtype.kind in "bi" else x.astype(float)) for x in operands]
    sources = [tensors[i].requires_grad_() for i in floats(operands)]
    y = reference(*tensors, **options)
    g = normal(*y.shape, seed=9)
    gradients = torch.autograd.grad((y * y * torch.from_numpy(g)).sum(), sources, create_graph=True)
    if order == 2:
        gradients = torch.autograd.grad(sum(x.square().sum() for x in gradients), sources)
    return g, [x.detach().numpy() for x in (y, *gradients)]


def differentiated(attend, operands, options, order=1):
    argnums = tuple(i + 1 for i in floats(operands))

    def loss(g, *operands):
        y = attend(*operands, **options)
        return tw.sum(g * y * y), y

    def penalty(*arguments):
        (_, y), gradients = tw.value_and_grad(loss, argnums, has_aux=True)(*arguments)
        return sum(tw.sum(x * x) for x in gradients), y

    def results(*arguments):
        function = penalty if order == 2 else loss
        (_, y), gradients = tw.value_and_grad(function, argnums, has_aux=True)(*arguments)
        return y, *gradients

    return results


def check(reference, operands, options, order=1, slack=4, device=None, **settings):
    attend = tw.nn.attention if reference is batched else tw.nn.ragged_attention
    g, wanted = expected(reference, operands, options, order)
    got = run(device, differentiated(attend, operands, options, order), g, *operands, **settings)
    for actual, x in zip(got, wanted, strict=True):
        assert_close(actual, x, scale=slack * max(np.abs(x).max(initial=0), 1))


def tensors(*shapes, dtype=DType.FP32):
    return [normal(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)]


def hiding(*shape, number):
    """A mask that hides some keys from every query, and all of them from one."""
    mask = np.where(normal(*shape, seed=7) > 0.8, number, normal(*shape, seed=8))
    mask[..., 1, :] = number
    return mask.astype(np.float32)


BATCHES = {
    "causal": (tensors((2, 2, 150, 32), (2, 2, 150, 32), (2, 2, 150, 32)), True),
    "one long head": (tensors((1, 70, 16), (1, 300, 16), (1, 300, 24)), False),
    "grouped, with flags": (
        [
            *tensors((2, 6, 50, 16), (2, 2, 61, 16), (2, 2, 61, 16)),
            hiding(2, 1, 50, 61, number=-9) > -9,
        ],
        False,
    ),
    "a bias for each key": (
        tensors((2, 3, 200, 8), (2, 3, 9, 8), (2, 3, 9, 8), (2, 1, 1, 9)),
        False,
    ),
}


@pytest.mark.parametrize("case", BATCHES)
def test_batched_gradients_match_pytorch(case):
    operands, causal = BATCHES[case]
    check(batched, operands, {"causal": causal})


def test_broadcast_operands_and_a_bias_get_gradients_on_every_device(device):
    operands = tensors((3, 1, 55, 8), (2, 140, 8), (1, 1, 140, 5))
    check(batched, [*operands, hiding(2, 55, 140, number=-np.inf)], {"causal": True}, device=device)


def test_a_row_of_the_lowest_number_shares_its_gradient_equally():
    operands = [*tensors((4, 4, 8), (4, 20, 8), (4, 20, 8)), hiding(4, 20, number=DType.FP32.min)]
    check(batched, operands, {"causal": True})


STARTS = np.int32([0, 130, 131, 131, 150])
PACKED = [*tensors((150, 6, 16), (150, 2, 16), (150, 2, 24)), STARTS]
TEXTS = {
    "causal": (PACKED, {"causal": True}),
    "window and bias": ([*PACKED, normal(6, 259, seed=3)], {"window": 50, "softcap": 3.0}),
}


@pytest.mark.parametrize("case", TEXTS)
def test_ragged_gradients_match_pytorch_at_symbolic_sizes(case):
    symbolic = {i: {0: "tokens"} for i in range(4)} | {4: {0: "starts"}}
    check(ragged, *TEXTS[case], symbolic=symbolic)


def test_a_window_and_a_cap_get_gradients_on_every_device(device):
    check(ragged, PACKED, {"causal": True, "window": 37, "softcap": 1.5}, device=device)


def test_bf16_factors_give_gradients_of_about_their_accuracy():
    symbolic = {i: {0: "batch", 2: "length"} for i in range(4)}
    operands, settings = BATCHES["causal"][0], {"precision": "bf16", "slack": 2**14}
    check(batched, operands, {"causal": True}, symbolic=symbolic, **settings)


def test_narrow_operands_get_narrow_gradients():
    operands = tensors((4, 20, 16), (4, 20, 16), (4, 20, 16), dtype=DType.FP16)
    check(batched, operands, {}, slack=2**11)


def test_no_keys_give_no_gradient():
    check(batched, tensors((2, 3, 8), (2, 0, 8), (2, 0, 8)), {})


@pytest.mark.parametrize("reference", [batched, ragged])
def test_second_derivatives_match_pytorch(reference):
    operands = [*tensors((2, 7, 8), (1, 9, 8), (2, 9, 4)), hiding(7, 9, number=-np.inf)]
    options = {"causal": True}
    if reference is ragged:
        q, k, v, bias = tensors((12, 4, 8), (12, 2, 8), (12, 2, 4), (4, 15))
        operands = [q, k, v, np.int32([0, 8, 8, 12]), bias]
        options |= {"window": 5, "softcap": 2.0}
    check(reference, operands, options, order=2, slack=16)


def test_gradients_do_not_depend_on_the_threads_and_hold_no_scores():
    length, operands = 600, tensors((1, 600, 16), (1, 600, 16), (1, 600, 16), (600,))
    results = differentiated(tw.nn.attention, operands, {"causal": True})
    inputs = [tw.asarray(x) for x in (operands[0], *operands)]
    got = []
    for threads in 1, 3:
        frozen = Frozen.compile(
            lambda x, _: results(*x), [x.type for x in inputs], [], threads=threads
        )
        got.append([y.numpy() for y in frozen(*inputs)])
    for pair in zip(*got, strict=True):
        assert_same(*pair)
    assert max(map(max, frozen.program.temporaries)) < 4 * length**2 / 2
