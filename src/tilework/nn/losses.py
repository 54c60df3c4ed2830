"""Losses, with PyTorch's arguments."""

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ir import plain_dtype
from tilework.ir.rules import expect_choice, expect_floats, expect_rank, expect_shape
from tilework.tensor.tensor import Tensor, apply, expect_tensor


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
    expect_choice("reduction", reduction, ("mean", "sum", "none"))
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

    losses, shares = (apply("where", counts, each, 0) for each in (losses, shares))
    if reduction != "none":
        losses, shares = (apply("sum", y, axes=tuple(range(y.ndim))) for y in (losses, shares))
    return (losses / shares if reduction == "mean" else losses).astype(dtype)


def _classes_last(x: Tensor) -> Tensor:
    return x if x.ndim <= 2 else x.permute_dims([0, *range(2, x.ndim), 1])
