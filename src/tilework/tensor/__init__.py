"""The lazy `Tensor`, `jit`, and the functions of the `tw` namespace."""

from tilework.dtypes import DType, Quantized
from tilework.ir import symbol
from tilework.tensor.creation import (
    arange,
    asarray,
    astype,
    empty,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from tilework.tensor.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from tilework.tensor.manipulation import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matmul,
    matrix_transpose,
    permute_dims,
    reshape,
    squeeze,
    stack,
    take,
)
from tilework.tensor.quantization import dequantize, quantize
from tilework.tensor.reductions import all, any, argmax, argmin, max, mean, min, prod, sum
from tilework.tensor.tensor import Tensor, TensorSpec, evaluate
from tilework.tensor.tracing import jit, trace

dtype_t = DType

float32 = DType.FP32
float16 = DType.FP16
bfloat16 = DType.BF16
float8_e4m3 = DType.FP8_E4M3
float8_e5m2 = DType.FP8_E5M2
float4_e2m1 = DType.FP4_E2M1
float4_e3m0 = DType.FP4_E3M0
float64 = DType.FP64
int4 = DType.INT4
int8 = DType.INT8
int16 = DType.INT16
int32 = DType.INT32
int64 = DType.INT64
uint4 = DType.UINT4
uint8 = DType.UINT8
uint16 = DType.UINT16
uint32 = DType.UINT32
uint64 = DType.UINT64
bool = DType.BOOL

__all__ = [
    "DType", "Quantized", "Tensor", "TensorSpec", "abs", "acos", "acosh", "add", "all", "any",
    "arange", "argmax", "argmin", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh",
    "bfloat16", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_to", "ceil", "clip", "concat", "cos",
    "cosh", "dequantize", "divide", "dtype_t", "empty", "equal", "erf", "evaluate", "exp",
    "expand_dims", "flip", "float4_e2m1", "float4_e3m0", "float8_e4m3", "float8_e5m2", "float16",
    "float32", "float64", "floor", "floor_divide", "full", "full_like", "greater", "greater_equal",
    "int4", "int8", "int16", "int32", "int64", "isinf", "isnan", "jit", "less", "less_equal", "log",
    "log1p", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "min", "minimum", "multiply", "negative",
    "not_equal", "ones", "ones_like", "permute_dims", "pow", "prod", "quantize", "reciprocal",
    "remainder", "reshape", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "squeeze",
    "stack", "subtract", "sum", "symbol", "take", "tan", "tanh", "trace", "trunc", "uint4", "uint8",
    "uint16", "uint32", "uint64", "where", "zeros", "zeros_like",
]  # fmt: skip
