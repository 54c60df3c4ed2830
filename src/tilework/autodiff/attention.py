"""Attention keeps two statistics of each softmax, from which its backward kernels work."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tilework.autodiff.rule import Entry, Formula, Substitute, Use, where, widened
from tilework.autodiff.sweep import pull_back
from tilework.dtypes import DType
from tilework.ir import Dim, Node, exact_div, plain_dtype


def _with_statistics(form: str, *operands: Node, **attributes: Any) -> Node:
    return operands[0].builder.apply_many(f"{form}_with_statistics", *operands, **attributes)[0]


def _gradients(form: str, use: Use, g: Node, *operands: Node, **attributes: Any) -> list[Any]:
    """Only the backward form reads the statistics, and its formula ignores them."""
    found = iter(g.builder.apply_many(f"{form}_backward", g, *use.results, *operands, **attributes))
    return [next(found) if plain_dtype(x.dtype).is_float else None for x in operands]


# Higher orders come from attention spelled out, which does hold every score.


def _spelled(
    q: Node, k: Node, v: Node, masks: list[Node], scale: float, softcap: float | None = None
) -> Node:
    wide = plain_dtype(q.dtype).compute
    scores = (widened(q) * scale) @ widened(k).mT
    scores = softcap * q.apply("tanh", scores / softcap) if softcap else scores
    is_seen = q.apply("ones", shape=(), dtype=DType.BOOL)
    for mask in masks:
        if mask.dtype is DType.BOOL:
            is_seen = is_seen & mask
        else:
            scores = scores + mask.astype(wide)
    scores = where(is_seen, scores, wide.min)
    peak = q.apply("maximum", q.apply("max", scores, axes=(-1,), keepdims=True), wide.min)
    weights = where(is_seen, q.apply("exp", scores - peak), 0.0)
    total = q.apply("sum", weights, axes=(-1,), keepdims=True)
    y = weights / where(total == 0.0, 1.0, total) @ widened(v)
    return y.astype(plain_dtype(q.dtype))


def _places(x: Node, count: Dim) -> Node:
    return x.apply("arange", shape=(count,), dtype=DType.INT64)


def _batched(q: Node, k: Node, v: Node, *masks: Node, scale: float, causal: bool) -> Node:
    is_past = _places(k, k.shape[-2]) <= _places(q, q.shape[-2])[:, None]
    return _spelled(q, k, v, [*masks, is_past] if causal else [*masks], scale)


def _ragged(
    q: Node,
    k: Node,
    v: Node,
    query_starts: Node,
    starts: Node,
    bias: Node | None = None,
    *,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
) -> Node:
    def locate(x: Node, starts: Node) -> tuple[Node, Node]:
        """Each token's text, and its place there."""
        tokens = _places(x, x.shape[0])
        texts = x.apply("searchsorted", starts, tokens, side="right") - 1
        return texts, tokens - x.apply("take", starts, texts, axis=0)

    (query_texts, i), (texts, j) = locate(q, query_starts), locate(k, starts)
    ahead, groups = j - i[:, None], (k.shape[1], exact_div(q.shape[1], k.shape[1]) or 0)
    masks = [texts == query_texts[:, None]]
    masks += [ahead <= 0] if causal else []
    masks += [abs(ahead) < window] if window else []
    if bias is not None:
        columns = where(masks[0], ahead, 0) + _places(q, bias.shape[1])[bias.shape[1] // 2]
        masks.append(q.apply("take", bias, columns, axis=1).reshape(*groups, *ahead.shape))
    queries = q.permute_dims((1, 0, 2)).reshape(*groups, *q.shape[::2])
    keys, values = (x.permute_dims((1, 0, 2))[:, None] for x in (k, v))
    y = _spelled(queries, keys, values, masks, scale, softcap)
    return y.reshape(q.shape[1], *y.shape[2:]).permute_dims((1, 0, 2))


def _backward(
    spelled: Callable[..., Node],
    g: Node,
    y: Node,
    statistics: Node,
    *operands: Node,
    **options: Any,
) -> list[Node]:
    return [x for x in pull_back(spelled, operands, g, **options) if x is not None]


RULES: dict[str, Entry] = {}
for _form, _spelling in (("attention", _batched), ("ragged_attention", _ragged)):
    RULES[_form] = Substitute(partial(_with_statistics, _form))
    RULES[f"{_form}_with_statistics"] = partial(_gradients, _form)
    RULES[f"{_form}_backward"] = Formula(partial(_backward, _spelling))
