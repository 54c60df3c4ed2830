"""ONNX Runtime's quantized forms of other operators: dequantize, run that one, and quantize."""

from collections.abc import Callable
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.onnx.operators import activations, norms, recurrent, reductions, transformers, windows
from tilework.onnx.operators.arguments import MICROSOFT
from tilework.onnx.operators.quantized import dequantize, matmul_integer_to_float, quantize
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of


def _quantize_like(codes: Tensor, y: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """Without a zero point, the type is that of `codes`."""
    return quantize(y, scale, tw.zeros((), dtype=dtype_of(codes)) if zero is None else zero)


def _through_floats(function: Callable[[Tensor], Tensor], inputs: Any) -> Tensor:
    """The inputs are codes, their scale and zero point, and the result's."""
    return _quantize_like(inputs[0], function(dequantize(*inputs[:3])), *inputs[3:])


def _pooled(pool: Callable[[Tensor], Tensor], inputs: Any, channels_last: int) -> Tensor:
    axis = -1 if channels_last else 1
    return _through_floats(lambda x: tw.moveaxis(pool(tw.moveaxis(x, axis, 1)), 1, axis), inputs)


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def arithmetic(node: Node, *inputs: Any) -> Tensor:
    a, b = dequantize(*inputs[:3]), dequantize(*inputs[3:6])
    return _quantize_like(inputs[0], a + b if node.operator == "QLinearAdd" else a * b, *inputs[6:])


@operator("QLinearWhere", domain=MICROSOFT)
def where(condition: Tensor, *inputs: Any) -> Tensor:
    y = tw.where(condition, dequantize(*inputs[:3]), dequantize(*inputs[3:6]))
    return _quantize_like(inputs[0], y, *inputs[6:])


@operator("QLinearConcat", domain=MICROSOFT)
def concat(scale: Tensor, zero: Tensor, *inputs: Any, axis: int) -> Tensor:
    parts = [dequantize(*inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    return quantize(tw.concat(parts, axis=axis), scale, zero)


@operator("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(*inputs: Any) -> Tensor:
    return _through_floats(tw.sigmoid, inputs)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(*inputs: Any, alpha: float = 0.01) -> Tensor:
    return _through_floats(lambda x: activations.leaky_relu(x, alpha=alpha), inputs)


@operator("QLinearSoftmax", domain=MICROSOFT)
def softmax(*inputs: Any, opset: int, axis: int = -1) -> Tensor:
    if opset < 13:
        return _through_floats(lambda x: reductions.over_trailing_axes(nn.softmax, x, axis), inputs)
    return _through_floats(lambda x: nn.softmax(x, axis), inputs)


@operator("QLinearAveragePool", domain=MICROSOFT)
def average_pool(node: Node, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
    return _pooled(lambda x: windows.average_pool(node, x, **attributes), inputs, channels_last)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(*inputs: Any, channels_last: int = 0) -> Tensor:
    return _pooled(windows.global_average_pool, inputs, channels_last)


@operator("QAttention", domain=MICROSOFT)
def attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> transformers.Outputs:
    projected = matmul_integer_to_float(
        node, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return transformers.attend_projected(node, projected, mask, past, **attributes)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> norms.Outputs:
    """After five tensors of codes come the mask, their scales, and their zero points."""
    tables: list[Any] = [
        None if codes is None else dequantize(codes, scale, zero)
        for codes, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    ]
    floats: Any = ids, segment_ids, *tables, inputs[5]
    return norms.embed_layer_normalization(*floats, epsilon=epsilon)


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def lstm(node: Node, x: Tensor, *inputs: Any, **attributes: Any) -> list[Tensor]:
    """Only the weights are quantized: rounding the state at each step would gain no time.

    They are transposed, and their scales and zero points follow LSTM's own inputs.
    """

    def matrices(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        scale, zero = (each.reshape(codes.shape[0], -1, 1) for each in (scale, zero))
        return (codes.mT.astype(DType.FP32) - zero) * scale

    weights = matrices(inputs[0], *inputs[7:9]), matrices(inputs[1], *inputs[9:])
    return recurrent.lstm(node, x, *weights, *inputs[2:7], **attributes)
