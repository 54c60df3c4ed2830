"""The layers that have parameters, with PyTorch's arguments, keys and initialization."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import tilework.tensor as tw
from tilework.dtypes import DType
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import as_shape, plain_dtype
from tilework.nn import activations, convolution, functions, init, norms
from tilework.nn.arguments import PerAxis, Widths, integers, widths
from tilework.nn.module import Module, parameter
from tilework.tensor import Tensor
from tilework.tensor.compiling.state import declare
from tilework.tensor.tensor import expect_tensor

_PADDING_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def _weight_and_bias(shape: Sequence[int], biases: int | None) -> tuple[Tensor, Tensor | None]:
    weight = parameter(*shape)
    bound = 1 / math.sqrt(init.fans(weight)[0])
    init.uniform_(weight, -bound, bound)
    return weight, None if biases is None else init.uniform_(parameter(biases), -bound, bound)


def _scale_and_shift(shape: Any, scales: bool, shifts: bool) -> tuple[Tensor | None, Tensor | None]:
    weight = init.ones_(parameter(*shape)) if scales else None
    return weight, parameter(*shape) if scales and shifts else None


class Linear(Module):
    """`x @ weight.T + bias`, with a weight of [out_features, in_features]."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        shape = out_features, in_features
        self.weight, self.bias = _weight_and_bias(shape, out_features if bias else None)

    def __call__(self, x: Tensor, *, dtype: DType | None = None) -> Tensor:
        return functions.linear(x, self.weight, self.bias, dtype=dtype)


class Embedding(Module):
    """The row `padding_idx` starts as zeros, and gets no gradient."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = init.normal_(parameter(num_embeddings, embedding_dim))
        if padding_idx is not None:
            self.weight[padding_idx] = 0
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings

    def __call__(self, ids: Tensor, *, dtype: DType | None = None) -> Tensor:
        rows = functions.embedding(self.weight, ids, dtype=dtype)
        if self.padding_idx is None:
            return rows
        return tw.where((ids == self.padding_idx)[..., None], tw.stop_gradient(rows), rows)


class _Conv(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Widths | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        if padding_mode not in _PADDING_MODES:
            raise ArgumentError(
                f"padding_mode cannot be {padding_mode!r}. Use {[*_PADDING_MODES]}."
            )
        _expect_groups(groups, in_channels, out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = integers("kernel_size", kernel_size, self.rank)
        self.stride = integers("stride", stride, self.rank)
        self.padding, self.dilation = padding, integers("dilation", dilation, self.rank)
        self.groups, self.padding_mode = groups, padding_mode
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight, self.bias = _weight_and_bias(shape, out_channels if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            if isinstance(padding, str):
                padding = convolution.named_padding(
                    padding, self.weight, self.stride, self.dilation
                )
            pairs = [(0, 0)] * (expect_tensor(x).ndim - self.rank) + [*widths(padding, self.rank)]
            x, padding = tw.pad(x, pairs, _PADDING_MODES[self.padding_mode]), 0
        convolve = (convolution.conv1d, convolution.conv2d, convolution.conv3d)[self.rank - 1]
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Widths = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
    ) -> None:
        _expect_groups(groups, in_channels, out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = integers("kernel_size", kernel_size, self.rank)
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.groups, self.dilation = groups, dilation
        shape = in_channels, out_channels // groups, *self.kernel_size
        self.weight, self.bias = _weight_and_bias(shape, out_channels if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        spread = (
            convolution.conv_transpose1d, convolution.conv_transpose2d, convolution.conv_transpose3d
        )[self.rank - 1]  # fmt: skip
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return spread(x, self.weight, self.bias, *settings)


class _ChannelNorm(Module):
    ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight, self.bias = _scale_and_shift([num_features], affine, True)
        variance, mean = _scale_and_shift([num_features], track_running_stats, True)
        self.running_mean = self.register_buffer("running_mean", mean)
        self.running_var = self.register_buffer("running_var", variance)
        count = tw.asarray(0) if track_running_stats else None
        self.num_batches_tracked = self.register_buffer("num_batches_tracked", count)
        declare(self.buffers())

    def _expect_rank(self, x: Tensor) -> None:
        if expect_tensor(x).ndim not in self.ranks:
            ranks = " or ".join(map(str, self.ranks))
            raise ShapeError(f"{type(self).__name__} takes {ranks} axes, not {x.type}. Reshape it.")


class _BatchNorm(_ChannelNorm):
    """With `momentum=None`, the running statistics are the plain mean over all batches."""

    def __call__(self, x: Tensor) -> Tensor:
        self._expect_rank(x)
        count = self.num_batches_tracked
        momentum: Any = self.momentum
        if self.training and count is not None:
            count += 1
            momentum = 1 / count.astype(DType.FP32) if momentum is None else momentum
        statistics, training = (self.running_mean, self.running_var), self.training or count is None
        return norms.batch_norm(
            x, *statistics, self.weight, self.bias, training, momentum, self.eps
        )


class _InstanceNorm(_ChannelNorm):
    """The first of its `ranks` is that of an image without a batch axis."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def __call__(self, x: Tensor) -> Tensor:
        self._expect_rank(x)
        batch = x[None] if x.ndim == self.ranks[0] else x
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        uses_own = self.training or self.running_mean is None
        y = norms.instance_norm(batch, *tensors, uses_own, self.momentum or 0.0, self.eps)
        return y.reshape(x.shape)


