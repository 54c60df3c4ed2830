"""What an operation is made of: tensors, scalars and attributes, and how they serialize."""

import enum
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import msgspec

from tilework.dtypes import BlockFormat, DType, ElementType, Quantized
from tilework.errors import ArgumentError
from tilework.ir.dims import Expr, Shape

Number: TypeAlias = bool | int | float


class TensorStatus(enum.Enum):
    """What an operation may do with a tensor's buffer."""

    # An output.
    NOT_INIT = "not_init"
    # An input that something still refers to.
    READ_ONLY = "read_only"
    # An input's last use: the operation may take its buffer.
    READ_WRITE = "read_write"


class TensorType(NamedTuple):
    """A shape and an element type: all that is known of a tensor but its data."""

    shape: Shape
    dtype: ElementType

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class TensorIr(msgspec.Struct, frozen=True, array_like=True, tag="tensor"):
    """One use of a tensor."""

    id: int
    shape: Shape
    dtype: ElementType
    status: TensorStatus = TensorStatus.READ_ONLY

    @property
    def type(self) -> TensorType:
        """The shape and the element type."""
        return TensorType(self.shape, self.dtype)

    def with_status(self, status: TensorStatus) -> "TensorIr":
        """The same tensor, in another role."""
        return TensorIr(self.id, self.shape, self.dtype, status)

    def __str__(self) -> str:
        if self.status is TensorStatus.NOT_INIT:
            return f"%{self.id}: {self.type}"
        return f"%{self.id}{'!' if self.status is TensorStatus.READ_WRITE else ''}"


class Scalar(msgspec.Struct, frozen=True, array_like=True, tag="scalar"):
    """A Python number as an operand. Scalars are equal if their types and bits are."""

    value: Number

    @property
    def dtype(self) -> DType:
        """The type that it has where no tensor decides."""
        if isinstance(self.value, bool):
            return DType.BOOL
        return DType.INT64 if isinstance(self.value, int) else DType.FP32

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scalar) and _identity(self.value) == _identity(other.value)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_identity(self.value))

    def __str__(self) -> str:
        return repr(self.value)


Operand: TypeAlias = TensorIr | Scalar


class Attributes(Mapping[str, Any]):
    """An operation's compile-time parameters: an immutable, hashable mapping.

    A value is `None`, a number, a string, an element type, a size, or a tuple of values.
    """

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = {name: _freeze(values[name]) for name in sorted(values)} if values else {}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attributes) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"Attributes({self._values})"

    def _identity(self) -> object:
        return _identity(tuple(self._values.items()))


def _freeze(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_freeze, value))
    if isinstance(value, float):
        return float(value)
    if value is None or isinstance(value, int | str | DType | Quantized | Expr):
        return value
    raise ArgumentError(
        f"An attribute cannot be a {type(value).__name__}. "
        "Use a Python number, a string, a dtype, a size, or a tuple of those."
    )


def _identity(value: Any) -> object:
    """Tells apart what `==` does not (1, 1.0 and True; 0.0 and -0.0), and lets NaN equal itself."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return struct.pack("<d", value) if isinstance(value, float) else (type(value), value)


def encode_hook(value: Any) -> Any:
    """msgspec's `enc_hook` for structures that hold element types or operations."""
    if isinstance(value, BlockFormat):
        return value.name
    if isinstance(value, Attributes):
        return {name: _encode_attribute(item) for name, item in value.items()}
    raise NotImplementedError(f"Cannot serialize a {type(value).__name__}.")


def decode_hook(expected: type, value: Any) -> Any:
    """msgspec's `dec_hook`, the inverse of `encode_hook`."""
    if expected is BlockFormat and isinstance(value, str):
        return BlockFormat.named(value)
    if expected is Attributes and isinstance(value, dict):
        return Attributes({name: _decode_attribute(item) for name, item in value.items()})
    raise TypeError(f"Expected {expected.__name__}, got {type(value).__name__}")


def _encode_attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode_attribute(item) for item in value]
    # Left alone, a dtype would come back as a string.
    return {"dtype": value} if isinstance(value, DType) else value


def _decode_attribute(value: Any) -> Any:
    match value:
        case list():
            return [_decode_attribute(item) for item in value]
        case {"dtype": name}:
            return DType(name)
        case {"format": _}:
            return msgspec.convert(value, Quantized, dec_hook=decode_hook)
        case {"terms": _}:
            return msgspec.convert(value, Expr)
    return value
