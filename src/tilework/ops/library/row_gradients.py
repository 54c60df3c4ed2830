"""The backward forms of the layers that work on rows.

The formulas are what the kernels compute, in ordinary operations. They serve for rows that are too
long for the cache, and for gradients of higher orders.
"""

from collections.abc import Callable
from functools import partial

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import (
    Node,
    OperationIr,
    TensorType,
    ceil_div,
    element_count,
    is_nonnegative,
    plain_dtype,
)
from tilework.ops.implementation import Decomposition, Implementation, Kernel, PerOperation
from tilework.ops.library.norms import LONGEST_ROW, is_too_long, mean
from tilework.tile import Ref, Tile, widen

# So many rows stay in the cache between taking their statistics and summing their columns.
_PART = 32


def _wide(x: Node) -> Node:
    return x.astype(plain_dtype(x.dtype).compute)


def _like(x: Node, other: Node) -> Node:
    return x.astype(plain_dtype(other.dtype))


# Norms


def norm_formula(g: Node, x: Node, *affine: Node, eps: float, is_centred: bool) -> list[Node]:
    def row_mean(y: Node) -> Node:
        return x.apply("mean", y, axes=(-1,), keepdims=True)

    def centred(y: Node) -> Node:
        return y - row_mean(y) if is_centred else y

    g, row = _wide(g), centred(_wide(x))
    scale = x.apply("rsqrt", row_mean(row * row) + eps)
    unit, weighted = row * scale, g * affine[0].astype(plain_dtype(g.dtype))
    of_x = (centred(weighted) - unit * row_mean(weighted * unit)) * scale
    sums = (x.apply("sum", y, axes=tuple(range(x.ndim - 1))) for y in (g * unit, g))
    return [_like(of_x, x), *map(_like, sums, affine)]


def _normalizer(
    x: Ref, m: Tile, eps: float, is_centred: bool
) -> tuple[Callable[[Tile], Tile], Tile]:
    """What gives any columns of these rows before their weight, and the rows' scale."""
    n = tile.axis(x.shape[1])
    centre = mean(widen(x[m, n]), n, x) if is_centred else 0.0
    row = widen(x[m, n]) - centre
    scale = 1.0 / tile.sqrt(mean(row * row, n, x) + eps)
    return lambda columns: (widen(x[m, columns]) - centre) * scale, scale


@tile.kernel
def norm_rows_backward(
    out: Ref, g: Ref, x: Ref, weight: Ref, *, eps: float, is_centred: bool
) -> None:
    out, g, x = out.rows(), g.rows(), x.rows()
    for (m,) in tile.grid(x.shape[0]):
        n = tile.axis(x.shape[1])
        normalized, scale = _normalizer(x, m, eps, is_centred)
        unit, weighted = normalized(n), widen(g[m, n]) * widen(weight[n])
        rest = weighted - unit * mean(weighted * unit, n, x)
        out[m, n] = (rest - mean(weighted, n, x) if is_centred else rest) * scale


@tile.kernel
def norm_columns_backward(out: Ref, g: Ref, x: Ref, *, eps: float, is_centred: bool) -> None:
    """out[part, 0] is some rows' share of the weight's gradient, and out[part, 1] of the bias's."""
    g, x = g.rows(), x.rows()
    for (part,) in tile.grid(out.shape[0], scalars=1):
        first = part * _PART
        for m in tile.loop(tile.minimum(first + _PART, x.shape[0]), start=first, size=_PART):
            normalized, _ = _normalizer(x, m, eps, is_centred)
            for n in tile.loop(x.shape[1]):
                out[part, 0, n] = tile.sum(widen(g[m, n]) * normalized(n), m)
                if is_centred:
                    out[part, 1, n] = tile.sum(g[m, n], m)


def _norm_backward(g: Node, x: Node, *affine: Node, eps: float, is_centred: bool) -> list[Node]:
    if is_nonnegative(x.shape[-1] - LONGEST_ROW):
        return norm_formula(g, x, *affine, eps=eps, is_centred=is_centred)
    custom, dtype = x.builder.custom, plain_dtype(x.dtype)
    settings = {"eps": eps, "is_centred": is_centred}
    (of_x,) = custom("norm_rows_backward", [g, x, affine[0]], [x.type], settings)
    shape = ceil_div(element_count(x.shape[:-1]), _PART), len(affine), x.shape[-1]
    (parts,) = custom("norm_columns_backward", [g, x], [TensorType(shape, dtype.compute)], settings)
    sums = x.apply("sum", parts, axes=(0,))
    return [of_x, *(_like(sums[i], vector) for i, vector in enumerate(affine))]


# Softmax. These two take the forward result in place of its operand.


def softmax_formula(g: Node, y: Node, *, axis: int) -> Node:
    centre = g.apply("sum", _wide(g) * _wide(y), axes=(axis,), keepdims=True)
    return _like(_wide(y) * (_wide(g) - centre), y)


def log_softmax_formula(g: Node, y: Node, *, axis: int) -> Node:
    total = g.apply("sum", _wide(g), axes=(axis,), keepdims=True)
    return _like(_wide(g) - y.apply("exp", _wide(y)) * total, y)


@tile.kernel
def softmax_backward(out: Ref, g: Ref, y: Ref, *, axis: int, is_log: bool) -> None:
    for others in tile.grid(*y.shape[:axis], *y.shape[axis + 1 :]):
        n = tile.axis(y.shape[axis])
        at = (*others[:axis], n, *others[axis:])
        gradient, result = widen(g[at]), widen(y[at])
        if is_log:
            out[at] = gradient - tile.exp(result) * tile.sum(gradient, n)
        else:
            out[at] = result * (gradient - tile.sum(gradient * result, n))


def _softmax_entry(formula: Callable[..., Node], is_log: bool) -> PerOperation:
    def choose(op: OperationIr) -> Kernel | Decomposition:
        kernel = Kernel(softmax_backward, options={"is_log": is_log})
        return Decomposition(formula) if is_too_long(op) else kernel

    return PerOperation(choose)


def _cross_entropy_backward(g: Node, logits: Node, targets: Node) -> Node:
    """One launch: all that follows the softmax is its epilogue."""
    shares = logits.apply("softmax", _wide(logits), axis=-1)
    classes = logits.apply("arange", shape=logits.shape[-1:], dtype=DType.INT32)
    is_target = classes == targets.astype(DType.INT32)[..., None]
    errors = logits.apply("where", is_target, shares - 1, shares)
    return _like(errors * _wide(g)[..., None], logits)


def _rope_backward(g: Node, x: Node, cos: Node, sin: Node) -> Node:
    return _like(g.apply("rope", g, cos, -sin), x)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "rms_norm_backward": Decomposition(partial(_norm_backward, is_centred=False)),
    "layer_norm_backward": Decomposition(partial(_norm_backward, is_centred=True)),
    "norm_rows_backward": Kernel(norm_rows_backward, streams=(2,)),
    "norm_columns_backward": Kernel(norm_columns_backward, takes_epilogue=False),
    "softmax_backward": _softmax_entry(softmax_formula, is_log=False),
    "log_softmax_backward": _softmax_entry(log_softmax_formula, is_log=True),
    "cross_entropy_backward": Decomposition(_cross_entropy_backward),
    "rope_backward": Decomposition(_rope_backward),
}
