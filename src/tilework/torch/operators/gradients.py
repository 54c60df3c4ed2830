"""Backward operators. Most are the gradient of a forward row, whose own result is then dropped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilework import nn
from tilework import tensor as tw
from tilework.errors import UnsupportedError
from tilework.ir import Shape
from tilework.ir.rules import replace_axis
from tilework.tensor.tensor import Tensor, apply, apply_many
from tilework.torch.operators.layers import RESAMPLINGS, as_rows, resampled
from tilework.torch.operators.table import ROWS, Call, cropped, reshaped, row, with_axis

aten = torch.ops.aten

_LOSSES = aten.nll_loss_backward.default, aten.nll_loss2d_backward.default
_MEAN = 1


def _pulled(function: Callable[..., Tensor], g: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    y, pull_back = tw.vjp(function, *operands)
    gradients: tuple[Tensor, ...] = pull_back(cropped(g, y.shape))
    return gradients


@row("convolution_backward")
def _convolution(
    call: Call, g: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *settings: Any
) -> list[Tensor]:
    def convolve(x: Tensor, weight: Tensor) -> Any:
        return ROWS["convolution"](call, x, weight, None, *settings[:-1])

    return [*_pulled(convolve, g, x, weight), tw.sum(g, axis=(0, *range(2, g.ndim)))]


def _unary(name: str) -> None:
    @row(f"{name}_backward")
    def _(call: Call, g: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return _pulled(lambda x: ROWS[name](call, x, *settings), g, x)[0]


def _pooling(rank: int) -> None:
    @row(f"max_pool{rank}d_with_indices_backward")
    def _maximum(call: Call, g: Tensor, x: Tensor, *settings: Any) -> Tensor:
        pool = ROWS[f"max_pool{rank}d_with_indices"]
        return _pulled(lambda x: pool(call, x, *settings[:-1])[0], g, x)[0]

    @row(f"_adaptive_avg_pool{rank}d_backward")
    def _adaptive(call: Call, g: Tensor, x: Tensor) -> Tensor:
        pool = getattr(nn, f"adaptive_avg_pool{rank}d")
        return _pulled(lambda x: pool(x, g.shape[-rank:]), g, x)[0]

    @row(f"adaptive_max_pool{rank}d_backward")
    def _by_indices(call: Call, g: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        planes = [as_rows(y, y.shape[-rank:]) for y in (tw.zeros_like(x), indices, g)]
        return apply("put_along_axis", *planes, axis=-1, accumulate=True)

    _unary(f"avg_pool{rank}d")


_pooling(2)
_pooling(3)


def _resampling(name: str, mode: str) -> None:
    @row(f"{name}_backward")
    def _(call: Call, g: Tensor, size: Shape, shape: Shape, *settings: Any) -> Tensor:
        x = tw.zeros(call.shape, dtype=call.dtype)
        return _pulled(lambda x: resampled(x, mode, g.shape[2:], *settings), g, x)[0]


for _name, _mode in RESAMPLINGS.items():
    _resampling(_name, _mode)


@row("grid_sampler_2d_backward")
def _grid_sample(call: Call, g: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Any:
    return _pulled(lambda *both: ROWS["grid_sampler_2d"](call, *both, *settings[:-1]), g, x, grid)


@row("gelu_backward")
def _gelu(call: Call, g: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return _pulled(partial(nn.gelu, approximate=approximate), g, x.astype(call.wide))[0]


@row("native_layer_norm_backward")
def _layer_norm(
    call: Call, g: Tensor, x: Tensor, shape: Shape, mean: Any, scale: Any, weight: Any, *_: Any
) -> Any:
    """The kernels find the statistics again, which costs less than a launch to save them."""
    saved: Any = call.node.args[3]
    forward = saved.all_input_nodes
    if not forward or forward[0].target is not aten.native_layer_norm.default:
        raise UnsupportedError("its forward operator is in another graph")
    rows = as_rows(x, shape)
    weight = tw.ones(rows.shape[-1:]) if weight is None else weight.reshape(-1)
    operands = reshaped(g, rows.shape), rows, weight, weight
    return apply_many("layer_norm_backward", *operands, eps=forward[0].args[4])


@row("embedding_dense_backward")
def _embedding(
    call: Call, g: Tensor, ids: Tensor, count: Any, padding: int, is_scaled: bool
) -> Tensor:
    g = cropped(g, (*ids.shape, call.shape[1])).astype(call.wide)
    if not isinstance(padding, int):
        raise UnsupportedError("its padding index is symbolic")
    if is_scaled:
        uses = tw.put(tw.zeros(call.shape[:1]), ids, tw.ones(ids.shape), accumulate=True)
        g = g / tw.take(uses, ids)[..., None]
    g = g if padding < 0 else tw.where((ids == padding)[..., None], 0.0, g)
    return apply("embedding_backward", g, tw.zeros(call.shape, dtype=call.wide), ids)


@row("nll_loss_backward nll_loss2d_backward")
def _likelihood(
    call: Call,
    g: Tensor,
    x: Tensor,
    targets: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    axis = min(x.ndim - 1, 1)
    column = replace_axis(x.shape, axis, 1)
    targets, g = reshaped(targets, column), g.astype(call.wide)
    g = g / total_weight if reduction == _MEAN else g if g.size == 1 else reshaped(g, column)
    g = g if weight is None else g * tw.take(weight, tw.where(targets == ignored, 0, targets))
    classes = tw.arange(x.shape[axis]).reshape(replace_axis((1,) * x.ndim, axis, x.shape[axis]))
    return tw.where(classes == targets, tw.where(targets == ignored, 0.0, -g), 0.0)


@row("_softmax_backward_data")
def _softmax(call: Call, g: Tensor, y: Tensor, axis: int, dtype: Any) -> Tensor:
    return apply("softmax_backward", with_axis(cropped(g, y.shape)), with_axis(y), axis=axis)


@row("_log_softmax_backward_data")
def _log_softmax(call: Call, g: Tensor, y: Tensor, axis: int, dtype: Any) -> Tensor:
    g, y, source = with_axis(cropped(g, y.shape)), with_axis(y), call.node.all_input_nodes[0]
    is_loss = source.target in _LOSSES and axis % y.ndim == min(y.ndim - 1, 1)
    if is_loss and (step := g.value.step) and step.form.operation.name == "where":
        # A row of `g` holds one number, which is then its sum, so `g` need not be stored.
        return g - tw.exp(y) * Tensor(step.inputs[1])
    return apply("log_softmax_backward", g, y, axis=axis)
