"""ONNX's element types, by their numbers in `TensorProto.DataType`."""

from tilework.dtypes import DType
from tilework.errors import UnsupportedError

# The name that ONNX Runtime shows, and Tilework's type if it has one.
_TYPES: dict[int, tuple[str, DType | None]] = {
    1: ("float", DType.FP32),
    2: ("uint8", DType.UINT8),
    3: ("int8", DType.INT8),
    4: ("uint16", DType.UINT16),
    5: ("int16", DType.INT16),
    6: ("int32", DType.INT32),
    7: ("int64", DType.INT64),
    8: ("string", None),
    9: ("bool", DType.BOOL),
    10: ("float16", DType.FP16),
    11: ("double", DType.FP64),
    12: ("uint32", DType.UINT32),
    13: ("uint64", DType.UINT64),
    14: ("complex64", None),
    15: ("complex128", None),
    16: ("bfloat16", DType.BF16),
    17: ("float8e4m3fn", DType.FP8_E4M3),
    18: ("float8e4m3fnuz", None),
    19: ("float8e5m2", DType.FP8_E5M2),
    20: ("float8e5m2fnuz", None),
    21: ("uint4", DType.UINT4),
    22: ("int4", DType.INT4),
    23: ("float4e2m1", DType.FP4_E2M1),
    24: ("float8e8m0", None),
    25: ("uint2", None),
    26: ("int2", None),
}
_CODES = {dtype: code for code, (_, dtype) in _TYPES.items() if dtype}


def element_type(code: int) -> DType:
    if (dtype := _TYPES.get(code, ("", None))[1]) is None:
        raise UnsupportedError(
            f"Tilework has no type for ONNX's {type_name(code)}. Export the model with another."
        )
    return dtype


def type_code(dtype: DType) -> int:
    return _CODES[dtype]


def type_name(code: int) -> str:
    return f"tensor({_TYPES[code][0] if code in _TYPES else f'type {code}'})"
