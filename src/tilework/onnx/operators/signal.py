"""Fourier transforms, windows and mel filters. A complex tensor has a last axis of two."""

import math

import numpy as np

from tilework import tensor as tw
from tilework.dtypes import Array, DType, cast
from tilework.ir import normalize_axis
from tilework.onnx.operators.arguments import expect_at_most, widened
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.types import element_type
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import float_for

# Up to this length one matrix product is the quickest transform. Longer ones are factored.
_LONGEST_DIRECT = 512
# The matrix for a prime factor this large takes 1 GB.
_LARGEST_FACTOR = 8192
# Of a table that the host computes.
_MOST_POINTS = 1 << 24


def _roots(node: Node, rows: int, columns: int, length: int, dtype: DType) -> list[Tensor]:
    """The real and imaginary parts of exp(-2 pi i * row * column / length)."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    # Rounding makes the zeros exact.
    parts = (np.round(f(-math.tau * turns), 15) for f in (np.cos, np.sin))
    return [node.tensor(cast(part, dtype)) for part in parts]


def _transform(
    node: Node, real: Tensor, imaginary: Tensor | None, length: int, bins: int
) -> list[Tensor]:
    """The first `bins` of the transform along the last axis, by Cooley and Tukey's splitting."""
    outer, dtype = real.shape[:-1], dtype_of(real)
    height = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _LONGEST_DIRECT or height == 1:
        if length > _LARGEST_FACTOR:
            node.refuse(f"a length that has the prime factor {length}")
        cos, sin = _roots(node, length, bins, length, dtype)
        if imaginary is None:
            return [real @ cos, real @ sin]
        return [real @ cos - imaginary @ sin, real @ sin + imaginary @ cos]

    width = length // height
    real = real.reshape(*outer, height, width).mT
    imaginary = None if imaginary is None else imaginary.reshape(*outer, height, width).mT
    a, b = _transform(node, real, imaginary, height, height)
    cos, sin = _roots(node, width, height, length, dtype)
    parts = _transform(node, (a * cos - b * sin).mT, (a * sin + b * cos).mT, width, width)
    return [part.mT.reshape(*outer, length)[..., :bins] for part in parts]


def _fitted(node: Node, x: Tensor, length: int) -> Tensor:
    """Cut or filled with zeros along the last axis."""
    missing = length - node.sizes.fixed(x.shape[-1])
    if missing > 0:
        x = tw.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, missing)])
    return x[..., :length]


@operator("DFT", since=20)
def dft(
    node: Node,
    x: Tensor,
    length: int | None = None,
    axis: int | None = -2,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = normalize_axis(-2 if axis is None else axis, x.ndim)
    # A product's rounding errors grow faster than an FFT's, and no `precision` narrows FP64.
    wide = float_for(DType.INT64, x.device)
    size, signal = node.sizes.fixed(x.shape[axis]), tw.moveaxis(x.astype(wide), axis, -1)
    length = length or (2 * size - 2 if inverse and onesided else size)
    expect_at_most(node, _MOST_POINTS, points=length)
    half = length // 2 + 1
    if inverse and onesided:
        # Each frequency stands for its mirror image too, unless it is its own.
        counts = np.where(2 * np.arange(half) % length == 0, 1, 2).astype(np.float32)
        signal = _fitted(node, signal, half) * node.tensor(counts)
    real, *others = tw.unstack(_fitted(node, signal, length), axis=-2)
    imaginary = (-others[0] if inverse else others[0]) if others else None
    parts = _transform(node, real, imaginary, length, half if onesided and not inverse else length)
    if inverse:
        parts = [parts[0] / length] if onesided else [parts[0] / length, parts[1] / -length]
    return tw.moveaxis(tw.stack(parts, axis=-1), -2, axis).astype(dtype_of(x))


@operator("DFT")
def dft_along_attribute(
    node: Node,
    x: Tensor,
    length: int | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return dft(node, x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    node: Node,
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    length = length or node.sizes.fixed(x.shape[1] if window is None else window.shape[0])
    frames = tw.unfold(widened(x if x.ndim == 3 else x[..., None]), length, step, axis=1)
    frames = frames if window is None else frames * window
    return dft(node, frames.mT, onesided=onesided).astype(dtype_of(x))


def _cosine_window(
    node: Node, size: int, periodic: int, output_datatype: int, *weights: float
) -> Array:
    expect_at_most(node, _MOST_POINTS, points=size)
    angles = np.arange(size) * math.tau / max(size if periodic else size - 1, 1)
    terms = [(-1) ** n * weight * np.cos(n * angles) for n, weight in enumerate(weights)]
    return cast(np.sum(terms, axis=0), element_type(output_datatype))


@operator("HannWindow")
def hann_window(node: Node, size: int, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    return _cosine_window(node, size, periodic, output_datatype, 0.5, 0.5)


@operator("BlackmanWindow")
def blackman_window(node: Node, size: int, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    return _cosine_window(node, size, periodic, output_datatype, 0.42, 0.5, 0.08)


@operator("HammingWindow")
def equiripple_hamming_window(
    node: Node, size: int, *, periodic: int = 1, output_datatype: int = 1
) -> Array:
    return _cosine_window(node, size, periodic, output_datatype, 25 / 46, 21 / 46)


@operator("HammingWindow", since=29)
def hamming_window(
    node: Node,
    size: int,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> Array:
    return _cosine_window(node, size, periodic, output_datatype, alpha, beta)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    node: Node,
    count: int,
    length: int,
    rate: int,
    lowest: float,
    highest: float,
    *,
    output_datatype: int = 1,
) -> Array:
    """A triangle for each band. Their corners are evenly spaced in mels, and rounded to bins."""
    expect_at_most(node, _MOST_POINTS, bands=count, weights=max(count, 1) * (length // 2 + 1))
    low, high = math.log1p(lowest / 700), math.log1p(highest / 700)
    corners = np.linspace(low, high, count + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(corners) // rate
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, peak - left, right - peak)
    weights = np.maximum(1 - abs(bins - peak) / np.maximum(slopes, 1), 0)
    return cast(weights, element_type(output_datatype))
