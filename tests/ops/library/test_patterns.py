"""Each formula runs in Tilework and in PyTorch, from the same source."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conformance import assert_close, name_of, normal

import tilework as tw
from tilework.dtypes import DType
from tilework.ir import symbol
from tilework.runtime import DeviceType, get_device
from tilework.tensor.compiling.frozen import Frozen

LOWEST, ROOT = DType.FP32.min, math.sqrt(2 / math.pi)

OURS = SimpleNamespace(
    **{name: getattr(tw, name) for name in ("tanh", "exp", "sqrt", "pow", "where", "isnan")},
    erf=lambda x: x.apply("erf", x),
    rsqrt=lambda x: x.apply("rsqrt", x),
    sigmoid=tw.nn.sigmoid,
    softmax=tw.nn.softmax,
    mean=tw.mean,
    sum=tw.sum,
    amax=tw.max,
    permute=tw.permute_dims,
    broadcast_to=tw.broadcast_to,
    full=tw.full,
    bool=tw.bool,
    asarray=tw.asarray,
)


def compiled(device, function, *arrays, specs=None, precision="fp32"):
    """The names of the kernels that are launched, and the results."""
    tensors = [tw.asarray(x, device=device) for x in arrays]
    frozen = Frozen.compile(
        lambda inputs, _: function(OURS, *inputs),
        specs or [x.type for x in tensors],
        [],
        device=device,
        precision=precision,
    )
    return [cost.name for cost in frozen.program.costs], [y.numpy() for y in frozen(*tensors)]


def expected(function, *arrays):
    wide = (torch.from_numpy(x if x.dtype == bool else x.astype(np.float64)) for x in arrays)
    return [y.numpy() for y in function(torch, *wide)]


def check(device, function, *arrays, scale=None, specs=None):
    kernels, results = compiled(device, function, *arrays, specs=specs)
    for result, wanted in zip(results, expected(function, *arrays), strict=True):
        np.testing.assert_array_equal(np.isnan(result), np.isnan(wanted))
        assert_close(np.nan_to_num(result), np.nan_to_num(wanted), scale)
    return kernels


def activations(f, x):
    return [
        x * (f.erf(x / 1.4142135381698608) + 1.0) * 0.5,
        x * 0.5 * (1.0 + f.erf(x * 0.7071067811865476)),
        0.5 * x * (1.0 + f.tanh(ROOT * (x + 0.044715 * f.pow(x, 3.0)))),
        0.5 * (x * (1 + f.tanh(ROOT * (x + 0.044715 * (x * (x * x)))))),
        0.5 * x * (1.0 + f.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
        x * f.sigmoid(x),
        x / (1 + f.exp(-x)),
    ]


def each_alone(function):
    """Spellings that shared an input would share their parts too."""
    return lambda f, *inputs: [function(f, x)[i] for i, x in enumerate(inputs)]


def test_activations_are_recognized_in_their_usual_spellings(device):
    inputs = [normal(3, 50, seed=i) * 3 for i in range(7)]
    assert check(device, each_alone(activations), *inputs) == ["gelu"] * 5 + ["silu"] * 2


def norms(f, x, axis=-1):
    def mean(x):
        return f.mean(x, axis=axis, keepdims=True)

    centred, weights = x - mean(x), f.exp(x - f.amax(x, axis=axis, keepdims=True))
    return [
        centred / f.sqrt(mean(f.pow(centred, 2.0)) + 0.25),
        f.rsqrt(1e-12 + mean(centred * centred)) * centred,
        x * f.rsqrt(mean(f.pow(x, 2)) + 0.5),
        x * (1 / f.sqrt(mean(x * x) + 1e-6)),
        weights / f.sum(weights, axis=axis, keepdims=True),
    ]


def test_norms_are_recognized_in_their_usual_spellings(device):
    kernels = check(device, each_alone(norms), *(normal(2, 5, 70, seed=i) + 1 for i in range(5)))
    assert kernels == ["layer_norm"] * 2 + ["rms_norm"] * 2 + ["softmax"]


def test_a_norms_weight_and_bias_run_inside_its_kernel(device):
    def affine(f, x, weight, bias):
        return [weight * norms(f, x)[0] + bias]

    kernels = check(device, affine, normal(7, 70), normal(70, seed=1), normal(70, seed=2))
    assert kernels == ["layer_norm_multiply_add"]


def test_near_misses_of_activations_and_norms_are_left_as_they_are():
    def misses(f, x, y, z):
        centred = z - f.mean(z, axis=-1)
        return [
            x * 0.5 * (1 + f.erf(x / 1.414)),
            x * 0.5 * (1 + f.erf(y / math.sqrt(2))),
            x * f.sigmoid(1.702 * x),
            *norms(f, y, axis=0)[::2],
            centred / f.sqrt(f.mean(centred**2, axis=-1) + 0.1),
        ]

    kernels = check(get_device("cpu"), misses, *(normal(6, 6, seed=i) for i in range(3)))
    assert not any(word in name for name in kernels for word in ("gelu", "silu", "norm", "softmax"))


def heads(f, x, order=(0, 2, 1, 3)):
    return f.permute(x.reshape((*x.shape[:2], 3, 8)), order)


def merged(f, y):
    return f.permute(y, (0, 2, 1, 3)).reshape((y.shape[0], y.shape[2], 24))


def added(mask, value=LOWEST):
    return np.where(mask, 0, value).astype(np.float32)


def bert(f, q, k, v, mask, bias):
    scores = heads(f, q) @ heads(f, k, (0, 2, 3, 1)) / math.sqrt(8) + mask
    return f.softmax(scores, -1) @ heads(f, v)


def distilbert(f, q, k, v, mask, bias):
    scores = heads(f, q) @ heads(f, k).mT * 0.3
    hidden = f.broadcast_to(mask, scores.shape)
    return f.softmax(f.where(hidden, f.full((1,), LOWEST), scores), -1) @ heads(f, v)


def t5(f, q, k, v, mask, bias):
    return f.softmax(mask + (heads(f, q) @ heads(f, k).mT + bias), -1) @ heads(f, v)


def gpt2(f, q, k, v, mask, bias):
    scores = f.where(mask, heads(f, q) @ heads(f, k).mT / 3, -1e4) + bias
    return f.softmax(scores, -1) @ heads(f, v)


def exported_sdpa(f, q, k, v, mask, bias):
    weights = f.softmax((heads(f, q) * 0.6) @ (heads(f, k).mT * 0.6) + mask, -1)
    return f.where(f.isnan(weights), 0.0, weights) @ heads(f, v)


def batched(f, q, k, v, mask, bias):
    """As a product of matrices with one batch axis comes out of PyTorch's decomposition."""

    def product(a, b):
        left, right = (f.broadcast_to(x, x.shape).reshape((-1, *x.shape[2:])) for x in (a, b))
        return (left @ right).reshape((*a.shape[:3], b.shape[3]))

    return product(f.softmax(product(heads(f, q), heads(f, k).mT) * 0.3 + mask, -1), heads(f, v))


