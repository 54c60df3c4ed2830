"""Shape and type rules of the operations on groups of rows: an expert's, or a text's."""

from tilework.dtypes import DType
from tilework.errors import ShapeError
from tilework.ir.dims import element_count, exact_div, is_nonnegative
from tilework.ir.module_rules import _expect_indices, linear
from tilework.ir.rules import expect_rank, expect_shape
from tilework.ir.values import TensorType


def choose_groups(scores: TensorType, *, chosen: int) -> TensorType:
    """The places of each row's greatest scores[T, G], the greatest first."""
    expect_rank("the scores", scores, 2)
    if not (chosen > 0 and is_nonnegative(scores.shape[1] - chosen)):
        raise ShapeError(f"{chosen} of {scores.shape[1]} groups cannot be chosen.")
    return TensorType((scores.shape[0], chosen), DType.INT32)


def group_starts(choices: TensorType, *, count: int) -> TensorType:
    """For each g from 0 to `count`, how many of choices[T, C] are below g."""
    _expect_indices("the choices", choices, rank=2)
    return TensorType((count + 1,), DType.INT32)


def group_places(choices: TensorType, starts: TensorType) -> TensorType:
    """Where each of choices[T, C] goes when all are sorted stably."""
    _expect_indices("the choices", choices, rank=2)
    _expect_indices("the starts", starts, rank=1)
    return choices


def group_rows(choices: TensorType, starts: TensorType) -> TensorType:
    """For each of those places, the row of the choice that goes there."""
    return TensorType((element_count(group_places(choices, starts).shape),), DType.INT32)


def grouped_linear(x: TensorType, weight: TensorType, starts: TensorType) -> TensorType:
    """`linear` of rows starts[g] to starts[g + 1] of x[M, K] and matrix g of weight[G * N, K]."""
    expect_rank("x", x, 2)
    _expect_indices("the starts", starts, rank=1)
    whole, count = linear(x, weight), starts.shape[0] - 1
    if count == 0 or (width := exact_div(weight.shape[0], count)) is None:
        raise ShapeError(f"the weight's {weight.shape[0]} rows must be {count} equal matrices.")
    return TensorType((x.shape[0], width), whole.dtype)


def grouped_outer(a: TensorType, b: TensorType, starts: TensorType) -> TensorType:
    """For each g, a[rows].T @ b[rows] over rows starts[g] to starts[g + 1] of a[M, N], b[M, K]."""
    expect_rank("a", a, 2)
    expect_rank("b", b, 2)
    expect_shape("b", b, (a.shape[0], b.shape[1]))
    _expect_indices("the starts", starts, rank=1)
    return TensorType((starts.shape[0] - 1, a.shape[1], b.shape[1]), a.dtype)


def reduce_segments(x: TensorType, firsts: TensorType, ends: TensorType) -> TensorType:
    """One row for each x[firsts[b] : ends[b]], of which none is empty."""
    expect_rank("x", x, 2)
    _expect_indices("the first rows", firsts, rank=1)
    _expect_indices("the ends", ends, rank=1)
    expect_shape("the ends", ends, firsts.shape)
    return TensorType((firsts.shape[0], x.shape[1]), x.dtype)
