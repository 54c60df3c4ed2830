"""Output layers and the gradients of products, against PyTorch in FP64."""

import numpy as np
import pytest
import torch
from conformance import assert_close, normal
from torch.nn import functional

import tilework as tw
from tilework import nn
from tilework.compiler import compile_graph
from tilework.ops import Precision
from tilework.ops.library import losses
from tilework.runtime import get_device


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "_LEAST_ROWS", 8)
    monkeypatch.setattr(losses, "_CHUNK_LOGITS", 64)
    monkeypatch.setattr(losses, "_MANY_CLASSES", 8)


def reference(function, *arrays):
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    loss = function(*tensors)
    return [x.detach().numpy() for x in (loss, *torch.autograd.grad(loss, tensors))]


def check(actual, expected):
    loss, gradients = actual
    for x, wanted in zip((loss, *gradients), expected, strict=True):
        assert_close(x.numpy(), wanted, 4 * abs(wanted).max())


def temporary_bytes(function, *specs, **options):
    program = compile_graph(tw.trace(function, *specs), get_device("cpu"), **options)
    return sum(max(sizes) for sizes in program.temporaries)


@pytest.mark.parametrize(("softcap", "symbolic"), [(None, {}), (2.0, {0: {0: "n"}, 3: {0: "n"}})])
def test_chunks_give_the_loss_and_gradients_of_all_logits(device, small_chunks, softcap, symbolic):
    arrays = normal(3, 7, 10), normal(13, 10, seed=1), normal(13, seed=2)
    target = np.random.default_rng(0).integers(13, size=(3, 7))
    target[1, 2:5] = -100

    def expected(x, weight, bias):
        logits = functional.linear(x, weight, bias).flatten(0, 1)
        logits = torch.tanh(logits / softcap) * softcap if softcap else logits
        return functional.cross_entropy(logits, torch.tensor(target).flatten())

    def loss(x, weight, bias, target):
        return nn.linear_cross_entropy(x, weight, target, bias, softcap=softcap)

    step = tw.jit(tw.value_and_grad(loss, argnums=(0, 1, 2)), symbolic=symbolic)
    actual = step(*(tw.asarray(x, device=device) for x in (*arrays, target)))
    check(actual, reference(expected, *arrays))


def test_a_tied_table_gets_both_of_its_gradients(device, small_chunks):
    table, ids = normal(11, 6), np.array([3, 3, 0, 10, 3, 7, 0, 1, 1, 2, 9, 3])

    def loss(table, ids):
        logits = tw.tanh(nn.embedding(table, ids[:-1])) @ table.T
        return nn.cross_entropy(logits, ids[1:])

    def expected(table):
        return functional.cross_entropy(table[ids[:-1]].tanh() @ table.T, torch.tensor(ids[1:]))

    step = tw.jit(tw.value_and_grad(loss, argnums=(0,)))
    check(step(*(tw.asarray(x, device=device) for x in (table, ids))), reference(expected, table))


SPELLINGS = {
    "fused": lambda x, w, t: nn.linear_cross_entropy(x, w, t),
    "linear": lambda x, w, t: nn.cross_entropy(
        nn.linear(x, w, w[:, 0]).reshape(-1, w.shape[0]), t.reshape(-1)
    ),
    "matmul": lambda x, w, t: nn.cross_entropy(x.reshape(-1, 16) @ w.T, t.reshape(-1)),
    # Each row's gradient then depends on all the losses.
    "squared": lambda x, w, t: nn.linear_cross_entropy(x, w, t) ** 2,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_step_never_holds_all_the_logits(spelling):
    rows, classes = (8, 512), 32768
    specs = [
        tw.TensorSpec((*rows, 16), tw.float32),
        tw.TensorSpec((classes, 16), tw.float32),
        tw.TensorSpec(rows, tw.int64),
    ]
    step = tw.value_and_grad(SPELLINGS[spelling], argnums=(0, 1))
    assert temporary_bytes(step, *specs) < 0.4 * 4 * np.prod(rows) * classes


def test_mixed_precision_rounds_factors_and_keeps_sums_wide():
    x, weight, upstream = normal(40, 48), normal(300, 48, seed=1), normal(40, 300, seed=2)
    if not any(each.lhs is tw.bfloat16 for each in get_device("cpu").target.dot_instructions):
        pytest.skip("This CPU has no BF16 products.")

    def loss(x, weight):
        return tw.sum(nn.linear(x, weight) * tw.asarray(upstream))

    step = tw.jit(tw.grad(loss, argnums=(0, 1)), precision=Precision.BF16)
    a, b, g = (torch.tensor(y).bfloat16().double().numpy() for y in (x, weight, upstream))
    for actual, expected in zip(step(*map(tw.asarray, (x, weight))), (g @ b, g.T @ a), strict=True):
        assert_close(actual.numpy(), expected, 4 * abs(expected).max())


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.dtypes.INT4_BLOCKS, tw.dtypes.INT8_BLOCKS])
def test_a_gradient_passes_through_a_frozen_packed_weight(device, dtype):
    weight = tw.asarray(normal(130, 64), device=device)
    weight = weight.astype(dtype) if dtype is tw.bfloat16 else tw.quantize(weight, dtype)
    values = weight.astype(tw.float32) if dtype is tw.bfloat16 else tw.dequantize(weight)
    x, exact = normal(20, 64, seed=1), values.numpy().astype(np.float64)
    actual = tw.jit(tw.grad(lambda x: tw.sum(nn.linear(x, weight) ** 2)))
    expected = 2 * x @ exact.T @ exact
    assert_close(actual(tw.asarray(x, device=device)).numpy(), expected, 4 * abs(expected).max())


def test_mixed_precision_keeps_large_results_narrow():
    x, weight, bias = normal(512, 32), normal(512, 32, seed=1) / 4, normal(512, seed=2)
    if not any(each.lhs is tw.bfloat16 for each in get_device("cpu").target.dot_instructions):
        pytest.skip("This CPU has no BF16 products.")

    def loss(x, weight, bias, library=nn):
        hidden = library.gelu(library.linear(x, weight, bias))
        return (library.linear(hidden, weight.T) ** 2).mean()

    step, tensors = tw.grad(loss, argnums=(0, 1, 2)), [*map(tw.asarray, (x, weight, bias))]
    program = compile_graph(tw.trace(step, *tensors), get_device("cpu"), precision=Precision.BF16)
    assert any(cost.name.endswith("linear_add_cast") for cost in program.costs)
    _, *expected = reference(lambda *y: loss(*y, library=functional), x, weight, bias)
    for actual, wanted in zip(tw.jit(step, precision="bf16")(*tensors), expected, strict=True):
        assert np.linalg.norm(actual.numpy() - wanted) < 2**-7 * np.linalg.norm(wanted)
