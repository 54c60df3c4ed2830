"""Matrix products and determinants."""

from tilework import nn
from tilework import tensor as tw
from tilework.errors import ShapeError
from tilework.onnx.operators.activations import named_activation
from tilework.onnx.operators.arguments import MICROSOFT, expect_at_most, plus, widened
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of

# A determinant takes launches of its own for each.
_MOST_ROWS = 256


def _times(x: Tensor, factor: float) -> Tensor:
    """A whole factor leaves integers exact."""
    return x if factor == 1 else x * (int(factor) if factor.is_integer() else factor)


def _transposed(x: Tensor, is_wanted: int) -> Tensor:
    return x.mT if is_wanted and x.ndim > 1 else x


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return tw.einsum(equation, *operands)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = _times(_transposed(a, transA) @ _transposed(b, transB), alpha)
    return (y if c is None or beta == 0 else y + _times(c, beta)).astype(dtype_of(a))


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return named_activation(node, activation, parameters.get)(y)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, moves_rows: int, transposes: int) -> Tensor:
        return _transposed(tw.moveaxis(x, 0, -2) if moves_rows else x, transposes)

    return _times(arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB), alpha)


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(plus(x @ weight, bias), "tanh")


@operator("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Each step leaves a matrix one smaller."""
    if x.ndim < 2 or not node.sizes.equal(*x.shape[-2:]):
        raise ShapeError(f"{x.type} has no determinant. Give square matrices.")
    expect_at_most(node, _MOST_ROWS, rows=node.sizes.example(x.shape[-1]))
    rest = widened(x)
    product = tw.ones((*x.shape[:-2], 1, 1), dtype=dtype_of(rest))
    for size in range(node.sizes.fixed(x.shape[-1]), 0, -1):
        chosen = tw.argmax(abs(rest[..., :1]), axis=-2, keepdims=True)
        row, later = tw.take_along_axis(rest, chosen, axis=-2), tw.arange(1, size)[:, None]
        pivot = row[..., :1]
        product = product * tw.where(chosen == 0, pivot, -pivot)
        others = tw.where(later == chosen, rest[..., :1, :size], rest[..., 1:size, :size])
        factors = others[..., :1] / tw.where(pivot == 0, 1.0, pivot)
        rest = others[..., 1:] - factors * row[..., 1:size]
    return product[..., 0, 0].astype(dtype_of(x))
