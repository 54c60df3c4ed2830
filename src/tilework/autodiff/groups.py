"""Products of groups of rows, each with a matrix of its own."""

from tilework.autodiff.rule import Entry, Gradients, Use
from tilework.dtypes import Quantized
from tilework.ir import Node


def _grouped(x: Node, matrices: Node, starts: Node) -> Node:
    """Rows of x[M, K], each times its group's matrices[G, N, K], transposed."""
    return x.apply("grouped_linear", x, matrices.reshape(-1, x.shape[1]), starts)


def _grouped_linear(use: Use, g: Node, x: Node, weight: Node, starts: Node) -> Gradients:
    values = weight.apply("dequantize", weight) if isinstance(weight.dtype, Quantized) else weight
    matrices = values.reshape(-1, g.shape[1], x.shape[1])
    of_weight = g.apply("grouped_outer", g, x, starts).reshape(weight.shape)
    return _grouped(g, matrices.mT, starts), of_weight


def _grouped_outer(use: Use, g: Node, a: Node, b: Node, starts: Node) -> Gradients:
    return _grouped(b, g, starts), _grouped(a, g.mT, starts)


RULES: dict[str, Entry] = {
    "grouped_linear": _grouped_linear,
    "grouped_outer": _grouped_outer,
}
