"""Gradients of the layers that work on rows, where they are more than a backward form."""

from functools import partial

from tilework.autodiff.rule import (
    Constant,
    Entry,
    Formula,
    Gradients,
    Refusal,
    Use,
    after,
    entries,
    summed,
    widened,
)
from tilework.autodiff.sweep import backward_form
from tilework.ir import Node
from tilework.ops.library import row_gradients


def _from_result(use: Use, g: Node, x: Node, *, axis: int) -> Gradients:
    return [g.apply(f"{use.op.name}_backward", g, use.result, axis=axis)]


def _rope(use: Use, g: Node, x: Node, cos: Node, sin: Node) -> Gradients:
    of_x = g.apply("rope_backward", g, x, cos, sin)
    if not any(use.wanted[1:]):
        return [of_x]
    pairs = cos.shape[1]
    (g_low, g_high), (low, high) = (
        (widened(y[..., :pairs]), widened(y[..., pairs : 2 * pairs])) for y in (g, x)
    )
    tables = g_low * low + g_high * high, g_high * low - g_low * high
    return [of_x, *(summed(each, 1).reshape(cos.shape) for each in tables)]


def _linear_cross_entropy(use: Use, g: Node, x: Node, *rest: Node) -> Gradients:
    """Both directions share each chunk's logits, unless they would then wait for every loss."""
    return backward_form(use, g, after(x, g) if _follows(g, use.result) else x, *rest)


def _follows(later: Node, earlier: Node) -> bool:
    needed = {later.tensor.id}
    for op in reversed(later.builder.operations):
        if op.results[0].id <= earlier.tensor.id:
            break
        if any(x.id in needed for x in op.results):
            needed.update(x.id for x in op.inputs())
    return earlier.tensor.id in needed


RULES: dict[str, Entry] = {
    **entries("softmax log_softmax", _from_result),
    "rope": _rope,
    "linear_cross_entropy": _linear_cross_entropy,
    "softmax_backward": Formula(row_gradients.softmax_formula),
    "log_softmax_backward": Formula(row_gradients.log_softmax_formula),
    "rms_norm_backward": Formula(partial(row_gradients.norm_formula, is_centred=False)),
    "layer_norm_backward": Formula(partial(row_gradients.norm_formula, is_centred=True)),
    **entries("write_pages paged_attention", Refusal("Train with `attention`, which has no cache")),
    **entries("mask_tokens penalize score_tokens", Refusal("Compute scores with `log_softmax`")),
    **entries("sample choose_groups group_starts group_places group_rows", Constant()),
}