def whisper(f, q, k, v, mask, bias):
    queries, keys, values = (heads(f, x).reshape((-1, x.shape[1], 8)) for x in (q, k, v))
    scores = (queries @ keys.mT).reshape((q.shape[0], 3, q.shape[1], k.shape[1])) + mask
    weights = f.softmax(scores.reshape((-1, *scores.shape[2:])), -1)
    return (weights @ values).reshape((q.shape[0], 3, q.shape[1], 8))


# The second text has no keys at all.
SEEN = np.arange(70) < np.reshape([41, 0], (2, 1, 1, 1))
FULL = SEEN & (normal(2, 1, 19, 70) < 1)
SPELLINGS = {
    bert: added(SEEN),
    distilbert: ~SEEN,
    t5: added(FULL),
    gpt2: FULL,
    exported_sdpa: added(FULL, -math.inf),
    batched: added(FULL),
    whisper: added(SEEN, -math.inf),
}
QKV = normal(2, 19, 24), normal(2, 70, 24, seed=1), normal(2, 70, 24, seed=2)
BIAS = normal(1, 3, 19, 70, seed=3)


def layer_of(spelling):
    return lambda f, *inputs: [merged(f, spelling(f, *inputs))]


@pytest.mark.parametrize("spelling", SPELLINGS, ids=name_of)
def test_attention_is_one_launch_that_reads_and_writes_its_heads_in_place(device, spelling):
    mask = SPELLINGS[spelling]
    if device.id.type == DeviceType.WEBGPU and np.isinf(mask).any():
        pytest.skip("WebGPU promises nothing about infinity.")
    # Beside -10000, FP32 keeps only ten bits of a bias.
    bias = BIAS.round() if spelling is gpt2 else BIAS
    kernels = check(device, layer_of(spelling), *QKV, mask, bias, scale=4)
    assert kernels == ["permuted_attention"]


