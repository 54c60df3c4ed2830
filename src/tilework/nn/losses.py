"""Losses, with PyTorch's arguments."""

from collections.abc import Callable

import tilework.tensor as tw
from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ir import plain_dtype
from tilework.ir.rules import (
    expect_choice,
    expect_floats,
    expect_integers,
    expect_rank,
    expect_shape,
)
from tilework.tensor.tensor import Tensor, apply, expect_tensor

_REDUCTIONS = "mean", "sum", "none"
_LEAST_CHANCE = 1e-12


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of the logits x[batch, classes, ...] or x[classes].

    `target` holds a class for each row, or else probabilities in the shape of `x`. weight[classes]
    scales each class. `reduction` is "mean", "sum" or "none".
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing cannot be {label_smoothing}. Keep it from 0 to 1.")
    expect_rank("The logits", expect_tensor(x).type, 1, or_more=True)
    expect_floats("The logits", x.type)
    dtype = plain_dtype(x.dtype)
    logits = _classes_last(x).astype(dtype.compute)
    surprises = -apply("log_softmax", logits)
    if weight is not None:
        expect_shape("The weight", expect_tensor(weight).type, logits.shape[-1:])
        weight = weight.astype(dtype.compute)
        surprises = surprises * weight

    shares = apply("ones", shape=logits.shape[:-1], dtype=dtype.compute, device=x.device)
    if plain_dtype(expect_tensor(target).dtype).is_float:
        expect_shape("A target of probabilities", target.type, x.shape)
        counts = shares > 0
        losses = apply("sum", surprises * _classes_last(target).astype(dtype.compute), axes=(-1,))
    else:
        counts = target.astype(DType.INT64) != ignore_index
        target = apply("where", counts, target, 0)
        losses = apply("cross_entropy", logits, target)
        if weight is not None:
            shares = apply("take", weight, target, axis=0)
            losses = losses * shares
    if label_smoothing:
        uniform = apply("mean", surprises, axes=(-1,))
        losses = losses * (1 - label_smoothing) + uniform * label_smoothing
    return _reduce_classes(losses, shares, counts, reduction).astype(dtype)


def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """As `cross_entropy`, for the logarithms of probabilities."""
    expect_rank("The input", expect_tensor(x).type, 1, or_more=True)
    expect_floats("The input", x.type)
    dtype, scores = plain_dtype(x.dtype), _classes_last(x)
    expect_shape("The target", expect_tensor(target).type, scores.shape[:-1])
    expect_integers("The target", target.type)
    classes = target.astype(DType.INT64)
    counts = classes != ignore_index
    # A negative class is out of range, and not to be counted from the end.
    classes = tw.where(counts, tw.where(classes < 0, DType.INT64.max, classes), 0)
    losses = -tw.take_along_axis(scores, classes[..., None])[..., 0].astype(dtype.compute)
    shares = tw.ones_like(losses)
    if weight is not None:
        expect_shape("The weight", expect_tensor(weight).type, scores.shape[-1:])
        shares = apply("take", weight.astype(dtype.compute), classes, axis=0)
    return _reduce_classes(losses * shares, shares, counts, reduction).astype(dtype)


def mse_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    return _elementwise(lambda x, y: tw.square(x - y), x, target, reduction)


def l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return _elementwise(lambda x, y: abs(x - y), x, target, reduction)


def huber_loss(x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line from there."""
    return _elementwise(lambda x, y: _huber(x - y, delta), x, target, reduction)


def smooth_l1_loss(
    x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`huber_loss` over `beta`: quadratic for errors below `beta`, and of slope 1 above."""
    if beta == 0:
        return l1_loss(x, target, reduction=reduction)
    return _elementwise(lambda x, y: _huber(x - y, beta) / beta, x, target, reduction)


def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The loss of probabilities, whose logarithms are kept from falling below -100."""

    def loss(p: Tensor, y: Tensor) -> Tensor:
        yes = _bounded_log(p, tw.log(tw.where(p < _LEAST_CHANCE, 1.0, p)))
        no = _bounded_log(1 - p, tw.log1p(-tw.where(1 - p < _LEAST_CHANCE, 0.0, p)))
        return (y - 1) * no - y * yes

    return _elementwise(loss, x, target, reduction, weight)


def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(x)`. `pos_weight` scales the term of the positives."""

    def loss(z: Tensor, y: Tensor) -> Tensor:
        positive = y if pos_weight is None else y * pos_weight
        return positive * tw.logaddexp(-z, 0.0) + (1 - y) * tw.logaddexp(z, 0.0)

    return _elementwise(loss, x, target, reduction, weight)


def kl_div(
    x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """`x` holds logarithms of probabilities. With "batchmean" this is the divergence proper."""

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return tw.exp(y) * (y - x) if log_target else y * (tw.log(tw.where(y == 0, 1.0, y)) - x)

    if reduction != "batchmean":
        return _elementwise(loss, x, target, reduction)
    rows = tuple(range(1, expect_tensor(x).ndim))
    return _elementwise(lambda x, y: loss(x, y).sum(rows), x, target, "mean")


def _bounded_log(p: Tensor, logarithm: Tensor) -> Tensor:
    """`logarithm`, but for a tiny `p`, whose slope is limited as in PyTorch lest it overflow."""
    fixed = tw.stop_gradient(p)
    tiny = tw.maximum(tw.log(fixed), -100.0) + (p - fixed) / _LEAST_CHANCE
    return tw.where(p < _LEAST_CHANCE, tiny, logarithm)


def _huber(error: Tensor, delta: float) -> Tensor:
    if not delta > 0:
        raise ArgumentError(f"The loss cannot turn straight at {delta}. Give a positive number.")
    return tw.where(abs(error) < delta, error * error / 2, delta * (abs(error) - delta / 2))


def _elementwise(
    loss: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    target: Tensor,
    reduction: str,
    weight: Tensor | None = None,
) -> Tensor:
    """The shapes must be equal: [n, 1] against [n] would broadcast to a meaningless loss."""
    expect_choice("reduction", reduction, _REDUCTIONS)
    expect_floats("The input", expect_tensor(x).type)
    expect_shape("The target", expect_tensor(target).type, x.shape)
    dtype = plain_dtype(x.dtype)
    losses = loss(x.astype(dtype.compute), target.astype(dtype.compute))
    losses = losses if weight is None else losses * weight
    if reduction != "none":
        losses = tw.mean(losses) if reduction == "mean" else tw.sum(losses)
    return losses.astype(dtype)


def _reduce_classes(losses: Tensor, shares: Tensor, counts: Tensor, reduction: str) -> Tensor:
    """A mean is over the `shares` of the rows for which `counts` is true."""
    expect_choice("reduction", reduction, _REDUCTIONS)
    losses, shares = (apply("where", counts, each, 0) for each in (losses, shares))
    if reduction != "none":
        losses, shares = (apply("sum", y, axes=tuple(range(y.ndim))) for y in (losses, shares))
    return losses / shares if reduction == "mean" else losses


def _classes_last(x: Tensor) -> Tensor:
    return x if x.ndim <= 2 else x.permute_dims([0, *range(2, x.ndim), 1])
