"""Activations, norms and attention, as exporters and model code spell them out."""

import math
from collections.abc import Callable
from typing import Any

from tilework.dtypes import DType
from tilework.ir import (
    Node,
    Operand,
    Shape,
    TensorIr,
    TensorType,
    element_count,
    is_nonnegative,
    plain_dtype,
)
from tilework.ops.fused import INFERENCE_VARIANT, FusedOpMeta, Match
from tilework.ops.implementation import Decomposition, Implementation
from tilework.ops.library.heads import MaskStep
from tilework.ops.library.norms import LONGEST_ROW
from tilework.ops.pattern import Either, Form, Number, Part, Pattern, Product, Through

Description = dict[str, Any] | None

# A tile of queries holds whole heads.
_WIDEST_HEAD = 512
_MOST_MASKS = 3

# Activations

_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_ERF = Pattern("erf", Product(math.sqrt(0.5), "x"))
_TANH = Pattern(
    "tanh",
    Either(
        Product(_ROOT, Pattern("add", "x", Product(_CUBIC, "x", "x", "x"))),
        Product(_ROOT, "x", Pattern("add", 1, Product(_CUBIC, "x", "x"))),
    ),
)
_GELU = Product(0.5, "x", Pattern("add", 1, Either(_ERF, _TANH)))
_SILU = Either(
    Pattern("multiply", "x", Pattern("sigmoid", "x")),
    Pattern("divide", "x", Pattern("add", 1, Pattern("exp", Pattern("negative", "x")))),
)


def _describe_gelu(match: Match) -> Description:
    return {"approximate": "tanh" if match.named("tanh") else "none"}


# Norms. A weight and a bias need no pattern, since they run in the kernel as its epilogue.


def _reduced(name: str, x: Part) -> Pattern:
    return Pattern(name, x, keepdims=True)


def _normalized(x: Part) -> Form:
    variance = Pattern("add", _reduced("mean", Product(1, x, x)), Number("eps"))
    root = Pattern("sqrt", variance)
    inverse = Either(
        Pattern("rsqrt", variance),
        Pattern("pow", variance, -0.5),
        Pattern("reciprocal", root),
        Pattern("divide", 1, root),
    )
    return Either(Pattern("divide", x, root), Pattern("multiply", x, inverse))


_SHIFTED = Pattern("subtract", "x", _reduced("max", "x"))
_WEIGHTS = Pattern("exp", _SHIFTED)
_LOG_SOFTMAX = Pattern("subtract", _SHIFTED, Pattern("log", _reduced("sum", _WEIGHTS)))
_SOFTMAX = Pattern("divide", _WEIGHTS, _reduced("sum", _WEIGHTS))


def _along_one_axis(match: Match) -> Description:
    axes, *others = {op.attribute("axes") for op in match.named("max", "sum")}
    return None if others or len(axes) != 1 else {"axis": axes[0]}


def _along_rows(match: Match) -> Description:
    shape = match.inputs[0].shape
    axes = {op.attribute("axes") for op in match.named("mean", "max", "sum")}
    if not shape or axes != {(len(shape) - 1,)} or not is_nonnegative(LONGEST_ROW - shape[-1]):
        return None
    return {**match.attributes, "axis": len(shape) - 1}


# Attention. The reshapes are those around a product that takes one batch axis.

_RESHAPE, _EXPAND, _CAST = (Pattern(name, ...) for name in ("reshape", "broadcast_to", "cast"))
_PRODUCTS = Pattern("matmul", Product(Number("q_scale"), "q"), Product(Number("k_scale"), "k"))
_SCORES = Through(
    Product(Number("scale"), Through(_PRODUCTS, _RESHAPE)),
    Pattern("add", ..., "mask"),
    Pattern("where", "mask", ..., Number("fill")),
    Pattern("where", "mask", Number("fill"), ...),
    _RESHAPE,
    _CAST,
)
_NAN_GUARD = Pattern("where", Pattern("isnan", ...), 0, ...)
_ATTENTION = Pattern(
    "matmul", Through(Pattern("softmax", _SCORES), _NAN_GUARD, _RESHAPE, _EXPAND, _CAST), "v"
)


