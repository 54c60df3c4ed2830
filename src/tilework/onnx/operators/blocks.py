"""Weights in blocks of few bits. They stay that small, in a format that `linear` reads."""

import numpy as np

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import INT8_ACTIVATIONS, Array, DType, Quantized, ggml, grouped
from tilework.ir import normalize_axis
from tilework.ir.rules import replace_axis
from tilework.onnx.operators.arguments import MICROSOFT, expect_supported, on_axis, plus, widened
from tilework.onnx.operators.quantized import dequantize
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.types import element_type
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand

# The accuracy level at which a model lets its activations be quantized to 8 bits.
_INT8_LEVEL = 4


def _split_bytes(packed: Array, bits: int) -> Array:
    """Along the last axis, the codes in each byte, lowest first."""
    codes: Array = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return codes.reshape(*packed.shape[:-1], -1)


def _block_matrix(codes: Array, scales: Array, zeros: Array, bits: int, block_size: int) -> Tensor:
    """From packed codes[N, bytes], and scales[N, blocks] and zeros[N, blocks] that are whole."""
    if bits == 2:
        quarters = _split_bytes(codes, bits)
        codes = quarters[:, ::2] | quarters[:, 1::2] << 4
    # The format's levels are signed: a code less the middle of its range.
    dtype, middle = (DType.INT8, 128) if bits == 8 else (DType.INT4, 8)
    fields = [scales.astype(np.float32), (zeros - middle).astype(np.int32)]
    is_asymmetric = bool(fields[1].any())
    group = next(group for group in grouped.GROUPS if block_size % group == 0)
    fields = [np.repeat(x, block_size // group, axis=1) for x in fields[: 1 + is_asymmetric]]
    parts = [codes ^ 0x80 if bits == 8 else codes, *fields]
    blocks = np.hstack([part.view(np.uint8).reshape(fields[0].size, -1) for part in parts])
    format = Quantized(grouped.FORMATS[dtype, group, is_asymmetric])
    return Tensor.from_storage(blocks.ravel(), (len(codes), scales.shape[1] * block_size), format)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    node: Node,
    x: Tensor,
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    expect_supported(node, "bits", bits, (2, 4, 8))
    expect_supported(node, "weight_prepacked", weight_prepacked, (0,))
    if block_size < 1 or block_size % min(grouped.GROUPS):
        node.refuse(f"block_size={block_size}")
    if groups is not None and (groups.ravel()[:K] != np.arange(K) // block_size).any():
        node.refuse("activation ordering (g_idx)")
    scales = scales.reshape(N, -1).astype(np.float32)
    count = scales.shape[1]
    if zeros is None:
        zeros = np.full((N, count), 1 << bits - 1)
    elif zeros.dtype == np.uint8:
        zeros = _split_bytes(zeros.reshape(N, -1), bits)[:, :count]
    zeros = zeros.reshape(N, count).astype(np.float32)
    whole = np.round(zeros)
    weight = _block_matrix(codes.reshape(N, -1), scales, whole, bits, block_size)

    if missing := count * block_size - K:
        x = tw.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, missing)])
    is_coarse = accuracy_level == _INT8_LEVEL and block_size % INT8_ACTIVATIONS.group == 0
    y = nn.linear(tw.quantize(x, INT8_ACTIVATIONS) if is_coarse else x, weight, dtype=DType.FP32)
    if (fractions := zeros - whole).any():
        # The format's zero points are whole. What is left of each meets the sum of its block of x.
        sums = tw.sum(widened(x).reshape(*x.shape[:-1], count, block_size), axis=-1)
        y = y - nn.linear(sums, node.tensor(fractions * scales))
    return plus(y, bias).astype(dtype_of(x))


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    node: Node,
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    """Only what is gathered is dequantized. An index out of range gives zeros."""
    expect_supported(node, "bits", bits, (2, 4, 8))
    axis, blocked = (normalize_axis(each, codes.ndim) for each in (gather_axis, quantize_axis))
    if axis == blocked:
        node.refuse("blocks along the axis that it gathers on")
    length = as_operand(codes.shape[axis])
    is_inside = (indices >= -length) & (indices < length)
    places = tw.where(is_inside, indices, 0).flatten()

    def gathered(x: Tensor) -> Tensor:
        rows = x if x.shape[axis] == 1 else tw.take(x, places, axis=axis)
        if x.dtype is not DType.UINT8:
            return rows
        split = rows[..., None] >> tw.arange(0, 8, bits, dtype=DType.UINT8) & (1 << bits) - 1
        return split.reshape(*rows.shape[:-1], rows.shape[-1] * 8 // bits)

    if zeros is not None:
        zeros = gathered(zeros)[..., : scales.shape[-1]]
    elif codes.dtype is DType.UINT8:
        zeros = tw.full((), 1 << bits - 1)
    rows = gathered(codes)
    size = block_size or node.sizes.fixed(rows.shape[blocked])
    y = dequantize(rows, gathered(scales), zeros, axis=blocked, block_size=size)
    y = tw.where(on_axis(is_inside, axis, y.ndim), y, 0.0)
    return y.reshape(replace_axis(y.shape, axis, *indices.shape))


@operator("DequantizePacked")
def dequantize_packed(
    node: Node, data: Array, *, format: str, shape: list[int], output_dtype: int = 1
) -> Tensor:
    formats = {f"gguf:{name.lower()}": each for name, each in ggml.FORMATS.items()}
    expect_supported(node, "format", format, formats)
    blocks = Tensor.from_storage(data, shape, Quantized(formats[format]))
    return tw.dequantize(blocks, dtype=element_type(output_dtype))
