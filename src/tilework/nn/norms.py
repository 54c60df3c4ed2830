"""Normalization. A missing weight is all ones, and a missing bias all zeros."""

import tilework.tensor as tw
from tilework.dtypes import DType
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import element_count, evaluate, exact_div, plain_dtype
from tilework.ir.rules import expect_rank, expect_shape
from tilework.tensor.tensor import Tensor, apply, apply_many, expect_tensor


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    """Divides the last axis by its root mean square, and then scales it."""
    return apply("rms_norm", x, _or_filled(weight, "ones", x, -1), eps=float(eps))


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Brings the last axis to a mean of 0 and a variance of 1, and then scales and shifts it."""
    affine = _or_filled(weight, "ones", x, -1), _or_filled(bias, "zeros", x, -1)
    return apply("layer_norm", x, *affine, eps=float(eps))


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of x[batch, channels, ...] by the running statistics.

    In `training` it uses the batch's own, and moves the running ones towards them, in place.
    """
    expect_rank("x", expect_tensor(x).type, 2, or_more=True)
    mean, variance = _moments(x) if training else (running_mean, running_var)
    if mean is None or variance is None:
        raise ArgumentError("batch_norm has no running statistics. Give both, or set `training`.")
    affine = _or_filled(weight, "ones", x, 1), _or_filled(bias, "zeros", x, 1)
    y = apply("batch_norm", x, *affine, mean, variance, eps=float(eps))
    if training and x.size != 0:
        ones = apply("ones", shape=(x.shape[0], *x.shape[2:]), dtype=mean.dtype, device=x.device)
        count = apply("sum", ones, axes=tuple(range(ones.ndim)))
        unbiased = variance * count / (count - 1)
        # A symbolic batch may turn out too small to have a variance.
        is_valid = None if isinstance(x.size, int) else count > 1
        _follow(running_mean, mean, momentum, is_valid)
        _follow(running_var, unbiased, momentum, is_valid)
    return y


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each example of x[batch, channels, ...] over each group of its channels."""
    expect_rank("x", expect_tensor(x).type, 2, or_more=True)
    if num_groups < 1 or (members := exact_div(x.shape[1], num_groups)) is None:
        raise ShapeError(f"{x.type} does not have {num_groups} equal groups. Give a divisor.")
    dtype, size = plain_dtype(x.dtype), members * element_count(x.shape[2:])
    rows = x.astype(dtype.compute).reshape(x.shape[0], num_groups, size)
    scale, shift = (
        _or_filled(given, fill, x, 1).reshape(x.shape[1], *[1] * (x.ndim - 2))
        for given, fill in ((weight, "ones"), (bias, "zeros"))
    )
    return (layer_norm(rows, eps=eps).reshape(x.shape) * scale + shift).astype(dtype)


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each example of x[batch, channels, *space] by its own statistics.

    The running ones move towards the batch's mean of those, or without `use_input_stats` are used.
    """
    expect_rank("x", expect_tensor(x).type, 3, or_more=True)
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    if (size := element_count(x.shape[2:])) == 1:
        raise ShapeError(f"{x.type} has one value in each channel. Give it a larger image.")
    if x.size != 0 and not (running_mean is None and running_var is None):
        rows = x.astype(plain_dtype(x.dtype).compute).reshape(*x.shape[:2], size)
        mean, variance = rows.mean(axis=(0, 2)), tw.var(rows, axis=2, correction=1).mean(axis=0)
        is_valid = None if isinstance(x.size, int) else ~tw.isnan(variance)
        _follow(running_mean, mean, momentum, is_valid)
        _follow(running_var, variance, momentum, is_valid)
    return group_norm(x, evaluate(x.shape[1], {}), weight, bias, eps)


def _follow(running: Tensor | None, seen: Tensor, momentum: float, is_valid: Tensor | None) -> None:
    """Move a running statistic towards the batch's, in place."""
    if running is not None:
        expect_shape("A running statistic", expect_tensor(running).type, seen.shape)
        moved = running.astype(plain_dtype(seen.dtype)) * (1 - momentum) + seen * momentum
        moved = moved.astype(plain_dtype(running.dtype))
        running[...] = moved if is_valid is None else apply("where", is_valid, moved, running)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each channel."""
    if x.size == x.shape[1] != 0:
        raise ShapeError(f"{x.type} has one value in each channel. Train on a larger batch.")
    mean, variance = apply_many("moments", x)
    return mean, variance


def _or_filled(given: Tensor | None, fill: str, x: Tensor, axis: int) -> Tensor:
    """`given`, or else "ones" or "zeros" for each place along an axis of `x`."""
    if given is not None:
        return given
    shape = expect_tensor(x).shape[axis:][:1]
    return apply(fill, shape=shape, dtype=DType.FP32, device=x.device)
