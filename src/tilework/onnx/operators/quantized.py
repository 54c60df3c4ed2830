"""Quantized graphs, in which a value is `(code - zero) * scale`. Products of codes are exact."""

from typing import Any

from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.ir import element_count, normalize_axis
from tilework.onnx.operators import windows
from tilework.onnx.operators.arguments import MICROSOFT, on_axis, plus, widened
from tilework.onnx.operators.casts import convert
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.types import element_type
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand
from tilework.tensor.namespace.manipulation import along

FP32, INT32 = DType.FP32, DType.INT32

# FP32 holds every sum of this many products of two differences of bytes.
_EXACT_TERMS = 2**24 // 255**2


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if not block_size:
        return on_axis(parameter, axis, x.ndim)
    axis = normalize_axis(axis, x.ndim)
    return along(tw.repeat(parameter, block_size, axis=axis), axis, slice(x.shape[axis]))


def _encode(steps: Tensor, zero: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    """The codes of values that have been divided by their scale."""
    if dtype.is_float:
        return convert(steps if zero is None else widened(steps) + widened(zero), dtype, saturate)
    codes = plus(tw.round(widened(steps)), None if zero is None else zero.astype(FP32))
    return tw.clip(codes, float(dtype.min), float(dtype.max)).astype(dtype)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
    precision: int = 0,
) -> Tensor:
    divided_in = element_type(precision) if precision else dtype_of(scale)
    steps = x.astype(divided_in) / spread(scale, x, axis, block_size).astype(divided_in)
    if zero is None:
        dtype = element_type(output_dtype) if output_dtype else DType.UINT8
        return _encode(steps, None, dtype, saturate)
    return _encode(steps, spread(zero, x, axis, block_size), dtype_of(zero), saturate)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.astype(FP32)
    if zero is not None:
        steps = steps - spread(zero, x, axis, block_size).astype(FP32)
    y = steps * spread(scale, x, axis, block_size)
    return y.astype(element_type(output_dtype) if output_dtype else dtype_of(scale))


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = tw.minimum(tw.min(x), 0.0), tw.maximum(tw.max(x), 0.0)
    scale = tw.where(high == low, 1.0, (high - low) / 255)
    zero = _encode(-low / scale, None, DType.UINT8)
    return quantize(x, scale, zero), scale, zero


def _nonzero(node: Node, zero: Tensor | None) -> Tensor | None:
    """A zero point as INT32, unless it is known to be zero."""
    if zero is None or ((known := node.known(zero)) is not None and not known.any()):
        return None
    return zero.astype(INT32)


def _integer_product(a: Tensor, b: Tensor, p: Tensor | None, q: Tensor | None) -> Tensor:
    """(a - p) @ (b - q), with the bytes multiplied as they are. `p` is by row and `q` by column."""
    total = tw.matmul(a, b, dtype=INT32)
    if q is not None:
        total = total - tw.sum(a, axis=-1, dtype=INT32, keepdims=True) * q
    if p is not None:
        columns = tw.sum(b, axis=-2, dtype=INT32, keepdims=True)
        total = total - p * (columns if q is None else columns - q * as_operand(a.shape[-1]))
    return total.astype(INT32)


def _by_row(parameter: Tensor) -> Tensor:
    return parameter[:, None] if parameter.ndim == 1 and parameter.size != 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if b.ndim == 1:
        return matmul_integer(node, a, b[:, None], a_zero, b_zero)[..., 0]
    if a.ndim == 1:
        return matmul_integer(node, a[None], b, a_zero, b_zero)[..., 0, :]
    p, q = _nonzero(node, a_zero), _nonzero(node, b_zero)
    return _integer_product(a, b, None if p is None else _by_row(p), q)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = matmul_integer(node, a, b, a_zero, b_zero).astype(FP32)
    return plus(total * (widened(a_scale) * b_scale), bias).astype(dtype_of(a_scale))


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    node: Node,
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = dynamic_quantize(x)
    return matmul_integer_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _requantize(total: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    return _encode(total.astype(FP32) * (scale / y_scale), y_zero, dtype_of(y_zero))


@operator("QLinearMatMul")
def linear_matmul(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    if dtype_of(a).is_float or dtype_of(b).is_float:
        node.refuse("FP8 factors")
    total = matmul_integer(node, a, b, a_zero, b_zero)
    scale = widened(_by_row(a_scale)) * b_scale
    return _requantize(total, scale, _by_row(y_scale), _by_row(y_zero))


@operator("QGemm", domain=MICROSOFT)
def linear_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    total = plus(matmul_integer(node, a, b, a_zero, b_zero), c)
    scale = alpha * a_scale * b_scale
    if y_scale is None or y_zero is None:
        return total.astype(FP32) * scale
    return _requantize(total, scale, y_scale, y_zero)


@operator("ConvInteger")
def conv_integer(
    node: Node,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **placing: Any,
) -> Tensor:
    outputs, terms = weight.shape[0], element_count(weight.shape[1:])
    if group > 1 and node.sizes.less(terms, _EXACT_TERMS):
        # Such a filter, as a depthwise one is, makes no matrix worth the name.
        one = tw.ones(())
        floats = dequantize(x, one, x_zero), dequantize(weight, one, weight_zero, axis=0)
        return tw.round(windows.conv(node, *floats, group=group, **placing)).astype(INT32)

    placed = windows.place_windows(node, x, weight, **placing)
    patches = placed.patches(placed.padded(x, 0 if x_zero is None else x_zero.reshape(())))
    points = x.shape[0], *patches.shape[2 : x.ndim]
    # Without groups the filter is one constant matrix, which the compiler packs.
    groups = (group,) if group > 1 else ()
    patches = patches.reshape(points[0], group, weight.shape[1], *patches.shape[2:])
    rows = tw.moveaxis(patches, (1, 2), (0, -1)).reshape(*groups, element_count(points), terms)
    columns = tw.moveaxis(weight, 1, -1).reshape(*groups, outputs // group, terms).mT
    p, q = _nonzero(node, x_zero), _nonzero(node, weight_zero)
    q = q if q is None or q.size == 1 else q.reshape(*groups, 1, outputs // group)
    total = _integer_product(rows, columns, p, q).reshape(group, *points, outputs // group)
    return tw.moveaxis(total, (0, -1), (1, 2)).reshape(points[0], outputs, *points[1:])


@operator("QLinearConv")
def linear_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    total = conv_integer(node, x, weight, x_zero, weight_zero, **attributes)
    total = total if bias is None else total + on_axis(bias, 1, x.ndim)
    return _requantize(total, x_scale * spread(weight_scale, total, 1), y_scale, y_zero)
