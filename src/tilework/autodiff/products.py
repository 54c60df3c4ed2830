"""Gradients of products."""

from tilework.autodiff.rule import Entry, Gradients, Use, gradient_dtype
from tilework.ir import Node, element_count


def _rows(x: Node) -> Node:
    return x.reshape(element_count(x.shape[:-1]), x.shape[-1])


def _matmul(use: Use, g: Node, a: Node, b: Node) -> Gradients:
    def product(left: Node, right: Node, like: Node) -> Node:
        return g.apply("matmul", left, right, dtype=gradient_dtype(like.dtype))

    of_a = product(g, b.mT, a) if use.wanted[0] else None
    if not use.wanted[1]:
        return [of_a]
    if element_count(b.shape[:-2]) == 1:
        # The sum over the batch is then a part of one product's depth.
        return of_a, product(_rows(a).T, _rows(g), b).reshape(b.shape)
    return of_a, product(a.mT, g, b)


def _cross(use: Use, g: Node, a: Node, b: Node, *, axis: int) -> Gradients:
    return g.apply("cross", b, g, axis=axis), g.apply("cross", g, a, axis=axis)


RULES: dict[str, Entry] = {"matmul": _matmul, "cross": _cross}
