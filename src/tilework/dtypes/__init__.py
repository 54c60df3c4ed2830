"""Element types: plain ones, block-quantized ones, and how the host holds each."""

from tilework.dtypes import ggml, grouped
from tilework.dtypes.blocks import (
    Affine,
    Block,
    BlockFormat,
    ElementType,
    Field,
    Namespace,
    OuterScale,
    Quantized,
    storage_bytes,
)
from tilework.dtypes.dtype import DType, FloatFormat, promote
from tilework.dtypes.formats import (
    INT4_BLOCKS,
    INT6_BLOCKS,
    INT7_ACTIVATIONS,
    INT8_ACTIVATIONS,
    INT8_BLOCKS,
    INT8_HALVES,
    INT8_SHIFTED,
)
from tilework.dtypes.host import (
    Array,
    cast,
    from_bits,
    from_numpy_dtype,
    from_storage,
    to_bits,
    to_numpy_dtype,
    to_storage,
)
from tilework.dtypes.reference import NumpyNamespace, dequantize, is_finite, quantize
from tilework.dtypes.scaled import MXFP4, MXFP8, MXFP8_E5M2, NVFP4, PLAIN_FORMATS

__all__ = [
    "INT4_BLOCKS",
    "INT6_BLOCKS",
    "INT7_ACTIVATIONS",
    "INT8_ACTIVATIONS",
    "INT8_BLOCKS",
    "INT8_HALVES",
    "INT8_SHIFTED",
    "MXFP4",
    "MXFP8",
    "MXFP8_E5M2",
    "NVFP4",
    "PLAIN_FORMATS",
    "Affine",
    "Array",
    "Block",
    "BlockFormat",
    "DType",
    "ElementType",
    "Field",
    "FloatFormat",
    "Namespace",
    "NumpyNamespace",
    "OuterScale",
    "Quantized",
    "cast",
    "dequantize",
    "from_bits",
    "from_numpy_dtype",
    "from_storage",
    "ggml",
    "grouped",
    "is_finite",
    "promote",
    "quantize",
    "storage_bytes",
    "to_bits",
    "to_numpy_dtype",
    "to_storage",
]
