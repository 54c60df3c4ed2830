"""The plain element types, their traits, and promotion between them."""

import enum
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from tilework.errors import ArgumentError, DTypeError

# An integer, or anything that does integer arithmetic: a symbolic size, a traced index.
Size = TypeVar("Size")


@dataclass(frozen=True)
class FloatFormat:
    """A sign bit, a biased exponent and a mantissa, with subnormals at exponent zero."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    has_infinity: bool
    has_nan: bool

    @property
    def largest_code(self) -> int:
        """The bits of the largest finite value. Any greater magnitude is infinity or NaN."""
        codes = 1 << (self.exponent_bits + self.mantissa_bits)
        # IEEE 754 gives up the whole top exponent; E4M3 gives up only its last code.
        reserved = 1 << self.mantissa_bits if self.has_infinity else int(self.has_nan)
        return codes - reserved - 1

    @property
    def largest(self) -> float:
        """The largest finite value."""
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return (1 + mantissa / (1 << self.mantissa_bits)) * 2.0 ** (exponent - self.bias)

    @property
    def smallest(self) -> float:
        """The least positive value."""
        return 2.0 ** (1 - self.bias - self.mantissa_bits)


class DType(enum.Enum):
    """The type of one element. Each member's value is its name in the `tw` namespace."""

    FP32 = "float32"
    FP16 = "float16"
    BF16 = "bfloat16"
    FP8_E4M3 = "float8_e4m3"
    FP8_E5M2 = "float8_e5m2"
    FP4_E2M1 = "float4_e2m1"
    FP4_E3M0 = "float4_e3m0"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    INT4 = "int4"
    UINT4 = "uint4"
    BOOL = "bool"
    INT64 = "int64"
    UINT64 = "uint64"
    FP64 = "float64"

    # Enum's own hash runs Python code, and types are hashed for every recorded operation.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"DType.{self.name}"

    @classmethod
    def parse(cls, text: str) -> "DType":
        """The type with this name, in Tilework's, NumPy's, PyTorch's or safetensors' spelling."""
        name = text.strip().lower().rpartition(".")[2]
        for dtype in cls:
            if name in (dtype.name.lower(), dtype.value, *_OTHER_SPELLINGS[dtype].split()):
                return dtype
        raise ArgumentError(f"Unknown dtype {text!r}. Use one of {', '.join(map(str, cls))}.")

    @cached_property
    def is_float(self) -> bool:
        """Whether it is a float, of any width."""
        return self in _FLOAT_FORMATS

    @cached_property
    def is_integer(self) -> bool:
        """Whether it is a signed or an unsigned integer. BOOL is not."""
        return not self.is_float and self is not DType.BOOL

    @cached_property
    def is_signed(self) -> bool:
        """Whether it has negative values, as every float does."""
        return self.min < 0

    @cached_property
    def bits(self) -> int:
        """The width in memory."""
        if self.is_float:
            return 1 + self.float_format.exponent_bits + self.float_format.mantissa_bits
        return 8 if self is DType.BOOL else int(self.name.partition("INT")[2])

    @cached_property
    def alignment(self) -> int:
        """In bytes."""
        return self.nbytes(1)

    @cached_property
    def is_packed(self) -> bool:
        """Whether two elements share a byte, the even one in the low nibble."""
        return self.bits < 8

    @cached_property
    def is_host_compatible(self) -> bool:
        """Whether plain host memory may hold it. The other types are device-only."""
        return self.compute is self

    @cached_property
    def compute(self) -> "DType":
        """The type in which arithmetic on this one is done."""
        if self.is_float and self.bits < 32:
            return DType.FP32
        return {DType.INT4: DType.INT8, DType.UINT4: DType.UINT8}.get(self, self)

    @cached_property
    def float_format(self) -> FloatFormat:
        """How a float type is encoded. Any other type raises."""
        if not self.is_float:
            raise DTypeError(f"{self} has no float format. Check `is_float` first.")
        return _FLOAT_FORMATS[self]

    @cached_property
    def min(self) -> int | float:
        """The lowest finite value."""
        if self.is_float:
            return -self.max
        return -(1 << (self.bits - 1)) if self.name.startswith("INT") else 0

    @cached_property
    def max(self) -> int | float:
        """The highest finite value."""
        if self.is_float:
            return self.float_format.largest
        return 1 if self is DType.BOOL else self.min + (1 << self.bits) - 1

    def nbytes(self, count: Size) -> Size:
        """The bytes that `count` elements take."""
        elements: Any = count
        size: Size = (elements + 1) // 2 if self.is_packed else elements * (self.bits // 8)
        return size


_FLOAT_FORMATS = {
    DType.FP64: FloatFormat(11, 52, bias=1023, has_infinity=True, has_nan=True),
    DType.FP32: FloatFormat(8, 23, bias=127, has_infinity=True, has_nan=True),
    DType.FP16: FloatFormat(5, 10, bias=15, has_infinity=True, has_nan=True),
    DType.BF16: FloatFormat(8, 7, bias=127, has_infinity=True, has_nan=True),
    DType.FP8_E4M3: FloatFormat(4, 3, bias=7, has_infinity=False, has_nan=True),
    DType.FP8_E5M2: FloatFormat(5, 2, bias=15, has_infinity=True, has_nan=True),
    DType.FP4_E2M1: FloatFormat(2, 1, bias=1, has_infinity=False, has_nan=False),
    DType.FP4_E3M0: FloatFormat(3, 0, bias=3, has_infinity=False, has_nan=False),
}

# Short names count bits, as safetensors' do; "float" and "int" are PyTorch's, 32 bits wide.
_OTHER_SPELLINGS = {
    DType.FP64: "f64 double",
    DType.FP32: "f32 float single",
    DType.FP16: "f16 half",
    DType.BF16: "",
    DType.FP8_E4M3: "f8_e4m3 float8_e4m3fn e4m3",
    DType.FP8_E5M2: "f8_e5m2 e5m2",
    DType.FP4_E2M1: "f4 float4_e2m1fn float4_e2m1fn_x2 e2m1",
    DType.FP4_E3M0: "e3m0",
    DType.INT4: "i4",
    DType.INT8: "i8 byte",
    DType.INT16: "i16 short",
    DType.INT32: "i32 int",
    DType.INT64: "i64 long",
    DType.UINT4: "u4",
    DType.UINT8: "u8 ubyte",
    DType.UINT16: "u16 ushort",
    DType.UINT32: "u32",
    DType.UINT64: "u64",
    DType.BOOL: "bool_",
}


@cache
def promote(a: DType, b: DType) -> DType:
    """The narrowest type that holds every value of both, or FP64 if there is none.

    On the types that they have, this is the Array API standard's table and NumPy's.
    """
    narrowest_first = sorted(DType, key=lambda dtype: (dtype.is_float, dtype.bits))
    candidates = (a, b, *narrowest_first)
    return next((wide for wide in candidates if _holds(wide, a) and _holds(wide, b)), DType.FP64)


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.min > narrow.min or wide.max < narrow.max:
        return False
    if not wide.is_float:
        return not narrow.is_float
    outer = wide.float_format
    if not narrow.is_float:
        return int(narrow.max).bit_length() <= outer.mantissa_bits + 1
    inner = narrow.float_format
    return outer.mantissa_bits >= inner.mantissa_bits and outer.smallest <= inner.smallest
