"""Shape and type rules of the operations that a mixture of experts is made of."""

from tilework.dtypes import DType
from tilework.errors import ShapeError
from tilework.ir.dims import exact_div
from tilework.ir.module_rules import linear
from tilework.ir.rules import expect_dtype, expect_rank
from tilework.ir.values import TensorType


def group_starts(groups: TensorType, *, count: int) -> TensorType:
    """For each g from 0 to `count`, how many of groups[M] are below g."""
    _expect_index_vectors(groups=groups)
    return TensorType((count + 1,), DType.INT32)


def group_order(groups: TensorType, starts: TensorType, *, inverse: bool) -> TensorType:
    """The indices that sort groups[M] stably, or, with `inverse`, the place that each goes to."""
    _expect_index_vectors(groups=groups, starts=starts)
    return groups


def grouped_linear(x: TensorType, weight: TensorType, starts: TensorType) -> TensorType:
    """Rows starts[g] to starts[g + 1] of x[M, K], times matrix g of weight[G * N, K], transposed."""
    expect_rank("x", x, 2)
    _expect_index_vectors(starts=starts)
    whole, count = linear(x, weight), starts.shape[0] - 1
    if count == 0 or (width := exact_div(weight.shape[0], count)) is None:
        raise ShapeError(f"the weight's {weight.shape[0]} rows must be {count} equal matrices.")
    return TensorType((x.shape[0], width), whole.dtype)


def _expect_index_vectors(**vectors: TensorType) -> None:
    for name, vector in vectors.items():
        expect_dtype(f"the {name}", vector, DType.INT32)
        expect_rank(f"the {name}", vector, 1)
