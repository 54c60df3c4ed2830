"""The layers that only remember a function's settings."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tilework.tensor as tw
from tilework.errors import ArgumentError
from tilework.ir import normalize_axis
from tilework.nn import activations, functions, losses, pooling, resampling
from tilework.nn.module import Module
from tilework.tensor import Tensor


def _layer(name: str, function: Callable[..., Any], input_count: int = 1) -> type[Any]:
    """A module that is made with the arguments that `function` takes after its inputs.

    It supplies `training` itself, and ignores `inplace`, since the compiler reuses memory anyway.
    """
    settings = [*inspect.signature(function).parameters.values()][input_count:]
    has_modes = any(x.name == "training" for x in settings)
    signature = inspect.Signature([x for x in settings if x.name != "training"])
    keys = *signature.parameters, *["training"] * has_modes

    class Layer(Module):
        __signature__ = signature

        def __init__(self, *arguments: Any, inplace: bool = False, **options: Any) -> None:
            try:
                given = signature.bind(*arguments, **options)
            except TypeError as error:
                raise ArgumentError(
                    f"{name}: {error}. It takes {[*signature.parameters]}."
                ) from None
            given.apply_defaults()
            for key, value in given.arguments.items():
                if isinstance(value, Tensor):
                    self.register_buffer(key, value.copy())
                else:
                    setattr(self, key, value)

        def __call__(self, *inputs: Tensor) -> Any:
            return function(*inputs, **{key: getattr(self, key) for key in keys})

    Layer.__name__ = Layer.__qualname__ = name
    Layer.__doc__ = inspect.getdoc(function)
    return Layer


def _identity(x: Tensor) -> Tensor:
    """Gives its input."""
    return x


def _softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`softmax` along `dim`."""
    return functions.softmax(x, dim)


def _log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`log_softmax` along `dim`."""
    return functions.log_softmax(x, dim)


def _flatten(x: Tensor, start_dim: int = 1, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim`."""
    first, end = normalize_axis(start_dim, x.ndim), normalize_axis(end_dim, x.ndim) + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])


def _unflatten(x: Tensor, dim: int, unflattened_size: tuple[int, ...]) -> Tensor:
    """Splits the axis `dim` into these sizes."""
    axis = normalize_axis(dim, x.ndim)
    return x.reshape(*x.shape[:axis], *unflattened_size, *x.shape[axis + 1 :])


_loss = partial(_layer, input_count=2)

Identity = _layer("Identity", _identity)
Flatten = _layer("Flatten", _flatten)
Unflatten = _layer("Unflatten", _unflatten)
Upsample = _layer("Upsample", resampling.interpolate)
Dropout = _layer("Dropout", activations.dropout)
Dropout2d = _layer("Dropout2d", activations.dropout2d)

ReLU = _layer("ReLU", functions.relu)
GELU = _layer("GELU", functions.gelu)
SiLU = _layer("SiLU", functions.silu)
Sigmoid = _layer("Sigmoid", functions.sigmoid)
Tanh = _layer("Tanh", tw.tanh)
Softmax = _layer("Softmax", _softmax)
LogSoftmax = _layer("LogSoftmax", _log_softmax)
LeakyReLU = _layer("LeakyReLU", activations.leaky_relu)
ELU = _layer("ELU", activations.elu)
Hardtanh = _layer("Hardtanh", activations.hardtanh)
ReLU6 = _layer("ReLU6", activations.relu6)
Hardsigmoid = _layer("Hardsigmoid", activations.hardsigmoid)
Hardswish = _layer("Hardswish", activations.hardswish)
Softplus = _layer("Softplus", activations.softplus)
LogSigmoid = _layer("LogSigmoid", activations.logsigmoid)
Mish = _layer("Mish", activations.mish)

MaxPool1d = _layer("MaxPool1d", pooling.max_pool1d)
MaxPool2d = _layer("MaxPool2d", pooling.max_pool2d)
MaxPool3d = _layer("MaxPool3d", pooling.max_pool3d)
AvgPool1d = _layer("AvgPool1d", pooling.avg_pool1d)
AvgPool2d = _layer("AvgPool2d", pooling.avg_pool2d)
AvgPool3d = _layer("AvgPool3d", pooling.avg_pool3d)
AdaptiveAvgPool1d = _layer("AdaptiveAvgPool1d", pooling.adaptive_avg_pool1d)
AdaptiveAvgPool2d = _layer("AdaptiveAvgPool2d", pooling.adaptive_avg_pool2d)
AdaptiveAvgPool3d = _layer("AdaptiveAvgPool3d", pooling.adaptive_avg_pool3d)

CrossEntropyLoss = _loss("CrossEntropyLoss", losses.cross_entropy)
NLLLoss = _loss("NLLLoss", losses.nll_loss)
MSELoss = _loss("MSELoss", losses.mse_loss)
L1Loss = _loss("L1Loss", losses.l1_loss)
SmoothL1Loss = _loss("SmoothL1Loss", losses.smooth_l1_loss)
HuberLoss = _loss("HuberLoss", losses.huber_loss)
BCELoss = _loss("BCELoss", losses.binary_cross_entropy)
BCEWithLogitsLoss = _loss("BCEWithLogitsLoss", losses.binary_cross_entropy_with_logits)
KLDivLoss = _loss("KLDivLoss", losses.kl_div)
