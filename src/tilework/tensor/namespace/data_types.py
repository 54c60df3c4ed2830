"""The element types by their Array API names, and questions about them."""

import builtins
from dataclasses import dataclass
from functools import reduce

from tilework.dtypes import DType, Quantized, promote
from tilework.errors import ArgumentError, DTypeError
from tilework.ir import Number, Scalar, as_dtype
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.tensor import Tensor

__all__ = [
    "DType", "Quantized", "bfloat16", "bool", "can_cast", "dtype_t", "finfo", "float4_e2m1",
    "float4_e3m0", "float8_e4m3", "float8_e5m2", "float16", "float32", "float64", "iinfo", "int4",
    "int8", "int16", "int32", "int64", "isdtype", "result_type", "uint4", "uint8", "uint16",
    "uint32", "uint64",
]  # fmt: skip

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

Kind = DType | str | tuple[DType | str, ...]

_KINDS = {
    "bool": {DType.BOOL},
    "signed integer": {dtype for dtype in DType if dtype.is_integer and dtype.is_signed},
    "unsigned integer": {dtype for dtype in DType if dtype.is_integer and not dtype.is_signed},
    "integral": {dtype for dtype in DType if dtype.is_integer},
    "real floating": {dtype for dtype in DType if dtype.is_float},
    "complex floating": set(),
    "numeric": set(DType) - {DType.BOOL},
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The limits of a floating-point type."""
    dtype = _dtype(type)
    if not dtype.is_float:
        raise DTypeError(f"{dtype} is not a floating-point type. Use `iinfo` for integers.")
    format = dtype.float_format
    eps, normal = 2.0**-format.mantissa_bits, 2.0 ** (1 - format.bias)
    return FloatInfo(dtype.bits, eps, dtype.max, dtype.min, normal, format.smallest, dtype)


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """The limits of an integer type."""
    dtype = _dtype(type)
    if not dtype.is_integer:
        raise DTypeError(f"{dtype} is not an integer type. Use `finfo` for floats.")
    return IntegerInfo(dtype.bits, int(dtype.max), int(dtype.min), dtype)


def can_cast(from_: DType | Tensor, to: DType, /) -> builtins.bool:
    """Whether promotion can lead from one type to the other."""
    return promote(_dtype(from_), as_dtype(to)) is to


def isdtype(dtype: DType, kind: Kind) -> builtins.bool:
    """Whether `dtype` is this type, is of this kind (such as "integral"), or is any of several."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise ArgumentError(f"There is no kind {kind!r}. Use one of {', '.join(_KINDS)}.")
    return as_dtype(dtype) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Tensor | DType | Number) -> DType:
    """The type that these promote to. A Python number counts only if it is of a higher kind."""
    if not arrays_and_dtypes:
        raise ArgumentError("`result_type` has nothing to promote. Give it a tensor or a dtype.")
    dtypes = [_dtype(x) for x in arrays_and_dtypes if not isinstance(x, int | float)]
    numbers = [Scalar(x).dtype for x in arrays_and_dtypes if isinstance(x, int | float)]
    candidates = [reduce(promote, dtypes, DType.BOOL), *numbers]
    return max(candidates, key=lambda dtype: (dtype.is_float, dtype.is_integer))


def _dtype(given: object) -> DType:
    return dtype_of(given) if isinstance(given, Tensor) else as_dtype(given)
