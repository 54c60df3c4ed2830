"""Random operators. Each run draws afresh, unless the node has a seed."""

import struct

from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.ir import Shape, plain_dtype
from tilework.onnx.operators.arguments import widened
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.types import element_type
from tilework.tensor import Tensor, TensorSpec
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.random import Generator


def _generator(node: Node, seed: float | None) -> Generator:
    """A seed is a float, so its bits tell it from every other."""
    return Generator(node.seed() if seed is None else struct.unpack("q", struct.pack("d", seed))[0])


def _result(
    like: TensorSpec | None, shape: list[int] | None, dtype: int | None
) -> tuple[Shape, DType]:
    own_shape, own_dtype = (tuple(shape or ()), DType.FP32) if like is None else like
    return own_shape, element_type(dtype) if dtype else plain_dtype(own_dtype)


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(
    node: Node,
    like: TensorSpec | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _generator(node, seed).uniform(low, high, *_result(like, shape, dtype))


@operator("RandomNormal", "RandomNormalLike")
def random_normal(
    node: Node,
    like: TensorSpec | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _generator(node, seed).normal(mean, scale, *_result(like, shape, dtype))


@operator("Bernoulli")
def bernoulli(
    node: Node, chances: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    shape, result = _result(chances.type, None, dtype)
    return (_generator(node, seed).random(shape) < chances).astype(result)


@operator("Multinomial")
def multinomial(
    node: Node, logits: Tensor, *, sample_size: int = 1, dtype: int = 6, seed: float | None = None
) -> Tensor:
    """The class whose clock rings first, where each rings at the rate of its chance."""
    waits = _generator(node, seed).exponential(size=(logits.shape[0], sample_size, logits.shape[1]))
    scores = widened(logits)[:, None] - tw.log(tw.maximum(waits, 2.0**-25))
    return tw.argmax(scores, axis=-1).astype(element_type(dtype))


@operator("Dropout")
def dropout(
    node: Node,
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: int | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if not training_mode:
        return x, tw.ones_like(x, dtype=DType.BOOL if node.opset >= 10 else dtype_of(x))
    share = 0.5 if ratio is None else widened(ratio)
    is_kept = _generator(node, seed).random(x.shape) >= share
    return tw.where(is_kept, widened(x) / (1 - share), 0.0).astype(dtype_of(x)), is_kept
