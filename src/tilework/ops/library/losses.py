"""An output layer and its cross-entropy, a chunk of rows at a time, so that few logits exist.

Both directions spell a chunk's logits alike, so the compiler computes them once, and orders the
launches so that each chunk is done with before the next begins.
"""

import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

from tilework.dtypes import DType
from tilework.ir import Dim, Node, ceil_div, element_count, is_nonnegative, plain_dtype
from tilework.ops.fused import FusedOpMeta, Match
from tilework.ops.implementation import Decomposition, Implementation
from tilework.ops.pattern import Either, Pattern, Through

# With fewer rows, a product waits for its weight.
_LEAST_ROWS = 416
_CHUNK_LOGITS = 1 << 24
_SYMBOLIC_CHUNKS = 4
# Of a symbolic number of rows, logits are worth avoiding if there are this many classes.
_MANY_CLASSES = 4096


class _Chunk(NamedTuple):
    rows: slice
    x: Node
    targets: Node
    logits: Node


def _chunk_count(rows: Dim, classes: Dim) -> int:
    if not isinstance(rows, int):
        return _SYMBOLIC_CHUNKS if is_nonnegative(classes - _MANY_CLASSES) else 1
    most = _CHUNK_LOGITS // classes if isinstance(classes, int) and classes else 0
    return max(ceil_div(rows, max(most, _LEAST_ROWS)), 1)


def _chunks(
    x: Node, weight: Node, bias: Node, targets: Node, softcap: float | None
) -> Iterator[_Chunk]:
    total, dtype = targets.size, plain_dtype(x.dtype).compute
    targets, x = targets.reshape(total), x.reshape(total, x.shape[-1])
    count = _chunk_count(total, weight.shape[0])
    for start, stop in pairwise(total * i // count for i in range(count + 1)):
        part = x[start:stop]
        logits = x.apply("linear", part, weight, dtype=dtype) + bias.astype(dtype)
        if softcap is not None:
            logits = x.apply("tanh", logits / softcap) * softcap
        yield _Chunk(slice(start, stop), part, targets[start:stop], logits)


def _joined(parts: list[Node]) -> Node:
    return parts[0].apply("concat", *parts, axis=0) if parts[1:] else parts[0]


def _forward(x: Node, weight: Node, bias: Node, targets: Node, *, softcap: float | None) -> Node:
    chunks = _chunks(x, weight, bias, targets, softcap)
    losses = [x.apply("cross_entropy", chunk.logits, chunk.targets) for chunk in chunks]
    return _joined(losses).reshape(targets.shape).astype(plain_dtype(x.dtype))


def _backward(
    gradient: Node, x: Node, weight: Node, bias: Node, targets: Node, *, softcap: float | None
) -> list[Node]:
    gradient = gradient.reshape(targets.size).astype(plain_dtype(x.dtype).compute)
    of_x, of_weight, of_bias = [], [], []
    for rows, part, wanted, logits in _chunks(x, weight, bias, targets, softcap):
        errors = x.apply("cross_entropy_backward", gradient[rows], logits, wanted)
        if softcap is not None:
            errors = errors * (1 - logits * logits / softcap**2)
        own, shared = x.builder.apply_many(
            "linear_backward", errors, part, weight, dtype=logits.dtype
        )
        of_x.append(own)
        of_weight.append(shared)
        of_bias.append(x.apply("sum", errors, axes=(0,)))
    return [_joined(of_x).reshape(x.shape), _total(of_weight, weight), _total(of_bias, bias)]


def _total(terms: list[Node], like: Node) -> Node:
    dtype = plain_dtype(like.dtype)
    return reduce(operator.add, (x.astype(dtype.compute) for x in terms)).astype(dtype)


# As people write it

_RESHAPE = Pattern("reshape", ...)


def _describe(match: Match) -> Mapping[str, Any] | None:
    (product,), logits = match.named("linear", "matmul"), match.root.inputs()[0]
    _, _, *bias, _ = match.inputs
    classes, dtype = logits.shape[-1], product.inputs()[0].dtype
    is_output_layer = (
        all(op.results[0].shape[-1:] == (classes,) for op in (product, *match.named("add")))
        and all(x.shape == (classes,) for x in bias)
        and len(product.inputs()[1].shape) == 2
        # Narrower logits would have been rounded.
        and dtype is logits.dtype is DType.FP32
    )
    is_large = _chunk_count(element_count(logits.shape[:-1]), classes) > 1
    return {"is_transposed": product.name == "matmul"} if is_output_layer and is_large else None


def _spelled_out(x: Node, weight: Node, *rest: Node, is_transposed: bool) -> Node:
    *given, targets = rest
    x, weight = x.reshape(*targets.shape, x.shape[-1]), weight.T if is_transposed else weight
    (bias,) = given or [x.apply("zeros", shape=weight.shape[:1], dtype=x.dtype)]
    return x.apply("linear_cross_entropy", x, weight, bias, targets)


_PRODUCT = Through(
    Either(Pattern("linear", "x", "weight"), Pattern("matmul", "x", "weight")), _RESHAPE
)
_LOGITS = Either(_PRODUCT, Through(Pattern("add", _PRODUCT, "bias"), _RESHAPE))
PATTERN = FusedOpMeta(
    Pattern("cross_entropy", _LOGITS, "targets"), "output_layer_loss", describe=_describe
)

IMPLEMENTATIONS: dict[str, Implementation] = {
    "linear_cross_entropy": Decomposition(_forward),
    "linear_cross_entropy_backward": Decomposition(_backward),
    "output_layer_loss": Decomposition(_spelled_out),
}
