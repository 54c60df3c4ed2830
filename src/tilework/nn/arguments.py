"""From PyTorch's ways of giving an image and its settings to the one way of the IR."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from tilework.errors import ArgumentError, ShapeError
from tilework.ir.image_rules import Padding, Steps
from tilework.tensor.tensor import Tensor, expect_tensor

P = ParamSpec("P")
T = TypeVar("T")

# One number for every spatial axis, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
# Likewise, and an axis may have a pair: the widths before it and after it.
Widths: TypeAlias = int | Sequence[int | Sequence[int]]


def of_rank(function: Callable[Concatenate[int, P], T], rank: int) -> Callable[P, T]:
    """`function` for images with `rank` spatial axes, under PyTorch's name for that."""
    bound: Any = partial(function, rank)
    bound.__name__, bound.__doc__ = f"{function.__name__.lstrip('_')}{rank}d", function.__doc__
    named: Callable[P, T] = bound
    return named


def for_each_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} cannot be {value!r}. Give one value, or {rank} of them.")
    return values * (rank // len(values))


def integers(name: str, value: PerAxis, rank: int) -> Steps:
    values = for_each_axis(name, value, rank)
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentError(f"{name} cannot be {value!r}. Use integers.") from None


def widths(padding: Widths, rank: int) -> Padding:
    pairs = (integers("padding", each, 2) for each in for_each_axis("padding", padding, rank))
    return tuple((before, after) for before, after in pairs)


def batched(x: Tensor, rank: int) -> Tensor:
    """x[batch, channels, *space], where the batch axis may have been left out."""
    if expect_tensor(x).ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"An image with {rank} spatial axes cannot be {x.type}. "
            "Give it an axis of channels, and before that one for the batch if there is any."
        )
    return x if x.ndim == rank + 2 else x.reshape(1, *x.shape)


def batched_like(y: Tensor, x: Tensor) -> Tensor:
    """`y` without its batch axis, if `x` had none."""
    return y if y.ndim == x.ndim else y.reshape(y.shape[1:])
