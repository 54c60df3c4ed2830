"""Converting to and from quantized types. The arithmetic is in each format's definition."""

from tilework import tile
from tilework.dtypes import DType, Quantized
from tilework.ir import Node, TensorType, element_count
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel, Reads
from tilework.tile import Position, Ref, Tile
from tilework.tile.memory import ScaledRef


def _same(at: Position, result: TensorType, x: Ref) -> Tile:
    """Writing a quantized tensor encodes, and reading one decodes."""
    return x[at]


def _quantize(x: Node, *, dtype: Quantized) -> Node:
    """Outer scales depend on elements of many blocks, so a reduction comes first."""
    result = [TensorType(x.shape, dtype)]
    if dtype.format.outer is None:
        return x.builder.custom("encode", [x], result)[0]
    count = dtype.scale_count(x.shape)
    if 0 in x.shape:
        peaks = x.apply("zeros", shape=(count,), dtype=DType.FP32)
    else:
        axes = dtype.scale_span(len(x.shape))
        peaks = x.apply("max_abs", x, axes=axes).astype(DType.FP32)
        peaks = x.apply("reshape", peaks, shape=(count,))
    (scales,) = x.builder.custom("outer_scales", [peaks], [peaks.type], {"dtype": dtype})
    (blocks,) = x.builder.custom("encode_scaled", [x, scales], result)
    return x.builder.custom("store_scales", [blocks, scales], result)[0]


def _outer_scales(at: Position, result: TensorType, peaks: Ref, *, dtype: Quantized) -> Tile:
    assert dtype.format.outer is not None
    scale: Tile = dtype.format.outer.scale(tile, peaks[at])
    return scale


@tile.kernel
def encode_scaled(out: Ref, x: Ref, scales: Ref) -> None:
    assert isinstance(out, ScaledRef)
    blocks: Ref = out.blocks
    scaled = out.divided(x, scales)
    if out.format.block_bits % 8:
        # Rows of odd length share bytes, which only one task may write.
        blocks, scaled = (ref.reshape((element_count(out.shape),)) for ref in (blocks, scaled))
    elif out.format.group > 1:
        # Blocks run along the innermost loop.
        order = (*range(out.axis), *range(out.axis + 1, len(out.shape)), out.axis)
        blocks, scaled = blocks.permute(order), scaled.permute(order)
    for at in tile.grid(*blocks.shape):
        blocks[at] = scaled[at]


@tile.kernel
def store_scales(out: Ref, scales: Ref) -> None:
    assert isinstance(out, ScaledRef)
    for at in tile.grid(*scales.shape):
        out.scales[at] = scales[at]


IMPLEMENTATIONS: dict[str, Implementation] = {
    "quantize": Decomposition(_quantize),
    "encode": Element(_same, Reads.SAME_PLACE),
    "outer_scales": Element(_outer_scales, Reads.SAME_PLACE),
    "encode_scaled": Kernel(encode_scaled, streams=(0,), takes_epilogue=False),
    "store_scales": Kernel(store_scales, takes_epilogue=False, updates=0),
    # An element's channel says where its scale is, so the shape must not be flattened away.
    "dequantize": Element(_same, Reads.ANYWHERE),
}