def _describe_attention(match: Match) -> Description:
    (first, last), (softmax,) = match.named("matmul"), match.named("softmax")
    before = match.operations[: match.operations.index(softmax)]
    masking = [op for op in before if op.name in ("add", "where")]
    scores, rows, result = (op.results[0].shape for op in (first, softmax, last))
    masked, *others = {op.results[0].shape for op in masking} or {scores}
    is_over_keys = (softmax.attribute("axis"), rows[-1]) == (len(rows) - 1, scores[-1])
    # Nothing broadcasts the scores, and a reshape only regroups their matrices.
    keeps_matrices = (
        element_count(scores[:-2]) == element_count(result[:-2])
        and masked[-2:] == last.inputs()[0].shape[-2:] == scores[-2:]
    )
    if others or not (is_over_keys and keeps_matrices and _suits_the_kernel(match)):
        return None
    fills = iter(match.attributes.get("fill", ()))
    inner = {op.results[0].id for op in before}
    return {
        "scale": math.prod(match.attributes[name] for name in ("scale", "q_scale", "k_scale")),
        "steps": [
            None if op.name == "add" else (_is_among(op.operands[2], inner), next(fills))
            for op in masking
        ],
        "undefined": "zero" if match.named("isnan") else "nan",
        "batches": [shape[:-2] for shape in (scores, masked, result)],
    }


def _is_among(x: Operand, ids: set[int]) -> bool:
    return isinstance(x, TensorIr) and x.id in ids


def _suits_the_kernel(match: Match) -> bool:
    q, k, *_, v = match.inputs
    inner = {op.results[0].dtype for op in match.operations if op.name != "isnan"}
    return (
        q.dtype in (DType.FP16, DType.BF16, DType.FP32, DType.FP64)
        and {x.dtype for x in (k, v, *match.root.results)} == {q.dtype}
        and inner <= {q.dtype, plain_dtype(q.dtype).compute}
        and all(is_nonnegative(_WIDEST_HEAD - x.shape[-1]) for x in (q, v))
    )


def _spelled_attention(
    q: Node,
    k: Node,
    *others: Node,
    batches: tuple[Shape, ...],
    scale: float,
    steps: tuple[MaskStep, ...],
    undefined: str,
) -> Node:
    """`batches` are those of the first product, of the masks, and of the second product."""
    (*masks, v), (first, batch, last) = others, batches

    def regrouped(x: Node, own: Shape) -> Node:
        if own == batch:
            return x
        whole = (*own, *x.shape[-2:])
        x = x if x.shape == whole else x.apply("broadcast_to", x, shape=whole)
        return x.reshape((*batch, *x.shape[-2:]))

    matrix = q.shape[-2], v.shape[-1]
    operands = [regrouped(q, first), regrouped(k, first).mT, regrouped(v, last)]
    (y,) = q.builder.custom(
        "attention",
        [*operands, *map(_absorbing, masks)],
        [TensorType((*batch, *matrix), q.dtype)],
        {"scale": scale, "steps": steps, "undefined": undefined},
    )
    return y.reshape((*last, *matrix))


def _absorbing(mask: Node) -> Node:
    """FP16's lowest number leaves nothing of a score in FP16, but would in the kernel's FP32."""
    if mask.dtype is not DType.FP16:
        return mask
    return mask.apply("where", mask == DType.FP16.min, DType.FP32.min, mask.astype(DType.FP32))


# Attention writes its heads side by side itself, so that no launch has to move them.

_OPERANDS = ("q", "k", "v", *(f"mask{i}" for i in range(_MOST_MASKS)))
_HEADS = Through(
    Either(*(Pattern("attention", *_OPERANDS[:count]) for count in range(3, len(_OPERANDS) + 1))),
    _RESHAPE,
)
_MOVED_HEADS = Either(Pattern("permute_dims", _HEADS), Pattern("swap_dims", _HEADS))


def _describe_move(match: Match) -> Description:
    attention, *_, move = match.operations
    (heads,), (moved,), axes = attention.results, move.inputs(), move.attribute("axes")
    if move.name == "swap_dims":
        a, b = axes
        axes = [{a: b, b: a}.get(axis, axis) for axis in range(len(moved.shape))]
    if moved.shape[-2:] != heads.shape[-2:] or axes[-1] != len(axes) - 1:
        return None
    order = [axes.index(axis) for axis in range(len(axes))]
    return {**attention.attributes, "shape": heads.shape, "order": order}


def _meta(pattern: Form, name: str, describe: Callable[[Match], Description] | None) -> FusedOpMeta:
    return FusedOpMeta(pattern, name, variant=INFERENCE_VARIANT, describe=describe)


PATTERNS = [
    _meta(_GELU, "gelu", _describe_gelu),
    _meta(_SILU, "silu", None),
    _meta(_normalized("x"), "rms_norm", _along_rows),
    _meta(_normalized(Pattern("subtract", "x", _reduced("mean", "x"))), "layer_norm", _along_rows),
    _meta(_SOFTMAX, "softmax", _along_rows),
    _meta(_LOG_SOFTMAX, "log_softmax", _along_one_axis),
    _meta(_ATTENTION, "spelled_attention", _describe_attention),
    _meta(_MOVED_HEADS, "permuted_attention", _describe_move),
]

IMPLEMENTATIONS: dict[str, Implementation] = {
    "spelled_attention": Decomposition(_spelled_attention)
}
