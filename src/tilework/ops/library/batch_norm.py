"""Batch normalization: the statistics of each channel, and the gradients."""

import operator
from collections.abc import Sequence
from functools import reduce

from tilework import tile
from tilework.ir import Node, TensorType, ceil_div, element_count, plain_dtype
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library.channels_last import neighbour_count
from tilework.ops.library.point_sums import add_up, summed_in_parts
from tilework.ops.library.reductions import size_as
from tilework.tile import Position, Ref, Tile

_SAMPLED = 8
# What the formula of an element is taken to cost, in terms, when a kernel writes it out.
_TERMS = 80


def _per_channel(vector: Node, x: Node) -> Node:
    return vector.astype(plain_dtype(x.dtype).compute).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _reduce(name: str, x: Node) -> Node:
    return x.apply(name, x, axes=(0, *range(2, x.ndim)))


def _sums(a: Node, b: Node) -> Sequence[Node]:
    """For each channel, the sums of `a` and of `a * b`. With channels last, that is one pass."""
    return a.builder.custom("channel_sums", [a, b], [TensorType(a.shape[1:2], a.dtype)] * 2)


@tile.kernel
def paired_sums(out: Ref, *images: Ref) -> None:
    """A lone image is multiplied by itself."""
    places = images[0].shape[:-1]
    count = neighbour_count(places[-1], _TERMS)

    def terms(point: Position, channel: Tile) -> list[Tile]:
        line = [(*point[:-1], point[-1] + i, channel) for i in range(count)]
        values = [[x[at] for at in line] for x in images]
        products = map(operator.mul, values[0], values[-1])
        return [reduce(operator.add, each) for each in (values[0], products)]

    add_up(out, places, count, terms)


def _sums_last(a: Node, b: Node) -> Sequence[Node]:
    sums = summed_in_parts("paired_sums", [a] if a.tensor == b.tensor else [a, b], (2, a.shape[-1]))
    return sums[0], sums[1]


def _moments(x: Node) -> Sequence[Node]:
    """One part in n of the batch has a mean within sqrt(n) deviations of the whole's.

    Distances from that mean give both moments at once, and cancel by no more than a factor of n.
    """
    wide = x.astype(plain_dtype(x.dtype).compute)
    shape = ceil_div(x.shape[0], _SAMPLED), *x.shape[1:]
    sample = x.apply("slice", wide, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)
    guess = _reduce("mean", sample)
    distances = wide - _per_channel(guess, x)
    count = size_as(wide, element_count((x.shape[0], *x.shape[2:])))
    miss, square = (total / count for total in _sums(distances, distances))
    return guess + miss, x.apply("maximum", square - miss * miss, 0.0)


def _batch_norm(x: Node, *vectors: Node, eps: float) -> Node:
    dtype = plain_dtype(x.dtype)
    weight, bias, mean, variance = (_per_channel(each, x) for each in vectors)
    scale = weight / x.apply("sqrt", variance + eps)
    return ((x.astype(dtype.compute) - mean) * scale + bias).astype(dtype)


def _batch_norm_backward(gradient: Node, x: Node, *vectors: Node, eps: float) -> Sequence[Node]:
    dtype = plain_dtype(x.dtype).compute
    weight, _, mean, variance = (each.astype(dtype) for each in vectors)
    gradient, inverse = gradient.astype(dtype), x.apply("rsqrt", variance + eps)
    of_bias, pull = _sums(gradient, x.astype(dtype) - _per_channel(mean, x))
    scale, of_weight = weight * inverse, pull * inverse
    results = (
        gradient * _per_channel(scale, x),
        of_weight,
        of_bias,
        -of_bias * scale,
        -0.5 * of_weight * scale * inverse,
    )
    return [y.astype(plain_dtype(x.dtype)) for x, y in zip((x, *vectors), results, strict=True)]


IMPLEMENTATIONS: dict[str, Implementation] = {
    "channel_sums": Decomposition(lambda a, b: [_reduce("sum", x) for x in (a, a * b)]),
    "channel_sums_last": Decomposition(_sums_last),
    "paired_sums": Kernel(paired_sums, streams=(0, 1), takes_epilogue=False),
    "moments": Decomposition(_moments),
    "batch_norm": Decomposition(_batch_norm),
    "batch_norm_backward": Decomposition(_batch_norm_backward),
}
