"""What a matrix's inputs say about how to round it.

A row of weights with errors `e` adds `e H e` to the squared error of its output, where `H` holds
the second moments of the inputs. Written as `H = (I + A) D (I + A).T`, with `A` strictly upper
triangular, that is the sum over k of `D[k] * (e[k] + e[:k] @ A[:k, k]) ** 2`. So each weight is
best rounded after adding `e[:k] @ A[:k, k]` to it, and then costs `D[k]` times its own rounding
error squared. This is GPTQ's error feedback, in a form that needs no inverse.

Errors are fed forward within windows of neighbouring inputs, which makes `H` block diagonal.
"""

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
# Moments from few tokens show correlations that are not there. The diagonal is raised by this
# much of itself, times the window's width over the number of tokens.
_DAMPING = 0.5
# An input that the text never excited still counts for this much of the typical one.
_FLOOR = 0.5


@dataclass(frozen=True)
class Feedback:
    """For G windows of W inputs. All but `order` is in the order of rounding."""

    # [G * W]: each window's inputs, block by block. The strongest come first, so that the others
    # are left to make up for them.
    order: Array
    # [G, B, B, GROUP, GROUP]: `A` with `D` on its diagonal, by blocks of columns and then of rows.
    factors: Tensor


def measure(x: Tensor, widest: int) -> Feedback:
    """From inputs x[T, K], in windows of at most `widest`."""
    tokens, inputs = x.shape
    width = max(size for size in range(GROUP, widest + 1, GROUP) if inputs % size == 0)
    moments = _second_moments(x, width)
    energy = np.asarray(moments.reshape(-1, width * width)[:, :: width + 1])
    raised = energy * (0.01 + _DAMPING * width / tokens) + _FLOOR * (np.median(energy) or 1.0)
    order = _strongest_first(energy)
    extra = tw.asarray(np.take_along_axis(raised, order, -1), dtype=DType.FP32)
    lower = _eliminate(moments, tw.asarray(order, dtype=DType.INT32), extra)
    blocks = width // GROUP
    factors = lower.reshape(-1, blocks, GROUP, blocks, GROUP).permute_dims((0, 1, 3, 4, 2))
    tw.evaluate(factors)
    return Feedback((order + np.arange(0, inputs, width)[:, None]).reshape(-1), factors)


def _second_moments(x: Tensor, width: int) -> Tensor:
    """[G, W, W]. A token that overflowed counts for nothing."""
    energy = np.asarray(tw.sum(x * x, axis=1), np.float64)
    counts = np.isfinite(energy) & (energy > 0)
    typical = np.median(energy[counts]) if counts.any() else 1.0
    weight = counts / np.sqrt(np.fmax(energy / _LOUDEST, typical))
    weights = tw.asarray(weight[:, None], dtype=DType.FP32)
    scaled = tw.where(weights > 0, x * weights, 0.0).astype(DType.BF16)
    windows = scaled.reshape(x.shape[0], -1, width).permute_dims((1, 2, 0))
    tw.evaluate(windows)
    moments = tw.matmul(windows, windows.mT, dtype=DType.FP32)
    tw.evaluate(moments)
    return moments


def _strongest_first(energy: Array) -> Array:
    blocks = energy.reshape(len(energy), -1, GROUP)
    ranking = np.argsort(-blocks.sum(-1), kind="stable")[..., None]
    within = np.argsort(-np.take_along_axis(blocks, ranking, 1), kind="stable")
    return (ranking * GROUP + within).reshape(energy.shape)


@tw.custom_op(name="calibration_eliminate")
@tile.kernel
def _eliminate(out: Ref, moments: Ref, order: Ref, extra: Ref) -> None:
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
