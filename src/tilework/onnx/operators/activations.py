"""Activation functions: as operators, and by name for the operators that have one built in."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.onnx.operators.arguments import MICROSOFT, expect_supported, plus, widened
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of

Activation = Callable[..., Tensor]

# By name in lower case, since models spell the names in attributes either way.
_ACTIVATIONS: dict[str, Activation] = {
    "affine": lambda x, *, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: alpha * tw.tanh(beta * x),
}


def named_activation(node: Node, name: str, parameter: Callable[[str], float | None]) -> Activation:
    """`parameter` is asked for each of the function's in turn, and gives None for the default."""
    if (function := _ACTIVATIONS.get(name.lower())) is None:
        node.refuse(f"the activation {name!r}")
    values = {key: parameter(key) for key in list(inspect.signature(function).parameters)[1:]}
    return partial(function, **{key: value for key, value in values.items() if value is not None})


def _activation(name: str) -> Callable[[Activation], Activation]:
    """Register a formula, which is computed in a wide type and rounded once."""

    def register(formula: Activation) -> Activation:
        @wraps(formula)
        def row(x: Tensor, *inputs: Any, **attributes: Any) -> Tensor:
            return formula(widened(x), *inputs, **attributes).astype(dtype_of(x))

        _ACTIVATIONS[name.lower()] = operator(name)(row)
        return formula

    return register


def _single(name: str) -> Callable[[Activation], Activation]:
    """Register a function that rounds only once as it is."""
    return lambda function: _ACTIVATIONS.setdefault(name.lower(), operator(name)(function))


_single("Sigmoid")(lambda x: tw.sigmoid(x))
_single("Tanh")(lambda x: tw.tanh(x))
_single("Relu")(lambda x: nn.relu(x) if dtype_of(x).is_float else tw.maximum(x, 0))
_single("Softplus")(lambda x: tw.logaddexp(x, 0.0))
_activation("Softsign")(lambda x: x / (1 + abs(x)))
_activation("Mish")(lambda x: x * tw.tanh(tw.logaddexp(x, 0.0)))
_activation("HardSwish")(lambda x: x * hard_sigmoid(x, alpha=1 / 6))


@_single("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return tw.clip(x, min, max)


@_activation("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return tw.where(x < 0, x * alpha, x)


@_activation("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tw.where(x > alpha, x, 0.0)


@_activation("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return tw.clip(x * alpha + beta, 0.0, 1.0)


@_activation("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tw.where(x < 0, tw.expm1(x) * alpha, x)


@_activation("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@_activation("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return tw.where(x < 0, tw.expm1(x / alpha) * alpha, x)


@_activation("Shrink")
def shrink(x: Tensor, *, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    return tw.where(x < -lambd, x + bias, tw.where(x > lambd, x - bias, 0.0))


@_activation("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return nn.silu(x) if alpha == 1 else x * tw.sigmoid(x * alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return tw.where(x < 0, x * slope, x)


@operator("Gelu")
@operator("Gelu", domain=MICROSOFT)
def gelu(node: Node, x: Tensor, *, approximate: str = "none") -> Tensor:
    expect_supported(node, "approximate", approximate, ("none", "tanh"))
    return nn.gelu(x, approximate)


@operator("SwiGLU")
def swiglu(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (swish(widened(gate), alpha=alpha) * x).astype(dtype_of(x))


@operator("GeGLU")
def geglu(node: Node, gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return (gelu(node, widened(gate), approximate=approximate) * x).astype(dtype_of(x))


@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return nn.gelu(x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(plus(x, bias), "tanh")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(widened(x), alpha=alpha).astype(dtype_of(x))


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    biased, half = x + bias, x.shape[-1] // 2
    return biased[..., :half] * nn.gelu(biased[..., half:])


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip
