"""Gradients of the layers that work on images, and of their backward forms."""

from typing import Any

from tilework.autodiff.rule import Entry, Gradients, Use, entries, gradient_dtype, widened, zeros
from tilework.autodiff.sweep import backward_form
from tilework.ir import Node, element_count
from tilework.ops.library.reductions import size_as


def _ranks(*names: str) -> str:
    return " ".join(name.format(rank) for name in names for rank in (1, 2, 3))


def _first_order(use: Use, g: Node, *operands: Node) -> Gradients:
    """A backward form gives each gradient in its operand's type, which must be wide enough."""
    return backward_form(use, g, *(x.astype(gradient_dtype(x.dtype)) for x in operands))


def _forward_name(use: Use) -> str:
    return use.op.name.removesuffix("_backward").removesuffix("_with_indices")


def _bilinear_backward(use: Use, _: Node, g: Node, x: Node, w: Node, **settings: Any) -> Gradients:
    """The gradient of `x` is linear in `g` and `w`, and that of `w` in `g` and `x`."""
    u, v = use.gradients
    pairs = [(a, b) for a, b in ((u, w), (x, v)) if a is not None and b is not None]
    terms = [g.apply(_forward_name(use), a, b, **settings) for a, b in pairs]
    of_x, of_w = g.builder.apply_many(
        use.op.name, g, x if u is None else u, w if v is None else v, **settings
    )
    return (
        sum(terms[1:], terms[0]),
        zeros(x) if v is None else of_x,
        zeros(w) if u is None else of_w,
    )


def _linear_backward(use: Use, u: Node, g: Node, x: Node, **settings: Any) -> Gradients:
    return u.apply(_forward_name(use), u, **settings), zeros(x)


def _max_pool_backward(use: Use, u: Node, g: Node, x: Node, **settings: Any) -> Gradients:
    _, indices = x.builder.apply_many(f"{_forward_name(use)}_with_indices", x, **settings)
    flat = (y.reshape(*y.shape[:2], element_count(y.shape[2:])) for y in (u, indices))
    return u.apply("take_along_axis", *flat, axis=2).reshape(g.shape), zeros(x)


def _moments(use: Use, of_mean: Node, x: Node) -> Gradients:
    """The distances from the mean add up to zero, so the variance does not change with it."""
    count = size_as(of_mean, element_count((x.shape[0], *x.shape[2:])))
    of_variance = zeros(of_mean) if use.gradients[1] is None else use.gradients[1]
    shift, slope, mean = (
        each.reshape(x.shape[1], *[1] * (x.ndim - 2))
        for each in (of_mean / count, (of_variance + of_variance) / count, use.result)
    )
    return [(widened(x) - mean) * slope + shift]


_CONVOLUTIONS = "conv{}d", "conv_transpose{}d"
_MEANS = "avg_pool{}d", "adaptive_avg_pool{}d", "interpolate"
_MAXIMA = "max_pool{}d", "max_pool{}d_with_indices"

RULES: dict[str, Entry] = {
    **entries(_ranks(*_CONVOLUTIONS, *_MEANS, *_MAXIMA), _first_order),
    **entries("grid_sample deform_conv2d batch_norm", _first_order),
    **entries(_ranks(*(f"{name}_backward" for name in _CONVOLUTIONS)), _bilinear_backward),
    **entries(_ranks(*(f"{name}_backward" for name in _MEANS)), _linear_backward),
    **entries(_ranks(*(f"{name}_backward" for name in _MAXIMA)), _max_pool_backward),
    "moments": _moments,
}
