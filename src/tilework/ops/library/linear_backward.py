"""The gradients of `linear` and `embedding`."""

from tilework.dtypes import DType
from tilework.ir import Node, element_count, is_nonnegative, plain_dtype
from tilework.ops.fused import FusedOpMeta, Match
from tilework.ops.implementation import Decomposition, Implementation
from tilework.ops.library.matmul import rounded_factor, rounds_factors
from tilework.ops.pattern import Pattern
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext

# A weight with no more inputs than this is thin, as the second of a low-rank pair is.
_THIN = 64


def _rows(x: Node) -> Node:
    return x.reshape(element_count(x.shape[:-1]), x.shape[-1])


def _linear_backward(context: ExecutionContext, precision: Precision) -> Decomposition:
    def build(gradient: Node, x: Node, weight: Node) -> tuple[Node, Node]:
        x_dtype, weight_dtype = plain_dtype(x.dtype), plain_dtype(weight.dtype)
        if rounds_factors(context.device.target, precision):
            # The forward product rounds `x` alike, so only that copy is kept until now.
            gradient, x = rounded_factor(gradient), rounded_factor(x)
        gradients, inputs = _rows(gradient), _rows(x)
        of_x = x.apply("matmul", gradients, weight, dtype=x_dtype).reshape(x.shape)
        # The left factor is transposed as it is staged, so it had better be the small one.
        if is_nonnegative(_THIN - x.shape[-1]) and is_nonnegative(weight.shape[0] - 4 * _THIN):
            return of_x, x.apply("matmul", inputs.T, gradients, dtype=weight_dtype).T
        return of_x, x.apply("matmul", gradients.T, inputs, dtype=weight_dtype)

    return Decomposition(build)


def _add_rows(total: Node, gradient: Node, ids: Node) -> Node:
    rows = gradient.astype(plain_dtype(total.dtype))
    return total.apply("put", total, ids, rows, axis=0, accumulate=True)


def _embedding_backward(gradient: Node, table: Node, ids: Node) -> Node:
    dtype = plain_dtype(table.dtype)
    zeros = table.apply("zeros", shape=table.shape, dtype=dtype.compute)
    return _add_rows(zeros, gradient, ids).astype(dtype)


def _is_tied(match: Match) -> dict[str, object] | None:
    other, _, table, _ = match.inputs
    return {} if other.type == table.type and table.dtype is DType.FP32 else None


# A table that is also an output layer gets the few rows added to that layer's gradient.
PATTERN = FusedOpMeta(
    Pattern("add", "other", Pattern("embedding_backward", "gradient", "table", "ids")),
    "tied_embedding_backward",
    describe=_is_tied,
)

IMPLEMENTATIONS: dict[str, Implementation] = {
    "embedding_backward": Decomposition(_embedding_backward),
    "tied_embedding_backward": Decomposition(
        lambda other, gradient, table, ids: _add_rows(other, gradient, ids)
    ),
}
FACTORIES: dict[str, Factory] = {"linear_backward": _linear_backward}