@pytest.mark.parametrize("spelling", [bert, batched], ids=name_of)
@pytest.mark.parametrize("keys", [70, 0])
def test_attention_is_recognized_at_symbolic_sizes(spelling, keys):
    batch, queries, length = map(symbol, ("batch", "queries", "keys"))
    shapes = (batch, queries, 24), *[(batch, length, 24)] * 2, (batch, 1, 1, length), ()
    q, k, v = QKV[0], QKV[1][:, :keys], QKV[2][:, :keys]
    inputs = q, k, v, added(SEEN)[..., :keys], np.zeros((), np.float32)
    specs = [tw.TensorSpec(shape, DType.FP32) for shape in shapes]
    kernels, (y,) = compiled(get_device("cpu"), layer_of(spelling), *inputs, specs=specs)
    assert kernels == ["permuted_attention"]
    assert_close(y, expected(layer_of(spelling), *inputs)[0] if keys else 0 * q, scale=4)


def test_the_guard_of_exported_attention_also_clears_a_row_that_meets_a_nan():
    q = QKV[0].copy()
    q[0, 3, 5] = np.nan
    inputs = q, *QKV[1:], added(FULL, -math.inf), BIAS
    assert check(get_device("cpu"), layer_of(exported_sdpa), *inputs, scale=4)


def test_the_lowest_fp16_number_hides_a_row_as_it_does_in_fp16():
    def attend(f, q, k, v, mask):
        scores = (q @ k.mT * 0.2 + mask).astype(DType.FP32)
        return [f.softmax(scores, -1).astype(DType.FP16) @ v]

    inputs = [x.astype(np.float16) for x in (*QKV, added(SEEN[:, 0], DType.FP16.min))]
    kernels, (y,) = compiled(get_device("cpu"), attend, *inputs)
    assert kernels[-1] == "attention"
    assert_close(y[1], np.tile(inputs[2][1].astype(float).mean(0), (19, 1)))


NEAR_MISSES = {
    "another axis": lambda f, q, k, v: [f.softmax(q @ k.mT, -2) @ v],
    "weights that are an output": lambda f, q, k, v: [w := f.softmax(q @ k.mT, -1), w @ v],
    "a scale after the mask": lambda f, q, k, v: [f.softmax((q @ k.mT + v) * 2, -1) @ v],
    "a mask with more matrices": lambda f, q, k, v: [f.softmax(q[0] @ k[0].mT + v, -1) @ v],
    "longer rows": lambda f, q, k, v: [
        f.softmax((q @ k.mT).reshape((2, 3, 12)), -1).reshape((2, 6, 6)) @ v
    ],
    "scores that pass through flags": lambda f, q, k, v: [
        f.softmax(f.asarray(f.asarray(q @ k.mT, dtype=f.bool), dtype=v.dtype), -1) @ v
    ],
    "another guard": lambda f, q, k, v: [f.where(f.isnan(w := f.softmax(q @ k.mT, -1)), 1, w) @ v],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_of_attention_are_left_as_they_are(name):
    inputs = [normal(2, 6, 6, seed=i) for i in range(3)]
    kernels = check(get_device("cpu"), NEAR_MISSES[name], *inputs)
    assert not any("attention" in kernel for kernel in kernels)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_attention_under_a_lower_precision_is_good_to_bf16(precision):
    device, layer, inputs = get_device("cpu"), layer_of(t5), (*QKV, added(FULL), BIAS)
    kernels, (y,) = compiled(device, layer, *inputs, precision=precision)
    assert kernels == ["permuted_attention"]
    error = np.abs(y - expected(layer, *inputs)[0]).max()
    has_instruction = any(each.lhs is DType.BF16 for each in device.target.dot_instructions)
    assert 2**-14 < error < 2**-6 if has_instruction else error < 2**-18


def test_gelu_under_a_lower_precision_is_within_its_stated_bound(device):
    x = np.concatenate([np.linspace(-12, 12, 4001), [1e-9, -1e-9, 1e30, -1e30]]).astype(np.float32)
    _, (y,) = compiled(device, lambda f, x: [tw.nn.gelu(x)], x, precision="bf16")
    error = np.abs(y - torch.nn.functional.gelu(torch.from_numpy(x).double()).numpy())
    assert (error <= np.minimum(1e-4, 2**-12 * np.abs(x))).all()


def test_a_recognized_activation_is_part_of_a_longer_pattern():
    def gated(f, x, gate, up):
        return [activations(f, tw.nn.linear(x, gate))[5] * tw.nn.linear(x, up)]

    kernels, _ = compiled(get_device("cpu"), gated, *(normal(4, 8, seed=i) for i in range(3)))
    assert kernels == ["gated_linear"]


def test_a_product_of_long_vectors_stays_a_shared_sum_under_bf16():
    x = np.full(1 << 17, 1.003, np.float32)
    kernels, (y,) = compiled(get_device("cpu"), lambda f, a, b: [a @ b], x, x, precision="bf16")
    assert "reduce_add" in kernels[0]
    np.testing.assert_allclose(y, x.astype(float) @ x, rtol=1e-4)
