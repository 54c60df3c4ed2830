"""Clipping and accumulating gradients, which may come in any container."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import tilework.tensor as tw
from tilework.errors import ArgumentError
from tilework.ir import plain_dtype
from tilework.optim.names import listed, matched, named, trainable
from tilework.optim.optimizer import stored, widened, zeros_for
from tilework.tensor import Tensor, trees
from tilework.tensor.compiling.state import declare

Tree = TypeVar("Tree")


def grad_norm(gradients: Any, norm_type: float = 2.0) -> Tensor:
    """The norm of all the gradients as one vector, in FP32 or wider."""
    tensors = [widened(x) for x in named(gradients).values() if x.size]
    if not tensors or not norm_type > 0:
        raise ArgumentError("A norm needs gradients and a positive `norm_type`. Give both.")
    if norm_type == math.inf:
        return tw.max(tw.stack([tw.max_abs(x) for x in tensors]))
    total = sum(tw.sum(x * x if norm_type == 2 else abs(x) ** norm_type) for x in tensors)
    return tw.pow(total, 1 / norm_type)


def clip_grad_norm(gradients: Tree, max_norm: float | Tensor, norm_type: float = 2.0) -> Tree:
    """The gradients, scaled down together if their norm exceeds `max_norm`."""
    _expect_limit(max_norm)
    scale = tw.minimum(max_norm / (grad_norm(gradients, norm_type) + 1e-6), 1.0)
    return _map(lambda x: widened(x) * scale, gradients)


def clip_grad_value(gradients: Tree, clip_value: float | Tensor) -> Tree:
    """The gradients, with each element kept from `-clip_value` to `clip_value`."""
    _expect_limit(clip_value)
    return _map(lambda x: tw.clip(x, -clip_value, clip_value), gradients)


class Accumulator:
    """A running mean of the gradients of a module or a container, held in FP32 or wider."""

    def __init__(self, parameters: Any) -> None:
        self._parameters = trainable(listed(parameters))
        self._totals = {name: zeros_for(x) for name, x in self._parameters.items()}
        self._weight = stored(0.0, next(iter(self._totals.values())))
        declare([*self._totals.values(), self._weight])

    def add(self, gradients: Any, weight: float | Tensor = 1.0) -> None:
        """A batch counts in proportion to its `weight`, such as its number of examples."""
        self._add(gradients, stored(weight, self._weight))

    @tw.jit
    def _add(self, gradients: Any, weight: Tensor) -> None:
        for name, gradient in matched(gradients, self._parameters).items():
            self._totals[name] += widened(gradient) * weight
        self._weight += weight

    @tw.jit
    def take(self) -> dict[str, Tensor]:
        """The mean of what was added since the last `take`, for `Optimizer.step`. Zeros if none."""
        share = tw.where(self._weight == 0, 0.0, 1 / self._weight)
        means = {name: total * share for name, total in self._totals.items()}
        for x in (*self._totals.values(), self._weight):
            x[...] = 0
        return means


def _map(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    leaves, structure = trees.flatten(tree, Tensor)
    mapped: Tree = trees.unflatten(
        structure, (function(x).astype(plain_dtype(x.dtype)) for x in leaves)
    )
    return mapped


def _expect_limit(limit: float | Tensor) -> None:
    if not isinstance(limit, Tensor) and not limit >= 0:
        raise ArgumentError(f"Gradients cannot be clipped to {limit}. Give a positive limit.")
