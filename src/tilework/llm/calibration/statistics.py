"""What a matrix's inputs say about how to round it.

A row of weights with errors `e` adds `e H e` to the squared error of its output, where `H` holds
the second moments of the inputs. Written as `H = (I + A) D (I + A).T`, with `A` strictly upper
triangular, that is the sum over k of `D[k] * (e[k] + e[:k] @ A[:k, k]) ** 2`. So each weight is
best rounded after adding `e[:k] @ A[:k, k]` to it, and then costs `D[k]` times its own rounding
error squared. This is GPTQ's error feedback, in a form that needs no inverse.

Errors are fed forward within windows of neighbouring inputs, which makes `H` block diagonal.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import tilework.tensor as tw
from tilework import tile
from tilework.dtypes import Array, DType
from tilework.tensor import Tensor
from tilework.tile import Ref

GROUP = 32

# The most that a token may count for, as a multiple of the typical one. A sequence's first token
# can have a million times the energy of the others.
_LOUDEST = 16.0
# Every later token attends to the first, so its errors reach them all. Together, the first tokens
# count for this much of the whole text.
_SINK_SHARE = 0.25
# Moments from few tokens show correlations that are not there. The diagonal is raised by this
# much of itself, times the window's width over the number of tokens.
_DAMPING = 0.5
# Other texts excite other inputs, so each is also raised by this much of the typical one.
_FLOOR = 0.5


@dataclass(frozen=True)
class Feedback:
    """For G windows of W inputs. All but `order` is in the order of rounding."""

    # [G * W]: each window's inputs, block by block. The strongest come first, so that the others
    # are left to make up for them.
    order: Array
    # [G, B, B, GROUP, GROUP]: `A` with `D` on its diagonal, by blocks of columns and then of rows.
    factors: Tensor


def measure(x: Tensor, widest: int, firsts: Sequence[int] = ()) -> Feedback:
    """From inputs x[T, K], in windows of at most `widest`. The rows `firsts` begin sequences."""
    tokens, inputs = len(x), len(x.T)
    width = max(size for size in range(GROUP, widest + 1, GROUP) if inputs % size == 0)
    x = _tamed(x)
    moments = _second_moments(x, width)
    energy = _diagonals(moments)
    raised = energy * (0.01 + _DAMPING * width / tokens) + _FLOOR * (np.median(energy) or 1.0)
    if firsts:
        sinks = _second_moments(x[tw.asarray(firsts)], width)
        moments = moments + sinks * (_SINK_SHARE * tokens / len(firsts))
        energy = _diagonals(moments)
    order = _strongest_first(energy)
    extra = tw.asarray(np.take_along_axis(raised, order, -1), dtype=DType.FP32)
    lower = _eliminate(moments, tw.asarray(order, dtype=DType.INT32), extra)
    blocks = width // GROUP
    factors = lower.reshape(-1, blocks, GROUP, blocks, GROUP).permute_dims((0, 1, 3, 4, 2))
    tw.evaluate(factors)
    return Feedback((order + np.arange(0, inputs, width)[:, None]).reshape(-1), factors)


def _tamed(x: Tensor) -> Tensor:
    """In BF16, with a typical token's energy at 1. A token that overflowed counts for nothing."""
    energy = np.asarray(tw.sum(x * x, axis=1), np.float64)
    counts = np.isfinite(energy) & (energy > 0)
    typical = np.median(energy[counts]) if counts.any() else 1.0
    weight = counts / np.sqrt(np.fmax(energy / _LOUDEST, typical))
    weights = tw.asarray(weight[:, None], dtype=DType.FP32)
    return tw.where(weights > 0, x * weights, 0.0).astype(DType.BF16)


def _second_moments(x: Tensor, width: int) -> Tensor:
    """[G, W, W]"""
    windows = x.reshape(x.shape[0], -1, width).permute_dims((1, 2, 0))
    tw.evaluate(windows)
    moments = tw.matmul(windows, windows.mT, dtype=DType.FP32)
    tw.evaluate(moments)
    return moments


def _diagonals(moments: Tensor) -> Array:
    windows, width, _ = moments.shape
    return np.array(moments.reshape(windows, -1)[:, :: width + 1])


def _strongest_first(energy: Array) -> Array:
    blocks = energy.reshape(len(energy), -1, GROUP)
    ranking = np.argsort(-blocks.sum(-1), kind="stable")[..., None]
    within = np.argsort(-np.take_along_axis(blocks, ranking, 1), kind="stable")
    return (ranking * GROUP + within).reshape(energy.shape)


@tile.kernel
def _eliminate_kernel(out: Ref, moments: Ref, order: Ref, extra: Ref) -> None:
    """`A.T` with `D` on its diagonal, for the moments in this order with `extra` on theirs.

    Unlike LAPACK's, its sums do not depend on the number of threads.
    """
    windows, width, _ = moments.shape
    for (g,) in tile.grid(windows, scalars=1):
        for step in tile.loop(width, size=1):
            k = width - 1 - step
            for j in tile.loop(k + 1):
                own = moments[g, tile.clamp(order[g, k], width), tile.clamp(order[g, j], width)]
                rest = tile.var((j,), own + tile.where(j == k, extra[g, k], 0.0))
                for i in tile.loop(width, start=k + 1, size=1):
                    rest.value = rest.value - out[g, i, k] * out[g, i, i] * out[g, i, j]
                out[g, k, j] = rest.value
            for j in tile.loop(k):
                out[g, k, j] = out[g, k, j] / out[g, k, k]


_eliminate = tw.custom_op(_eliminate_kernel, name="calibration_eliminate")