class LayerNorm(Module):
    """Normalizes the last axes, of `normalized_shape`, with a learned scale and shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.weight, self.bias = _scale_and_shift(self.normalized_shape, elementwise_affine, bias)

    def __call__(self, x: Tensor) -> Tensor:
        rows, *affine = _as_rows(self.normalized_shape, x, self.weight, self.bias)
        return norms.layer_norm(rows, *affine, eps=self.eps).reshape(x.shape)


class RMSNorm(Module):
    """Without an `eps`, it is that of the type that the input is computed in."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.weight, _ = _scale_and_shift(self.normalized_shape, elementwise_affine, False)

    def __call__(self, x: Tensor) -> Tensor:
        rows, weight = _as_rows(self.normalized_shape, x, self.weight)
        eps = tw.finfo(plain_dtype(x.dtype).compute).eps if self.eps is None else self.eps
        return norms.rms_norm(rows, weight, eps=eps).reshape(x.shape)


class GroupNorm(Module):
    """`group_norm` with a learned scale and shift for each channel."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        _expect_groups(num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _scale_and_shift([num_channels], affine, True)

    def __call__(self, x: Tensor) -> Tensor:
        return norms.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class PReLU(Module):
    """`prelu` with a learned slope: one for all channels, or one for each."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = parameter(num_parameters) + init

    def __call__(self, x: Tensor) -> Tensor:
        return activations.prelu(x, self.weight)


def _as_rows(shape: Sequence[Any], x: Tensor, *affine: Tensor | None) -> list[Any]:
    """All of them with their last axes, which are `shape`, merged into one."""
    if expect_tensor(x).shape[-len(shape) :] != shape:
        raise ShapeError(f"Cannot normalize {x.type} over {list(shape)}. Make those its last axes.")
    rows = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
    return [rows, *(None if each is None else each.flatten() for each in affine)]


def _expect_groups(groups: int, *channels: int) -> None:
    if groups < 1 or any(count % groups for count in channels):
        raise ArgumentError(f"{groups} groups cannot share {channels} channels. Give a divisor.")


class Conv1d(_Conv):
    """`conv1d` with a learned filter and bias."""

    rank = 1


class Conv2d(_Conv):
    """`conv2d` with a learned filter and bias."""

    rank = 2


class Conv3d(_Conv):
    """`conv3d` with a learned filter and bias."""

    rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with a learned filter and bias."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` with a learned filter and bias."""

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`conv_transpose3d` with a learned filter and bias."""

    rank = 3


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of [batch, channels] or [batch, channels, length], with running statistics."""

    ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of [batch, channels, height, width], with running statistics."""

    ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`batch_norm` of [batch, channels, depth, height, width], with running statistics."""

    ranks = (5,)


class InstanceNorm1d(_InstanceNorm):
    """`instance_norm` of x[batch, channels, length], whose batch is optional."""

    ranks = 2, 3


class InstanceNorm2d(_InstanceNorm):
    """`instance_norm` of x[batch, channels, height, width], whose batch is optional."""

    ranks = 3, 4


class InstanceNorm3d(_InstanceNorm):
    """`instance_norm` of x[batch, channels, depth, height, width], whose batch is optional."""

    ranks = 4, 5
