"""Dropout, and the activations that are formulas over the IR's own."""

import math

import tilework.tensor as tw
from tilework.errors import ArgumentError
from tilework.ir import Shape, plain_dtype
from tilework.tensor import Tensor
from tilework.tensor.tensor import expect_tensor


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    return tw.where(expect_tensor(x) > 0, x, x * negative_slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    # The branch that is not taken must stay finite, or its gradient would be zero times infinity.
    is_positive = expect_tensor(x) > 0
    return tw.where(is_positive, x, alpha * tw.expm1(tw.where(is_positive, 0, x)))


def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Unlike `clip`, it has no gradient at its bounds."""
    return tw.where(expect_tensor(x) <= min_val, min_val, tw.where(x >= max_val, max_val, x))


def relu6(x: Tensor) -> Tensor:
    """`x`, brought between 0 and 6."""
    return hardtanh(x, 0.0, 6.0)


def hardsigmoid(x: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(x + 3) / 6


def hardswish(x: Tensor) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return x * hardsigmoid(x)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    return tw.where(x * beta > threshold, x, tw.logaddexp(x * beta, 0.0) / beta)


def logsigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return -tw.logaddexp(-x, 0.0)


def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return x * tw.tanh(softplus(x))


def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel of x[batch, channels, ...]."""
    slopes = expect_tensor(weight).reshape(-1, *[1] * (expect_tensor(x).ndim - 2))
    return tw.where(x > 0, x, x * (slopes if x.ndim else slopes[0]))


def normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """`x` over its `p`-norm along `dim`, or over `eps` if that is larger."""
    dtype = plain_dtype(expect_tensor(x).dtype)
    wide = x.astype(dtype.compute)
    if p == math.inf:
        norm = tw.max(abs(wide), axis=dim, keepdims=True)
    else:
        total = tw.sum(wide * wide if p == 2 else abs(wide) ** p, axis=dim, keepdims=True)
        # A root has an infinite slope at 0.
        norm = tw.where(total == 0, 0.0, tw.where(total == 0, 1.0, total) ** (1 / p))
    return (wide / tw.maximum(norm, eps)).astype(dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`."""
    a, b = (normalize(x, 2, dim, eps) for x in tw.broadcast_arrays(x1, x2))
    return tw.sum(a * b, axis=dim)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Each element becomes 0 with chance `p`, and the rest grow to make up for it."""
    return _drop(x, expect_tensor(x).shape, p, training)


def dropout2d(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """As `dropout`, for whole channels of x[batch, channels, *space]."""
    return _drop(x, (*expect_tensor(x).shape[:2], *[1] * (x.ndim - 2)), p, training)


def _drop(x: Tensor, shape: Shape, p: float, training: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ArgumentError(f"The chance of dropout cannot be {p}. Keep it from 0 to 1.")
    if not training or p == 0:
        return x.copy()
    dtype, stays = plain_dtype(x.dtype), tw.random.random(shape, device=x.device) >= p
    return tw.where(stays, x.astype(dtype.compute) * (1 / (1 - p) if p < 1 else 0), 0).astype(dtype)
