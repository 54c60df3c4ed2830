"""Batch normalization: the statistics of each channel, and the gradients."""

from collections.abc import Sequence

from tilework.ir import Node, plain_dtype
from tilework.ops.implementation import Decomposition, Implementation


def _per_channel(vector: Node, x: Node) -> Node:
    return vector.astype(plain_dtype(x.dtype).compute).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _reduce(name: str, x: Node) -> Node:
    return x.apply(name, x, axes=(0, *range(2, x.ndim)))


def _moments(x: Node) -> Sequence[Node]:
    wide = x.astype(plain_dtype(x.dtype).compute)
    mean = _reduce("mean", wide)
    return mean, _reduce("mean", (wide - _per_channel(mean, x)) ** 2)


def _batch_norm(x: Node, *vectors: Node, eps: float) -> Node:
    dtype = plain_dtype(x.dtype)
    weight, bias, mean, variance = (_per_channel(each, x) for each in vectors)
    scale = weight / x.apply("sqrt", variance + eps)
    return ((x.astype(dtype.compute) - mean) * scale + bias).astype(dtype)


def _batch_norm_backward(gradient: Node, x: Node, *vectors: Node, eps: float) -> Sequence[Node]:
    dtype = plain_dtype(x.dtype).compute
    weight, _, mean, variance = (each.astype(dtype) for each in vectors)
    gradient, inverse = gradient.astype(dtype), x.apply("rsqrt", variance + eps)
    scale, of_bias = weight * inverse, _reduce("sum", gradient)
    of_weight = _reduce("sum", gradient * (x.astype(dtype) - _per_channel(mean, x))) * inverse
    results = (
        gradient * _per_channel(scale, x),
        of_weight,
        of_bias,
        -of_bias * scale,
        -0.5 * of_weight * scale * inverse,
    )
    return [y.astype(plain_dtype(x.dtype)) for x, y in zip((x, *vectors), results, strict=True)]


IMPLEMENTATIONS: dict[str, Implementation] = {
    "moments": Decomposition(_moments),
    "batch_norm": Decomposition(_batch_norm),
    "batch_norm_backward": Decomposition(_batch_norm_backward),
}
